"""Looking packages up with osv-scanner, online or in a folder of OSV advisories."""

import json
import os
import subprocess
import zipfile
from collections.abc import Collection, Iterator
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from packaging.utils import canonicalize_name

from builder.cache import scratch
from builder.engine.process import failure, require_program
from builder.errors import BadInput, CannotRun

PYPI = "PyPI"
_YAML = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # Either leaves dates as text.


class Query(NamedTuple):
    ecosystem: str
    name: str
    version: str


class Vulnerability(NamedTuple):
    ids: tuple[str, ...]
    """Its advisories, and then their aliases."""
    summary: str
    score: str
    fixed: tuple[str, ...]
    """The versions that its advisories name as fixed."""


class Scanner:
    def __init__(self, database: Path | None) -> None:
        """With `database`, nothing leaves this machine."""
        require_program("osv-scanner", "an audit", "`micromamba install -c conda-forge osv-scanner`")
        self.database = database
        self.newest: dict[str, date] = {}
        """For each ecosystem that the database has, the day on which an advisory last changed."""
        self._advisories: dict[tuple[str, str], list[str]] = {}
        if database is None:
            return
        for path in sorted(database.rglob("*")):
            if not (path.is_dir() or any(part.startswith(".") for part in path.relative_to(database).parts)):
                self._load(path)
        if not self.newest:
            way_out = "name a folder with OSV's all.zip of each ecosystem, or with .json or .yaml advisories"
            raise BadInput(f"{database} holds no OSV advisory", ways_out=[way_out])

    def covers(self, ecosystem: str) -> bool:
        return self.database is None or ecosystem in self.newest

    def scan(self, queries: Collection[Query]) -> dict[Query, list[Vulnerability]]:
        """Returns an entry for each package that osv-scanner says it looked up."""
        if not queries:
            return {}
        with scratch() as folder:
            listed = {"results": [{"packages": [{"package": each._asdict()} for each in queries]}]}
            (folder / "packages.json").write_text(json.dumps(listed))
            command = ["osv-scanner", "scan", "source", "--format=json", "--all-packages", "--all-vulns"]
            command += ["--verbosity=warn", "--lockfile=osv-scanner:packages.json"]
            if self.database:
                self._write_database(folder / "osv-scanner", queries)
                command.append("--offline")
            env = os.environ | {"OSV_SCANNER_LOCAL_DB_CACHE_DIRECTORY": str(folder)}
            done = subprocess.run(command, cwd=folder, env=env, capture_output=True, errors="replace")
        # It exits 1 for vulnerabilities. Of an advisory that it cannot read, it only warns.
        if done.returncode not in (0, 1) or not done.stdout or (self.database and done.stderr.strip()):
            ways_out = ["use osv-scanner 2.2 or later", "pass --database on a machine with no internet"]
            raise failure("look the packages up with osv-scanner", done.stderr, CannotRun, ways_out)
        found = {}
        for entry in (each for result in json.loads(done.stdout)["results"] for each in result["packages"]):
            query = Query(*(entry["package"].get(field) for field in Query._fields))
            found[query] = [_vulnerability(query, group, entry) for group in entry.get("groups") or ()]
        return found

    def _load(self, path: Path) -> None:
        try:
            for advisory in (each for each in _documents(path) if isinstance(each, dict)):
                for affected in (each for each in advisory.get("affected") or () if "package" in each):
                    # Offline, osv-scanner compares names exactly, and would miss "Django" for "django".
                    ecosystem, affected["package"]["name"] = key = _key(affected["package"])
                    modified = date.fromisoformat(advisory["modified"][:10])
                    self.newest[ecosystem] = max(self.newest.get(ecosystem, modified), modified)
                    narrowed = advisory | {"id": advisory["id"], "affected": [affected]}
                    self._advisories.setdefault(key, []).append(json.dumps(narrowed))
        except (ValueError, KeyError, TypeError, yaml.YAMLError, zipfile.BadZipFile) as error:
            details = [repr(error)[:200]]
            raise BadInput(f"{path} does not hold valid OSV advisories", details=details) from None

    def _write_database(self, folder: Path, queries: Collection[Query]) -> None:
        """Writes the advisories about these packages, as osv-scanner keeps its own downloads."""
        merged: dict[str, dict[str, Any]] = {}
        for ecosystem, name in {query[:2] for query in queries}:
            by_id = merged.setdefault(ecosystem.partition(":")[0], {})
            for advisory in map(json.loads, self._advisories.get((ecosystem, name), ())):
                kept = by_id.setdefault(advisory["id"], advisory | {"affected": []})
                kept["affected"] += advisory["affected"]
        for ecosystem, advisories in merged.items():
            (folder / ecosystem).mkdir(parents=True)
            with zipfile.ZipFile(folder / ecosystem / "all.zip", "w") as archive:
                for number, advisory in enumerate(advisories.values()):
                    archive.writestr(f"{number}.json", json.dumps(advisory))


def _documents(path: Path) -> Iterator[Any]:
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            yield from (json.loads(archive.read(n)) for n in archive.namelist() if n.endswith(".json"))
    elif path.suffix == ".json":
        yield json.loads(path.read_bytes())
    elif path.suffix in (".yaml", ".yml"):
        yield yaml.load(path.read_bytes(), _YAML)


def _key(package: dict[str, str]) -> tuple[str, str]:
    ecosystem, name = package["ecosystem"], package["name"]
    return ecosystem, canonicalize_name(name) if ecosystem == PYPI else name


def _vulnerability(query: Query, group: dict[str, Any], entry: dict[str, Any]) -> Vulnerability:
    advisories = [each for each in entry["vulnerabilities"] if each["id"] in group["ids"]]
    fixed = (
        event["fixed"]
        for advisory in advisories
        for affected in advisory["affected"]
        if "package" in affected and _key(affected["package"]) == query[:2]
        for span in affected.get("ranges") or ()
        if span["type"] != "GIT"
        for event in span["events"]
        if "fixed" in event
    )
    upstream = (name for each in advisories for name in each.get("upstream") or ())
    summary = next(filter(None, (each.get(key) for key in ("summary", "details") for each in advisories)), "")
    ids = dict.fromkeys([*group["ids"], *(group.get("aliases") or ()), *upstream])
    return Vulnerability(tuple(ids), summary, group.get("max_severity", ""), tuple(dict.fromkeys(fixed)))
