"""Choosing what a reproduction is built from: its target, its base image, and each package's wheel."""

import logging
import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from urllib.parse import unquote

from packaging.version import Version

from builder.address import whole_url
from builder.errors import BadInput, NetworkError
from builder.host import emulation
from builder.index.downloads import cached_file
from builder.index.listing import IndexFile, PageEntry, parse_filename
from builder.inventory.builds import base_name, environment_cuda, with_version
from builder.inventory.model import Installed, Inventory
from builder.resolve.options import LockOptions, request_for
from builder.resolve.policy import supplied_files
from builder.resolve.sources.tree import SourceTree
from builder.spec.environment import parsed
from builder.spec.fields import Arch, covers
from builder.spec.lock import LockedPackage
from builder.spec.model import Spec
from builder.spec.select import NO_GPU, Choice, parse_cuda, parse_python, select_base
from builder.spec.stack import MAIN_INDEX
from builder.spec.target import Base, Target, parse_arch
from builder.tickets.paste.model import Paste
from builder.tickets.wheel_finder import WheelFinder, in_parallel, infer_target, stated_or_default_target

log = logging.getLogger(__name__)

ALLOW_URLS = "--allow-urls"


@dataclass(frozen=True, kw_only=True)
class ReproduceOptions:
    choice: Choice = field(default_factory=Choice)
    output: Path | None = None
    fix: bool = False
    build: bool = True
    as_of: datetime | None = None
    wheels: tuple[Path, ...] = ()
    sources: tuple[SourceTree, ...] = ()
    allow_urls: bool = False
    offline: bool = False

    @property
    def arch(self) -> Arch | None:
        return parse_arch(self.choice.arch) if self.choice.arch else None


@dataclass(frozen=True)
class ChosenWheel:
    name: str
    version: str
    sha256: str | None
    """None for what is built from source."""
    path: Path | None = None
    """The file, if the project's indexes do not lead to it."""
    uploaded: datetime | None = None
    guess: str = ""
    """A sentence for the user, if this may not be the wheel that was installed."""


@dataclass(frozen=True)
class MissingPackage:
    name: str
    reason: str
    replaceable: bool = False
    """Whether a published version may take its place, if something needs one."""


class Plan:
    """What a reproduction is built from. The options decide first, then the paste, then listed guesses."""

    def __init__(self, paste: Paste, spec: Spec, options: ReproduceOptions) -> None:
        self.paste, self.spec, self.options = paste, spec, options
        self.finder = WheelFinder(spec, offline=options.offline)
        self.guesses = list(paste.guesses)
        self.wheels: dict[str, ChosenWheel] = {}
        self.missing: list[MissingPackage] = []
        self.complete = paste.inventory.complete
        """Whether `wheels` is everything that is installed, so that the resolver may add nothing."""
        self.target, self.base = self._target_and_base(options.choice)

    @property
    def as_of(self) -> datetime | None:
        uploads = (wheel.uploaded for wheel in self.wheels.values() if wheel.uploaded)
        return self.options.as_of or max(uploads, default=None)

    @property
    def left_out(self) -> set[str]:
        """The missing packages that no published version may replace."""
        return {each.name for each in self.missing if not each.replaceable} - self.wheels.keys()

    def wheel_of(self, locked: LockedPackage) -> ChosenWheel:
        """Returns the plan's own wheel if that is the locked one, since it may have a path."""
        sha256, known = None if locked.source else locked.sha256, self.wheels.get(locked.name)
        return known if known and known.sha256 == sha256 else ChosenWheel(locked.name, locked.version, sha256)

    def _target_and_base(self, choice: Choice) -> tuple[Target, Base]:
        spec, finder, inventory = self.spec, self.finder, self.paste.inventory
        python = parse_python(choice.python) if choice.python else inventory.python
        inventory = replace(inventory, arch=self.options.arch or inventory.arch, python=python)
        base = _named_base(spec, choice.base, infer_target(inventory, finder)[0]) if choice.base else None
        if base and choice.python and base.python != python:
            raise BadInput(f"{base.reference} has Python {base.python}, and --python says {python}")
        target, guesses = infer_target(replace(inventory, python=base.python if base else python), finder)
        self.guesses += guesses
        cuda = parse_cuda(spec, choice.cuda) if choice.cuda else self._cuda(inventory, target)
        target = target.model_copy(update={"cuda": cuda})
        base = base or _recorded_base(inventory, target, spec, probe=self.options.build)
        if base is None:
            base, theirs = _nearest_base(inventory, target, spec), inventory.base or "not shown"
            self.guesses.append(f"the base is {base.reference}: theirs is {theirs}; --base takes another")
        if base.cuda not in (None, cuda):
            raise BadInput(f"{base.reference} brings CUDA {base.cuda}, and the environment has {cuda}")
        if python not in (None, base.python):
            self.guesses.append(f"Python is {base.python}, which the base has; theirs is {python}")
        of_base = {"python": base.python, "glibc": base.glibc, "base_toolkit": base.cuda is not None}
        without = inventory.lock.target.without_rules if inventory.lock else ()
        return target.model_copy(update=of_base | {"gpu": self._gpu(target), "without_rules": without}), base

    def _cuda(self, inventory: Inventory, target: Target) -> str:
        known = inventory if inventory.cuda else self.finder.with_facts(inventory, target)
        cuda, shown = stated_or_default_target(known, self.spec).cuda, environment_cuda(known, self.spec)
        why = f"only the major, {shown}, is shown" if shown else "nothing shows it, and this is the default"
        self.guesses += [] if shown == cuda else [f"CUDA is {cuda}: {why}"]
        return cuda

    def _gpu(self, target: Target) -> str | None:
        """Returns the GPU that a private runtime or the paste shows, if it fits the target."""
        private = self.paste.with_private_runtime
        rules = (r for r in self.spec.rules if r.private_runtime and r.private_runtime.package in private)
        name = next((gpu for rule in rules for gpu in rule.when.gpu), self.paste.inventory.gpu)
        gpu = self.spec.gpus.get(name or NO_GPU)
        return name if gpu and gpu.fits(target.arch, target.cuda) else None


def _recorded_base(inventory: Inventory, target: Target, spec: Spec, *, probe: bool) -> Base | None:
    """Returns the base that a gpubake image's labels name, if it is declared or can still be reached."""
    if not (inventory.lock and inventory.base):
        return None
    name = inventory.base
    try:
        base = _named_base(spec, name, target) if probe else select_base(spec, Choice(base=name))
    except (BadInput, NetworkError) as error:
        log.warning("%s", error.message)
        return None
    return base if base and base.python == target.python and base.cuda in (None, target.cuda) else None


def _named_base(spec: Spec, name: str, target: Target) -> Base:
    """Returns a declared base, or runs an undeclared one to learn its Python and glibc."""
    if declared := select_base(spec, Choice(base=name)):
        return declared
    from builder.host.base import probe_base  # Only an undeclared base needs an engine this early.
    from builder.host.connect import connect

    engine = connect()
    emulation.require(engine, target.arch)
    return probe_base(engine, name, target.arch)


def _nearest_base(inventory: Inventory, target: Target, spec: Spec) -> Base:
    """Returns the declared base with the target's Python that is most like the environment.

    If none has that Python, returns a declared base's image under that Python's tag, or the default base.
    """
    nvcc_wheel = any(base_name(name) == spec.support.compiler for name in inventory.packages)
    lock, default = inventory.lock, spec.bases[spec.stack.base]
    own_toolkit = lock.target.base_toolkit if lock else bool(inventory.toolkit) and not nvcc_wheel

    def likeness(base: Base) -> tuple[bool, ...]:
        same_toolkit = (base.cuda is not None) == own_toolkit
        new_enough = Version(base.glibc) >= Version(inventory.glibc or "0")
        return same_toolkit, base.glibc == inventory.glibc, new_enough, base == default

    fitting = [b for b in spec.bases.values() if b.python == target.python and b.cuda in (None, target.cuda)]
    if fitting:
        return max(fitting, key=likeness)
    for base in spec.bases.values():
        if base.cuda is None and f":{base.python}" in base.reference:
            reference = base.reference.replace(f":{base.python}", f":{target.python}")
            return base.model_copy(update={"reference": reference, "python": target.python})
    return default


class WheelSelector:
    """Looks for each package in --wheel files, the cache, the indexes, build rules and its own URL."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.paste, self.target, self.finder = plan, plan.paste, plan.target, plan.finder
        self.indexes = plan.finder.indexes(plan.target)
        self.supplied = supplied_files(request_for(LockOptions(wheels=plan.options.wheels)))
        self.trees = {each.name: str(each.version) for each in plan.options.sources}
        self._platform = f"{self.target.arch}, Python {self.target.python} and glibc {self.target.glibc}"

    def select(self) -> None:
        """Fills in the plan's wheels and missing packages."""
        plan, inventory = self.plan, self.paste.inventory
        log.info("Finding the wheels of %d packages", len(inventory.packages))
        unlisted = sorted({*self.supplied, *self.trees} - inventory.packages.keys())
        packages = [*inventory.packages.values(), *(Installed(name=name, version="") for name in unlisted)]
        results = [each for found in in_parallel(self._package, packages) for each in found]
        if MAIN_INDEX in self.finder.failed_indexes:
            raise self.finder.failed_indexes[MAIN_INDEX]
        results += [MissingPackage(url, "an editable install", True) for url in self.paste.unnamed_editables]
        plan.wheels = {each.name: each for each in results if isinstance(each, ChosenWheel)}
        plan.missing = [each for each in results if isinstance(each, MissingPackage)]
        if not plan.wheels:
            reasons = [f"{each.name}: {each.reason}" for each in plan.missing[:10]]
            raise BadInput(f"none of the packages in {inventory.source} can be had", details=reasons)

    def _package(self, package: Installed) -> list[ChosenWheel | MissingPackage]:
        if package.name in self.supplied:
            return [self._supplied(package)]
        if package.name in self.trees:
            return [ChosenWheel(package.name, self.trees[package.name], None)]
        lock = self.paste.inventory.lock
        if (locked := lock.package(package.name) if lock else None) and locked.tree:
            origin = locked.tree.describe(locked.sha256)
            return [MissingPackage(package.name, f"it was built from {origin}; pass that with --source")]
        if package.filename and package.sha256 and not self._published(package):
            path = cached_file(package.sha256, package.filename)
            if path:
                return [ChosenWheel(package.name, package.version, package.sha256, path)]
        if not (package.url or package.editable):
            return [self._published(package) or self._from_source(package) or self._unavailable(package)]
        if package.sha256 and (same := self._published(package)) and same.sha256 == package.sha256:
            return [same]
        missing = self._from_url(package)
        # Substitute only within the GPU stack: any other public package of that name may be unrelated.
        known = isinstance(missing, MissingPackage) and self.plan.spec.component_of(package.name)
        if known and (stand_in := self._published(replace(package, sha256=None))):
            guess = f"the published {with_version(package)} stands in for their own"
            return [missing, replace(stand_in, guess=guess)]
        return [missing]

    def _supplied(self, package: Installed) -> ChosenWheel:
        fitting = self.indexes.best_first(self.supplied[package.name])
        if not fitting:
            raise BadInput(f"no --wheel of {package.name} fits {self._platform}")
        file = next((each for each in fitting if each.version == parsed(package.version)), fitting[0])
        return self._downloaded(file, None)

    def _downloaded(self, file: IndexFile, sha256: str | None) -> ChosenWheel:
        path = self.finder.client.download(file, sha256)
        return ChosenWheel(file.name, str(file.version), path.parent.name, path, file.uploaded)

    def _published(self, package: Installed) -> ChosenWheel | None:
        wheel = self.finder.wheel(package, self.target, self.paste.fingerprints.get(package.name))
        if wheel is None:
            return None
        file, untagged = wheel.file, package.name in self.plan.spec.support.untagged
        facts = self.finder.facts(file) if untagged else None
        fits = facts is not None and self.target.cuda_major in facts.majors
        sure = fits or package.sha256 or package.name in self.paste.fingerprints or file.version.local
        doubt = wheel.doubt or ("another build can show the same version" if untagged and not sure else "")
        guess = doubt and f"{with_version(package)} is {file.filename} from the index {file.index}: {doubt}"
        if wheel.cuda != self.target.cuda:
            return replace(self._downloaded(file, file.sha256), guess=guess)
        sha256, _ = self.finder.client.identify(file)
        return ChosenWheel(package.name, str(file.version), sha256, None, file.uploaded, guess)

    def _from_source(self, package: Installed) -> ChosenWheel | None:
        """Returns a wheel without a hash if a rule builds this version from source."""
        builds = [rule.build for rule in self.plan.spec.rules_for(self.target) if rule.build]
        version = parsed(package.version)
        declared = version and any(covers(each.package, package.name, version) for each in builds)
        return ChosenWheel(package.name, package.version, None) if declared else None

    def _from_url(self, package: Installed) -> ChosenWheel | MissingPackage:
        url = (package.url or "").partition("#")[0]
        if package.editable:
            return MissingPackage(package.name, f"an editable install{f' of {url}' if url else ''}")
        filename = unquote(url.rpartition("/")[2])
        named = parse_filename(filename)
        if not (named and named[2] and named[0] == package.name):
            # That is where conda builds its packages.
            conda = bool(re.search(r"^file:.*/work(/dist)?$", url))
            how = "built by conda in" if conda else "built from"
            return MissingPackage(package.name, f"{how} {url}", replaceable=conda)
        if not url.startswith(("http://", "https://")):
            return MissingPackage(package.name, f"a private wheel; pass {filename} with --wheel")
        if not self.plan.options.allow_urls:
            return MissingPackage(package.name, f"it came from {url}; pass {ALLOW_URLS} to fetch that")
        file = IndexFile("url", *named, whole_url(url), PageEntry(filename))
        if self.indexes.rank(file) is None:
            return MissingPackage(package.name, f"{filename} does not fit {self._platform}")
        try:
            return self._downloaded(file, package.sha256)
        except NetworkError as error:
            return MissingPackage(package.name, error.message)

    def _unavailable(self, package: Installed) -> MissingPackage:
        name, version, finder = package.name, parsed(package.version), self.finder
        if version is None:
            return MissingPackage(name, f"{package.version!r} is not a version that an index can have", True)
        indexes = self.indexes.names_for(name)
        if failure := next(filter(None, map(finder.failed_indexes.get, indexes)), None):
            return MissingPackage(name, failure.message)
        listed = (file for index in indexes for file in finder.listing(index, name, self.target))
        same = [file for file in listed if file.version == version]
        if any(file.tags for file in same):
            return MissingPackage(name, f"no wheel of {version} fits {self._platform}")
        absent = "is not in the cache" if finder.offline else "is not published"
        where = "is published only as source" if same else absent
        return MissingPackage(name, f"{version} {where}; pass a wheel of it with --wheel")
