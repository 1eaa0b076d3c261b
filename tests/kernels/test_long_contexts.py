"""Attention and the cross-entropy equal their plain definitions to the second derivative, in linear memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dam_kernels import causal_attention, softmax_cross_entropy
from tests.meta.helpers import normal, worst_error


def plain_attention(queries, keys, values, window, key_mask, segments=None):
    keys, values = (jnp.repeat(each, queries.shape[-2] // keys.shape[-2], -2) for each in (keys, values))
    behind = np.arange(keys.shape[-3])[-queries.shape[-3] :, None] - np.arange(keys.shape[-3])
    visible = (behind >= 0) & (behind < (window or np.inf)) & key_mask[..., None, None, :]
    if segments is not None:
        visible &= (segments[..., -queries.shape[-3] :, None] == segments[..., None, :])[..., None, :, :]
    weights = visible * jnp.exp(jnp.einsum("...qhd,...khd->...hqk", queries, keys) / queries.shape[-1] ** 0.5)
    weights /= weights.sum(-1, keepdims=True) + ~visible.any(-1, keepdims=True)
    return jnp.einsum("...hqk,...khd->...qhd", weights, values)


def to_second_order(function, *arguments):
    def slopes(arguments):
        return jax.grad(lambda own: jnp.sin(function(*own)).sum())(arguments)

    @jax.jit
    def overrides(arguments):
        first, back = jax.vjp(slopes, arguments)
        return function(*arguments), first, back(arguments)

    return overrides(arguments)


@pytest.mark.usefixtures("float64")
@settings(max_examples=8)
@given(
    st.sampled_from([(), (2,)]),
    st.sampled_from([13, 5, 1]),
    st.sampled_from([0, 3]),
    st.sampled_from([(4, 2), (2, 2), (3, 1)]),
    st.sampled_from([2, None, 7]),
    st.sampled_from([3, 16]),
    st.booleans(),
)
def test_attention(batch, tokens, cached, heads, window, block, is_padded):
    length = tokens + cached
    arrays = (
        normal(*batch, tokens, heads[0], 4),
        normal(*batch, length, heads[1], 4, seed=1),
        normal(*batch, length, heads[1], 3),
    )
    key_mask = np.broadcast_to((np.arange(length) % 5 > 1) | (not is_padded), (*batch, length))
    options = {"window": window, "key_mask": key_mask if is_padded else None, "block": block}
    actual = to_second_order(lambda *own: causal_attention(*own, **options), *arrays)
    assert worst_error(actual, to_second_order(lambda *own: plain_attention(*own, window, key_mask), *arrays)) < 1e-9


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("window", "block"), [(None, 64), (None, 3), (3, 2)])
def test_packed_sequences_do_not_see_each_other(window, block):
    arrays = normal(2, 11, 2, 4), normal(2, 13, 1, 4, seed=1), normal(2, 13, 1, 3)
    segments, key_mask = np.array([np.repeat([4, 2, 7], [5, 1, 7]), np.zeros(13, int)]), normal(2, 13) > -1
    options = {"window": window, "key_mask": key_mask, "segments": segments}
    actual = to_second_order(lambda *own: causal_attention(*own, **options, block=block), *arrays)
    assert worst_error(actual, to_second_order(lambda *own: plain_attention(*own, **options), *arrays)) < 1e-9


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("block", [3, 64])
def test_cross_entropy(block):
    labels = np.array([[0, 6, -100, 2, 2], [-1, 5, 1, 3, 4]])

    def plain(hidden, head):
        return -(jax.nn.log_softmax(hidden @ head) * jax.nn.one_hot(labels, 7)).sum(-1)

    arrays = normal(2, 5, 4), 300 * normal(4, 7) if block == 64 else normal(4, 7)
    actual = to_second_order(lambda *own: softmax_cross_entropy(*own, labels, block=block), *arrays)
    assert worst_error(actual, to_second_order(plain, *arrays)) < 1e-9


def test_a_label_past_the_head_is_not_scored_as_another_and_an_unscored_state_is_not_read():
    hidden = jnp.ones((3, 2)).at[2].set(jnp.nan)
    found = softmax_cross_entropy(hidden, jnp.ones((2, 300)), np.array([255, 300, -1]))
    np.testing.assert_allclose(found, [np.log(300), np.nan, 0], rtol=1e-6)


def test_bfloat16_comes_back_as_it_went_in():
    x = jnp.asarray(normal(9, 2, 4), jnp.bfloat16)
    found = causal_attention(x, x, x, block=4)
    assert found.dtype == jnp.bfloat16
    assert (
        worst_error(found.astype("float32"), plain_attention(*[x.astype("float32")] * 3, None, np.ones(9, bool))) < 0.02
    )


def test_memory_under_grad_of_grad_is_linear():
    def loss(w, x):
        heads = (x @ w).reshape(len(x), 2, -1)
        mixed = causal_attention(heads, heads[:, :1], heads[:, 1:]).reshape(x.shape)
        return softmax_cross_entropy(mixed, jnp.tile(w, 256), jnp.zeros(len(x), int)).mean()

    def temporary_bytes(tokens):
        twice = jax.jit(jax.grad(lambda w, x: (jax.grad(loss)(w, x) ** 2).sum()))
        return twice.lower(jnp.ones((16, 16)), jnp.ones((tokens, 16))).compile().memory_analysis().temp_size_in_bytes

    short, long = temporary_bytes(2048), temporary_bytes(8192)
    assert long < 4.5 * short and long < 8192 * 4096 * 4 * 2  # plain JAX keeps many arrays of all logits


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: causal_attention(x[0], x[0], x[0]), "tokens, heads, width"),
        (lambda x: causal_attention(x, x[:, :2], x[:, :2]), "a multiple of their heads"),
        (lambda x: causal_attention(x, x[:2], x[:2]), "a key for every query"),
        (lambda x: causal_attention(x, x, x, window=0), "window"),
        (lambda x: causal_attention(x, x, x, key_mask=np.ones((5, 5))), "key_mask"),
        (lambda x: causal_attention(x, x, x, block=0), "block"),
        (lambda x: softmax_cross_entropy(x, x[0], np.zeros((5, 3), int)), r"head \[width, classes\]"),
        (lambda x: softmax_cross_entropy(x, x[0].T, np.zeros((5, 3))), "integers"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((5, 3, 4)))
