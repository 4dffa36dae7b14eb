"""Gives the private engine the cache's blobs as hard links, so that none is sent or stored twice."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from builder.host.programs import docker_programs, has_docker_programs

_KEEP = "containerd.io/gc.root"


@contextmanager
def lending(socket: Path, store: Path, blobs: Mapping[str, Path]) -> Iterator[set[str]]:
    """Yields the digests that containerd took. After the block it keeps only those that an image names.

    containerd reads nothing of a blob whose file is already in its `store`. Without the link, it copies it.
    """

    def ctr(*arguments: str, given: Path = Path(os.devnull)) -> bool:
        command = [f"{docker_programs()}/ctr", f"--address={socket}", "--namespace=moby", "content"]
        with given.open("rb") as stdin:
            return not subprocess.run([*command, *arguments], stdin=stdin, capture_output=True).returncode

    taken = set()
    try:
        for digest, path in blobs.items() if has_docker_programs() else ():
            with suppress(OSError):
                os.link(path, store / digest.replace(":", "/"))
            expected = (f"--expected-digest={digest}", f"--expected-size={path.stat().st_size}")
            if ctr("ingest", *expected, digest, given=path) and ctr("label", digest, f"{_KEEP}=gpubake"):
                taken.add(digest)
        yield taken
    finally:
        for digest in taken:
            ctr("label", digest, f"{_KEEP}=")
