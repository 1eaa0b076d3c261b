"""Llama, Qwen, GPT-2, T5, BART, BERT and the Mogrifier LSTM, written to be differentiated twice, and their weights."""

from dam_jax.models import language
from dam_jax.models.bart import Bart, BartConfig
from dam_jax.models.bert import Bert, BertConfig
from dam_jax.models.mogrifier import Mogrifier, MogrifierConfig
from dam_jax.models.pretrained import Pretrained, load, save
from dam_jax.models.t5 import T5, T5Config

__all__ = [
    "T5",
    "Bart",
    "BartConfig",
    "Bert",
    "BertConfig",
    "Mogrifier",
    "MogrifierConfig",
    "Pretrained",
    "T5Config",
    "language",
    "load",
    "save",
]
