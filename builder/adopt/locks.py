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

from builder.adopt.pyproject import (
    add_build_settings,
    add_modifiers,
    choose,
    leave_out_itself,
    name_and_version,
)
from builder.adopt.stack import Environment, ExistingStack, Tables, holds, written
from builder.errors import BadInput
from builder.resolve.sources import uv
from builder.spec.environment import marker_values
from builder.spec.fields import MACHINES

_UV_FORMAT = 1
_FORK = re.compile(r"""extra (==|!=) ['"]([^'"]+)['"]""")
_TABLES = {"extra": "optional-dependencies", "group": "dev-dependencies"}

_Part = tuple[str, str]
"""What is in use of a package: ("project", ""), ("extra", NAME) or ("group", NAME)."""
_PLAIN = ("project", "")
_Step = tuple[Tables, _Part, list[Tables]]
"""A part that uv would install, with its package and the edges that hold."""


def read_uv_lock(stack: ExistingStack, data: Tables, path: Path) -> None:
    """The project's dependencies become roots, and all that they reach is pinned."""
    if data["version"] != _UV_FORMAT:
        raise BadInput(f"{path} is in uv's format {data['version']}, and gpubake reads format {_UV_FORMAT}")
    stack.requires_python = SpecifierSet(data.get("requires-python", ""))
    lock, manifest = _UvLock(data["package"], path), data.get("manifest", {})
    top = [p for p in data["package"] if "." in (p["source"].get("editable"), p["source"].get("virtual"))]
    for project in top:
        name_and_version(stack, project)
    # A workspace whose root is no project keeps that root's groups in the manifest.
    root = {"name": "", "source": {"virtual": "."}, "dev-dependencies": manifest.get("dependency-groups", {})}
    owners = [*(top or (p for name in manifest.get("members", []) for p in lock.by_name[name])), root]
    extras, groups = _declared(owners, "extra", "provides-extras"), _declared(owners, "group", "requires-dev")
    settings = uv.settings_of(path.parent)
    groups = choose(stack, extras, groups, settings, data.get("conflicts", ()))
    parts = [_PLAIN, *(("extra", each) for each in stack.extras), *(("group", each) for each in groups)]

    reached: dict[int, tuple[Tables, dict[Environment, list[str]]]] = {}
    for environment in stack.environments:
        for package, (kind, name), edges in lock.walk([(o, p) for o in owners for p in parts], environment):
            lines = reached.setdefault(id(package), (package, {}))[1].setdefault(environment, [])
            marker = kind == "extra" and package not in owners and f"extra == '{name}'"
            lines += [written(edge["name"], edge.get("extra", ()), marker=marker) for edge in edges]
    for package, requires in reached.values():
        if not _add_uv_package(stack, package, requires, path.parent, package in owners) or package in owners:
            needed = defaultdict(set)
            for environment, lines in requires.items():
                for line in lines:
                    needed[line.partition(" ;")[0]].add(environment)
            for text, where in needed.items():
                stack.add(stack.requires, written(text, marker=stack.marker_for(where)))
    # The project's extras may ask for one another, and the walk has followed those already.
    names = {each["name"] for each, _ in reached.values() if "virtual" in each["source"] or each in owners}
    stack.requires = [each for each in stack.requires if each.url or each.name not in names]
    add_modifiers(stack, manifest.get("overrides", ()), manifest.get("excludes", ()), path.parent)
    add_build_settings(stack, settings, manifest.get("dependency-metadata", ()))


def _declared(packages: list[Tables], kind: str, metadata_key: str) -> list[str]:
    """Returns the names of these packages' extras or groups. Only their metadata has the empty ones."""
    tables = ((*p.get(_TABLES[kind], ()), *p.get("metadata", {}).get(metadata_key, ())) for p in packages)
    return sorted({name for names in tables for name in names})


class _UvLock:
    def __init__(self, packages: list[Tables], path: Path) -> None:
        self._path, self.by_name = path, defaultdict[str, list[Tables]](list)
        for package in packages:
            self.by_name[package["name"]].append(package)

    def walk(self, roots: list[tuple[Tables, _Part]], environment: Environment) -> list[_Step]:
        """Where extras conflict, markers ask which parts are in use. So it repeats until it finds no more."""
        active = {_fork_name(package, part) for package, part in roots}
        while True:
            found = list(self._steps(list(roots), environment, active))
            if (in_use := {_fork_name(package, part) for package, part, _ in found}) <= active:
                return found
            active |= in_use

    def _steps(
        self, queue: list[tuple[Tables, _Part]], environment: Environment, active: Collection[str]
    ) -> Iterator[_Step]:
        def decided(fork: re.Match[str]) -> str:
            return f"os_name {'==' if (fork[2] in active) == (fork[1] == '==') else '!='} 'posix'"

        seen = {(id(package), part) for package, part in queue}
        for package, (kind, name) in queue:
            edges = package.get(_TABLES[kind], {}).get(name, ()) if name else package.get("dependencies", ())
            edges = [e for e in edges if _holds(_FORK.sub(decided, e.get("marker", "")), environment)]
            yield package, (kind, name), edges
            for edge in edges:
                keys, named = edge.keys() & {"version", "source"}, self.by_name[edge["name"]]
                if not (needed := next((p for p in named if all(edge[k] == p.get(k) for k in keys)), None)):
                    problem = f"{package['name']} requires {edge['name']}, which is not in the lock"
                    raise BadInput(f"{self._path}: {problem}")
                for part in (_PLAIN, *(("extra", extra) for extra in edge.get("extra", ()))):
                    if (id(needed), part) not in seen:
                        seen.add((id(needed), part))
                        queue.append((needed, part))


def _fork_name(package: Tables, part: _Part) -> str:
    """Returns the made-up extra by which uv's markers ask whether a package's part is in use."""
    return f"{part[0]}-{len(package['name'])}-{package['name']}-{part[1]}".rstrip("-")


_marker = cache(Marker)


@cache
def _holds(marker: str, environment: Environment) -> bool:
    return not marker or holds(_marker(marker), environment)


def _add_uv_package(
    stack: ExistingStack, package: Tables, requires: dict[Environment, list[str]], folder: Path, own: bool
) -> bool:
    """Pins a package wherever it is reached. Returns whether the project will install it."""
    name, source, marker, files = package["name"], package["source"], stack.marker_for(requires), {}
    if "virtual" in source:
        if own and name:
            leave_out_itself(stack, name)
        return False
    for each in (*package.get("wheels", ()), *filter(None, [package.get("sdist")])):
        location = each.get("filename") or each.get("url") or each.get("path") or "sdist"
        files[_file_name(location)] = [each["hash"]] if "hash" in each else []
    without_wheel = stack.add_files(name, requires, files)
    if "registry" in source:
        stack.add(stack.pins, written(name, (), f"=={package['version']}", marker))
        stack.add_index(source["registry"], folder, name, requires)
    else:
        text = written(name, (), f" @ {_uv_reference(source, next(iter(files.values()), []))}", marker)
        if not stack.add(stack.requires if own else stack.pins, text, name, folder, own):
            return False
    # uv has asked the back ends already. A folder's own files stay the truth, since they may change.
    if "version" in package and ("git" in source or "sdist" in package):
        answers, pin = defaultdict(list), f"{name}=={package['version']}"
        for environment in without_wheel:
            answers[tuple(dict.fromkeys(requires[environment]))].append(environment)
        for lines, where in answers.items():
            stack.actions.append((where, "metadata", {"package": pin, "requires": list(lines)}))
    return True


def _uv_reference(source: Tables, hashes: list[str]) -> str:
    if "git" in source:
        url, address = urlsplit(source["git"]), re.split("[#?]", source["git"])[0]
        inner = dict(parse_qsl(url.query)).get("subdirectory")
        return uv.reference({"git": address, "rev": url.fragment, "subdirectory": inner}, Path())
    if "url" not in source:
        return quote(source.get("editable") or source.get("directory") or source["path"])
    # With the file's sha256, locking need not download all of the file.
    text, sha256 = uv.reference(source, Path()), next((h for h in hashes if h.startswith("sha256:")), None)
    return f"{text}{'&' if '#' in text else '#'}{sha256.replace(':', '=')}" if sha256 else text


def read_pylock(stack: ExistingStack, data: Tables, path: Path) -> None:
    """Every package becomes a root, since the format does not say which were asked for."""
    lock = Pylock.from_dict(data)
    stack.requires_python = lock.requires_python or SpecifierSet()
    stack.choose(lock.extras or (), lock.dependency_groups or (), lock.default_groups or ())
    groups = frozenset((*(lock.default_groups or ()), *stack.groups))
    chosen: Tables = {"extras": frozenset(stack.extras), "dependency_groups": groups}
    values = {(a, p): {**marker_values(MACHINES[a], p), **chosen} for a, p in stack.environments}
    for package in lock.packages:
        marker = package.marker
        if where := [each for each in values if not marker or marker.evaluate(values[each], "lock_file")]:
            _add_from_pylock(stack, package, where, path.parent)


def _add_from_pylock(stack: ExistingStack, package: Package, where: list[Environment], folder: Path) -> None:
    name, wanted, own = package.name, f"=={package.version}", False
    if vcs := package.vcs:
        repository = vcs.url or (folder / str(vcs.path)).as_uri()
        source = {"git": repository, "rev": vcs.commit_id, "subdirectory": vcs.subdirectory}
        wanted = f" @ {uv.reference(source, folder)}"
    elif directory := package.directory:
        wanted = f" @ {quote(str(Path(directory.path, directory.subdirectory or '')))}"
        own = Path(directory.path) == Path()
    elif archive := package.archive:
        source = {"url": archive.url or quote(str(archive.path)), "subdirectory": archive.subdirectory}
        wanted = f" @ {_uv_reference(source, [f'{k}:{v}' for k, v in archive.hashes.items()])}"
    elif package.version is None:
        stack.leave_out(name, "it has no version; add one to `requires`", package=name)
        return
    if stack.add(stack.requires, written(name, (), wanted, stack.marker_for(where)), name, folder, own):
        files = {}
        listed: list[PackageWheel | PackageSdist | None] = [*(package.wheels or ()), package.sdist]
        for file in filter(None, listed):
            hashes = [f"{kind}:{digits}" for kind, digits in file.hashes.items()]
            files[_file_name(file.name or file.url or file.path or "")] = hashes
            if file.path and not (file.url or package.index):
                stack.add_index(str(Path(file.path).parent), folder, name, where)
        if package.index:
            stack.add_index(package.index, folder, name, where)
        stack.add_files(name, where, files)


def _file_name(location: str) -> str:
    return unquote(urlsplit(location).path).rpartition("/")[2]
