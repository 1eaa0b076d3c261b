"""The state of an inner loop: its weights, dense or factored, its optimiser state and its step count."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_jax.meta.engine import leaves
from dam_jax.meta.engine.leaves import Leaves, PyTree
from dam_kernels import low_rank


class Layout(NamedTuple):
    """How a fit's flat lists make up the user's `params`. Positions count all the leaves of `params`."""

    structure: Any
    stepped: tuple[int, ...]
    frozen: tuple[int, ...]  # numbers that take no step, but may get a meta-gradient
    constants: tuple[tuple[int, Any], ...]  # what must stay a Python value, such as a size or an activation
    # Stacked leaves in which the mask picks only some layers. Those layers are in `stepped`, and the whole leaf in
    # `frozen`.
    rows: tuple[tuple[int, tuple[bool, ...]], ...]

    def as_tree(self, stepped: Leaves) -> PyTree:
        """A tree like `params`, with None for each leaf that is not stepped."""
        found = dict(zip(self.stepped, stepped, strict=True))
        return jax.tree.unflatten(self.structure, [found.get(i) for i in range(self.structure.num_leaves)])

    def stepped_in(self, tree: PyTree) -> Leaves:
        """Selects the stepped weights' counterparts from a tree like `params`, such as its gradient."""
        values, rows = self.structure.flatten_up_to(tree), dict(self.rows)
        return [picked(values[i], rows[i]) if i in rows else values[i] for i in self.stepped]

    def as_params(self, stepped: Leaves, frozen: Leaves) -> PyTree:
        updated, kept = dict(zip(self.stepped, stepped, strict=True)), dict(zip(self.frozen, frozen, strict=True))
        found = dict(self.constants) | kept | updated | {i: _merged(updated[i], kept[i], rows) for i, rows in self.rows}
        return jax.tree.unflatten(self.structure, [found[i] for i in range(self.structure.num_leaves)])


def _ranges(rows: Sequence[bool]) -> list[tuple[bool, int, int]]:
    """Each run of equal flags, with its start and its stop."""
    runs = [(flag, len(list(run))) for flag, run in itertools.groupby(rows)]
    stops = itertools.accumulate(length for _, length in runs)
    return [(flag, stop - length, stop) for (flag, length), stop in zip(runs, stops)]


def picked(whole: Any, rows: Sequence[bool]) -> jax.Array:
    return lax.concatenate([lax.slice_in_dim(whole, start, stop) for flag, start, stop in _ranges(rows) if flag], 0)


def _merged(stepped: jax.Array, whole: Any, rows: Sequence[bool]) -> jax.Array:
    """Puts the stepped layers back into `whole`. `assembled.layer_ranges` recognises this concatenation of slices."""
    parts = [
        stepped[sum(rows[:start]) : sum(rows[:stop])] if flag else lax.slice_in_dim(whole, start, stop)
        for flag, start, stop in _ranges(rows)
    ]
    return lax.concatenate(parts, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """A pytree that a learner's functions pass along. Only `state` and `count` are public; see `Learner.params`."""

    state: Any  # what the loss last returned, with `has_state`
    count: Any  # steps since `init`, an int32 scalar
    weights: Leaves  # per stepped leaf: its value, or its coordinates if it is factored
    opt_states: list[Any]  # per inner loss: Optax's state, or momentum buffers like `weights`
    bases: dict[int, low_rank.Basis]  # by index in `weights`
    frozen: Leaves
    layout: Layout = dataclasses.field(metadata={"static": True})
    # Whether all momentum buffers are known to be zero. This is not part of the pytree, so that a new fit and a
    # materialised one have the same structure. Any copy of the fit resets it to False.
    at_rest: ClassVar[bool] = False

    @property
    def shared(self) -> Leaves:
        """For each stepped leaf, an existing array of its shape and dtype. If factored, it is the shared matrix."""
        return [self.bases[i].matrices[0] if i in self.bases else leaf for i, leaf in enumerate(self.weights)]


def split(params: PyTree, mask: Any) -> tuple[Layout, Leaves, Leaves]:
    """The layout, the stepped leaves and the frozen ones."""
    values, structure = jax.tree.flatten(params)
    stepped, differentiable = leaves.stepped(params, mask), set(leaves.differentiable(params).positions)
    rows = {i: own for i, own in stepped.items() if own is not None}
    others = [i for i in range(len(values)) if i not in stepped or i in rows]
    frozen = tuple(i for i in others if leaves.is_array(values[i]) or i in differentiable)
    constants = tuple((i, values[i]) for i in others if i not in frozen)
    weights = [picked(values[i], rows[i]) if i in rows else jnp.asarray(values[i]) for i in stepped]
    return (
        Layout(structure, tuple(stepped), frozen, constants, tuple(rows.items())),
        weights,
        [values[i] for i in frozen],
    )


def resting(fit: Fit) -> Fit:
    object.__setattr__(fit, "at_rest", True)
    return fit


def changed(fit: Fit, **fields: Any) -> Fit:
    """As `dataclasses.replace`, but preserves `at_rest`. The change must leave the momentum buffers' values alone."""
    other = dataclasses.replace(fit, **fields)
    return resting(other) if fit.at_rest else other


def materialise(fit: Fit, keep: Collection[int] = ()) -> Fit:
    """Adds the low-rank updates into their matrices, so that all leaves are dense except those in `keep`."""
    bases_to_add = {i: basis for i, basis in fit.bases.items() if i not in keep}
    if not bases_to_add:
        return fit

    def dense(vectors: Leaves) -> Leaves:
        return [bases_to_add[i].materialised(leaf) if i in bases_to_add else leaf for i, leaf in enumerate(vectors)]

    opt_states = [velocity and dense(velocity) for velocity in fit.opt_states]
    bases = {i: basis for i, basis in fit.bases.items() if i in keep}
    return dataclasses.replace(fit, weights=dense(fit.weights), opt_states=opt_states, bases=bases)


def factor(fit: Fit, cuts: dict[int, low_rank.Cut], terms: int, decays: bool) -> Fit:
    """The same fit with just the leaves in `cuts` factored, and with coordinates for `terms` more gradients."""
    at_rest, fit = fit.at_rest, materialise(fit, keep=cuts)
    weights, bases = list(fit.weights), dict(fit.bases)
    opt_states = [velocity and list(velocity) for velocity in fit.opt_states] if cuts else fit.opt_states
    for i, cut in cuts.items():
        vectors = [weights, *(velocity for velocity in opt_states if velocity is not None)]
        if i not in bases:
            matrices = tuple(vector[i] for vector in (vectors[:1] if at_rest else vectors))
            bases[i] = low_rank.Basis(matrices, (), cut, decays)
            for vector, row in zip(vectors, jnp.eye(len(vectors), len(matrices), dtype=bases[i].coordinate_type)):
                vector[i] = row
        bases[i] = dataclasses.replace(bases[i], decays=bases[i].decays or decays)
        for vector in vectors:
            vector[i] = jnp.pad(vector[i], (0, terms))
    return dataclasses.replace(fit, weights=weights, opt_states=opt_states, bases=bases)
