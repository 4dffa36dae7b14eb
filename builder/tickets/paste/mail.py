"""The plain text of a saved mail or web page."""

import email
import email.policy
import quopri
import re
from html.parser import HTMLParser

_HEADERS = re.compile(
    r"(?:From .*\n)?(?:[\w-]+:.*\n(?:[ \t].*\n)*){0,200}?(?:MIME-Version|Content-[\w-]+):", re.I
)
_QUOTED_PRINTABLE = re.compile(r"=3D=3D|=C2=A0|^.{72,74}[^=\n]=\r?$|\s=20\r?$", re.M)
_HTML = re.compile(r"\s*<(?:!doctype|!--|\?xml|html|head|body|meta|div|p|table|span|font)\b", re.I)
_BLOCKS = {"br", "div", "p", "tr", "li", "pre", "blockquote", "table", "h1", "h2", "h3", "h4"}


def plain_text(text: str) -> str:
    """Returns a mail's subject, body and attached texts, decoded and without HTML. Other text stays."""
    if not _HEADERS.match(text):
        if _QUOTED_PRINTABLE.search(text, 0, 2**16):  # A body that was saved without its headers.
            text = quopri.decodestring(text.encode()).decode(errors="replace")
        return _without_html(text) if _HTML.match(text) else text
    message = email.message_from_bytes(text.encode(), policy=email.policy.default)
    # Each alternative says the same, so only the first counts.
    choices = (part for part in message.walk() if part.get_content_type() == "multipart/alternative")
    spares = {id(inner) for each in choices for spare in [*each.iter_parts()][1:] for inner in spare.walk()}
    texts = [f"Subject: {message['subject'] or ''}"]
    for part in message.walk():
        data = None if part.is_multipart() or id(part) in spares else part.get_payload(decode=True)
        if isinstance(data, bytes) and part.get_content_maintype() == "text":
            try:
                body = data.decode(part.get_content_charset() or "utf-8", errors="replace")
            except LookupError:
                body = data.decode(errors="replace")
            texts.append(_without_html(body) if part.get_content_subtype() == "html" else body)
        elif isinstance(data, bytes):
            note = f"(the attachment {part.get_filename()})"
            texts.append(note if b"\0" in data else data.decode(errors="replace"))
    return "\n".join(texts)


def _without_html(text: str) -> str:
    reader = _TextOfHtml()
    reader.feed(text)
    reader.close()
    return re.sub(r"\n\s*\n", "\n", "".join(reader.pieces)).strip()


class _TextOfHtml(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._keeps_lines: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.pieces.append("\n" if tag in _BLOCKS else "  " if tag in ("td", "th") else "")
        if tag in ("pre", "code") or re.search(r"white-space: ?pre", dict(attrs).get("style") or ""):
            self._keeps_lines.append(tag)

    def handle_endtag(self, tag: str) -> None:
        self.pieces.append("\n" if tag in _BLOCKS else "")
        if self._keeps_lines[-1:] == [tag]:
            self._keeps_lines.pop()

    def handle_data(self, data: str) -> None:
        if self.cdata_elem not in ("script", "style"):
            self.pieces.append(data if self._keeps_lines else re.sub(r"\r?\n", " ", data))
