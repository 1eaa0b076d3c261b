"""The Revolve schedule (Griewank 1992): which states to keep, so that a backward sweep repeats the fewest steps.

With s checkpoint slots and no step taken more than r times, C(s + r, r) states can be visited in reverse order. The
first checkpoint splits the problem in two: the states after it have s - 1 slots, and those before it r - 1 repeats.
"""

import itertools
import math


def checkpoints(start: int, wanted: int, free_slots: int) -> list[int]:
    """The steps at which to checkpoint while replaying from the checkpoint `start` to the state `wanted`."""
    found, at = list[int](), start
    for free in range(free_slots, 0, -1):
        if at == wanted or (at := at + _first_split(wanted - at + 1, free + 1)) == wanted:
            break
        found.append(at)
    return found


def _first_split(states: int, slots: int) -> int:
    repeats = next(count for count in itertools.count(1) if math.comb(slots + count, count) >= states)
    return min(math.comb(slots + repeats - 1, repeats - 1), states - math.comb(slots + repeats - 2, repeats - 1))
