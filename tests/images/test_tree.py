import fnmatch

from hypothesis import given, settings
from hypothesis import strategies as st

from builder.images.tree import globs

GLOB = st.lists(st.sampled_from(["*/", "*.", "*", "?", "[a/]", "a", "/", "."]), max_size=4).map("".join)


@settings(max_examples=500)
@given(st.lists(GLOB, max_size=4), st.text("a/.\n", max_size=6))
def test_many_globs_match_what_any_one_of_them_does(patterns, path):
    assert bool(globs(patterns).match(path)) == any(fnmatch.fnmatchcase(path, each) for each in patterns)
