"""How installers inside a build reach this machine's indexes: through secret mounts, so no layer knows."""

from pathlib import Path

from requests.utils import get_netrc_auth

from builder import proxies
from builder.address import Address
from builder.dockerfile.layers import CERTIFICATE, MIRRORS
from builder.dockerfile.shell import Export, script
from builder.index import settings
from builder.index.indexes import Indexes
from builder.spec.lock import Lock, LockedFile, LockedPackage
from builder.spec.stack import MAIN_INDEX, NO_INDEX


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
        and not (where.scheme == "https" and settings.tls().client)
    )


def index_secrets(indexes: Indexes, lock: Lock) -> dict[str, bytes | Path]:
    addresses, tls = _addresses(indexes, lock), settings.tls()
    values = dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), CERTIFICATE.path)
    for index, address in addresses.items():
        names = (
            ("PIP_INDEX_URL", "UV_DEFAULT_INDEX")
            if index == MAIN_INDEX
            else (settings.index_variable(index),)
        )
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
