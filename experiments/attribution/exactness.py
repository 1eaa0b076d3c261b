"""Compares `run.grad` with `jax.grad` through a short run of a pretrained decoder, in float64.

    python -m experiments.attribution.exactness

LoRA adapters on every matrix take three AdamW steps on embeddings of model-written sentences.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dam_jax import models, training
from dam_jax.models import language
from experiments import common

TEXTS = [
    ["The soup was cold.", "Rain is due at noon."],
    ["Our cat is Miso.", "The tea was hot."],
    ["It broke.", "Go on."],
]
QUERY, LENGTH, WRT = "The soup was hot.", 8, ("weights", "hyper", "params", "batches")


def optimizer(hyper: dict[str, Any]) -> optax.GradientTransformation:
    return optax.adamw(lambda step: hyper["rates"][step], eps_root=1e-6, weight_decay=hyper["decay"])


def errors(name: str) -> dict[str, float]:
    """The norm of each gradient's error, over its own norm."""
    key = jax.random.key(0)
    model = language.with_lora(models.load(name, dtype=np.float64), key=key).on_device()
    mask, terms = language.select(model, parts=("lora",)), language.loss_terms(model)
    *batches, query = (language.encode(model, item, LENGTH, truncate=True) for item in (*TEXTS, [QUERY]))
    batches = jax.tree.map(lambda *same: jnp.stack(same), *(language.embed(model.params, item) for item in batches))
    hyper = {"rates": jnp.linspace(1e-3, 5e-4, len(TEXTS)), "decay": jnp.array(0.1)}

    def measure(params: Any) -> jax.Array:
        return terms(params, query, key).mean()

    def plain(weights: jax.Array, hyper: Any, params: Any, embeddings: jax.Array) -> jax.Array:
        def joined(adapters: Any) -> Any:
            return jax.tree.map(lambda old, new: old if new is None else new, params, adapters)

        def step(carry: Any, item: Any) -> tuple[Any, None]:
            grads = jax.grad(lambda adapters: jnp.mean(item[0] * terms(joined(adapters), item[1], key)))(carry[0])
            changes, state = optimizer(hyper).update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], changes), state), None

        start = jax.tree.map(lambda leaf, is_trained: leaf if is_trained else None, params, mask)
        steps = weights, batches._replace(embeddings=embeddings)
        return measure(joined(jax.lax.scan(step, (start, optimizer(hyper).init(start)), steps)[0][0]))

    def losses(params: Any, batch: language.Embedded, key: jax.Array, hyper: Any) -> jax.Array:
        return terms(params, batch, key)

    each = [language.Embedded(*item) for item in zip(*batches)]
    found = training.record(losses, model.params, each, key, optimizer=optimizer, hyper=hyper, mask=mask).grad(
        measure, WRT
    )
    found["batches"] = np.stack([item.embeddings for item in found["batches"]])
    expected = jax.jit(jax.grad(plain, (0, 1, 2, 3)))(
        jnp.ones(batches.tokens.shape), hyper, model.params, batches.embeddings
    )
    return {
        name: float(optax.tree.norm(optax.tree.sub(found[name], item)) / optax.tree.norm(item))
        for name, item in zip(WRT, expected)
    }


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()
    with jax.enable_x64():
        result = {"model": options.model, "errors": errors(options.model), "machine": common.machine()}
    common.save(options.out / "attribution_exactness.json", result)
    print(result["errors"])


if __name__ == "__main__":
    main()
