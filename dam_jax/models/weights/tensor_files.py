"""Trees of arrays as safetensors files, on a disk or in a bucket. Reading one runs no code."""

import contextlib
import math
from collections.abc import Iterator, Mapping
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


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path.name}: {error}") from error
    except KeyError as error:
        raise ValueError(f"{path.name} has weights of the type {error}, which is not supported") from error


def read(path: epath.Path) -> dict[str, Any]:
    with _reading(path):
        parts = safetensors.deserialize(path.read_bytes())
        flat = {
            name: np.frombuffer(part["data"], _DTYPES[part["dtype"]]).reshape(part["shape"]) for name, part in parts
        }
    return traverse_util.unflatten_dict(flat, sep="/")


def mapped(path: epath.Path) -> dict[str, Any]:
    """Like `read`, but a local file is memory-mapped. It must not change while the tensors are in use."""
    if "://" in str(path):
        return read(path)
    with _reading(path), safetensors.safe_open(path, "numpy") as checked:
        slices = {name: checked.get_slice(name) for name in checked.offset_keys()}
        kinds = {name: (np.dtype(_DTYPES[tensor.get_dtype()]), tensor.get_shape()) for name, tensor in slices.items()}
    # safetensors only returns copies. Its format stores the tensors contiguously, in this order, at the file's end.
    sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in kinds.values()]
    whole = np.memmap(path, np.uint8, "r")
    parts = np.split(whole[len(whole) - sum(sizes) :], np.cumsum(sizes)[:-1].astype(int))
    return {name: part.view(dtype).reshape(shape) for (name, (dtype, shape)), part in zip(kinds.items(), parts)}


def write(tree: Mapping[str, Any], path: epath.Path) -> None:
    flat = {name: np.asarray(leaf, order="C") for name, leaf in traverse_util.flatten_dict(tree, sep="/").items()}
    path.write_bytes(safetensors.numpy.save(flat, metadata={"format": "pt"}))
