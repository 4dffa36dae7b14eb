"""A rebuild from a new commit, against Dockerfiles that copy the tree. Only the peers install the stack."""

import json
import logging
import shlex
import shutil
import tarfile
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks import peer
from benchmarks.measure import Figure, Usage, measured, median, run
from builder.build.options import BuildOptions
from builder.build.pipeline import build_lock
from builder.build.sources import with_sources
from builder.dockerfile.folder import render_locks
from builder.engine.buildx import cache_records, drop_records
from builder.errors import BadInput
from builder.index.indexes import Indexes
from builder.resolve.locks import ensure_lock
from builder.resolve.options import LockOptions
from builder.spec.lock import Lock, LockedPackage
from builder.spec.project import Project
from builder.spec.select import NO_GPU, Choice, select_target

if TYPE_CHECKING:
    from benchmarks.building import Building

log = logging.getLogger("builder.benchmarks")

_WORK = "Rebuild from a new commit"

# The peers build the wheel as gpubake does, with the same requirements and variables.
_START = """\
FROM system AS uv
RUN --mount=source=uv.txt,target=uv.txt --mount=type=secret,id=mirrors --mount=type=secret,id=certificate \\
    . /run/secrets/mirrors && python3 -m venv /opt/uv && /opt/uv/bin/pip install -r uv.txt && \\
    /opt/uv/bin/uv pip install --python /opt/uv --upgrade {build_requires}

FROM system
ENV PATH={venv}/bin:$PATH
"""
_RUN = """\
RUN --mount=from=uv,source=/opt/uv,target=/opt/uv --mount=source=requirements.txt,target=requirements.txt \\
    --mount=type=cache,id={cache},target=/root/.cache/uv \\
    --mount=type=secret,id=mirrors --mount=type=secret,id=certificate \\
    . /run/secrets/mirrors && export PATH=$PATH:/opt/uv/bin && """
_INSTALL = "uv pip install --python {venv} --compile-bytecode --link-mode=copy --no-deps "
_DEPENDENCIES = "uv venv --no-managed-python {venv} && " + _INSTALL + "-r requirements.txt"
_PACKAGE = (
    "{env} uv build --wheel --no-build-isolation --python /opt/uv -o /tmp/wheel {folder} && "
    f"{_INSTALL}/tmp/wheel/*.whl && rm -r /tmp/wheel"
)
_COPY_FIRST = f"{_START}COPY tree /src\n{_RUN}{_DEPENDENCIES} && {_PACKAGE}\n"
_DEPENDENCIES_FIRST = f"{_START}{_RUN}{_DEPENDENCIES}\nCOPY tree /src\n{_RUN}{_PACKAGE}\n"


class SourceRebuilds:
    def __init__(self, building: "Building", checkout: Path | None) -> None:
        """`checkout` is a git repository of the stack's package. It is cloned, and left as it is."""
        self.building, self.engine, scratch = building, building.engine, building.scratch
        self.tree = scratch / "checkout"
        if checkout:
            run(["git", "clone", "--quiet", "--recurse-submodules", checkout.resolve(), self.tree])
        else:
            self._tree_from_wheel()
        self.images: list[str] = []

    def time_ours(self, project: Project, runs: int) -> None:
        """`project` has its image built, so the first build from source, which is not timed, is short."""
        self.project = project
        try:
            self.first = self._ours()
            self.rebuilds = [self._ours_after_commit(self.first) for _ in range(runs)]
        finally:
            self._remove_images()

    def against_peers(self) -> Iterator[Figure]:
        ours, changed = median([usage for usage, _ in self.rebuilds]).seconds, self.rebuilds[0][1]
        cache, before = f"bench-{uuid.uuid4().hex[:8]}", cache_records(self.engine)
        try:
            self._peer(_DEPENDENCIES_FIRST, self.first, cache, peer.ZSTD_EXPORT)  # Not timed.
            careful = self._peer(_DEPENDENCIES_FIRST, changed, cache).seconds
            # The other peer reuses nothing of an earlier build but uv's cache, which is filled by now.
            self._remove_images()
            records = cache_records(self.engine)
            unused = [name for name in records.keys() - before.keys() if cache in records[name]]
            drop_records(self.engine, [name for name in unused if "cached mount" not in records[name]])
            plain = self._peer(_COPY_FIRST, changed, cache).seconds
        finally:
            self._remove_images()
            records = cache_records(self.engine)
            drop_records(self.engine, [name for name, record in records.items() if cache in record])
        yield Figure(_WORK, ours, "s", plain, peer.NAME, 0.1)
        yield Figure(_WORK, ours, "s", careful, "one that installs dependencies first")

    def _ours(self) -> Lock:
        """All that `image --source` does, but for the checks."""
        project, choice = self.project, Choice(arch=self.engine.arch, gpu=NO_GPU)
        choice, options = with_sources(project, choice, LockOptions(), [str(self.tree)])
        lock = ensure_lock(project, select_target(project.spec, choice), options).lock
        render_locks(project, [lock], one_off=True)
        self.images.append(
            build_lock(project, lock, self.engine, BuildOptions(base=self.building.base)).digest
        )
        return lock

    def _ours_after_commit(self, first: Lock) -> tuple[Usage, Lock]:
        package = _from_tree(first)
        assert package.tree
        module = package.name.replace("-", "_")
        path = next((self.tree / package.tree.subdirectory).rglob(f"{module}/__init__.py"), None)
        if path is None:
            raise BadInput(f"the tree has no {module}/__init__.py to change")
        path.write_text(f"{path.read_text()}\n_changed = {uuid.uuid4().hex!r}\n")
        self._commit()
        with measured() as usage:
            lock = self._ours()
        log.info("Rebuilt from a new commit in %.1f s", usage.seconds)
        return usage, lock

    def _peer(
        self, template: str, lock: Lock, cache: str, export: Mapping[str, str] = peer.DEFAULT_EXPORT
    ) -> Usage:
        package, context = _from_tree(lock), self.building.scratch / "peer"
        assert package.tree
        assert package.source
        shutil.rmtree(context, ignore_errors=True)
        with tarfile.open(Indexes(self.project.spec, lock.target).fetch(package)) as archive:
            archive.extractall(context / "tree", filter="tar")
        dockerfile = template.format(
            venv=f"/opt/{cache}",
            cache=cache,
            build_requires=shlex.join(package.source.build_requires),
            env=" ".join(f"{name}={shlex.quote(value)}" for name, value in package.source.env.items()),
            folder=shlex.quote(f"/src/{package.tree.subdirectory}"),
        )
        system = self.building.system(lock)
        log.info("Building a %s", peer.NAME)
        with measured() as usage:
            self.images.append(
                peer.build(self.project, lock, self.engine, system, dockerfile, context, export)
            )
        log.info("That took %.1f s", usage.seconds)
        return usage

    def _remove_images(self) -> None:
        while self.images:
            self.engine.remove_image(self.images.pop())

    def _commit(self) -> None:
        git: list[str | Path] = [
            "git",
            "-C",
            self.tree,
            "-c",
            "user.name=bench",
            "-c",
            "user.email=bench@localhost",
        ]
        run([*git, "add", "--all"])
        run([*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=Change a line"])

    def _tree_from_wheel(self) -> None:
        """Makes a repository of the locked wheel's files, less its compiled ones."""
        spec, lock = self.building.source.spec, self.building.lock
        package, indexes = lock.package(spec.stack.name), Indexes(spec, lock.target)
        if package is None:
            raise BadInput(f"the lock has no {spec.stack.name}", ways_out=["pass --source"])
        with zipfile.ZipFile(indexes.fetch(package)) as wheel:
            names = [
                name for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith(".so")
            ]
            wheel.extractall(self.tree / "src", names)
        requires = [
            each for each in indexes.facts(indexes.locate(package)).requires if "extra ==" not in each
        ]
        (self.tree / "pyproject.toml").write_text(
            f'[project]\nname = "{package.name}"\nversion = "{package.version}"\n'
            f'dependencies = {json.dumps(requires)}\n[tool.setuptools.package-data]\n"*" = ["*"]\n'
        )
        run(["git", "init", "--quiet", self.tree])
        self._commit()


def _from_tree(lock: Lock) -> LockedPackage:
    return next(package for package in lock.packages if package.tree)
