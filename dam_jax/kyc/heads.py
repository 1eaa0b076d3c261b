"""The heads, as one table: from a unit's features and its client's digest to log-probabilities.

A model's `weights` has the plain head under "none", and its chosen head, if another, under that one's name.
Every function here takes the units of one client.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_jax.kyc.corrections import CORRECTIONS
from dam_jax.kyc.dense_layers import Params, linear, new_linear
from dam_kernels import sparse_counts

PLAIN, COUNTS = "none", "counts"
_MIXTURE_WEIGHT, _ENTROPY_WEIGHT = 0.8, 0.1  # of the MoE's loss, from the KYC authors' code
_EXCLUDED = -1e4


class Sizes(NamedTuple):
    task: str
    features: int
    hidden: int  # further features, from a layer of the head's own; may be 0
    classes: int
    experts: int  # training clients
    sketch: int
    sketch_hidden: int
    digest: int

    @property
    def inputs(self) -> int:
        return self.features + self.hidden


class Head(NamedTuple):
    """Its functions get the head's params, with an output layer under "out"."""

    reads: Literal["nothing", "sketch", "counts"]
    init: Callable[[jax.Array, Sizes, Params], Params]  # what it has beside the output layer, which it is given
    logits: Callable[[Params, jax.Array, jax.Array], jax.Array]  # (params, x, g)
    gate: Callable[[Params, jax.Array, jax.Array], jax.Array] | None = None  # the logits of a mixture's experts


def _with_digest(x: jax.Array, g: jax.Array) -> jax.Array:
    return jnp.concatenate([x, jnp.broadcast_to(g, (len(x), len(g)))], -1)


def _new_deep(key: jax.Array, sizes: Sizes, out: Params) -> Params:
    width = min(sizes.inputs, 256)
    return {"up": new_linear(key, sizes.inputs + sizes.digest, width), "down": new_linear(key, width, sizes.inputs, 0)}


def _deep(params: Params, x: jax.Array, g: jax.Array) -> jax.Array:
    # Added to x, so that a head can start from the output layer that its trunk was trained with.
    return linear(params["out"], x + linear(params["down"], jax.nn.relu(linear(params["up"], _with_digest(x, g)))))


def _decompose(params: Params, x: jax.Array, g: jax.Array) -> jax.Array:
    share = jax.nn.sigmoid(linear(params["share"], g))
    return share * linear(params["out"], x) + (1 - share) * linear(params["other"], x)


def _new_experts(key: jax.Array, sizes: Sizes, gate_inputs: int) -> Params:
    """Each expert is the shared output layer plus its own; for a language model, plus only a bias."""
    experts = {"bias": jnp.zeros((sizes.experts, sizes.classes))}
    if sizes.task != "lm":
        experts["kernel"] = jnp.zeros((sizes.experts, sizes.inputs, sizes.classes))
    return {"experts": experts, "gate": new_linear(key, gate_inputs, sizes.experts, 0.1)}


def _mixture(params: Params, x: jax.Array, gate: jax.Array) -> jax.Array:
    shared, experts = linear(params["out"], x), params["experts"]
    if "kernel" in experts:
        each = jax.nn.log_softmax(shared[:, None] + jnp.einsum("ud,edk->uek", x, experts["kernel"]) + experts["bias"])
        return jax.nn.logsumexp(jax.nn.log_softmax(gate)[..., None] + each, 1)
    # An expert that is a bias rescales the shared probabilities, so no [units, experts, words] array is needed.
    log_p, scales = jax.nn.log_softmax(shared), jnp.exp(experts["bias"])
    return log_p + jnp.log((jax.nn.softmax(gate) / (jnp.exp(log_p) @ scales.T)) @ scales)


def _mixture_head(reads: Any, gate_inputs: Callable[[Sizes], int], read: Callable[..., jax.Array]) -> Head:
    def gate(params: Params, x: jax.Array, g: jax.Array) -> jax.Array:
        return jnp.broadcast_to(linear(params["gate"], read(x, g)), (len(x), len(params["gate"]["bias"])))

    return Head(
        reads,
        lambda key, sizes, out: _new_experts(key, sizes, gate_inputs(sizes)),
        lambda params, x, g: _mixture(params, x, gate(params, x, g)),
        gate,
    )


HEADS = {
    PLAIN: Head("nothing", lambda key, sizes, out: {}, lambda params, x, g: linear(params["out"], x)),
    "concat": Head(
        "sketch",
        lambda key, sizes, out: {"client": new_linear(key, sizes.digest, sizes.classes, 0)},
        lambda params, x, g: linear(params["out"], x) + linear(params["client"], g),
    ),
    "deep": Head("sketch", _new_deep, _deep),
    "decompose": Head(
        "sketch", lambda key, sizes, out: {"other": out, "share": new_linear(key, sizes.digest, 1)}, _decompose
    ),
    "moe": _mixture_head("nothing", lambda sizes: sizes.inputs, lambda x, g: x),
    "moe-g": _mixture_head("sketch", lambda sizes: sizes.digest, lambda x, g: g),
}


def reads(name: str) -> str:
    return "counts" if name == COUNTS else HEADS[name].reads


def init(name: str, sizes: Sizes, key: jax.Array, plain: Params | None = None) -> Params:
    """Any head but the counts head starts as a copy of the `plain` one, where there is one."""
    keys = jax.random.split(key, 4)
    if name == COUNTS:
        return CORRECTIONS[sizes.task].init(keys[1], sizes.inputs, sizes.classes) | {"trust": jnp.ones(())}
    params = dict(plain or {"out": new_linear(keys[0], sizes.inputs, sizes.classes, 0)})
    if sizes.hidden and plain is None:
        params["hidden"] = new_linear(keys[0], sizes.features, sizes.hidden)
    params |= HEADS[name].init(keys[1], sizes, params["out"])
    if reads(name) == "sketch":
        params["first"] = new_linear(keys[2], sizes.sketch, sizes.sketch_hidden, sizes.sketch**0.5)  # of a unit vector
        params["second"] = new_linear(keys[3], sizes.sketch_hidden, sizes.digest)
    return params


def digest(name: str, task: str, weights: Params, evidence: Any) -> jax.Array:
    """One client's. For the paper's heads, g = Linear(ReLU(Linear(S)))."""
    params = weights[name]
    if reads(name) != "sketch":
        return CORRECTIONS[task].digest(params, evidence) if name == COUNTS else jnp.zeros(1)
    is_sparse, kernel = isinstance(evidence, sparse_counts.Sketches), params["first"]["kernel"]
    projected = sparse_counts.project(evidence, kernel)[0] if is_sparse else evidence @ kernel
    return linear(params["second"], jax.nn.relu(projected + params["first"]["bias"]))


def _inputs(params: Params, x: jax.Array) -> jax.Array:
    return jnp.concatenate([x, jax.nn.relu(linear(params["hidden"], x))], -1) if "hidden" in params else x


def log_probabilities(name: str, task: str, weights: Params, x: jax.Array, g: jax.Array, cues: jax.Array) -> jax.Array:
    """`[units, classes]`."""
    params = weights[name]
    if name != COUNTS:
        return jax.nn.log_softmax(HEADS[name].logits(params, _inputs(params, x), g))
    # The plain head learns as if alone, so that it is the fair comparison and what a trust of 0 gives back.
    x = _inputs(weights[PLAIN], x)
    x, logits, trust = lax.stop_gradient((x, linear(weights[PLAIN]["out"], x), params["trust"]))
    correction = CORRECTIONS[task]
    shift = jnp.maximum(trust, correction.least_trust(g)) * correction.shift(params, x, logits, g, cues)
    return jax.nn.log_softmax(logits + shift)


def squared_outputs(weights: Params) -> Any:
    """Of the matrices that turn features into logits."""
    layers = [head[name] for head in weights.values() for name in ("out", "other", "experts") if name in head]
    return sum((layer["kernel"] ** 2).sum() for layer in layers if "kernel" in layer)


class Units(NamedTuple):
    """What a head learns from, beside the features."""

    targets: Any  # negative where there is no unit
    cues: Any
    evidence: Any
    client: Any


def loss(name: str, task: str, weights: Params, x: jax.Array, units: Units) -> jax.Array:
    """The mean cross-entropy. A mixture's is its own expert's, plus that of the others mixed, plus their entropy."""
    real = units.targets >= 0

    def mean(values: jax.Array) -> jax.Array:
        return jnp.where(real, values, 0).sum() / jnp.maximum(real.sum(), 1)

    def surprise(log_p: jax.Array) -> jax.Array:
        return -mean(jnp.where(units.targets[:, None] == jnp.arange(log_p.shape[-1]), log_p, 0).sum(-1))

    g = digest(name, task, weights, units.evidence)
    if name == COUNTS or (gate_of := HEADS[name].gate) is None:
        return surprise(log_probabilities(name, task, weights, x, g, units.cues))
    params = weights[name]
    x = _inputs(params, x)
    gate = gate_of(params, x, g)
    own = jnp.broadcast_to(jnp.arange(gate.shape[-1]) == units.client, gate.shape)
    others = jax.nn.log_softmax(jnp.where(own, _EXCLUDED, gate))
    return (
        surprise(_mixture(params, x, jnp.where(own, 0.0, _EXCLUDED)))
        + _MIXTURE_WEIGHT * surprise(_mixture(params, x, others))
        - _ENTROPY_WEIGHT * mean((jnp.exp(others) * others).sum(-1))
    )
