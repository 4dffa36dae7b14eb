"""HTTP to a registry: its address, Docker's credentials, and basic and token authentication."""

import re
import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any
from urllib.parse import urljoin, urlsplit
from urllib.request import parse_http_list

import requests
from urllib3.exceptions import ProtocolError

from builder import http
from builder.errors import NetworkError
from builder.registry import settings
from builder.registry.reference import DOCKER_HUB, Reference

HUB_URL = "https://registry-1.docker.io"

Body = bytes | Iterable[bytes] | None
"""An iterable must start from its first byte each time, since a request may be repeated."""


class Unreachable(NetworkError):
    """The registry gave no answer at all."""


class Denied(NetworkError):
    """The registry wants other credentials. Many say the same of a repository that does not exist."""


class Rejected(NetworkError):
    """The registry answered with an error that is not about credentials."""


class Invalid(Rejected):
    """The registry does not take this request, and would not take it later."""


class Busy(Rejected):
    """The registry limits this client's requests, or is out of order for now."""


class Transport:
    def __init__(self, attempts: int, timeout: float, url: str = "") -> None:
        """With `url`, every request goes to that address, which is a mirror's."""
        self._url = url
        self._attempts = attempts
        self._timeout = timeout
        # By repository and action. Uploads run together, and a token to pull must not replace one to push.
        self._authorization: dict[tuple[str, str], str] = {}
        self._speaks_tls: dict[str, bool] = {}
        self._tls = cache(settings.tls_for)

    def request(
        self, method: str, repository: Reference, path: str, *, attempts: int = http.ATTEMPTS, **options: Any
    ) -> requests.Response:
        """Returns a success or the registry's own 404, and raises for the rest.

        `path` is relative to the repository. `options` are those of requests, with `body` for its `data`.
        """
        registry = repository.registry
        options["data"] = options.pop("body", None)
        send = partial(self._authorized, method, repository, path, **options)
        try:
            with http.limit_attempts(min(attempts, self._attempts)):
                response = http.retrying(lambda: self._in_any_scheme(repository, send))
                self._check(method, repository, response, options.get("stream", False))
                return response
        except requests.exceptions.SSLError as error:
            raise Unreachable(
                f"no secure connection to the registry {registry}: {http.root_cause(error)}",
                ways_out=[
                    f"put its certificate authority in /etc/docker/certs.d/{registry}/ca.crt",
                    "name that in REQUESTS_CA_BUNDLE",
                    "list it in GPUBAKE_INSECURE_REGISTRIES if it speaks plain HTTP",
                ],
            ) from None
        except requests.exceptions.ProxyError as error:
            raise Unreachable(
                f"the proxy does not reach the registry {registry}: {http.root_cause(error)}",
                ways_out=["check HTTPS_PROXY", "list the registry in NO_PROXY"],
            ) from None
        except http.ERRORS as error:
            raise Unreachable(f"the registry {registry} does not answer: {http.root_cause(error)}") from None

    def _check(self, method: str, repository: Reference, response: requests.Response, stream: bool) -> None:
        """Raises unless the registry did what was asked, or itself says that there is no such thing."""
        status, origin = response.status_code, self._origin(repository)
        if status < 300:
            # A redirect may turn a PUT into a GET, whose success says nothing. A blob is checked by digest.
            may_be_anything = stream or method == "HEAD"
            if response.request.method != method or (not may_be_anything and _is_web_page(response)):
                raise _not_the_registry(repository, response, "with a web page, such as one to log in")
            return
        said = _errors(response)
        if status == 404 and method == "HEAD":
            return
        if not http.same_server(origin, response.url) and not said:
            raise _not_the_registry(repository, response, f"{status} {response.reason}")
        if status != 404 or said.keys() & {"DENIED", "UNAUTHORIZED", "UNAVAILABLE", "TOOMANYREQUESTS"}:
            raise _error_for(repository, response, said)
        if not said:  # So answers a load balancer that has lost its registry.
            root = self._send("GET", f"{origin}/v2/", repository)
            if root.status_code not in (200, 401) or (root.ok and _is_web_page(root)):
                raise _not_the_registry(repository, response, "404, and has no registry API at /v2/")

    def _origin(self, repository: Reference) -> str:
        registry = repository.registry
        plain = settings.may_be_plain(repository) and not self._speaks_tls.get(registry)
        return self._url or (
            HUB_URL if registry == DOCKER_HUB else f"{'http' if plain else 'https'}://{registry}"
        )

    def _in_any_scheme(
        self, repository: Reference, send: Callable[[], requests.Response]
    ) -> requests.Response:
        """Tries plain HTTP where that is allowed. A TLS server answers it with 400, or hangs up."""
        registry = repository.registry
        if self._url or registry in self._speaks_tls or not settings.may_be_plain(repository):
            return send()
        if not (settings.certificate_files(registry) and self._try_tls(repository)):
            try:
                response = send()
                if response.status_code != 400 or not self._try_tls(repository):
                    self._speaks_tls.setdefault(registry, False)
                    return response
            except requests.ConnectionError as error:
                hung_up = any(isinstance(each, ProtocolError) for each in http.causes(error))
                if not (hung_up and self._try_tls(repository)):
                    raise
        return send()

    def _try_tls(self, repository: Reference) -> bool:
        """Returns whether the registry speaks TLS, trusted or not, and remembers it if so."""
        try:
            with http.limit_attempts(1):
                self._send("GET", f"https://{repository.registry}/v2/", repository)
        except http.ERRORS as error:
            reasons = [each.reason or "" for each in http.causes(error) if isinstance(each, ssl.SSLError)]
            if not any("CERTIFICATE" in reason or "ALERT" in reason for reason in reasons):
                return False
        self._speaks_tls[repository.registry] = True
        return True

    def _authorized(self, method: str, repository: Reference, path: str, **options: Any) -> requests.Response:
        origin = self._origin(repository)
        url = urljoin(f"{origin}/v2/{repository.repository}/", path)
        actions = "pull" if method in ("GET", "HEAD") else "pull,push"
        key = (repository.full_name, actions)
        response = self._send(method, url, repository, (self._authorization.get(key, ""), origin), **options)
        # A challenge from where a download was redirected to is not the registry's.
        if response.status_code == 401 and http.same_server(origin, response.url):
            challenge = response.headers.get("WWW-Authenticate", "")
            if answer := self._authorization_for(repository, challenge, actions):
                response.close()
                self._authorization[key] = answer
                response = self._send(method, url, repository, (answer, origin), **options)
        return response

    def _authorization_for(self, repository: Reference, challenge: str, actions: str) -> str:
        """Returns the Authorization header for a challenge, or "" if there are no credentials for it."""
        login = settings.stored_login(repository.registry)
        asked = _bearer_parameters(challenge)
        if not (realm := asked.get("realm")):
            return login.basic
        if login.bearer_token:
            return _bearer(repository, login.bearer_token)
        if self._origin(repository).startswith("https:") and not realm.lower().startswith("https:"):
            raise Denied(f"{repository.registry} asks for credentials to be sent unencrypted")
        scope = asked.get("scope") or f"repository:{repository.repository}:{actions}"
        response = None
        if login.refresh_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.refresh_token}
            form = grant | {"client_id": "gpubake", "service": asked.get("service"), "scope": scope}
            # A redirect would take the token along, in the body.
            response = self._send("POST", realm, repository, data=form, allow_redirects=False)
        if response is None or response.status_code in (404, 405):  # Not every service has OAuth 2.
            query = {"service": asked.get("service"), "scope": scope.split()}
            response = self._send("GET", realm, repository, (login.basic, realm), params=query)
        status = f"{response.status_code} {response.reason}"
        if response.status_code in http.TEMPORARY_STATUSES:
            raise requests.HTTPError(f"its token service says {status}")
        if response.status_code in (400, 401, 403):
            return ""
        if response.status_code != 200:
            raise Rejected(f"the token service of {repository.registry} answers {status}")
        granted = _json_object(response)
        return _bearer(repository, granted.get("token") or granted.get("access_token"))

    def _send(
        self, method: str, url: str, repository: Reference, login: tuple[str, str] = ("", ""), **options: Any
    ) -> requests.Response:
        """`login` is an Authorization header, and the one server that may get it."""
        authorization, only_to = login

        def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if authorization and http.same_server(only_to, request.url or ""):
                request.headers["Authorization"] = authorization
            return request

        if repository.is_loopback:  # As for Docker, no proxy stands before it.
            options["proxies"] = {f"all://{urlsplit(f'//{repository.registry}').hostname}": ""}
        options["verify"] = self._tls(repository.registry)
        # The first also limits each write, and an upload may stall for longer than a connection.
        timeout = (self._timeout if options.get("data") else min(self._timeout, 10), self._timeout)
        return http.SESSION.request(method, url, auth=authorize, timeout=timeout, **options)


def linked(response: requests.Response, location: str | None) -> str:
    """Returns the absolute URL for a Location or Link header, which may be relative."""
    with suppress(ValueError):
        if location:
            return urljoin(response.url, location)
    raise Rejected(f"the registry {urlsplit(response.url).hostname} names no valid address to go on with")


def _bearer_parameters(challenge: str) -> dict[str, str]:
    """Returns the parameters of the Bearer challenge in a WWW-Authenticate, which may hold others too."""
    found: dict[str, str] = {}
    scheme = ""
    for item in parse_http_list(challenge):
        if match := re.fullmatch(r'(?:([\w-]+)\s+)?([\w-]+)\s*=\s*"?(.*?)"?', item):
            scheme = (match[1] or scheme).lower()
            if scheme == "bearer":
                found.setdefault(match[2].lower(), match[3])
    return found


def _bearer(repository: Reference, token: object) -> str:
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise Rejected(f"the token service of {repository.registry} gives no usable token")
    return f"Bearer {token}"


def _is_web_page(response: requests.Response) -> bool:
    return response.status_code in (200, 203) and response.content.lstrip().startswith(b"<")


def _json_object(response: requests.Response) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(document := response.json(), dict):
            return document
    return {}


def _errors(response: requests.Response) -> dict[str, str]:
    """Returns the message for each error code in a registry's answer."""
    with suppress(KeyError, TypeError, AttributeError, requests.RequestException):
        listed = _json_object(response)["errors"][:3]
        return {str(each.get("code", each.get("status"))): str(each.get("message", "")) for each in listed}
    return {}


def _not_the_registry(repository: Reference, response: requests.Response, how: str) -> Rejected:
    return Rejected(
        f"asked for {repository.name}, the server {urlsplit(response.url).hostname} answers {how}",
        ways_out=["try again", "check the registry's address and any proxy before it"],
    )


def _error_for(repository: Reference, response: requests.Response, said: dict[str, str]) -> NetworkError:
    details = [f"{code}: {message}"[:200] for code, message in said.items()]
    status = f"{response.status_code} {response.reason}"
    log_in = f"run `docker login {repository.registry}`"
    if response.status_code in (401, 403) or said.keys() & {"DENIED", "UNAUTHORIZED"}:
        return Denied(
            f"the registry denies access to {repository.name} ({status})",
            details=details,
            ways_out=[log_in, "check the repository's name"],
        )
    ways_out = []
    if response.status_code == 429:
        pause = response.headers.get("Retry-After", "")
        ways_out = [f"wait {pause} s" if pause.isdigit() else "wait", f"{log_in}, which may raise the limit"]
    lasting = response.status_code < 500 and response.status_code not in http.TEMPORARY_STATUSES
    return (Invalid if lasting else Busy)(
        f"the registry answers {status} for {repository.name}", details=details, ways_out=ways_out
    )
