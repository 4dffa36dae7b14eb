"""grype, with a database of one made-up advisory, reads the SBOM."""

import json
import os
import sqlite3
import subprocess

import pytest

from builder.release.contents import Contents, Package
from builder.release.sbom import sbom
from builder.spec.lock import read_lock
from tests.formats.test_formats import LOCK
from tests.helpers.programs import program

ADVISORY = {"id": "CVE-2099-0001", "description": "made up"}
AFFECTED = {"ranges": [{"version": {"type": "deb", "constraint": "< 2.36-10"}}]}
# grype adds the other tables and columns of its schema when it imports this.
DATABASE = f"""
create table db_metadata (build_timestamp datetime, model integer, revision integer, addition integer);
insert into db_metadata values ('2099-01-01 00:00:00+00:00', 6, 1, 0);
create table blobs (id integer primary key, value text);
insert into blobs values (1, '{json.dumps(ADVISORY)}'), (2, '{json.dumps(AFFECTED)}');
create table providers (id text primary key);
insert into providers values ('debian');
create table vulnerability_handles (id integer primary key, name, status, provider_id, blob_id);
insert into vulnerability_handles values (1, '{ADVISORY["id"]}', 'active', 'debian', 1);
create table packages (id integer primary key, ecosystem text, name text);
insert into packages values (1, 'deb', 'glibc');
create table operating_systems (id integer primary key, name text, release_id text, major_version text);
insert into operating_systems values (1, 'debian', 'debian', '12');
create table affected_package_handles (
    id integer primary key, vulnerability_id, operating_system_id, package_id, blob_id
);
insert into affected_package_handles values (1, 1, 1, 1, 2);
"""


@pytest.mark.slow
@pytest.mark.parametrize(("source", "matched"), [("glibc", ["libc6"]), ("libc6", [])])
def test_grype_finds_an_advisory_for_glibc_by_the_source_package(tmp_path, source, matched):
    settings = {
        "DB_CACHE_DIR": str(tmp_path / "cache"),
        "DB_AUTO_UPDATE": "false",
        "CHECK_FOR_APP_UPDATE": "false",
    }
    env = os.environ | {f"GRYPE_{name}": value for name, value in settings.items()}

    def grype(*arguments):
        done = subprocess.run(
            [program("grype"), *arguments], env=env, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    sqlite3.connect(tmp_path / "vulnerability.db").executescript(DATABASE).connection.close()
    grype("db", "import", "vulnerability.db")
    versions = {"version": "2.36-9", "source_version": "2.36-9"}
    libc = Package(kind="deb", name="libc6", arch="arm64", source=source, **versions)
    contents = Contents(packages=(libc,), distribution="debian", version="12")
    (tmp_path / "sbom.json").write_text(sbom(read_lock(LOCK), (), contents))
    found = json.loads(grype("sbom:sbom.json", "--output", "json"))["matches"]
    assert [(each["artifact"]["name"], each["vulnerability"]["id"]) for each in found] == [
        (name, ADVISORY["id"]) for name in matched
    ]
