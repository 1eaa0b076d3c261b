"""Losses, masks, adapters and generation for a Llama, Qwen or GPT-2 from `models.load`.

See docs/guides/language-models.md.
"""

from dam_jax.models.language.generation import generate
from dam_jax.models.language.losses import Embedded, embed, logits, loss, loss_terms, token_losses
from dam_jax.models.language.parts import select, with_lora
from dam_jax.models.language.templates import chat
from dam_jax.models.language.texts import Batch, chunks, encode

__all__ = [
    "Batch",
    "Embedded",
    "chat",
    "chunks",
    "embed",
    "encode",
    "generate",
    "logits",
    "loss",
    "loss_terms",
    "select",
    "token_losses",
    "with_lora",
]
