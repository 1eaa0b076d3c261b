"""Which states to keep, so that a run can be walked backwards with the fewest repeated steps (Griewank 1992).

With s states kept, and no step taken more than r times, C(s + r, r) states can be visited last to first. The first
checkpoint cuts them in two: those after it have one place fewer, and those before it one repeat fewer.
"""

import itertools
import math
from collections.abc import Collection


def enough_places(steps: int) -> int:
    """With so many, no step is taken more than twice."""
    return math.isqrt(2 * steps) + 1


def stops(kept: Collection[int], wanted: int, places: int) -> list[int]:
    """The states to keep on the way to `wanted` from the last of those `kept`, none of which lies beyond it."""
    found, at = list[int](), max(kept)
    for free in range(places - len(kept), 0, -1):
        if at == wanted or (at := at + _first_cut(wanted - at + 1, free + 1)) == wanted:
            break
        found.append(at)
    return found


def _first_cut(states: int, places: int) -> int:
    repeats = next(count for count in itertools.count(1) if math.comb(places + count, count) >= states)
    return min(math.comb(places + repeats - 1, repeats - 1), states - math.comb(places + repeats - 2, repeats - 1))


def worth_keeping(found: Collection[int], wanted: int, places: int) -> list[int]:
    """Of the states that a stopped run has left. They may fill all places, and yet end far before the one wanted."""
    kept = sorted(each for each in found if each <= wanted)
    while len(kept) > 1 and places - len(kept) < (wanted - kept[-1]).bit_length():
        kept.pop()
    return kept
