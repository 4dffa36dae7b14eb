"""Splits a paste that shows several environments: two machines, or one before and after a change."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from builder.tickets.paste.lines import Line
from builder.tickets.paste.model import LOG, Draft, same_release

_WORKS = r"works|working|worked|good|healthy|passing|passes|fine|ok"
_BROKEN = r"broken|fails?|failing|failed|bad|crash\w*|not work\w*|doesn.t work|non-working"
_MACHINE = r"node|machine|host|server|cluster|pod|laptop|workstation|box|prod|production|staging"
_TITLE = re.compile(
    rf"\b(?:{_WORKS}|{_BROKEN}|before|after|old|new|(?:{_MACHINE})[\w-]{{0,20}}|env(?:ironment)? ?[ab\d])\b",
    re.I,
)
_HEADING = re.compile(r"(?:#{1,6} |\*\*|[=-]{2,} ?)[^=]{3,70}[ =]*|[^:=]{3,70}:\**")
_SEQUEL = re.compile(r"\b(?:after|then|now|next|again|same)\b", re.I)
_PROMPT_HOST = re.compile(r"(?:\([\w./-]{1,80}\) ?)?\[?[\w.-]{1,60}@([\w.-]{1,60})[: ]\S{0,200}[$#] ")
_NEW_LISTING = re.compile(
    r"\bpip3? (?:freeze|list)\b|\bconda list\b|check_env$|^package +version|^collecting environment info",
    re.I,
)
# What changes from line to line on one machine: times, process ids, levels, source lines and build steps.
_NOT_A_NAME = re.compile(
    r"[\d/-]*T?\d\d:\d\d:\d\d\S*|\d+[-/]\d+(?:[-/]\d+)?|(?<![\d.])\d+\.\d+(?![\d.])|pid=\d+|#\d+|"
    r"\b(?:debug|info|warn|warning|error)\b|\w+\.py:\d+",
    re.I,
)

Read = Callable[[Sequence[Line]], Draft]


@dataclass
class Section:
    label: str = ""
    lines: list[Line] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    only_logs: bool = False


def is_said_to_work(label: str) -> bool:
    return bool(re.search(rf"\b(?:{_WORKS})\b", label, re.I)) and not _is_said_to_fail(label)


def _is_said_to_fail(label: str) -> bool:
    return bool(re.search(rf"\b(?:{_BROKEN})\b", label, re.I))


def split_environments(lines: list[Line], read: Read) -> list[Section]:
    """Returns one section for each environment, the one that the ticket is about first.

    That one also gets the lines that belong to none, such as the story and the error.
    """
    found = _by_prefix(lines, read) or _by_heading(lines, read)
    if len(found) < 2:
        return [Section(lines=lines)]
    found.reverse()  # Of two that nothing else tells apart, the later is the present state.
    found.sort(key=lambda each: (not _is_said_to_fail(each.label), is_said_to_work(each.label)))
    elsewhere = {line.number for section in found[1:] for line in section.lines}
    found[0].lines = [line for line in lines if line.number not in elsewhere]
    return found


def _with_packages(sections: list[Section], read: Read) -> list[Section]:
    if len(sections) < 2:
        return []
    for section in sections:
        draft = read([line._replace(repeats=()) for line in section.lines])
        section.versions = {name: package.version for name, package in draft.packages.items()}
        section.only_logs = [*draft.formats] == [LOG]
    return [section for section in sections if section.versions]


def _by_prefix(lines: list[Line], read: Read) -> list[Section]:
    """Returns a section for each host or rank whose list differs from the others'."""
    spoken: dict[str, list[Line]] = defaultdict(list)
    for line in lines:
        if name := " ".join(re.findall(r"\w[\w./-]*", _NOT_A_NAME.sub("", line.prefix))):
            spoken[name].append(line)
    sections = _with_packages([Section(name, each) for name, each in spoken.items() if len(each) > 1], read)
    if len({section.only_logs for section in sections}) != 1:
        return []  # An install and then a list are steps of one job.
    distinct: dict[frozenset[tuple[str, str]], Section] = {}
    for section in sections:
        if (alike := distinct.setdefault(frozenset(section.versions.items()), section)) is not section:
            alike.lines += section.lines
    shared = set.intersection(*(set(section.versions) for section in sections))
    return list(distinct.values()) if shared and len(distinct) > 1 else []


def _by_heading(lines: list[Line], read: Read) -> list[Section]:
    sections, host = [Section()], ""
    for line in lines:
        prompt = _PROMPT_HOST.match(line.text)
        if _HEADING.fullmatch(line.text) and _TITLE.search(line.text):
            sections.append(Section(line.text.strip("#*=-: ")))
        elif prompt and prompt[1] != host:
            host = prompt[1]
            heading = sections[-1].label if len(sections[-1].lines) < 3 else ""
            sections.append(Section(heading or host))
        elif _NEW_LISTING.search(line.text[:200]) and len(sections[-1].lines) > 2:
            sections.append(Section(sections[-1].label))
        sections[-1].lines.append(line)
    environments: list[Section] = []
    for section in _with_packages(sections, read):
        if not environments or _is_another(section, environments[-1]):
            environments.append(section)
        else:
            environments[-1].lines += section.lines
            environments[-1].versions |= section.versions
    return environments


def _is_another(section: Section, earlier: Section) -> bool:
    if section.only_logs and (_SEQUEL.search(section.label) or not section.label):
        return False
    shared = section.versions.keys() & earlier.versions.keys()
    differs = not all(same_release(section.versions[name], earlier.versions[name]) for name in shared)
    if section.label and earlier.label and section.label != earlier.label:
        # "The server fails:" and "Packages on the node:" are one machine. Two lists of it share some names.
        opposed = is_said_to_work(section.label) != is_said_to_work(earlier.label)
        return differs or opposed or len(shared) > 1
    return differs and not section.only_logs
