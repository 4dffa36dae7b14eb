"""Every failure a user can see, with its exit status. The command line catches them in one place."""

import re
from collections.abc import Iterable
from typing import ClassVar

_USERINFO = re.compile(r"(?<=://)[^/\s]+@")
_URL_OR_PATH = re.compile(r"""(?:://|(?<![\w.~*/-])/)[^\s'"]+""")
_concealed: dict[str, str] = {}
_concealed_paths: dict[str, str] = {}


def conceal(secret: str, shown: str) -> None:
    """Makes `redact` replace this text, which was handed to a program that may quote it."""
    _concealed[secret] = shown


def conceal_segment(path: str) -> None:
    """Makes `redact` hide the last segment of this path: in any URL, and in a bare path that begins so."""
    _concealed_paths[path] = rf"(?<=/){re.escape(path.rpartition('/')[2])}(?![\w%-]|\.\w)"


def redact(text: str) -> str:
    """Returns another program's output without the credentials that it was given, or any URL's login.

    gpubake's own text does not depend on this: see `Address`.
    """
    for secret in sorted(_concealed, key=len, reverse=True):
        text = text.replace(secret, _concealed[secret])
    return _URL_OR_PATH.sub(_without_segments, _USERINFO.sub("***@", text))


def _without_segments(match: re.Match[str]) -> str:
    text = match[0]
    for path, segment in list(_concealed_paths.items()):
        if match[0].startswith((":", path)):
            text = re.sub(segment, "***", text)
    return text


class GpubakeError(Exception):
    """What was asked, why it cannot be (`details`), and the ways out."""

    exit_code: ClassVar[int]

    def __init__(self, message: str, *, details: Iterable[str] = (), ways_out: Iterable[str] = ()) -> None:
        self.message = redact(message)
        self.details = tuple(map(redact, details))
        self.ways_out = tuple(map(redact, ways_out))
        super().__init__(self.message)

    def __str__(self) -> str:
        lines = [self.message, *(f"  {detail}" for detail in self.details)]
        if self.ways_out:
            lines.append("ways out: " + ", or ".join(self.ways_out))
        return "\n".join(lines)


class Refused(GpubakeError):
    """The work was done, and the answer is no."""

    exit_code = 1


class NoSolution(Refused):
    """No set of packages fits the target."""


class Stale(Refused):
    """A generated file no longer matches its inputs."""


class BadInput(GpubakeError):
    """A file, flag or reference that cannot be used as given."""

    exit_code = 2


class CannotRun(GpubakeError):
    """The machine or the network stopped the work. The same command may succeed later."""

    exit_code = 3


class EngineError(CannotRun):
    """The container engine is missing, too old, or failed."""


class NetworkError(CannotRun):
    """An index, mirror or registry did not answer, or answered wrongly."""


class DiskError(CannotRun):
    """A file could not be written, or there is too little room to start."""


def refuse_newer_format(
    name: str, version: object, newest: int, *or_else: str, error: type[GpubakeError] = BadInput
) -> None:
    """Raises if a later gpubake wrote `name`. A version that is no number is left to the caller."""
    if isinstance(version, int) and version > newest:
        message = f"{name} is in format {version}, and this gpubake reads formats up to {newest}"
        raise error(message, ways_out=["upgrade gpubake", *or_else])
