"""A URL whose credentials are taken out where it enters, so that nothing can print them by accident."""

import ipaddress
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote, unquote_to_bytes

from builder.errors import BadInput, conceal, conceal_segment

WEB = ("http", "https")
GIT = ("https", "http", "ssh", "git", "file")
HIDDEN = "***"
PUBLIC = "public"
"""The fragment by which a user says that an address has no token in its path."""

_MAX_LENGTH = 16384
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{0,31})://")
_HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.{}-]+)(?::([0-9]{0,5}))?(?=[/?#]|\Z)")

# Some services take a token as a segment of the path, and a token can look like any name. So a segment is
# shown only if it is made of these words and of short numbers, or is the name of a package's file.
_WORD = r"""
    simple | index | html | pypi | pypy | python | pip | whl | wheels? | wheelhouse | packages? | packaging
    | files? | dist | downloads? | releases? | api | apis | artifactory | artifacts | nexus | repository
    | repositories | repos? | projects? | groups? | feeds? | root | mirrors? | proxy | remote | local
    | virtual | hosted | cache | all | web | public | private | internal | basic | main | stable | latest
    | nightly | test | dev | staging | prod | cpu | gpu | cuda | compute | torch | pytorch | nvidia | sglang
    | flashinfer | vllm | debian | ubuntu | apt | deb | linux | security | ports | archive | pub | docs?
    | x86 | amd64 | arm64 | aarch64 | sbsa | \{cuda\} | (?:v|cu|cuda|rocm|torch)?\d{1,4}
"""
_HARMLESS = re.compile(
    rf"""[-+_.@]{{0,2}} (?:(?:{_WORD}) (?:[-_.@](?:{_WORD})){{0,3}})?
    | [\w.-]+ -\d [\w.+!%-]* \.(?:whl|tar\.gz|zip) (?:\.metadata)?""",
    re.VERBOSE | re.IGNORECASE,
)
_HOSTS_WITHOUT_TOKENS = ("github.com", "raw.githubusercontent.com", "huggingface.co")
_whole_urls: dict[str, str] = {}


class Address:
    """`str()` and `repr()` give the URL without its login, query and fragment, and with *** for a token.

    The login and the query count as credentials, and so does each segment of the path that is not known to
    be harmless. Only `login`, `query`, `path`, `tokens`, `url` and `reveal` return them, and the object
    cannot be pickled or turned into JSON.
    """

    __slots__ = ("_query", "fragment", "host", "login", "path", "port", "public", "scheme")

    def __init__(self, scheme: str, host: str, port: int | None, path: str, fragment: str = "") -> None:
        self.scheme, self.host, self.port, self.path, self.fragment = scheme, host, port, path, fragment
        self._query = ""
        self.login: tuple[bytes, bytes] | None = None
        """The decoded user and password. Never print or store them."""
        self.public = fragment == PUBLIC or not host or host in _HOSTS_WITHOUT_TOKENS
        """Whether the whole path may be shown."""

    @classmethod
    def parse(cls, text: str, where: str, schemes: tuple[str, ...] | None = WEB) -> "Address":
        """Reads a URL. A password may be percent-encoded or typed as it is.

        Raises BadInput, which names `where` (such as a variable) and quotes nothing of `text`.
        """
        text = text.strip()
        start = _SCHEME.match(text)
        if not start or len(text) > _MAX_LENGTH or re.search(r"[\0-\x1f\x7f]", text):
            raise _refusal(where, "is not a URL", "write it as SCHEME://[USER:PASSWORD@]HOST[:PORT]/PATH")
        scheme, rest = start[1].lower(), text[start.end() :]
        if schemes and scheme not in schemes:
            raise _refusal(where, f"does not begin with {' or '.join(f'{each}://' for each in schemes)}")
        if scheme.endswith("file") and rest.startswith("/"):
            path, _, fragment = rest.partition("#")
            return cls(scheme, "", None, path, fragment)
        host = _find_host(rest, where)
        tail, _, fragment = rest[host.end() :].partition("#")
        path, _, query = tail.partition("?")
        user, _, password = rest[: max(host.start() - 1, 0)].partition(":")
        address = cls(scheme, host[1].lower(), int(host[2]) if host[2] else None, path, fragment)
        address.login = (_decoded(user), _decoded(password)) if user or password else None
        address._query = query
        return address

    @classmethod
    def parse_with_ref(
        cls, text: str, where: str, schemes: tuple[str, ...] | None = GIT
    ) -> tuple["Address", str | None]:
        """Reads pip's URL[@REF][#FRAGMENT] for a repository. Returns the address, and REF if there is one.

        The path is public: it is the repository's name, and git takes a token as a login.
        """
        before, _, after = text.strip().rpartition("@")
        ref, _, fragment = after.partition("#")
        with suppress(BadInput):
            address = cls.parse(before, where, schemes)
            # Otherwise that @ may end a password which holds a slash.
            could_be_host = "/" in ref and (host := _HOST.match(ref)) and (host[2] or _is_qualified(host[1]))
            if address.path and (_is_qualified(address.host) or not address.host or not could_be_host):
                address.fragment, address.public = fragment, True
                return address, ref.partition("?")[0]
        address = cls.parse(text, where, schemes)
        address.public = True
        return address, None

    @property
    def query(self) -> str:
        """The percent-encoded query, without the ?. Never print or store it."""
        query = quote(self._query, safe="%&=+/:;,@!*~", errors="surrogateescape")
        if query:
            conceal(f"?{query}", "?***")
        return query

    @property
    def tokens(self) -> list[str]:
        """The segments of the path that may be tokens. Never print or store them."""
        segments = () if self.public else self.path.split("/")
        return [each for each in segments if not _HARMLESS.fullmatch(each)]

    @property
    def url(self) -> str:
        """The URL to ask for: with its whole path, and no login or query. Never print or store it."""
        segments, tokens = self.path.split("/"), self.tokens
        for end, segment in enumerate(segments, 1):
            if segment in tokens:
                conceal_segment("/".join(segments[:end]))
                conceal_segment(quote("/".join(segments[:end]), safe="/%!$&'()*+,:;=@"))
        return self._spelled(self._ssh_user, self.path)

    @property
    def has_credentials(self) -> bool:
        """Whether `str()` leaves out something that a request needs."""
        return bool(self._query or self.tokens or (self.login and not self._ssh_user))

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    def with_path(self, path: str) -> "Address":
        other = Address(self.scheme, self.host, self.port, path)
        other.login, other._query, other.public = self.login, self._query, self.public
        return other

    def with_login(self, user: str, password: str) -> "Address":
        other = self.with_path(self.path)
        other.login = user.encode(), password.encode()
        return other

    def replace(self, placeholder: str, value: str) -> "Address":
        other = self.with_path(self.path.replace(placeholder, value))
        other.host = self.host.replace(placeholder, value)
        return other

    def reveal(self) -> str:
        """Returns the URL with its credentials, percent-encoded, for another program.

        Hand it over in a secret mount or a variable, never as an argument. From now on `errors.redact` hides
        them, should that program quote them.
        """
        user, password = (quote(each, safe="") for each in self.login or (b"", b""))
        login = f"{user}:{password}@" if password else f"{user}@" if user else ""
        if password:
            conceal(f":{password}@", ":***@")
        url = self.url.replace(f"://{self._ssh_user}", f"://{login}", 1)
        return url + (f"?{self.query}" if self._query else "")

    @property
    def _ssh_user(self) -> str:
        """The account in ssh://git@host, which is no secret and which the address needs."""
        user, password = self.login or (b"", b"")
        return f"{quote(user)}@" if self.scheme.endswith("ssh") and user and not password else ""

    def _spelled(self, login: str, path: str) -> str:
        return f"{self.scheme}://{login}{self.host}{f':{self.port}' if self.port else ''}{path}"

    def __str__(self) -> str:
        tokens = self.tokens
        shown = (HIDDEN if each in tokens else each for each in self.path.split("/"))
        return self._spelled(self._ssh_user, "/".join(shown))

    def __repr__(self) -> str:
        return f"Address({str(self)!r})"

    def __reduce__(self) -> str:
        raise TypeError("an Address may hold credentials, and is not to be stored")


def url_or_folder(text: str, where: str) -> Address | str:
    """Returns an http(s) address, or the path that is given plainly or as a file: URL."""
    text = text.strip()
    if local := re.fullmatch(r"(?i)file:(?://(?:localhost)?|(?!//))(/.*)", text):
        return unquote(local[1])
    # A URL that lacks its scheme would be shown as a missing folder.
    mistyped = re.match(r"(?s)(?![/.~])(https?:|.*?(:.*@|\?.*=|@[\w-]+\.[a-z]))", text)
    return Address.parse(text, where) if "://" in text or mistyped else text


def public_url(text: str) -> str:
    """Returns a URL that someone else wrote, fit to show: with its @REF and fragment, and no credentials.

    The text may be a list of URLs, or a line that ends in a URL. An unparsable URL keeps only its scheme.
    """
    pieces = re.split(r"([\s,;]+)(?=[a-z+]{2,12}://)", text) if len(text) <= _MAX_LENGTH else [text]
    return "".join(map(_public_piece, pieces))


def _public_piece(text: str) -> str:
    start = _SCHEME.search(text) if "://" in text else None
    if not start:
        return text
    before, url = text[: start.start()], text[start.start() :]
    with suppress(BadInput):
        if "+" in start[1] or start[1] == "git":
            address, ref = Address.parse_with_ref(url, "", None)
        else:
            address, ref = Address.parse(url, "", None), None
        whole = address.path
        address.path = re.sub(r"""(?s)[)\].,;:'"]*(\s.*)?\Z""", "", whole, count=1)  # Other text may follow.
        after = whole[len(address.path) :] + (f"@{ref}" if ref else "")
        shown = f"{address}{after}{f'#{address.fragment}' if address.fragment else ''}"
        if shown.count("://") == 1 and "://" not in whole:
            if HIDDEN not in address.path:
                _whole_urls[str(address)] = address._spelled("", address.path)
            return before + shown
    return f"{before}{start[1]}://***"


def whole_url(shown: str) -> str:
    """Returns the URL to ask for, given one that `public_url` has returned. Never print or store it."""
    return Address.parse(_whole_urls[shown], "a URL").url if shown in _whole_urls else shown


def quotable(text: str) -> str:
    """Returns unparsable text for an error message, cut off where credentials may begin."""
    start, scheme, rest = text.partition("://")
    if not scheme:
        start, colon, rest = text.partition(":")
        return f"{start}{colon}..." if re.search(r"@(?!sha256)|\?\w+=|^/\w", rest) else text
    if re.search(r"[@?]|^[^/]*:(?!\d+(/|$))", rest):
        return f"{start}{scheme}..."
    host, *segments = rest.split("/")
    harmless = all(_HARMLESS.fullmatch(each.rstrip("\"', ")) for each in segments)
    return text if harmless else f"{start}{scheme}{host}/..."


def quotable_folder(folder: Path) -> str:
    """Returns a missing folder's path, cut off after any host name: the path may be a mistyped URL."""
    missing = [each for each in reversed(folder.parents) if not each.exists()]
    host = next((each for each in missing if re.search(r"\.[a-z]{2,}$|:\d+$", each.name)), None)
    return f"{host}/..." if host else str(folder)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _find_host(rest: str, where: str) -> re.Match[str]:
    """Returns the host, which stands first or after an @. A wrong guess would send a password elsewhere."""
    starts = [0, *(at.end() for at in re.finditer("@", rest))]
    hosts = [host for start in starts if (host := _HOST.match(rest, start)) and int(host[2] or 0) < 2**16]
    # An @ in a path is common, as in .../feed@Release/simple.
    if len(hosts) > 1 and _is_qualified(hosts[0][1]) and not re.search("[/?#]", rest[: hosts[0].start()]):
        hosts[1:] = [host for host in hosts[1:] if host[2] or _is_qualified(host[1])]
    if len(hosts) > 1:
        raise _refusal(
            where,
            "has an @ that may end a password or be part of the path",
            "percent-encode the password (/ as %2F, # as %23, ? as %3F, @ as %40) and any @ after the host",
        )
    # With a broken host after the last @, what looks like one before it may be a piece of the password.
    if not hosts or ("@" in rest[hosts[0].end() :] and not _is_qualified(hosts[0][1])):
        raise _refusal(where, "has no valid host and port", "write SCHEME://[USER:PASSWORD@]HOST[:PORT]/PATH")
    return hosts[0]


def _is_qualified(host: str) -> bool:
    return "." in host.strip(".") or host.startswith("[") or host == "localhost"


def _decoded(text: str) -> bytes:
    return unquote_to_bytes(text.encode(errors="surrogateescape"))


def _refusal(where: str, fault: str, *ways_out: str) -> BadInput:
    return BadInput(f"{where} {fault}; it is not shown, since it may hold a password", ways_out=ways_out)
