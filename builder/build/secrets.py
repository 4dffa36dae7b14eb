"""A build's secret mounts, which reach no layer: the way to this machine's indexes, and steps' secrets."""

import os
from collections.abc import Iterable
from pathlib import Path

from requests.utils import get_netrc_auth

from builder import proxies
from builder.address import Address
from builder.dockerfile.layers import CERTIFICATE, MIRRORS
from builder.dockerfile.shell import Export, script
from builder.errors import BadInput
from builder.index import settings
from builder.index.indexes import Indexes
from builder.spec.image import Image
from builder.spec.lock import Lock, LockedFile, LockedPackage
from builder.spec.stack import MAIN_INDEX, NO_INDEX
from builder.spec.target import Target

_MAX_BYTES = 500 * 1024  # BuildKit's own limit.
_MAIN_VARIABLES = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX")
_KEYS = {"id": "id", "src": "src", "source": "src", "env": "env", "type": "type"}


def fetched_in_build(indexes: Indexes, file: LockedFile) -> bool:
    """Returns whether the build downloads the file. If not, gpubake does, and puts it in the context.

    pip cannot use an index with a token in its query, and a client certificate's key stays on this machine.
    """
    if file.index in NO_INDEX or (isinstance(file, LockedPackage) and file.source):
        return False
    where = indexes.location(file.index)
    return (
        isinstance(where, Address)
        and not where.query
        and not (where.scheme == "https" and indexes.has_client_certificate)
    )


def index_secrets(indexes: Indexes, lock: Lock) -> dict[str, bytes | Path]:
    addresses, tls = _addresses(indexes, lock), settings.tls()
    values = dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), CERTIFICATE.path)
    for index, address in addresses.items():
        names = _MAIN_VARIABLES if index == MAIN_INDEX else (settings.index_variable(index),)
        values |= dict.fromkeys(names, _with_login(address).reveal())
    # pip passes over a plain HTTP index that it was not told to trust.
    plain = {str(each).split("/")[2] for each in addresses.values() if each.scheme == "http"}
    if plain | tls.unverified:
        values["PIP_TRUSTED_HOST"] = " ".join(sorted(plain | tls.unverified))
    if tls.unverified:
        values["UV_INSECURE_HOST"] = " ".join(sorted(tls.unverified))
    for name, value in _proxy_variables(list(addresses.values())).items():
        values |= {name: value, name.upper(): value}
    exports = script(Export(name, value) for name, value in values.items())
    return {CERTIFICATE.id: tls.bundle(), MIRRORS.id: exports.encode()}


def uses_loopback(indexes: Indexes, lock: Lock) -> bool:
    """Whether an index or its proxy is on this machine, where a build on a bridge could not reach it."""
    addresses = _addresses(indexes, lock).values()
    return any((settings.proxy() or proxies.proxy_for(str(each)) or each).is_loopback for each in addresses)


def _addresses(indexes: Indexes, lock: Lock) -> dict[str, Address]:
    """Returns the indexes that the build downloads from, by name."""
    one_of_each = {file.index: file for file in lock.files if file.filename.endswith(".whl")}
    names = sorted(name for name, file in one_of_each.items() if fetched_in_build(indexes, file))
    return {name: where for name in names if isinstance(where := indexes.location(name), Address)}


def _proxy_variables(addresses: list[Address]) -> dict[str, str]:
    """Returns the variables that send the installers the way that gpubake's own requests go."""
    if pips := settings.proxy():
        return {"http_proxy": pips.reveal(), "https_proxy": pips.reveal()}
    named = {scheme: proxies.environment_proxy(scheme) for scheme in proxies.SCHEMES}
    values = {f"{scheme}_proxy": proxy.reveal() for scheme, proxy in named.items() if proxy}
    # uv reads no_proxy by other rules than pip, so the hosts are spelled out.
    direct = [each.host.strip("[]") for each in addresses if not proxies.proxy_for(str(each))]
    return values and values | {"no_proxy": ",".join(dict.fromkeys([*proxies.no_proxy(), *direct]))}


def _with_login(address: Address) -> Address:
    """Returns the address with its login from netrc. That file has other hosts' too, so it stays out."""
    login = None if address.login else get_netrc_auth(str(address))
    return address.with_login(*login) if login else address


def step_secrets(image: Image, target: Target, options: Iterable[str]) -> dict[str, bytes | Path]:
    """Returns each secret's content: from its --secret option, or else from the variable of its name."""
    sources = {source["id"]: source for source in map(_parse_secret, options)}
    names = {name for step in image.steps_for(target).values() for name in step.secrets}
    if unused := sources.keys() - {name for step in image.steps for name in step.secrets}:
        raise BadInput(f"--secret gives {min(unused)}, which no step lists under `secrets`")
    return {name: _read_secret(name, sources.get(name, {})) for name in sorted(names)}


def _parse_secret(option: str) -> dict[str, str]:
    pairs = [field.strip().partition("=") for field in option.split(",")]
    source = {_KEYS.get(key, ""): value for key, _, value in pairs}
    if "" in source or not source.get("id"):
        # The option is not shown, since it may be the secret itself.
        raise BadInput("--secret takes id=NAME,src=FILE or id=NAME,env=VARIABLE")
    if source.get("type") == "env" and "src" in source:
        source["env"] = source.pop("src")
    return source


def _read_secret(name: str, source: dict[str, str]) -> bytes | Path:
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
