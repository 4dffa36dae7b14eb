"""The NVIDIA_REQUIRE_* variables, as NVIDIA's container toolkit reads them.

The sources are internal/config/image/cuda_image.go in nvidia-container-toolkit, and src/cli/dsl.c in
libnvidia-container.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import eq, ge, gt, le, lt, ne

Numbers = tuple[int, ...]
Range = tuple[Numbers, Numbers]
"""The lowest and the highest that a version may be."""

_VARIABLE = re.compile("NVIDIA_REQUIRE_(?!JETPACK)")
_VERSION = r"[0-9]{1,9}(?:\.[0-9]{1,9})*"
_TERM = re.compile(rf"(cuda|driver|arch)(!?=|[<>]=?)({_VERSION})\.?|(brand)(!?=)(.+)")
_OPERATORS = {"=": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
_TRUE = ("1", "t", "T", "true", "True", "TRUE")


@dataclass(frozen=True, kw_only=True)
class Host:
    """What an expression can ask about. None means not known."""

    driver: Range | None = None
    cuda: Range | None = None
    """The CUDA version of the host's own driver."""
    arch: Range | None = None
    """The GPU's compute capability."""
    brand: str | None = None


def numbers(version: str) -> Numbers:
    """Returns a dotted version as numbers that compare as the toolkit's do: 13.0 equals 13."""
    return tuple(map(int, re.sub(r"(\.0+)+$", "", version).split(".")))


def requirements(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the expressions that must all hold, each by the variable that it comes from."""
    if env.get("NVIDIA_DISABLE_REQUIRE") in _TRUE:
        return {}
    found = {name: value for name, value in env.items() if value and _VARIABLE.match(name)}
    legacy = re.match(r"[0-9]+(\.[0-9]+)?", env.get("CUDA_VERSION", ""))
    if legacy and "NVIDIA_REQUIRE_CUDA" not in found:
        found["CUDA_VERSION"] = f"cuda>={legacy[0]}"
    return found


def holds(expression: str, host: Host) -> bool | None:
    """Returns whether the host meets the expression, or None if too little is known.

    A space is OR, and a comma is AND. Raises ValueError with the first term that the toolkit would refuse.
    """
    alternatives = [filter(None, each.split(",")) for each in expression.split(" ") if each]
    answers = (_fold((_term(term, host) for term in terms), stop_at=False) for terms in alternatives)
    return _fold(answers, stop_at=True) if alternatives else True


def _fold(answers: Iterable[bool | None], *, stop_at: bool) -> bool | None:
    """Returns the OR of the answers if `stop_at` is true, and otherwise their AND."""
    unknown = False
    for answer in answers:
        if answer is stop_at:
            return stop_at
        unknown |= answer is None
    return None if unknown else not stop_at


def _term(term: str, host: Host) -> bool | None:
    match = _TERM.fullmatch(term.lower())
    if not match:
        raise ValueError(term)
    if match[4]:
        return None if host.brand is None else (host.brand == match[6]) == (match[5] == "=")
    known: Range | None = getattr(host, match[1])
    if known is None:
        return None
    wanted = numbers(match[3])
    possible = [*known, *([wanted] if known[0] <= wanted <= known[1] else [])]
    answers: set[bool] = {_OPERATORS[match[2]](each, wanted) for each in possible}
    return answers.pop() if len(answers) == 1 else None
