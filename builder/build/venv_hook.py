"""Sets the variables that the image would have, for a venv that `gpubake install` made. Part of gpubake.

A .pth file calls `apply` whenever Python starts, so it imports next to nothing. bin/activate runs this file,
which then prints the same for the shell. `install` appends the values.
"""

import os

FIRST: "dict[str, list[str]]" = {}
"""The folders that come first in each search path."""
FIXED: "dict[str, str]" = {}
DEFAULTS: "dict[str, str]" = {}
"""A value that the user has set stays, as it does for a cache."""
CACHES: "dict[str, tuple[str, str]]" = {}
"""Each cache's folder below the user's cache, and the checksum of wheels that ends its name, if one does."""


def variables() -> "dict[str, str]":
    env, found = os.environ, dict(FIXED)
    for name, folders in FIRST.items():
        rest = [each for each in env.get(name, "").split(":") if each and each not in folders]
        found[name] = ":".join(folders + rest)
    found.update((name, value) for name, value in DEFAULTS.items() if name not in env)
    home = env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for name, (folder, key) in CACHES.items():
        given = env.get(name)
        if not given:
            found[name] = os.path.normpath(f"{home}/{folder}{key}")
        elif key and not given[-len(key) :].strip("0123456789abcdef"):
            found[name] = given[: -len(key)] + key  # It was set for other wheels, as before an update.
    return found


def apply() -> None:
    os.environ.update(variables())


def print_for_shell() -> None:
    """Prints the exports, and in _GPUBAKE_UNDO the commands with which `deactivate` takes them back."""
    from shlex import quote

    undo = []
    for name, value in variables().items():
        print(f"export {name}={quote(value)}")
        undo.append(f"export {name}={quote(os.environ[name])}" if name in os.environ else f"unset {name}")
    print(f"_GPUBAKE_UNDO={quote('; '.join(undo))}")
