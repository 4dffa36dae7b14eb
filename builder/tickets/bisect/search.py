"""The search itself, over numbered changes. It knows nothing of packages or containers.

A binary search finds the first prefix of the changes that fails. Its last change is a culprit, and stays
applied while the changes before it are searched again, until the culprits fail by themselves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["good", "bad", "skip"]
Applied = frozenset[int]

MAX_SKIPS_IN_A_ROW = 16


@dataclass(frozen=True)
class Smallest:
    applied: Applied
    """The smallest set that was seen to fail."""
    culprits: tuple[int, ...]
    """The applied changes that no other change requires."""
    proven: bool
    """Whether it is known to pass without any one of its culprits."""


def search(needs: Sequence[Applied], test: Callable[[Applied], Verdict]) -> Smallest | None:
    """Returns a smallest failing set of changes, or None if not even all of them together were seen to fail.

    `needs[n]` holds all the changes, direct or not, that change n cannot be applied without. Their numbers
    are lower than n. With no change applied, the test is known to pass. No set is tested twice.
    """
    return _Search(needs, test).run() if needs else None


class _TooManySkips(Exception):
    pass


class _Search:
    def __init__(self, needs: Sequence[Applied], test: Callable[[Applied], Verdict]) -> None:
        self._needs, self._test = needs, test
        self._verdicts: dict[Applied, Verdict] = {frozenset(): "good"}
        self._skips_in_a_row = 0

    def run(self) -> Smallest | None:
        try:
            failing = self._narrow(frozenset(range(len(self._needs))))
            while failing and (smaller := self._smaller(failing)):
                failing = self._narrow(smaller)
        except _TooManySkips:
            failing = min(self._seen("bad"), key=len, default=None)
        if failing is None:
            return None
        culprits = self._culprits(failing)
        return Smallest(failing, culprits, all(self._passes(failing - {each}) for each in culprits))

    def _narrow(self, suspects: Applied) -> Applied | None:
        """Returns a failing subset of the suspects, or None if they do not fail. A skip counts as a pass."""
        found: Applied = frozenset()
        candidates = sorted(suspects)
        while not self._fails(found):
            low, high = 0, len(candidates)
            while high - low > 2:
                middle = (low + high) // 2
                low, high = (low, middle) if self._fails(found.union(candidates[:middle])) else (middle, high)
            # One culprit is the usual case. Trying the last two alone both tells them apart and proves it.
            for last in candidates[low:high]:
                if self._fails(alone := found | self._with_needs(last)):
                    return alone
            if not self._fails(found.union(candidates[:high])):
                return None
            if self._fails(found.union(candidates[: high - 1])):
                high -= 1
            found |= self._with_needs(candidates[high - 1])
            candidates = [each for each in candidates[:high] if each not in found]
        return found

    def _smaller(self, failing: Applied) -> Applied | None:
        """Returns a part of the set that fails too. After a skip, `_narrow` may have blamed too much."""
        culprits = self._culprits(failing)
        if len(culprits) == 1 and self._passes(failing - {*culprits}):
            return None
        for culprit in culprits:
            if self._fails(failing - {culprit}):
                return failing - {culprit}
        # Changes that cannot be tested apart may all be innocent.
        rest = failing - {each for each in culprits if self._verdicts[failing - {each}] == "skip"}
        return rest if rest != failing and self._fails(rest) else None

    def _fails(self, applied: Applied) -> bool:
        if applied not in self._verdicts:
            if self._skips_in_a_row == MAX_SKIPS_IN_A_ROW:
                raise _TooManySkips
            self._verdicts[applied] = verdict = self._test(applied)
            self._skips_in_a_row = self._skips_in_a_row + 1 if verdict == "skip" else 0
        return self._verdicts[applied] == "bad"

    def _passes(self, applied: Applied) -> bool:
        """Returns whether the set has passed, alone or as part of a larger one. Runs nothing."""
        return any(applied <= each for each in self._seen("good"))

    def _seen(self, verdict: Verdict) -> list[Applied]:
        return [applied for applied, seen in self._verdicts.items() if seen == verdict]

    def _with_needs(self, change: int) -> Applied:
        return self._needs[change] | {change}

    def _culprits(self, applied: Applied) -> tuple[int, ...]:
        return tuple(sorted(applied.difference(*(self._needs[each] for each in applied))))
