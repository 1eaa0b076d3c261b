"""Trees of arrays as safetensors files, on a disk or in a bucket. Reading one runs no code."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util

# safetensors' own reader of bytes lacks bfloat16, in which many models are published.
_DTYPES = {"BF16": jnp.bfloat16, "BOOL": bool} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8)
}


def read(path: epath.Path) -> dict[str, Any]:
    try:
        parts = safetensors.deserialize(path.read_bytes())
        flat = {
            name: np.frombuffer(part["data"], _DTYPES[part["dtype"]]).reshape(part["shape"]) for name, part in parts
        }
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path.name}: {error}") from error
    except KeyError as error:
        raise ValueError(f"{path.name} has weights of the type {error}, which is not supported") from error
    return traverse_util.unflatten_dict(flat, sep="/")


def write(tree: Mapping[str, Any], path: epath.Path) -> None:
    flat = {name: np.asarray(leaf, order="C") for name, leaf in traverse_util.flatten_dict(tree, sep="/").items()}
    path.write_bytes(safetensors.numpy.save(flat, metadata={"format": "pt"}))
