"""Taking off what mail, chat, Markdown and logs put around a line."""

import html
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# A terminal's sequences, also as editors and web pages show their escape character.
_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|\u241b|\ufffd|\\(?:x1b|033|u001b))(?:\[[0-9;:?]{0,30}[A-Za-z]|\([AB0])|"
    r"\x1b\][^\x07\x1b]{0,999}(?:\x07|\x1b\\)|\x1b[=>78]|\[\d{1,2}(?:;\d{1,3}){0,5}m|[\u200b-\u200d\ufeff\x0f]",
    re.IGNORECASE,
)
_BRANCH = re.compile(r"^[│|\s]{0,200}(?:[├└][─┬]{1,3}|[|`+]--) (?=[a-z])", re.IGNORECASE)
_INNER_BREAKS = re.compile(r"<br ?/?>|(?:\\r)?\\n", re.IGNORECASE)
_TAGS = re.compile(
    r"</?(?:details|summary|pre|code|p|b|div|span)\b[^<>]{0,200}>|\{(?:code|noformat)[^{}]{0,20}\}"
)
_FENCE = re.compile(
    r"^(?:```|~~~)[`~]*[\w-]*$|```(?:(?:text|bash|sh|shell|console|json|txt)\b)?", re.IGNORECASE
)
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_LEVEL = r"(?:DEBUG|INFO|WARN|WARNING|ERROR)"
_PREFIXES = (
    r">",  # mail and Markdown
    rf"\w{{3}} +\d\d? {_TIME} \S+ \S+:\s",  # syslog
    rf"(?:\d{{4}}[-/])?\d\d[-/]\d\d[T ]{_TIME}(?:Z|[+-]\d\d:?\d\d)?(?: std(?:out|err) [FP])?:?(?:\s|$)",
    rf"{_TIME}(?:\s|$)",
    r"#\d{1,4} \d{1,6}\.\d{1,3}(?:\s|$)",  # BuildKit
    r"\[(?!pip3?\]|conda\]|notice\])[^\[\]{}\"]{1,120}\]:?(?:\s|$)",  # [2025-01-02 03:04:05 TP0], [pod/a/b]
    r"\([\w-]{1,40} pid=\d{1,9}[^()]{0,40}\)\s",
    rf"(?:- )?(?-i:{_LEVEL})(?::[\w.]{{1,60}}:| -(?=\s)|:?(?=\s|$))",
    # Compose, and not a table's first cell. A whole row of a table, with both its borders, may follow.
    r"[\w.-]{1,60} {1,40}\|(?:$| (?!\s*(?:[\d:-]\S*|version)$)(?=[^|]*$|Python:|\|[^|]*\|.*\|$))",
    r"\d{1,5}(?::\s|[.)]\s|\t| {2}|:(?=[A-Za-z]))",  # srun, numbered lists, grep -n
)
_PREFIX = re.compile(rf"(?:\s*(?:{'|'.join(_PREFIXES)})){{1,12}}", re.IGNORECASE)

# What the reports print about the machine. A report flattened to one line is cut before each of these.
_LABELS = (
    r"Python(?: version| platform)?|OS|(?:CPU )?Architecture|NVCC|CUDA_HOME|(?:Is )?\w{1,9} available",
    r"GPU [\d,]{1,99}(?: Compute Capability)?|GPU models and configuration|(?:CUDA |Nvidia )?Driver Version",
    r"\w{1,9} (?:runtime )?version|\w{1,9} used to build PyTorch|PyTorch|Is debug build",
    r"CUDA_MODULE_LOADING set to|\w{1,9} Topology|Hypervisor vendor|ulimit soft",
)
LABEL = re.compile(rf"(?<!\S)(?:\[(?:pip3?|conda)\]|(?:{'|'.join(_LABELS)}) {{0,40}}:)", re.I)

_LONGEST = 200
_MOST_TOKENS = 12
_TOKEN = re.compile(r"\S+?(?:\s+|\]:(?=\S)|[\]:|>](?=[^\s\d:|>\]/]))")
_VARYING = re.compile(r"(?<![a-z])[0-9a-f]*\d[0-9a-f]*|\d+")
# A bare word may be the start of a sentence, so it is a prefix only before several lines of output.
_PREFIX_END = re.compile(r"(?:\d\S*|[]:|>)])\s*$|\t$")
_NOT_A_PREFIX = re.compile(r"==|, |\b(?:requires|depends|would|install|skipping)\b(?![^\t]*\t)", re.I)
_VERB = re.compile(r"\b(?:\w+ing|\w+ed|built|add|try|use|with|and|is|has|of|to|for)\s*$", re.I)

_ROW = re.compile(
    r"(?:[-+~] |\[(?:pip3?|conda)\] |[│├└─| ]{1,99})?(?P<name>[a-z][\w.-]{0,99})"
    r"(?:==\d| @ \S+$|-\d\S*\.dist-info|:? +(?:\| +)?v?\d+\.\S+(?:$| {2}| [/|]| +\S*_\d))",
    re.I,
)
_OUTPUT = re.compile(
    r"package +version|successfully (?:un)?installed |requirement already|collecting |would (?:un)?install|"
    r"(?:un)?installed \d+ package|\"\w+\": |file \"|traceback |[\w.]{0,80}(?:error|exception):|name: \S+$",
    re.I,
)

# A long log is thinned. A line's shape is its text without digits, decimal or hexadecimal.
_LONG_LOG, _KEPT_OF_A_SHAPE, _KEPT_BEFORE_ERROR = 2000, 20, 100
_DIGITS = b"0123456789abcdef"
_ERROR_WORD = re.compile(r"Error|Exception|ERROR|error:|fatal")
_QUOTED = re.compile(rb"'(?<=[= ]')[^']{20,}'")  # Such as a request's prompt.
_LISTING = re.compile(
    r"==\d| @ |install|satisfied|-info|\"version\"|^\s*\"|^\W*$|"
    r"[a-z]\w*(?:[ |]+\d+\.\d|: +\d+\.\d+\.\d)\S*[ |]*$",
    re.I,
)


class Line(NamedTuple):
    number: int
    prefix: str
    """What a mail program or a logger put before it."""
    text: str
    repeats: Sequence[int] = ()
    """The numbers of the later lines that differ from it only in their numbers, and are not read again."""


def clean_lines(text: str) -> list[Line]:
    """Returns each line of the paste without quoting, log prefixes, HTML and terminal escapes."""
    lines = [_cut(line._replace(text=_without_markup(line.text)), 0) for line in _thinned(text)]
    lengths = _prefix_lengths([line.text for line in lines])
    return [_cut(line, length) if length else line for line, length in zip(lines, lengths, strict=True)]


def _thinned(text: str) -> list[Line]:
    """Returns the lines, without a long log's repeats. Rows of lists stay, and the lines before an error."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    texts = text.split("\n")
    if len(texts) < _LONG_LOG:
        return [Line(number, "", each) for number, each in enumerate(texts, 1)]
    alike: dict[bytes, list[int]] = defaultdict(list)
    for number, shape in enumerate(text.encode(errors="replace").translate(None, _DIGITS).split(b"\n"), 1):
        is_quoting = b"'" in shape and not _ERROR_WORD.search(texts[number - 1])
        alike[_QUOTED.sub(b"", shape) if is_quoting else shape].append(number)
    kept, repeats = set[int](), {}
    for numbers in alike.values():
        for error in numbers[:3] if _ERROR_WORD.search(texts[numbers[0] - 1]) else ():
            kept.update(range(max(1, error - _KEPT_BEFORE_ERROR), error))
    for numbers in alike.values():
        if len(numbers) > _KEPT_OF_A_SHAPE and not _LISTING.search(texts[numbers[0] - 1][-300:]):
            later = numbers[_KEPT_OF_A_SHAPE:-1]
            repeats[numbers[_KEPT_OF_A_SHAPE - 1]] = [number for number in later if number not in kept]
            kept.update(numbers[:_KEPT_OF_A_SHAPE], numbers[-1:])
        else:
            kept.update(numbers)
    return [Line(number, "", texts[number - 1], repeats.get(number, ())) for number in sorted(kept)]


def _cut(line: Line, start: int) -> Line:
    """Moves the first `start` characters, and any well-known prefix after them, to the line's prefix."""
    known = _PREFIX.match(line.text, start)
    end = known.end() if known else start
    text = _FENCE.sub("", line.text[end:].strip()).strip()
    return Line(line.number, line.prefix + line.text[:end], text, line.repeats)


def _prefix_lengths(lines: Sequence[str]) -> list[int]:
    """Returns how many characters of each line are a prefix.

    A prefix has the same shape on several lines, numbers aside, and hides some tool's output on one of them.
    """
    cuts = [[] if _is_output(line) else list(_cuts(line)) for line in lines]
    counts = Counter(shape for each in cuts for _, shape in each)
    revealed: dict[str, set[str]] = defaultdict(set)
    for line, each in zip(lines, cuts, strict=True):
        for end, shape in each:
            if counts[shape] > 1 and _is_output(rest := line[end:]):
                revealed[shape].add(row["name"] if (row := _ROW.match(rest)) else f" {rest[:20]}")
                if _PREFIX_END.search(shape):
                    break
    # One name over and over is a measurement, as in "step 3 loss: 0.25".
    shapes = {
        shape
        for shape, hidden in revealed.items()
        if len(hidden) > 2 or (_PREFIX_END.search(shape) and (len(hidden) > 1 or min(hidden)[0] == " "))
    }
    return [next((end for end, shape in each if shape in shapes), 0) for each in cuts]


def _is_output(text: str) -> bool:
    return bool(_ROW.match(text) or _OUTPUT.match(text) or LABEL.match(text))


def _cuts(line: str) -> Iterator[tuple[int, str]]:
    """Yields each place where a prefix could end, with that prefix's shape."""
    head, end, shape = line[:_LONGEST] + " ", 0, ""
    for _ in range(_MOST_TOKENS):
        if not (token := _TOKEN.match(head, end)):
            return
        end, shape = token.end(), f"{shape} {_VARYING.sub('0', token[0].rstrip(' '))}"
        if not (_VERB.search(token[0]) or _NOT_A_PREFIX.search(head, 0, end)):
            yield end, shape


def _without_markup(line: str) -> str:
    line = _ESCAPES.sub("", line).replace("\xa0", " ").strip()
    if re.search(r"&(?:gt|lt|quot|nbsp|#\d{2,4});", line):
        line = re.sub(r"&#?\w{2,4};", lambda entity: html.unescape(entity[0]), line).replace("\xa0", " ")
    return _TAGS.sub("", line)


def split_line(line: str) -> list[str]:
    """Returns a line without Markdown's marks, split at spelled-out line breaks such as `<br>`."""
    line = _BRANCH.sub("", line)
    line = re.sub(r"`|\*\*|\\(?=[_*+|\[\].-])", "", line)
    return [_plain(piece) for piece in _INNER_BREAKS.split(line)]


def _plain(piece: str) -> str:
    piece = re.sub(r"^[*•] ", "", piece.strip())
    if len(re.findall(r"[|│┃]", piece)) > 1 or re.fullmatch(r"\S+ *\| *\S+", piece):
        piece = re.sub(r"[|│┃]", "  ", piece)
    return piece.replace('"', "").strip().strip("',;").strip()
