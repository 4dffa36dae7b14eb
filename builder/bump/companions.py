"""Whether code that runs beside the stack, such as Dynamo or a script, finds the names that it imports."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property

from packaging.version import Version

from builder.bump.sides import Side
from builder.checks.report import first_few
from builder.checks.rules.judge import judge
from builder.deploy.recipes.needs import backend_needs
from builder.deploy.recipes.recipe import Recipe
from builder.errors import GpubakeError
from builder.findings import Finding, Severity, has_errors
from builder.inventory.model import Installed
from builder.spec.model import Spec
from builder.spec.versions import parsed
from builder.surface.flags import ServerParser, top_module
from builder.surface.imports import Exports, Miss, imports_of
from builder.surface.source import Source

MAX_TRIED = 10


class CompanionJudge:
    def __init__(self, side: Side, old: Exports | None, new: Exports, parser: ServerParser) -> None:
        self._side, self._old, self._new, self._parser = side, old, new, parser
        self._spec, self._sources = side.wheels.spec, side.wheels.spec.support.recipe
        self.moved = new.gone_since(old) if old else {}
        self._version = cache(self._judge_version)

    def judge(self, recipe: Recipe) -> tuple[list[Finding], dict[str, str]]:
        """Returns the findings, and the companions that fit."""
        findings = [
            replace(each, message=f"{miss.wanted.file}:{miss.wanted.line}: {each.message}")
            for miss in self._new.misses(recipe.imports)
            for each in self._findings("the recipe", [miss], self._spec.stack.name)
        ]
        used = {key: (place, False) for key, place in recipe.versions.items()}
        in_image = self._sources.companions.keys() & self._side.inventory.packages.keys()
        for need in (*recipe.needs, *backend_needs(recipe, self._sources)) if in_image else ():
            name = self._sources.modules.get(need.name.partition(".")[0], "") if need.kind == "module" else ""
            if name in in_image and all(name != each for each, _ in used):
                used[name, self._side.inventory.packages[name].version] = need.place, True
        passed = {}
        for (name, version), (place, installed) in used.items():
            found = self._version(name, version, installed)
            findings += (replace(each, message=f"{place}: {each.message}") for each in found)
            if all(each.severity == "note" for each in found):
                passed[f"{name} {version}"] = "no rule is against it"
        return findings, passed

    def unused(self, used: Iterable[str]) -> Iterator[Finding]:
        """Yields a warning for each broken companion in the image that no recipe was seen to use."""
        for name in sorted(self._sources.companions.keys() - set(used)) if self._side.subject else ():
            if package := self._side.inventory.packages.get(name):
                errors = (
                    each for each in self._version(name, package.version, True) if each.severity == "error"
                )
                yield from (replace(each, severity="warning") for each in errors)

    def _judge_version(self, name: str, version: str, installed: bool) -> list[Finding]:
        if not (parsed(version) or installed) or len(version) >= 40:
            message = f"cannot tell whether {name} {version[:12]} fits: it is no version"
            return [Finding(check="recipe", severity="skipped", message=message, packages=(name,))]
        findings = self._rules(name, version)
        try:
            top = self._sources.companions.get(name, "").partition(".")[0]
            source = (
                self._side.source(name, top) if installed else top and self._side.wheels.source(name, version)
            )
            findings += self._imports(name, source) if source else []
        except GpubakeError as error:
            message = f"the imports of {name} {version} were not checked: {error.message}"
            findings.append(Finding(check="recipe", severity="skipped", message=message, packages=(name,)))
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
        inventory = self._side.inventory
        stack = self._spec.stack.name
        pair = {
            stack: replace(inventory.packages[stack], requires=None),
            name: Installed(name=name, version=version),
        }
        found = judge(replace(inventory, packages=pair, complete=False), self._with_rules_by_flag)
        return [replace(each, check="recipe") for each in found if name in each.packages]

    def _imports(self, name: str, source: Source) -> list[Finding]:
        """A miss outside the module that is run, as in an optional front end, counts as guarded."""
        folder = self._sources.companions[name].replace(".", "/")
        misses = [
            miss
            if miss.wanted.file.startswith((f"{folder}/", f"{folder}.py"))
            else replace(miss, guarded=True)
            for miss in self._new.misses(imports_of(source, top_module(self._sources)))
        ]
        return list(self._findings(source.name, misses, name))

    def _findings(self, who: str, misses: list[Miss], package: str) -> Iterator[Finding]:
        """Yields one finding for each severity."""
        groups: dict[Severity, list[Miss]] = {}
        for miss in misses:
            is_old = self._old and self._old.lacks(miss.wanted)
            groups.setdefault("error" if not miss.guarded else "note" if is_old else "warning", []).append(
                miss
            )
        for severity, group in groups.items():
            missing = list(dict.fromkeys(each.missing for each in group))
            places = first_few(dict.fromkeys(f"{each.wanted.file}:{each.wanted.line}" for each in group))
            why = (
                f"the import at {places} fails"
                if severity == "error"
                else f"it runs without the import at {places}"
            )
            if self._old and all(self._old.lacks(each.wanted) for each in group):
                why += f"; {self._old.source.name} lacked it too"
            moves = [f"{each} moved to {self.moved[each]}" for each in missing if self.moved.get(each)]
            message = f"{who} imports {first_few(missing, 6)}, which {self._new.source.name} lacks"
            yield Finding(
                check="recipe",
                severity=severity,
                message=message,
                packages=(package,),
                why=why,
                fix="; ".join(moves),
            )

    def _nearest(self, name: str, version: str) -> Version | None:
        """Returns the first version without an error: upwards, then downwards. Few pre-releases are tried."""
        now = parsed(version)
        with suppress(GpubakeError):
            listed = sorted(each for each, file in self._side.wheels.listed(name).items() if not file.yanked)
            order = [
                *(v for v in listed if now and v > now),
                *(v for v in listed[::-1] if not now or v < now),
            ]
            tried = 0
            for each in order:
                if each.is_prerelease and not (now and now.is_prerelease and tried < MAX_TRIED // 2):
                    continue
                if not has_errors(self._rules(name, str(each))):
                    if name not in self._sources.companions:
                        return each
                    if not has_errors(self._imports(name, self._side.wheels.source(name, str(each)))):
                        return each
                    if (tried := tried + 1) == MAX_TRIED:
                        break
        return None
