"""The value that stands for one package's source, and how it is built for a target."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial

from packaging.requirements import Requirement
from packaging.version import Version

from builder.address import public_url
from builder.resolve.sources.metadata import Answer, Declared
from builder.spec.environment import marker_values, parse_requirement
from builder.spec.fields import name_of
from builder.spec.lock import LockedFile, LockedSource, LockedTree
from builder.spec.model import Spec
from builder.spec.rules import Rule, TreeBuild
from builder.spec.target import Target

PRETEND_VERSION = "SETUPTOOLS_SCM_PRETEND_VERSION"
_BUILD_WITH_CARGO = frozenset({"setuptools-rust", "maturin"})


@dataclass(frozen=True, kw_only=True)
class SourceTree:
    """A folder, a commit or an sdist."""

    origin: str
    """The folder, the repository or the file, whatever its commit. It holds no credentials."""
    file: LockedFile
    locked: LockedTree = field(default_factory=LockedTree)
    """What the lock says of it for every target."""
    declared: Declared
    git_version: str | None = None
    """The version to give a build that would ask git for it."""
    answer: Answer | None = None
    links: Mapping[str, str] = field(default_factory=dict)
    """The URL or path that its [tool.uv.sources] gives a dependency. It is empty for one from an index."""

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def version(self) -> Version:
        return Version(self.file.version)

    def with_file(self, **changes: object) -> "SourceTree":
        return replace(self, file=self.file.model_copy(update=changes))

    def with_declared(self, **changes: object) -> "SourceTree":
        return replace(self, declared=self.declared.model_copy(update=changes))

    def with_metadata(self, version: str | None, **declared: object) -> "SourceTree":
        """Returns the tree with metadata that is sure."""
        version = str(Version(version or self.file.version))
        tree = replace(self, git_version=version) if self.declared.version_from_git else self
        return tree.with_file(version=version).with_declared(static=True, version=version, **declared)

    def with_answer(self, answer: Answer) -> "SourceTree":
        tree = replace(self, answer=answer)
        return tree.with_metadata(**dict(answer.metadata)) if answer.metadata else tree


@dataclass(frozen=True)
class TreeRecipe:
    """How one source is built for one target."""

    build: LockedSource
    tree: LockedTree
    rules: tuple[Rule, ...]
    given: set[str]
    """The packages that the build gets as the image has them."""
    imports: set[str]


def holds(text: str, target: Target, extra: str = "") -> bool:
    """Returns whether a requirement's marker holds on the target."""
    marker = (parse_requirement(text) or Requirement(text)).marker
    return marker is None or marker.evaluate(marker_values(target.machine, target.python, extra))


def recipe_for(
    spec: Spec, target: Target, source: SourceTree, available: Callable[[str], bool] = bool
) -> TreeRecipe:
    """Returns what the source declares, as the `tree-build` rules change it.

    The rules that name the package apply first, and those with a * then see their result.
    """
    answer, holds_here = source.answer or Answer(), partial(holds, target=target)
    requires = list(filter(holds_here, (*source.declared.build_requires, *answer.build_requires)))
    imports = set(source.declared.imports)
    applied: list[tuple[Rule, TreeBuild]] = []
    for general in (False, True):
        chosen = [
            (rule, action)
            for rule in spec.rules_for(target)
            if (action := rule.tree_build) and fnmatchcase(source.name, action.package)
            if ("*" in action.package) == general
            if action.if_requires in (None, *map(name_of, requires), *imports)
        ]
        dropped = {name for _, action in chosen for name in action.drop_requires}
        requires, imports = [each for each in requires if name_of(each) not in dropped], imports - dropped
        for rule, action in chosen:
            added = filter(holds_here, action.build_requires)
            requires += [each for each in added if not rule.optional or available(name_of(each))]
        applied = chosen + applied
    actions = tuple(action for _, action in applied)
    env = {PRETEND_VERSION: source.git_version} if source.git_version else {}
    env |= {k: v.replace("{sms}", spec.sms_for(target)) for each in actions for k, v in each.env.items()}
    revision = source.locked.revision(source.file.sha256)
    additions = {
        "rust": bool(_BUILD_WITH_CARGO & set(map(name_of, requires))),
        "debian_packages": tuple(sorted({name for each in actions for name in each.debian_packages})),
        "image_env": {k: v.replace("{revision}", revision) for a in actions for k, v in a.image_env.items()},
    }
    build = LockedSource(
        package=f"{source.name}=={source.version}",
        requires=tuple(map(_without_credentials, answer.metadata.requires)) if answer.metadata else (),
        build_requires=tuple(dict.fromkeys(requires)),
        env=env,
        asked=answer.metadata is not None,
        asked_requires=answer.build_requires,
    )
    rules, given = tuple(rule for rule, _ in applied), {name for each in actions for name in each.locked}
    return TreeRecipe(build, source.locked.model_copy(update=additions), rules, given, imports)


def _without_credentials(text: str) -> str:
    url = (requirement := parse_requirement(text)) and requirement.url
    return text.replace(url, public_url(url)) if url else text
