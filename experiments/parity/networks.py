"""Our models against transformers' PyTorch ones.

python -m experiments.parity.networks [MODEL...]            pretrained models; adds them to results/parity.json
python -m experiments.parity.networks --fixtures [NAME...]  rewrites the tiny stored outputs that the tests use
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers

from dam_jax import models
from dam_jax.models import decoding, pretrained
from experiments import common

FIXTURES = Path(__file__).parents[2] / "tests" / "models" / "stored"
MODELS = [
    "google-t5/t5-small",
    "google/flan-t5-small",
    "facebook/bart-base",
    "google-bert/bert-base-cased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilgpt2",
]
SOURCES = [
    "translate English to German: The soup was cold, and nobody came to take it back.",
    "The staff were <extra_id_0>.",
    "summarize: " + "the train left late, stopped twice, and still arrived on time. " * 12,
]
TARGETS = ["Die Suppe war kalt, und niemand kam.", "<extra_id_0> kind", "the train was on time"]
CLASSES = {
    "t5": transformers.T5ForConditionalGeneration,
    "bart": transformers.BartForConditionalGeneration,
    "bert": transformers.BertModel,
    "roberta": transformers.RobertaModel,
    "xlm-roberta": transformers.XLMRobertaModel,
    "distilbert": transformers.DistilBertModel,
    "gpt2": transformers.GPT2LMHeadModel,
    "llama": transformers.LlamaForCausalLM,
    "qwen2": transformers.Qwen2ForCausalLM,
    "qwen3": transformers.Qwen3ForCausalLM,
}
_T5 = {
    "d_model": 12, "d_kv": 4, "num_heads": 2, "d_ff": 20, "num_layers": 2, "num_decoder_layers": 3,
    "relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "decoder_start_token_id": 0,
}  # fmt: skip
_BERT = {
    "vocab_size": 24, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20,
    "max_position_embeddings": 20,
}  # fmt: skip
_DECODER = _BERT | {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 16, "eos_token_id": 1}
_LLAMA_3 = {
    "rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
TINY = {
    "v1_0": transformers.T5Config(vocab_size=24, **_T5),
    "v1_1": transformers.T5Config(vocab_size=24, **_T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    "bart": transformers.BartConfig(
        vocab_size=24, d_model=12, encoder_layers=2, decoder_layers=3, encoder_attention_heads=3,
        decoder_attention_heads=3, encoder_ffn_dim=20, decoder_ffn_dim=20, max_position_embeddings=20,
        scale_embedding=True, pad_token_id=0, bos_token_id=2, eos_token_id=1, decoder_start_token_id=0,
    ),
    "bert": transformers.BertConfig(**_BERT),
    "roberta": transformers.RobertaConfig(**_BERT, type_vocab_size=1),
    "xlm-roberta": transformers.XLMRobertaConfig(**_BERT, layer_norm_eps=1e-5),
    "distilbert": transformers.DistilBertConfig(
        vocab_size=24, dim=12, n_layers=2, n_heads=3, hidden_dim=20, max_position_embeddings=20
    ),
    "gpt2": transformers.GPT2Config(
        vocab_size=24, n_embd=12, n_layer=2, n_head=3, n_positions=20, bos_token_id=1, eos_token_id=1
    ),
    "llama": transformers.LlamaConfig(
        **_DECODER, tie_word_embeddings=True, attention_bias=True, mlp_bias=True,
        rope_parameters={"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
    ),
    "llama3": transformers.LlamaConfig(
        **_DECODER | {"max_position_embeddings": 256}, head_dim=8, rope_parameters=_LLAMA_3
    ),
    "qwen2": transformers.Qwen2Config(**_DECODER),
    "qwen3": transformers.Qwen3Config(**_DECODER, head_dim=6, tie_word_embeddings=True),
}  # fmt: skip


def their_outputs(model: Any, *inputs: np.ndarray) -> np.ndarray:
    """Logits, or BERT's last states, for as many of (source, mask, fed) as the model takes."""
    named = dict(zip(("input_ids", "attention_mask", "decoder_input_ids"), map(torch.tensor, inputs)))
    return model(**named)[0].numpy()


def inputs_of(kind: str, source: np.ndarray, mask: np.ndarray, fed: np.ndarray) -> tuple[np.ndarray, ...]:
    return (source, mask, fed)[: 2 if kind in pretrained.ENCODERS else 3 if kind in ("t5", "bart") else 1]


def compare(name: str) -> dict[str, float | bool]:
    ours = models.load(name)
    theirs, network = CLASSES[ours.kind].from_pretrained(name, dtype=torch.float32).eval(), ours.network()
    ours.tokenizer.enable_padding(pad_id=getattr(ours.config, "pad_id", 0))
    sources, targets = ours.tokenizer.encode_batch(SOURCES), ours.tokenizer.encode_batch(TARGETS)
    source, mask = np.array([e.ids for e in sources]), np.array([e.attention_mask for e in sources]) > 0
    fed = np.array([[getattr(ours.config, "start_id", 0), *e.ids[:-1]] for e in targets])
    inputs = inputs_of(ours.kind, source, mask, fed)
    actual, expected = jax.jit(network.apply)({"params": ours.params}, *inputs), their_outputs(theirs, *inputs)
    result = {
        "largest_output": np.abs(expected).max().item(),
        "largest_difference": np.abs(actual - expected).max().item(),
    }
    if len(inputs) == 3:
        tokens = np.asarray(decoding.greedy(network, ours.params, source, mask, 16))
        best = their_outputs(theirs, source, mask, np.concatenate([fed[:, :1], tokens[:, :-1]], 1)).argmax(-1)
        result["same_greedy_tokens"] = bool((best == tokens)[tokens != ours.config.pad_id].all())
    exact = their_outputs(theirs.double(), *inputs)
    if ours.kind in pretrained.ENCODERS:  # which tells rounding from a wrong formula
        with jax.enable_x64():
            params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), ours.params)
            precise = np.asarray(jax.jit(network.apply)({"params": params}, *inputs))
        result["difference_in_float64"] = np.abs(precise - exact).max().item()
    return result | {"pytorch_float32_against_float64": np.abs(expected - exact).max().item()}


def write_fixture(name: str) -> None:
    torch.manual_seed(0)
    config = TINY[name]
    model = CLASSES[config.model_type](config).eval()
    if name == "v1_1":
        model.lm_head.weight = torch.nn.Parameter(torch.empty(24, 12))
    for parameter_name, parameter in model.named_parameters():
        is_scale = ("norm" in parameter_name.lower() or "ln_" in parameter_name) and parameter_name.endswith("weight")
        parameter.normal_(float(is_scale), 0.4)
    if name == "bart":
        model.final_logits_bias.normal_(0, 0.4)
    source, fed = torch.randint(2, 24, (3, 17)).numpy(), torch.randint(2, 24, (3, 15)).numpy()
    mask = np.arange(17) < np.array([[17], [9], [2]])
    inputs = inputs_of(config.model_type, np.where(mask, source, config.pad_token_id or 0), mask, fed)
    model.save_pretrained(FIXTURES / name)
    (FIXTURES / name / "generation_config.json").unlink(missing_ok=True)
    stored = dict(zip(("source", "mask", "fed"), inputs))
    np.savez(FIXTURES / name / "outputs.npz", **stored, logits=their_outputs(model, *inputs))


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--fixtures", action="store_true")
    options = parser.parse_args()
    path = options.out / "parity.json"
    torch.set_grad_enabled(False)
    jax.config.update("jax_default_matmul_precision", "highest")
    if options.fixtures:
        for name in options.names or TINY:
            write_fixture(name)
        return
    result = {"models": {}} | common.load(path) | {"machine": common.machine("torch", "transformers")}
    for name in options.names or MODELS:
        result["models"][name] = compare(name)
        print(name, result["models"][name])
        common.save(path, result)


if __name__ == "__main__":
    main()
