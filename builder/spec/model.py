"""The whole of constraints/, as one value."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from builder.spec.checks import Checks
from builder.spec.document import Key, Place
from builder.spec.fields import Arch, Id, Minor, Name, Requirements, Table, name_of
from builder.spec.image import Image
from builder.spec.publish import Publish
from builder.spec.rules import Rule
from builder.spec.settings import Setting
from builder.spec.smoke import Smoke
from builder.spec.stack import Component, Feature, Index, Release, Stack
from builder.spec.support import Support
from builder.spec.symptoms import Symptom
from builder.spec.target import Base, Cuda, DriverBranch, Gpu, Target

FORMAT = 1


class Document(Table):
    """A constraints file that is not a release's. Any file may hold any of these tables."""

    format: Literal[1] = 1
    extends: str | None = None
    """The parent: gpubake:STACK, gpubake:cuda or a folder. Lists add to its lists, and scalars replace."""
    default_stack: Id | None = None
    """In a folder that has stacks/, the stack of a command that names none."""
    remove: dict[str, Any] = {}
    """Inherited settings to take away, under their own keys: `true`, or the names of entries or items."""
    stack: Stack | None = None
    components: dict[Id, Component] = {}
    variants: dict[Name, Requirements] = {}
    """Names that stand for exactly one of several packages, or of one package's extras."""
    features: dict[Id, Feature] = {}
    indexes: dict[Id, Index] = {}
    gpus: dict[Id, Gpu] = {}
    cuda: dict[Minor, Cuda] = {}
    drivers: dict[DriverBranch, Minor] = {}
    """For each driver branch, the CUDA version that it came with."""
    bases: dict[Id, Base] = {}
    symptoms: dict[Id, Symptom] = {}
    rules: tuple[Rule, ...] = ()
    image: Image = Field(default_factory=Image)
    checks: Checks = Field(default_factory=Checks)
    smoke: Smoke = Field(default_factory=Smoke)
    publish: Publish = Field(default_factory=Publish)
    support: Support = Field(default_factory=Support)


class ReleaseDocument(Release):
    """releases/VERSION.toml. Its rules apply to that release alone."""

    format: Literal[1] = 1
    rules: tuple[Rule, ...] = ()


class WithReleases(Document):
    """All the files of a folder, as one table."""

    releases: dict[str, ReleaseDocument] = {}


@dataclass(frozen=True, kw_only=True)
class Spec:
    folder: Path
    parents: tuple[Path, ...]
    """The constraints folders that it extends, the nearest first."""
    prefix: str
    """How the names of its locks and Dockerfile folders start: "NAME-", except for the default stack."""
    stack: Stack
    components: Mapping[str, Component]
    variants: Mapping[str, tuple[str, ...]]
    features: Mapping[str, Feature]
    indexes: Mapping[str, Index]
    gpus: Mapping[str, Gpu]
    cuda: Mapping[str, Cuda]
    drivers: Mapping[str, str]
    bases: Mapping[str, Base]
    symptoms: Mapping[str, Symptom] = field(repr=False)
    releases: Mapping[str, Release]
    rules: tuple[Rule, ...]
    image: Image
    checks: Checks
    smoke: Smoke
    publish: Publish
    support: Support
    places: Mapping[tuple[str, ...], Place]
    """Where ("stack",), ("rules", id), ("releases", version) and the like were last written."""
    settings: Setting = field(repr=False)
    """The merged files, with the place of every value."""
    removals: tuple[Setting, ...] = field(repr=False)
    """The [remove] tables of the project and its parents."""

    def place(self, *keys: Key) -> Place:
        """Returns where a value was written: `place("image", "packages", 0)`. Its `project` declared it."""
        return self.settings.locate(*keys)

    def index_url(self, name: str) -> str:
        """Returns a declared index's URL, or its folder within the project that declared it."""
        url = self.indexes[name].url
        return url if "://" in url else str(self.place("indexes", name, "url").project / url)

    def missing_core(self, packages: Iterable[str]) -> list[str]:
        """Returns the names under the stack's `core` that neither these packages nor their variants have."""
        present = {each for name in packages for each in (name, self.groups.get(name))}
        return [] if self.stack.as_found else [name for name in self.stack.core if name not in present]

    def rules_for(self, target: Target) -> tuple[Rule, ...]:
        return tuple(r for r in self.rules if r.id not in target.without_rules and r.when.matches(target))

    def with_included(self, features: Iterable[str]) -> tuple[str, ...]:
        """Returns these features and all that they include, sorted."""
        found = list(features)
        for name in found:
            found += [each for each in self.features[name].includes if each not in found]
        return tuple(sorted(set(found)))

    def features_of(self, target: Target) -> list[Feature]:
        """Returns the target's features, less any that these constraints do not declare."""
        return [self.features[name] for name in target.features if name in self.features]

    def bakes(self, target: Target) -> bool:
        return any(feature.bakes for feature in self.features_of(target))

    def image_for(self, target: Target) -> Image:
        """Returns [image], plus what the target's features add to it."""
        image = self.image
        for feature in self.features_of(target):
            env = {name: value.replace("{release}", target.release) for name, value in feature.env.items()}
            merged = {
                "packages": (*image.packages, *feature.packages),
                "links": image.links | feature.links,
                "env": image.env | env,
                "workdir": feature.workdir or image.workdir,
            }
            image = image.model_copy(update=merged)
        return image

    def defaults(self, arch: Arch) -> dict[str, Any]:
        """Returns what a scope can ask of the architecture's default target."""
        gpu = next((name for name, each in self.gpus.items() if each.default_for == arch), "")
        stack, python = self.stack, self.bases[self.stack.base].python
        hardware = {"arch": arch, "cuda": stack.cuda_on(arch), "gpu": gpu}
        return {"release": stack.release, "python": python, "features": (), **hardware}

    def sms_for(self, target: Target) -> str:
        """Returns the compute capabilities of the GPUs that share the target's lock, such as 9.0;10.0."""
        named = target.as_locked().gpu
        gpus = (g for n, g in self.gpus.items() if named in (None, n) and g.fits(target.arch, target.cuda))
        return ";".join(f"{sm // 10}.{sm % 10}" for sm in sorted({gpu.sm for gpu in gpus}))

    def rule(self, rule_id: str) -> Rule | None:
        return next((rule for rule in self.rules if rule.id == rule_id), None)

    def where(self, rule: Rule) -> str:
        """Returns the rule's file and line."""
        return str(self.places["rules", rule.id])

    def component_of(self, package: str) -> str | None:
        return next((name for name, part in self.components.items() if package in part.packages), None)

    @cached_property
    def needs_cuda(self) -> frozenset[str]:
        """The packages of which a build with no CUDA in it is refused."""
        parts = (part for part in self.components.values() if part.needs_cuda)
        return frozenset(name for part in parts for name in part.packages)

    @cached_property
    def groups(self) -> Mapping[str, str]:
        """For each package that is one of several variants, the name that they share."""
        return {name_of(choice): name for name, choices in self.variants.items() for choice in choices}
