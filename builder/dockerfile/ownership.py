"""A folder of generated files, in which only what gpubake can prove that it wrote is removed or overwritten.

The proof is a manifest in the folder, with the name and checksum of each generated file.
"""

import hashlib
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from builder.dockerfile.context import STEPS, Context
from builder.errors import BadInput, DiskError
from builder.files import sha256_of, write_atomic

log = logging.getLogger(__name__)

MANIFEST = ".gpubake.sha256"

_HEADER = "# Written by `gpubake render`."
_MOUNTED = re.compile(
    r"--mount=source=\$\{TARGETARCH\}/(?P<per_arch>[\w.+-]+),target=(?P=per_arch)\s"
    r"|--mount=source=(?P<shared>\w+\.py|steps/\d+\.json),target=(?:(?P=shared)\s|/dev/gpubake/)"
    r"|^COPY --chmod=755 (?P<tool>layer\.py) ",
    re.MULTILINE,
)


@dataclass(frozen=True)
class DockerfileFolder:
    """A build context, and the folder that it belongs in."""

    path: Path
    context: Context

    def write(self) -> None:
        """Changes nothing if a file of the user's is in the way."""
        if obstacles := sorted({str(each) for name in self._outdated() if (each := self._obstacle(name))}):
            raise BadInput(
                f"{self.path} holds files that gpubake did not write, in the place of its own",
                details=obstacles,
                ways_out=["move them elsewhere"],
            )
        for path in self._leftovers():
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise DiskError(f"cannot remove {path}: {error.strerror}") from None
            with suppress(OSError):  # It stops at the first folder that is not empty.
                for folder in path.relative_to(self.path).parents[:-1]:
                    (self.path / folder).rmdir()
        for name in self._outdated():
            write_atomic(self.path / name, self._wanted[name])
        for copies in sorted(path for path in self.path.glob(f"{STEPS}/*") if path.name.isdecimal()):
            log.warning(
                "%s is not used by the build. If an older gpubake copied it there, delete it: "
                "it may hold ignored files",
                copies,
            )

    def differences(self) -> list[str]:
        """Returns a line for each file that `write` would add, change or remove."""
        paths = [self.path / name for name in self._outdated()]
        found = [f"{path} is {'stale' if path.is_file() else 'missing'}" for path in paths]
        return [*(f"{path} is left over" for path in self._leftovers()), *found]

    @cached_property
    def _wanted(self) -> dict[str, str]:
        """The manifest comes first, so that it covers what an interrupted run has written."""
        texts = self.context.texts
        lines = (f"{_checksum(text.encode())}  {name}\n" for name, text in sorted(texts.items()))
        return {MANIFEST: "".join(lines), **texts}

    def _outdated(self) -> list[str]:
        return [name for name, text in self._wanted.items() if self._found(name) != _checksum(text.encode())]

    def _leftovers(self) -> list[Path]:
        """Returns the files that are no longer needed, and are still as gpubake wrote them."""
        unwanted = (name for name in sorted(self._written) if name not in self._wanted)
        return [self.path / n for n in unwanted if self._is_plain(n) and self._found(n) == self._written[n]]

    def _obstacle(self, name: str) -> Path | None:
        """Returns the link or the file of the user's that writing `name` would go through or replace."""
        path = self.path / name
        for each in (self.path / folder for folder in Path(name).parents[:-1]):
            if each.is_symlink() or each.is_file():
                return each
        ours = (name == MANIFEST or name in self._written) and self._is_plain(name)
        return path if os.path.lexists(path) and not ours else None

    @cached_property
    def _written(self) -> dict[str, str | None]:
        """The checksum of each file that gpubake wrote here."""
        if (self.path / MANIFEST).is_file():
            return {n: sha for sha, n in re.findall(r"(?m)^([0-9a-f]{64})  (\w\S*)", self._text(MANIFEST))}
        # With no manifest, a generated Dockerfile vouches for the generated files that it mounts.
        text = self._text("Dockerfile")
        if _HEADER not in text:
            return {}
        arches = re.findall(r"linux/(\w+)", text.partition("\nARG ")[0])
        names = ["Dockerfile"]
        for found in _MOUNTED.finditer(text):
            name = found["per_arch"]
            names += [f"{arch}/{name}" for arch in arches] if name else [found["shared"] or found["tool"]]
        for name, original in self.context.originals.items():
            top = self.path / name
            for copy in (top, *top.rglob("*")) if f"--mount=source={name}," in text else ():
                twin = original / copy.relative_to(top)
                is_other_file = copy.is_file() and twin.is_file() and not copy.samefile(twin)
                if is_other_file and sha256_of(copy) == sha256_of(twin):
                    names.append(copy.relative_to(self.path).as_posix())
        return {name: self._found(name) for name in names}

    def _is_plain(self, name: str) -> bool:
        """Returns whether `name` is a regular file in the folder, with no link on the way to it."""
        path = self.path / name
        return path.is_file() and path.resolve() == self.path.resolve() / name

    def _found(self, name: str) -> str | None:
        return _checksum(self._bytes(name)) if (self.path / name).is_file() else None

    def _text(self, name: str) -> str:
        return self._bytes(name).decode(errors="replace") if (self.path / name).is_file() else ""

    def _bytes(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise BadInput(f"cannot read {self.path / name}: {error.strerror}") from None


def _checksum(data: bytes) -> str:
    """Git may have changed the line ends, so they do not count."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()
