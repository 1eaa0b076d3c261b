"""Runs an optimiser's traced update, tracing its per-leaf work only once for all leaves that are treated alike.

Optax maps a few dozen operations over every leaf, and LoRA on a deep model has hundreds of leaves. Here leaves that are
treated alike share one jitted function, which is differentiated and lowered once. A long loop can also keep the
optimiser state of small leaves stacked, since XLA's buffer assignment is quadratic in the number of arrays that a scan
carries and saves.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from scipy.cluster.hierarchy import DisjointSet

from dam_kernels.jaxprs import boundaries, fingerprints, mapping, outlining
from dam_kernels.jaxprs import equations as eq

_MIN_STACKED_LEAVES, _MAX_STACKED_SIZE = 8, 2**16

Function = Callable[[list[Any]], list[Any]]


class Stacker:
    """Stacks and unstacks, and makes no copy where the one undoes the other."""

    def __init__(self) -> None:
        # holds the parts, so their ids stay unique
        self._sources: dict[tuple[int, ...], tuple[jax.Array, Any]] = {}

    def has(self, parts: Sequence[Any]) -> bool:
        return tuple(map(id, parts)) in self._sources

    # Both are separate calls. Otherwise XLA would fuse each slice with its consumer, and compile that for every offset.

    def stack(self, parts: Sequence[Any]) -> jax.Array:
        if self.has(parts):
            return self._sources[tuple(map(id, parts))][0]
        return jax.jit(jnp.stack)([boundaries.after_call(parts[0]), *parts[1:]])

    def unstack(self, whole: jax.Array) -> list[jax.Array]:
        parts = list(map(boundaries.after_call, jax.jit(jnp.unstack)(whole)))
        self._sources[tuple(map(id, parts))] = whole, parts
        return parts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """An optimiser state in which small leaves of the same type are stacked, separately for each moment (mu, nu)."""

    arrays: list[Any]
    groups: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})  # the leaves in each array
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, state: Any, params: Any) -> Any:
        """Stacks a state, or returns it if nothing can be. A moment is a subtree structured like `params`."""
        leaves, structure = jax.tree.flatten(state)
        wanted: Any = jax.tree.structure(params)
        parts = jax.tree.leaves(state, is_leaf=lambda node: jax.tree.structure(node) == wanted)
        moment_of = [number for number, part in enumerate(parts) for _ in jax.tree.leaves(part)]
        kinds = defaultdict(list)
        for position, leaf in enumerate(leaves):
            kinds[(moment_of[position], jax.typeof(leaf)) if _is_small(leaf) else position].append(position)
        groups = [own for each in kinds.values() for own in ([each] if len(each) >= _MIN_STACKED_LEAVES else zip(each))]
        if len(groups) == len(leaves):
            return state
        return cls([], tuple(map(tuple, groups)), structure).holding(state, Stacker())

    def holding(self, state: Any, stacker: Stacker) -> "Stacked":
        leaves = self.structure.flatten_up_to(state)
        arrays = [stacker.stack([leaves[i] for i in own]) if len(own) > 1 else leaves[own[0]] for own in self.groups]
        return dataclasses.replace(self, arrays=arrays)

    def state(self, stacker: Stacker) -> Any:
        leaves: dict[int, Any] = {}
        for own, array in zip(self.groups, self.arrays):
            leaves.update(zip(own, stacker.unstack(array) if len(own) > 1 else [array]))
        return jax.tree.unflatten(self.structure, [leaves[position] for position in range(len(leaves))])


def _is_small(leaf: Any) -> bool:
    """Whether a leaf may be stacked. Stacking would lose a weak type, and on a mesh would need a sharding."""
    aval = jax.typeof(leaf) if isinstance(leaf, jax.Array) else None
    return bool(
        aval and aval.shape and aval.size <= _MAX_STACKED_SIZE and not aval.weak_type and aval.sharding.mesh.empty
    )


def run(body: eq.Body, prepare: Callable[[eq.Body], Function], stacker: Stacker) -> list[Any]:
    """Runs a jaxpr with no inputs and no effects. `prepare` makes a function of each of its parts."""
    values = eq.Values(body, [])
    for parts in _phases(body.jaxpr):
        alike: dict[Hashable, list[core.Jaxpr]] = defaultdict(list)
        for part in parts:
            alike[fingerprints.of(part)].append(part)
        for same in alike.values():
            function, operands = prepare(eq.Body(same[0], ())), [values.read(part.invars) for part in same]
            differs = [any(value is not each[0] for value in each) for each in zip(*operands)]
            if any(map(stacker.has, zip(*operands))) and mapping.is_a_loop_under_vmap(same[0], differs):
                stacks = [stacker.stack(each) if flag else each[0] for each, flag in zip(zip(*operands), differs)]
                mapped = jax.vmap(function, ([0 if flag else None for flag in differs],))(stacks)
                results: Any = zip(*map(stacker.unstack, mapped))
            else:
                results = map(jax.jit(function), operands)
            for part, own in zip(same, results):
                values.write(part.outvars, own)
    return values.read(body.jaxpr.outvars)


def _phases(jaxpr: core.Jaxpr) -> Iterator[list[core.Jaxpr]]:
    """Splits the update into phases, each a list of independent parts.

    Leaves interact only through scalars, such as a global norm. So two kinds of phase alternate: one holds all the work
    on scalars alone, and the next has a part for each set of equations that are connected by arrays.
    """
    phase_of: dict[core.Var, int] = {}
    phases: dict[int, list[core.JaxprEqn]] = defaultdict(list)
    for eqn in jaxpr.eqns:
        has_arrays = any(map(_is_array, (*eqn.invars, *eqn.outvars)))
        latest = max((phase_of.get(var, 0) for var in eq.variables(eqn.invars)), default=0)
        phases[phase := latest + (latest % 2 != has_arrays)].append(eqn)
        phase_of |= dict.fromkeys(eqn.outvars, phase)
    passed = set(eq.variables(jaxpr.outvars))
    passed |= {v for n, eqns in phases.items() for e in eqns for v in eq.variables(e.invars) if phase_of.get(v) != n}
    for number, eqns in sorted(phases.items()):
        groups = _connected(eqns) if number % 2 else [eqns]
        yield [outlining.part_of(jaxpr, own, [v for eqn in own for v in eqn.outvars if v in passed]) for own in groups]


def _is_array(atom: Any) -> bool:
    return bool(getattr(atom.aval, "shape", ()))


def _connected(eqns: list[core.JaxprEqn]) -> list[list[core.JaxprEqn]]:
    sets, first_met = DisjointSet(range(len(eqns))), dict[core.Var, int]()
    for position, eqn in enumerate(eqns):
        read = [var for var in eq.variables(eqn.invars) if _is_array(var) or var in first_met]
        for var in (*read, *eqn.outvars):
            sets.merge(position, first_met.setdefault(var, position))
    return [[eqns[position] for position in sorted(subset)] for subset in sets.subsets()]
