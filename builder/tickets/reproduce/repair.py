"""`reproduce --fix`: the smallest change of packages that removes an environment's errors."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from builder.checks.rules.context import RuleContext
from builder.checks.rules.judge import judge
from builder.errors import NoSolution
from builder.findings import Finding
from builder.inventory.builds import (
    base_name,
    build_of,
    cuda_variants,
    framework_name,
    major_of,
    matches_any,
    pinned,
    runtimes,
)
from builder.inventory.diff import Difference, compare
from builder.inventory.model import Installed, Inventory
from builder.resolve.request import Request
from builder.resolve.solve import solve
from builder.spec.environment import parsed
from builder.spec.fields import name_of
from builder.spec.lock import Lock, LockedPackage
from builder.spec.model import Spec
from builder.spec.rules import Drop, Rule, Winner
from builder.spec.stack import MAIN_INDEX
from builder.spec.target import Target
from builder.tickets.collect_script import public_url
from builder.tickets.reproduce.wheels import ChosenWheel, WheelSelection
from builder.tickets.wheel_finder import WheelFinder, locked_packages

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Repair:
    packages: Mapping[str, Installed]
    """The environment afterwards."""
    difference: Difference
    wheels: Mapping[str, ChosenWheel]
    commands: tuple[str, ...]
    cuda: str

    @property
    def size(self) -> int:
        return len(self.difference.gpu_stack) + len(self.difference.packages)


def smallest_repair(broken: Inventory, found: Lock, selection: WheelSelection, finder: WheelFinder) -> Repair:
    """Returns the repair that changes the fewest packages, or raises NoSolution.

    It keeps the stack's release if any repair can, and keeps the CUDA unless torch itself has to change.
    """
    lead, refusals = framework_name(finder.spec) or "", []
    for keep_release in (True, False):
        repairs = []
        for cuda in _candidate_cudas(broken, found.target, finder.spec):
            target = found.target.model_copy(update={"cuda": cuda})
            try:
                repairs.append(_Repairer(broken, found, selection, finder, target).repair(keep_release))
            except NoSolution as refusal:
                refusals.append(refusal)
                continue
            if repairs[-1].packages.get(lead) == broken.packages.get(lead):
                break
        if repairs:
            return min(repairs, key=lambda repair: repair.size)
    raise refusals[0]


def _candidate_cudas(broken: Inventory, target: Target, spec: Spec) -> list[str]:
    """Returns the environment's CUDA, then each other that a part of its GPU stack was built for."""
    parts = [each for name, each in broken.packages.items() if spec.component_of(name)]
    majors = {build.major for each in parts if (build := build_of(each, broken, spec))} - {target.cuda_major}
    known = [*runtimes(broken, spec).values(), spec.stack.cuda, *spec.cuda]
    others = {major_of(cuda): cuda for cuda in reversed(known) if major_of(cuda) in majors}
    return [target.cuda, *([] if target.base_toolkit else others.values())]


@dataclass(frozen=True)
class _Repairer:
    """The resolver finds a coherent set near the broken one. Then each needless change is undone."""

    broken: Inventory
    found: Lock
    selection: WheelSelection
    finder: WheelFinder
    target: Target

    @property
    def spec(self) -> Spec:
        return self.finder.spec

    def repair(self, keep_release: bool) -> Repair:
        faults = [
            finding for finding in judge(self.broken, self.spec, self.target) if finding.severity == "error"
        ]
        blamed = {name for finding in faults for name in finding.packages}
        kept = {package.name: self._chosen_wheel(package) for package in self.found.packages}
        if not faults:
            return self._result(self.broken, kept, ())
        log.info(
            "Looking for a repair on CUDA %s%s", self.target.cuda, "" if keep_release else ", at any release"
        )
        lock = self._solve(blamed, keep_release)
        before = self.broken.packages
        solved = locked_packages(lock, self.finder)
        untouchable = {name: before[name] for name in self._frozen(blamed) & before.keys()}
        unchanged = {n: before[n] for n, p in solved.items() if n in before and before[n].sha256 == p.sha256}
        after = self._without_needless_changes({**solved, **unchanged, **untouchable})
        new = {p.name: p for p in lock.packages if p.name in after and after[p.name] != before.get(p.name)}
        wheels = {name: wheel for name, wheel in kept.items() if name in after}
        wheels |= {name: self._chosen_wheel(package) for name, package in new.items()}
        repaired = replace(self.broken, packages=dict(sorted(after.items())), cuda=self.target.cuda)
        return self._result(repaired, wheels, tuple(self._commands(repaired, new, faults)))

    def _result(
        self, after: Inventory, wheels: Mapping[str, ChosenWheel], commands: tuple[str, ...]
    ) -> Repair:
        a, b = (replace(each, complete=True, lock=None) for each in (self.broken, after))
        return Repair(after.packages, compare(a, b, self.spec), wheels, commands, self.target.cuda)

    def _chosen_wheel(self, package: LockedPackage) -> ChosenWheel:
        sha256, known = None if package.source else package.sha256, self.selection.wheels.get(package.name)
        return (
            known if known and known.sha256 == sha256 else ChosenWheel(package.name, package.version, sha256)
        )

    def _frozen(self, blamed: set[str]) -> set[str]:
        """Returns the packages to leave alone: missing ones, and harmless ones built for another CUDA.

        A blamed part of the GPU stack is never among them, since an index may have a better build.
        """
        packages, libraries = self.broken.packages, self.spec.support.libraries
        harmless = {
            name for name in packages if self._is_for_other_cuda(name) and not matches_any(name, libraries)
        }
        replaceable = {name for name in blamed & packages.keys() if self.spec.component_of(name)}
        return (self.selection.left_out | ((self.broken.absent | harmless) - blamed)) - replaceable

    def _is_for_other_cuda(self, name: str) -> bool:
        build = build_of(self.broken.packages[name], self.broken, self.spec)
        return build is not None and build.major != self.target.cuda_major

    def _solve(self, blamed: set[str], keep_release: bool) -> Lock:
        spec, packages = self.spec, self.broken.packages
        prefer = {name: str(version) for name, each in packages.items() if (version := parsed(each.version))}
        for name, group in spec.groups.items():
            chosen = [prefer[each] for each in map(name_of, spec.variants[group]) if each in prefer]
            prefer |= {name: chosen[0]} if chosen and name not in prefer else {}
        own = [p for p in self.selection.wheels.values() if p.path and p.sha256 and p.name not in blamed]
        request = Request(
            prefer=prefer,
            prefer_hashes=frozenset(each.sha256 for each in packages.values() if each.sha256),
            wheels={wheel.path: wheel.sha256 for wheel in own if wheel.path and wheel.sha256},
            first=tuple(filter(None, [spec.stack.name, framework_name(spec)])),
        )
        # A base with a toolkit of its own keeps the resolver from adding one.
        target = self.target.model_copy(update={"features": (), "base_toolkit": True})
        indexes = self.finder.indexes(target)
        roots = sorted(set(self._roots(blamed)))
        stack = packages.get(spec.stack.name)
        if keep_release and stack and stack.name in roots:
            roots.append(pinned(stack))
        return solve(self._repair_spec(roots, blamed), target, indexes, request)

    def _roots(self, blamed: set[str]) -> Iterator[str]:
        """Yields the names to require: every package but the forbidden and another CUDA's spares."""
        spec, frozen = self.spec, self._frozen(blamed)
        forbidden = {each for rule in spec.rules_for(self.target) for each in rule.forbid}
        for name in self.broken.packages:
            other_cuda = self._is_for_other_cuda(name)
            spare = other_cuda and (
                matches_any(name, spec.support.libraries) or cuda_variants(name, self.broken)
            )
            if name not in frozen and name not in forbidden and not spare:
                yield spec.groups.get(name, name) if other_cuda else name

    def _repair_spec(self, roots: list[str], blamed: set[str]) -> Spec:
        """Returns a spec that requires `roots`, without the rules that only shape gpubake's own images."""
        spec = self.spec
        advisory = {*spec.support.advisory} - {runtime.rule for runtime in self.found.private_runtimes}
        in_force = (
            rule for rule, _ in RuleContext(self.broken, spec, self.target).rules if rule.id not in advisory
        )
        # A feature's rules hold wherever its packages are, without the feature's other packages being added.
        rules = [r.model_copy(update={"when": r.when.model_copy(update={"feature": None})}) for r in in_force]
        drops = tuple(Drop(dependency=name) for name in sorted(self._frozen(blamed)))
        added = [Rule(id="left-out", reason="it cannot be had", drop=drops)] if drops else []
        added += [
            Rule(id=f"keep-{name}", reason="it is there", winner=Winner(package=name, paths=("*",)))
            for name in self.broken.packages
        ]
        releases = {
            number: each.model_copy(
                update={"versions": tuple(v for v in each.versions if name_of(v) in spec.needs_cuda)}
            )
            for number, each in spec.releases.items()
        }
        return replace(
            spec,
            stack=spec.stack.model_copy(update={"requires": tuple(roots), "core": ()}),
            cuda={self.target.cuda: spec.cuda[spec.stack.cuda], **spec.cuda},
            releases=releases,
            rules=(*rules, *added),
            places={**spec.places, **{("rules", rule.id): spec.places["stack",] for rule in added}},
        )

    def _without_needless_changes(self, after: dict[str, Installed]) -> dict[str, Installed]:
        """Returns `after` with each change undone whose undoing brings no new finding."""
        before = self.broken.packages

        def faults(packages: Mapping[str, Installed], severity: str = "") -> set[tuple[str, ...]]:
            found = judge(replace(self.broken, packages=packages, complete=True), self.spec, self.target)
            # Libraries that are left over from another CUDA do no harm, and are safest left alone.
            found = [each for each in found if (each.check, each.severity) != ("cudart", "warning")]
            return {(f.severity, f.check, *f.packages) for f in found if severity in ("", f.severity)}

        allowed = faults(after) | faults(before, "warning")
        undone = True
        while undone:
            undone = False
            for name in sorted(n for n in {*before, *after} if before.get(n) != after.get(n)):
                trial = {n: p for n, p in after.items() if n != name}
                trial |= {name: before[name]} if name in before else {}
                # A twin that took another's place is no change of its own.
                replaces = name not in before and any(
                    base_name(n) == base_name(name) for n in before.keys() - after.keys()
                )
                if not replaces and faults(trial) <= allowed:
                    after, undone = trial, True
        return after

    def _commands(
        self, after: Inventory, new: Mapping[str, LockedPackage], faults: list[Finding]
    ) -> Iterator[str]:
        """Yields the pip commands that turn the broken environment into `after`."""
        removed = sorted(self.broken.packages.keys() - after.packages.keys())
        # An uninstall deletes every path that the package lists, whoever else owns it.
        sharing = [{clash.winner, *clash.losers} for clash in self.found.clashes]
        sharing += [{name, *(twin.name for twin in cuda_variants(name, after))} for name in removed
                    if base_name(name) in self.spec.support.shared_files]  # fmt: skip
        harmed = {name for owners in sharing if owners & {*removed} for name in owners}
        harmed |= {name for finding in faults if finding.check == "files" for name in finding.packages[1:]}
        locked = {package.name: package for package in self.found.packages} | dict(new)
        by_index: dict[str, list[str]] = defaultdict(list)
        for name in sorted(new.keys() | (harmed & after.packages.keys())):
            by_index[locked[name].index if name in locked else MAIN_INDEX].append(
                pinned(after.packages[name])
            )
        steps = [["uninstall", "-y", *removed]] if removed else []
        for index, pins in by_index.items():
            declared = self.spec.indexes.get(index)
            url = declared.url.replace("{cuda}", self.target.cuda_tag) if declared else ""
            source = ["--index-url", public_url(url)] if "://" in url else []
            steps.append(["install", "--force-reinstall", "--no-deps", *source, *pins])
        lines = [shlex.join(["python", "-m", "pip", *step]) for step in steps]
        # As one command, so that nobody stops between the uninstall and what puts the shared files back.
        yield from [" && ".join(lines)] if harmed & after.packages.keys() else lines
