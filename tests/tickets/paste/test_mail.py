"""Mails as mail programs save them, and long logs."""

import html
import quopri
from email.message import EmailMessage

import pytest

from builder.tickets.diagnose import diagnose
from builder.tickets.paste import lines
from builder.tickets.paste.read import parse_paste

PACKAGES = {"torch": "2.9.1+cu130", "sgl-kernel": "0.3.20", "numpy": "2.0"}
LIST = "".join(f"{name}=={version}\n" for name, version in PACKAGES.items())
TEXT = f"Grüße, {'and so on, ' * 9}\n{LIST}"
TABLE = "".join(
    f"<tr>\n<td>{name}</td>\n<td><b>{version}</b></td></tr>" for name, version in PACKAGES.items()
)
PAGE = "<html><head><style>p {{ margin: 0 }}</style></head><body>{}</body></html>"


def mail(body, *, page=None, attachment=None, **content):
    message = EmailMessage()
    message["From"], message["Subject"] = "ops@example.com", "It broke"
    message.set_content(body, **content)
    if page:
        message.add_alternative(page, subtype="html")
    if attachment:
        message.add_attachment(attachment.encode(), "application", "octet-stream", filename="freeze.txt")
    return message.as_string()


SAVED = {
    "quoted-printable": mail(TEXT, cte="quoted-printable"),
    "with CRLF": mail(TEXT, cte="quoted-printable").replace("\n", "\r\n"),
    "base64 in Latin-1": mail(TEXT, cte="base64", charset="latin-1"),
    "a body without headers": quopri.encodestring(TEXT.encode()).decode(),
    "two alternatives": mail(TEXT, page=PAGE.format("<p>torch==1.0</p>")),
    "an attachment": mail("See the file.", attachment=LIST),
    "an HTML mail": mail(PAGE.format(TEXT.replace("\n", "<br>")), subtype="html", cte="quoted-printable"),
    "paragraphs": PAGE.format("".join(f"<div><span>{line}</span></div>" for line in TEXT.splitlines())),
    "preformatted": PAGE.format(f"<pre>{html.escape(TEXT)}</pre>"),
    "a table": PAGE.format(f"<table>{TABLE}</table>"),
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_saved_mail_keeps_its_packages(spec, kind):
    paste = parse_paste(SAVED[kind], "ticket", spec)
    assert ({n: p.version for n, p in paste.inventory.packages.items()}, paste.repeated) == (PACKAGES, {})
    assert "line numbers" in paste.guesses[0]


def test_plain_text_is_not_decoded(spec):
    paste = parse_paste(f"{'=' * 74}\nSEED=20\nRANK=3D\n{LIST}", "ticket", spec)
    assert paste.guesses == ()


def test_a_long_log_gives_the_same_result_without_its_repeats(spec, monkeypatch):
    log = [f"[10:00:{n % 60:02} TP{n % 2}] step {n} of request {n * 7919:x}, load: 0.{n}" for n in range(300)]
    frame = '  File "/v/site-packages/{}/a.py", line {}, in run'
    log[100:100] = [frame.format("mooncake", n) for n in range(40)]
    log[200:200] = [f"[10:01:00 TP0] part{n}==1.{n}" for n in range(40)]
    log[300:300] = [frame.format("mooncake", 1), "OSError: libcudart.so.12: cannot open shared object file"]
    text = LIST + "\n".join(log)
    whole = diagnose(spec, parse_paste(text, "ticket", spec), offline=True)
    monkeypatch.setattr(lines, "_LONG_LOG", 100)
    thinned = diagnose(spec, parse_paste(text, "ticket", spec), offline=True)
    assert len(thinned.paste.lines) < len(whole.paste.lines) - 100
    assert thinned.to_json() == whole.to_json()
    assert whole.cause.finding.packages == ("mooncake-transfer-engine",)
