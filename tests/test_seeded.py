"""Property tests try the same examples, whichever other tests were selected."""

import sys
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

PACKAGE = Path(__file__).parents[1] / "builder"


@settings(max_examples=1)
@given(st.none())
def test_no_later_import_can_change_the_constants_that_hypothesis_draws(_):
    imported = {getattr(module, "__file__", None) for module in list(sys.modules.values())}
    assert settings().derandomize
    assert {path.name for path in PACKAGE.rglob("*.py") if str(path) not in imported} == {"__main__.py"}
