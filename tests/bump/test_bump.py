"""`bump` between images in a registry, which hold the stack as an editable install."""

import json
import random
from pathlib import Path

import pytest

from builder.registry.client import Registry
from tests.helpers.cli import gpubake
from tests.helpers.registry import LocalRegistry
from tests.helpers.releases import NEW, OLD
from tests.helpers.subjects import SITE
from tests.helpers.upstream import CHECKOUT, editable, metadata, put_layers

COMMIT = "ab12cd34" * 5
RECIPE = """\
model:
  container: {image}
engine: sglang
roles:
  decode:
    env:
      {memory}  # On purpose.
      {fuse}: "0"
    args:
      tp: 4
"""
BEFORE = {"memory": 'SGLANG_SKIP_MEMORY: "1"', "fuse": "SGLANG_OLD_FUSE"}
AFTER = {"memory": 'SGLANG_CHECK_MEMORY: "0"', "fuse": "SGLANG_FUSE"}


def layers(files, version, torch):
    return [("RUN pip install torch", metadata("torch", torch)), *editable("sglang", version, files)]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """The repository, and the digest of its tag v2."""
    with LocalRegistry(tmp_path_factory.mktemp("registry")) as registry:
        name = f"{registry.host}/team/sglang"
        put_layers(f"{name}:v1", layers(OLD, "0.0.0.dev1", "2.13"))
        yield (
            name,
            put_layers(
                f"{name}:v2", layers(NEW, "0.0.0.dev2", "2.14"), env=[f"SGLANG_BUILD_COMMIT={COMMIT}"]
            ),
        )


@pytest.fixture
def bump(images, tmp_path, monkeypatch):
    """Writes files, in which IMAGE is the old image, and bumps them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "cache"))

    def run(files, *options, to="v2"):
        for name, text in files.items():
            Path(name).write_text(text.replace("IMAGE", f"{images[0]}:v1"), newline="")
        return gpubake("bump", *files, "--to", f"{images[0]}:{to}", *options)

    return run


def found(result):
    return [(each["severity"], each["message"]) for each in json.loads(result.stdout)["findings"]]


@pytest.mark.parametrize("start, newline", [("", "\n"), ("\ufeff", "\r\n")], ids=["plain", "windows"])
def test_it_writes_the_pin_and_the_renames(bump, images, start, newline):
    text = start + RECIPE.replace("\n", newline)
    result = bump({"r.yaml": text.format(image="IMAGE", **BEFORE)})
    assert result.exit_code == 0, result.output
    assert Path("r.yaml").read_bytes().decode() == text.format(image="{}:v2@{}".format(*images), **AFTER)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["torch", "2.13", "->", "2.14"] in rows
    assert ["SGLANG_TREE_BACKEND", "python", "->", "rust", "(unset", "in", "r.yaml)"] in rows
    assert "that are fine: 1." in result.stdout


@pytest.mark.parametrize(
    "text",
    [
        "docker run -e {} IMAGE python3 -m sglang.launch_server",
        "export {}\nsrun --container-image=IMAGE python3 -m sglang.launch_server",
        "FROM IMAGE\nENV {}\nCMD python3 -m sglang.launch_server",
        "services:\n  a:\n    image: IMAGE\n    environment: [{}]\n    command: sglang serve m",
        "containers:\n- image: IMAGE\n  command: [sglang, serve]\n  env:\n  - name: {}",
    ],
)
def test_a_rename_is_written_in_each_format(bump, text):
    form = '{}\n    value: "{}"' if "containers" in text else "{}={}"
    assert bump({"f": text.format(form.format("SGLANG_SKIP_MEMORY", 1))}).exit_code == 0
    assert form.format("SGLANG_CHECK_MEMORY", 0) in Path("f").read_text()


@pytest.mark.parametrize(
    "lines",
    [
        "ON=1\nexport SGLANG_SKIP_MEMORY=$ON",
        "export SGLANG_OLD_FUSE=0\necho $SGLANG_OLD_FUSE",
        "source shared.sh",
        "export SGLANG_OLD_FUSE=0\ndocker run other/sglang:1 sglang serve m",
    ],
)
def test_a_rename_that_is_not_certain_is_an_error(bump, lines):
    Path("shared.sh").write_text("export SGLANG_OLD_FUSE=0\n")
    result = bump({"run.sh": f"{lines}\ndocker run IMAGE sglang serve m\n"}, "--json")
    assert result.exit_code == 1
    assert [" is renamed to " in message for severity, message in found(result) if severity == "error"] == [
        True
    ]


def test_one_error_changes_no_file_unless_forced(bump, images):
    files = {
        "a.yaml": RECIPE.format(image="IMAGE", **BEFORE),
        "b.sh": "docker run IMAGE sglang serve m --rejoin 1",
    }
    for options, status, changed in (([], 1, 0), (["--force", "--dry-run"], 0, 0), (["--force"], 0, 2)):
        result = bump(files, *options, "--json")
        assert ("error", "b.sh:1: --rejoin is gone from sglang 0.0.0.dev2") in found(result)
        assert (result.exit_code, json.loads(result.stdout)["written"]) == (status, bool(changed))
        assert sum(images[1] in Path(name).read_text() for name in files) == changed


def test_diff_gives_the_same_report(bump, images):
    bumped = json.loads(
        bump({"r.yaml": RECIPE.format(image="IMAGE", **BEFORE)}, "--dry-run", "--json").stdout
    )
    sides = (f"docker://{images[0]}:{tag}" for tag in ("v1", "v2"))
    diffed = json.loads(gpubake("diff", *sides, "--recipe", "r.yaml", "--json").stdout)
    assert all(bumped[key] == diffed[key] != [] for key in ("findings", "defaults", "gpu_stack", "recipes"))


def test_the_text_of_a_pull_request(bump, images):
    files = dict.fromkeys(["a.yaml", "b.yaml"], RECIPE.format(image="IMAGE", **BEFORE))
    text = bump(files, "--markdown").stdout
    assert text.startswith("**Nothing was found that stops the server:** no errors, 4 warnings.")
    assert all(
        f"`{each}`" in text for each in (images[1], COMMIT, "0.0.0.dev1", "2.14", "SGLANG_TREE_BACKEND")
    )
    assert text.count("is renamed to") == 2
    assert "--tp" not in text


def test_a_deleted_tag_is_said_and_the_new_image_is_still_judged(bump, images):
    result = bump({"run.sh": f"docker run {images[0]}:v0 sglang serve m --rejoin 1"}, "--json")
    assert [severity for severity, _ in found(result)] == ["error", "warning"]
    assert "v0 has been deleted" in found(result)[1][1]


def test_a_project_whose_stack_declares_no_server_is_told_so(bump):
    Path("constraints").mkdir()
    stack = '[stack]\nname = "torch"\nrelease = "2.14"\nrequires = ["torch"]\n'
    Path("constraints/project.toml").write_text(f'format = 1\nextends = "gpubake:cuda"\n{stack}')
    assert found(bump({"run.sh": "docker run IMAGE vllm serve m --no-such-flag"}, "--json")) == [
        ("error", "run.sh: no flag can be checked: the stack torch declares no server")
    ]


def test_an_editable_install_whose_checkout_is_not_in_the_image_is_refused(bump, images):
    put_layers(f"{images[0]}:v5", layers({}, "0.5.21", "2.14"))
    result = bump({"run.sh": "docker run IMAGE sglang serve m"}, to="v5")
    assert (result.exit_code, "has none of the files of sglang 0.5.21" in result.stderr) == (2, True)


def test_a_file_with_no_server_is_no_pass(bump):
    pin, script = {"values.yaml": "image: IMAGE\n"}, {"run.sh": "sglang serve m --tp 1"}
    for files, severity in ((pin, "error"), (pin | script, "skipped")):
        assert found(bump(files, "--json")) == [(severity, "values.yaml:1: no server command was found")]
    assert bump(pin | script | {"other.sh": "./serve --tp 1"}).exit_code == 1


def test_each_old_image_is_compared_for_its_own_servers(bump, images):
    run = "docker run {} sglang serve m --rejoin 1"
    files = {
        "a.sh": run.format("IMAGE"),
        "b.sh": run.format(f"{images[0]}:v2"),
        "c.sh": run.format("other/sglang:1"),
    }
    assert found(bump(files, "--json")) == [
        ("error", "a.sh:1: --rejoin is gone from sglang 0.0.0.dev2"),
        ("error", "b.sh:1: --rejoin is unknown to sglang 0.0.0.dev2"),
        ("skipped", "c.sh:1: this server was not judged: it stays in other/sglang:1"),
    ]


def test_a_patch_and_a_companion_are_read_from_the_image(bump, images):
    patch = {f"{CHECKOUT}/sglang/srt/hooks.py": "", f"{CHECKOUT}/sglang/__init__.py": "patched = True"}
    dynamo = metadata("ai-dynamo", "9.dev1") | {
        f"{SITE}/dynamo/sglang/a.py": "from sglang.srt.hooks import early"
    }
    put_layers(
        f"{images[0]}:v3", [("RUN pip install", dynamo), *layers(NEW, "0.5.21", "2.14"), ("COPY", patch)]
    )
    message = "ai-dynamo 9.dev1 imports sglang.srt.hooks.early, which sglang 0.5.21 lacks"
    used = bump({"run.sh": "docker run IMAGE python3 -m dynamo.sglang --tp 1"}, "--json", to="v3")
    assert found(used) == [("error", f"run.sh:1: {message}")]
    assert found(bump({"run.sh": "docker run IMAGE sglang serve m"}, "--json", to="v3")) == [
        ("warning", message)
    ]


@pytest.mark.parametrize("history", [True, False])
def test_layers_without_packages_are_not_read_and_no_layer_is_read_twice(bump, images, monkeypatch, history):
    size = 12 * 2**20
    filler = random.Random(1).randbytes(size)
    below = [
        ("RUN apt-get install cuda", {"/usr/local/cuda/big": filler}),
        ("RUN pip install mooncake", {f"{SITE}/m/big": filler[: size // 2]} | metadata("mooncake", "1")),
    ]
    put_layers(f"{images[0]}:v4", [*below, *layers(NEW, "0.0.0.dev2", "2.14")], history=history)
    arguments = {"run.sh": "docker run IMAGE sglang serve m"}, "--json", "--dry-run"
    first = json.loads(bump(*arguments, to="v4").stdout)
    assert [(each["name"], each["kind"]) for each in first["packages"]] == [("mooncake", "added")]
    assert size / 2 < first["bytes_read"] < (0.6 if history else 1.3) * size
    monkeypatch.setattr(Registry, "open_blob", None)
    assert json.loads(bump(*arguments, to="v4").stdout) == first | {"bytes_read": 0}


def test_only_a_malformed_mention_of_the_bumped_image_is_reported(bump, images):
    values = "a:\n  image:\n    repository: {}\n    tag: not a tag\n"
    for name, count in (("other/thing", 0), (images[0], 1)):
        files = {"run.sh": "docker run IMAGE sglang serve m", "values.yaml": values.format(name)}
        assert sum("an image is left alone" in said for _, said in found(bump(files, "--json"))) == count
