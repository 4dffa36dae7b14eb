"""A package from a URL, a path or a commit never passes for the published one."""

import json
import os
import tomllib
from pathlib import Path

import pytest

from builder.inventory.opening import open_subject
from builder.release.contents import image_contents
from builder.release.provenance import provenance
from builder.release.record import ReleaseRecord
from builder.release.sbom import purl_of
from builder.spec.embedded import LOCK_PATH
from builder.spec.lock import LockedPackage, LockedSource, LockedTree, read_lock
from tests.formats.test_formats import LOCK
from tests.helpers.subjects import image, package

GROUP = {"ids": ["TEST-1"]}
# It reports each package as looked up, and version 1 as vulnerable if VULNERABLE is set.
SCANNER = f"""#!/bin/sh
[ -n "$VULNERABLE" ] || exec cat packages.json
exec sed 's/"version": "1"}}/&, "groups": {json.dumps([GROUP])}, "vulnerabilities": []/' packages.json
"""
COMMIT = "c" * 40


@pytest.fixture(params=["url", "path"])
def url(request, project, index, tmp_path, monkeypatch):
    """The project requires its one package from here."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "osv-scanner").write_text(SCANNER)
    (folder / "osv-scanner").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    place = index.url.replace("simple", "files") if request.param == "url" else "../index/"
    project.declare([f"app @ {(url := place + index.add('app', '1').name)}"])
    return url


def test_its_audit_is_incomplete(project, url):
    result = project.run("audit")
    assert result.exit_code == 3 and "app comes from no index" in result.stdout


def test_no_index_is_asked_for_its_repair(project, index, url, monkeypatch):
    project.lock()
    monkeypatch.setenv("VULNERABLE", "1")
    index.add("app", "2")
    found = json.loads(project.run("audit", "--json").stdout)["findings"][0]
    assert found["fix"] == "require a fixed build of app, or waive it"
    assert not [each for each in index.requests if "/simple/app" in str(each)]


def test_the_published_one_is_repaired(project, index, url, monkeypatch):
    project.declare(["app"])
    project.lock()
    monkeypatch.setenv("VULNERABLE", "1")
    for version in ("2", "3"):
        index.add("app", version)
    result = json.loads(project.run("audit", "--fix", "--json").stdout)
    assert (result["changes"], result["ok"]) == (["app 1 -> 2"], True)


def test_an_image_knows_it_from_its_lock(project, url, tmp_path):
    files = {**package("app", "1"), LOCK_PATH: Path(project.lock()["path"]).read_text()}
    with open_subject(str(image(tmp_path, files))) as subject:
        assert [each.unpublished for each in image_contents(subject).packages] == [True]


def test_the_sbom_names_its_url(project, url):
    [app] = json.loads(project.run("export", "--format", "cyclonedx").stdout)["components"]
    assert ("download_url=" in app["purl"], bool(app["hashes"])) == ("://" in url, True)


def built(index, tree, **source):
    file = {"name": "app", "version": "1", "filename": "app-1.tar.gz", "sha256": "a" * 64, "size": 1}
    return LockedPackage(**file, index=index, tree=tree, source=LockedSource(package="app==1", **source))


@pytest.mark.parametrize("tree", [None, LockedTree(rust=True)])
def test_a_rules_commit_is_named_and_an_sdist_is_still_a_file(tree):
    assert purl_of(built("pypi", tree)).qualifiers == {"file_name": "app-1.tar.gz"}
    app = built("git", tree, git="https://git.example/app", commit=COMMIT)
    assert purl_of(app).qualifiers == {"vcs_url": f"git+https://git.example/app@{COMMIT}"}
    part = ReleaseRecord.parse((Path(__file__).parents[1] / "formats/1/record.json").read_text(), "").images[
        0
    ]
    statement = provenance(part, read_lock(LOCK).model_copy(update={"packages": (app,)}), ())
    inputs = statement["predicate"]["buildDefinition"]["resolvedDependencies"]
    assert {"name": "source of app", "digest": {"gitCommit": COMMIT}} in inputs


def test_other_installers_get_it_as_an_archive(project, url):
    [app] = tomllib.loads(project.run("export").stdout)["packages"]
    assert app.keys() == {"name", "archive"} and app["archive"]["url"].endswith("/app-1-py3-none-any.whl")
