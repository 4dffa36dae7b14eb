"""What Docker is set up with for a registry: its login and its certificates."""

import base64
import json
import os
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from builder.errors import BadInput
from builder.files import read_text
from builder.http import Tls, basic
from builder.registry.reference import DOCKER_HUB, Reference

_HUB_KEY = "https://index.docker.io/v1/"
_TOKEN_USER = "<token>"


@dataclass(frozen=True)
class Login:
    basic: str = field(default="", repr=False)
    """The value of an Authorization header."""
    refresh_token: str = field(default="", repr=False)
    bearer_token: str = field(default="", repr=False)


def stored_login(registry: str) -> Login:
    """Returns the login from DOCKER_AUTH_CONFIG, a credential helper or config.json, in that order.

    The docker package's own reader takes a broken file for an empty one, and fails on other hosts' entries.
    """
    path, key = _config_folder() / "config.json", _HUB_KEY if registry == DOCKER_HUB else registry
    source = "DOCKER_AUTH_CONFIG"
    try:
        if entry := _entry(json.loads(os.environ.get(source) or "{}"), registry):
            return _login(entry)
        source = str(path)
        config = json.loads((read_text(path).strip() if path.exists() else "") or "{}")
        if helper := (config.get("credHelpers") or {}).get(key, config.get("credsStore")):
            source = f"the answer of docker-credential-{helper}"
            if login := _ask_helper(helper, key):
                return login
        source = str(path)
        return _login(_entry(config, registry))
    except ChildProcessError as error:
        cause = str(error)
    except (ValueError, KeyError, TypeError, AttributeError):
        cause = f"{source} is malformed"
    raise BadInput(
        f"cannot read Docker's credentials for {registry}: {cause}",
        ways_out=[f"run `docker login {registry}`"],
    )


def _entry(config: dict[str, Any], registry: str) -> dict[str, str]:
    """Returns the registry's entry under `auths`, whose key may also have a scheme and a path."""
    entries = config.get("auths") or {}
    named = (key for key in entries if Reference(key.split("://")[-1].split("/")[0], "").registry == registry)
    return entries.get(registry) or next(filter(None, map(entries.get, named)), {})


def _login(entry: dict[str, str]) -> Login:
    user, password = entry.get("username", "").encode(), entry.get("password", "").encode()
    if entry.get("auth"):
        user, password = base64.b64decode(entry["auth"]).split(b":", 1)
    header = basic(user, password) if user or password else ""
    return Login(header, entry.get("identitytoken", ""), entry.get("registrytoken", ""))


def _ask_helper(helper: str, key: str) -> Login | None:
    import docker.credentials  # Slow to import, and most registries need no helper.

    try:
        with warnings.catch_warnings(action="ignore"):  # A missing helper warns, and then raises.
            store: Any = docker.credentials.Store(helper)
            answer = store.get(key)
    except docker.credentials.CredentialsNotFound:
        return None
    except docker.credentials.StoreError as error:
        raise ChildProcessError(str(error)) from None
    if answer["Username"] == _TOKEN_USER:
        return Login(refresh_token=answer["Secret"])
    return _login({"username": answer["Username"], "password": answer["Secret"]})


def certificate_files(registry: str) -> list[Path]:
    """Returns the registry's files in the certs.d of Docker Desktop, rootless Docker and the system's."""
    rootless = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "docker")
    files = []
    for folder in (_config_folder(), rootless, Path("/etc/docker")):
        with suppress(OSError):
            files += sorted((folder / "certs.d" / registry).iterdir())
    return files


def tls_for(registry: str) -> Tls:
    """Returns the usual authorities and each *.crt of certs.d, with its first pair of *.cert and *.key."""
    files = certificate_files(registry)
    client = next(((file, file.with_suffix(".key")) for file in files if file.suffix == ".cert"), None)
    return Tls.default(*(file for file in files if file.suffix == ".crt"), client=client)


def may_be_plain(repository: Reference) -> bool:
    """Returns whether plain HTTP is allowed."""
    listed = os.environ.get("GPUBAKE_INSECURE_REGISTRIES", "").lower().replace(",", " ").split()
    return repository.is_loopback or repository.registry in listed


def _config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
