"""What a release attests about an image: its SLSA provenance, and cosign's signatures."""

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from builder.cache import scratch
from builder.dockerfile.patches import Patch
from builder.engine.process import require_program, run
from builder.errors import BadInput, CannotRun
from builder.registry import settings
from builder.registry.reference import Reference
from builder.release.record import ReleasePart
from builder.release.sbom import purl_of
from builder.spec.lock import Lock, LockedPackage

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/vnd.in-toto+json"
KEYLESS = "keyless"

_IDENTITIES = (
    *("ACTIONS_ID_TOKEN_REQUEST_URL", "SIGSTORE_ID_TOKEN", "COSIGN_IDENTITY_TOKEN", "COSIGN_OIDC_PROVIDER"),
    *("BUILDKITE_AGENT_ACCESS_TOKEN", "GOOGLE_SERVICE_ACCOUNT_NAME", "SPIFFE_ENDPOINT_SOCKET"),
)
# With these, cosign 3 uses no log and no time stamps, and does not download Sigstore's keys.
_NO_SERVICES = {
    "signing-config": "application/vnd.dev.sigstore.signingconfig.v0.2+json",
    "trusted-root": "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
}


def provenance(part: ReleasePart, lock: Lock, patches: Iterable[Patch]) -> dict[str, Any]:
    """Returns the in-toto statement. It holds no time of day, so a rerun gives the same one."""

    def resource(name: str, digest: str, **more: object) -> dict[str, object]:
        algorithm, _, value = digest.rpartition(":")
        return {"name": name, "digest": {algorithm or "sha256": value}, **more}

    inputs = [
        resource("lock", part.lock),
        resource("base", part.base.rpartition("@")[2], uri=f"docker://{part.base}"),
        resource("system", part.system.digest, uri=f"docker://{part.repository}@{part.system.digest}"),
        *(resource(each.identity.file, each.identity.sha256) for each in patches),
    ]
    for file in lock.files:
        inputs.append(resource(file.filename, file.sha256, uri=str(purl_of(file))))
        origins = (file.tree, file.source) if isinstance(file, LockedPackage) else ()
        if commit := next((each.commit for each in origins if each and each.commit), None):
            inputs.append(resource(f"source of {file.name}", f"gitCommit:{commit}"))
    if part.revision:
        inputs.append(resource("revision", f"gitCommit:{part.revision}"))
    if part.project_commit:
        commit, _, changed = part.project_commit.partition("+")
        inputs.append(resource("project", f"gitCommit:{commit}", annotations={"changed": bool(changed)}))
    versions = {"gpubake": part.gpubake} | ({"buildkit": part.buildkit} if part.buildkit else {})
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [resource(part.repository, part.digest)],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": "urn:gpubake:release:v1",
                "externalParameters": part.model_dump(mode="json", include={"target", "via", "compression"}),
                "resolvedDependencies": inputs,
            },
            "runDetails": {
                "builder": {"id": "urn:gpubake:builder", "version": versions},
                "byproducts": [{"name": "checks", "uri": "urn:gpubake:checks", "annotations": part.checks}],
            },
        },
    }


class Signer:
    def __init__(self, key: str) -> None:
        """Raises unless cosign is there and can sign with no prompt, so that this shows before a build.

        `key` is a file, a URI that cosign knows, such as a KMS key's, or KEYLESS.
        """
        require_program("cosign", "--sign", "`micromamba install -c conda-forge cosign`")
        if key != KEYLESS:
            ways_out = [
                "put the key's password in COSIGN_PASSWORD",
                "make a key with `cosign generate-key-pair`",
            ]
            command = ["cosign", "public-key", f"--key={key}"]
            run(command, doing="open the key", error=CannotRun, ways_out=ways_out)
        elif not any(map(os.environ.get, _IDENTITIES)):
            ways_out = ["give the GitHub job `id-token: write`", "put a token in SIGSTORE_ID_TOKEN"]
            raise BadInput(
                "--sign keyless needs an OIDC identity, and this process has none", ways_out=ways_out
            )
        self.key = key
        # This tells version 3 from 2. Some builds do not know their version.
        self.writes_bundles = "--new-bundle-format=true" in run(
            ["cosign", "sign", "--help"], doing="run cosign"
        )

    def sign(self, index: Reference, predicates: Iterable[tuple[Reference, str, object]]) -> None:
        """Signs an index and its images. `predicates` are attested, each for its image and cosign's type."""
        log.info("Signing %s", index)
        with scratch() as folder:
            flags = ["--yes", *self._identity(folder), *_registry_flags(index)]
            commands = [["sign", "--recursive", str(index)]]
            for number, (image, kind, predicate) in enumerate(predicates):
                (file := folder / f"{number}.json").write_text(json.dumps(predicate))
                commands.append(["attest", f"--type={kind}", f"--predicate={file}", str(image)])
            for verb, *rest in commands:
                doing = f"{verb} {rest[-1]}, so no tag was moved"
                run(["cosign", verb, *flags, *rest], doing=doing, error=CannotRun)

    def _identity(self, folder: Path) -> list[str]:
        """A key's signatures go to a transparency log only on request: entries are public and permanent."""
        if self.key == KEYLESS:
            return ["--fulcio-auth-flow=token"]
        if os.environ.keys() & {"COSIGN_SIGNING_CONFIG", "COSIGN_TLOG_UPLOAD"}:
            return [f"--key={self.key}"]
        if not self.writes_bundles:
            return [f"--key={self.key}", "--tlog-upload=false"]
        for name, kind in _NO_SERVICES.items():
            (folder / name).write_text(json.dumps({"mediaType": kind}))
        return [f"--key={self.key}", *(f"--{name}={folder / name}" for name in _NO_SERVICES)]


def _registry_flags(repository: Reference) -> list[str]:
    """Returns the flags that make cosign reach the registry as gpubake does."""
    by_suffix = {".crt": "cacert", ".cert": "client-cert", ".key": "client-key"}
    files = reversed(settings.certificate_files(repository.registry))
    flags = [f"--registry-{by_suffix[file.suffix]}={file}" for file in files if file.suffix in by_suffix]
    return flags + ["--allow-http-registry"] * settings.may_be_plain(repository)
