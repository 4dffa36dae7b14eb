"""Debian 12 bases for tests. No package's scripts are run, so making one needs no emulation."""

import gzip
import importlib.util
import io
import json
import marshal
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from builder.files import exclusive
from builder.host.apt import open_repository
from builder.host.apt_settings import debian_sources, source_line
from builder.host.bootstrap import MINIMAL, PATH, write_tree
from builder.registry.client import Registry
from builder.registry.manifest import Manifest, digest_of
from builder.registry.reference import Reference
from tests.helpers.programs import CACHE

PYTHON = (*MINIMAL, "python3", "python3-venv", "patchelf")
COMPILER = (*PYTHON, "g++", "python3-dev")
STORAGE = CACHE / "tests/bases-2"

_OCI = "application/vnd.oci.image"
_FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/bash\n_apt:x:42:65534::/nonexistent:/usr/sbin/nologin\n",
    "etc/group": "root:x:0:\nadm:x:4:\nstaff:x:50:\nnogroup:x:65534:\n",
    "usr/bin/awk": '#!/bin/sh\nexec mawk "$@"\n',
    "var/lib/dpkg/info/format": "1\n",
}


def publish(host, name, packages, arches):
    """HOST/NAME:12, an index over `arches`. It is made only if the registry lacks it."""
    reference = Reference.parse(f"{host}/{name}:12")
    with exclusive(STORAGE.with_name(f"bases-{name}.lock"), f"the {name} base"):
        if not Registry().find(reference):
            with ThreadPoolExecutor() as pool:
                images = pool.map(lambda arch: put_image(reference, _tree(packages, arch), arch), arches)
                put_index(reference, list(images))
    return str(reference)


def put_image(repository, tree, arch):
    """Pushes a root file system as an image, and returns its entry for an index."""
    registry = Registry()
    config = {
        "architecture": arch,
        "os": "linux",
        "config": {"Env": [f"PATH={PATH}"], "Cmd": ["bash"]},
        "rootfs": {"type": "layers", "diff_ids": [digest_of(tree)]},
    }
    layer = registry.put_blob(repository, gzip.compress(tree, 1, mtime=0), f"{_OCI}.layer.v1.tar+gzip")
    described = registry.put_blob(repository, json.dumps(config).encode(), f"{_OCI}.config.v1+json")
    manifest = _manifest("manifest", config=described.to_json(), layers=[layer.to_json()])
    registry.put_manifest(repository.at(manifest.digest), manifest)
    return {**manifest.descriptor.to_json(), "platform": {"architecture": arch, "os": "linux"}}


def put_index(reference, entries):
    index = _manifest("index", manifests=entries)
    Registry().put_manifest(reference, index)
    return index.digest


def _manifest(kind, **content):
    document = {"schemaVersion": 2, "mediaType": f"{_OCI}.{kind}.v1+json", **content}
    return Manifest.parse(json.dumps(document).encode(), kind)


def _tree(packages, arch):
    with tempfile.TemporaryDirectory() as scratch:
        with open_repository(["bookworm"], arch) as archive:
            debs = archive.download_with_dependencies(packages, Path(scratch))
        controls = (subprocess.check_output(["dpkg-deb", "--field", deb], text=True) for deb in debs)
        status = "".join(f"{control}Status: install ok installed\n\n" for control in controls)
        sources = "".join(source_line(*source) for source in debian_sources("bookworm"))
        files = {**_FILES, "var/lib/dpkg/status": status, "etc/apt/sources.list": sources}
        if "g++" in packages:
            files |= {"usr/bin/cc": '#!/bin/sh\nexec gcc "$@"\n', "usr/bin/c++": '#!/bin/sh\nexec g++ "$@"\n'}
        tree = Path(scratch, "tree.tar")
        write_tree(tree, debs, files)
        if sys.version_info[:2] == (3, 11):
            _add_bytecode(tree)
        return tree.read_bytes()


def _add_bytecode(tree):
    """Without it, each start of an emulated Python compiles the standard library again."""
    with tarfile.open(tree) as archive:
        wanted = [m for m in archive if m.isfile() and m.name.startswith("usr/lib/python3.11/")]
        sources = {m.name: archive.extractfile(m).read() for m in wanted if m.name.endswith(".py")}
    with tarfile.open(tree, "a") as archive:
        for name, source in sources.items():
            unchecked = importlib.util.MAGIC_NUMBER + b"\1\0\0\0" + importlib.util.source_hash(source)
            data = unchecked + marshal.dumps(compile(source, f"/{name}", "exec", dont_inherit=True))
            member = tarfile.TarInfo(f"{Path(name).parent}/__pycache__/{Path(name).stem}.cpython-311.pyc")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
