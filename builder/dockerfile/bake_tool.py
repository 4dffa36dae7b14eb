#!/usr/bin/env python3
"""Compiles kernels with no GPU, and stages the caches that they went to under /out. Part of gpubake.

It runs inside the build, with the image's Python. Nothing but those caches reaches a layer.
"""

import argparse
import hashlib
import os
import platform
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if __package__:
    from builder.layers import finish
else:
    import finish  # type: ignore[import-not-found, no-redef]

OUT = Path("/out")
_NOT_KERNELS = ("*.lock", "*.log")
_DEPS_HEADER = b"# ninjadeps\n" + struct.pack("<i", 4)
_IS_DEPS = 1 << 31


def compile_all(programs: list[str]) -> None:
    with tempfile.TemporaryDirectory() as driver, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        functions = finish.driver_functions(Path(os.environ["CUDA_HOME"], "include/cuda.h").read_bytes())
        Path(driver, finish.LIBCUDA).write_bytes(
            finish.driver_stub(platform.machine(), functions, loadable=True)
        )
        env = {**os.environ, "LD_LIBRARY_PATH": f"{os.environ['LD_LIBRARY_PATH']}:{driver}"}
        # Otherwise nvcc writes the random names of its temporary files into each object.
        env["NVCC_APPEND_FLAGS"] = f"{env.get('NVCC_APPEND_FLAGS', '')} --objdir-as-tempdir".strip()
        commands = [[sys.executable, program, os.environ["GPUBAKE_SM"]] for program in programs]
        statuses = pool.map(lambda command: subprocess.run(command, env=env).returncode, commands)
        if failed := [program for program, status in zip(programs, statuses, strict=True) if status]:
            sys.exit(f"error: {', '.join(failed)} could not compile its kernels")


def read_deps(path: Path) -> dict[bytes, list[bytes]]:
    """Returns each output in a .ninja_deps file, with its inputs."""
    data = path.read_bytes()
    names: list[bytes] = []
    found = {}
    if not data.startswith(_DEPS_HEADER):
        sys.exit(f"error: {path} is not in version 4 of ninja's format")
    at = len(_DEPS_HEADER)
    while at < len(data):
        (size,) = struct.unpack_from("<I", data, at)
        start, at = at + 4, at + 4 + (size & ~_IS_DEPS)
        record = data[start:at]
        if size & _IS_DEPS:
            output, _, _, *inputs = struct.unpack(f"<{len(record) // 4}i", record)
            found[names[output]] = [names[each] for each in inputs]
        else:
            names.append(record[:-4].rstrip(b"\0"))
    return found


def without_history(path: Path, written: int) -> bytes:
    """Returns a file's bytes. Ninja's logs are rewritten to date every output at the time `written`."""
    if path.name == ".ninja_log":
        header, *lines = path.read_text().splitlines()
        rows = {line.split("\t")[3]: line.split("\t")[4] for line in lines}
        return "\n".join([header, *(f"0\t0\t{written}\t{n}\t{rows[n]}" for n in sorted(rows)), ""]).encode()
    if path.name != ".ninja_deps":
        return path.read_bytes()
    deps, data = read_deps(path), bytearray(_DEPS_HEADER)
    ids = {name: n for n, name in enumerate(sorted({*deps, *(each for v in deps.values() for each in v)}))}
    for name, number in ids.items():
        padded = name + bytes(-len(name) % 4)
        data += struct.pack(f"<I{len(padded)}si", len(padded) + 4, padded, ~number)
    for output, inputs in sorted(deps.items()):
        size = _IS_DEPS | 12 + 4 * len(inputs)
        data += struct.pack(f"<Iiq{len(inputs)}i", size, ids[output], written, *map(ids.get, inputs))
    return bytes(data)


def newest_header(files: set[Path]) -> int:
    """Returns the latest time stamp, in nanoseconds, of ninja's inputs that are not among `files`."""
    logs = (path for path in files if path.name == ".ninja_deps")
    inputs = {log.parent / os.fsdecode(n) for log in logs for names in read_deps(log).values() for n in names}
    return max((path.stat().st_mtime_ns for path in inputs - files if path.exists()), default=0)


def stage(variables: list[str], into: Path) -> None:
    """Copies each cache to into/VARIABLE. VARIABLE.txt has a checksum, a time stamp and the names."""
    homes: dict[Path, str] = {}
    for variable in sorted(variables, key=lambda name: len(os.environ[name])):  # One may lie inside another.
        found = Path(os.environ[variable]).rglob("*")
        homes |= {p: variable for p in found if p.is_file() and not any(map(p.match, _NOT_KERNELS))}
    if not homes:
        sys.exit("error: the programs under [smoke.baked] wrote to no cache that [image.caches] declares")
    written = (newest_header(set(homes)) // 10**9 + 2) * 10**9
    for variable in set(homes.values()):
        checksum, names = hashlib.sha256(), ""
        for path in sorted(path for path, home in homes.items() if home == variable):
            name, data = path.relative_to(os.environ[variable]), without_history(path, written)
            (into / variable / name).parent.mkdir(parents=True, exist_ok=True)
            (into / variable / name).write_bytes(data)
            checksum.update(bytes(name) + data)
            names += f"{name}\n"
        listing = f"{checksum.hexdigest()[:16]} {written}\n{names}"
        (into / f"{variable}.txt").write_text(listing, encoding="utf-8")
    for path in (OUT, *OUT.rglob("*")):
        os.utime(path, (0, 0))


def main() -> None:
    parser = argparse.ArgumentParser(prog="bake", description=__doc__)
    parser.add_argument("programs", nargs="+")
    parser.add_argument("--caches", nargs="*", required=True, metavar="VARIABLE")
    parser.add_argument("--into", required=True)
    arguments = parser.parse_args()
    compile_all(arguments.programs)
    stage(arguments.caches, OUT / arguments.into.lstrip("/"))


if __name__ == "__main__":
    main()
