"""Batched text generation with a key-value cache.

The prefix that all prompts share is prefilled once, and all rows attend to one copy of its cache. The rest of each
prompt is padded on the left, so that every row writes its next token at the same index of its own cache.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dam_jax.errors import InputError
from dam_jax.models.language import networks, texts
from dam_jax.models.language.texts import Prompt
from dam_jax.models.parts.decoders import ForwardOptions
from dam_jax.models.pretrained import Pretrained
from dam_kernels import causal_attention

_MASKED = -1e30  # a masked attention score; finite, so that a row of padding gives no NaN
_MIN_SHARED = 8  # tokens; a shorter shared prefix is not worth a separate prefill


class _Padded(NamedTuple):
    """`[rows, tokens]`, padded on the left."""

    tokens: Any
    is_real: Any


class _Sampling(NamedTuple):
    keys: Any  # one for each row
    temperature: Any
    top_p: Any  # None keeps every token


def generate(
    model: Pretrained,
    params: Any,
    prompts: Sequence[Prompt],
    max_tokens: int = 40,
    *,
    key: jax.Array | None = None,
    temperature: float = 1.0,
    top_p: float = 1.0,
    bias: Sequence[Mapping[int, float]] | None = None,
    batch_size: int = 64,
) -> list[str]:
    """Continues each prompt until the model's end token, or for `max_tokens`.

    Args:
        model: A decoder from `models.load`.
        params: Its weights. Put them on the device first if you call this often.
        prompts: Texts, or conversations as `chat` takes them.
        max_tokens: The maximum number of tokens to generate for each prompt.
        key: If given, tokens are sampled, and prompt i gets `fold_in(key, i)`. Otherwise decoding is greedy.
        temperature: Divides the logits before sampling.
        top_p: Nucleus sampling: only the most likely tokens, up to this total probability, can be drawn.
        bias: For each prompt, what to add to some tokens' logits at every step.
        batch_size: How many prompts are continued at once. It affects the result only through rounding.

    Returns:
        The text generated after each prompt, without special tokens.

    >>> model = models.load("llama-tiny")
    >>> len(generate(model, model.params, ["The soup", "A"], max_tokens=3))
    2
    """
    decoder, config = networks.of(model), model.config
    if max_tokens < 0 or batch_size < 1 or temperature <= 0 or not 0 < top_p <= 1:
        raise InputError(
            "max_tokens cannot be negative, batch_size and temperature must be positive, and top_p in (0, 1]"
        )
    if key is None and (temperature, top_p) != (1, 1):
        raise InputError("temperature and top_p act only on sampling, which needs a key")
    rows = [_prompt_tokens(model, text, max_tokens) for text in texts.rendered(model, prompts)]
    if bias is not None and len(bias) != len(rows):
        raise InputError(f"there are {len(rows)} prompts but {len(bias)} biases")
    if any(not 0 <= token < config.vocab_size for offsets in bias or () for token in offsets):
        raise InputError(f"a bias names a token that is not among the model's {config.vocab_size}")
    if not (rows and max_tokens):
        return [""] * len(rows)

    common = list(itertools.takewhile(lambda same: len(set(same)) == 1, zip(*(row[:-1] for row in rows))))
    skipped = len(common) if len(rows) > 1 and len(common) >= _MIN_SHARED else 0
    params, shared = jax.tree.map(jnp.asarray, params), _padded([rows[0][:skipped]], multiple=32)
    cache = _prefill_shared(decoder, config, params, shared) if skipped else None
    order, generated = sorted(range(len(rows)), key=lambda number: -len(rows[number])), dict[int, list[int]]()
    size = min(batch_size, _rounded_up(len(rows), multiple=1))
    for first in range(0, len(rows), size):
        # Pad the last batch with repeats, so that it needs no new compilation.
        numbers = np.resize(order[first : first + size], size)
        keys = None if key is None else jax.vmap(partial(jax.random.fold_in, key))(numbers)
        sampling = None if key is None else _Sampling(keys, temperature, None if top_p == 1 else top_p)
        suffixes = _padded([rows[number][skipped:] for number in numbers])
        added = None if bias is None else _as_rows([bias[number] for number in numbers], config.vocab_size)
        arguments = params, shared, cache, suffixes, max_tokens, sampling, added
        tokens, counts = jax.device_get(_generate(decoder, config, _rounded_up(max_tokens), *arguments))
        generated |= {number: row[:count].tolist() for number, row, count in zip(numbers, tokens, counts)}
    return [_decoded(model, row, generated[number]) for number, row in enumerate(rows)]


def _prompt_tokens(model: Pretrained, text: str, max_tokens: int) -> list[int]:
    ids, form = texts.tokenized(model, text).ids, model.config.text
    if not (ids := ids or [each for each in (form.start_id, *form.end_ids) if each is not None][:1]):
        raise InputError("a prompt is empty, and this model has no token to start from")
    if len(ids) + max_tokens > model.config.max_length:
        raise InputError(
            f"a prompt of {len(ids)} tokens plus max_tokens={max_tokens} exceeds the model's "
            f"{model.config.max_length} positions"
        )
    return ids


def _decoded(model: Pretrained, prompt: list[int], generated: list[int]) -> str:
    """Decodes together with the prompt, since some tokenizers drop a leading space."""
    prefix, whole = model.tokenizer.decode(prompt), model.tokenizer.decode(prompt + generated)
    return whole[len(prefix) :] if whole.startswith(prefix) else model.tokenizer.decode(generated)


def _rounded_up(count: int, multiple: int = 8) -> int:
    """Rounds up to a bucket. There are four between successive powers of two, so that few shapes are compiled."""
    step = max(multiple, 1 << max(count.bit_length() - 3, 0))
    return -(-count // step) * step


def _padded(rows: Sequence[Sequence[int]], multiple: int = 4) -> _Padded:
    length = _rounded_up(max(map(len, rows)), multiple)
    tokens = np.array([[0] * (length - len(row)) + list(row) for row in rows], np.int32)
    return _Padded(tokens, np.arange(length) >= length - np.array(list(map(len, rows)))[:, None])


def _as_rows(biases: Sequence[Mapping[int, float]], vocab_size: int) -> np.ndarray:
    rows = np.zeros((len(biases), vocab_size), np.float32)
    for row, bias in zip(rows, biases):
        row[list(bias)] = list(bias.values())
    return rows


def _prefill(
    decoder: ModuleType, config: Any, params: Any, prompts: _Padded, shared: _Padded | None, cache: Any
) -> Any:
    """Runs the tokens `prompts`, which follow `shared`.

    Returns their states, and their keys and values with heads first.
    """
    rows = len(prompts.tokens)
    before = jnp.zeros((rows, 0), bool) if shared is None else jnp.repeat(shared.is_real, rows, 0)
    is_real = jnp.concatenate([before, prompts.is_real], 1)

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, earlier: Any) -> Any:
        keys_values = keys, values
        if earlier is not None:
            keys_values = jax.tree.map(
                lambda old, new: jnp.concatenate([jnp.repeat(old, rows, 0).swapaxes(1, 2), new], 1),
                earlier,
                keys_values,
            )
        return causal_attention(queries, *keys_values, key_mask=is_real), (keys.swapaxes(1, 2), values.swapaxes(1, 2))

    positions = (is_real.cumsum(1) - 1).clip(0)[:, before.shape[1] :]
    return decoder.states(config, params, prompts.tokens, ForwardOptions(positions, attend, cache))


@partial(jax.jit, static_argnums=(0, 1))
def _prefill_shared(decoder: ModuleType, config: Any, params: Any, shared: _Padded) -> Any:
    def cache_of(params: Any, shared: _Padded) -> Any:
        return _prefill(decoder, config, params, shared, None, None)[1]

    return networks.with_auto_sharding(cache_of)(params, shared)


def _attend_to_caches(masks: Any, queries: jax.Array, keys: jax.Array, values: jax.Array, caches: Any) -> Any:
    """One new token per row attends to itself and to each cache `[rows or 1, heads, tokens, width]`, without copies."""
    rows, _, heads, width = keys.shape
    new = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    grouped = queries.reshape(rows, heads, -1, width) * width**-0.5
    sum_type = jnp.promote_types(queries.dtype, jnp.float32)

    def matmul(left: jax.Array, right: jax.Array, pattern: str) -> jax.Array:
        is_shared = len(right) < rows
        subscripts = pattern.replace(",r", ",") if is_shared else pattern
        return jnp.einsum(
            subscripts,
            left.astype(right.dtype),
            right[0] if is_shared else right,
            preferred_element_type=sum_type,
        )

    parts = [*zip(caches, masks), (new, jnp.ones((1, 1), bool))]
    scores = [
        jnp.where(mask[:, None, None], matmul(grouped, cache[0], "rhgd,rhtd->rhgt"), _MASKED) for cache, mask in parts
    ]
    ends = np.cumsum([each.shape[-1] for each in scores])[:-1]
    weights = jnp.split(jax.nn.softmax(jnp.concatenate(scores, -1)), ends, -1)
    mixed = sum(matmul(share, cache[1], "rhgt,rhtd->rhgd") for share, (cache, _) in zip(weights, parts))
    return jnp.reshape(mixed, queries.shape).astype(values.dtype), new


def _next_token(logits: jax.Array, sampling: _Sampling | None, step: Any) -> jax.Array:
    if sampling is None:
        return logits.argmax(-1).astype(jnp.int32)
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32)) / sampling.temperature
    if sampling.top_p is not None:
        ranked = jnp.sort(logits, descending=True)
        probabilities = jax.nn.softmax(ranked)
        threshold = jnp.where(probabilities.cumsum(-1) - probabilities < sampling.top_p, ranked, jnp.inf).min(
            -1, keepdims=True
        )
        logits = jnp.where(logits >= threshold, logits, -jnp.inf)
    draw = jax.vmap(lambda key, row: jax.random.categorical(jax.random.fold_in(key, step), row))
    return draw(sampling.keys, logits).astype(jnp.int32)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _generate(decoder: ModuleType, config: Any, capacity: int, *arguments: Any) -> tuple[jax.Array, jax.Array]:
    return networks.with_auto_sharding(partial(_decode_loop, decoder, config, capacity))(*arguments)


def _decode_loop(
    decoder: ModuleType,
    config: Any,
    capacity: int,
    params: Any,
    shared: _Padded,
    shared_cache: Any,
    prompts: _Padded,
    max_tokens: Any,
    sampling: _Sampling | None,
    bias: Any,
) -> tuple[jax.Array, jax.Array]:
    """Returns `[rows, room]` generated tokens, and the number in each row before its end token."""
    (rows, length), ends = prompts.tokens.shape, jnp.array(config.text.end_ids, jnp.int32)
    has_shared = shared_cache is not None
    states, cache = _prefill(decoder, config, params, prompts, shared if has_shared else None, shared_cache)
    cache = jax.tree.map(lambda leaf: jnp.pad(leaf, [(0, 0)] * (leaf.ndim - 2) + [(0, capacity), (0, 0)]), cache)
    prompt_lengths = prompts.is_real.sum(1, keepdims=True) + shared.is_real.sum()

    def emit(states: jax.Array, step: Any, tokens: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = states[:, -1] @ decoder.head(config, params)
        chosen = _next_token(logits if bias is None else logits + bias, sampling, step)
        return tokens.at[:, step].set(chosen), counts + ((counts == step) & ~jnp.isin(chosen, ends))

    def advance(carry: Any) -> Any:
        step, cache, tokens, counts = carry  # token `step` is the latest one generated
        masks = [jnp.concatenate([prompts.is_real, jnp.broadcast_to(jnp.arange(capacity) < step, (rows, capacity))], 1)]
        by_layer = _paired(cache, *[shared_cache] * has_shared)
        options = ForwardOptions(
            prompt_lengths + step, partial(_attend_to_caches, masks + [shared.is_real] * has_shared), by_layer
        )
        states, new = decoder.states(config, params, lax.dynamic_slice_in_dim(tokens, step, 1, 1), options)
        cache = jax.tree.map(lambda old, one: lax.dynamic_update_slice_in_dim(old, one, length + step, -2), cache, new)
        return step + 1, cache, *emit(states, step + 1, tokens, counts)

    def is_unfinished(carry: Any) -> jax.Array:
        return (carry[0] + 1 < max_tokens) & (carry[3] > carry[0]).any()

    first = emit(states, 0, jnp.zeros((rows, capacity), jnp.int32), jnp.zeros(rows, jnp.int32))
    return lax.while_loop(is_unfinished, advance, (jnp.int32(0), cache, *first))[2:]


def _paired(*caches: Any) -> Any:
    """Groups the caches by layer. A decoder's cache is either a list of layers or arrays stacked over the layers."""
    return list(zip(*caches)) if isinstance(caches[0], list) else caches
