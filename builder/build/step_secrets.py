"""The secrets that a project's `run` steps ask for."""

import os
from collections.abc import Iterable
from pathlib import Path

from builder.errors import BadInput
from builder.spec.image import Image
from builder.spec.target import Target

_MAX_BYTES = 500 * 1024  # BuildKit's own limit.
_KEYS = {"id": "id", "src": "src", "source": "src", "env": "env", "type": "type"}


def step_secrets(image: Image, target: Target, options: Iterable[str]) -> dict[str, bytes | Path]:
    """Returns each secret's content: from its --secret option, or else from the variable of its name."""
    sources = {source["id"]: source for source in map(_parse, options)}
    names = {name for step in image.steps_for(target).values() for name in step.secrets}
    if unused := sources.keys() - {name for step in image.steps for name in step.secrets}:
        raise BadInput(f"--secret gives {min(unused)}, which no step lists under `secrets`")
    return {name: _read(name, sources.get(name, {})) for name in sorted(names)}


def _parse(option: str) -> dict[str, str]:
    pairs = [field.strip().partition("=") for field in option.split(",")]
    source = {_KEYS.get(key, ""): value for key, _, value in pairs}
    if "" in source or not source.get("id"):
        # The option is not shown, since it may be the secret itself.
        raise BadInput("--secret takes id=NAME,src=FILE or id=NAME,env=VARIABLE")
    if source.get("type") == "env" and "src" in source:
        source["env"] = source.pop("src")
    return source


def _read(name: str, source: dict[str, str]) -> bytes | Path:
    if "src" in source:
        path = Path(source["src"]).expanduser()
        if not path.exists() or path.is_dir() or path.stat().st_size > _MAX_BYTES:
            raise BadInput(f"the secret {name} must be a file of at most {_MAX_BYTES // 1024} KiB")
        return path
    if value := os.environ.get(source.get("env", name)):
        return os.fsencode(value)
    raise BadInput(
        f"a step needs the secret {name}, and its variable is not set",
        ways_out=[f"export {name}", f"pass --secret id={name},src=FILE"],
    )
