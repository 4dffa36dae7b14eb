"""The packages of an image or a lock, as the SBOM lists them and `audit` looks them up."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from builder.cache import Cache
from builder.errors import GpubakeError
from builder.files import code_checksum
from builder.http import CONNECTIONS
from builder.images.tree import Tree
from builder.index.indexes import Indexes
from builder.index.listing import local_file
from builder.inventory.debian import debian_records
from builder.inventory.python import Distribution, distributions_in
from builder.inventory.subject import ImageOrFolder
from builder.release.licenses import LICENSE_FILE, debian_licenses, wheel_licenses
from builder.spec.fields import Table
from builder.spec.lock import Lock, LockedFile
from builder.spec.stack import NO_INDEX

log = logging.getLogger(__name__)

_LICENSES = Cache("licenses", tuple[str, ...])


class Package(Table):
    kind: Literal["pypi", "deb"]
    name: str
    version: str
    licenses: tuple[str, ...] = ()
    unpublished: bool = False
    """Whether it is a wheel that came from no index, so that its version may not describe its code."""
    arch: str = ""
    source: str = ""
    """Debian's source package, by which advisories are filed."""
    source_version: str = ""


class Contents(Table):
    packages: tuple[Package, ...]
    distribution: str = ""
    version: str = ""
    """ID and VERSION_ID of its os-release. Empty for a lock."""


def image_contents(subject: ImageOrFolder) -> Contents:
    """Returns what is installed, in every Python environment."""
    tree, own, lock = subject.tree, subject.environment, subject.inventory.lock
    unpublished = {each.name for each in lock.packages if each.index in NO_INDEX} if lock else set()
    # Debian's own Python packages are listed as Debian packages, since they get its fixes.
    others = [site for site in own.other_sites if site != "/usr/lib/python3/dist-packages"]
    distributions = [*own.distributions, *(each for site in others for each in distributions_in(tree, site))]
    wheels = [_wheel(each, each.name in unpublished or bool(each.origin[0])) for each in distributions]
    packages = dict.fromkeys([*wheels, *(_debian(tree, fields) for fields in debian_records(tree))])
    text = tree.text("/etc/os-release") or tree.text("/usr/lib/os-release") or ""
    release = dict(re.findall(r'(?m)^(\w+)="?([^"\n]*)', text))
    distribution, version = release.get("ID", ""), release.get("VERSION_ID", "")
    return Contents(packages=tuple(packages), distribution=distribution, version=version)


def _wheel(found: Distribution, unpublished: bool) -> Package:
    tree = found.tree
    inside = {path.removeprefix(f"{found.location}/"): path for path, _ in tree.walk(found.location)}
    files = {n: text for n, path in inside.items() if LICENSE_FILE.fullmatch(n) and (text := tree.text(path))}
    metadata = tree.text(inside.get("METADATA") or inside.get("PKG-INFO") or found.location) or ""
    licenses = wheel_licenses(metadata, files)
    return Package(
        kind="pypi", name=found.name, version=found.version, licenses=licenses, unpublished=unpublished
    )


def _debian(tree: Tree, fields: dict[str, str]) -> Package:
    source, _, version = fields.get("Source", fields["Package"]).partition(" ")
    text = tree.text(path := f"/usr/share/doc/{fields['Package']}/copyright")
    return Package(
        kind="deb",
        name=fields["Package"],
        version=fields["Version"],
        licenses=debian_licenses(text, path) if text else (),
        arch=fields.get("Architecture", ""),
        source=source,
        source_version=version.strip("()") or fields["Version"],
    )


def lock_contents(lock: Lock, indexes: Indexes | None = None) -> Contents:
    """Returns the lock's wheels. With `indexes`, their licences are read, by ranged requests."""
    files = [*lock.packages, *(runtime.donor for runtime in lock.private_runtimes)]
    licenses = _read_licenses(files, indexes) if indexes else {}
    packages = (
        Package(
            kind="pypi",
            name=file.name,
            version=file.version,
            licenses=licenses.get(file.sha256, ()),
            unpublished=file.index in NO_INDEX,
        )
        for file in files
    )
    return Contents(packages=tuple(dict.fromkeys(packages)))


def _read_licenses(files: list[LockedFile], indexes: Indexes) -> dict[str, tuple[str, ...]]:
    """Returns the licences by each wheel's hash. An index that fails once is not asked again."""
    found, failed, code = {}, dict[str, str](), code_checksum("release/licenses.py")

    def wanted(member: str) -> bool:
        folder, _, name = member.partition("/")
        return folder.endswith(".dist-info") and (name == "METADATA" or bool(LICENSE_FILE.fullmatch(name)))

    def read(file: LockedFile) -> None:
        licenses = _LICENSES.get(file.sha256 + code)
        if licenses is None and file.filename.endswith(".whl") and file.index not in failed:
            try:
                local = None if indexes.is_remote(file) else local_file(file.index, indexes.fetch(file))
                members = indexes.client.read_members(local or indexes.locate(file), wanted)
            except GpubakeError as error:
                failed[file.index] = error.message
                return
            texts = {name.partition("/")[2]: data.decode(errors="replace") for name, data in members.items()}
            _LICENSES.put(file.sha256 + code, licenses := wheel_licenses(texts.pop("METADATA", ""), texts))
        if licenses is not None:
            found[file.sha256] = licenses

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(read, files))
    if unread := [file.name for file in files if file.sha256 not in found]:
        why = "; ".join(failed.values()) or "a source build has no wheel until the image is built"
        log.warning("%d licences were not read, such as that of %s: %s", len(unread), unread[0], why)
    return found
