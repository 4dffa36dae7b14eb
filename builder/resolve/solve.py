"""The solver's entry point: a target and its indexes become a verified lock."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from packaging.version import Version

from builder import progress
from builder.errors import BadInput, CannotRun, GpubakeError, NoSolution
from builder.http import CONNECTIONS
from builder.index.indexes import Indexes
from builder.index.prefetch import Prefetcher
from builder.resolve.clashes import settle_clashes, with_shared_files
from builder.resolve.finder import Distribution, Finder
from builder.resolve.graph import Graph
from builder.resolve.policy import EXTRA, Policy
from builder.resolve.refusal import refusal
from builder.resolve.request import Request, inputs_checksum
from builder.resolve.search import (
    DeadEnd,
    InvalidSolution,
    SolvedPackage,
    complete_search,
    quick_search,
    verify,
)
from builder.resolve.sources.metadata import Answer
from builder.resolve.sources.reader import SourceReader
from builder.resolve.sources.tree import TreeRecipe, recipe_for
from builder.spec.environment import parse_requirement
from builder.spec.fields import ARCHES, Arch, covers, name_of
from builder.spec.lock import STRAY, Lock, LockedInstaller, LockedPackage, LockedRuntime, LockedTree
from builder.spec.model import Spec
from builder.spec.rules import Rule
from builder.spec.stack import NO_INDEX, SUPPLIED
from builder.spec.target import Target

log = logging.getLogger(__name__)

_MAX_FAULTS = 30


def solve(spec: Spec, target: Target, indexes: Indexes, request: Request | None = None) -> Lock:
    """Returns the target's lock. Raises NoSolution only after the complete search has failed.

    A source whose metadata is not static is first solved with a guess. Its back end is then asked, beside the
    packages of that solution, and the search runs again with the answer.
    """
    request = request or Request()
    reader = SourceReader(indexes, request.kept)
    while True:
        policy = Policy(spec, target, request)
        _require_settled(policy)
        solution = find_solution(Finder(policy, indexes, request, reader))
        lock = solution.lock()
        _require_settled(policy, {each.name for each in lock.files if each.index not in NO_INDEX})
        guessed = {n for n, each in solution.sources.items() if not each.declared.static} - {*policy.supplied}
        if not guessed:
            break
        for package in (each for each in lock.packages if each.name in guessed):
            reader.answers[package.sha256] = _ask(spec, lock, package, request)
    solution.require_core()
    solution.report()
    return lock


def find_solution(finder: Finder, *, explain: bool = True) -> "Solution":
    """Returns the packages to install, without asking any back end. Raises NoSolution if there are none."""
    while True:
        try:
            packages = _search(finder, explain)
            if not finder.discovered:
                return Solution(finder, packages)
        except NoSolution:
            if not finder.discovered:
                raise
        finder.policy.direct = finder.policy.direct | finder.discovered
        finder = Finder(finder.policy, finder.indexes, finder.request, finder.reader)


def cuda_with_solution(spec: Spec, finder: Finder, request: Request, versions: Iterable[str]) -> str | None:
    """Returns the first of these CUDA versions on which the finder's target has a solution."""
    for cuda in versions:
        target = finder.indexes.target.model_copy(update={"cuda": cuda})
        if not target.gpu or spec.gpus[target.gpu].runs(cuda):
            with suppress(GpubakeError):
                policy = Policy(spec, target, request)
                indexes = Indexes(spec, target, client=finder.indexes.client)
                find_solution(Finder(policy, indexes, request, finder.reader), explain=False)
                return cuda
    return None


def _search(finder: Finder, explain: bool) -> dict[str, SolvedPackage]:
    """With `explain`, a refusal has every package that does not fit, and a CUDA on which all do."""
    policy, spec, target, indexes = finder.policy, finder.policy.spec, finder.policy.target, finder.indexes
    with progress.bar(f"Resolving {target.name}") as bar, Prefetcher(CONNECTIONS) as prefetcher:
        installer = name_of(spec.image.installer)
        prefetcher.start(lambda: indexes.releases(indexes.names_for(installer)[0], installer))
        graph = Graph(finder, prefetcher, bar)
        if chosen := quick_search(graph):
            with suppress(InvalidSolution):
                return verify(finder, chosen)
        try:
            return verify(finder, complete_search(graph))
        except DeadEnd as end:
            ends = [end]
        while explain and len(ends) < _MAX_FAULTS and not (ends[-1].chosen or ends[-1].node.kind == "shared"):
            rest = Graph(finder, prefetcher, bar, {each.node.name for each in ends})
            try:
                with suppress(CannotRun):
                    quick_search(rest) or complete_search(rest)
                break
            except DeadEnd as end:
                ends.append(end)
    about_cuda = finder.other_cuda or any(r.when.cuda for e in ends for r in policy.rules_about(e.node.name))
    free = explain and about_cuda and not (target.base_toolkit or policy.is_for_build)
    others = sorted(spec.cuda.keys() - {target.cuda}, key=Version) if free else []
    raise refusal(graph, ends, cuda_with_solution(indexes.spec, finder, finder.request, others))


class Solution:
    """The packages that a search chose, and all else that their lock holds."""

    def __init__(self, finder: Finder, packages: dict[str, SolvedPackage]) -> None:
        self.finder, self.packages = finder, packages
        self._policy, self._spec, self._target = finder.policy, finder.policy.spec, finder.policy.target
        self._wheels = {name: each.dist.wheel for name, each in packages.items() if each.dist.wheel}
        self.sources = {n: tree for n in sorted(packages) if (tree := finder.source(packages[n].dist))}
        self._build_packages: dict[tuple[str, str], LockedPackage] = {}

    def lock(self) -> Lock:
        facts = with_shared_files(self.finder.indexes.client, self._wheels.values())
        clashes, runtimes = settle_clashes(self._policy, facts), list[LockedRuntime]()
        for clash in clashes:
            if clash.rule and clash.rule != STRAY:
                self.packages[clash.winner].rules.add(clash.rule)
        for name in sorted(facts):
            if rule := self._policy.private_runtime(name, facts[name]):
                self.packages[name].rules.add(rule.id)
                runtimes += filter(None, [self._runtime(rule)])
        packages = {name: _locked(self.finder, self.packages[name]) for name in sorted(self.packages)}
        packages |= {name: self._with_build(packages[name]) for name in self.sources}
        self._require_compilers([packages[name] for name in self.sources])
        tools = tuple(self._build_packages[key] for key in sorted(self._build_packages))
        lock = Lock(
            format=3 if any(each.source or each.url for each in (*packages.values(), *tools)) else 1,
            inputs="0" * 64,
            target=self._target.as_locked(),
            packages=tuple(packages.values()),
            build_packages=tools,
            installers=tuple(self._installers()),
            private_runtimes=tuple(runtimes),
            clashes=clashes,
        )
        inputs = inputs_checksum(self._spec, self._target, self.finder.request, lock.files)
        return lock.model_copy(update={"inputs": inputs})

    def _with_build(self, package: LockedPackage) -> LockedPackage:
        """Returns the package with its recipe, and notes what its build has and the image lacks."""
        source, rule = self.sources[package.name], self.packages[package.name].dist.rule
        build = rule.build if rule else None
        if build and "build_requires" in build.model_fields_set:
            source = source.with_declared(build_requires=build.build_requires)
        recipe = recipe_for(self._spec, self._target, source, lambda n: any(self.finder.distributions(n)))
        seen = self._build_environment(package.name, recipe, sees_all=bool(build or self._policy.as_found))
        for name, each in seen.items():
            if name not in self.packages or self.packages[name].dist.version != each.dist.version:
                tool = _locked(self.finder, each)
                earlier = self._build_packages.get((name, tool.version), tool)
                why = tuple(dict.fromkeys(earlier.why + tool.why))
                self._build_packages[name, tool.version] = earlier.model_copy(update={"why": why})
        pins = tuple(f"{name}=={seen[name].dist.version}" for name in sorted(seen))
        changes: dict[str, object] = {"built_with": pins}
        if build:
            changes |= {"git": build.git, "commit": build.commit, "env": recipe.build.env | build.env}
            changes |= {"requires": build.requires or recipe.build.requires}
        is_plain = recipe.tree == LockedTree() and (build or (package.size and package.index != SUPPLIED))
        rules = tuple(sorted({*package.rules, *(each.id for each in recipe.rules)}))
        built, tree = recipe.build.model_copy(update=changes), None if is_plain else recipe.tree
        return package.model_copy(update={"rules": rules, "source": built, "tree": tree})

    def _build_environment(self, name: str, recipe: TreeRecipe, sees_all: bool) -> dict[str, SolvedPackage]:
        """Returns the wheels that a build sees. They are solved apart, and move nothing in the image."""
        wheels, required = self._wheels.keys(), recipe.build.build_requires
        given, undeclared = recipe.given & wheels, recipe.imports - set(map(name_of, required))
        names = sorted(wheels if sees_all else given | (undeclared & wheels))
        for each in names:
            names += sorted((self.packages[each].requires & wheels) - {*names})
        shared = {each: self.packages[each] for each in names}

        finder, request, kept = self.finder, self.finder.request, self.finder.request.kept.get(name)
        prefer = {each: version for each, version in request.prefer.items() if each not in self.packages}
        pins = (pin.partition("==") for pin in (kept and kept.source and kept.source.built_with) or ())
        prefer |= {each: version for each, _, version in pins if each not in request.first}
        prefer |= {each: str(solved.dist.version) for each, solved in shared.items()}
        roots = [(f"{name} (to build it)", text) for text in required]
        policy = self._policy.for_build(roots, recipe.rules, given, free=self.packages)
        request = replace(request, prefer=prefer, expected=(), first=())
        return shared | _search(Finder(policy, finder.indexes, request, finder.reader), explain=True)

    def _require_compilers(self, built: Iterable[LockedPackage]) -> None:
        """Refuses CUDA extensions that would have no nvcc, unless a rule of the project adjusts the build."""
        spec, target = self._spec, self._target
        own = ((r.id, r.tree_build) for r in self._policy.rules if not spec.places["rules", r.id].packaged)
        adjusted = {rule for rule, build in own if build and build.env and "*" not in build.package}
        lacking = [
            each.name
            for each in built
            if self.sources[each.name].declared.compiles_cuda and not adjusted & {*each.rules}
            if each.source and spec.support.compiler not in map(name_of, each.source.built_with or ())
        ]
        if lacking and not target.base_toolkit:
            bases = [f"pass --base {name}" for name, base in spec.bases.items() if base.cuda == target.cuda]
            bases = bases or [f"declare a base with the CUDA {target.cuda} toolkit"]
            message = f"building {' and '.join(lacking)} takes nvcc, and no wheel has one for {target}"
            raise NoSolution(message, ways_out=[*bases, "pass a wheel with --wheel"])

    def _best_first(self, requirement: str, indexes: Indexes) -> list[Distribution]:
        name = name_of(requirement)
        files = (file for file in indexes.files(name) if covers(requirement, name, file.version))
        dists = (Distribution(name, file.version, file) for file in files)
        return sorted(dists, key=self.finder.preference, reverse=True)

    def _installers(self) -> Iterator[LockedInstaller]:
        """Yields one version of the installer for every build platform, since any may build any target."""
        indexes, wanted = self.finder.indexes, self._spec.image.installer
        found: dict[tuple[str, Arch], Distribution] = {}
        for arch in ARCHES:
            platform = indexes.target.model_copy(update={"arch": arch})
            for dist in self._best_first(wanted, Indexes(indexes.spec, platform, client=indexes.client)):
                found.setdefault((str(dist.version), arch), dist)
        if not found:
            log.warning("the index has no %s, so this lock can be read and exported, but not built", wanted)
        for best, _ in Counter(version for version, _ in found).most_common(1):
            for arch in (each for each in ARCHES if (best, each) in found):
                yield LockedInstaller(**dict(self.finder.locked(found[best, arch])), arch=arch)

    def _runtime(self, rule: Rule) -> LockedRuntime | None:
        """Returns the rule's private runtime, or None if the package carries its own copy."""
        if not ((declared := rule.private_runtime) and declared.donor):
            return None
        package, library = declared.package, declared.library
        problem = f"no wheel of {declared.donor} fits the target"
        for dist in self._best_first(declared.donor, self.finder.indexes)[:1]:
            facts, problem = self.finder.facts(dist), f"{dist} does not carry {library}"
            for member in [each.file for each in facts.cuda] if facts else ():
                if member.rpartition("/")[2] == library:
                    named = {"package": package, "library": library, "member": member}
                    return LockedRuntime(**named, rule=rule.id, donor=self.finder.locked(dist))
        way_out = f"name another donor in rule {rule.id} ({self._spec.where(rule)})"
        message = f"{package} cannot have its private runtime on {self._target}"
        raise NoSolution(message, details=[problem], ways_out=[way_out])

    def require_core(self) -> None:
        """Refuses a solution without the stack's core, as when a release has its GPU packages in an extra."""
        spec, stack = self._spec, self.packages.get(self._spec.stack.name)
        if not (missing := spec.missing_core(self.packages)):
            return
        details = [f"the stack's core is {', '.join(spec.stack.core)} ({spec.place('stack', 'core')})"]
        ways_out = ["add it to `requires` under [stack]", "take it out of `core`"]
        facts, brought = self.finder.facts(stack.dist) if stack else None, defaultdict(list)
        for text in filter(parse_requirement, facts.requires if facts else ()):
            for extra in EXTRA.findall(text):
                brought[extra].append(name_of(text))
        extras = [extra for extra in brought if not spec.missing_core([*self.packages, *brought[extra]])]
        if stack and extras:
            details.append(f"{stack.dist} asks for it only in an extra: {', '.join(extras)}")
            ways_out.insert(0, f"pass --require '{stack.dist.name}[{extras[0]}]'")
        message = f"nothing requires {' or '.join(missing)}, so the lock for {self._target} would lack it"
        raise NoSolution(message, details=details, ways_out=ways_out)

    def report(self) -> None:
        finder, other_cuda = self.finder, dict(self.finder.other_cuda)
        for (index, name), error in finder.unreachable.items():
            message = "%s was locked without the index %s, which may have a better fit: %s"
            log.warning(message, name, index, error)
        for requirement in sorted(finder.left_out):
            log.warning("%s is left out: no wheel of it fits %s", requirement, self._target)
        for name, solved in sorted(self.packages.items()):
            if (file := solved.dist.file) and file.yanked:
                log.warning("%s is yanked from the index %s", file.filename, file.index)
            newer = (d for d in other_cuda if d.name == name and d.version > solved.dist.version)
            wanted = (d for d in newer if all(edge.allows(d.version) for _, edge in solved.asked))
            if best := max(wanted, key=finder.preference, default=None):
                log.info("%s is taken, and not %s: %s", solved.dist, best.version, other_cuda[best].text)


def _locked(finder: Finder, solved: SolvedPackage) -> LockedPackage:
    dist, policy = solved.dist, finder.policy
    facts, stated = finder.facts(dist), policy.stated(dist.name, dist.version)
    majors = facts.majors if facts else ()
    rules = [*(() if policy.as_found else policy.limiting_rules(dist.name)), dist.rule, stated and stated[0]]
    return LockedPackage(
        **dict(finder.locked(dist)),
        cuda=policy.target.cuda_major if policy.target.cuda_major in majors else max(majors, default=None),
        why=tuple(dict.fromkeys(f"{asker}: {edge}" for asker, edge in solved.asked)),
        rules=tuple(sorted(solved.rules | {rule.id for rule in rules if rule})),
    )


def _ask(spec: Spec, lock: Lock, package: LockedPackage, request: Request) -> Answer:
    name, known = package.name, package.source.asked_requires if package.source else ()
    if request.ask_backend is None:
        message = f"only its build back end knows what {name} requires"
        raise CannotRun(message, ways_out=[f"run `gpubake lock` for {lock.target} first"])
    answer = request.ask_backend(spec, lock, package)
    if answer.metadata is None and {*answer.build_requires} <= {*known}:
        raise BadInput(f"the build back end of {name} lacks {', '.join(known)}, which a rule leaves out")
    return answer.model_copy(update={"build_requires": tuple(dict.fromkeys(known + answer.build_requires))})


def _require_settled(policy: Policy, from_indexes: Collection[str] = ()) -> None:
    """Refuses to lock while something that `init --from` left out could be replaced by a public package."""
    problems = [
        f"{each.what}: {each.why} ({policy.spec.place('stack', 'unsettled', number)})"
        for number, each in enumerate(policy.spec.stack.unsettled)
        if (each.package in from_indexes if each.optional else each.package not in policy.supplied)
        and not (each.variable and os.environ.get(each.variable, "").strip())
    ]
    if problems:
        what = "`init --from` could not carry these over, and a lock without them could take other packages"
        delete = "delete its [[stack.unsettled]] entry once constraints/ says the same or you do not need it"
        raise BadInput(what, details=problems, ways_out=["do as each line says", delete])
