"""The search, against made-up faults. It needs no engine."""

import math
import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from builder.tickets.bisect.search import MAX_SKIPS_IN_A_ROW, search


class Fault:
    """Fails when all of any one of `causes` is applied. Every set that it is asked about must be whole."""

    def __init__(self, needs, *causes, skips=lambda applied: False):
        self.needs, self.causes, self.skips, self.asked = needs, causes, skips, []

    def fails(self, applied):
        return any({*cause} <= applied for cause in self.causes)

    def __call__(self, applied):
        assert applied and applied not in self.asked
        assert all(self.needs[each] <= applied for each in applied)
        self.asked.append(applied)
        return "skip" if self.skips(applied) else "bad" if self.fails(applied) else "good"

    def search(self):
        return search(self.needs, self)

    @property
    def runs(self):
        return len(self.asked) + 2  # Both ends are confirmed first.


def free(count):
    return [frozenset()] * count


def tangled(count, rng):
    needs = []
    for number in range(count):
        direct = rng.sample(range(number), min(number, rng.choice([0, 0, 1, 2])))
        needs.append(frozenset(direct).union(*(needs[each] for each in direct)))
    return needs


@given(st.integers(1, 400), st.integers(0, 2**32))
@example(272, 272)
def test_one_culprit_takes_log2_n_runs_and_the_ends_and_one_more_or_two_if_it_needs_its_neighbour(
    count, seed
):
    rng = random.Random(seed)
    needs, culprit = tangled(count, rng), rng.randrange(count)
    fault = Fault(needs, [culprit])
    found = fault.search()
    assert (found.culprits, found.applied, found.proven) == ((culprit,), needs[culprit] | {culprit}, True)
    assert fault.runs <= math.ceil(math.log2(count)) + 3 + (culprit - 1 in needs[culprit])


@pytest.mark.parametrize("count", [2, 7, 64, 200])
def test_on_average_one_culprit_takes_less_than_a_run_over_log2_n_plus_2(count):
    faults = [Fault(free(count), [culprit]) for culprit in range(count)]
    assert [fault.search().culprits for fault in faults] == [(culprit,) for culprit in range(count)]
    assert sum(fault.runs for fault in faults) / count < math.log2(count) + 2.75


@given(st.integers(3, 200), st.integers(2, 3), st.integers(0, 2**32))
def test_a_fault_that_needs_several_changes_takes_a_binary_search_for_each(count, size, seed):
    cause = sorted(random.Random(seed).sample(range(count), size))
    fault = Fault(free(count), cause)
    found = fault.search()
    assert (found.culprits, found.proven) == (tuple(cause), True)
    assert fault.runs <= size * (math.ceil(math.log2(count)) + 5)


@given(st.integers(3, 60), st.sampled_from([0, 0.1, 0.3]), st.integers(0, 2**32))
def test_whatever_is_skipped_the_answer_fails_and_a_proven_one_has_nothing_to_spare(count, share, seed):
    rng = random.Random(seed)
    causes = [rng.sample(range(count), rng.randint(1, 3)) for _ in range(rng.randint(1, 3))]
    fault = Fault(tangled(count, rng), *causes, skips=lambda s: len(s) < count and rng.random() < share)
    found = fault.search()
    assert fault.fails(found.applied) and found.applied in fault.asked
    assert found.proven or share
    assert not (found.proven and any(fault.fails(found.applied - {each}) for each in found.culprits))


@pytest.mark.parametrize("culprit", range(1, 32, 3))
def test_two_changes_that_cannot_be_tested_apart_are_not_blamed(culprit):
    fault = Fault(free(32), [culprit], skips=lambda applied: (5 in applied) != (26 in applied))
    found = fault.search()
    assert (found.applied, found.proven) == ({culprit}, True)


def test_a_culprit_that_cannot_be_tested_without_another_change_is_not_proven():
    found = Fault(free(16), [3], skips=lambda applied: (3 in applied) != (9 in applied)).search()
    assert (found.culprits, found.proven) == ((3, 9), False)


def test_changes_that_all_pass_are_not_searched_twice():
    fault = Fault(free(128))
    assert fault.search() is None
    assert frozenset(range(128)) in fault.asked and fault.runs <= 7 + 4


def test_a_command_that_skips_nearly_everything_is_given_up_on():
    fault = Fault(free(100), [3], skips=lambda applied: len(applied) < 100)
    found = fault.search()
    assert (len(found.applied), found.proven) == (100, False)
    assert len(fault.asked) <= 10 + MAX_SKIPS_IN_A_ROW
    assert Fault(free(100), [3], skips=lambda _: True).search() is None
