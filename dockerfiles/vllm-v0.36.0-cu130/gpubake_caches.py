"""Prepares the cache folders whenever Python starts, since no entrypoint can be relied on. Part of gpubake.

A .pth file calls `prepare`. This runs in every process of the image, so it imports next to nothing, and a
cache that cannot be prepared is left as it is. GPUBAKE_PREPARE_CACHES=0 turns it off.
"""

import os

_DEFAULT_ACL = "system.posix_acl_default"
_TEMPORARY = ("/tmp", "/var/tmp")
_IN_MEMORY = "/dev/shm"  # Writable even under `docker run --read-only`.


def prepare(mount: str, *, disposable: str, precious: str, share: bool, baked: str) -> None:
    """`disposable` and `precious` list the caches' variables. `baked` is where baked kernels would be."""
    if os.environ.get("GPUBAKE_PREPARE_CACHES") == "0":
        return
    if "TMPDIR" not in os.environ and not any(map(_is_writable, _TEMPORARY)) and (own := _own_temporary()):
        os.environ["TMPDIR"] = own
    for variable in f"{disposable} {precious}".split():
        folder = os.environ.get(variable, "")
        if not f"{folder}/".startswith(f"{mount}/"):
            continue
        try:
            if share and folder != mount:
                _share(folder, mount)
            if not (_make(folder) or _must_stay(folder, mount, precious=variable in precious.split())):
                folder = os.environ[variable] = _elsewhere(mount, folder[len(mount) :]) or folder
            _seed(folder, f"{baked}/{variable}")
        except OSError:
            continue


def _share(folder: str, mount: str) -> None:
    """Makes the folder, so that whoever may write to the mount can write to all that is put in it.

    A folder that exists is a user's own, and keeps its permissions unless it is as open as the mount already.
    """
    try:
        mode = os.stat(mount).st_mode & 0o2777
        if not mode & 0o022:
            return  # One user's folder, such as the cache in a real home.
        if made := not os.path.isdir(folder):
            os.mkdir(folder)
        if made or (os.stat(folder).st_mode & 0o7777 == mode and _DEFAULT_ACL not in os.listxattr(folder)):
            # Version 2, then the owner, the group and all others. It takes the place of each writer's umask.
            entries = ((1, 7), (4, mode >> 3 & 7), (32, mode & 7))
            acl = b"".join(bytes([who, 0, rights, 0, 255, 255, 255, 255]) for who, rights in entries)
            os.setxattr(folder, _DEFAULT_ACL, b"\2\0\0\0" + acl)
            os.chmod(folder, mode)
    except OSError:
        pass  # No ACLs here, another process was first, or it is not ours.


def _must_stay(folder: str, mount: str, *, precious: bool) -> bool:
    """Returns whether an unwritable folder has downloads in it, or was mounted by itself to be read."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return False
    if precious:
        return bool(os.listdir(folder))
    return folder != mount and os.path.ismount(folder) and bool(os.statvfs(folder).f_flag & os.ST_RDONLY)


def _elsewhere(mount: str, below: str) -> str:
    """Returns a writable folder in the mount, else in the user's own cache, else a temporary one."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for root in (f"{mount}/uid-{os.geteuid()}", home):
        if os.path.isabs(root) and _make(root + below):
            return root + below
    own = _own_temporary()
    return own + below if own and _make(own + below) else ""


def _own_temporary() -> str:
    """Returns a temporary folder that no other user can write to, since kernels are code, or else ""."""
    name = f"/gpubake-{os.geteuid()}"
    for parent in filter(os.path.isabs, (os.environ.get("TMPDIR", ""), *_TEMPORARY, _IN_MEMORY)):
        if _make(folder := parent.removesuffix(name) + name, 0o700):
            status = os.lstat(folder)  # A link has mode 777.
            if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
                return folder
    return ""


def _make(folder: str, mode: int = 0o777) -> bool:
    """Makes the folder if it is missing. Returns whether it can be written."""
    try:
        os.makedirs(folder, mode, exist_ok=True)
    except OSError:
        return False
    return _is_writable(folder)


def _is_writable(folder: str) -> bool:
    return os.access(folder, os.W_OK | os.X_OK)


def _seed(folder: str, baked: str) -> None:
    """Copies in the baked files that the cache lacks, once. They get the time stamp in ninja's logs."""
    if not os.path.exists(f"{baked}.txt"):
        return
    with open(f"{baked}.txt", encoding="utf-8") as listing:
        checksum, written = listing.readline().split()
        if os.path.exists(marker := f"{folder}/.baked-{checksum}"):
            return
        for name in listing.read().splitlines():
            if not os.path.exists(path := f"{folder}/{name}"):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                draft = f"{path}.{os.urandom(6).hex()}"
                with open(f"{baked}/{name}", "rb") as source, open(draft, "wb") as copy:
                    copy.write(source.read())
                os.utime(draft, ns=(int(written), int(written)))
                os.replace(draft, path)
    with open(marker, "w"):
        pass
