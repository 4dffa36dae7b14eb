"""Locking, against `uv pip compile` on the same roots, overrides and index."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import uv
from packaging.requirements import Requirement
from packaging.version import Version

from benchmarks.measure import GPUBAKE, Figure, Usage, median, run
from builder.index import settings
from builder.index.indexes import Indexes
from builder.resolve.locks import compute_lock
from builder.spec.fields import name_of
from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.project import Project
from builder.spec.select import Choice, matrix, select_target
from builder.spec.target import Target

PEER = "uv pip compile"


class Solving:
    def __init__(self, project: Project, scratch: Path, runs: int) -> None:
        self.project, self.scratch, self.runs = project, scratch, runs
        self.target = select_target(project.spec, Choice())
        self._lock = cache(partial(compute_lock, project))

    def solve(self) -> Iterator[Figure]:
        ours, bare, peer = self._alternate(
            lambda: self._ours(self._folder(), ["lock"]),
            lambda: self._ours(self._folder(), ["lock"], GPUBAKE_NO_SHIPPED_FACTS="1"),
            lambda: self._peer(self._folder(), [self.target]),
        )
        yield Figure("Solve one target afresh", ours.seconds, "s", peer.seconds, PEER, 4)
        yield Figure("  fetched", ours.received / 1e6, "MB", limit=150)
        yield from _cold_figures("  without any shipped wheel facts", bare, peer)
        if release := self._release_with_no_file():
            target = select_target(self.project.spec, Choice(release=release))
            ours, peer = self._alternate(
                lambda: self._ours(self._folder(), ["lock", "--release", release]),
                lambda: self._peer(self._folder(), [target]),
            )
            yield from _cold_figures(f"Solve {release}, which has no file or lock", ours, peer)

    def _release_with_no_file(self) -> str | None:
        """The newest one before the default. Only wheels that it shares with others have shipped facts."""
        spec = self.project.spec
        listed = {file.version for file in Indexes(spec, self.target).files(spec.stack.name)}
        older = [each for each in listed if each < Version(spec.stack.release) and not each.is_prerelease]
        return next(
            (text for text in map(str, sorted(older, reverse=True)) if text not in spec.releases), None
        )

    def upgrade(self) -> Iterator[Figure]:
        folder = self._folder()
        both = (lambda: self._ours(folder, ["lock", "--upgrade"]), lambda: self._peer(folder, [self.target]))
        for warm_up in both:
            warm_up()
        ours, peer = self._alternate(*both, times=3)  # The two are close, and each run is short.
        yield Figure("lock --upgrade, warm cache", ours.seconds, "s", peer.seconds, PEER, 1)

    def matrix(self) -> Iterator[Figure]:
        targets = matrix(self.project.spec)
        ours, peer = self._alternate(
            lambda: self._ours(self._folder(), ["lock", "--all"]), lambda: self._peer(self._folder(), targets)
        )
        yield Figure(
            f"Lock all {len(targets)} targets, cold",
            ours.seconds,
            "s",
            peer.seconds,
            f"{PEER} in a loop",
            1.5,
        )

    def _alternate(self, *contenders: Callable[[], Usage], times: int = 1) -> list[Usage]:
        """In turns, so that a slow minute of the index falls on all of them."""
        rounds = [[contender() for contender in contenders] for _ in range(self.runs * times)]
        return [median(each) for each in zip(*rounds, strict=True)]

    def _folder(self) -> Path:
        """A copy of the project with no locks and empty caches."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        shutil.copytree(
            self.project.constraints, folder / "constraints", ignore=shutil.ignore_patterns("locks")
        )
        return folder

    def _ours(self, folder: Path, arguments: Sequence[str], **env: str) -> Usage:
        return run(
            [*GPUBAKE, "-C", folder, *arguments], {"GPUBAKE_INDEX_CACHE_DIR": str(folder / "cache"), **env}
        )

    def _peer(self, folder: Path, targets: Sequence[Target]) -> Usage:
        total = Usage()
        for target in targets:
            roots, overrides = _uv_inputs(self.project.spec, self._lock(target))
            (folder / "in.txt").write_text("\n".join(roots))
            (folder / "overrides.txt").write_text("\n".join(overrides))
            platform = f"{target.machine}-manylinux_{target.glibc.replace('.', '_')}"
            command = [uv.find_uv_bin(), "pip", "compile", folder / "in.txt", "--no-config", "--upgrade"]
            command += ["--overrides", folder / "overrides.txt", "--generate-hashes", "--no-build"]
            command += ["--python-version", target.python, "--python-platform", platform]
            usage = run([*command, "--prerelease=allow"], uv_settings(folder))
            total.seconds += usage.seconds
            total.cpu += usage.cpu
            total.received += usage.received
        return total


def uv_settings(folder: Path) -> dict[str, str]:
    """Returns the variables that give uv gpubake's index, and a cache in `folder`."""
    index, bundle = settings.main_index(), settings.certificate()
    env = {"UV_DEFAULT_INDEX": index if isinstance(index, str) else index.reveal()}
    return env | {"UV_CACHE_DIR": str(folder / "uv")} | ({"SSL_CERT_FILE": str(bundle)} if bundle else {})


def _cold_figures(work: str, ours: Usage, peer: Usage) -> Iterator[Figure]:
    yield Figure(work, ours.seconds, "s", peer.seconds, PEER, 2)
    yield Figure("    processor time", ours.cpu, "s", peer.cpu, PEER)
    yield Figure("    fetched", ours.received / 1e6, "MB", peer.received / 1e6, PEER)


def _uv_inputs(spec: Spec, lock: Lock) -> tuple[list[str], list[str]]:
    """The target as uv can be told it. It knows no variants, so it is handed the one that gpubake found."""
    target = lock.target
    roots = []
    for text in spec.stack.requires:
        root = text.replace("{release}", target.release)
        variants = [lock.package(name_of(choice)) for choice in spec.variants.get(name_of(root), ())]
        roots += [f"{package.name}=={package.version}" for package in variants if package] or [root]
    roots += [] if target.base_toolkit else spec.cuda[target.cuda].toolkit
    overrides = [
        each.with_
        for rule in spec.rules_for(target)
        for each in rule.override
        if (package := lock.package(name_of(each.with_)))
        and package.version in Requirement(each.with_).specifier
    ]
    return roots, overrides
