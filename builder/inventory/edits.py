"""Telling two installs of one version apart by their files."""

import posixpath
import re

from builder.inventory.diff import Change, Kind
from builder.inventory.python import Distribution
from builder.inventory.subject import ImageOrFolder

# Bytecode, scripts and metadata differ between two installs of one wheel.
_NOT_COMPARED = re.compile(
    r"^\.\./|^[^/]*\.(dist-info|egg-info|data)/|(^|/)(__pycache__|\.git)/|^bin/|\.pyc$"
)


class FileComparison:
    def __init__(self, a: ImageOrFolder, b: ImageOrFolder) -> None:
        self._a, self._b = a, b
        self._files = _package_files(a), _package_files(b)

    def change(self, name: str) -> Change | None:
        """Returns how a package of the same version differs: it is another wheel, or was edited since."""
        a, b = self._a, self._b
        if name not in a.distributions or name not in b.distributions:
            return None
        old, new = a.distributions[name], b.distributions[name]
        # Wheels for two CPUs or Pythons always differ, so only their own RECORDs can show an edit.
        comparable = old.tags == new.tags or (a.arch, a.environment.python) == (b.arch, b.environment.python)
        before, after = (files[name] for files in self._files)
        if comparable:
            paths = before.keys() | after.keys()
            differing = {p for p in paths if _bytes(a, before.get(p)) != _bytes(b, after.get(p))}
        else:
            differing = _off_record(a, old, before) ^ _off_record(b, new, after)
        if not differing:
            return None
        edited = _off_record(a, old, before) | _off_record(b, new, after)
        first, *others = sorted(differing & edited or differing)
        files = f"{first} and {len(others)} more" if others else first
        kind: Kind = "edited" if differing & edited else "rebuilt"
        return Change(name, old.version, f"{new.version} ({files})", kind)


def _bytes(subject: ImageOrFolder, path: str | None) -> object:
    """Returns a file's hash. Links are followed and modes ignored, as installers differ in both."""
    content = subject.content(subject.tree.real(path) or path) if path else None
    return content and (content[0], content[-1])


def _off_record(subject: ImageOrFolder, distribution: Distribution, files: dict[str, str]) -> set[str]:
    """Returns the files that were changed, removed or added after the install."""
    found = set()
    for spelling, path in files.items():
        digest, size = distribution.record.get(spelling, ("not listed", None))
        if digest and _bytes(subject, path) != (size, digest):
            found.add(spelling)
    return found


def _package_files(subject: ImageOrFolder) -> dict[str, dict[str, str]]:
    """Returns each package's files, by their spelling in RECORD.

    Besides what RECORD lists, these are an editable install's source, and whatever else its folders hold.
    """
    files: dict[str, dict[str, str]] = {}
    owners: dict[str, Distribution] = {}
    for name, each in sorted(subject.distributions.items()):
        files[name] = {spelling: path for path, spelling in each.paths()}
        owners |= dict.fromkeys(map(posixpath.dirname, files[name].values()), each)
        owners.setdefault(f"{each.site}/{name.replace('-', '_')}", each)
        for path, node in subject.tree.walk(each.checkout) if each.checkout else ():
            if node.kind == "file":
                files[name][posixpath.relpath(path, each.checkout)] = path
    for site in subject.environment.sites:
        for path, node in subject.tree.walk(site):
            folder = posixpath.dirname(path) if node.kind == "file" and path not in subject.claims else site
            while len(folder) > len(site) and folder not in owners:
                folder = posixpath.dirname(folder)
            if len(folder) > len(site):
                files[owners[folder].name][posixpath.relpath(path, site)] = path
    return {
        name: {s: p for s, p in paths.items() if not _NOT_COMPARED.search(s)} for name, paths in files.items()
    }
