"""Loads a model with its tokenizer from the hub, a folder or a built-in size, and saves it to a folder."""

import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import tokenizers
from etils import epath
from jax.sharding import Mesh
from tokenizers import Tokenizer

from dam_jax.errors import InputError
from dam_jax.models import bart, bert, bert_variants, gpt2, llama, t5
from dam_jax.models.parts import decoders
from dam_jax.models.parts.decoders import TextFormat
from dam_jax.models.parts.layers import ACTIVATIONS
from dam_jax.models.weights import (
    hub_layout,
    model_files,
    sharding,
    t5_weights,
    tensor_files,
    text_files,
    tokenizer_files,
)
from dam_jax.models.weights.model_files import CONFIG, TOKENIZER, WEIGHTS


class _Family(NamedTuple):
    config: type
    network: Callable[..., nn.Module]
    init: Callable[..., dict[str, Any]]
    from_hub: Callable[..., tuple[Any, hub_layout.Tensors]]
    config_to_hub: Callable[..., dict[str, Any]]
    places: Callable[..., Iterable[hub_layout.TensorGroup]]


def _roberta(config: type[bert_variants.RobertaConfig]) -> _Family:
    from_hub = functools.partial(bert_variants.roberta_from_hub, config)
    return _Family(config, bert.Bert, bert.init, from_hub, bert_variants.roberta_to_hub, bert.places)


def _llama(config: type[llama.LlamaConfig]) -> _Family:
    from_hub = functools.partial(llama.from_hub, config)
    return _Family(config, llama.Llama, llama.init, from_hub, llama.config_to_hub, llama.places)


# By config.json's model_type.
_FAMILIES = {
    "t5": _Family(t5.T5Config, t5.T5, t5.init, t5_weights.from_hub, t5_weights.config_to_hub, t5_weights.places),
    "bart": _Family(bart.BartConfig, bart.Bart, bart.init, bart.from_hub, bart.config_to_hub, bart.places),
    "bert": _Family(bert.BertConfig, bert.Bert, bert.init, bert.from_hub, bert.config_to_hub, bert.places),
    "roberta": _roberta(bert_variants.RobertaConfig),
    "xlm-roberta": _roberta(bert_variants.XlmRobertaConfig),
    "distilbert": _Family(
        bert_variants.DistilBertConfig,
        bert.Bert,
        bert.init,
        bert_variants.distil_from_hub,
        bert_variants.distil_to_hub,
        bert_variants.distil_places,
    ),
    "gpt2": _Family(gpt2.Gpt2Config, gpt2.Gpt2, gpt2.init, gpt2.from_hub, gpt2.config_to_hub, gpt2.places),
    "llama": _llama(llama.LlamaConfig),
    "qwen2": _llama(llama.Qwen2Config),
    "qwen3": _llama(llama.Qwen3Config),
}
ENCODERS = tuple(kind for kind, family in _FAMILIES.items() if family.network is bert.Bert)
DECODERS = tuple(kind for kind, family in _FAMILIES.items() if family.network in (gpt2.Gpt2, llama.Llama))
_MAX_BYTE_TOKENS = 1000
_TINY_CHAT = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_TINY = {
    "t5-tiny": t5.SIZES["t5-tiny"],
    "bart-tiny": bart.BartConfig(384, 64, 4, 128, 2, 2, 256, pad_id=0, begin_id=1, end_id=1, start_id=1),
    "bert-tiny": bert.BertConfig(384, 64, 4, 128, 2),
    "gpt2-tiny": gpt2.Gpt2Config(384, 64, 4, 128, 2, start_id=1),
    "llama-tiny": llama.LlamaConfig(
        *(384, 64, 4, 2, 16, 128, 2, 8192),
        tied=True,
        text=TextFormat(1, (1,), _TINY_CHAT, (("eos_token", "</s>"),)),
    ),
}


class Pretrained(NamedTuple):
    """A model's sizes, weights and tokenizer. `load` returns one."""

    config: Any
    params: dict[str, Any]
    tokenizer: Tokenizer

    @property
    def kind(self) -> str:
        """One of t5, bart, bert, roberta, xlm-roberta, distilbert, gpt2, llama, qwen2 and qwen3."""
        return _kind_of(self.config)

    @property
    def has_subwords(self) -> bool:
        """False for a byte-level vocabulary, such as that of the tiny models."""
        return self.config.vocab_size > _MAX_BYTE_TOKENS

    def tokenize(self, texts: Sequence[str], length: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens padded to `length`, and a mask that is true for the real ones. A longer text is refused."""
        if isinstance(texts, str):
            raise TypeError("tokenize takes a list of texts; wrap a single string in a list")
        tokens = np.full((len(texts), length), getattr(self.config, "pad_id", 0), np.int32)
        mask = np.zeros(tokens.shape, bool)
        for row, encoded in enumerate(self.tokenizer.encode_batch(list(texts))):
            if len(encoded.ids) > length:
                raise InputError(f"text {row + 1} has {len(encoded.ids)} tokens, more than the length of {length}")
            tokens[row, : len(encoded.ids)] = encoded.ids
            mask[row, : len(encoded.ids)] = True
        return tokens, mask

    def network(self, **options: Any) -> Any:
        """The Flax module. The options are its fields, `dropout` and `dtype`."""
        return _FAMILIES[self.kind].network(self.config, **options)

    def on_device(self) -> "Pretrained":
        """Puts the weights on the device, so that they are not transferred again on each call."""
        return self._replace(params=jax.device_put(self.params))

    def with_random_weights(self, seed: int) -> "Pretrained":
        """The same sizes and tokenizer, untrained."""
        return self._replace(params=_FAMILIES[self.kind].init(self.config, jax.random.key(seed)))


def _kind_of(config: Any) -> str:
    return next(kind for base in type(config).mro() for kind, family in _FAMILIES.items() if family.config is base)


def is_built_in(name: str) -> bool:
    """Whether it names a tiny model with random weights."""
    return name in _TINY


def reads_bytes(name: str) -> bool:
    """Equals `not load(name).has_subwords`, but does not read the weights."""
    size = 0 if is_built_in(name) else model_files.at(name).config().get("vocab_size")
    return isinstance(size, int) and size <= _MAX_BYTE_TOKENS


def load(
    name: str,
    seed: int = 0,
    *,
    kinds: Collection[str] = tuple(_FAMILIES),
    dtype: Any = np.float32,
    mesh: Mesh | None = None,
    axis: str | None = None,
) -> Pretrained:
    """Loads a Llama, Qwen2, Qwen3, GPT-2, T5, BART, BERT, RoBERTa, XLM-RoBERTa or DistilBERT with its tokenizer.

    Args:
        name: A folder, a name on the Hugging Face hub, or one of "llama-tiny", "gpt2-tiny", "t5-tiny", "bart-tiny"
            and "bert-tiny". The tiny models have random weights, read bytes, and need no download. A PEFT adapter
            is merged into its base model.
        seed: For a tiny model's weights.
        kinds: The `model_type`s to accept. Another is refused before its weights are downloaded, as is any model
            whose configuration or tokenizer is not supported.
        dtype: The type of the loaded weights, whatever type the files have.
        mesh: Each weight is placed on it as it is read, and each matrix is sharded over one of its axes.
        axis: That axis. By default it is the one called "model", or else the last.

    Returns:
        The model. Without a mesh, its weights are NumPy arrays.

    Raises:
        InputError: If it cannot be found or is not supported.

    >>> bert = load("bert-tiny")
    >>> tokens, mask = bert.tokenize(["hot soup"], length=12)
    >>> jax.jit(bert.network().apply)({"params": bert.params}, tokens, mask).shape
    (1, 12, 64)
    """

    def require(kind: Any) -> None:
        if kind not in tuple(kinds):
            raise InputError(f"the model {name} is of type {kind}; only {' or '.join(kinds)} is supported here")

    if axis is not None and (mesh is None or axis not in mesh.axis_names):
        raise InputError(f"there is no mesh with an axis {axis!r}")

    def put(leaf: np.ndarray) -> Any:
        if mesh is None:
            return leaf
        shard_axis = axis or ("model" if "model" in mesh.axis_names else mesh.axis_names[-1])
        return sharding.put(leaf, sharding.of(leaf.shape, mesh, shard_axis))

    if is_built_in(name):
        require(_kind_of(_TINY[name]))
        tiny = Pretrained(_TINY[name], {}, _byte_tokenizer()).with_random_weights(seed)
        return tiny._replace(params=jax.tree.map(lambda leaf: put(np.array(leaf, dtype)), tiny.params))
    files = model_files.at(name)
    try:
        hub_config = files.config()
        require(hub_config.get("model_type"))
        family = _FAMILIES[hub_config["model_type"]]
        # Check everything that does not need the weights before downloading them.
        if (activation := family.from_hub(hub_config, {})[0].activation) not in ACTIVATIONS:
            raise InputError(f"the model {name} uses the activation {activation}, which is not supported")
        if hub_config.get("quantization_config"):
            raise InputError(f"the model {name} is quantised, which is not supported")
        # Only Llama and Qwen need the tokenizer's settings files, so other models load offline from a cache without
        # them.
        is_llama = family.network is llama.Llama
        loaded = tokenizer_files.read(files, needs_settings=is_llama)
        hub_config, text = _with_known_tokens(hub_config, family, loaded.tokenizer, name), {}
        if hub_config["model_type"] in DECODERS:
            text = {"text" if is_llama else "stated_text": text_files.read(files, hub_config, loaded, is_llama)}
        tensors = files.tensors()
    except InputError:
        raise
    except Exception as error:  # tokenizers raises a bare Exception
        raise InputError(f"cannot read the model {name}: {error}") from error
    try:
        config, renamed = family.from_hub(hub_config, tensors)
        shapes = jax.eval_shape(lambda: family.init(config, jax.random.key(0)))
        params = hub_layout.from_hub(shapes, family.places(config), renamed, dtype, put)
        return Pretrained(dataclasses.replace(config, **text), params, loaded.tokenizer)
    except KeyError as error:
        raise InputError(f"the model {name} lacks the weight {error}") from error


def _with_known_tokens(hub_config: dict[str, Any], family: _Family, tokenizer: Tokenizer, name: str) -> dict[str, Any]:
    """A special token outside the vocabulary has no embedding, and would turn every output into NaN."""
    config = family.from_hub(hub_config, {})[0]
    for key, number in family.config_to_hub(config).items():
        if key.endswith("_token_id") and isinstance(number, int) and not 0 <= number < config.vocab_size:
            fallback = tokenizer.token_to_id("<|endoftext|>") if isinstance(config, gpt2.Gpt2Config) else None
            if fallback is None or fallback >= config.vocab_size:
                raise InputError(f"the model {name} has {key} = {number}, but only {config.vocab_size} tokens")
            return hub_config | {"bos_token_id": fallback}
    return hub_config


def load_helper(name: str | None, default: str, kind: str, advice: str) -> Pretrained:
    """Loads an auxiliary model, such as a judge. If `default` is unavailable, the error suggests `advice`."""
    try:
        return load(name or default, kinds=[kind])
    except InputError as error:
        if name:
            raise
        raise InputError(f"{default} is needed, but cannot be loaded; {advice} ({error})") from error


def save(model: Pretrained, folder: epath.PathLike) -> None:
    """Writes `config.json`, `model.safetensors` and `tokenizer.json`, with the hub's names and shapes.

    Adapters are merged into the weights, and a decoder also gets its chat template and special tokens.

    Args:
        model: To save trained weights, pass `model._replace(params=trained)`.
        folder: It is made if need be.

    Returns:
        Nothing; `load(folder)` opens the model again.

    >>> save(load("bert-tiny"), "my-bert")
    >>> load("my-bert").config.layers
    2
    """
    family, folder = _FAMILIES[model.kind], epath.Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    hub_config = {"model_type": model.kind} | family.config_to_hub(model.config)
    if text := getattr(model.config, "text", None):
        hub_config |= text_files.config_entries(text)
        text_files.write(text, model.config.max_length, folder)
    (folder / CONFIG).write_text(json.dumps(hub_config, indent=2))
    tensor_files.write(
        hub_layout.to_hub(decoders.merged(jax.tree.map(sharding.fetch, model.params)), family.places(model.config)),
        folder / WEIGHTS,
    )
    (folder / TOKENIZER).write_text(model.tokenizer.to_str())


def _byte_tokenizer() -> Tokenizer:
    """One token per byte, with T5's special tokens, so that a tiny model needs no download."""
    special = ["<pad>", "</s>", "<unk>", *(f"<extra_id_{i}>" for i in range(100))]
    pieces = special + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer
