"""The network that all clients share, M(x): BERT or the Mogrifier. It turns windows of tokens into features."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from tokenizers import Tokenizer

from dam_jax import models
from dam_jax.errors import InputError
from dam_jax.models import mogrifier, tensor_files
from dam_jax.models.model_files import CONFIG, WEIGHTS
from dam_jax.models.mogrifier import Mogrifier, MogrifierConfig

LSTMS = {"lstm-tiny": {"width": 16, "rank": 4}, "lstm": {"width": 128}, "lstm-large": {"width": 512}}


class Window(NamedTuple):
    tokens: list[int]
    at: list[int]  # where the features of its units are; a unit is whatever gets one label


class Shapes(NamedTuple):
    """The batches that windows are padded to. Each is compiled once."""

    lengths: tuple[int, ...]
    rows: tuple[int, ...]  # beside these, as many as hold `tokens`
    tokens: int = 1024

    def rows_for(self, length: int) -> list[int]:
        most = max(1, self.tokens // length)
        return [*(rows for rows in self.rows if rows < most), most]

    def lengths_to(self, longest: int) -> list[int]:
        return [*(length for length in self.lengths if length < longest), longest]


BULK = Shapes((16, 24, 32, 48, 64, 96, 128, 192), ())  # little padding
QUICK = Shapes((16, 32, 64, 128), (1, 4))  # few compilations, and one text does not pay for many


class Trunk(NamedTuple):
    config: Any
    params: dict[str, Any]
    tokenizer: Tokenizer | None  # the LSTM reads the vocabulary's words
    pooled: bool  # a window is one unit
    window: int  # in tokens

    @property
    def width(self) -> int:
        return self.config.width * (1 + self.pooled)

    def network(self, dropout: float = 0.0) -> Any:
        return (Mogrifier if self.tokenizer is None else models.Bert)(self.config, dropout)


def new_lstm(name: str, vocabulary: int, window: int, seed: int) -> Trunk:
    if name not in LSTMS:
        raise InputError(f"unknown model {name}: a language model is one of {', '.join(LSTMS)}, or a finished lm run")
    config = MogrifierConfig(vocabulary, **LSTMS[name])
    return Trunk(config, mogrifier.init(config, jax.random.key(seed)), None, False, window)


def bert(name: str, pooled: bool, window: int, seed: int = 0) -> Trunk:
    config, params, tokenizer = models.load(name, seed, kinds=["bert"])
    return Trunk(config, params, tokenizer, pooled, min(window, config.max_length))


def first_layers(trunk: Trunk, count: int) -> Trunk:
    if count > trunk.config.layers:
        raise InputError(f"encoder_layers is {count}, but the model has {trunk.config.layers}")
    layers = jax.tree.map(lambda stacked: stacked[:count], trunk.params["layers"])
    return trunk._replace(
        config=dataclasses.replace(trunk.config, layers=count), params=trunk.params | {"layers": layers}
    )


def save(trunk: Trunk, folder: epath.Path) -> None:
    if trunk.tokenizer is not None:
        models.save(models.Pretrained(trunk.config, trunk.params, trunk.tokenizer), folder)
        return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(dataclasses.asdict(trunk.config), indent=2))
    tensor_files.write(trunk.params, folder / WEIGHTS)


def load_lstm(folder: epath.Path, window: int) -> Trunk:
    config = MogrifierConfig(**json.loads((folder / CONFIG).read_bytes()))
    return Trunk(config, tensor_files.read(folder / WEIGHTS), None, False, window)


def fingerprint(tree: Any) -> str:
    """Of the arrays in a tree."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        hashed.update(np.ascontiguousarray(leaf).data)
    return hashed.hexdigest()[:16]


def states(network: Any, pooled: bool, params: Any, tokens: jax.Array, mask: jax.Array, key: Any = None) -> jax.Array:
    """`[rows, length, width]`; or if pooled, with a length of 1, each feature's mean beside its maximum."""
    found = network.apply({"params": params}, tokens, mask, rngs=None if key is None else {"dropout": key})
    if not pooled:
        return found
    real = mask[..., None]
    return jnp.concatenate([found.mean(1, where=real), found.max(1, where=real, initial=-1e4)], -1)[:, None]


def padded(windows: Sequence[Window], length: int) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.zeros((len(windows), length), np.int32)
    for row, window in zip(tokens, windows):
        row[: len(window.tokens)] = window.tokens
    return tokens, np.arange(length) < np.array([len(window.tokens) for window in windows])[:, None]


def batches(count: int, sizes: Sequence[int]) -> Iterator[tuple[slice, int]]:
    """Cuts `count` items into batches, each with the size to pad it to. At most half of a batch is padding."""
    first = 0
    while first < count:
        size = max((size for size in sizes if size <= 2 * (count - first)), default=sizes[0])
        size = min((smaller for smaller in sizes if count - first <= smaller < size), default=size)
        yield slice(first, first + size), size
        first += size


_compiled_states = partial(jax.jit, static_argnums=(0, 1))(states)


def features(trunk: Trunk, windows: Sequence[Window], shapes: Shapes) -> Iterator[tuple[int, np.ndarray]]:
    """Each window's number and its units' features, in no fixed order."""
    lengths, params = shapes.lengths_to(trunk.window), jax.device_put(trunk.params)
    bucket_of = np.searchsorted(lengths, [len(window.tokens) for window in windows])
    for bucket in np.unique(bucket_of):
        chosen, length = np.flatnonzero(bucket_of == bucket), lengths[bucket]
        for part, size in batches(len(chosen), shapes.rows_for(length)):
            inputs = padded([windows[i] for i in np.resize(chosen[part], size).tolist()], length)
            found = np.asarray(_compiled_states(trunk.network(), trunk.pooled, params, *inputs))
            yield from ((i, row[windows[i].at]) for i, row in zip(chosen[part], found))
