"""What a leaf costs when dense and when factored, in multiply-adds of a large product.

docs/factored-steps.md derives the formulas.
"""

from typing import NamedTuple

from dam_kernels import equations, factored
from dam_kernels.factored import views

THIN_PRODUCT_COST = 1.2  # of one multiply-add against a task's own factors
WEIGHT_COPY_COST = 800  # of taking one element of a task's own through memory, for a step and its derivative

Uses = list[factored.Use]


class Work(NamedTuple):
    """All that one run does with one matrix of a leaf."""

    cut: factored.Cut
    stepping: Uses  # in each step, by all inner losses
    watching: Uses  # after each step
    finally_reading: Uses
    steps: int
    copies: int  # how often dense steps write the matrix
    earlier_rank: int  # of the factors that it came with
    unrolled: bool
    will_fold: bool

    @property
    def sides(self) -> tuple[int, int]:
        return views.size(self.cut.rows), views.size(self.cut.columns)

    @property
    def rank(self) -> int:
        return self.earlier_rank + self.steps * sum(use.rank for use in self.stepping)


def factoring_pays(work: Work) -> bool:
    return _factored_cost(work) < _dense_cost(work)


def _is_product(use: factored.Use) -> bool:
    return isinstance(use.meaning, equations.Product)


def _forming_cost(work: Work, tokens: int, copies: int) -> float:
    """XᵀD, its two derivatives, and the copies."""
    rows, columns = work.sides
    return rows * columns * (3 * tokens + WEIGHT_COPY_COST * copies)


def _tokens(work: Work) -> int:
    return work.steps * sum(use.rank for use in work.stepping if _is_product(use))


def _dense_cost(work: Work) -> float:
    """What dense steps add to the products that both ways need."""
    return _forming_cost(work, _tokens(work) + work.earlier_rank, work.copies + bool(work.earlier_rank))


def _factored_cost(work: Work) -> float:
    """What the corrections add. Each has two derivatives, and an inner loss applies it forward and backward."""

    def corrections(readers: Uses, evaluations: int, steps_seen: int) -> int:
        fresh = sum(
            reader.rank * writer.rank * _width(reader, writer) for reader in readers for writer in work.stepping
        )
        earlier = sum(reader.rank * _width(reader, reader) for reader in readers) * work.earlier_rank
        return steps_seen * fresh + evaluations * earlier

    steps = work.steps
    steps_seen = steps * (steps - 1) // 2 if work.unrolled else steps * (steps - 1)
    cost = 6 * corrections(work.stepping, steps, steps_seen)
    cost += 3 * corrections(work.watching, steps, steps_seen + steps)
    cost += 3 * corrections(work.finally_reading, 1, steps)
    # From one inner step to the next the factors are copied, as a dense step's weights are.
    copied = steps_seen * sum(use.rank * _width(use, use) for use in work.stepping)
    folding = _forming_cost(work, _tokens(work) + work.earlier_rank, 1) if work.will_fold else 0
    return THIN_PRODUCT_COST * cost + WEIGHT_COPY_COST * copied + folding


def _width(reader: factored.Use, writer: factored.Use) -> int:
    """Multiply-adds per token and unit of rank. A one-hot factor is indexed, not multiplied."""
    one_hot = None if _is_product(writer) else writer.sides[0]
    inward, outward = reader.sides
    overlap = views.size(inward) if _is_product(reader) and inward != one_hot else 1
    return overlap + (views.size(outward) if outward != one_hot else 1)
