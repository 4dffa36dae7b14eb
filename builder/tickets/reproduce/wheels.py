"""Choosing the exact wheel of each package in an environment, and saying why a package has none."""

import logging
import re
from dataclasses import replace
from urllib.parse import unquote

from builder.address import whole_url
from builder.errors import BadInput, NetworkError
from builder.index.downloads import cached_file
from builder.index.listing import IndexFile, PageEntry, parse_filename
from builder.inventory.builds import with_version
from builder.inventory.model import Installed
from builder.resolve.options import LockOptions, request_for
from builder.resolve.policy import supplied_files
from builder.spec.environment import parsed
from builder.spec.fields import covers
from builder.spec.stack import MAIN_INDEX
from builder.tickets.reproduce.plan import ALLOW_URLS, ChosenWheel, MissingPackage, Plan
from builder.tickets.wheel_finder import in_parallel

log = logging.getLogger(__name__)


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
        known = isinstance(missing, MissingPackage) and self.finder.spec.component_of(package.name)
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
        file, untagged = wheel.file, package.name in self.finder.spec.support.untagged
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
        builds = [rule.build for rule in self.finder.spec.rules_for(self.target) if rule.build]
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
