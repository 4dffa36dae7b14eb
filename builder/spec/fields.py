"""The value types that constraints files and locks are made of."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, StringConstraints

from builder.address import quotable
from builder.spec.direct import Direct

Arch = Literal["amd64", "arm64"]
ARCHES: tuple[Arch, ...] = get_args(Arch)
MACHINES: dict[Arch, str] = {"amd64": "x86_64", "arm64": "aarch64"}


class Table(BaseModel):
    """A TOML table: frozen, with kebab-case keys and no unknown ones."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.rstrip("_").replace("_", "-"),
        populate_by_name=True,
        defer_build=True,
    )


PATTERN_MEANINGS: dict[str, str] = {}


def matching(pattern: str, meaning: str) -> StringConstraints:
    """Returns a pattern constraint. Editors get the pattern, and error messages give its meaning."""
    PATTERN_MEANINGS[pattern] = meaning
    return StringConstraints(pattern=pattern)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _parses(parse: Callable[[str], object], example: str) -> AfterValidator:
    def validate(text: str) -> str:
        try:
            parse(text)
        except ValueError:
            raise ValueError(f"{quotable(text)!r} is not {example}") from None
        return text.strip()

    return AfterValidator(validate)


def _requirement(text: str) -> None:
    if Requirement(text.replace("{release}", "0")).url:
        raise InvalidRequirement(text)


def _reference(text: str) -> str:
    try:
        url = Requirement(text.replace("{release}", "0")).url
    except InvalidRequirement:
        raise ValueError(f"{quotable(text)!r} is not a requirement such as 'name==1.2'") from None
    if url:
        Direct.parse(url)
    return text.strip()


def specifier(text: str) -> SpecifierSet:
    """Returns the version range. A bare version means that version alone."""
    return SpecifierSet(f"=={text}" if text[:1].isdigit() else text, prereleases=True)


T = TypeVar("T")
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
"""A list, which may be written without its brackets if it has one item."""

Id = Annotated[
    str, matching(r"^[a-z0-9][a-z0-9._-]*$", "a name of lower-case letters, digits, '.', '_' and '-'")
]
Minor = Annotated[str, matching(r"^[0-9]+\.[0-9]+$", "a version of two parts, such as '13.0'")]
Sha256 = Annotated[str, matching(r"^[0-9a-f]{64}$", "a sha256 of 64 lower-case hex digits")]
Variable = Annotated[str, matching(r"^[A-Za-z_][A-Za-z0-9_]*$", "an environment variable's name")]
Globs = OneOrMore[str]
Name = Annotated[
    str,
    matching(r"^[A-Za-z0-9][A-Za-z0-9._-]*$", "a package's name, with no version"),
    AfterValidator(canonicalize_name),
]
NameGlob = Annotated[
    str,
    matching(r"^[A-Za-z0-9*][A-Za-z0-9*._-]*$", "a package's name, in which * may stand for any text"),
    AfterValidator(canonicalize_name),
]
VersionText = Annotated[str, _parses(Version, "a version such as '1.2.3'")]
Range = Annotated[str, _parses(specifier, "a version range such as '>=1.2,<2'")]
RequirementText = Annotated[str, _parses(_requirement, "a requirement such as 'name==1.2'")]
Requirements = OneOrMore[RequirementText]
References = OneOrMore[Annotated[str, AfterValidator(_reference)]]
"""Requirements that may also be `NAME @ URL` or `NAME @ PATH`."""


_parsed = cache(Requirement)


@cache
def name_of(requirement: str) -> str:
    return canonicalize_name(_parsed(requirement).name)


def covers(requirement: str, name: str, version: str | Version) -> bool:
    """Returns whether this version of this package satisfies `requirement`."""
    return name_of(requirement) == name and _parsed(requirement).specifier.contains(version, prereleases=True)
