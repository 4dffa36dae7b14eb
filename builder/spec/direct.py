"""Direct references: what follows the @ in a requirement such as `lib @ git+https://host/lib@v1`."""

import posixpath
import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote

from builder.address import PUBLIC, Address, url_or_folder
from builder.errors import BadInput


@dataclass(frozen=True)
class Direct:
    location: str
    """A repository's URL, a file's URL, or a path."""
    ref: str | None = None
    """A branch, tag or commit. It is set only for a repository."""
    subdirectory: str = ""
    sha256: str = ""

    @property
    def is_path(self) -> bool:
        return "://" not in self.location

    @property
    def filename(self) -> str:
        return unquote(self.location).rpartition("/")[2]

    @classmethod
    def parse(cls, text: str) -> "Direct":
        """Raises ValueError, which quotes nothing of `text`, if it is invalid or may hold a credential."""
        url, _, fragment = text.partition("#")
        options, ref = dict(parse_qsl(fragment, keep_blank_values=True)), None
        try:
            where: Address | str
            if url.startswith("git+"):
                where, ref = Address.parse_with_ref(url.removeprefix("git+"), "its URL")
                ref = unquote(ref or "HEAD")
            else:
                where = url_or_folder(url if "://" in url else unquote(url), "its URL")
        except BadInput as error:
            raise ValueError(error.message) from None
        if isinstance(where, Address):
            where.public |= PUBLIC in options
            if where.tokens:
                raise ValueError(f"its URL's path may hold a token; if it holds none, add #{PUBLIC}")
            if where.has_credentials or "?" in url:
                raise ValueError("its URL has a login or a query; leave those to .netrc or to git's helpers")
        inner = posixpath.normpath(options.get("subdirectory", "").strip("/"))
        if "${" in text or inner.startswith(".."):
            raise ValueError("its URL has a variable, or a subdirectory outside the package")
        if options.keys() - {"subdirectory", "sha256", "egg", PUBLIC}:
            raise ValueError("only subdirectory=DIR and sha256=HASH may follow the # of its URL")
        if not re.fullmatch("([0-9a-f]{64})?", sha256 := options.get("sha256", "").lower()):
            raise ValueError("its sha256 is not 64 hex digits")
        return cls(str(where), ref, "" if inner == "." else inner, sha256)
