"""Images laid out as upstream's: the stack is an editable install, in the top layers."""

import gzip
import json

from builder.registry.client import Registry
from builder.registry.manifest import OCI_MANIFEST, Manifest, ManifestBody, digest_of
from builder.registry.reference import Reference
from tests.helpers.subjects import ARCH, SITE, tar_of

CHECKOUT = "/sgl-workspace/sglang/python"
LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"
PATH = "PATH=/opt/venv/bin:/usr/bin"


def metadata(name, version, *requires):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    return {f"{SITE}/{name.replace('-', '_')}-{version}.dist-info/METADATA": "\n".join(lines) + "\n"}


def editable(name, version, files):
    """The layer that clones a checkout, and the one that installs it, each with its command."""
    origin = json.dumps({"url": f"file://{CHECKOUT}", "dir_info": {"editable": True}})
    installed = metadata(name, version, "torch") | {
        f"{SITE}/{name}-{version}.dist-info/direct_url.json": origin
    }
    return [
        ("RUN git clone --depth=1 $REPOSITORY", {f"{CHECKOUT}/{path}": data for path, data in files.items()}),
        ("RUN python3 -m pip install --no-deps -e python", installed),
    ]


def put_layers(reference, layers, *, env=(), history=True):
    """Pushes an image, and returns its digest.

    A layer is its command, and either its files or the descriptor and the diff-id of a blob that is there.
    """
    registry, reference = Registry(), Reference.parse(reference)

    def put(files):
        tar = tar_of(files)
        return registry.put_blob(reference, gzip.compress(tar, 1, mtime=0), LAYER), digest_of(tar)

    blobs, ids = zip(*(put(each) if isinstance(each, dict) else each for _, each in layers), strict=True)
    config = {"architecture": ARCH, "os": "linux", "config": {"Env": [PATH, *env]}}
    config |= {"rootfs": {"type": "layers", "diff_ids": ids}}
    config |= {"history": [{"created_by": command} for command, _ in layers]} if history else {}
    stored = registry.put_blob(
        reference, json.dumps(config).encode(), "application/vnd.oci.image.config.v1+json"
    )
    manifest = Manifest.of(ManifestBody(media_type=OCI_MANIFEST, config=stored, layers=blobs))
    registry.put_manifest(reference, manifest)
    return manifest.digest
