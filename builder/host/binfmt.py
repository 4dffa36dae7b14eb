"""Registering qemu in the kernel's binfmt_misc table."""

import contextlib
import logging
import os
from pathlib import Path

from builder.cache import store
from builder.engine.process import failure, run
from builder.files import exclusive
from builder.host.programs import emulator
from builder.spec.fields import Arch

log = logging.getLogger(__name__)

# A 64-bit little-endian ELF header, up to e_machine. The mask admits any ABI, and both EXEC and DYN.
_HEADER = bytes.fromhex("7f454c46 02 01 01 00 0000000000000000 0200")
_MASK = bytes.fromhex("ffffffff ff ff ff 00 ffffffffffffffff feff ffff")
_MACHINES: dict[Arch, bytes] = {"amd64": b"\x3e\x00", "arm64": b"\xb7\x00"}
_SYSTEM_TABLE = Path("/proc/sys/fs/binfmt_misc")


def _table(owner: str) -> Path:
    """Returns where gpubake mounts the kernel's table. Entries last only while it is mounted somewhere."""
    return Path("/run", f"{owner}-binfmt")


def registered(owner: str, arch: Arch) -> Path | None:
    """Returns the binfmt entry that runs `arch`. Entries of gpubake's other cache folders do not count."""
    magic = f"magic {(_HEADER + _MACHINES[arch]).hex()}"
    tables = [table for table in (_table(owner), _SYSTEM_TABLE) if os.access(table, os.R_OK)]
    for entry in (entry for table in tables for entry in table.iterdir()):
        if entry.name.startswith("gpubake-") and not entry.name.startswith(owner):
            continue  # Another cache folder's `clean` may take it away.
        with contextlib.suppress(OSError):
            lines = entry.read_text().splitlines()
            # Without F, the kernel looks for the emulator inside the container.
            if magic in lines and "enabled" in lines and any("F" in x for x in lines if x[:6] == "flags:"):
                return entry
    return None


def register(owner: str, arch: Arch) -> None:
    table = _table(owner)
    with exclusive(store() / "emulation.lock", "emulation"):
        if registered(owner, arch):
            return
        qemu = emulator(arch).resolve()
        if not os.path.ismount(table):
            table.mkdir(mode=0o700, exist_ok=True)
            run(["mount", "-t", "binfmt_misc", "binfmt_misc", table], doing=f"set up {arch} emulation")
        if registered(owner, arch):
            return
        magic, mask = ("".join(f"\\x{b:02x}" for b in part) for part in (_HEADER + _MACHINES[arch], _MASK))
        try:
            (table / "register").write_text(f"|{owner}-{arch}|M||{magic}|{mask}|{qemu}|F")
        except OSError as error:
            raise failure(f"set up {arch} emulation", f"the kernel refused {qemu}: {error}") from None
    log.info("Registered qemu for %s with the kernel; `gpubake clean` removes it", arch)


def entries(owner: str) -> list[Path]:
    return sorted(_table(owner).glob(f"{owner}-*"))


def unregister(owner: str) -> None:
    table = _table(owner)
    if os.path.ismount(table):
        for entry in entries(owner):
            entry.write_text("-1")
        # A private engine's namespace may hold a copy of the mount; removing the folder detaches that.
        run(["umount", table], doing="remove emulation")
    if table.exists():
        table.rmdir()
