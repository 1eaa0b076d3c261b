"""Converts between our fused, stacked leaves and the hub's tensors. Runs are stored in the hub's layout."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dam_jax.errors import InputError

Tensors = Mapping[str, np.ndarray]

_ROWS_PER_COPY = 16  # a block that fits the CPU's cache is transposed several times as fast as a whole matrix


class TensorGroup(NamedTuple):
    """The hub tensors that are concatenated into one of our leaves, or into one layer of a stacked leaf."""

    path: str
    layer: int | None
    names: Sequence[str]
    transposed: bool = False

    def parts(self, flat: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        """Each tensor's name, and a view of the leaf in that tensor's shape."""
        leaf = flat[self.path] if self.layer is None else flat[self.path][self.layer]
        for name, part in zip(self.names, np.split(leaf, len(self.names), -1)):
            yield name, part.T if self.transposed else part


def weight_and_bias(
    path: str, layer: int | None, modules: Sequence[str], transposed: bool = True
) -> Iterator[TensorGroup]:
    """The weight and the bias of a linear layer, or of a layer norm if `path` contains "norm"."""
    is_norm = "norm" in path
    weights = [f"{module}.weight" for module in modules]
    yield TensorGroup(f"{path}/{'scale' if is_norm else 'kernel'}", layer, weights, transposed and not is_norm)
    yield TensorGroup(f"{path}/bias", layer, [f"{module}.bias" for module in modules])


def config_fields(names: Mapping[str, str], hub_config: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a config.json under our names; `names` maps ours to the hub's."""
    return {ours: hub_config[theirs] for ours, theirs in names.items() if hub_config.get(theirs) is not None}


def differ(tensors: Tensors, first: str, second: str) -> bool:
    """Whether two tensors that should be tied are both stored, with different values."""
    return first in tensors and second in tensors and not np.array_equal(tensors[first], tensors[second])


def _by_path(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def from_hub(
    shapes: Any,
    places: Iterable[TensorGroup],
    tensors: Tensors,
    dtype: Any = np.float32,
    put: Callable[[np.ndarray], Any] = lambda leaf: leaf,
) -> dict[str, Any]:
    """Each leaf goes through `put` before the next is read, so the host never has to hold the whole model."""
    by_leaf = defaultdict(list)
    for group in places:
        by_leaf[group.path].append(group)

    def filled(path: str, shape: tuple[int, ...]) -> Any:
        leaf = np.empty(shape, dtype)
        for name, part in (pair for group in by_leaf[path] for pair in group.parts({path: leaf})):
            if (tensor := tensors[name]).shape != part.shape:
                raise InputError(f"the weight {name} does not have the shape that config.json implies")
            for first in range(0, len(part), _ROWS_PER_COPY):
                part[first : first + _ROWS_PER_COPY] = tensor[first : first + _ROWS_PER_COPY]
        return put(leaf)

    leaves = [filled(path, leaf.shape) for path, leaf in _by_path(shapes).items()]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def to_hub(params: Mapping[str, Any], places: Iterable[TensorGroup]) -> dict[str, np.ndarray]:
    flat = _by_path(jax.device_get(dict(params)))
    return {name: np.ascontiguousarray(part) for group in places for name, part in group.parts(flat)}
