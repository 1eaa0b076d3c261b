"""Follows each leaf through a traced loss, to find every use of it or a reason why it cannot be factored."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from dam_kernels.jaxprs import assembled, canonicalisation, primitives, tracing
from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs.equations import Site
from dam_kernels.low_rank import views

_TIMES_A_WEIGHT = "is multiplied by another weight, or by itself"
_JOINED, _SLICED = "is an input of concatenate", "is an input of slice"
_QUANTISED = "is rounded and then used in a higher precision"


class Use(NamedTuple):
    """One matmul with a leaf, or one look-up in it, seen as `tokens` rows times a matrix."""

    leaf: int
    operand: int  # which operand of the equation is the leaf
    meaning: eq.Matmul | eq.Lookup
    inward: views.Axis  # the part of the leaf that is contracted or indexed
    outward: views.Axis  # the part that reaches the output
    layers: views.View  # the parts that scans have sliced away, outermost first
    scans: tuple[tuple[int, bool], ...]  # each enclosing scan's length, and whether it slices this leaf
    tokens: int
    output: Any  # abstract value
    dtype: Any  # of the leaf as it is read here

    @property
    def sides(self) -> tuple[views.Axis, views.Axis]:
        return views.canonical(self.inward), views.canonical(self.outward)

    @property
    def cut(self) -> views.Cut:
        return views.Cut(self.layers, *sorted(self.sides))

    @property
    def flipped(self) -> bool:
        """Whether this use reads the leaf's matrix as its transpose, as a tied head does an embedding."""
        return self.sides[0] > self.sides[1]

    @property
    def rank(self) -> int:
        """The rows that each matrix of the leaf sees here, over all iterations that share it."""
        return self.tokens * math.prod(length for length, slices in self.scans if not slices)


class Program(NamedTuple):
    """A traced function of (leaves, *inputs). It may hold tracers: never keep it beyond the current trace."""

    staged: tracing.Staged
    leaf_count: int
    uses: dict[Site, Use]
    blocked: dict[int, str]  # leaves that meet something other than a matmul or a look-up
    varying: set[int]  # leaves whose gradient is summed over devices
    views: set[core.Var]  # results of equations that still are a leaf, rearranged
    slicings: set[tuple[int, views.View]]  # each leaf that a scan slices, with the parts sliced away so far
    blocks: dict[Any, Callable[..., Any]]  # the interpreter's jitted residual blocks, which all steps share

    @property
    def body(self) -> eq.Body:
        return self.staged.body


class _Tracked(NamedTuple):
    leaf: int
    view: views.View
    layers: views.View = ()
    slicing_scans: tuple[int, ...] = ()  # their depths
    rounded: bool = False  # whether it has been cast to a lower precision


def trace(function: Callable[..., Any], leaves: Sequence[Any], *inputs: Any, im2col: bool = False) -> Program:
    """Traces `function(leaves, *inputs)` and records how it uses each leaf.

    The trace is first rewritten to avoid materialising assembled weights. With `im2col`, convolutions become matmuls.
    """
    program = analyse(tracing.stage(function, list(leaves), *inputs), len(leaves))
    if _may_have_adapters(program):
        program = analyse(assembled.low_rank(program.staged), len(leaves))
    if {_JOINED, _SLICED} & set(program.blocked.values()) and assembled.joins_layers(program.body.jaxpr):
        program = analyse(assembled.layer_ranges(program.staged), len(leaves))
    if _JOINED in program.blocked.values() or (im2col and canonicalisation.has_windows(program.staged)):
        canonicalised = tracing.trace(canonicalisation.canonicalised(program.staged, im2col), list(leaves), *inputs)
        program = analyse(canonicalised, len(leaves))
    return program


def _may_have_adapters(program: Program) -> bool:
    """Whether a leaf may be a low-rank factor, as in LoRA. This cheap test often saves the rewrite's extra trace."""
    met = {_TIMES_A_WEIGHT, "has a batch axis in a matmul", _JOINED, _SLICED} & set(program.blocked.values())
    has_small_rank = any(
        2 * views.size(use.inward) <= min(use.tokens, views.size(use.outward)) for use in program.uses.values()
    )
    return (bool(met) or has_small_rank) and any(map(assembled.is_low_rank, tracing.walk(program.body.jaxpr)))


def analyse(staged: tracing.Staged, leaf_count: int) -> Program:
    program = Program(staged, leaf_count, {}, {}, set(), set(), set(), {})
    tracked: list[_Tracked | None] = [None] * len(program.body.jaxpr.invars)
    for index, var in enumerate(program.body.jaxpr.invars[:leaf_count]):
        if 0 in eq.shape_of(var):
            program.blocked[index] = "is empty"
        elif not eq.is_ordinary_float(var):
            program.blocked[index] = f"is {eq.dtype_of(var)}"
        else:
            tracked[index] = _Tracked(index, views.whole(eq.shape_of(var)))
    _block(program, _follow(program, program.body, tracked, (), ()), "is returned by the loss")
    return program


def obstacles(
    stepped_on: Sequence[Program], only_evaluated: Sequence[Program], earlier_cuts: dict[int, views.Cut]
) -> dict[int, str]:
    """The leaves that cannot be factored, each with the reason, over all the programs that will read them.

    `earlier_cuts` says how the leaves that already have factors were cut into rows and columns.
    """
    programs = [*stepped_on, *only_evaluated]
    found: dict[int, str] = {}
    cuts = dict(earlier_cuts)
    for program in programs:
        found = program.blocked | found
    for program in stepped_on:
        found = dict.fromkeys(program.varying, "has its gradient summed over devices") | found
    for use in (use for program in programs for use in program.uses.values()):
        if cuts.setdefault(use.leaf, use.cut) != use.cut:
            found.setdefault(use.leaf, "is reshaped into a matrix in more than one way")
    for leaf, layers in (slicing for program in programs for slicing in program.slicings):
        if leaf in cuts and cuts[leaf].layers[: len(layers)] != layers:
            found.setdefault(leaf, "is both sliced by a scan and used whole")
    if not stepped_on:
        return found
    used = {use.leaf for program in stepped_on for use in program.uses.values()}
    unused = set(range(programs[0].leaf_count)) - used
    return dict.fromkeys(unused, "is not used by an inner loss") | found


def _block(program: Program, values: Sequence[_Tracked | None], reason: str) -> None:
    for value in values:
        if value is not None:
            program.blocked.setdefault(value.leaf, reason)


def _follow(
    program: Program, body: eq.Body, inputs: Sequence[_Tracked | None], path: Site, lengths: tuple[int, ...]
) -> list[_Tracked | None]:
    """Walks one jaxpr, filling in `program`. Returns which of its outputs are still views of a leaf."""
    known = dict(zip(body.jaxpr.invars, inputs))

    def read(atoms: Sequence[Any]) -> list[_Tracked | None]:
        return [None if isinstance(atom, core.Literal) else known.get(atom) for atom in atoms]

    for index, eqn in enumerate(body.jaxpr.eqns):
        operands = read(eqn.invars)
        if any(operands):
            known.update(zip(eqn.outvars, _follow_equation(program, eqn, operands, (*path, index), lengths)))
            program.views.update(var for var in eqn.outvars if known.get(var))
    return read(body.jaxpr.outvars)


def _follow_equation(
    program: Program, eqn: core.JaxprEqn, operands: list[_Tracked | None], site: Site, lengths: tuple[int, ...]
) -> Sequence[_Tracked | None]:
    first = operands[0]
    match meaning := eq.meaning(eqn):
        case eq.Rearrange(permutation) if first:
            permuted = first.view if permutation is None else tuple(first.view[axis] for axis in permutation)
            view = views.reshape(permuted, eq.shape_of(eqn.outvars[0]))
            gained = _digits(eqn.outvars[0]) - _digits(eqn.invars[0])
            if view is None:
                _block(program, operands, "is reshaped across transposed axes")
            elif first.rounded and gained > 0:
                _block(program, operands, _QUANTISED)
            else:
                return [first._replace(view=view, rounded=first.rounded or gained < 0)]
        case eq.Pvary() if first:
            program.varying.add(first.leaf)
            return operands
        case eq.Matmul() | eq.Lookup():
            _record_use(program, eqn, meaning, operands, site, lengths)
        case eq.Call(body):
            return _follow(program, body, operands, site, lengths)
        case eq.Remat(body):
            _block(program, _follow(program, body, operands, site, lengths), "is returned from a remat")
        case eq.Scan(body, constants, carried, length):
            _block(program, operands[constants : constants + carried], "is carried through a scan")
            sliced = [value and _slice(value, len(lengths)) for value in operands[constants + carried :]]
            program.slicings.update((value.leaf, value.layers) for value in sliced if value)
            inside = [*operands[:constants], *[None] * carried, *sliced]
            _block(program, _follow(program, body, inside, site, (*lengths, length)), "is returned from a scan")
        case eq.Opaque(reason):
            _block(program, operands, reason)
        case _:
            _block(program, operands, f"is an input of {primitives.name_of(eqn)}")
    return []


def _slice(value: _Tracked, depth: int) -> _Tracked:
    layers, scans = (*value.layers, value.view[0]), (*value.slicing_scans, depth)
    return value._replace(view=value.view[1:], layers=layers, slicing_scans=scans)


def _digits(atom: Any) -> int:
    return jnp.finfo(eq.dtype_of(atom)).nmant if eq.is_ordinary_float(atom) else 0


def _record_use(
    program: Program,
    eqn: core.JaxprEqn,
    meaning: eq.Matmul | eq.Lookup,
    operands: list[_Tracked | None],
    site: Site,
    lengths: tuple[int, ...],
) -> None:
    # Of two weights in one matmul, the smaller is treated as the activation. If both are one leaf, it becomes dense.
    candidates = {position: value for position, value in enumerate(operands) if value}
    operand = max(candidates, key=lambda position: (math.prod(eq.shape_of(eqn.invars[position])), position))
    weight = candidates[operand]
    _block(program, [operands[1 - operand]], _TIMES_A_WEIGHT)
    if weight.rounded and _digits(eqn.invars[operand]) < _digits(eqn.invars[1 - operand]):
        _block(program, [weight], _QUANTISED)
        return
    if len(weight.view) < 2:
        _block(program, [weight], "is a vector")
        return
    inward_axes = meaning.contracted[operand] if isinstance(meaning, eq.Matmul) else (meaning.axis,)
    inward = views.flatten(weight.view[axis] for axis in inward_axes)
    outward = views.flatten(pieces for axis, pieces in enumerate(weight.view) if axis not in inward_axes)
    if isinstance(meaning, eq.Lookup) and inward != views.canonical(inward):
        _block(program, [weight], "is indexed along transposed and merged axes")
        return
    scans = tuple((length, depth in weight.slicing_scans) for depth, length in enumerate(lengths))
    tokens = math.prod(eq.shape_of(eqn.outvars[0])) // views.size(outward)
    types = eqn.outvars[0].aval, eq.dtype_of(eqn.invars[operand])
    program.uses[site] = Use(weight.leaf, operand, meaning, inward, outward, weight.layers, scans, tokens, *types)
