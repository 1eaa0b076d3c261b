"""The mixtures of experts in Shah et al. (2020), after Guo et al. (2018), with an expert for each training client."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dam_jax.kyc.heads import paper
from dam_jax.kyc.heads.interface import Head, HeadBatch, Sizes, cross_entropy, mean_over_units
from dam_jax.kyc.heads.layers import Params, linear, new_linear, with_hidden_layer
from dam_jax.kyc.heads.paper import Digest, Inputs, Logits
from dam_jax.models.parts.layers import AnyArray

_OTHERS_WEIGHT, _ENTROPY_WEIGHT = 0.8, 0.1  # in the loss, from the KYC authors' code
_EXCLUDED = -1e4  # the gate's logit for an expert that is left out

GateLogits = Float[AnyArray, "units experts"]


def _mixed(params: Params, x: Inputs, gate: GateLogits) -> Logits:
    """log sum_e softmax(gate)_e softmax(logits_e), where expert e's logits are the shared layer's plus its own."""
    shared, experts = linear(params["out"], x), params["experts"]
    if "kernel" in experts:
        expert_logits = jnp.einsum("ud,edk->uek", x, experts["kernel"])
        by_expert = jax.nn.log_softmax(shared[:, None] + expert_logits + experts["bias"])
        return jax.nn.logsumexp(jax.nn.log_softmax(gate)[..., None] + by_expert, 1)
    # An expert that is a bias rescales the shared probabilities, so no [units, experts, classes] array is needed.
    log_p, scales = jax.nn.log_softmax(shared), jnp.exp(experts["bias"])
    normalisers = jnp.exp(log_p) @ scales.T
    return log_p + jnp.log((jax.nn.softmax(gate) / normalisers) @ scales)


def _mixture(reads: Literal["nothing", "sketch"]) -> Head:
    """The gate reads the digest if there is one, and otherwise the features."""
    gate_reads_digest = reads == "sketch"

    def extra_layers(key: Array, sizes: Sizes, out: Params) -> Params:
        experts = {"bias": jnp.zeros((sizes.experts, sizes.classes))}
        if sizes.expert_kernels:
            experts["kernel"] = jnp.zeros((sizes.experts, sizes.inputs, sizes.classes))
        gate_inputs = sizes.digest if gate_reads_digest else sizes.inputs
        return {"experts": experts, "gate": new_linear(key, gate_inputs, sizes.experts, scale=0.1)}

    def gate_logits(params: Params, x: Inputs, digest: Digest) -> GateLogits:
        logits = linear(params["gate"], digest if gate_reads_digest else x)
        return jnp.broadcast_to(logits, (len(x), len(params["gate"]["bias"])))

    head = paper.head(reads, extra_layers, lambda params, x, digest: _mixed(params, x, gate_logits(params, x, digest)))

    def loss(params: Params, features: Any, batch: HeadBatch, plain: Params | None = None) -> Array:
        """CE(the client's own expert) + 0.8 CE(the mixture of the others) + 0.1 entropy(the gate over the others)."""
        x = with_hidden_layer(params, features)
        gate = gate_logits(params, x, head.digest(params, batch.client_features))
        is_own = jnp.broadcast_to(jnp.arange(gate.shape[-1]) == batch.client, gate.shape)
        others = jax.nn.log_softmax(jnp.where(is_own, _EXCLUDED, gate))
        own_loss = cross_entropy(_mixed(params, x, jnp.where(is_own, 0.0, _EXCLUDED)), batch.targets)
        others_loss = cross_entropy(_mixed(params, x, others), batch.targets)
        entropy = -mean_over_units((jnp.exp(others) * others).sum(-1), batch.targets)
        return own_loss + _OTHERS_WEIGHT * others_loss + _ENTROPY_WEIGHT * entropy

    return head._replace(loss=loss)


GATED_BY_FEATURES = _mixture("nothing")
GATED_BY_DIGEST = _mixture("sketch")
