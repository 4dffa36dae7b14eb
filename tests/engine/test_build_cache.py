import pytest

from builder.engine.build_cache import keeps

GIB = 2**30
BY_FREE_SPACE = """\
Driver: docker
GC Policy rule#0:
 All:            false
 Filters:        type==source.local,type==exec.cachemount
 Max Used Space: 512MiB
GC Policy rule#1:
 Keep Duration:  1440h0m0s
 Reserved Space: 1GiB
GC Policy rule#2:
 All:            true
 Reserved Space: 9.5GiB
 Max Used Space: 75GiB
 Min Free Space: 20GiB
"""
BY_SIZE = "GC Policy rule#0:\n All:        true\n Keep Bytes: 20GiB\n"


@pytest.mark.parametrize(
    ("policy", "cached", "free", "kept"),
    [
        (BY_FREE_SPACE, 9, 0, True),
        (BY_FREE_SPACE, 10, 19, False),
        (BY_FREE_SPACE, 10, 20, True),
        (BY_FREE_SPACE, 10, None, False),
        (BY_FREE_SPACE, 76, 500, False),
        (BY_SIZE, 20, None, True),
        (BY_SIZE, 21, 500, False),
        ("Driver: docker\n", 500, 0, True),
    ],
)
def test_what_a_garbage_collector_leaves(policy, cached, free, kept):
    assert keeps(policy, cached * GIB, free and free * GIB) == kept


@pytest.mark.engine
def test_a_real_engines_policy_is_understood(engine):
    policy = engine.inspect_builder(None)
    assert keeps(policy, 2**20, 0) and not keeps(policy, 2**60, 0)
