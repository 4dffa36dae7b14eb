"""Lines that name packages: pip, uv and conda, as lists and as logs."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from builder.tickets.paste.host import HOST_LABELS, MACHINE_PARTS, read_host_row
from builder.tickets.paste.model import LOG, Draft, public_url

NAME = r"[a-z0-9](?:[\w.-]{0,98}[a-z0-9])?"
VERSION = r"\d(?:[\w.+!~:-]{0,78}[a-z0-9])?"


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text.format(name=f"(?P<name>{NAME})", version=f"v?(?P<version>{VERSION})"), re.I | re.A)


_PIN = _pattern(r"(?<![\w.-]){name}(?:\[[\w,. -]{{1,99}}\])? ?===? ?{version}")
_PIN_LINE = _pattern(_PIN.pattern.replace("{", "{{").replace("}", "}}") + r"(?: \(from (?P<url>\S+)\))?")
_PIN_TAIL = re.compile(r"\s(?:--hash=|#|\\$)|;\s*(?:python|platform|sys|os|implementation)_", re.I)
_DIRECT = _pattern(r"{name}(?:\[[\w,]+\])? @ (?P<url>\S+)")
_EDITABLE = re.compile(r"(?:-e|--editable) (?P<url>\S+)", re.I)
_EDITABLE_NOTE = _pattern(r"# Editable .{{1,60}}\({name}=={version}\)")
_WHEEL = _pattern(r"/{name}-(?P<version>\d[^-/]{{0,79}})(?:-[^-/]{{1,99}}){{3,4}}\.whl(?:#|$)")
_CONDA = _pattern(
    r"(?P<name>[\w.-]{{1,100}})(?:\s+|=){version}(?:\s+|=)(?P<build>[\w.+]*[a-z_][\w.+]*|\d+(?=\s+[a-z]))"
    r"(?:\s+(?P<channel>[\w:<][^\s=]*))?"
)
_CONDA_BUILD = re.compile(r"(?:[\w.]+_)?(?:py|h)[\w.]*_\d+(?:_\w+)?", re.I)
_ROW = _pattern(r"{name}(?P<gap>\s+|\s*[,;=]\s*)\(?{version}\)?(?:\s+\d+\w*)?(?:\s+(?P<rest>[/~]\S*.*))?")
_OUTDATED = _pattern(r"{name}\s+{version}\s+\d\S*\s+(?:wheel|sdist)")
_COLUMN = "build|channel|editable project location|location|installer|latest|type"
_HEADER = re.compile(rf"(?:package|name)[\s,;]+version(?:[\s,;]+(?:{_COLUMN}))*", re.I)
_DASHED = _pattern(r"(?P<name>[a-z0-9][\w.-]{{0,99}}?)-(?P<version>\d+(?:[.+][\w.+!]{{1,79}})?)")
_SATISFIED = _pattern(r"Requirement already satisfied: {name}.* \({version}\)")
_CONFLICT = _pattern(
    r"{name} {version} (?:requires|has requirement) .{{1,300}}, "
    r"(?:but you have (?P<other>[\w.-]+) (?P<has>\d\S*[a-z0-9]|\d)|which is not installed)"
)
_LOG_WORDS = re.compile(r"(?:^|\s)(?=Successfully (?:un)?installed |Requirement already satisfied: )", re.I)
_METADATA_FOLDER = _pattern(
    r"(?<![\w.-])(?P<name>[a-z0-9][\w.]{{0,99}})-(?P<version>\d[\w.+!]{{0,79}}?)(?:-py3\.\d+)?\.(?:dist|egg)-info\b"
)
_TREE_ROW = _pattern(
    r"{name}(?:\[[\w, -]{{1,99}}\])? (?:\[required: [^]]{{0,99}}installed: |(?=v\d)){version}\]?"
    r"(?: [(\[][^()]{{1,99}}[)\]]){{0,3}}"
)
_DESCRIBED = _pattern(r"{name} +(?:\(!\) +)?(?=\d+\.){version} +(?P<description>[a-z].*)")
_EXPORTED = _pattern(r"{name}={version}")
_IN_UV_LOG = re.compile(r"(?:^|\s)\+ \S+==|\bUninstalled \d+ package", re.I)
_SHORTEST_RUN = 3


def _split_sign(line: str) -> tuple[str, str]:
    """Returns a uv log's sign or a Markdown bullet, and the rest of the line."""
    return (line[0], line[1:].strip()) if re.match(r"[-+~]\s", line) else ("", line)


def _uv_log_lines(lines: list[str]) -> Iterator[int]:
    """Yields the positions of the lines in uv's logs. Elsewhere, a leading minus is a list's bullet."""
    run: list[int] = []
    logged = False
    for position, line in enumerate([*lines, "the end"]):
        if line and not re.match(r"[-+~]\s+\S+(?:==| @ )|(?:Installed|Bytecode compiled) \d+ ", line, re.I):
            yield from run if logged else ()
            run, logged = [], False
        run.append(position)
        logged = logged or bool(_IN_UV_LOG.search(line))


def _columns(line: str) -> tuple[int, int] | None:
    """Returns where the version and the description start, in a row that has both."""
    match = _DESCRIBED.fullmatch(line[:300])
    return (match.start("version"), match.start("description")) if match else None


class RowReader:
    """Reads rows in order. It keeps state, since a row can continue the one before it."""

    def __init__(self, draft: Draft, lines: list[str]) -> None:
        self.draft = draft
        self.position = 0
        """Which of the lines is being read."""
        self.uv_logs = set(_uv_log_lines(lines))
        self.conda_export = any(re.fullmatch(r"dependencies:|- pip:", line, re.I) for line in lines)
        # A name, a version and some words are a sentence, unless several such lines are set in columns.
        rows = Counter(filter(None, map(_columns, lines)))
        padded = {_columns(line) for line in lines if re.match(r"\S+ {2}|\S+ +\S+ {2}", line)}
        self.columns = {each for each, count in rows.items() if count > 1 and each in padded}
        self.editable: str | None = None
        self.wrapped = False

    def read(self, line: str) -> bool:
        continues, self.wrapped = self.wrapped, False
        if continues and self._successfully_installed(line, whole=True):
            return True
        sign, line = _split_sign(line)
        line, reported = re.subn(r"^\[(?:pip3?|conda)\]\s*", "", line, flags=re.I)
        if reported and (match := _PIN.fullmatch(line)):
            self.draft.report(match["name"], match["version"])
            return True
        if header := _HEADER.match(line):
            line = line[header.end() :].lstrip("- ")
        if sign and self.conda_export and (match := _EXPORTED.fullmatch(line)):
            self._conda(match["name"], match["version"], "", "")
            return True
        readers = (self._url_or_editable, self._log, self._table_row, self._folders, self._flattened)
        return not line or self._pin(line, sign) or any(reader(line) for reader in readers)

    def _pin(self, line: str, sign: str) -> bool:
        match = _PIN_LINE.fullmatch(_PIN_TAIL.split(line, maxsplit=1)[0].strip())
        if not match:
            return False
        if not (sign and self.position in self.uv_logs):
            self._add(match["name"], match["version"], "pip freeze")
        elif sign == "-":
            self.draft.remove(match["name"], match["version"])
        else:
            url = match["url"] and public_url(match["url"])
            self.draft.add(match["name"], match["version"], LOG, url=url)
        return True

    def _url_or_editable(self, line: str) -> bool:
        if match := _EDITABLE_NOTE.fullmatch(line):
            self.editable = match["name"]
            self.draft.add(match["name"], match["version"], "pip freeze", editable=True)
        elif match := _EDITABLE.fullmatch(line):
            egg = re.search(rf"[#&]egg=({NAME})", match["url"], re.I)
            name, self.editable = egg[1] if egg else self.editable, None
            if name:
                self.draft.add(name, "", "pip freeze", editable=True, url=public_url(match["url"]))
            else:
                self.draft.unnamed_editables.append(public_url(match["url"]))
        elif match := _DIRECT.fullmatch(line):
            wheel = _WHEEL.search(unquote(match["url"].partition("?")[0]))
            sha256 = re.search(r"#sha256=([0-9a-f]{64})$", match["url"].lower())
            version, url = wheel["version"] if wheel else "", public_url(match["url"])
            self.draft.add(match["name"], version, "pip freeze", url=url, sha256=sha256 and sha256[1])
        return match is not None

    def _log(self, line: str) -> bool:
        if len(parts := list(filter(None, _LOG_WORDS.split(line)))) > 1:
            return any([self._log(part) for part in parts])  # noqa: C419  Every part must be read.
        if match := re.match(r"Successfully installed ", line, re.I):
            return self._successfully_installed(line[match.end() :], whole=False)
        if match := re.match(r"Successfully uninstalled (\S+)", line, re.I):
            if gone := _DASHED.fullmatch(match[1]):
                self.draft.remove(gone["name"], gone["version"])
        elif match := _SATISFIED.match(line[:2000]) or _CONFLICT.match(line):
            self.draft.add(match["name"], match["version"], LOG)
            if match.groupdict().get("other"):
                self.draft.add(match["other"], match["has"], LOG)
        return match is not None

    def _successfully_installed(self, text: str, *, whole: bool) -> bool:
        """Reads the packages after "Successfully installed", a line that mail and terminals wrap."""
        matches = [_DASHED.fullmatch(word) for word in text.split()]
        if whole and not all(matches):
            return False
        for match in filter(None, takewhile(bool, matches)):
            self.draft.add(match["name"], match["version"], LOG)
        self.wrapped = True
        return True

    def _table_row(self, line: str, *, flattened: bool = False) -> bool:
        if len(line) > 1000:
            return False
        if match := _OUTDATED.fullmatch(line):
            self._add(match["name"], match["version"], "pip list")
        elif match := _ROW.fullmatch(line):
            # "Ticket 4821" is a title, unless it is set in columns.
            if "." not in match["version"] and len(match["gap"]) < 2 and match["gap"] != "\t":
                return False
            place = (match["rest"] or "").split()[:1]
            editable = bool(place) and not re.search(r"(?:site|dist)-packages/?$", place[0], re.I)
            more = {"editable": True, "url": public_url(place[0])} if editable else {}
            if match["name"].lower() in HOST_LABELS and len(match["gap"]) < 2 and not flattened:
                read_host_row(self.draft, match["name"], match["version"])
            else:
                self._add(match["name"], match["version"], "pip list", **more)
        elif match := _TREE_ROW.fullmatch(line):
            self._add(match["name"], match["version"], "dependency tree")
        elif (match := _CONDA.fullmatch(line)) and re.search(r"\d", match["build"]):
            self._conda(match["name"], match["version"], match["build"].lower(), match["channel"] or "")
        elif (match := _DESCRIBED.fullmatch(line)) and _columns(line) in self.columns:
            self._add(match["name"], match["version"], "poetry show")
        else:
            return False
        return True

    def _folders(self, line: str) -> bool:
        """Reads the names of metadata folders, as `ls` and `find` print them."""
        if "-info" not in line.lower() or re.search(r"error|warning|remov|denied", line, re.I):
            return False
        found = list(_METADATA_FOLDER.finditer(line))
        for match in found:
            self._add(match["name"], match["version"], "folder listing")
        return bool(found)

    def _conda(self, name: str, version: str, build: str, channel: str) -> None:
        """Records a conda row, unless it is a C library, whose name means something else on an index."""
        self.draft.formats["conda list"] = None
        if not build and self.draft.spec.component_of(self.draft.name(name)):
            self.draft.add(name, version, "conda list", presumed=True)
        elif build.startswith("pypi_") or channel == "<develop>":
            self.draft.add(name, version, "conda list", editable=channel == "<develop>")
        elif "py" in build and name.lower() not in MACHINE_PARTS and re.fullmatch(NAME, name, re.I):
            cuda = re.search(r"cuda(1\d)\.?(\d)", build)
            tag = f"+cu{cuda[1]}{cuda[2]}" if cuda else "+cpu" if re.search(r"(?:^|_)cpu", build) else ""
            self.draft.add(name, version.partition("+")[0] + tag, "conda list", presumed=True)
        else:
            read_host_row(self.draft, name, version)

    def _add(self, name: str, version: str, kind: str, **more: Any) -> None:
        if name.lower() in MACHINE_PARTS:
            read_host_row(self.draft, name, version)
        else:
            self.draft.add(name, version, kind, **more)

    def _flattened(self, line: str) -> bool:
        """Reads a list that was flattened to one line. A few rows amid other words count as prose."""
        words = re.sub(r"[,;]\s*", " ", line).split()
        runs: list[list[str]] = [[]]
        position = 0
        while position < len(words):
            length = self._row_length(words[position : position + 7])
            if length:
                runs[-1].append(" ".join(words[position : position + length]))
            elif not re.fullmatch(r"[-:]+", words[position]):
                runs.append([])
                if re.fullmatch(r"install|uninstall|requires", words[position], re.I):
                    break
            position += length or 1
        shortest = 2 if len(runs) == 1 else _SHORTEST_RUN
        rows = [row for run in runs if len(run) >= shortest or self._is_logged(run) for row in run]
        for row in rows:
            sign, row = _split_sign(row)
            if not (self._pin(row, sign) or self._url_or_editable(row)):
                self._table_row(row, flattened=row.islower())
        return bool(rows)

    def _is_logged(self, run: list[str]) -> bool:
        return self.position in self.uv_logs and any(row.startswith("+ ") for row in run)

    def _row_length(self, words: list[str]) -> int:
        """How many of these words make the next row."""
        first, second, third, fourth = (*words, "", "", "")[:4]
        if _PIN.fullmatch(first):
            return 1
        if (first in ("+", "-", "~") and _PIN.fullmatch(second)) or (first == "-e" and second):
            return 2
        if second == "@" and "://" in third:
            return 3
        if not re.fullmatch(r"[\w.-]*[a-z][\w.-]*", first[:101], re.I) or not re.match(r"\d+\.\w", second):
            return 0
        if _CONDA_BUILD.fullmatch(third[:80]) and not fourth[:1].isdigit():
            return 3 if not fourth or (len(words) > 4 and words[4][0].isdigit()) else 4
        return 3 if third.startswith("/") else 2
