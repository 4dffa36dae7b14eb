"""`audit`, with the real osv-scanner on a folder of made-up advisories."""

import json
import zipfile

import pytest
import yaml

from tests.helpers.advisories import advisory
from tests.helpers.cli import gpubake
from tests.helpers.programs import put_on_path
from tests.helpers.subjects import image, package

pytestmark = pytest.mark.slow

STATUS = "Package: libc6\nStatus: install ok installed\nSource: glibc\nVersion: 2.36-9\n"


@pytest.fixture
def database(tmp_path, monkeypatch):
    put_on_path(monkeypatch, "osv-scanner")
    advisory(tmp_path / "osv", "OTHER-1", "unrelated")
    return tmp_path / "osv"


@pytest.fixture
def audit(project, database):
    def run(*flags, status=1):
        result = project.run("audit", "--database", database, "--json", *flags)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if result.stdout else result.stderr

    return run


def of(result, severity):
    return [each for each in result["findings"] if each["severity"] == severity]


def test_the_lowest_version_that_clears_it_is_taken_and_nothing_else_moves(project, index, database, audit):
    index.add("app", "1", requires=["my-lib", "other"])
    index.add("my-lib", "1.0")
    index.add("other", "1")
    project.lock()
    for version in ("1.1", "1.2", "1.4", "1.5", "2.0"):
        index.add("my-lib", version)
    index.add("my-lib", "1.3", requires=["absent"])
    index.add("other", "2")
    advisory(database, "TEST-1", "My_Lib", "1.2", aliases=["CVE-1"])
    advisory(database, "TEST-2", "my-lib", "1.3", introduced="1.2")

    files = {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}
    [found] = of(audit(), "error")
    assert found["message"] == "my-lib 1.0 has TEST-1, CVE-1" and found["fix"].endswith(
        "moves my-lib 1.0 -> 1.4"
    )
    assert files == {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}

    fixed = audit("--fix", status=0)
    assert (fixed["changes"], fixed["ok"], fixed["looked_up"]) == (["my-lib 1.0 -> 1.4"], True, 3)
    assert project.run("lock", "--check").exit_code == 0
    assert project.versions() == {"app": "1", "my-lib": "1.4", "other": "1"}
    assert "--require" not in next(project.root.glob("constraints/locks/*")).read_text()


def test_a_parent_moves_up_and_never_down(project, index, database, audit):
    index.add("app", "0.1", requires=["lib"])
    index.add("app", "1", requires=["lib<2"])
    index.add("lib", "1")
    index.add("lib", "2")
    project.lock()
    advisory(database, "TEST-1", "lib", "2")
    result = audit("--fix")
    assert result["changes"] == [] and "app 1 requires lib<2" in of(result, "error")[0]["why"]
    index.add("app", "2", requires=["lib"])
    assert audit("--fix", status=0)["changes"] == ["app 1 -> 2", "lib 1 -> 2"]


def test_the_rule_in_the_way_is_named_and_a_waiver_is_exact_and_expires(project, index, database, audit):
    index.add("app", "1")
    index.add("app", "2")
    project.rule("old-app", 'forbid = "app>=2"')
    advisory(database, "TEST-12", "app", "2")
    [found] = of(audit(), "error")
    assert "reason of old-app" in found["why"] and "--without-rule old-app" in found["fix"]
    for name, expires, status in (("TEST-1", 2999, 1), ("TEST-12", 2020, 1), ("TEST-12", 2999, 0)):
        waiver = f'check = "audit"\nmessage = "{name}"\nreason = "unused"\nexpires = {expires}-01-01\n'
        project.write("waivers.toml", f"[[checks.waivers]]\n{waiver}")
        result = audit(status=status)
    assert "waived until 2999-01-01: unused" in of(result, "note")[0]["message"]


def test_another_projects_lock_is_audited_and_not_changed(project, index, database, audit, tmp_path):
    index.add("app", "1")
    index.add("else", "1")
    index.add("app", "2")
    project.lock("--require", "app==1")
    [lock] = project.root.glob("build/locks/*")
    advisory(database, "TEST-1", "app", "2")
    assert "changes this project's lock" in audit(lock, "--fix", status=2)
    project.declare(["else"])
    assert of(audit(lock), "error")[0]["fix"] == "upgrade app; it is fixed in 2"


@pytest.mark.parametrize(
    ("release", "ecosystem"), [("debian 12", "Debian:12"), ("ubuntu 22.04", "Ubuntu:22.04:LTS")]
)
def test_an_images_system_is_looked_up_by_source_package(database, audit, tmp_path, release, ecosystem):
    files = {
        **package("torch", "2.1+cu130"),
        **package("elsewhere", "1", site="/opt/conda/lib/python3.9/site-packages"),
        "/etc/os-release": "ID={}\nVERSION_ID={}\n".format(*release.split()),
        "/var/lib/dpkg/status": STATUS,
    }
    subject = image(tmp_path, files)
    result = audit(subject, status=3)
    assert (result["ok"], result["looked_up"], result["total"]) == (False, 2, 3)
    assert f"has no data for {ecosystem}" in of(result, "skipped")[0]["message"]

    advisory(database, "TEST-1", "glibc", "2.36-10", ecosystem=ecosystem, age=40)
    advisory(database, "TEST-2", "glibc", ecosystem=ecosystem, age=50)
    advisory(database, "TEST-3", "glibc", "9", ecosystem="Debian:11")
    advisory(database, "TEST-4", "torch", "2.2", introduced="2.1")
    result = audit(subject)
    assert sorted(each["message"] for each in of(result, "error")) == [
        "glibc 2.36-9 (libc6) has TEST-1",
        "torch 2.1 has TEST-4",
    ]
    unfixed, old = of(result, "warning")
    assert unfixed["why"] == "TEST-2" and "is 40 days old" in old["message"]
    assert "bundled inside wheels" in of(result, "note")[-1]["message"]


def test_what_was_not_looked_up_is_never_clean(project, index, database, audit, tmp_path):
    index.add("app", "1")
    alpine = image(tmp_path, {**package("app", "1"), "/etc/os-release": "ID=alpine\n"})
    assert "it is alpine" in of(audit(alpine, status=3), "skipped")[0]["message"]
    said = project.run("audit", "--database", database, alpine).stdout.splitlines()[-1]
    assert "incomplete" in said and "none found" not in said

    data = advisory(database, "TEST-1", "app")
    (database / "TEST-1.json").write_text(json.dumps(data | {"references": 7}))
    assert "osv-scanner" in audit(status=3)
    (database / "TEST-1.json").write_text("{")
    assert "TEST-1.json does not hold valid" in audit(status=2)
    for path in database.iterdir():
        path.unlink()
    assert "holds no OSV advisory" in audit(status=2)

    (database / "TEST-1.yaml").write_text(yaml.safe_dump(data))
    with zipfile.ZipFile(database / "all.zip", "w") as archive:
        archive.writestr("TEST-2.json", json.dumps(data | {"id": "TEST-2"}))
    assert len(of(audit(), "error")) == 2


def test_a_scanner_that_is_missing_or_fails_gives_no_verdict(project, index, tmp_path, monkeypatch):
    index.add("app", "1")
    monkeypatch.setenv("PATH", str(tmp_path))
    for said in ("micromamba install", "no route"):
        result = gpubake("-C", project.root, "audit")
        assert (result.exit_code, result.stdout) == (3, "") and said in result.stderr
        (tmp_path / "osv-scanner").write_text(
            "#!/bin/sh\necho '{\"results\": []}'; echo no route >&2; exit 127"
        )
        (tmp_path / "osv-scanner").chmod(0o755)
