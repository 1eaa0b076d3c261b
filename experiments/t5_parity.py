"""Our T5 against transformers' PyTorch model.

python -m experiments.t5_parity              pretrained models; writes results/t5_parity.json
python -m experiments.t5_parity --fixtures   rewrites the tiny stored outputs that the tests use
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import torch
import transformers

from dam_jax import models
from dam_jax.models import decoding
from experiments import common

FIXTURES = Path(__file__).parents[1] / "tests" / "models" / "stored"
SOURCES = [
    "translate English to German: The soup was cold, and nobody came to take it back.",
    "The staff were <extra_id_0>.",
    "summarize: " + "the train left late, stopped twice, and still arrived on time. " * 12,
]
TARGETS = ["Die Suppe war kalt, und niemand kam.", "<extra_id_0> kind", "the train was on time"]


@torch.no_grad()
def compare(name: str) -> dict[str, float | bool]:
    ours = models.load(name)
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(SOURCES, padding=True, return_tensors="pt")
    fed = theirs._shift_right(tokenizer(TARGETS, padding=True, return_tensors="pt").input_ids)
    source, mask, network = inputs.input_ids.numpy(), inputs.attention_mask.numpy() > 0, models.T5(ours.config)
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(jax.jit(network.apply)({"params": ours.params}, source, mask, fed.numpy()))
        tokens = np.asarray(decoding.greedy(network, ours.params, source, mask, 16))
    expected = theirs(**inputs, decoder_input_ids=fed).logits.numpy()
    generated = theirs.generate(**inputs, max_new_tokens=16, num_beams=1, do_sample=False)[:, 1:].numpy()
    exact = theirs.double()(**inputs, decoder_input_ids=fed).logits.numpy()
    return {
        "largest_logit": float(np.abs(expected).max()),
        "largest_difference": float(np.abs(logits - expected).max()),
        "pytorch_float32_against_float64": float(np.abs(expected - exact).max()),
        "same_greedy_tokens": bool((tokens[:, : generated.shape[1]] == generated).all()),
    }


@torch.no_grad()
def write_fixture(name: str, gated: bool) -> None:
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=24, d_model=12, d_kv=4, num_heads=2, d_ff=20, num_layers=2, num_decoder_layers=3,
        relative_attention_num_buckets=8, relative_attention_max_distance=12, decoder_start_token_id=0,
        feed_forward_proj="gated-gelu" if gated else "relu", tie_word_embeddings=not gated,
    )  # fmt: skip
    model = transformers.T5ForConditionalGeneration(config).eval()
    if gated:
        model.lm_head.weight = torch.nn.Parameter(torch.empty(24, 12))
    for parameter_name, parameter in model.named_parameters():
        parameter.normal_(1.0 if "norm" in parameter_name else 0.0, 0.4)
    source, fed = torch.randint(2, 24, (3, 17)), torch.randint(2, 24, (3, 15))
    mask = torch.arange(17) < torch.tensor([[17], [9], [2]])
    source *= mask
    logits = model(input_ids=source, attention_mask=mask, decoder_input_ids=fed).logits
    model.save_pretrained(FIXTURES / name)
    (FIXTURES / name / "generation_config.json").unlink()
    np.savez(FIXTURES / name / "outputs.npz", source=source, mask=mask, fed=fed, logits=logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["google-t5/t5-small", "google/flan-t5-small"])
    parser.add_argument("--fixtures", action="store_true")
    options = parser.parse_args()
    if options.fixtures:
        write_fixture("v1_0", gated=False)
        write_fixture("v1_1", gated=True)
        return
    result = {name: compare(name) for name in options.models}
    print(result)
    common.save(
        common.RESULTS / "t5_parity.json", {"machine": common.machine("torch", "transformers"), "models": result}
    )


if __name__ == "__main__":
    main()
