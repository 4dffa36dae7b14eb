"""Rules: what is known about packages that their metadata does not say."""

from collections.abc import Mapping
from typing import Annotated, Self

from packaging.version import Version
from pydantic import Field, model_validator

from builder.spec.fields import (
    Arch,
    Id,
    Name,
    NameGlob,
    OneOrMore,
    Range,
    References,
    Requirements,
    RequirementText,
    Sha256,
    Table,
    Variable,
    covers,
    matching,
    name_of,
    specifier,
)
from builder.spec.target import Target

_GitUrl = Annotated[
    str, matching(r"^(https?|git)://[^@\s#]+$", "an http(s) or git URL with no login and no '#'")
]


class Scope(Table):
    """The targets that something applies to. Every key that is given must hold."""

    release: Range | None = None
    arch: OneOrMore[Arch] = ()
    cuda: Range | None = None
    gpu: OneOrMore[Id] = ()
    python: Range | None = None
    feature: Id | None = None

    def holds(
        self,
        *,
        release: str | None = None,
        arch: str | None = None,
        cuda: str | None = None,
        gpu: str | None = None,
        python: str | None = None,
        features: tuple[str, ...] | None = None,
    ) -> bool | None:
        """Returns True, False, or None when the answer depends on a fact that was not given."""
        ranges = ((self.release, release), (self.cuda, cuda), (self.python, python))
        answers = [None if v is None else Version(v) in specifier(r) for r, v in ranges if r]
        answers += [None if v is None else v in s for s, v in ((self.arch, arch), (self.gpu, gpu)) if s]
        if self.feature:
            answers.append(None if features is None else self.feature in features)
        return False if False in answers else None if None in answers else True

    def matches(self, target: Target) -> bool:
        facts = ("release", "arch", "cuda", "gpu", "python", "features")
        return bool(self.holds(**{name: getattr(target, name) for name in facts}))


class Override(Table):
    with_: RequirementText
    """Stands in for every requirement on the same package."""
    of: RequirementText | None = None
    """Whose requirements to rewrite. Everybody's, if left out."""
    whole: bool = False
    """As in uv: extras and platform markers are replaced too, and `of` gains a requirement that it lacks."""


class StatedMetadata(Table):
    package: RequirementText
    requires: Requirements = ()
    """Stands in for all the requirements that those versions declare."""


class Drop(Table):
    dependency: Name
    of: RequirementText | None = None
    """Whose requirement to drop. Everybody's, if left out."""


class Pair(Table):
    """A requirement that a package's metadata should have stated. It adds no package."""

    of: RequirementText
    """The versions that have the requirement."""
    with_: RequirementText
    """Beside those, this package must be in this range, if it is there."""


class Replace(Table):
    name: Name
    with_: Name
    """Takes the name's place in every requirement; versions and extras stay."""


class PrivateRuntime(Table):
    package: Name
    library: Annotated[str, matching(r"^lib[A-Za-z0-9_-]+\.so\.[0-9]+$", "a soname such as libcudart.so.12")]
    """The soname that the package links, such as libcudart.so.12."""
    donor: RequirementText | None = None
    """The wheel to take that library from. Leave it out if the package carries a renamed copy already."""


class Winner(Table):
    package: Name
    paths: OneOrMore[str]
    """Paths or globs under site-packages where this package's copy stays."""


class SourceBuild(Table):
    package: RequirementText
    """What to build: an exact version for git, any range for sdists."""
    git: _GitUrl | None = None
    commit: Annotated[str, matching(r"^[0-9a-f]{40}$", "a whole commit hash, in lower case")] | None = None
    requires: Requirements = ()
    """What the built wheel needs. If this is left out, the source's own metadata is read."""
    build_requires: Requirements = ("setuptools",)
    """What the build needs besides the locked packages."""
    env: dict[Variable, str] = {}
    """Environment variables for the build."""

    @model_validator(mode="after")
    def _git_is_exact(self) -> Self:
        if (self.git is None) != (self.commit is None):
            raise ValueError("git and commit go together")
        if self.git and ("==" not in self.package or "*" in self.package):
            raise ValueError("a git build needs the exact version that it yields, such as 'name==1.2'")
        return self


class TreeBuild(Table):
    """What building a package from source takes, besides what its own files say."""

    package: NameGlob
    if_requires: Name | None = None
    """Only for a build that requires this package, or whose setup.py imports it."""
    build_requires: Requirements = ()
    """Further build requirements. Those of an optional rule are left out if no index has them."""
    locked: OneOrMore[Name] = ()
    """Packages that the build gets as the image has them, whatever versions it asks for."""
    pin: Requirements = ()
    """If the build has the package, its version must be in this range."""
    drop_requires: OneOrMore[Name] = ()
    """Build requirements to leave out."""
    debian_packages: OneOrMore[str] = ()
    """Debian packages for the build. The image does not get them."""
    env: dict[Variable, str] = {}
    """Environment variables for the build. {sms} stands for a list such as 9.0;10.0."""
    image_env: dict[Variable, str] = {}
    """Environment variables for the image. {revision} stands for the commit, or for the tree's hash."""


class Rule(Table):
    id: Id
    reason: str = Field(min_length=1)
    source: str = ""
    """A link to the evidence."""
    until: str = ""
    """What would end the rule."""
    caveat: str = ""
    """What users give up by it. Printed whenever the rule shapes a lock."""
    when: Scope = Scope()
    optional: bool = False
    """Whether it is normal for the rule's packages to be absent from a lock."""

    pin: References = ()
    """If the package is there, its version must be in this range, or it comes from this URL or path."""
    forbid: Requirements = ()
    """These versions must not be there."""
    hashes: dict[Name, OneOrMore[Sha256]] = {}
    """If the package is there, its wheel must have one of these sha256 hashes."""
    override: OneOrMore[Override] = ()
    drop: OneOrMore[Drop] = ()
    metadata: OneOrMore[StatedMetadata] = ()
    together: tuple[Name, ...] = ()
    """Those of these packages that are there share one version, local tags aside."""
    same_build: tuple[Name, ...] = ()
    """Those of these packages that are there have one CUDA tag, such as +cu129, or all have none."""
    pair: OneOrMore[Pair] = ()
    replace: Replace | None = None
    private_runtime: PrivateRuntime | None = None
    winner: Winner | None = None
    build: SourceBuild | None = None
    no_build: OneOrMore[NameGlob] = ()
    """Packages whose sdists are never built, unless a `build` rule says so."""
    prefer_wheels: OneOrMore[NameGlob] = ()
    """Packages for which an older version with a wheel is taken before a newer one that must be built."""
    tree_build: TreeBuild | None = None
    image_env: dict[Variable, str] = {}
    """Environment variables for the image, unless [image.env] sets them."""
    if_installed: RequirementText | None = None
    """Limits `image-env` to images that have this package, in this range."""

    @property
    def solves(self) -> bool:
        """Whether the rule can change the packages of a lock that builds nothing from source."""
        return any(getattr(self, action) for action in ACTIONS)

    @property
    def about_builds(self) -> bool:
        return bool(self.tree_build or self.no_build or self.prefer_wheels)

    def env_beside(self, versions: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that the rule sets in an image with these packages."""
        wanted = self.if_installed
        applies = not wanted or any(covers(wanted, *each) for each in versions.items())
        return self.image_env if applies else {}

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.solves or self.about_builds or self.image_env):
            actions = ", ".join(ACTIONS).replace("_", "-")
            raise ValueError(
                f"a rule needs one of: {actions}, no-build, prefer-wheels, tree-build, image-env"
            )
        if self.if_installed and not self.image_env:
            raise ValueError("if-installed only limits image-env, which this rule lacks")
        if self.solves and self.tree_build:
            raise ValueError("tree-build holds only for a source build, so it needs a rule of its own")
        for key, names in (("together", self.together), ("same-build", self.same_build)):
            if len(names) == 1:
                raise ValueError(f"{key} needs at least two packages")
        if any(name_of(each.of) == name_of(each.with_) for each in self.pair):
            raise ValueError("a pair is of two different packages")
        if self.build and "?" in (self.build.git or ""):
            raise ValueError("a git URL is written into locks, so it may have no query, which may be a token")
        return self


ACTIONS = (
    "pin",
    "forbid",
    "hashes",
    "override",
    "drop",
    "metadata",
    "together",
    "same_build",
    "pair",
    "replace",
    "private_runtime",
    "winner",
    "build",
)
