"""A paste once it is read, and the draft that its readers fill in."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.utils import canonicalize_name

from builder import address
from builder.findings import Finding
from builder.inventory.model import Installed, Inventory
from builder.spec.environment import parsed
from builder.spec.model import Spec
from builder.tickets import collect_script
from builder.tickets.paste.lines import Line

LOG = "install log"
UNLISTED = frozenset({"pip", "setuptools", "wheel", "distribute"})
"""What `pip freeze` leaves out."""
TITLES = {"arch": "the CPU", "python": "Python", "gpu": "the GPU", "cuda": "CUDA"}


@dataclass(frozen=True, kw_only=True)
class Paste:
    inventory: Inventory
    formats: tuple[str, ...] = ()
    unread: tuple[int, ...] = ()
    """The numbers of the lines that were not understood."""
    guesses: tuple[str, ...] = ()
    repeated: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Packages listed at several versions. The last one counts."""
    unnamed_editables: tuple[str, ...] = ()
    """Editable installs whose line does not say which package they are."""
    images: tuple[str, ...] = ()
    """The references that name its image, those with a digest first."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """For each package, a digest of its installed files' hashes, which tells builds of one version apart."""
    is_empty: bool = False
    """Whether it states nothing of an environment. It may still hold an error or a story."""
    label: str = ""
    """The heading or host name that tells it from the `others`."""
    others: tuple["Paste", ...] = ()
    """The other environments in the same text, such as a machine that works."""
    lines: tuple[Line, ...] = field(default=(), repr=False)
    shown_at: Mapping[str, int] = field(default_factory=dict)
    """For packages and the inventory's fields, the number of the line that shows each."""

    @property
    def with_private_runtime(self) -> frozenset[str]:
        """The packages that bundle a CUDA runtime, or are unchanged since a lock gave them one."""
        lock, packages = self.inventory.lock, self.inventory.packages
        locked = {runtime.package for runtime in lock.private_runtimes} if lock else set()
        return frozenset(n for n, p in packages.items() if p.own_runtime or (n in locked and p.sha256))

    def findings(self) -> Iterator[Finding]:
        """Yields a warning for packages listed at several versions, and for a nightly image."""
        if self.repeated:
            listed = "; ".join([f"{name} {' and '.join(each)}" for name, each in self.repeated.items()][:5])
            yield Finding(
                check="rules",
                severity="warning",
                message="some packages are listed at more than one version, and the last was judged: "
                f"{listed}",
                packages=tuple(self.repeated),
                why="the paste may hold two environments, or one before and after a change",
                fix="give each list to `gpubake diagnose` by itself, or compare them with `gpubake diff`",
            )
        tags = (each for each in self.images if "@" not in each.rpartition(":")[0])
        if nightly := next((each for each in tags if re.search("nightly|:dev", each, re.I)), None):
            yield Finding(
                check="lock",
                severity="warning",
                message=f"{nightly} is a nightly, and nightlies vanish from their registries",
                why="its tag moves, and old builds are deleted, digest and all",
                fix="reproduce it soon, or copy it by digest to a registry of your own",
            )


@dataclass
class Draft:
    spec: Spec
    packages: dict[str, Installed] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)
    complete: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields of the inventory that the paste states."""
    hints: dict[str, tuple[Any, str]] = field(default_factory=dict)
    """Fields that it only suggests, each with the evidence."""
    env: dict[str, str] = field(default_factory=dict, repr=False)
    hidden: dict[str, str] = field(default_factory=dict)
    formats: dict[str, None] = field(default_factory=dict)
    repeated: dict[str, list[str]] = field(default_factory=dict)
    unnamed_editables: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    fingerprints: dict[str, str] = field(default_factory=dict)
    line: int = 0
    """The number of the line that is being read."""
    shown_at: dict[str, int] = field(default_factory=dict)
    unread: dict[int, list[str]] = field(default_factory=dict)

    def name(self, written: str) -> str:
        name = canonicalize_name(written)
        return self.spec.support.reported_as.get(name, name)

    def add(self, written: str, version: str, kind: str, **more: Any) -> None:
        """Records a package. A log's row replaces an earlier version silently."""
        package = Installed(name=self.name(written), version=version.lower(), **more)
        known = self.packages.get(package.name)
        if known and same_release(known.version, package.version):
            package = replace(
                known,
                version=max(known.version, package.version, key=len),
                requires=known.requires if package.requires is None else package.requires,
                presumed=known.presumed and package.presumed,
                url=package.url or known.url,
                editable=known.editable or package.editable,
            )
        elif known and kind != LOG:
            self.repeated.setdefault(package.name, [known.version]).append(package.version)
        self.packages[package.name] = package
        self.shown_at[package.name] = self.line
        self.absent.discard(package.name)
        self.formats[kind] = None

    def report(self, written: str, version: str) -> None:
        """Records a package from a report, which does not show whether it came from an index."""
        self.add(written, version.rstrip(".-"), "environment report", presumed=True)

    def remove(self, written: str, version: str | None = None) -> None:
        """Records an uninstall of `version` or, without one, that the package is absent."""
        name = self.name(written)
        known = self.packages.get(name)
        if known and (version is None or same_release(known.version, version.lower())):
            del self.packages[name]
        if version is None:
            self.absent.add(name)

    def state(self, **facts: Any) -> None:
        self.facts.update({key: value for key, value in facts.items() if value})
        self.shown_at.update({key: self.line for key, value in facts.items() if value})

    def hint(self, key: str, value: Any, evidence: str) -> None:
        if value:
            self.hints.setdefault(key, (value, evidence))


def public_url(text: str) -> str:
    """Returns a URL or path without its credentials and home folder."""
    return collect_script.public_url(address.public_url(text))


def same_release(a: str, b: str) -> bool:
    """Whether two versions are equal, ignoring a local tag that only one of them has."""
    if not a or not b:
        return True
    if ("+" in a) != ("+" in b):
        a, b = a.partition("+")[0], b.partition("+")[0]
    return (parsed(a) or a) == (parsed(b) or b)
