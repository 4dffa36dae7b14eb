"""From a customer's text to an inventory. A missing row means "not shown", never "not installed"."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from builder.errors import BadInput
from builder.inventory.builds import framework_name
from builder.inventory.harmless import shareable_variables
from builder.inventory.model import Inventory
from builder.spec.model import Spec
from builder.tickets.paste.documents import read_documents
from builder.tickets.paste.host import HostReader, read_hints, split_report
from builder.tickets.paste.lines import Line, clean_lines, split_line
from builder.tickets.paste.mail import plain_text
from builder.tickets.paste.model import TITLES, Draft, Paste
from builder.tickets.paste.rows import RowReader
from builder.tickets.paste.sections import Section, split_environments

MAX_PASTE_BYTES = 8 * 2**20

_PROMPT = re.compile(r"(?:\([\w./-]{1,80}\) ?)?(?:[\w.-]{1,60}@\S{1,200}?)?[$#%\u276f] |PS \S{1,200}> ")
_COMMAND = re.compile(
    r"(?:!|RUN )?(?:sudo |\S{0,99}python[\d.]* -m |uv )?"
    r"(?:pip3?|conda|docker|(?<=-m )\w+(?:\.\w+)+|\w+\.\w+_env)"
    r"(?: (?!v?\d)[a-z-]|$)",
    re.I,
)
_BEFORE_OUTPUT = re.compile(r"\b(?:freeze|list)\b|(?= Successfully installed | Requirement already )", re.I)
# uv lists what it would change in the same form as what it did change.
_DRY_RUN = re.compile(
    r"\bWould (?:download|install|uninstall) \d+ packages?(?:\s+[-+~] \S+(?: \(from \S+\)| @ \S+)?)*", re.I
)
# Lines that the tools print and that say nothing about what is installed.
_NOISE = re.compile(
    r"[\W_]*$|#|--[a-z]|\[notice\]|[━╸╺ ]*[\d.]+/[\d.]+ [kMG]B|"
    r"(?:Collecting|Downloading|Downloaded|Using|Obtaining|Processing|Looking in|Installing|"
    r"Building|Built|Preparing|Prepared|Getting|Created wheel|Stored in|Attempting uninstall|"
    r"Found existing|Uninstalling|Successfully built|Resolved|Installed|Uninstalled|Audited|Checked|"
    r"Bytecode compiled|pip's dependency resolver|Running pip as)\b|"
    r"\[(?:pip3?|conda)\] (?:Could not collect|No relevant packages)|"
    r"(?:channels|dependencies|- pip):$|prefix: /|- (?:conda-forge|defaults|nvidia|pytorch|pip)$",
    re.I,
)
_REPORT_NOISE = re.compile(
    r"[\w ()/,.-]{1,60}:(?:\s|$)|(?:GPU|NIC)\d+\s|(?:X|SYS|NODE|PHB|PXB|PIX|NV#) +=|/\S+\.so[\d.]*$|"
    r"[\w /]{1,30} (?:Info|Environment|Variables)$|Environment Variables|Versions of relevant libraries|"
    r"\S+\.py:\d+: \w+Warning|warnings\.warn\(",
    re.I,
)


def read_paste(text: str, source: str, spec: Spec) -> Paste:
    """Returns the paste, or raises BadInput if it describes no environment."""
    paste = parse_paste(text, source, spec)
    if paste.is_empty:
        raise empty_paste(paste)
    return paste


def empty_paste(paste: Paste) -> BadInput:
    ask = "ask for the output of `python -m pip freeze`, or of the script from `gpubake collect`"
    return BadInput(
        f"{paste.inventory.source} holds no package list, environment report or image description",
        details=[f"{len(paste.unread)} lines were not understood"] if paste.unread else [],
        ways_out=["save it as UTF-8 text" if any("\0" in line.text for line in paste.lines) else ask],
    )


def parse_paste(text: str, source: str, spec: Spec) -> Paste:
    """Returns the environment that the text is about, with any other that it shows under `others`."""
    plain = plain_text(text)
    sections = split_environments(clean_lines(plain), lambda lines: _read_lines(lines, source, spec))
    first, *others = (_to_paste(_read_lines(each.lines, source, spec), each, source) for each in sections)
    decoded = ("this is a mail or a web page, and line numbers count in its plain text",) * (plain != text)
    return replace(first, others=tuple(others), guesses=(*decoded, *first.guesses))


def _read_lines(lines: Sequence[Line], source: str, spec: Spec) -> Draft:
    draft = Draft(spec)
    text = _DRY_RUN.sub(lambda match: "\n" * match[0].count("\n"), "\n".join(line.text for line in lines))
    texts = read_documents(draft, text, source).split("\n")
    rows, host = RowReader(draft, texts), HostReader(draft)
    for position, (line, text) in enumerate(zip(lines, texts, strict=False)):
        draft.line, rows.position = line.number, position
        read_hints(draft, text)
        for piece in chain.from_iterable(map(split_report, split_line(text))):
            if not _read(piece, rows, host):
                draft.unread.setdefault(line.number, []).append(piece)
        if line.number in draft.unread:
            draft.unread |= dict.fromkeys(line.repeats, draft.unread[line.number])
    return draft


def _read(line: str, rows: RowReader, host: HostReader) -> bool:
    prompt = _PROMPT.match(line)
    if _COMMAND.match(line, prompt.end() if prompt else 0):
        # A command says what was asked for. Its output may follow on the same line, if that was flattened.
        if listing := _BEFORE_OUTPUT.search(line):
            rows.read(line[listing.end() :].strip())
        return True
    if re.match(r"$|#(?! Editable| packages in)|Would install", line, re.I):
        return True
    return host.read(line) or rows.read(line) or bool(_NOISE.match(line))


def _to_paste(draft: Draft, section: Section, source: str) -> Paste:
    gpu = draft.spec.gpus.get(draft.facts.get("gpu", ""))
    if gpu and len(gpu.arch) == 1:
        draft.hint("arch", gpu.arch[0], f"the {draft.facts['gpu'].upper()}")
    if framework_name(draft.spec) in draft.packages:
        draft.hints.pop("cuda", None)  # Its wheel brings its own CUDA, whatever the base has.
    hints = {key: hint for key, hint in draft.hints.items() if key not in draft.facts}
    env, hidden = shareable_variables(draft.env)
    inventory = Inventory(
        source=source,
        kind="paste",
        packages=dict(sorted(draft.packages.items())),
        complete=draft.complete,
        absent=frozenset(draft.absent),
        env=env,
        hidden=draft.hidden | hidden,
        **draft.facts,
        **{key: value for key, (value, _) in hints.items()},
    )
    in_report = "environment report" in draft.formats or "pip show" in draft.formats
    noise = {n for n, rest in draft.unread.items() if in_report and all(map(_REPORT_NOISE.match, rest))}
    return Paste(
        inventory=inventory,
        formats=tuple(draft.formats),
        unread=tuple(sorted(draft.unread.keys() - noise)),
        guesses=tuple(f"{TITLES[k]} is {v}, from {why}" for k, (v, why) in hints.items() if k in TITLES),
        repeated={name: tuple(versions) for name, versions in draft.repeated.items()},
        unnamed_editables=tuple(draft.unnamed_editables),
        images=tuple(sorted(dict.fromkeys(draft.images), key=lambda reference: "@" not in reference)),
        fingerprints=draft.fingerprints,
        is_empty=not (draft.packages or draft.absent or draft.facts or draft.images or draft.complete),
        label=section.label,
        lines=tuple(section.lines),
        shown_at=draft.shown_at,
    )
