"""Small real subjects for `check`: folders, layers and images, each made from a dict of paths."""

import gzip
import hashlib
import io
import json
import struct
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import zstandard

from builder.registry.manifest import OCI_INDEX, OCI_MANIFEST
from builder.spec.fields import MACHINES
from builder.spec.target import host_arch
from tests.helpers.cli import gpubake
from tests.helpers.programs import CACHE
from tests.helpers.wheels import make_wheel, shared_library

ARCH = host_arch()
OTHER_ARCH = "arm64" if ARCH == "amd64" else "amd64"
GPUS = {"amd64": {90: "h100", 100: "b200", 103: "b300"}, "arm64": {90: "gh200", 100: "gb200", 103: "gb300"}}[
    ARCH
]
NATIVE = f"cp311-cp311-manylinux_2_28_{MACHINES[ARCH]}"
SITE = "/opt/venv/lib/python3.11/site-packages"
SYSTEM = f"/usr/lib/{MACHINES[ARCH]}-linux-gnu"
PACKERS = {"": bytes, "gzip": partial(gzip.compress, mtime=0), "zstd": zstandard.compress}


@dataclass(frozen=True)
class Link:
    target: str
    hard: bool = False


def package(name, version, files=None, *, site=SITE, tag=NATIVE, **wheel):
    """The files that installing this wheel leaves."""
    with tempfile.TemporaryDirectory() as folder:
        path = make_wheel(folder, name, version, files=files, tag=tag, **wheel)
        with zipfile.ZipFile(path) as archive:
            return {f"{site}/{path}": archive.read(path) for path in archive.namelist()}


def runtime(major):
    name = "nvidia-cuda-runtime" if major == 13 else f"nvidia-cuda-runtime-cu{major}"
    library = f"libcudart.so.{major}"
    return package(name, f"{major}.0.1", {f"nvidia/cu{major}/lib/{library}": shared_library(library)})


def for_other_cpu(elf):
    return elf[:18] + struct.pack("<H", 183 if ARCH == "amd64" else 62) + elf[20:]


def fatbin(*codes):
    """One container with an entry for each of sm_90a, compute_100 and the like."""
    body = b""
    for code in codes:
        kind, _, sm = code.partition("_")
        flags = {"a": 0x100000, "f": 0x200000}.get(sm[-1], 0)
        entry = struct.pack("<H2xIQ12xI8xQ16x", 2 if kind == "sm" else 1, 64, 8, int(sm.rstrip("af")), flags)
        body += entry + b"payload!"
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def kernel_library(*codes, soname=None, needed=()):
    data = ",".join(map(str, fatbin(*codes)))
    source = f'__attribute__((section(".nv_fatbin"), used)) static const unsigned char code[] = {{{data}}};'
    return shared_library(soname, needed, source)


def large_library(folder, code, decoy=b"", flags=()):
    """A library of 17 MB with `code` as its GPU code, far from both its ends. `decoy` is data before that."""
    filler = b"\1" * 2**23
    sections = {
        ".rodata": filler + decoy + filler[:4096],
        ".nv_fatbin": code,
        ".after": filler + filler[: 2**20],
    }
    source = "int answer(void) { return 42; }\n"
    for name, content in sections.items():
        (folder / name).write_bytes(content)
        source += f'asm(".pushsection {name},\\"a\\"; .incbin \\"{folder / name}\\"; .popsection");\n'
    return shared_library(source=source, flags=flags)


def write_folder(root, files):
    for path, content in files.items():
        file = Path(root, path.lstrip("/"))
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Link):
            file.symlink_to(content.target)
        else:
            file.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def tar_of(files):
    """A path that ends in a slash is a folder. Whatever lies in a bin folder is executable."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, content in files.items():
            member, data = tarfile.TarInfo(path.lstrip("/")), b""
            member.mode = 0o755 if "/bin/" in path or path.endswith("/") else 0o644
            if path.endswith("/"):
                member.type = tarfile.DIRTYPE
            elif isinstance(content, Link):
                member.type = tarfile.LNKTYPE if content.hard else tarfile.SYMTYPE
                member.linkname = content.target
            else:
                data = content.encode() if isinstance(content, str) else content
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def _config(tars, arch, env, labels):
    variables = {"PATH": "/opt/venv/bin:/usr/bin", "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"} | (env or {})
    config = {"Env": [f"{name}={value}" for name, value in variables.items()], "Labels": labels}
    rootfs = {"type": "layers", "diff_ids": list(map(_digest, tars))}
    return json.dumps({"architecture": arch, "os": "linux", "config": config, "rootfs": rootfs}).encode()


def layout_files(*layers, arches=(ARCH,), env=None, labels=None, packer="gzip", name=None):
    """The files of an OCI layout. A layer is a dict of paths, or the bytes of its blob."""
    files = {"oci-layout": '{"imageLayoutVersion": "1.0.0"}'}

    def blob(data, media_type):
        files["blobs/" + _digest(data).replace(":", "/")] = data
        return {"mediaType": media_type, "digest": _digest(data), "size": len(data)}

    def document(media_type, **content):
        return json.dumps({"schemaVersion": 2, "mediaType": media_type, **content}).encode()

    tars = [each if isinstance(each, bytes) else tar_of(each) for each in layers]
    packed = [each if isinstance(each, bytes) else PACKERS[packer](tar_of(each)) for each in layers]
    layer_type = "application/vnd.oci.image.layer.v1.tar" + (f"+{packer}" if packer else "")
    manifests = []
    for arch in arches:
        config = blob(_config(tars, arch, env, labels), "application/vnd.oci.image.config.v1+json")
        manifest = document(OCI_MANIFEST, config=config, layers=[blob(each, layer_type) for each in packed])
        manifests.append(blob(manifest, OCI_MANIFEST) | {"platform": {"os": "linux", "architecture": arch}})
    top = blob(document(OCI_INDEX, manifests=manifests), OCI_INDEX) if arches[1:] else manifests[0]
    top |= {"annotations": {"io.containerd.image.name": name}} if name else {}
    return files | {"index.json": document(OCI_INDEX, manifests=[top])}


def saved_files(*layers, env=None, tags=None):
    """The files of an archive from `docker save` before Docker 25."""
    tars = [tar_of(each) for each in layers]
    files = {f"{_digest(each)[7:]}/layer.tar": each for each in tars}
    config = _config(tars, ARCH, env, None)
    entry = {"Config": f"{_digest(config)[7:]}.json", "RepoTags": tags, "Layers": list(files)}
    return files | {entry["Config"]: config, "manifest.json": json.dumps([entry])}


def image(folder, *layers, **options):
    """An OCI layout in a new folder under `folder`."""
    return write_folder(Path(tempfile.mkdtemp(dir=folder)), layout_files(*layers, **options))


def report(subject, *options, project=None):
    """The JSON of `gpubake check --static`, after making sure that the exit status agrees with it."""
    result = gpubake(*(("-C", project) if project else ()), "check", subject, "--static", "--json", *options)
    assert result.exit_code in (0, 1), result.stderr
    data = json.loads(result.stdout)
    assert (
        result.exit_code == any(each["severity"] == "error" for each in data["findings"]) == (not data["ok"])
    )
    return data


def problems(subject, check, *options, project=None):
    """One check's errors and warnings."""
    findings = report(subject, "--only", check, *options, project=project)["findings"]
    return [each for each in findings if each["severity"] in ("error", "warning")]


def install_real(folder, *requirements):
    """Installs real wheels into `folder`, one after the other, from a cache that outlives the run."""
    uv = Path(sys.executable).with_name("uv")
    for requirement in requirements:
        command = [uv, "pip", "install", "--quiet", "--no-deps", "--target", folder, requirement]
        command += [
            "--cache-dir",
            CACHE / "tests/real-wheels",
            "--python",
            sys.executable,
            "--python-version",
            "3.11",
        ]
        if subprocess.run([*command, "--offline"], capture_output=True).returncode:
            subprocess.run(command, check=True)
    return folder


@pytest.fixture(autouse=True)
def own_results(tmp_path, monkeypatch):
    """Import this into a test module, so that no test sees what another one kept."""
    for cache in ("checks.check.RESULTS", "images.layer_cache.LAYERS", "images.layer_cache.IMAGES"):
        monkeypatch.setattr(f"builder.{cache}.root", lambda: tmp_path / "kept")
    return tmp_path / "kept"
