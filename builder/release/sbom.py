"""A CycloneDX bill of materials. It holds no time of day, so one image always has the same one."""

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence

from cyclonedx.model import AttachedText, HashAlgorithm, HashType, Property
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Component, ComponentType, Diff, PatchClassification, Pedigree
from cyclonedx.model.component import Patch as PedigreePatch
from cyclonedx.model.license import DisjunctiveLicense, License, LicenseExpression
from cyclonedx.output.json import JsonV1Dot6
from cyclonedx.spdx import is_supported_id
from packageurl import PackageURL

from builder import __version__
from builder.dockerfile.patches import Patch
from builder.registry.reference import Reference
from builder.release.contents import Contents, Package
from builder.release.licenses import spdx
from builder.spec.direct import Direct
from builder.spec.environment import parsed
from builder.spec.lock import Lock, LockedFile, LockedPackage, asker_of
from builder.spec.stack import GIT, SUPPLIED

MEDIA_TYPE = "application/vnd.cyclonedx+json"


def sbom(lock: Lock, patches: Iterable[Patch], contents: Contents, image: Reference | None = None) -> str:
    """Returns the SBOM as JSON. `contents` are the lock's, or those of `image`, its build's NAME@DIGEST."""
    root = _root(lock, image)
    unlocked = {(each.name, parsed(each.version)): each for each in contents.packages if each.kind == "pypi"}
    licenses = {key: each.licenses for key, each in unlocked.items()}

    def component(file: LockedFile, **facts: object) -> Component:
        unlocked.pop(key := (file.name, parsed(file.version)), None)
        return _wheel(file, licenses.get(key, ()), **facts)

    wheels = {
        each.name: component(each, cuda=each.cuda, rules=" ".join(each.rules)) for each in lock.packages
    }
    for patch in patches:
        wheel, diff = wheels[patch.identity.package], Diff(text=AttachedText(content=patch.text))
        wheel.pedigree = wheel.pedigree or Pedigree()
        wheel.pedigree.patches.add(PedigreePatch(type=PatchClassification.UNOFFICIAL, diff=diff))
        wheel.properties.update(_properties(patch=f"{patch.identity.file} sha256:{patch.identity.sha256}"))
    needs: dict[str, list[Component]] = {}
    for package in lock.packages:
        askers = set(map(asker_of, package.why)) - {package.name}
        for asker in {each if each in wheels else "" for each in askers} or {""}:
            needs.setdefault(asker, []).append(wheels[package.name])
    others = []
    for runtime in lock.private_runtimes:
        donor = component(runtime.donor, private_to=runtime.package, only_file=runtime.member)
        donor.bom_ref.value = f"{donor.bom_ref.value}#{runtime.package}/{runtime.library}"
        needs.setdefault(runtime.package, []).append(donor)
        others.append(donor)
    installed = [*_installed(contents, unlocked.values())]
    needs.setdefault("", []).extend(installed)

    bom = Bom(components=[*wheels.values(), *others, *installed])
    bom.metadata.component = root
    tool = Component(name="gpubake", version=__version__, type=ComponentType.APPLICATION, bom_ref="gpubake")
    bom.metadata.tools.components.add(tool)
    for asker, needed in needs.items():
        bom.register_dependency(wheels.get(asker, root), needed)

    data = json.loads(JsonV1Dot6(bom).output_as_string())
    del data["metadata"]["timestamp"], data["serialNumber"]
    data["serialNumber"] = uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(data, sort_keys=True)).urn
    return json.dumps(data, indent=2, sort_keys=True) + "\n"


def _root(lock: Lock, image: Reference | None) -> Component:
    target, purl = lock.target, None
    if image:
        qualifiers = {"arch": target.arch, "repository_url": image.full_name}
        purl = PackageURL("oci", None, image.path.rpartition("/")[2], image.digest, qualifiers)
    return Component(
        name=target.stack,
        version=target.name,
        type=ComponentType.CONTAINER,
        bom_ref=target.name,
        purl=purl,
        properties=_properties(lock=lock.checksum, cuda=target.cuda, platform=target.platform),
    )


def purl_of(file: LockedFile) -> PackageURL:
    qualifiers = {"file_name": file.filename} if _is_a_file(file) else {}
    if isinstance(file, LockedPackage) and file.repository:
        qualifiers = {"vcs_url": "git+" + "@".join(file.repository)}
    elif file.url and not (direct := Direct.parse(file.url)).is_path:
        qualifiers["download_url"] = direct.location
    return PackageURL("pypi", None, file.name, file.version, qualifiers)


def _is_a_file(file: LockedFile) -> bool:
    """Returns False for a commit, a folder or a packed tree, whose checksum no other tool could match."""
    packed = file.index == SUPPLIED and isinstance(file, LockedPackage) and file.tree
    return not (file.index == GIT or file.is_folder or packed)


def _wheel(file: LockedFile, licenses: Sequence[str], **facts: object) -> Component:
    if isinstance(file, LockedPackage) and (tree := file.tree) and not _is_a_file(file):
        facts |= {"source_tree": f"sha256:{file.sha256}", "source_commit": tree.commit}
        facts |= {"source_changed_from": tree.changed_from, "editable": tree.editable and "true"}
    wheel = _component(purl_of(file), licenses, index=file.index, **facts)
    if _is_a_file(file):
        wheel.hashes.add(HashType(alg=HashAlgorithm.SHA_256, content=file.sha256))
    return wheel


def _installed(contents: Contents, unlocked: Iterable[Package]) -> Iterator[Component]:
    """Yields the system, its packages, and the wheels that a base or a step installed."""
    distro = f"{contents.distribution}-{contents.version}".rstrip("-")
    if distro:
        name, version = contents.distribution, contents.version or None
        yield Component(name=name, version=version, type=ComponentType.OPERATING_SYSTEM, bom_ref=distro)
    for each in (each for each in contents.packages if each.kind == "deb"):
        upstream = each.source + (f"@{each.source_version}" if each.source_version != each.version else "")
        qualifiers = {"arch": each.arch, "distro": distro, "upstream": upstream}
        purl = PackageURL("deb", contents.distribution, each.name, each.version, qualifiers)
        yield _component(purl, each.licenses)
    yield from (_component(PackageURL("pypi", None, p.name, p.version), p.licenses) for p in unlocked)


def _component(purl: PackageURL, licenses: Sequence[str], **facts: object) -> Component:
    """CycloneDX takes either one SPDX expression or a list of identifiers and names."""
    listed: list[License] = [
        DisjunctiveLicense(id=each) if is_supported_id(each) else DisjunctiveLicense(name=each)
        for each in licenses
    ]
    if len(licenses) == 1 and spdx(licenses[0]) and not is_supported_id(licenses[0]):
        listed = [LicenseExpression(licenses[0])]
    return Component(
        name=purl.name,
        version=purl.version,
        purl=purl,
        bom_ref=str(purl),
        licenses=listed,
        properties=_properties(**facts),
    )


def _properties(**facts: object) -> list[Property]:
    return [Property(name=f"gpubake:{k.replace('_', '-')}", value=str(v)) for k, v in facts.items() if v]
