"""Decides which leaves are factored: those that can be, and under `auto` only where it pays."""

from collections import defaultdict
from typing import NamedTuple

import jax.numpy as jnp

from dam_jax.meta.problem import Problem
from dam_kernels import equations, factored
from dam_kernels.factored import views

# Longer loops run in a scan, which bounds compile time but multiplies by the final rank from the start.
MAX_UNROLLED_STEPS = 4

# The cost model's two constants, in multiply-adds of a large product. docs/factored-steps.md derives the rest.
THIN_PRODUCT_COST = 1.2  # of one multiply-add against a task's own factors
WEIGHT_COPY_COST = 800  # of taking one element of a task's own through memory, for a step and its derivative


class Way(NamedTuple):
    name: str  # "factored" or "dense"
    reason: str


class Plan(NamedTuple):
    inner: factored.Losses
    query: factored.Losses
    ways: list[Way]  # one per stepped leaf


def make(problem: Problem, only_where_it_pays: bool) -> Plan:
    inner = [factored.trace(loss, problem.leaves, jnp.int32(0)) for loss in problem.inner]
    query = [factored.trace(loss, problem.leaves, jnp.int32(0)) for loss in problem.query]
    obstacles = factored.obstacles(inner, query, len(problem.leaves))
    inner_uses, query_uses = [_by_leaf(p) for p in inner], [_by_leaf(p) for p in query]

    def way(leaf: int) -> Way:
        if problem.rates is None:
            return Way("dense", "an inner optimiser needs the whole gradient")
        if jnp.iscomplexobj(problem.leaves[leaf]):
            return Way("dense", "is complex")
        if leaf in obstacles:
            return Way("dense", obstacles[leaf])
        if jnp.ndim(problem.rates[leaf]):
            return Way("dense", "has a per-element rate")
        stepping, querying = [uses[leaf] for uses in inner_uses], [uses[leaf] for uses in query_uses]
        every = [use for uses in stepping for use in uses]
        rows, columns = views.size(every[0].inward), views.size(every[0].outward)
        shape = f"rank {problem.steps * sum(use.rank for use in every)} on {rows} x {columns}"
        if only_where_it_pays and _factored_cost(stepping, querying, problem.steps) >= _dense_cost(
            stepping, querying, problem.steps, rows * columns
        ):
            return Way("dense", f"{shape} does not pay")
        return Way("factored", shape)

    return Plan(factored.together(inner), factored.together(query), [way(leaf) for leaf in range(len(problem.leaves))])


Uses = list[factored.Use]  # of one leaf in one loss


def _by_leaf(program: factored.Program) -> dict[int, Uses]:
    uses = defaultdict(list)
    for use in program.uses.values():
        uses[use.leaf].append(use)
    return uses


def _is_product(use: factored.Use) -> bool:
    return isinstance(use.meaning, equations.Product)


def _dense_cost(inner: list[Uses], query: list[Uses], steps: int, elements: int) -> float:
    """What dense steps add to the products that both ways need: XᵀD, its two derivatives, and the copies."""
    tokens = sum(use.rank for uses in inner for use in uses if _is_product(use))
    copies = steps - 1 + len(inner)  # only the last step keeps the losses apart
    return elements * (3 * steps * tokens + WEIGHT_COPY_COST * copies)


def _factored_cost(inner: list[Uses], query: list[Uses], steps: int) -> float:
    """What the corrections add. Each has two derivatives, and an inner loss applies it forward and backward."""

    def corrections(readers: Uses, writers: Uses) -> int:
        return sum(reader.rank * writer.rank * _width(reader, writer) for reader in readers for writer in writers)

    whole_step = [use for uses in inner for use in uses]
    steps_seen = steps * (steps - 1) // 2 if steps <= MAX_UNROLLED_STEPS else (steps - 1) ** 2
    cost = 6 * steps_seen * corrections(whole_step, whole_step)
    cost += 3 * steps * corrections([use for uses in query for use in uses], whole_step)
    # From one inner step to the next the factors are copied, as a dense step's weights are.
    elements = sum(use.rank * _width(use, use) for use in whole_step)
    return THIN_PRODUCT_COST * cost + WEIGHT_COPY_COST * steps_seen * elements


def _width(reader: factored.Use, writer: factored.Use) -> int:
    """Multiply-adds per token and unit of rank. A one-hot factor is indexed, not multiplied."""
    one_hot = None if _is_product(writer) else writer.sides[0]
    inward, outward = reader.sides
    overlap = views.size(inward) if _is_product(reader) and inward != one_hot else 1
    return overlap + (views.size(outward) if outward != one_hot else 1)
