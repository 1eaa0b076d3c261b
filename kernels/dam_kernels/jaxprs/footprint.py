"""Estimates the FLOPs and the temporary memory of a traced program, without compiling it."""

import itertools
import math
from collections.abc import Collection
from typing import Any

from jax.extend import core

from dam_kernels.jaxprs import axes, tracing
from dam_kernels.jaxprs import equations as eq

# These need no memory of their own, since XLA only changes how their operand is read.
_VIEWS = frozenset(("reshape", "squeeze", "broadcast_in_dim", "copy", "name", "pvary", "stop_gradient", "iota"))
_VIEWS |= {"call_boundary"}
# These work in place: the first set on operand 0, and the second on each operand.
_UPDATES = frozenset(("dynamic_update_slice", "scatter", "scatter-add"))
_PASSING = frozenset(("optimization_barrier", "psum", "reshard", "sharding_constraint"))
_CALLS = frozenset(("jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call", "shard_map"))


def flop(jaxpr: core.Jaxpr) -> int:
    """The FLOPs of matmuls and convolutions. A `while_loop` counts once, and a `cond` as its costliest branch."""
    total = 0
    for eqn in jaxpr.eqns:
        inside = [flop(inner) for inner in core.jaxprs_in_params(eqn.params)]
        total += eqn.params.get("length", 1) * (max(inside) if eqn.primitive.name == "cond" else sum(inside))
        total += flop_of(eqn)
    return total


def flop_of(eqn: core.JaxprEqn) -> int:
    """The FLOPs of one matmul or convolution, and 0 for any other equation, even a call that contains some."""
    terms = _summed_terms(eqn)
    return terms and 2 * math.prod(eq.shape_of(eqn.outvars[0])) * terms


def _summed_terms(eqn: core.JaxprEqn) -> int:
    """The length of a matmul's or a convolution's contraction, and 0 for any other equation."""
    match eqn.primitive.name:
        case "dot_general":
            return math.prod(eq.shape_of(eqn.invars[0])[axis] for axis in eqn.params["dimension_numbers"][0][0])
        case "shared_product":
            return eq.shape_of(eqn.invars[0])[-1]
        case "shared_gradient":
            return math.prod(eq.shape_of(eqn.invars[0])[eqn.params["stacked"] : -1])
        case "conv_general_dilated":
            kernel = eq.shape_of(eqn.invars[1])
            return math.prod(kernel[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:])
    return 0


def live_bytes(jaxpr: core.Jaxpr) -> int:
    """Estimates a backward pass's peak memory: all outside checkpoints, plus the largest checkpoint's contents."""
    inside = (inner for eqn in jaxpr.eqns for inner in core.jaxprs_in_params(eqn.params))
    rematerialised = (live_bytes(inner) - written_bytes(inner, checkpoints=True) for inner in inside)
    bodies = (eqn.params["jaxpr"] for eqn in jaxpr.eqns if eqn.primitive.name == "remat2")
    return written_bytes(jaxpr, checkpoints=True) + max([0, *rematerialised, *map(live_bytes, bodies)])


def written_bytes(jaxpr: core.Jaxpr, ignored: Collection[core.Var] = (), checkpoints: bool = False) -> int:
    """The bytes of all arrays that one evaluation computes, which estimates the residuals of its derivative.

    With `checkpoints`, arrays inside a checkpoint are not counted.
    """
    total = 0
    for eqn in jaxpr.eqns:
        entered = () if checkpoints and eqn.primitive.name == "remat2" else core.jaxprs_in_params(eqn.params)
        if inside := [written_bytes(inner, ignored, checkpoints) for inner in entered]:
            total += eqn.params.get("length", 1) * sum(inside)
        elif eqn.primitive.name not in _VIEWS:
            total += sum(_bytes(var) for var in eqn.outvars if var not in ignored)
    return total


def _bytes(atom: Any) -> int:
    return tracing.count_bytes(atom.aval)


class _Buffer:
    """An array in memory, live from its write to its last read."""

    def __init__(self, size: int, born: int) -> None:
        self.size, self.born, self.dies = size, born, born


_Held = tuple[_Buffer, ...]  # the buffers that a value lies in, or is cheaply computed from


def temporary_bytes(jaxpr: core.Jaxpr) -> int:
    """The peak memory in use, not counting inputs and results.

    XLA may reorder equations, and work on several terms of a result at once. Half of the results' size allows for that.
    """
    return _peak(jaxpr) + sum(map(_bytes, jaxpr.outvars)) // 2


def _peak(jaxpr: core.Jaxpr) -> int:
    """The peak temporary memory if the equations run in their given order."""
    buffers: list[_Buffer] = []
    results = {buffer for held in _follow(jaxpr, [()] * len(jaxpr.invars), buffers) for buffer in held}
    changes = [0] * (len(buffers) + 1)
    for buffer in set(buffers) - results:
        changes[buffer.born] += buffer.size
        changes[buffer.dies + 1] -= buffer.size
    return max(itertools.accumulate(changes))


def _follow(jaxpr: core.Jaxpr, inputs: list[_Held], buffers: list[_Buffer]) -> list[_Held]:
    """Adds what the jaxpr writes to `buffers`, whose length is the clock. Returns where its results lie."""
    held: dict[core.Var, _Held] = dict(zip(jaxpr.invars, inputs))

    def read(atoms: Any) -> list[_Held]:
        return [held.get(atom, ()) if isinstance(atom, core.Var) else () for atom in atoms]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, read(eqn.invars)
        sources = tuple(dict.fromkeys(buffer for each in operands for buffer in each))
        if name in _CALLS:
            results = _follow(next(iter(core.jaxprs_in_params(eqn.params))), operands, buffers)
        elif name in _PASSING:
            results = operands
        elif name in _VIEWS or (name in axes.ELEMENTWISE and len(sources) <= 1 and name != "add_any"):
            results = [sources]  # fused into its consumers
        else:
            results = _write(eqn, operands, buffers)
        held.update(zip(eqn.outvars, results))
    return read(jaxpr.outvars)


def _write(eqn: core.JaxprEqn, operands: list[_Held], buffers: list[_Buffer]) -> list[_Held]:
    """Allocates the results of one kernel or loop. Cotangent sums, updates and a scan's carry reuse their buffers."""

    def new(size: int) -> _Held:
        buffers.append(_Buffer(size, len(buffers)))
        return (buffers[-1],)

    name, scan = eqn.primitive.name, eq.meaning(eqn) if eqn.primitive.name == "scan" else None
    reused = operands[:1] if name in _UPDATES or name == "add_any" else []
    inside = max(map(_peak, core.jaxprs_in_params(eqn.params)), default=0)
    if isinstance(scan, eq.Scan):
        reused = operands[scan.constants :][: scan.carried]
        inside += sum(map(_bytes, scan.body.jaxpr.invars[scan.constants + scan.carried :]))  # its copies of slices
    results = [
        old if [buffer.size for buffer in old] == [_bytes(var)] else new(_bytes(var))
        for var, old in itertools.zip_longest(eqn.outvars, reused, fillvalue=())
    ]
    new(inside)
    for buffer in itertools.chain(*operands, *results):
        buffer.dies = len(buffers) - 1
    return results
