"""Whether code that runs beside the stack, such as Dynamo or a script, finds the names that it imports."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

from packaging.version import Version

from builder.bump.sides import Side
from builder.checks.report import first_few
from builder.checks.rules.judge import judge
from builder.deploy.reader.text import Location
from builder.deploy.recipes.recipe import Recipe, finding
from builder.errors import GpubakeError
from builder.findings import Finding, Severity, has_errors
from builder.inventory.model import Installed
from builder.spec.environment import parsed
from builder.spec.model import Spec
from builder.surface.flags import ServerParser, launcher_flags, top_module
from builder.surface.imports import Exports, Miss, imports_of
from builder.surface.source import Source

MAX_TRIED = 10


class Companion(NamedTuple):
    name: str
    version: str
    installed: bool
    """Whether it is the new side's own copy, and not a published wheel."""


class CompanionJudge:
    def __init__(self, side: Side, old: Exports | None, new: Exports, parser: ServerParser) -> None:
        self._side, self._old, self._new, self._parser = side, old, new, parser
        self._spec, self._sources = side.wheels.spec, side.wheels.spec.support.recipe
        self.moved = new.gone_since(old) if old else {}
        self.judge = cache(self._judge)

    def used_by(self, recipe: Recipe) -> dict[Companion, Location]:
        """Returns the companions that a recipe installs or, failing that, takes from the image."""
        used = {Companion(*key, installed=False): place for key, place in recipe.versions.items()}
        packages = self._side.inventory.packages
        in_image = (self._sources.companions.keys() & packages.keys()) - {each.name for each in used}
        for need in recipe.all_needs(self._sources) if in_image else ():
            name = self._sources.modules.get(need.name.partition(".")[0], "")
            if need.kind == "module" and name in in_image:
                used.setdefault(Companion(name, packages[name].version, installed=True), need.place)
        return used

    def flags_of(self, companions: Iterable[Companion]) -> set[str]:
        """Returns the flags that those which start the server take for themselves."""
        flags: set[str] = set()
        for each in companions:
            with suppress(GpubakeError):  # `judge` says that it could not be read.
                if (module := self._sources.companions.get(each.name, "")) in self._sources.commands:
                    flags |= launcher_flags(self._source(each), module)
        return flags

    def scripts(self, recipe: Recipe) -> Iterator[Finding]:
        for miss in self._new.misses(recipe.imports):
            for each in self._findings("the recipe", [miss], self._spec.stack.name):
                yield each.at(Location(miss.wanted.file, miss.wanted.line))

    def unused(self, used: Iterable[Companion]) -> Iterator[Finding]:
        """Yields a warning for each broken companion in the image that no recipe was seen to use."""
        names = self._sources.companions.keys() - {each.name for each in used} if self._side.subject else ()
        for package in filter(None, map(self._side.inventory.packages.get, sorted(names))):
            findings = self.judge(Companion(package.name, package.version, installed=True))
            yield from (replace(each, severity="warning") for each in findings if each.severity == "error")

    def _source(self, companion: Companion) -> Source:
        name, version, installed = companion
        top = self._sources.companions[name].partition(".")[0]
        return self._side.source(name, top) if installed else self._side.wheels.source(name, version)

    def _judge(self, companion: Companion) -> list[Finding]:
        name, version, installed = companion
        if not (parsed(version) or installed):
            message = f"cannot tell whether {name} {version[:12]} fits: it is no version"
            return [finding("skipped", message, package=name)]
        findings = self._rules(name, version)
        try:
            findings += self._imports(companion)
        except GpubakeError as error:
            message = f"the imports of {name} {version} were not checked: {error.message}"
            findings.append(finding("skipped", message, package=name))
        nearest = self._nearest(name, version) if has_errors(findings) else None
        fix = f"use {name} {nearest}, the nearest version that fits"
        return [replace(each, fix=fix) if nearest and each.severity == "error" else each for each in findings]

    @cached_property
    def _with_rules_by_flag(self) -> Spec:
        """The constraints, in which a rule holds for any version if the source has the flag that shows it."""
        shown = {rule for rule, flag in self._sources.rule_flags.items() if flag in self._parser.options}
        rules = (
            rule.model_copy(update={"when": rule.when.model_copy(update={"release": None})})
            if rule.id in shown
            else rule
            for rule in self._spec.rules
        )
        return replace(self._spec, rules=tuple(rules))

    def _rules(self, name: str, version: str) -> list[Finding]:
        inventory, stack = self._side.inventory, self._spec.stack.name
        pair = {stack: replace(inventory.packages[stack], requires=None)}
        pair[name] = Installed(name=name, version=version)
        found = judge(replace(inventory, packages=pair, complete=False), self._with_rules_by_flag)
        return [replace(each, check="recipe") for each in found if name in each.packages]

    def _imports(self, companion: Companion) -> list[Finding]:
        """A miss outside the module that is run, as in an optional front end, counts as guarded."""
        if (name := companion.name) not in self._sources.companions:
            return []
        folder, source = self._sources.companions[name].replace(".", "/"), self._source(companion)
        misses = []
        for miss in self._new.misses(imports_of(source, top_module(self._sources))):
            is_run = miss.wanted.file.startswith((f"{folder}/", f"{folder}.py"))
            misses.append(miss if is_run else replace(miss, guarded=True))
        return list(self._findings(source.name, misses, name))

    def _findings(self, who: str, misses: list[Miss], package: str) -> Iterator[Finding]:
        """Yields one finding for each severity."""
        groups: dict[Severity, list[Miss]] = {}
        for miss in misses:
            is_old = self._old and self._old.lacks(miss.wanted)
            severity: Severity = "error" if not miss.guarded else "note" if is_old else "warning"
            groups.setdefault(severity, []).append(miss)
        for severity, group in groups.items():
            missing = list(dict.fromkeys(each.missing for each in group))
            places = first_few(dict.fromkeys(f"{each.wanted.file}:{each.wanted.line}" for each in group))
            where = f"the import at {places}"
            why = f"{where} fails" if severity == "error" else f"it runs without {where}"
            if self._old and all(self._old.lacks(each.wanted) for each in group):
                why += f"; {self._old.source.name} lacked it too"
            moves = [f"{each} moved to {self.moved[each]}" for each in missing if self.moved.get(each)]
            message = f"{who} imports {first_few(missing, 6)}, which {self._new.source.name} lacks"
            yield finding(severity, message, why, "; ".join(moves), package=package)

    def _nearest(self, name: str, version: str) -> Version | None:
        """Returns the first version without an error: upwards, then downwards. Few pre-releases are tried."""
        now = parsed(version)
        with suppress(GpubakeError):
            listed = sorted(each for each, file in self._side.wheels.listed(name).items() if not file.yanked)
            newer, tried = [each for each in listed if now and each > now], 0
            for each in newer + [each for each in listed[::-1] if not now or each < now]:
                if each.is_prerelease and not (now and now.is_prerelease and tried < MAX_TRIED // 2):
                    continue
                if not has_errors(self._rules(name, str(each))):
                    if not has_errors(self._imports(Companion(name, str(each), installed=False))):
                        return each
                    if (tried := tried + 1) == MAX_TRIED:
                        break
        return None
