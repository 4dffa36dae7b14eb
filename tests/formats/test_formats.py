"""Each numbered folder holds files as a release wrote them. They never change, and must open whole."""

import json
from pathlib import Path

import pytest

from builder.host.bases_lock import BasesLock
from builder.index.facts import FactStore
from builder.registry.reference import Reference
from builder.release.record import ReleaseRecord
from builder.spec.embedded import parse_image_file
from builder.spec.lock import read_lock
from builder.spec.project import Project
from builder.tickets.paste.read import read_paste
from tests.helpers.cli import gpubake

FIRST = Path(__file__).parent / "1"
LOCK = FIRST / "constraints/locks/v1.0-cu130-gb200-arm64.toml"


def test_a_project_opens_and_its_lock_is_still_fresh():
    result = gpubake("-C", FIRST, "lock", "--all", "--check")
    assert result.exit_code == 0, result.stderr


def test_a_lock_loses_nothing_and_keeps_its_checksum():
    lock = read_lock(LOCK)
    assert lock.text == LOCK.read_text()
    assert lock.checksum == json.loads((FIRST / "image.json").read_text())["lock"]


def test_shipped_facts():
    facts = {each.filename.partition("-")[0]: each for each in FactStore([FIRST / "constraints"]).shipped()}
    assert (sorted(facts), facts["cake"].majors) == (["app", "cake", "compiler", "lib", "runtime"], (12,))


def test_base_digests():
    assert BasesLock.of(Project(FIRST)).digest(Reference.parse("example.org/plain:1")) == "sha256:" + "0" * 64


@pytest.mark.parametrize(
    ("name", "parse"), [("image.json", parse_image_file), ("record.json", ReleaseRecord.parse)]
)
def test_json_files_lose_nothing(name, parse):
    text = (FIRST / name).read_text()
    assert json.loads(parse(text, name).text) == json.loads(text)


def test_collect_output():
    inventory = read_paste((FIRST / "collect.json").read_text(), "collect", Project(FIRST).spec).inventory
    app = inventory.packages["app"]
    assert (inventory.arch, inventory.complete, app.version, app.cuda) == ("amd64", True, "1.0", 13)


def test_a_lock_of_a_source_tree_loses_nothing_and_keeps_its_checksum():
    path = FIRST.with_name("2") / "lock.toml"
    lock = read_lock(path)
    assert (lock.format, lock.text) == (2, path.read_text())
    assert lock.checksum == "sha256:2a413a3f3f969140e175138ec4917548d2c7bbbb68993e89b1426c7acd502886"
    assert lock.package("app").tree.editable


def test_a_lock_of_an_sdist_a_url_and_a_path_loses_nothing_and_keeps_its_checksum():
    path = FIRST.with_name("3") / "lock.toml"
    lock = read_lock(path)
    assert (lock.format, lock.text) == (3, path.read_text())
    assert lock.checksum == "sha256:29c870971f94f9bc82dd2082f8cceca8a450702fbaca39c3f701e9c1022bd2eb"
    app, local, remote = map(lock.package, ("app", "local", "remote"))
    assert {each.name: each.version for each in lock.built_with(app)} == {"backend": "1", "lib": "2"}
    assert (local.url, local.is_folder) == ("./local", True)
    assert remote.url.endswith(f"/files/{remote.filename}") and not remote.is_folder
