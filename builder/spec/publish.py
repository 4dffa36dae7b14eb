"""How releases are tagged."""

import re
from string import Formatter
from typing import Annotated

from pydantic import AfterValidator

from builder.spec.fields import OneOrMore, Table


def _template(*more: str) -> AfterValidator:
    names = ("stack", "release", "cuda", "cuda_major", "variant", *more)

    def validate(text: str) -> str:
        for _, name, style, conversion in Formatter().parse(text):
            if name is not None and (name not in names or style or conversion):
                known = ", ".join(f"{{{each}}}" for each in names)
                raise ValueError(f"{text!r} has a field that is not one of {known}")
        if not re.fullmatch(r"\w[\w.-]*", text.format_map(dict.fromkeys(names, "x")), re.ASCII):
            raise ValueError(f"{text!r} does not make a tag, which has letters, digits, '_', '.' and '-'")
        return text

    return AfterValidator(validate)


_Templates = OneOrMore[Annotated[str, _template()]]
_NightlyTemplates = OneOrMore[Annotated[str, _template("date", "revision")]]


class Tags(Table):
    fixed: _Templates = ("v{release}-{cuda}{variant}",)
    """Tags that name one image for good. Only --force moves them."""
    moving: _Templates = ()
    """Tags that follow the newest image."""


class NightlyTags(Table):
    fixed: _NightlyTemplates = ("nightly-dev-cu{cuda_major}-{date}-{revision}{variant}",)
    """Tags that name one image for good. Only --force moves them."""
    moving: _NightlyTemplates = ()
    """Tags that follow the newest image."""


class Publish(Table):
    release: Tags = Tags()
    nightly: NightlyTags = NightlyTags()
    """For a release of a supplied wheel, with its --revision."""
    image_keys: OneOrMore[str] = ("image", "container", "container-image")
    """The YAML keys that `pin` reads an image from. Letter case, '-' and '_' do not matter."""
