"""Reading a uv.lock or a pylock.toml."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from packaging.markers import Marker
from packaging.pylock import Package, PackageSdist, PackageWheel, Pylock
from packaging.specifiers import SpecifierSet

from builder.adopt.pyproject import add_build_settings, add_metadata, add_modifiers, choose, name_and_version
from builder.adopt.stack import SUPPLY_IT, Environment, ExistingStack, Tables, holds, written
from builder.errors import BadInput
from builder.resolve.sources import uv
from builder.spec.environment import marker_values
from builder.spec.fields import MACHINES

_UV_FORMAT = 1
_FORK = re.compile(r"""extra (==|!=) ['"]([^'"]+)['"]""")


def read_uv_lock(stack: ExistingStack, data: Tables, path: Path) -> None:
    """The project's dependencies become roots, and all that they reach is pinned."""
    if data["version"] != _UV_FORMAT:
        raise BadInput(f"{path} is in uv's format {data['version']}, and gpubake reads format {_UV_FORMAT}")
    stack.requires_python = SpecifierSet(data.get("requires-python", ""))
    lock, manifest = _UvLock(data["package"], path), data.get("manifest", {})
    top = [p for p in lock.packages if "." in (p["source"].get("editable"), p["source"].get("virtual"))]
    members = top or [p for name in manifest.get("members", []) for p in lock.by_name[name]]
    for project in top:
        name_and_version(stack, project)
    # A workspace whose root is no project keeps that root's groups in the manifest.
    owners = [
        *members,
        {"name": "", "source": {"virtual": "."}, "dev-dependencies": manifest.get("dependency-groups", {})},
    ]
    known = [{name for p in owners for name in _declared(p, *keys)} for keys in _OPTIONAL]
    settings = uv.settings_of(path.parent)
    groups = choose(stack, sorted(known[0]), sorted(known[1]), settings, data.get("conflicts", ()))
    parts = ["", *(f"extra-{each}" for each in stack.extras), *(f"group-{each}" for each in groups)]

    reached: dict[int, tuple[Tables, dict[Environment, list[str]]]] = {}
    for environment in stack.environments:
        for package, part, edge in lock.walk(owners, parts, environment):
            lines = reached.setdefault(id(package), (package, {}))[1].setdefault(environment, [])
            if edge:
                extra = part.startswith("extra-") and package not in owners and f"extra == '{part[6:]}'"
                lines.append(written(edge["name"], edge.get("extra", ()), marker=extra))
    for package, requires in reached.values():
        is_installed = _add_uv_package(stack, package, requires, path.parent, own=package in owners)
        if package in owners or not is_installed:
            texts = (line.partition(" ;")[0] for lines in requires.values() for line in lines)
            for text in dict.fromkeys(texts):
                where = [
                    each for each, lines in requires.items() if text in (n.partition(" ;")[0] for n in lines)
                ]
                stack.add(stack.requires, written(text, marker=stack.marker_for(where)))
    # The project's extras may ask for one another, and the walk has followed those already.
    names = {each["name"] for each, _ in reached.values() if "virtual" in each["source"] or each in owners}
    stack.requires = [each for each in stack.requires if each.url or each.name not in names]
    add_modifiers(stack, manifest.get("overrides", ()), manifest.get("excludes", ()), path.parent)
    add_metadata(stack, manifest.get("dependency-metadata", ()))
    add_build_settings(stack, settings)


_OPTIONAL = (("optional-dependencies", "provides-extras"), ("dev-dependencies", "requires-dev"))


def _declared(package: Tables, table: str, metadata_key: str) -> list[str]:
    """Returns the names of a package's extras or groups. Only its metadata has the empty ones."""
    return [*package.get(table, ()), *package.get("metadata", {}).get(metadata_key, ())]


class _UvLock:
    def __init__(self, packages: list[Tables], path: Path) -> None:
        self.packages, self._path = packages, path
        self.by_name: dict[str, list[Tables]] = defaultdict(list)
        for package in packages:
            self.by_name[package["name"]].append(package)

    def walk(
        self, roots: list[Tables], parts: list[str], environment: Environment
    ) -> list[tuple[Tables, str, Tables | None]]:
        """Returns each package that uv would install with each of its edges, and once with None.

        A part is "", "extra-NAME" or "group-NAME". Where extras conflict, markers ask which parts are in
        use, and so the walk is repeated until it has found no further one.
        """
        active = frozenset(_fork_name(package, part) for package in roots for part in parts)
        while True:
            found = list(self._edges(roots, parts, environment, active))
            in_use = active | {_fork_name(package, part) for package, part, _ in found}
            if in_use == active:
                return found
            active = in_use

    def _edges(
        self, roots: list[Tables], parts: list[str], environment: Environment, active: Collection[str]
    ) -> Iterator[tuple[Tables, str, Tables | None]]:
        queue = [(package, part) for package in roots for part in parts]
        seen = {(id(package), part) for package, part in queue}
        for package, part in queue:
            yield package, part, None
            kind, _, name = part.partition("-")
            table = package.get("optional-dependencies" if kind == "extra" else "dev-dependencies", {})
            for edge in table.get(name, ()) if part else package.get("dependencies", ()):
                marker = _FORK.sub(
                    lambda m: f"os_name {'==' if (m[2] in active) == (m[1] == '==') else '!='} 'posix'",
                    edge.get("marker", ""),
                )
                if marker and not _holds(marker, environment):
                    continue
                yield package, part, edge
                fits = (
                    p
                    for p in self.by_name[edge["name"]]
                    if all(edge.get(k, p.get(k)) == p.get(k) for k in ("version", "source"))
                )
                if (needed := next(fits, None)) is None:
                    raise BadInput(
                        f"{self._path}: {package['name']} requires {edge['name']}, which is not in the lock"
                    )
                for each in ("", *(f"extra-{extra}" for extra in edge.get("extra", ()))):
                    if (id(needed), each) not in seen:
                        seen.add((id(needed), each))
                        queue.append((needed, each))


def _fork_name(package: Tables, part: str) -> str:
    """Returns the made-up extra by which uv's markers ask whether a package's part is in use."""
    kind, _, name = (part or "project").partition("-")
    return f"{kind}-{len(package['name'])}-{package['name']}-{name}".rstrip("-")


_marker = cache(Marker)


@cache
def _holds(marker: str, environment: Environment) -> bool:
    return holds(_marker(marker), environment)


def _add_uv_package(
    stack: ExistingStack, package: Tables, requires: dict[Environment, list[str]], folder: Path, own: bool
) -> bool:
    """Pins a package wherever it is reached. Returns whether the project will install it."""
    name, source, marker = package["name"], package["source"], stack.marker_for(requires)
    if "virtual" in source:
        if own and name:
            stack.leave_out(
                f"{name} itself", f"uv does not install it; {SUPPLY_IT}", package=name, optional=True
            )
        return False
    listed = [*package.get("wheels", ()), *filter(None, [package.get("sdist")])]
    files = {
        _file_name(each.get("filename") or each.get("url") or each.get("path") or "sdist"): [each["hash"]]
        if "hash" in each
        else []
        for each in listed
    }
    tags = stack.add_files(name, requires, files) if files else []
    if "registry" in source:
        stack.add(stack.pins, written(name, (), f"=={package['version']}", marker))
        stack.add_index(source["registry"], folder, name, environments=requires)
    else:
        text = written(name, (), f" @ {_uv_reference(source, next(iter(files.values()), []))}", marker)
        if not stack.add(stack.requires if own else stack.pins, text, name, folder, own):
            return False
    # uv has asked the back ends already. A folder's own files stay the truth, since they may change.
    if "version" in package and ("git" in source or "sdist" in package):
        answers: dict[tuple[str, ...], list[Environment]] = {}
        for environment in (each for each in requires if not stack.has_wheel(tags, each)):
            answers.setdefault(tuple(dict.fromkeys(requires[environment])), []).append(environment)
        for lines, where in answers.items():
            stack.actions.append(
                (where, "metadata", {"package": f"{name}=={package['version']}", "requires": list(lines)})
            )
    return True


def _uv_reference(source: Tables, hashes: list[str]) -> str:
    if "git" in source:
        url = urlsplit(source["git"])
        inner = dict(parse_qsl(url.query)).get("subdirectory")
        address = source["git"].partition("#")[0].partition("?")[0]
        return uv.reference({"git": address, "rev": url.fragment, "subdirectory": inner}, Path())
    if "url" in source:
        return _with_hash(uv.reference(source, Path()), hashes)
    return quote(source.get("editable") or source.get("directory") or source["path"])


def _with_hash(url: str, hashes: list[str]) -> str:
    """Returns the URL with the file's sha256, so that locking need not download all of the file."""
    sha256 = next((each for each in hashes if each.startswith("sha256:")), None)
    return f"{url}{'&' if '#' in url else '#'}{sha256.replace(':', '=')}" if sha256 else url


def read_pylock(stack: ExistingStack, data: Tables, path: Path) -> None:
    """Every package becomes a root, since the format does not say which were asked for."""
    lock = Pylock.from_dict(data)
    stack.requires_python = lock.requires_python or SpecifierSet()
    stack.choose(lock.extras or (), lock.dependency_groups or (), lock.default_groups or ())
    groups = frozenset((*(lock.default_groups or ()), *stack.groups))
    chosen = {"extras": frozenset(stack.extras), "dependency_groups": groups}
    for package in lock.packages:
        where = [
            (arch, python)
            for arch, python in stack.environments
            if not package.marker
            or package.marker.evaluate({**marker_values(MACHINES[arch], python), **chosen}, "lock_file")
        ]
        if where:
            _add_pylock_package(stack, package, where, path.parent)


def _add_pylock_package(
    stack: ExistingStack, package: Package, where: list[Environment], folder: Path
) -> None:
    name, wanted, own = package.name, f"=={package.version}", False
    if vcs := package.vcs:
        repository = vcs.url or (folder / str(vcs.path)).as_uri()
        source = {"git": repository, "rev": vcs.commit_id, "subdirectory": vcs.subdirectory}
        wanted = f" @ {uv.reference(source, folder)}"
    elif directory := package.directory:
        wanted, own = (
            f" @ {quote(str(Path(directory.path, directory.subdirectory or '')))}",
            Path(directory.path) == Path(),
        )
    elif archive := package.archive:
        url = uv.reference(
            {"url": archive.url or quote(str(archive.path)), "subdirectory": archive.subdirectory}, folder
        )
        wanted = f" @ {_with_hash(url, [f'{kind}:{digits}' for kind, digits in archive.hashes.items()])}"
    elif package.version is None:
        stack.leave_out(name, "it has no version; add one to `requires`", package=name)
        return
    if stack.add(stack.requires, written(name, (), wanted, stack.marker_for(where)), name, folder, own):
        files = {}
        listed: list[PackageWheel | PackageSdist | None] = [*(package.wheels or ()), package.sdist]
        for file in filter(None, listed):
            files[_file_name(file.name or file.url or file.path or "")] = [
                f"{k}:{v}" for k, v in file.hashes.items()
            ]
            if file.path and not (file.url or package.index):
                stack.add_index(str(Path(file.path).parent), folder, name, environments=where)
        if package.index:
            stack.add_index(package.index, folder, name, environments=where)
        if files:
            stack.add_files(name, where, files)


def _file_name(location: str) -> str:
    return unquote(urlsplit(location).path).rpartition("/")[2]
