"""Turning new references into edits of one file, where no edit disturbs another image."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from builder.deploy.pins.mentions import CannotEdit, Edits, Mention
from builder.deploy.reader.text import Span
from builder.registry.reference import Reference


def find_obstacles(mentions: Sequence[Mention], wanted: Mapping[Mention, Reference]) -> dict[Mention, str]:
    """Returns why each mention cannot become the wanted image. No digest needs to be known for that."""
    obstacles: dict[Mention, str] = {}
    edits: dict[Mention, Edits] = {}
    for mention, new in wanted.items():
        stand_in = hashlib.sha256(f"{new.full_name}:{new.version}".encode()).hexdigest()
        try:
            edits[mention] = mention.edits(new.pinned(new.digest or f"sha256:{stand_in}"))
        except CannotEdit as error:
            obstacles[mention] = str(error)
    users: defaultdict[Span, list[Mention]] = defaultdict(list)
    for mention in mentions:
        for span in (*mention.spans, *mention.anchors(edits.get(mention, {}))):
            users[span].append(mention)
    while clashing := {
        mention
        for span, group in users.items()
        if len(group) > 1 and len({edits.get(each, {}).get(span) for each in group}) > 1
        for mention in group
        if span in edits.get(mention, {})
    }:
        for mention in clashing:
            del edits[mention]
            obstacles[mention] = "another image shares the part that would change"
    return obstacles


def rewrite(text: str, changes: Mapping[Mention, Reference]) -> str:
    edits = {span: new for mention in changes for span, new in mention.edits(changes[mention]).items()}
    parts, done = [], 0
    for span, new in sorted(edits.items()):
        if span.start >= done:
            parts += [text[done : span.start], new]
            done = span.end
    return "".join([*parts, text[done:]])
