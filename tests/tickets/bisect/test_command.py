"""`gpubake bisect`, on the real engine."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from builder.engine import containers, ledger
from builder.host.base import pull
from builder.tickets.bisect import steps
from builder.tickets.bisect.steps import StepImages
from tests.helpers.cli import gpubake
from tests.helpers.runs import wait_until
from tests.helpers.stack import derive
from tests.helpers.wheels import make_wheel
from tests.test_asking import snapshot

NAMES = [f"lib{number}" for number in range(8)]


def on_engine(test):
    return pytest.mark.engine(pytest.mark.slow(test))


def fails_if(condition, status=1):
    """A command in which each of NAMES is its installed version, as a number."""
    versions = "; ".join(f"{name} = int(__import__('{name}').__version__)" for name in NAMES)
    return f'python -c "{versions}; raise SystemExit({status} if {condition} else 0)"'


def bisect(*arguments, input=None):
    result = gpubake(*arguments, "--json", input=input)
    answer = json.loads(result.stdout or pytest.fail(result.stderr))
    assert result.exit_code == (answer["outcome"] != "found")
    return answer


def culprits(answer):
    return [(each["name"], each["before"], each["after"]) for each in answer["culprits"]]


def holdings(engine):
    images = {(each["Id"], *sorted(each["RepoTags"] or ())) for each in engine.client.api.images()}
    return images, engine.client.api.containers(all=True, quiet=True)


@pytest.fixture(scope="module")
def image(engine, base, tmp_path_factory):
    """image(VERSION, MORE LINES) is a named image that pip filled, with a user and a shell of its own."""
    pull(engine, base, engine.arch)
    folder, names = tmp_path_factory.mktemp("wheels"), []

    def build(version, more="", venv="/venv"):
        wheels = [make_wheel(folder, name, version, scripts={name: "sys:exit"}) for name in NAMES]
        lines = (
            f"RUN python3 -m venv --without-pip {venv}\n"
            f"RUN --mount=target=/wheels {venv}/bin/python $(ls /usr/share/python-wheels/pip-*.whl)/pip "
            "install --no-index /wheels/*.whl\n"
            f'{more}\nENV PATH={venv}/bin:$PATH\nUSER 1234\nSHELL ["/absent"]\nENTRYPOINT ["/absent"]'
        )
        built = derive(engine, base, lines, {wheel.name: wheel.read_bytes() for wheel in wheels})
        names.append(f"users.invalid/theirs:{len(names)}")
        engine.client.api.tag(built, names[-1])
        return names[-1]

    yield build
    for name in names:
        engine.remove_image(name)


@pytest.fixture(scope="module")
def ends(image):
    return "bisect", image("1"), image("2")


@on_engine
def test_a_fault_of_two_changes_between_locks_ends_in_a_rule_that_lock_obeys(engine, stack, tmp_path):
    stack.require(*NAMES)
    locks = []
    for version in "12":
        for name in NAMES:
            stack.index.add(name, version, requires=[f"lib1=={version}"] if name == "lib0" else [])
        shutil.rmtree(stack.constraints / "locks", ignore_errors=True)
        locks.append(tmp_path / f"{version}.toml")
        locks[-1].write_text(stack.lock(engine.arch, gpu="none").text)

    before = snapshot(stack.folder)
    command = fails_if("lib0 != lib1", 200) + " && " + fails_if("lib3 == lib6 == 2")
    answer = bisect("-C", stack.folder, "bisect", *locks, "--run", command)
    assert snapshot(stack.folder) == before
    assert culprits(answer) == [("lib3", "1", "2"), ("lib6", "1", "2")]
    assert len(answer["changes"]) == len(NAMES)

    stack.write("pasted.toml", answer["rule"])
    lock = stack.lock(engine.arch, gpu="none")
    assert sorted(lock.package(name).version for name in ("lib3", "lib6")) == ["1", "2"]


@on_engine
def test_pastes_are_rebuilt_and_say_what_they_could_not_have(engine, stack, tmp_path):
    for name in ("lib0", "lib1"):
        stack.index.add(name, "1")
        stack.index.add(name, "2")
    good = tmp_path / "good.txt"
    good.write_text("$ pip freeze\nlib0==1\nlib1==1\n")
    arguments = "-C", stack.folder, "bisect", good, "-", "--arch", engine.arch, "--run"
    bad, before = "$ pip freeze\nlib0==2\nlib1==2\nprivate==3\n", snapshot(stack.folder)

    script = "python -c 'import lib1; assert lib1.__version__ == \"1\"'"
    answer = bisect(*arguments, f"echo GITHUB_PAT=hunter2; {script}", input=bad)
    assert "hunter2" not in json.dumps(answer) and script in answer["rule"].replace("\\", "")
    assert culprits(answer) == [("lib1", "1", "2")] and answer["output"][-1] == "AssertionError"
    assert any("could not get private" in note for note in answer["notes"])
    answer = bisect(*arguments, "true", input=bad)
    assert answer["outcome"] == "bad-passes" and "outside the packages" in answer["summary"]
    assert snapshot(stack.folder) == before


@on_engine
def test_other_peoples_images_share_layers_between_steps_and_nothing_is_left(engine, ends, monkeypatch):
    layers, build = {}, StepImages.build

    def noting(self, applied):
        built = build(self, applied)
        assert ledger.path_of(built).exists()  # So `clean` removes it after a kill.
        layers[applied] = engine.image(built)["RootFS"]["Layers"]
        return built

    monkeypatch.setattr(StepImages, "build", noting)
    before = holdings(engine)
    result = gpubake(*ends, "--run", 'test "$(id -u)" = 1234 || exit 200; ' + fails_if("lib6 == 2"))
    assert result.exit_code == 0, result.output
    assert "lib6  1  ->  2" in result.stdout and "runs: 5;" in result.stdout
    assert 'forbid = "lib6==2"' in result.stdout and "note:" not in result.stdout
    assert holdings(engine) == before
    own = engine.image(ends[1])["RootFS"]["Layers"]
    four, six = layers[frozenset(range(4))], layers[frozenset(range(6))]
    assert four[: len(own)] == own and six[:-2] == four


@on_engine
@pytest.mark.parametrize("classic", [False, True])
def test_steps_send_only_their_own_layers_and_keep_the_owners_of_folders(
    engine, image, monkeypatch, request, classic
):
    sent, load = [], steps.load_archive

    def counting(engine, archive, name):
        sent.append(data := b"".join(archive))
        return load(engine, iter([data]), name)

    monkeypatch.setattr(steps, "load_archive", counting)
    owned = "RUN chown -R 1234 /venv && chmod 700 /venv"
    site = "/venv/lib/python3.11/site-packages"
    intact = f'test "$(stat -c %a /venv)" = 700 && touch /venv/new {site}/lib0/new'
    single = f'test "$(ls -d {site}/lib0-* | wc -l)" = 1'
    command = f"{intact} && {single} || exit 200; " + fails_if("lib1 == 2")
    names = image("1", owned), image("2", owned)
    if classic:
        other = request.getfixturevalue("classic_engine")
        for name in names:
            other.client.images.load(engine.client.api.get_image(name))
    answer = bisect("bisect", *names, "--run", command)
    assert culprits(answer) == [("lib1", "1", "2")]
    assert sent and max(map(len, sent)) < 100_000


@on_engine
def test_a_nameless_image_in_another_place_is_bisected_and_not_lost(engine, ends, image):
    named = image("2", venv="/other")
    nameless = derive(engine, named, "ENV NAMELESS=1")
    ledger.path_of(nameless).unlink()
    try:
        answer = bisect(*ends[:2], nameless, "--run", "lib2 || exit 200; " + fails_if("lib2 == 2"))
        assert culprits(answer) == [("lib2", "1", "2")]
        assert engine.image(nameless)["RepoTags"] == []
    finally:
        engine.remove_image(nameless)


@on_engine
@pytest.mark.parametrize("version", "12")
def test_a_difference_outside_the_packages_is_said_and_shown(ends, image, version):
    bad = image(version, "RUN touch /etc/broken\nENV NCCL_DEBUG=INFO")
    answer = bisect(*ends[:2], bad, "--run", "test ! -e /etc/broken")
    assert (answer["outcome"], answer["culprits"], answer["rule"]) == ("outside", [], None)
    assert answer["outside"]["files"] == ["/etc/broken"]
    assert [each["name"] for each in answer["outside"]["environment"]] == ["NCCL_DEBUG"]


@on_engine
def test_both_ends_are_confirmed_and_statuses_mean_what_they_do_to_git(ends):
    def outcome(command, *options):
        answer = bisect(*ends, "--run", command, *options)
        return answer["outcome"], [run["verdict"] for run in answer["runs"]]

    assert outcome("absent-program") == ("good-fails", ["bad"])
    assert outcome("sleep 600", "--timeout", "1") == ("good-fails", ["bad"])
    assert outcome("true") == ("bad-passes", ["good", "good"])
    assert outcome(fails_if("lib0 == 2", 125)) == ("inconclusive", ["good", "skip"])
    assert outcome(fails_if("lib0 == 2", 128), "--restart") == ("aborted", ["good", "abort"])
    found, verdicts = outcome(fails_if("lib3 > lib4", 125) + " && " + fails_if("lib5 == 2", 127))
    assert found == "found" and "skip" in verdicts


@on_engine
def test_variables_files_and_gpus_reach_every_run(ends, tmp_path, monkeypatch):
    asked, run = [], containers.run

    def without_gpus(engine, config):
        asked.append(config.gpus)
        return run(engine, containers.ContainerConfig(**{**vars(config), "gpus": None}))

    monkeypatch.setattr(containers, "run", without_gpus)
    script = tmp_path / "my test.sh"
    script.write_text(fails_if("$WHICH == 2"))
    options = "--mount", script, "--env", "WHICH=lib0", "--gpus", "device=1"
    assert culprits(bisect(*ends, "--run", "sh '/mnt/my test.sh'", *options)) == [("lib0", "1", "2")]
    assert set(asked) == {"device=1"}


@on_engine
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_search_resumes_and_a_finished_one_does_not(engine, ends, how):
    arguments = [*ends, "--run", fails_if("lib6 == 2", how.value)]
    command = [sys.executable, "-m", "builder", *arguments, "--restart"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Run 3"))
        process.send_signal(how)
    wait_until(lambda: not engine.client.api.containers(all=True, filters={"ancestor": ends[1]}))
    answer = bisect(*arguments)
    resumed = [run["resumed"] for run in answer["runs"]]
    assert culprits(answer) == [("lib6", "1", "2")] and resumed[:3] == [True] * 3 and not resumed[-1]
    assert not any(run["resumed"] for run in bisect(*arguments)["runs"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.txt a.txt", "both a.txt"),
        ("- -", "both standard input"),
        ("a.txt b.txt", "a.txt does not exist"),
        ("a b --run=", "--run is empty"),
        ("a b --env NAME", "NAME=VALUE"),
        ("a b --gpus some", "use all, a count"),
        ("a b --mount absent", "does not exist"),
        ("a b --mount .:/data:rw", "always read-only"),
        ("a b --mount .:/data --mount ..:/data", "two mounts"),
        ("a b --timeout 0", "--timeout"),
        ("a b --arch sparc", "unknown architecture"),
    ],
)
def test_bad_input_is_refused_before_any_engine_is_asked(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUBAKE_ENGINE", "system")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    result = gpubake("bisect", "--run", "true", *arguments.split())
    assert result.exit_code == 2 and message in result.stderr, result.stderr
