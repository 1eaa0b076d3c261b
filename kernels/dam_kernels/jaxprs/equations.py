"""Parses jaxpr equations into typed records, so that the interpreters need not know JAX's private conventions.

Each rule lists the parameters that it understands. An equation with any other is `Opaque`, and a weight that
reaches it takes the dense step: a new JAX release can make a leaf slower, but not wrong.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

Site = tuple[int, ...]  # an equation's index in each enclosing jaxpr
OutOfRange = Literal["clamp", "drop", "unchecked"]

MATMULS = ("dot_general", "shared_product", "shared_gradient", "conv_general_dilated")
IM2COL = "im2col"  # the named scope of a convolution that has become a matmul
_PLAIN_PRECISIONS = (None, "default", "high", "highest", "bfloat16", "tensorfloat32", "float32")


class Body(NamedTuple):
    jaxpr: core.Jaxpr
    consts: Sequence[Any]


class Values(dict[core.Var, Any]):
    """What a jaxpr's variables hold while it is being run."""

    def __init__(self, body: Body, inputs: Sequence[Any]) -> None:
        super().__init__(zip([*body.jaxpr.constvars, *body.jaxpr.invars], [*body.consts, *inputs], strict=True))

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else self[atom] for atom in atoms]

    def write(self, atoms: Sequence[Any], values: Sequence[Any]) -> None:
        self.update(zip(atoms, values, strict=True))

    def advance(self, eqns: Sequence[core.JaxprEqn]) -> None:
        for eqn in eqns:
            self.write(eqn.outvars, bind(eqn, self.read(eqn.invars)))


class Opaque(NamedTuple):
    reason: str


class Rearrange(NamedTuple):
    """The same elements: an optional transpose, then a reshape to the output's shape, in any floating type."""

    permutation: tuple[int, ...] | None = None


class Pvary(NamedTuple):
    """Inside `shard_map`, the same array marked as varying between devices. Its gradient is summed over them."""


class Matmul(NamedTuple):
    contracted: tuple[tuple[int, ...], tuple[int, ...]]  # of the left and the right operand
    precision: Any
    is_im2col: bool  # whether it is a convolution that has been rewritten by im2col


class DotGeneral(NamedTuple):
    """A matmul of two floating arrays of one type."""

    axes: Any  # as `dimension_numbers`
    precision: Any


class Lookup(NamedTuple):
    """Whole slices of operand 0 along `axis`, at the indices in operand 1."""

    axis: int
    slice_axes: tuple[int, ...]  # where the other axes land in the output
    out_of_range: OutOfRange


class Call(NamedTuple):
    body: Body


class Remat(NamedTuple):
    body: Body
    options: dict[str, Any]  # for jax.checkpoint


class Scan(NamedTuple):
    body: Body
    constants: int
    carried: int
    length: int
    options: dict[str, Any]  # for lax.scan


class While(NamedTuple):
    test: Body
    step: Body
    test_constants: int
    step_constants: int

    def parts(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The test's constants, the step's, and the carry."""
        first, second = self.test_constants, self.test_constants + self.step_constants
        return list(operands[:first]), list(operands[first:second]), list(operands[second:])

    def condition(self, operands: Sequence[Any], carry: list[Any]) -> jax.Array:
        """The loop's condition. Under `vmap` it has one entry for each batch element."""
        return jnp.asarray(run(self.test, [*self.parts(operands)[0], *carry])[0])

    def advanced(self, operands: Sequence[Any], carry: list[Any], step: Callable[..., list[Any]]) -> list[Any]:
        """One iteration, with `step` in place of `run`."""
        after = step(self.step, [*self.parts(operands)[1], *carry])
        if not shape_of(self.test.jaxpr.outvars[0]):
            return after
        active = self.condition(lax.stop_gradient(operands), lax.stop_gradient(carry))
        return [
            lax.select(lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)
            for new, old in zip(after, carry)
        ]


class Window(NamedTuple):
    """Each field has an entry for every axis that the window moves along."""

    shape: Sequence[int]
    strides: Sequence[int]
    padding: Sequence[tuple[int, int]]
    input_dilation: Sequence[int]
    dilation: Sequence[int]
    output: Sequence[int]


class Convolution(NamedTuple):
    window: Window
    numbers: lax.ConvDimensionNumbers
    groups: int
    precision: Any


class MaxPool(NamedTuple):
    window: Window


Meaning = Opaque | Rearrange | Pvary | Matmul | Lookup | Call | Remat | Scan


def body_of(jaxpr: Any) -> Body:
    """Open and closed jaxprs are two classes in some JAX versions, and one in others."""
    return Body(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()))


def shape_of(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def dtype_of(atom: Any) -> Any:
    return atom.aval.dtype


def is_ordinary_float(atom: Any) -> bool:
    """16 bits or more. With fewer, rounding is part of the model (quantisation), and must apply to updated weights."""
    return dtype_of(atom) in (jnp.float64, jnp.float32, jnp.bfloat16, jnp.float16)


def variables(atoms: Sequence[Any]) -> list[core.Var]:
    """Those that are not literals."""
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def is_downcast(eqn: core.JaxprEqn) -> bool:
    """Whether it casts a floating array to a floating type of fewer bytes."""
    if eqn.primitive.name != "convert_element_type" or not all(map(is_ordinary_float, (*eqn.invars, *eqn.outvars))):
        return False
    return bool(dtype_of(eqn.outvars[0]).itemsize < dtype_of(eqn.invars[0]).itemsize)


def _same_elements(eqn: core.JaxprEqn) -> Meaning:
    source, result = eqn.invars[0], eqn.outvars[0]
    if not is_ordinary_float(result):
        return Opaque(f"is cast to {dtype_of(result)}")
    if math.prod(shape_of(source)) != math.prod(shape_of(result)):
        return Opaque("is broadcast")
    return Rearrange()


def _broadcast(eqn: core.JaxprEqn) -> Meaning:
    kept = list(eqn.params["broadcast_dimensions"])
    return _same_elements(eqn) if kept == sorted(kept) else Opaque("is broadcast")


def _matmul(eqn: core.JaxprEqn) -> Meaning:
    (left, right), (batch, _) = eqn.params["dimension_numbers"]
    if batch:
        return Opaque("has a batch axis in a matmul")
    return _plain_matmul(eqn, (tuple(left), tuple(right)))


def _plain_matmul(eqn: core.JaxprEqn, contracted: tuple[tuple[int, ...], tuple[int, ...]]) -> Meaning:
    for atom in (*eqn.invars, *eqn.outvars):
        is_whole = jnp.issubdtype(dtype_of(atom), jnp.integer) or dtype_of(atom) == jnp.bool
        if not (is_ordinary_float(atom) or (is_whole and atom is not eqn.outvars[0])):
            return Opaque(f"enters a matmul in {dtype_of(atom)}")
    precision = eqn.params["precision"]
    each = precision if isinstance(precision, tuple) else (precision,)
    if not all(one in _PLAIN_PRECISIONS or isinstance(one, lax.Precision) for one in each):
        return Opaque(f"enters a matmul with the algorithm {precision}")
    return Matmul(contracted, precision, is_im2col=IM2COL in str(eqn.source_info.name_stack))


def _shared_product(eqn: core.JaxprEqn) -> Meaning:
    if eqn.params["stacked"] or len(shape_of(eqn.invars[1])) > 2:
        return Opaque("has a batch axis in a matmul")
    return _plain_matmul(eqn, ((len(shape_of(eqn.invars[0])) - 1,), (eqn.params["axis"],)))


_OUT_OF_RANGE: dict[Any, OutOfRange] = {
    lax.GatherScatterMode.CLIP: "clamp",
    lax.GatherScatterMode.FILL_OR_DROP: "drop",
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: "unchecked",
}


def _lookup(eqn: core.JaxprEqn) -> Meaning:
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    indexed = tuple(numbers.start_index_map)
    one_slice = tuple(1 if axis in indexed else n for axis, n in enumerate(shape_of(eqn.invars[0])))
    if (
        len(indexed) != 1
        or tuple(numbers.collapsed_slice_dims) != indexed
        or numbers.operand_batching_dims
        or tuple(eqn.params["slice_sizes"]) != one_slice
        or mode not in _OUT_OF_RANGE
    ):
        return Opaque("is gathered other than by whole rows")
    return Lookup(indexed[0], tuple(numbers.offset_dims), _OUT_OF_RANGE[mode])


def _remat(eqn: core.JaxprEqn) -> Meaning:
    prevent_cse = eqn.params["prevent_cse"]
    options = {
        "prevent_cse": any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
        "policy": eqn.params["policy"],
    }
    return Remat(body_of(eqn.params["jaxpr"]), options)


def _scan(eqn: core.JaxprEqn) -> Meaning:
    body = body_of(eqn.params["jaxpr"])
    if eqn.params["length"] == 0:
        return Opaque("enters an empty scan")
    if (len(eqn.invars), len(eqn.outvars)) != (len(body.jaxpr.invars), len(body.jaxpr.outvars)):
        return Opaque("enters a scan of an unknown form")

    # JAX versions record the operand groups differently, but shapes tell them apart in every version.
    def unsliced(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        return sum(shape_of(a) == shape_of(b) for a, b in zip(outside, inside))

    carried = unsliced(eqn.outvars, body.jaxpr.outvars)
    constants = unsliced(eqn.invars, body.jaxpr.invars) - carried
    options = {name: eqn.params[name] for name in ("reverse", "unroll")}
    return Scan(body, constants, carried, eqn.params["length"], options)


_RULES: dict[str, tuple[Callable[[core.JaxprEqn], Meaning], str]] = {
    "transpose": (lambda eqn: Rearrange(eqn.params["permutation"]), "permutation"),
    "reshape": (lambda eqn: Rearrange(eqn.params["dimensions"]), "new_sizes dimensions"),
    "squeeze": (_same_elements, "dimensions"),
    "broadcast_in_dim": (_broadcast, "shape broadcast_dimensions"),
    "convert_element_type": (_same_elements, "new_dtype weak_type"),
    "copy": (_same_elements, ""),
    "name": (_same_elements, "name"),
    "pvary": (lambda eqn: Pvary(), "axes"),
    "dot_general": (_matmul, "dimension_numbers precision preferred_element_type"),
    "shared_product": (_shared_product, "axis stacked precision dtype"),
    "gather": (_lookup, "dimension_numbers slice_sizes mode fill_value unique_indices indices_are_sorted"),
    "jit": (
        lambda eqn: Call(body_of(eqn.params["jaxpr"])),
        "jaxpr name inline keep_unused donated_invars compiler_options_kvs ctx_mesh "
        "in_shardings out_shardings in_layouts out_layouts",
    ),
    "closed_call": (lambda eqn: Call(body_of(eqn.params["call_jaxpr"])), "call_jaxpr"),
    "remat2": (_remat, "jaxpr prevent_cse policy differentiated"),
    "scan": (_scan, "jaxpr length reverse unroll num_consts num_carry linear ft_in ft_out"),
}


def _is_unset(value: Any) -> bool:
    """An optional parameter left unset, or a sharding that splits no axis (as inside `shard_map`)."""
    return value is None or (isinstance(value, jax.NamedSharding) and not any(value.spec))


def unknown_parameter(eqn: core.JaxprEqn, understood: str) -> str | None:
    unknown = (name for name, value in eqn.params.items() if name not in understood.split() and not _is_unset(value))
    return next(unknown, None)


def meaning(eqn: core.JaxprEqn) -> Meaning:
    name = eqn.primitive.name
    if name not in _RULES:
        return Opaque(f"is an input of {name}")
    rule, understood = _RULES[name]
    if parameter := unknown_parameter(eqn, understood):
        return Opaque(f"is an input of {name} with the parameter {parameter}")
    return rule(eqn)


def as_dot_general(eqn: core.JaxprEqn) -> DotGeneral | None:
    if eqn.primitive.name != "dot_general" or unknown_parameter(eqn, _RULES["dot_general"][1]):
        return None
    matmul = _plain_matmul(eqn, eqn.params["dimension_numbers"][0])
    is_plain = is_ordinary_float(eqn.invars[0]) and dtype_of(eqn.invars[0]) == dtype_of(eqn.invars[1])
    if not isinstance(matmul, Matmul) or not is_plain:
        return None
    return DotGeneral(eqn.params["dimension_numbers"], matmul.precision)


def branches(eqn: core.JaxprEqn) -> list[Body]:
    """Of a `cond`. Anything else has none."""
    is_plain = eqn.primitive.name == "cond" and not unknown_parameter(eqn, "branches")
    return [body_of(branch) for branch in eqn.params["branches"]] if is_plain else []


def as_while(eqn: core.JaxprEqn) -> While | None:
    if eqn.primitive.name != "while" or unknown_parameter(eqn, "cond_jaxpr body_jaxpr cond_nconsts body_nconsts"):
        return None
    test, step = body_of(eqn.params["cond_jaxpr"]), body_of(eqn.params["body_jaxpr"])
    return While(test, step, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def _convolution(eqn: core.JaxprEqn) -> Convolution | None:
    given, numbers = eqn.params, eqn.params["dimension_numbers"]
    if given["batch_group_count"] > 1:
        return None
    shape = [shape_of(eqn.invars[1])[axis] for axis in numbers.rhs_spec[2:]]
    output = [shape_of(eqn.outvars[0])[axis] for axis in numbers.out_spec[2:]]
    window = Window(
        shape, given["window_strides"], given["padding"], given["lhs_dilation"], given["rhs_dilation"], output
    )
    return Convolution(window, numbers, given["feature_group_count"], given["precision"])


def _max_pool(eqn: core.JaxprEqn) -> MaxPool:
    fields = (eqn.params[name] for name in _POOLING_PARAMETERS.split())
    return MaxPool(Window(*fields, output=shape_of(eqn.outvars[0])))  # type: ignore[misc]


_POOLING_PARAMETERS = "window_dimensions window_strides padding base_dilation window_dilation"
_WINDOW_RULES: dict[str, tuple[Callable[[core.JaxprEqn], Convolution | MaxPool | None], str]] = {
    "conv_general_dilated": (
        _convolution,
        "window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count batch_group_count "
        "precision preferred_element_type",
    ),
    "reduce_window_max": (_max_pool, _POOLING_PARAMETERS),
}
_MAX_WINDOW = 49  # each position in the window becomes a slice, which must be compiled


def windowed(eqn: core.JaxprEqn) -> Convolution | MaxPool | None:
    """What the equation does, if it can be written with a few slices."""
    if eqn.primitive.name not in _WINDOW_RULES:
        return None
    rule, understood = _WINDOW_RULES[eqn.primitive.name]
    atoms = *eqn.invars, *eqn.outvars
    if unknown_parameter(eqn, understood) or not all(is_ordinary_float(a) and 0 not in shape_of(a) for a in atoms):
        return None
    found = rule(eqn)
    return found if found and math.prod(found.window.shape) <= _MAX_WINDOW else None


def bind(eqn: core.JaxprEqn, operands: Sequence[Any], within: Any = None) -> list[Any]:
    """Runs an equation unchanged, with its custom rules and named scopes, inside the optional context `within`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with source, eqn.ctx.manager, within or contextlib.nullcontext():
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def run(
    body: Body, inputs: Sequence[Any], equation: Callable[[core.JaxprEqn, list[Any]], list[Any]] = bind
) -> list[Any]:
    """Runs a jaxpr, with `equation` deciding how each of its equations is computed."""
    values = Values(body, inputs)
    for eqn in body.jaxpr.eqns:
        values.update(zip(eqn.outvars, equation(eqn, values.read(eqn.invars)), strict=True))
    return values.read(body.jaxpr.outvars)


def run_scan(scan: Scan, operands: Sequence[Any], iteration: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Runs a scan, with `iteration` in place of its body. An operand may be a pytree."""
    first_sliced = scan.constants + scan.carried

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = iteration([*operands[: scan.constants], *carry, *slices])
        return outputs[: scan.carried], outputs[scan.carried :]

    start, sliced = list(operands[scan.constants : first_sliced]), list(operands[first_sliced:])
    carry, stacked = lax.scan(step, start, sliced, length=scan.length, **scan.options)
    return [*carry, *stacked]


def run_within(
    call: Call | Remat | Scan, operands: list[Any], run_body: Callable[[Body, list[Any]], list[Any]]
) -> list[Any]:
    """Runs a call, a checkpoint or a scan, with `run_body` in place of `run` for what it holds."""
    if isinstance(call, Scan):
        return run_scan(call, operands, lambda inputs: run_body(call.body, inputs))
    if isinstance(call, Remat):
        return jax.checkpoint(lambda inputs: run_body(call.body, inputs), **call.options)(operands)
    return run_body(call.body, operands)


def varying_axes(aval: Any) -> frozenset[Any]:
    """The `shard_map` axes along which a value of this type differs between devices."""
    return aval.manual_axis_type.varying
