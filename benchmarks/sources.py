"""A rebuild from a new commit, against Dockerfiles that copy the tree. Only the peers install the stack."""

import json
import logging
import shlex
import tarfile
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks import peer
from benchmarks.measure import Usage, measured, median, run
from benchmarks.workspace import Workspace
from builder.build.sources import with_sources
from builder.dockerfile.folder import render_locks
from builder.errors import BadInput
from builder.index.indexes import Indexes
from builder.resolve.locks import ensure_lock
from builder.resolve.options import LockOptions
from builder.spec.lock import Lock, LockedPackage
from builder.spec.project import Project
from builder.spec.select import NO_GPU, Choice, select_target

log = logging.getLogger("builder.benchmarks")

# The peers build the wheel as gpubake does, with the same requirements and variables.
_START = """\
FROM system AS uv
COPY uv.txt .
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=certificate \\
    . /run/secrets/mirrors && python3 -m venv /opt/uv && /opt/uv/bin/pip install -r uv.txt && \\
    /opt/uv/bin/uv pip install --python /opt/uv --upgrade {build_requires}

FROM system
ENV PATH={venv}/bin:$PATH
"""
_RUN = """\
RUN --mount=from=uv,source=/opt/uv,target=/opt/uv --mount=source=requirements.txt,target=requirements.txt \\
    --mount=type=cache,target=/root/.cache/uv \\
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
    def __init__(self, source: Project, lock: Lock, scratch: Path, checkout: Path | None, runs: int) -> None:
        """`checkout` is a git repository of the stack's package. It is cloned, and left as it is."""
        self.scratch, self.runs, self.tree = scratch, runs, scratch / "checkout"
        self.trees: list[tuple[Lock, Path]] = []
        """The lock and the peers' context of the first commit and of the second, once `ours` has run."""
        if checkout:
            run(["git", "clone", "--quiet", "--recurse-submodules", checkout.resolve(), self.tree])
        else:
            self._tree_from_wheel(source, lock)

    def ours(self, space: Workspace) -> float:
        """`space` has its image built, so the first build from source, which is not timed, is short."""
        first = self._ours(space)
        rebuilds = [self._ours_after_commit(space, first) for _ in range(self.runs)]
        for name, lock in (("first", first), ("changed", rebuilds[0][1])):
            with tarfile.open(Indexes(space.project.spec, lock.target).fetch(_from_tree(lock))) as archive:
                archive.extractall(self.scratch / name / "tree", filter="tar")
            self.trees.append((lock, self.scratch / name))
        return median([usage for usage, _ in rebuilds]).seconds

    def peers(self, space: Workspace) -> Iterator[tuple[str, float]]:
        first, changed = self.trees
        before, _ = _peer(space, _DEPENDENCIES_FIRST, *first, peer.ZSTD_EXPORT)
        after, seconds = _peer(space, _DEPENDENCIES_FIRST, *changed)
        yield "peer careful source", seconds
        # The other peer reuses nothing of an earlier build but uv's cache, which is filled by now.
        for image in (before, after):
            space.engine.remove_image(image)
        space.drop_installs()
        yield "peer source", _peer(space, _COPY_FIRST, *changed)[1]

    def _ours(self, space: Workspace) -> Lock:
        """Does all that `image --source` does, but for the checks."""
        project, choice = space.project, Choice(arch=space.arch, gpu=NO_GPU)
        choice, options = with_sources(project, choice, LockOptions(), [str(self.tree)])
        lock = ensure_lock(project, select_target(project.spec, choice), options).lock
        render_locks(project, [lock], one_off=True)
        space.build(lock)
        return lock

    def _ours_after_commit(self, space: Workspace, first: Lock) -> tuple[Usage, Lock]:
        package = _from_tree(first)
        assert package.tree
        module = package.name.replace("-", "_")
        path = next((self.tree / package.tree.subdirectory).rglob(f"{module}/__init__.py"), None)
        if path is None:
            raise BadInput(f"the tree has no {module}/__init__.py to change")
        path.write_text(f"{path.read_text()}\n_changed = {uuid.uuid4().hex!r}\n")
        self._commit()
        with measured() as usage:
            lock = self._ours(space)
        log.info("Rebuilt from a new commit in %.1f s", usage.seconds)
        return usage, lock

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

    def _tree_from_wheel(self, source: Project, lock: Lock) -> None:
        """Makes a repository of the locked wheel's files, less its compiled ones."""
        spec = source.spec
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


def _peer(
    space: Workspace,
    template: str,
    lock: Lock,
    context: Path,
    export: Mapping[str, str] = peer.DEFAULT_EXPORT,
) -> tuple[str, float]:
    """Returns the image's ID, and the seconds that its build took."""
    package = _from_tree(lock)
    assert package.tree
    assert package.source
    dockerfile = template.format(
        venv=space.project.spec.image.venv,
        build_requires=shlex.join(package.source.build_requires),
        env=" ".join(f"{name}={shlex.quote(value)}" for name, value in package.source.env.items()),
        folder=shlex.quote(f"/src/{package.tree.subdirectory}"),
    )
    with measured() as usage:
        image = peer.build(space, lock, dockerfile, context, export)
    return image, usage.seconds


def _from_tree(lock: Lock) -> LockedPackage:
    return next(package for package in lock.packages if package.tree)
