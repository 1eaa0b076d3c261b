"""A common interface to the decoders: each module has the functions `states` and `head`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
from jax.sharding import PartitionSpec

from dam_jax.errors import InputError
from dam_jax.models import gpt2, llama
from dam_jax.models.pretrained import Pretrained
from dam_kernels.jaxprs import meshes


def of(model: Pretrained) -> ModuleType:
    """The module that implements the model's decoder."""
    if isinstance(model.config, llama.LlamaConfig | gpt2.Gpt2Config):
        return llama if isinstance(model.config, llama.LlamaConfig) else gpt2
    raise InputError(f"a {model.kind} model is not a decoder; this takes a Llama, Qwen2, Qwen3 or GPT-2")


def with_auto_sharding(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `function` with Auto mesh axes. With Explicit axes, every matmul would need an `out_sharding`."""

    def call(*arguments: Any) -> Any:
        if not any(map(meshes.is_sharded, jax.tree.leaves(arguments))):
            return function(*arguments)
        mesh = meshes.mesh_of(arguments) or jax.sharding.get_abstract_mesh()
        with meshes.automatic(mesh):
            result = function(*meshes.untyped(arguments))
        return jax.tree.map(lambda leaf: meshes.typed(leaf, mesh, PartitionSpec()), result)

    return call
