"""Programs that tests need, each fetched once into the cache. One that cannot be had fails the test."""

import shutil
import subprocess
from pathlib import Path

from builder.cache import store
from builder.files import cache_dir, exclusive
from builder.host.programs import unpack_programs

# Fixed now, because a test may point GPUBAKE_CACHE_DIR elsewhere.
CACHE = cache_dir().resolve()
STORE = store().resolve()


def registry_program():
    kept = STORE / "programs/registry/docker-registry"
    if found := shutil.which(kept) or shutil.which("docker-registry"):
        return found
    return unpack_programs("registry", {"docker-registry": ("docker-registry",)}) / "docker-registry"


def program(name, package=None):
    """The path of crane, skopeo, actionlint or the like: the machine's own, or else conda-forge's."""
    if found := shutil.which(name):
        return found
    prefix = CACHE / "tests" / f"conda-{name}"
    with exclusive(prefix.with_suffix(".lock"), name):
        if not (prefix / "ready").exists():
            assert shutil.which("micromamba"), f"these tests need {name}: install it, or micromamba"
            shutil.rmtree(prefix, ignore_errors=True)
            command = ["micromamba", "create", "--yes", "--quiet", "--root-prefix", CACHE / "tests/conda"]
            command += [
                "--prefix",
                prefix,
                "--override-channels",
                "--channel",
                "conda-forge",
                package or name,
            ]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            (prefix / "ready").touch()
    return str(prefix / "bin" / name)


def put_on_path(monkeypatch, name, package=None):
    monkeypatch.setenv("PATH", str(Path(program(name, package)).parent), prepend=":")
