"""Places a stage's weights and batches on the devices, either replicated or sharded."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from dam_jax import meta
from dam_jax.models.weights import sharding as shardings
from dam_jax.training import machine
from dam_kernels.jaxprs.meshes import named_in
from dam_kernels.jaxprs.tracing import count_bytes

Sharding = Literal["auto", "none", "fsdp", "tensor"]

# Training holds five copies: the weights, the gradient, Adam's two moments, and possibly a moving average.
_COPIES = 5


class Placement(NamedTuple):
    mesh: Mesh | None  # None for a single device
    weight_axis: str | None = None  # the axis that matrices are sharded over, if any
    as_given: bool = False  # if true, arrays already on the mesh keep their sharding, and with no mesh jit places them


def choose(sharding: Sharding = "none", weights: Any = None) -> Placement:
    """With "auto", uses FSDP only if replicated weights would leave too little memory for a microbatch."""
    mesh, target = machine.mesh(), meta.current_target()
    if mesh is None:
        return Placement(None)
    if sharding == "tensor":
        return Placement(Mesh(mesh.devices[None], ("tasks", "model"), (AxisType.Explicit,) * 2), "model")
    is_large = not target.is_cpu and _COPIES * count_bytes(weights) > target.memory - target.pass_bytes
    return Placement(mesh, "tasks" if sharding == "fsdp" or (sharding == "auto" and is_large) else None)


def for_user_step(weights: Any, mesh: Mesh | None) -> Placement:
    """The placement for a user's own step. It uses `mesh`, else the weights' mesh, else the ambient one, if any."""
    meshes = (getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in jax.tree.leaves(weights))
    found = next((each for each in (mesh, *meshes, jax.sharding.get_mesh()) if each and not each.empty), None)
    return Placement(found, as_given=True)


def mesh_used_by(function: Callable[[], Any]) -> Mesh | None:
    """Finds the mesh that `function` uses by tracing it. Several processes always get one, to share their state."""
    traced = jax.make_jaxpr(function)()
    if (found := named_in(traced.jaxpr)) is None:
        return Mesh(np.array(jax.devices()), ("tasks",)) if jax.process_count() > 1 else None
    # The axis types inside the function may differ from those of its results, which the state must match.
    of_results = (result.sharding.mesh for result in traced.out_avals)
    typed = next((each for each in of_results if each.axis_names == found.axis_names), found)
    return Mesh(found.devices, found.axis_names, typed.axis_types)


def place(tree: Any, placement: Placement) -> Any:
    """Places arrays of which every process holds an identical copy. Each device receives only its own shard."""
    mesh = placement.mesh
    if mesh is None:
        return tree if placement.as_given else jax.device_put(tree, jax.devices()[0])

    def place_leaf(leaf: Any) -> jax.Array:
        wanted = shardings.of(np.shape(leaf), mesh, placement.weight_axis)
        if isinstance(leaf, jax.Array) and getattr(leaf.sharding, "mesh", None) == mesh:
            keeps_sharding = placement.as_given or leaf.sharding.is_equivalent_to(wanted, leaf.ndim)
            return leaf if keeps_sharding else jax.device_put(leaf, wanted)
        return shardings.put(leaf, wanted)

    return jax.tree.map(place_leaf, tree)


def replicate(tree: Any, placement: Placement) -> Any:
    """Like `place`, but replicates every array."""
    return place(tree, placement._replace(weight_axis=None))
