"""What a matrix costs when dense and when factored, in multiply-adds of a large product.

docs/reference/fast-path.md has the formulas. `experiments.speed.fit_costs` measures a device's prices.
"""

import functools
import json
import math
from importlib import resources
from typing import NamedTuple

import jax

from dam_jax.meta.engine import targets
from dam_kernels import low_rank
from dam_kernels.jaxprs import equations
from dam_kernels.low_rank import views

Uses = list[low_rank.Use]


class UnitCosts(NamedTuple):
    thin_product: float  # of one multiply-add against a task's own factors
    copy: float  # of writing one element of a task's own matrix, in a step and its derivative
    read: float  # of only reading one element of a task's own, likewise
    patches: bool  # whether convolutions are faster as products


# For prices from a data sheet: a thin product is taken to fill half of the matrix units, and a step with its derivative
# to move a float32 element twelve times if it writes it, and six times if it only reads it.
_LOW_RANK_MATMUL, _BYTES_OF_A_COPY, _BYTES_OF_A_READ = 2.0, 48, 24


@functools.cache
def _measured() -> dict[str, UnitCosts]:
    stored = json.loads(resources.files(__package__).joinpath("prices.json").read_bytes())
    return {name: UnitCosts(**each) for name, each in stored.items()}


def unit_costs() -> UnitCosts:
    """The target's, as measured, or else as its data sheet implies at the present precision."""
    target = targets.current_target()
    if target.name in _measured():
        return _measured()[target.name]
    for_a_byte = target.peaks[targets.level(jax.default_matmul_precision.value)] / 2 / target.bandwidth
    return UnitCosts(_LOW_RANK_MATMUL, _BYTES_OF_A_COPY * for_a_byte, _BYTES_OF_A_READ * for_a_byte, patches=False)


class Work(NamedTuple):
    """All that one run does with one matrix of a leaf."""

    cut: low_rank.Cut
    inner_uses: Uses  # in each step, by all inner losses
    step_query_uses: Uses  # after each step
    final_uses: Uses
    steps: int
    copies: int  # how often dense steps write the matrix
    earlier_rank: int  # of the factors that it came with
    will_materialise: bool

    @property
    def sides(self) -> tuple[int, int]:
        return views.size(self.cut.rows), views.size(self.cut.columns)

    @property
    def layers(self) -> int:
        return math.prod(map(views.size, self.cut.layers))

    @property
    def step_rank(self) -> int:
        return sum(use.rank for use in self.inner_uses)

    @property
    def factor_elements(self) -> int:
        """That one step adds."""
        return sum(use.rank * _width(use, use) for use in self.inner_uses)


def dense(work: Work, costs: UnitCosts) -> float:
    """What dense steps add to the products that both ways need."""
    return _materialising(work, costs, work.steps, work.copies + bool(work.earlier_rank))


def kept_as_factors(work: Work, costs: UnitCosts, parts: int) -> float:
    """What the corrections add, if the steps are compiled in so many parts. A part pays for its final rank."""
    steps = work.steps
    # A kernel's dense step is several times cheaper than the price of a copy says, so it is judged by size alone.
    is_kernel = any(isinstance(use.meaning, equations.Matmul) and use.meaning.is_im2col for use in work.inner_uses)
    if costs.patches and is_kernel and steps * work.factor_elements > math.prod(work.sides):
        return math.inf
    # Over all steps, the earlier steps whose factors each reads. A part of one step reads only what has been written.
    seen = steps * (steps - 1) / 2 if parts >= steps else steps * steps * (parts + 1) / (2 * parts)

    def corrections(readers: Uses, evaluations: int, steps_seen: float) -> float:
        fresh = sum(
            reader.rank * writer.rank * _width(reader, writer) for reader in readers for writer in work.inner_uses
        )
        earlier = sum(reader.rank * _width(reader, reader) for reader in readers) * work.earlier_rank
        return steps_seen * fresh + evaluations * earlier

    # Each correction has two derivatives, and an inner loss applies it forward and backward.
    matmuls = 6 * corrections(work.inner_uses, steps, seen)
    matmuls += 3 * corrections(work.step_query_uses, steps, seen + steps)
    matmuls += 3 * corrections(work.final_uses, 1, steps)
    materialising = _materialising(work, costs, steps, 1) if work.will_materialise else 0
    # On a CPU a scan over layers stays, and copies each layer's factors into a stack and out of it.
    stacking = costs.copy * steps * work.factor_elements if work.layers > 1 and targets.current_target().is_cpu else 0
    return costs.thin_product * matmuls + costs.read * seen * work.factor_elements + materialising + stacking


def materialised_every(work: Work, costs: UnitCosts, steps: int) -> float:
    """Likewise, if the factors are added into a matrix of the task's own after every so many steps."""
    chunk = work._replace(steps=steps, final_uses=[], earlier_rank=0, will_materialise=True)
    reading = costs.read * math.prod(work.sides) * work.steps / 2  # half: no cotangent is added at each step
    return work.steps / steps * kept_as_factors(chunk, costs, parts=1) + reading


def _materialising(work: Work, costs: UnitCosts, steps: int, copies: int) -> float:
    """XᵀD, its two derivatives, and the copies."""
    tokens = steps * sum(use.rank for use in work.inner_uses if _is_matmul(use)) + work.earlier_rank
    return math.prod(work.sides) * (3 * tokens + costs.copy * copies)


def _is_matmul(use: low_rank.Use) -> bool:
    return isinstance(use.meaning, equations.Matmul)


def _width(reader: low_rank.Use, writer: low_rank.Use) -> int:
    """Multiply-adds per token and unit of rank. A one-hot factor is indexed, not multiplied."""
    one_hot = None if _is_matmul(writer) else writer.sides[0]
    inward, outward = reader.sides
    overlap = views.size(inward) if _is_matmul(reader) and inward != one_hot else 1
    return overlap + (views.size(outward) if outward != one_hot else 1)
