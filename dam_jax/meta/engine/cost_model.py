"""The cost of dense and of low-rank updates to a matrix, in units of one multiply-add of a large matmul.

docs/reference/fast-path.md has the formulas. `experiments.speed.fit_costs` fits a device's unit costs.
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
    """The field names are the keys of prices.json."""

    thin_product: float  # one multiply-add in a matmul with a task's low-rank factors
    copy: float  # writing one element of a per-task matrix, over a step and its derivative
    read: float  # only reading such an element
    patches: bool  # whether convolutions are faster as matmuls, by im2col


# Assumptions for unit costs from a data sheet. A matmul with low-rank factors reaches half of the peak FLOP/s. A step
# and its derivative transfer a float32 element twelve times if they write it, and six times if they only read it.
_LOW_RANK_MATMUL, _BYTES_OF_A_COPY, _BYTES_OF_A_READ = 2.0, 48, 24


@functools.cache
def _measured() -> dict[str, UnitCosts]:
    stored = json.loads(resources.files(__package__).joinpath("prices.json").read_bytes())
    return {name: UnitCosts(**each) for name, each in stored.items()}


def unit_costs() -> UnitCosts:
    """The target's measured unit costs, or else those that its data sheet implies at the current matmul precision."""
    target = targets.current_target()
    if target.name in _measured():
        return _measured()[target.name]
    for_a_byte = target.peaks[targets.level(jax.default_matmul_precision.value)] / 2 / target.bandwidth
    return UnitCosts(_LOW_RANK_MATMUL, _BYTES_OF_A_COPY * for_a_byte, _BYTES_OF_A_READ * for_a_byte, patches=False)


class Work(NamedTuple):
    """Everything that one inner loop does with one matrix of a leaf."""

    cut: low_rank.Cut
    inner_uses: Uses  # by the inner losses, in each step
    step_query_uses: Uses  # by the query loss that follows each step
    final_uses: Uses  # by the final query losses
    steps: int
    copies: int  # how often dense steps write the matrix
    earlier_rank: int  # of the factors left by earlier runs of the same fit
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
        """The number of elements that one step adds to the factors."""
        return sum(use.rank * _width(use, use) for use in self.inner_uses)


def dense(work: Work, costs: UnitCosts) -> float:
    """The cost of dense updates, beyond the matmuls that both methods need."""
    return _materialising(work, costs, work.steps, work.copies + bool(work.earlier_rank))


def kept_as_factors(work: Work, costs: UnitCosts, parts: int) -> float:
    """The cost of the low-rank corrections, with the steps split over `parts` scans.

    A scan reserves room for all its factors, so each of its steps costs as much as its last.
    """
    steps = work.steps
    # A dense update of a convolution kernel is several times cheaper than `copy` predicts, so only sizes are compared.
    is_kernel = any(isinstance(use.meaning, equations.Matmul) and use.meaning.is_im2col for use in work.inner_uses)
    if costs.patches and is_kernel and steps * work.factor_elements > math.prod(work.sides):
        return math.inf
    # The number of (step, earlier step) pairs whose factors are read. An unrolled step reads no empty slots.
    seen = steps * (steps - 1) / 2 if parts >= steps else steps * steps * (parts + 1) / (2 * parts)

    def corrections(readers: Uses, evaluations: int, steps_seen: float) -> float:
        fresh = sum(
            reader.rank * writer.rank * _width(reader, writer) for reader in readers for writer in work.inner_uses
        )
        earlier = sum(reader.rank * _width(reader, reader) for reader in readers) * work.earlier_rank
        return steps_seen * fresh + evaluations * earlier

    # A correction and its two cotangents make three. An inner loss applies it both forward and backward.
    matmuls = 6 * corrections(work.inner_uses, steps, seen)
    matmuls += 3 * corrections(work.step_query_uses, steps, seen + steps)
    matmuls += 3 * corrections(work.final_uses, 1, steps)
    materialising = _materialising(work, costs, steps, 1) if work.will_materialise else 0
    # On a CPU a scan over layers is not unrolled, so it copies each layer's factors into a stack and out again.
    stacking = costs.copy * steps * work.factor_elements if work.layers > 1 and targets.current_target().is_cpu else 0
    return costs.thin_product * matmuls + costs.read * seen * work.factor_elements + materialising + stacking


def materialised_every(work: Work, costs: UnitCosts, steps: int) -> float:
    """As `kept_as_factors`, if the factors are materialised into a per-task matrix every `steps` steps."""
    chunk = work._replace(steps=steps, final_uses=[], earlier_rank=0, will_materialise=True)
    reading = costs.read * math.prod(work.sides) * work.steps / 2  # half: no cotangent is added at each step
    return work.steps / steps * kept_as_factors(chunk, costs, parts=1) + reading


def _materialising(work: Work, costs: UnitCosts, steps: int, copies: int) -> float:
    """The cost of computing XᵀD and its two cotangents, and of writing the matrix `copies` times."""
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
