"""Whatever surrounds a reference, `pin` leaves it as it is."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from builder.errors import BadInput
from tests.helpers.pin_samples import SAMPLES
from tests.helpers.pins import DIGEST, after, assert_pins, before, pinned, read

REMARKS = st.text(
    st.characters(
        categories=["L", "N", "S", "Zs"], include_characters="#:'\"&*\t", exclude_characters="→\xa0"
    ),
    max_size=12,
)
ENTRIES = st.tuples(
    st.sampled_from(["image", '"image"', "container", "container_image", "other", "image_size"]),
    st.sampled_from(["app:1", "team/app:v1.2", "r.example:5000/a/b:c", "r.example#a/b:1"]),
    st.sampled_from(["{}", "'{}'", '"{}"', "&a{n} {}", "!!str {}", "\n    {}"]),
    st.sampled_from(["- {}: {}", "- {{ {}: {} }}", "-\n  {}:   {}", "- n: 1\n  {}: {}"]),
    REMARKS,
    st.sampled_from(["\n", "\r\n", "\n\n", "\n---\n"]),
)


@given(st.lists(ENTRIES, max_size=8))
def test_any_layout_keeps_every_other_byte_and_its_meaning(entries):
    marked, expected = "", []
    for n, (key, image, style, layout, remark, end) in enumerate(entries):
        holds_image = key not in ("other", "image_size")
        value = style.format(f"«{image}»" if holds_image else image, n=n)
        marked += f"{layout.format(key, value)} # {remark}{end}"
        expected.append(image + f"@{DIGEST}" * holds_image)
    assert pinned("recipe.yaml", before(marked)) == after(marked)
    result = after(marked).replace("\t", " ")
    assert [[*item.values()][-1] for items in yaml.safe_load_all(result) for item in items or ()] == expected


@given(st.sampled_from(SAMPLES), st.lists(REMARKS, max_size=3), st.sampled_from(["\n", "\r\n"]), st.data())
def test_every_format_keeps_its_comments_and_line_ends(sample, remarks, newline, data):
    name, marked = sample
    lines = [f"# {remark} app:1\n" for remark in remarks]
    cut = data.draw(st.integers(0, len(lines))) * (not marked.startswith("# escape"))
    marked = "".join([*lines[:cut], marked, "\n" * data.draw(st.integers(1, 3)), *lines[cut:]])
    assert_pins(name, marked.replace("\n", newline))


@given(st.sampled_from(SAMPLES), st.data())
def test_a_damaged_file_gives_a_message_or_gains_digests_once(sample, data):
    name, text = sample[0], before(sample[1])
    at = data.draw(st.integers(0, len(text)))
    text = text[:at] + data.draw(st.text("{}[]:#&*'\"$\\\n\r \ufeffé", max_size=3)) + text[at + 2 :]
    try:
        result = pinned(name, text)
    except BadInput:
        return
    assert pinned(name, result) == result
    if not any(each in text for each in ("apptainer", "~", "*t")):  # A digest takes the place of these.
        remaining = iter(result)
        assert all(character in remaining for character in text)


def test_aliases_and_variables_are_not_expanded_without_limit():
    laughs = "a0: &a0 {image: app:1}\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(99))
    assert len(read("a.yaml", laughs).found) == 1
    doubling = "V0=a\n" + "".join(f"V{n + 1}=$V{n}$V{n}$V{n}$V{n}\n" for n in range(99))
    assert not read("a.sh", f"{doubling}docker pull $V99:1").mentions
    with pytest.raises(BadInput, match="limit of 200 levels"):
        read("a.yaml", "[" * 300 + "]" * 300)
