"""Where a stage's tasks and weights lie: whole on every device, or sharded."""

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

# Training holds the weights, their gradient, Adam's two moments and perhaps a mean.
_COPIES = 5


class Placement(NamedTuple):
    mesh: Mesh | None  # None for a single device
    weight_axis: str | None = None  # the axis that matrices are sharded over, if any
    as_given: bool = False  # whether arrays that are on the mesh stay as they are, and without one all are left to jit


def choose(sharding: Sharding = "none", weights: Any = None) -> Placement:
    """With "auto", shards weights that would leave a device too little memory for a pass."""
    mesh, target = machine.mesh(), meta.current_target()
    if mesh is None:
        return Placement(None)
    if sharding == "tensor":
        return Placement(Mesh(mesh.devices[None], ("tasks", "model"), (AxisType.Explicit,) * 2), "model")
    is_large = not target.is_cpu and _COPIES * count_bytes(weights) > target.memory - target.pass_bytes
    return Placement(mesh, "tasks" if sharding == "fsdp" or (sharding == "auto" and is_large) else None)


def around(weights: Any, mesh: Mesh | None) -> Placement:
    """For a caller's own step. Without a `mesh` it takes the weights', or the one that has been set, if any."""
    meshes = (getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in jax.tree.leaves(weights))
    found = next((each for each in (mesh, *meshes, jax.sharding.get_mesh()) if each and not each.empty), None)
    return Placement(found, as_given=True)


def mesh_within(function: Callable[[], Any]) -> Mesh | None:
    """The mesh that a function spreads its work over. Several processes share a state only on one, so they get one."""
    traced = jax.make_jaxpr(function)()
    if (found := named_in(traced.jaxpr)) is None:
        return Mesh(np.array(jax.devices()), ("tasks",)) if jax.process_count() > 1 else None
    # Inside, the function may give its axes other types than its results have.
    of_results = (result.sharding.mesh for result in traced.out_avals)
    typed = next((each for each in of_results if each.axis_names == found.axis_names), found)
    return Mesh(found.devices, found.axis_names, typed.axis_types)


def place(tree: Any, placement: Placement) -> Any:
    """Puts on the devices weights of which each process holds an equal copy. Each device gets only its own part."""
    mesh = placement.mesh
    if mesh is None:
        return tree if placement.as_given else jax.device_put(tree, jax.devices()[0])

    def one(leaf: Any) -> jax.Array:
        wanted = shardings.of(np.shape(leaf), mesh, placement.weight_axis)
        if isinstance(leaf, jax.Array) and getattr(leaf.sharding, "mesh", None) == mesh:
            stays = placement.as_given or leaf.sharding.is_equivalent_to(wanted, leaf.ndim)
            return leaf if stays else jax.device_put(leaf, wanted)
        return shardings.put(leaf, wanted)

    return jax.tree.map(one, tree)


def replicate(tree: Any, placement: Placement) -> Any:
    """As `place`, whole on every device."""
    return place(tree, placement._replace(weight_axis=None))
