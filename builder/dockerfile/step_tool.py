#!/usr/bin/env python3
"""Runs one of a project's own steps, and zeroes the time stamps of what it changed. Part of gpubake.

It runs inside the build, so it has the standard library and nothing else.
"""

import argparse
import base64
import contextlib
import csv
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import py_compile
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# BuildKit makes its mount points in these just before a step starts.
_MOUNT_PARENTS = ("/etc", "/run")
_SHORTEST_SECRET = 8  # Shorter ones turn up in files by chance.


def copy(
    plan: Path, mount: Path, to: str, name: "str | None", mode: "str | None", owner: "str | None"
) -> None:
    """Copies the listed content of a folder, or one file that was called `name`."""
    listed = json.loads(plan.read_bytes())
    source = mount / listed["from"]
    target = Path(to, name) if name and (to.endswith("/") or Path(to).is_dir()) else Path(to)
    made = []
    for inner in [""] if name else ["./", *listed["files"]]:
        each, place = source / inner, target / inner
        if inner.endswith("/"):
            made += [] if place.is_dir() else [place]
            place.mkdir(parents=True, exist_ok=True)
            continue
        place.parent.mkdir(parents=True, exist_ok=True)
        place.unlink(missing_ok=True)
        shutil.copyfile(each, place, follow_symlinks=False)
        if not each.is_symlink():
            place.chmod(int(mode, 8) if mode else 0o755 if each.stat().st_mode & 0o100 else 0o644)
        made.append(place)
    if owner and made:
        chown = ["xargs", "-0", "chown", "--no-dereference", owner if ":" in owner else f"{owner}:0"]
        if subprocess.run(chown, input=b"\0".join(map(bytes, made))).returncode:
            sys.exit(f"error: the files cannot be given to {owner}")


def run(secrets: "dict[str, bytes]") -> None:
    """Runs the script on standard input, and hides the secrets in its output."""
    text = sys.stdin.buffer.read().decode()
    hidden = [line.strip() for value in secrets.values() for line in value.splitlines() if line.strip()]
    env = {**os.environ, **{name: os.fsdecode(each) for name, each in secrets.items() if b"\0" not in each}}
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "step")
        script.write_text(text, encoding="utf-8")
        script.chmod(0o755)
        command = [str(script)] if text.startswith("#!") else ["sh", "-e", str(script)]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            for line in process.stdout or ():
                for each in sorted(hidden, key=len, reverse=True):
                    line = line.replace(each, b"***")
                os.write(1, line)
    if process.returncode:
        first = next((line for line in text.split("\n") if line.strip() and line[0] != "#"), "")
        sys.exit(f"error: the script `{first.strip()[:60]} ...` ended with status {process.returncode}")


def patch(plan: Path, mount: Path, site: Path, description: Path) -> None:
    """Applies a parsed diff to a package, and keeps its RECORD, its bytecode and image.json true."""
    diff, described = json.loads(plan.read_bytes()), json.loads(description.read_bytes())
    package, title = diff["package"], f"{diff['file']} does not apply to {diff['package']}"
    data = (mount / diff["from"]).read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    text = text.replace("\r\n", "\n") + ("" if text.endswith("\n") else "\n")
    if hashlib.sha256(text.encode()).hexdigest() != diff["checksum"]:
        sys.exit(f"error: {diff['file']} has changed since the Dockerfile was written; run `gpubake render`")
    installed = next(iter(importlib.metadata.distributions(name=package, path=[str(site)])), None)
    if installed is None:
        sys.exit(f"error: an earlier step has removed {package}")
    listed = (each for each in installed.files or () if len(each.parts) == 2)
    (record,) = (site / each for each in listed if each.match("*.dist-info/RECORD"))
    with record.open(encoding="utf-8", newline="") as stream:
        rows = {row[0]: row[1:] for row in csv.reader(stream) if row}
    patched = {each["path"]: each for each in described["patched"]}
    for change in diff["changes"]:
        try:
            old, new = locate(change, rows)
            before = (site / old).read_bytes() if old else b""
            after = apply_hunks(before, change["hunks"], text, old or str(new))
            if new and new != old and (site / new).exists():
                raise ValueError(f"{new} exists already")
            if after and not new:
                raise ValueError(f"{old} holds more than the patch removes")
        except ValueError as error:
            sys.exit(f"error: {title}: {error}")
        original = patched.pop(str(site / old), {}).get("original-sha256") if old else None
        if old:
            mode = (site / old).stat().st_mode
            (site / old).unlink()
            Path(importlib.util.cache_from_source(str(site / old))).unlink(missing_ok=True)
            del rows[old]
        if new:
            _write(site / new, after, change["mode"] or (mode if old else 0o644))
            digest = hashlib.sha256(after)
            rows[new] = [f"sha256={base64.urlsafe_b64encode(digest.digest()).decode()[:-1]}", str(len(after))]
            patched[str(site / new)] = {
                "package": package,
                "path": str(site / new),
                "sha256": digest.hexdigest(),
                "original-sha256": original or hashlib.sha256(before).hexdigest(),
            }
    with record.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, lineterminator="\n").writerows([name, *rows[name]] for name in sorted(rows))
    described["patched"] = list(patched.values())
    described.setdefault("patches", []).append({key: diff[key] for key in ("package", "file", "sha256")})
    description.write_text(json.dumps(described, indent=2) + "\n")


def _write(path: Path, content: bytes, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode & 0o777)
    if path.suffix == ".py":
        try:
            checked = py_compile.PycInvalidationMode.CHECKED_HASH
            py_compile.compile(str(path), doraise=True, invalidation_mode=checked)
        except py_compile.PyCompileError as error:
            print(f"warning: {path} is not valid Python: {error.exc_value}", file=sys.stderr)


def locate(change: "dict[str, Any]", installed: "dict[str, Any]") -> "tuple[str | None, str | None]":
    """Returns a changed file's path under site-packages, before and after. None if it is added or removed.

    A diff is usually made in a repository, so leading folders such as a/python/ are dropped until it fits.
    """
    old = new = None
    if change["old"]:
        names = (*_tails(change["old"]), *(_tails(change["new"]) if change["new"] else ()))
        old = next((each for each in names if each in installed), None)
    if change["new"] and (old and not change["renamed"]):
        return old, old
    if change["new"]:
        folders = {str(folder) for each in installed for folder in Path(each).parents} - {".", ".."}
        depth = {each: len(folders & set(map(str, Path(each).parents))) for each in _tails(change["new"])}
        new = max(depth, key=depth.__getitem__) if any(depth.values()) else None
    if missing := (not old and change["old"]) or (not new and change["new"]):
        raise ValueError(f"{missing} is not in the package; list it under `exclude` to leave it out")
    return old, new


def _tails(path: str) -> "list[str]":
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def apply_hunks(content: bytes, hunks: "list[dict[str, Any]]", diff: str, name: str) -> bytes:
    """Returns the patched bytes. A hunk may have moved, but its lines must match, line ends aside."""
    lines, done, shift = content.splitlines(keepends=True), 0, 0
    ending = b"\r\n" if lines and lines[0].endswith(b"\r\n") else b"\n"
    for number, hunk in enumerate(hunks, 1):
        old, new = ([diff[start:end].encode() for start, end in hunk[side]] for side in ("old", "new"))
        wanted = hunk["start"] + shift
        at = _find(lines, old, wanted, done)
        if at is None:
            state = "is applied already" if new and _find(lines, new, wanted, done) is not None else "fails"
            raise ValueError(f"hunk {number} of {name} ({hunk['header']}, line {hunk['line']}) {state}")
        lines[at : at + len(old)] = [line.replace(b"\n", ending) for line in new]
        done, shift = at + len(new), at - hunk["start"] + len(new) - len(old)
    return b"".join(lines)


def _find(lines: "list[bytes]", block: "list[bytes]", near: int, earliest: int) -> "int | None":
    bare, wanted = ([line.rstrip(b"\r\n") for line in each] for each in (lines, block))
    places = sorted(range(earliest, len(lines) - len(block) + 1), key=lambda at: abs(at - near))
    return next((at for at in places if bare[at : at + len(block)] == wanted), None)


def finish(marker: str, secrets: "dict[str, bytes]") -> None:
    """Zeroes the time stamps of all that changed after `marker`, and refuses a file that holds a secret."""
    found = subprocess.run(["find", "/", "-xdev", "-cnewer", marker, "-print0"], capture_output=True).stdout
    started = Path(marker).stat().st_mtime
    values = {name: value for name, value in secrets.items() if len(value) >= _SHORTEST_SECRET}
    for path in map(Path, [*map(os.fsdecode, found.split(b"\0")[:-1]), *_MOUNT_PARENTS]):
        if path.parts[:3] == ("/", "run", "secrets"):
            continue
        for name, value in values.items():
            if path.is_file() and not path.is_symlink() and _holds(path, value):
                sys.exit(f"error: the step left the secret {name} in {path}; remove it in the same step")
        with contextlib.suppress(OSError):  # A mount point of the build.
            if str(path) in _MOUNT_PARENTS or path.lstat().st_mtime >= started:
                os.utime(path, (0, 0), follow_symlinks=False)


def _holds(path: Path, value: bytes) -> bool:
    with path.open("rb") as stream:
        tail = b""
        while chunk := stream.read(2**20):
            if value in tail + chunk:
                return True
            tail = chunk[-len(value) :]
    return False


def main() -> None:
    parser = argparse.ArgumentParser(prog="step", description=__doc__)
    parser.add_argument("action", choices=("copy", "run", "patch"))
    parser.add_argument("words", nargs="*", help="the action's paths, or the names of a script's secrets")
    for option in ("--name", "--mode", "--owner"):
        parser.add_argument(option)
    given, secrets = parser.parse_args(), {}
    with tempfile.NamedTemporaryFile(dir="/dev") as marker:
        time.sleep(0.02)  # The file system's clock moves in ticks.
        try:
            if given.action == "copy":
                plan, mount, to = given.words
                copy(Path(plan), Path(mount), to, given.name, given.mode, given.owner)
            elif given.action == "patch":
                patch(*map(Path, given.words))
            else:
                secrets = {name: Path("/run/secrets", name).read_bytes().strip() for name in given.words}
                run(secrets)
        except OSError as error:
            sys.exit(f"error: {error}")
        finish(marker.name, secrets)


if __name__ == "__main__":
    main()
