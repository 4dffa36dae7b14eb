"""`reproduce --fix`: the smallest change of packages that removes an environment's errors."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from builder.checks.rules.context import RuleContext
from builder.checks.rules.judge import judge
from builder.errors import NoSolution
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
from builder.tickets.reproduce.plan import ChosenWheel, Plan
from builder.tickets.wheel_finder import locked_packages

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Repair:
    packages: Mapping[str, Installed]
    """The environment afterwards."""
    difference: Difference
    wheels: dict[str, ChosenWheel]
    commands: tuple[str, ...]
    cuda: str


def smallest_repair(broken: Inventory, found: Lock, plan: Plan) -> Repair:
    """Returns the repair that changes the fewest packages, or raises NoSolution.

    It keeps the stack's release if any repair can, and keeps the CUDA unless torch itself has to change.
    """
    lead, refusals = framework_name(plan.spec) or "", []
    for keep_release in (True, False):
        repairs = []
        for cuda in _candidate_cudas(broken, found.target, plan.spec):
            try:
                repairs.append(_Repairer(broken, found, plan, cuda).repair(keep_release))
            except NoSolution as refusal:
                refusals.append(refusal)
                continue
            if repairs[-1].packages.get(lead) == broken.packages.get(lead):
                break
        if repairs:
            return min(repairs, key=lambda r: len(r.difference.gpu_stack) + len(r.difference.packages))
    raise refusals[0]


def _candidate_cudas(broken: Inventory, target: Target, spec: Spec) -> list[str]:
    """Returns the environment's CUDA, then each other that a part of its GPU stack was built for."""
    parts = [each for name, each in broken.packages.items() if spec.component_of(name)]
    majors = {build.major for each in parts if (build := build_of(each, broken, spec))} - {target.cuda_major}
    known = [*runtimes(broken, spec).values(), spec.stack.cuda, *spec.cuda]
    others = {major_of(cuda): cuda for cuda in reversed(known) if major_of(cuda) in majors}
    return [target.cuda, *([] if target.base_toolkit else others.values())]


class _Repairer:
    """The resolver finds a coherent set near the broken one. Then each needless change is undone."""

    def __init__(self, broken: Inventory, found: Lock, plan: Plan, cuda: str) -> None:
        spec, packages = plan.spec, broken.packages
        self.broken, self.found, self.plan, self.spec = broken, found, plan, spec
        self.target = found.target.model_copy(update={"cuda": cuda})
        self.faults = [each for each in judge(broken, spec, self.target) if each.severity == "error"]
        self.blamed = {name for finding in self.faults for name in finding.packages}
        builds = {name: build_of(package, broken, spec) for name, package in packages.items()}
        self.for_other_cuda = {name for name, each in builds.items() if each and each.major != major_of(cuda)}
        harmless = {name for name in self.for_other_cuda if not matches_any(name, spec.support.libraries)}
        # An index may have a better build of a blamed part of the GPU stack.
        replaceable = {name for name in self.blamed & packages.keys() if spec.component_of(name)}
        self.frozen = (plan.left_out | ((broken.absent | harmless) - self.blamed)) - replaceable
        """The packages to leave alone: missing ones, and harmless ones built for another CUDA."""

    def repair(self, keep_release: bool) -> Repair:
        before, cuda = self.broken.packages, self.target.cuda
        after, new = self.broken, {}
        if self.faults:
            log.info("Looking for a repair on CUDA %s%s", cuda, "" if keep_release else ", at any release")
            lock = self._solve(keep_release)
            solved = locked_packages(lock, self.plan.finder)
            same = {name for name in solved if name in before and before[name].sha256 == solved[name].sha256}
            kept = {name: package for name, package in before.items() if name in same | self.frozen}
            packages = dict(sorted(self._without_needless_changes(solved | kept).items()))
            new = {p.name: p for p in lock.packages if packages.get(p.name) not in (None, before.get(p.name))}
            after = replace(self.broken, packages=packages, cuda=cuda)
        locked = {each.name: each for each in self.found.packages} | new
        wheels = {name: self.plan.wheel_of(each) for name, each in locked.items() if name in after.packages}
        a, b = (replace(each, complete=True, lock=None) for each in (self.broken, after))
        return Repair(after.packages, compare(a, b, self.spec), wheels, self._commands(after, new), cuda)

    def _solve(self, keep_release: bool) -> Lock:
        spec, packages = self.spec, self.broken.packages
        prefer = {name: str(version) for name, each in packages.items() if (version := parsed(each.version))}
        for name, group in spec.groups.items():
            chosen = [prefer[each] for each in map(name_of, spec.variants[group]) if each in prefer]
            prefer |= {name: chosen[0]} if chosen and name not in prefer else {}
        own = [wheel for wheel in self.plan.wheels.values() if wheel.name not in self.blamed]
        request = Request(
            prefer=prefer,
            prefer_hashes=frozenset(each.sha256 for each in packages.values() if each.sha256),
            wheels={wheel.path: wheel.sha256 for wheel in own if wheel.path and wheel.sha256},
            first=tuple(filter(None, [spec.stack.name, framework_name(spec)])),
        )
        # A base with a toolkit of its own keeps the resolver from adding one.
        target = self.target.model_copy(update={"features": (), "base_toolkit": True})
        roots = sorted(set(self._roots()))
        stack = packages.get(spec.stack.name)
        if keep_release and stack and stack.name in roots:
            roots.append(pinned(stack))
        return solve(self._repair_spec(roots), target, self.plan.finder.indexes(target), request)

    def _roots(self) -> Iterator[str]:
        """Yields the names to require: every package but the forbidden and another CUDA's spares."""
        forbidden = {each for rule in self.spec.rules_for(self.target) for each in rule.forbid}
        for name in self.broken.packages.keys() - self.frozen - forbidden:
            if name not in self.for_other_cuda:
                yield name
            elif not (matches_any(name, self.spec.support.libraries) or cuda_variants(name, self.broken)):
                yield self.spec.groups.get(name, name)

    def _repair_spec(self, roots: list[str]) -> Spec:
        """Returns a spec that requires `roots`, without the rules that only shape gpubake's own images."""
        spec = self.spec
        advisory = {*spec.support.advisory} - {runtime.rule for runtime in self.found.private_runtimes}
        context = RuleContext(self.broken, spec, self.target)
        in_force = (rule for rule, _ in context.rules if rule.id not in advisory)
        # A feature's rules hold wherever its packages are, without the feature's other packages being added.
        rules = [r.model_copy(update={"when": r.when.model_copy(update={"feature": None})}) for r in in_force]
        drops = tuple(Drop(dependency=name) for name in sorted(self.frozen))
        added = [Rule(id="left-out", reason="it cannot be had", drop=drops)] if drops else []
        added += [
            Rule(id=f"keep-{name}", reason="it is there", winner=Winner(package=name, paths=("*",)))
            for name in self.broken.packages
        ]
        releases = {}
        for number, release in spec.releases.items():
            versions = tuple(each for each in release.versions if name_of(each) in spec.needs_cuda)
            releases[number] = release.model_copy(update={"versions": versions})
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
                gone = map(base_name, before.keys() - after.keys())
                replaces = name not in before and base_name(name) in gone
                if not replaces and faults(trial) <= allowed:
                    after, undone = trial, True
        return after

    def _commands(self, after: Inventory, new: Mapping[str, LockedPackage]) -> tuple[str, ...]:
        """Returns the pip commands that turn the broken environment into `after`."""
        removed = sorted(self.broken.packages.keys() - after.packages.keys())
        # An uninstall deletes every path that the package lists, whoever else owns it.
        sharing = [{clash.winner, *clash.losers} for clash in self.found.clashes]
        twinned = (name for name in removed if base_name(name) in self.spec.support.shared_files)
        sharing += [{name, *(twin.name for twin in cuda_variants(name, after))} for name in twinned]
        harmed = {name for owners in sharing if owners & {*removed} for name in owners}
        harmed |= {name for fault in self.faults if fault.check == "files" for name in fault.packages[1:]}
        locked = {package.name: package for package in self.found.packages} | dict(new)
        by_index: dict[str, list[str]] = defaultdict(list)
        for name in sorted(new.keys() | (harmed & after.packages.keys())):
            index = locked[name].index if name in locked else MAIN_INDEX
            by_index[index].append(pinned(after.packages[name]))
        steps = [["uninstall", "-y", *removed]] if removed else []
        for index, pins in by_index.items():
            declared = self.spec.indexes.get(index)
            url = declared.url.replace("{cuda}", self.target.cuda_tag) if declared else ""
            source = ["--index-url", public_url(url)] if "://" in url else []
            steps.append(["install", "--force-reinstall", "--no-deps", *source, *pins])
        lines = [shlex.join(["python", "-m", "pip", *step]) for step in steps]
        # As one command, so that nobody stops between the uninstall and what puts the shared files back.
        return (" && ".join(lines),) if harmed & after.packages.keys() else tuple(lines)
