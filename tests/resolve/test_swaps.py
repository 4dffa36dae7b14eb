"""Other bytes under a locked name, or under a listed hash, never get into a lock unasked."""

import hashlib
import random
import zipfile

import pytest

from tests.helpers.index import LocalIndex
from tests.helpers.project import PaperProject
from tests.helpers.wheels import make_wheel

LOCK = "constraints/locks/v1-cu130-amd64.toml"
SMALL, LARGE = 10, 2**21


def content(size, seed=0):
    return {"app/data": random.Random(seed).randbytes(size)}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("hashes", [True, False])
def test_only_a_named_upgrade_takes_other_bytes(project, index, hashes):
    index.hashes = hashes
    index.add("lib", "1")
    old = sha256(index.add("app", "1", requires=["lib"]))
    project.lock()
    before = (project.root / LOCK).read_bytes()
    new = sha256(index.add("app", "1", requires=["lib"], files=content(SMALL)))
    project.declare(["app", "lib"])
    for options in (
        [],
        ["--upgrade"],
        ["--upgrade", "lib"],
        ["--as-of", "2030-01-01"],
        ["--require", "lib==1"],
        ["--arch", "arm64"],
    ):
        refusal = project.refusal(*options)
        assert f"was {old}, and is now {new}" in refusal and "--upgrade app" in refusal
    assert [path.read_bytes() for path in project.root.rglob("v1-*.toml")] == [before]
    accepted = project.run("lock", "--upgrade", "App")
    assert old in accepted.stderr and new in (project.root / LOCK).read_text()


def test_a_rule_that_names_the_new_hash_accepts_it(project, index):
    index.add("app", "1")
    project.lock()
    new = sha256(index.add("app", "1", files=content(SMALL)))
    project.rule("ours", f'hashes = {{ app = "{new}" }}')
    assert project.lock()["packages"][0]["sha256"] == new


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("declared", [True, False])
def test_a_wheel_rebuilt_in_a_folder_makes_the_lock_stale(project, index, monkeypatch, size, declared):
    folder = project.root / "wheels"
    make_wheel(folder, "app", "1", files=content(size))
    if declared:
        project.declare(more='[indexes.ours]\nurl = "wheels"\npackages = "app"\n')
    else:
        monkeypatch.setenv("GPUBAKE_INDEX_PYPI", str(folder))
    project.lock()
    make_wheel(folder, "app", "1", files=content(size))
    assert project.run("lock", "--check").exit_code == 0
    wheel = make_wheel(folder, "app", "1", files=content(size, seed=1))
    assert f"{wheel} has other bytes" in project.refusal("--check")
    assert "--upgrade app" in project.refusal()
    assert project.lock("--upgrade", "app")["packages"][0]["sha256"] == sha256(wheel)
    folder.rename(project.root / "elsewhere")
    assert project.run("lock", "--check").exit_code == 0


@pytest.fixture
def inconsistent(index):
    """Returns a function that lists one wheel's hash and serves another. That returns the repair."""

    def publish(size, requirement):
        wheel = index.add("app", "1", requires=[requirement], files=content(size))
        padding = size + 5000 - wheel.stat().st_size
        with zipfile.ZipFile(wheel, "a") as archive:
            archive.comment = b" " * padding
        return wheel

    def serve(size):
        for name in ("good", "evil"):
            index.add(name, "1")
        right = sha256(publish(size, "good"))
        index.details[publish(size, "evil").name] = {"hashes": {"sha256": right}}
        return lambda: publish(size, "good")

    return serve


def test_a_wheel_that_is_read_whole_is_checked_against_its_hash(project, inconsistent):
    repair = inconsistent(SMALL)
    assert "and should be" in project.refusal(status=3)
    repair()
    assert set(project.versions()) == {"app", "good"}


def test_one_wrong_answer_spoils_no_later_project_and_two_right_ones_settle_it(
    project, index, tmp_path, inconsistent
):
    repair = inconsistent(LARGE)
    assert "evil" in project.versions()
    repair()
    for name in "abc":
        index.requests.clear()
        assert set(PaperProject(tmp_path / name).versions()) == {"app", "good"}
    assert not [path for path in index.requests if "/files/" in path]


@pytest.mark.parametrize("cure", ["upgrade", "another index"])
def test_a_repeated_wrong_answer_is_not_kept(project, index, tmp_path, monkeypatch, inconsistent, cure):
    repair = inconsistent(LARGE)
    assert "evil" in project.versions() and "evil" in PaperProject(tmp_path / "a").versions()
    repair()
    if cure == "upgrade":
        assert set(project.versions("--upgrade")) == {"app", "good"}
    else:
        with LocalIndex(index.folder) as other:
            monkeypatch.setenv("GPUBAKE_INDEX_PYPI", other.url)
            assert set(PaperProject(tmp_path / "b").versions()) == {"app", "good"}


def test_one_wrong_answer_does_not_reach_the_shipped_facts(project, index, inconsistent):
    repair = inconsistent(LARGE)
    project.write("releases/1.toml", 'matrix = [{ cuda = "13.0", arch = "amd64" }]\n')
    index.intercept = lambda request: "/simple/evil" in request.path and repair() and False
    assert "two different answers" in project.refusal("--all", status=3)
    assert not (project.root / "constraints/facts.jsonl").exists()
    assert project.run("lock", "--all").exit_code == 0
    facts = project.root / "constraints/facts.jsonl"
    assert "evil" not in facts.read_text()

    facts.write_text(facts.read_text().replace('"requires":["good"]', '"requires":["evil"]'))
    assert project.run("lock", "--all", "--upgrade", "app").exit_code == 0
    assert "evil" not in facts.read_text() + (project.root / LOCK).read_text()
