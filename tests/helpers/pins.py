"""Files with marks that say what `pin` must make of them: «old→new» is an edit, «image» gains a digest."""

import re
from pathlib import Path

from builder.deploy.pins.image_files import ImageFile, find_images, rewrite
from builder.deploy.pins.pin import plan_bump, plan_moves, plan_pins
from builder.deploy.reader.images import LeftAlone
from builder.registry.reference import Reference

DIGEST = "sha256:" + "ab" * 32
KEYS = ["image", "container", "container-image"]


def before(marked):
    return re.sub(r"«([^»→]*)[^»]*»", r"\1", marked).replace("DIGEST", DIGEST)


def after(marked):
    edited = re.sub(r"«[^»→]*→([^»]*)»", r"\1", marked)
    return re.sub(r"«([^»]*)»", r"\1@DIGEST", edited).replace("DIGEST", DIGEST)


def read(name, text):
    return ImageFile(Path(name), b"", text, tuple(find_images(Path(name), text, KEYS)))


def edited(text, wanted):
    edits = (mention.edits(new.pinned(DIGEST)) for mention, new in wanted.items())
    return rewrite(text, {span: new for each in edits for span, new in each.items()})


def pinned(name, text):
    wanted, _ = plan_pins(read(name, text))
    return edited(text, wanted)


def unpinned(name, text):
    """Returns the reason for each image that would still fail a check after pinning."""
    file = read(name, text)
    left = [each.reason for each in file.found if isinstance(each, LeftAlone) and each.kind != "exempt"]
    return [*left, *plan_pins(file)[1].values()]


def assert_pins(name, marked):
    assert pinned(name, before(marked)) == after(marked)
    assert pinned(name, after(marked)) == after(marked)
    assert unpinned(name, before(marked)) == unpinned(name, after(marked)) == []
    assert all(mention.reference.digest == DIGEST for mention in read(name, after(marked)).mentions)


def assert_refuses(name, text, reason):
    assert pinned(name, text) == text
    reasons = unpinned(name, text)
    assert reasons and all(reason in each for each in reasons), reasons


def assert_bumps(name, marked, old, new):
    to, text = Reference.parse(new), before(marked)
    file = read(name, text)
    wanted, obstacles = plan_bump(file, plan_moves([file], to, Reference.parse(old), lambda _: ["1"]))
    assert not obstacles
    assert edited(text, dict.fromkeys(wanted, to)) == after(marked)
    assert to.full_name in [mention.reference.full_name for mention in read(name, after(marked)).mentions]
