"""`release --join` with no engine: images that hold only their lock, in registries with their quirks."""

import base64
import gzip
import json
import subprocess
from pathlib import Path

import pytest

from builder.build.system import system_tag
from builder.checks.waivers import expect
from builder.findings import Finding
from builder.registry.client import Registry
from builder.registry.manifest import OCI_INDEX, OCI_MANIFEST, Manifest, ManifestBody, digest_of
from builder.registry.reference import Reference
from builder.registry.series import newest
from builder.release import provenance, sbom
from builder.release import record as records
from builder.release.contents import Contents, Package
from builder.release.record import ReleasePart, SystemRecord, part_path
from builder.release.released import read_attached, read_record, try_kind
from builder.resolve.options import LockOptions
from builder.spec.checks import CHECKS, Skip
from builder.spec.embedded import LABEL_LOCK_CHECKSUM, LOCK_PATH
from builder.spec.lock import read_lock
from builder.spec.project import Project
from tests.helpers.advisories import advisory
from tests.helpers.index import LocalIndex
from tests.helpers.programs import put_on_path
from tests.helpers.registries import Front, layer_of, put_image
from tests.helpers.stand_ins import ECR, GITLAB, StandIn, refuse
from tests.helpers.wheels import make_wheel

ROOT = Path(__file__).parents[2]
TAG = "v0.5.22-cu130"
PASSED = dict.fromkeys(CHECKS, "passed")
SKIP = Finding(check="serve", severity="skipped", message="no container was run")


class Jobs:
    def __init__(self, stack, front):
        self.stack, self.front, self.parts = stack, front, stack.folder / "parts"
        self.repository = Reference.parse(f"{front.host}/app")
        self.parts.mkdir()

    def part(self, arch="amd64", *, system=b"", options=None, **changes):
        """Does what `release --no-tag` would, and returns the part."""
        client, lock = Registry(), self.stack.lock(arch, options, gpu="none")
        direct = Reference.parse(f"{self.front.behind}/app")
        layer = layer_of({LOCK_PATH[1:]: lock.text.encode(), "system": system})
        config = {
            "os": "linux",
            "architecture": arch,
            "config": {"Labels": {LABEL_LOCK_CHECKSUM: lock.checksum}},
            "rootfs": {"type": "layers", "diff_ids": [digest_of(layer)]},
        }
        body = ManifestBody(
            media_type=OCI_MANIFEST,
            config=client.put_blob(
                direct, json.dumps(config).encode(), "application/vnd.oci.image.config.v1+json"
            ),
            layers=[
                client.put_blob(
                    direct, gzip.compress(layer, mtime=0), "application/vnd.oci.image.layer.v1.tar+gzip"
                )
            ],
        )
        image = Manifest.of(body)
        client.put_manifest(direct.at(image.digest), image)
        below = put_image(f"{direct}:scratch", [arch], content=system, index=False)
        part = ReleasePart(
            repository=self.repository.name,
            target=lock.target,
            digest=image.digest,
            recipe="0",
            lock=lock.checksum,
            base=f"{direct}@{below}",
            system=SystemRecord(digest=below, key="ab", distribution="debian", version="12", packages={}),
            buildkit="v0",
            gpubake="0",
            compression="gzip",
            revision=None,
            one_off=bool(options),
            checks=PASSED,
            findings=(),
            contents=Contents(packages=()),
        ).model_copy(update=changes)
        part_path(self.parts, part.target).write_text(part.text)
        return part

    def join(self, *flags, status=0, arch=("--arch", "amd64")):
        where = ("--repository", self.repository.name, "--join", self.parts, "--gpu", "none")
        result = self.stack.run("release", *where, *arch, *flags)
        assert result.exit_code == status, result.output
        return result.stderr

    def record(self, tag=TAG):
        """The record that is attached to what the tag names."""
        return read_record(
            Registry(), self.repository.at(Registry().manifest(self.repository.tagged(tag)).digest)
        )

    @property
    def tags(self):
        return set(Registry().tags(self.repository)) - {"scratch"}


@pytest.fixture
def jobs(unbuilt_stack, registry, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_ENGINE", "system")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with Front(registry.host) as front:
        yield Jobs(unbuilt_stack, front)


@pytest.mark.parametrize("relocked", [True, False])
def test_a_part_from_another_lock_is_refused(jobs, relocked):
    jobs.part("arm64")
    jobs.stack.index.add("extra", "1.0")
    jobs.stack.require("extra")
    jobs.part("amd64")
    if relocked:
        jobs.stack.lock("arm64", gpu="none")
    assert f"{TAG}-arm64 was built from another lock" in jobs.join(status=1, arch=())
    assert jobs.tags == set()
    jobs.part("arm64")
    jobs.join(arch=())
    assert len(jobs.record().images) == 2


@pytest.mark.parametrize(("version", "code"), [("1.0", "other = 1"), ("1.1", "")])
def test_parts_from_different_supplied_wheels_are_refused(jobs, tmp_path, version, code):
    def supplied(folder, version, code):
        return LockOptions(wheels=(make_wheel(tmp_path / folder, "own", version, files={"own.py": code}),))

    jobs.part("amd64", options=(first := supplied("one", "1.0", "")))
    jobs.part("arm64")
    assert "different releases" in jobs.join("--tag", "own", status=2, arch=())
    jobs.part("arm64", options=supplied("two", version, code))
    assert "different builds of own" in jobs.join("--tag", "own", status=1, arch=())
    assert jobs.tags == set()
    jobs.part("arm64", options=first)
    jobs.join("--tag", "own", arch=())


@pytest.mark.parametrize(
    "changes",
    [
        {"checks": dict.fromkeys(CHECKS, "skipped")},
        {"checks": {"cudart": "passed"}},
        {"checks": PASSED | {"serve": "skipped"}, "findings": (SKIP,)},
        {"checks": PASSED | {"serve": "warning"}, "findings": (SKIP,)},
    ],
    ids=["all", "missing", "one", "beside a warning"],
)
def test_skipped_checks_hold_the_tag_back_where_they_cannot_run(jobs, changes):
    jobs.part(**changes)
    assert "has skipped checks" in jobs.join("--dry-run", status=1)
    said = jobs.join(status=1)
    assert "lacks checks that cannot run here" in said
    assert "serve: " in said
    assert jobs.tags == set()


def test_a_part_with_an_error_is_refused_without_a_second_try(jobs):
    jobs.part(checks={"imports": "error"})
    assert "has not passed its checks" in jobs.join(status=1)
    assert jobs.tags == set()


def test_an_expected_skip_is_released_as_skipped(jobs):
    target = jobs.part().target
    for keys in ({"check": "jit"}, {"when": {"arch": "arm64"}}, {"message": "other"}, {"package": "torch"}):
        assert not expect(SKIP, [Skip(**{"check": "serve", "reason": "none"} | keys)], target).expected
    skips = [Skip(check="serve", reason="it needs a GPU")]
    assert not expect(Finding(check="serve", severity="error", message=""), skips, target).expected
    jobs.part(checks=PASSED | {"serve": "skipped"}, findings=(expect(SKIP, skips, target),))
    jobs.join()
    [image] = jobs.record().images
    assert (image.checks["serve"], image.findings[0].expected) == ("skipped", True)


def test_every_shipped_lock_has_a_program_or_a_reason_for_each_compiler():
    spec, locks = Project(ROOT).spec, list(map(read_lock, (ROOT / "constraints/locks").glob("*.toml")))
    assert locks
    for lock in locks:
        for package in lock.packages:
            programs = [each for each in spec.smoke.kernels.values() if each.package == package.name]
            if programs and not any(each.knows(package.version) for each in programs):
                skip = Finding(check="jit", severity="skipped", message="", packages=(package.name,))
                assert expect(skip, spec.checks.skips, lock.target).expected, (lock.target.name, package.name)


@pytest.mark.parametrize("refusal", [ECR, GITLAB])
def test_releases_follow_each_other_where_tags_are_immutable(jobs, refusal):
    jobs.front.intercept = immutable = StandIn(refusal)
    jobs.part()
    jobs.join()
    jobs.join()
    assert immutable.refused == []
    assert {tag.partition("-")[0] for tag in jobs.tags} == {"v0.5.22", "system", "sha256"}

    for name in ("again", "once-more"):  # The same index gets further records.
        jobs.join("--tag", name)
        assert jobs.record().tags == (name,)

    for name in ("refreshed", "refreshed-again"):
        part = jobs.part(system=name.encode())
        jobs.join("--tag", name)
    jobs.part()
    jobs.join()
    _, current = newest(Registry(), jobs.repository.tagged(system_tag("amd64", "ab")))
    assert current.digest == part.system.digest


@pytest.mark.parametrize("refusal", [ECR, GITLAB])
def test_a_users_tag_that_cannot_move_is_named(jobs, refusal):
    jobs.stack.set("publish.toml", "publish", "release", "moving", ["latest", "stable"])
    put_image(f"{jobs.repository}:latest")
    jobs.front.intercept = StandIn(refusal)
    jobs.part()
    assert "app:latest is sha256:" in jobs.join(status=1)
    assert jobs.record().text == jobs.record("stable").text
    assert (jobs.stack.folder / "build/release" / TAG / "record.json").read_text() == jobs.record().text

    jobs.part(system=b"other")
    said = jobs.join("--force", status=1)
    assert "does not let it move" in said
    assert "docker login" not in said


def test_documents_reach_a_registry_that_refuses_their_types(jobs):
    jobs.front.intercept = StandIn(GITLAB, knows_our_types=False)
    part = jobs.part()
    jobs.join()
    assert jobs.record().images == (part,)
    image = Reference.parse(part.reference)
    assert json.loads(read_attached(Registry(), image, sbom.MEDIA_TYPE))["bomFormat"] == "CycloneDX"
    assert read_attached(Registry(), image, records.MEDIA_TYPE) is None


def test_a_registry_that_takes_no_artifact_still_gets_the_release(jobs, caplog):
    jobs.front.intercept = lambda r: b"artifactType" in r.body and refuse(r, 400, "MANIFEST_INVALID")
    try_kind(Registry(), jobs.repository, records.MEDIA_TYPE)
    assert "will only be a file" in caplog.text
    jobs.part()
    assert "refuses record.json" in jobs.join()
    assert jobs.record() is None
    assert (jobs.stack.folder / "build/release" / TAG / "record.json").is_file()


def test_an_outage_is_not_taken_for_a_refused_type(jobs):
    jobs.front.intercept = lambda r: b"artifactType" in r.body and r.answer(503)
    jobs.part()
    jobs.join(status=3)
    assert jobs.tags == set()


@pytest.mark.parametrize(
    "answer",
    [
        *[(status,) for status in (303, 400, 401, 405, 406, 500)],
        (200, b"<html>"),
        (200, b"{}"),
        (200, Manifest.of(ManifestBody(media_type=OCI_INDEX, manifests=())).raw),
    ],
    ids=lambda answer: str(answer)[:16],
)
def test_any_failure_of_the_referrers_api_is_its_absence(jobs, answer):
    def intercept(request):
        if "/referrers/" in request.path:
            return request.answer(*answer)
        status, body, headers = request.fetch()
        return request.answer(status, body, headers | {"OCI-Subject": "claimed"})

    jobs.front.intercept = intercept
    part = jobs.part()
    jobs.join()
    assert jobs.record().images == (part,)


def test_a_record_as_earlier_versions_attached_it_is_found(jobs):
    client, text = Registry(), (ROOT / "tests/formats/1/record.json").read_text()
    index = jobs.repository.at(put_image(f"{jobs.repository}:{TAG}"))
    kind = "application/vnd.gpubake.release.v1+json"
    body = ManifestBody(
        media_type=OCI_MANIFEST,
        artifact_type=kind,
        config=client.put_blob(index, b"{}", "application/vnd.oci.empty.v1+json"),
        layers=[client.put_blob(index, text.encode(), kind)],
        subject=client.manifest(index).descriptor,
    )
    client.put_manifest(index.at((artifact := Manifest.of(body)).digest), artifact)
    entry = artifact.descriptor.model_copy(update={"artifact_type": kind})
    listing = Manifest.of(ManifestBody(media_type=OCI_INDEX, manifests=[entry]))
    client.put_manifest(index.tagged(index.digest.replace(":", "-")), listing)
    assert json.loads(jobs.record().text) == json.loads(text)


def contents(*licenses):
    wheel = Package(kind="pypi", name="tinydep", version="1.0", licenses=licenses)
    return Contents(packages=(wheel,))


def test_provenance_is_attached_and_the_notes_name_new_licences(jobs):
    jobs.part(system=b"0", contents=None)  # As gpubake 0.3 wrote it.
    jobs.join("--tag", "old")
    assert jobs.record("old").images[0].contents
    jobs.part(contents=contents("MIT"))
    jobs.join()
    part = jobs.part(system=b"2", contents=contents("MIT", "GPL-3.0-only"), project_commit="c" * 40)
    jobs.join("--tag", "second", "--previous", jobs.repository.tagged(TAG))
    notes = (jobs.stack.folder / "build/release/second/notes.md").read_text()
    assert "| `GPL-3.0-only` | `tinydep` |" in notes and "MIT" not in notes

    statement = json.loads(read_attached(Registry(), jobs.repository.at(part.digest), provenance.MEDIA_TYPE))
    assert statement["subject"] == [{"name": part.repository, "digest": {"sha256": part.digest[7:]}}]
    listed = statement["predicate"]["buildDefinition"]["resolvedDependencies"]
    assert {each["name"]: each["digest"] for each in listed} == {
        "lock": {"sha256": part.lock[7:]},
        "base": {"sha256": part.base[-64:]},
        "system": {"sha256": part.system.digest[7:]},
        "project": {"gitCommit": "c" * 40},
        **{each.filename: {"sha256": each.sha256} for each in jobs.stack.lock("amd64", gpu="none").files},
    }
    assert statement["predicate"]["runDetails"]["byproducts"][0]["annotations"] == PASSED


@pytest.mark.slow
def test_an_audit_at_the_join_holds_the_tag_back(jobs, tmp_path, monkeypatch):
    put_on_path(monkeypatch, "osv-scanner")
    flags = ("--audit", "--database", database := tmp_path / "osv")
    jobs.part(contents=contents())
    advisory(database, "TEST-0", "glibc", ecosystem="Debian:12")
    assert "has no data for PyPI" in jobs.join(*flags, status=1)
    advisory(database, "TEST-1", "tinydep", "2")
    assert "audit: tinydep 1.0 has TEST-1" in jobs.join(*flags, status=1)
    assert jobs.tags == set()
    advisory(database, "TEST-1", "tinydep", "1.0")
    jobs.join(*flags)
    assert jobs.record().images[0].checks["audit"] == "passed"


@pytest.fixture
def cosign(tmp_path, monkeypatch):
    """Runs cosign beside a new key. Other requests than to loopback would go to a proxy that refuses them."""
    put_on_path(monkeypatch, "cosign")
    with LocalIndex(tmp_path / "proxy") as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.removesuffix("/simple/"))
        monkeypatch.setenv("COSIGN_PASSWORD", "secret")

        def run(*arguments):
            return subprocess.run(
                ["cosign", *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True
            )

        assert run("generate-key-pair").returncode == 0
        run.outside = proxy.requests
        yield run


@pytest.mark.slow
def test_cosign_verifies_a_signed_release_and_refuses_another_image(jobs, cosign, tmp_path):
    parts = [jobs.part("amd64"), jobs.part("arm64")]
    jobs.join("--sign", tmp_path / "cosign.key", arch=())
    assert cosign.outside == []
    (tmp_path / "root.json").write_text(
        '{"mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1"}'
    )
    trust = ("--key", "cosign.pub", "--insecure-ignore-tlog", "--trusted-root", "root.json")
    tag = jobs.repository.tagged(TAG)
    for reference in (tag, *(part.reference for part in parts)):
        done = cosign("verify", *trust, reference)
        assert done.returncode == 0, done.stderr
    for kind, key in (("cyclonedx", "components"), ("slsaprovenance1", "buildDefinition")):
        done = cosign("verify-attestation", *trust, "--type", kind, parts[1].reference)
        statement = json.loads(base64.b64decode(json.loads(done.stdout)["payload"]))
        assert (
            statement["subject"][0]["digest"]["sha256"] == parts[1].digest[7:] and statement["predicate"][key]
        )
    assert read_attached(Registry(), Reference.parse(parts[0].reference), sbom.MEDIA_TYPE) and jobs.record()

    changed = jobs.part("amd64", system=b"changed")
    jobs.join("--force")
    assert cosign("verify", *trust, tag).returncode != 0
    assert cosign("verify-attestation", *trust, "--type", "cyclonedx", changed.reference).returncode != 0
    assert cosign.outside == []


@pytest.mark.slow
def test_a_failure_to_sign_sets_no_tag(jobs, cosign, tmp_path, monkeypatch):
    jobs.part()
    key, sent = tmp_path / "cosign.key", jobs.front.requests
    with monkeypatch.context() as patch:
        patch.delenv("COSIGN_PASSWORD")
        assert "COSIGN_PASSWORD" in jobs.join("--sign", key, status=3)
        for name in provenance._IDENTITIES:
            patch.delenv(name, raising=False)
        assert "id-token: write" in jobs.join("--sign", "keyless", status=2)
        patch.setenv("PATH", str(tmp_path))
        assert "needs cosign" in jobs.join("--sign", key, status=3)
    assert sent == []

    def refuse_cosign(request):
        return request.command == "PUT" and "cosign" in request.headers["User-Agent"] and request.answer(403)

    jobs.front.intercept = refuse_cosign
    assert "so no tag was moved" in jobs.join("--sign", key, status=3)
    assert {tag for tag in jobs.tags if not tag.startswith("sha256-")} == set()
