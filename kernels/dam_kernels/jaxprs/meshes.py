"""Runs code written for a mesh's Explicit axes as if they were Auto, which leaves sharding to the compiler.

On an Explicit axis an array's type includes its sharding, and any reshape or matmul with an ambiguous result needs an
`out_sharding`. A factored step adds many such operations that the user never wrote. Only types change here, not values.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import tracing

# Their inner jaxprs combine two scalars, and so have nothing to shard.
_COMBINING = ("scatter", "reduce", "select_and")


def spec_of(value: Any) -> PartitionSpec:
    """The Explicit axes that an array is sharded over."""
    return jax.typeof(value).sharding.spec


def is_sharded(value: Any) -> bool:
    return isinstance(value, jax.Array) and any(spec_of(value))


def has_sharded_values(jaxpr: core.Jaxpr) -> bool:
    atoms = (atom for eqn in tracing.walk(jaxpr) for atom in (*eqn.invars, *eqn.outvars))
    return any(any(atom.aval.sharding.spec) for atom in atoms if hasattr(atom.aval, "sharding"))


def named_in(jaxpr: core.Jaxpr) -> Mesh | None:
    """The first concrete mesh in any equation's parameters."""
    found = (getattr(value, "mesh", value) for eqn in tracing.walk(jaxpr) for value in eqn.params.values())
    return next((each for each in found if isinstance(each, Mesh) and not each.empty), None)


def mesh_of(tree: Any) -> AbstractMesh | None:
    """The mesh of several devices that these arrays or the caller are on, unless this is inside a `shard_map`."""
    around = jax.sharding.get_abstract_mesh()
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return None if around.manual_axes else next((mesh for mesh in (around, *meshes) if mesh.size > 1), None)


@contextlib.contextmanager
def automatic(mesh: AbstractMesh) -> Iterator[None]:
    """Within it every axis is Auto. Arrays from outside must pass through `untyped`."""
    with jax.sharding.use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))):
        yield


def untyped(tree: Any) -> Any:
    """For use within `automatic`: the same arrays with the sharding removed from their types."""

    def convert(leaf: Any) -> Any:
        is_typed = isinstance(leaf, jax.Array) and jax.typeof(leaf).sharding.mesh.explicit_axes
        return jax.sharding.reshard(leaf, PartitionSpec()) if is_typed else leaf

    return jax.tree.map(convert, tree)


def typed(value: Any, mesh: AbstractMesh, spec: PartitionSpec) -> Any:
    """After `automatic`: an array that was made within, sharded as `spec` says."""
    return jax.sharding.reshard(value, NamedSharding(mesh, spec)) if isinstance(value, jax.Array) else value


def specs_like(tree: Any, model: Any) -> Any:
    """A spec for each array: that of the same-shaped array at its path in `model`, or else at any path."""
    arrays = [(path, leaf) for path, leaf in jax.tree.leaves_with_path(model) if isinstance(leaf, jax.Array)]
    by_place = {(path, leaf.shape): spec_of(leaf) for path, leaf in arrays}
    by_shape = {leaf.shape: spec_of(leaf) for _, leaf in arrays if is_sharded(leaf)}

    def spec(path: Any, leaf: Any) -> PartitionSpec:
        shape = getattr(leaf, "shape", ())
        return by_place.get((path, shape), by_shape.get(shape, PartitionSpec()))

    return jax.tree.map_with_path(spec, tree)


def translated(function: Callable[..., Any], mesh: AbstractMesh, examples: tuple[Any, ...]) -> Callable[..., Any]:
    """For use within `automatic`. `function` itself still sees Explicit axes, with arguments sharded like `examples`.

    Its own requests for a sharding, such as `out_sharding=` and `reshard`, are then dropped.
    """

    def described(leaf: Any, spec: PartitionSpec) -> Any:
        aval = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=NamedSharding(mesh, spec), weak_type=aval.weak_type
        )

    def call(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            staged = tracing.stage(function, *jax.tree.map(described, arguments, specs_like(arguments, examples)))
        return staged.unflatten(_run(staged.body, jax.tree.leaves(arguments), mesh))

    return call


def _run(body: eq.Body, inputs: list[Any], mesh: AbstractMesh) -> list[Any]:
    converted = eq.Body(body.jaxpr, untyped(list(body.consts)))
    return eq.run(converted, inputs, lambda eqn, operands: _equation(eqn, operands, mesh))


def _equation(eqn: core.JaxprEqn, operands: list[Any], mesh: AbstractMesh) -> list[Any]:
    name = eqn.primitive.name
    if name == "reshard":
        return operands
    if not any(core.jaxprs_in_params(eqn.params)) or name.startswith(_COMBINING):
        params = {key: None if isinstance(value, NamedSharding) else value for key, value in eqn.params.items()}
        return eq.bind(eqn.replace(params=params), operands, within=automatic(mesh))
    if isinstance(call := eq.meaning(eqn), eq.Call | eq.Remat | eq.Scan):
        return eq.run_within(call, operands, lambda body, inputs: _run(body, inputs, mesh))
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not any(aval.sharding.mesh.explicit_axes for aval in avals):
        return eq.bind(eqn, operands)
    # Anything else, such as a custom derivative rule, runs with the types that it was traced for.
    with jax.sharding.use_abstract_mesh(mesh):
        results = eq.bind(eqn, [typed(operand, mesh, aval.sharding.spec) for operand, aval in zip(operands, avals)])
    return untyped(results)
