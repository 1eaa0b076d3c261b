"""Exports runs, loads each with transformers in PyTorch, and compares tokens and logits with the run's own.

python -m experiments.parity.exports RUN...
"""

import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from etils import epath

from dam_jax import kyc, style
from dam_jax.kyc import backbones, heads
from dam_jax.kyc.features import standardised
from dam_jax.runs import manifest
from dam_jax.tools import export
from experiments import common

TEXT = "The soup in Oslo was cold."


def style_logits(run: Path, folder: str, ids: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
    backbone, tokens = style.load(run).state.backbone, ids.numpy()
    ours = backbone.network().apply({"params": backbone.params}, tokens, tokens >= 0, tokens)
    return ours, transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)(ids, decoder_input_ids=ids).logits


def kyc_logits(run: Path, folder: str, ids: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
    """As log-probabilities. PyTorch's side is the recipe in docs/reference/runs.md."""
    model, tokens = kyc.load(run), ids.numpy()
    x = backbones.states(model.backbone.network(), model.backbone.pooled, model.backbone.params, tokens, tokens >= 0)[0]
    ours = heads.get(heads.PLAIN).log_probabilities(model.weights[heads.PLAIN], standardised(model, x), np.zeros(1))
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    if architecture.endswith("Classification"):
        logits = getattr(transformers, architecture).from_pretrained(folder)(ids).logits
        return ours, logits.reshape(-1, len(model.labels)).log_softmax(-1)
    head = safetensors.torch.load_file(f"{folder}/head.safetensors")
    y = transformers.AutoModel.from_pretrained(folder)(ids).last_hidden_state[0]
    if model.backbone.pooled:
        y = torch.cat([y.mean(0), y.amax(0)])[None]
    if "hidden.weight" in head:
        y = torch.cat([y, (y @ head["hidden.weight"].T + head["hidden.bias"]).relu()], -1)
    return ours, (y @ head["out.weight"].T + head["out.bias"]).log_softmax(-1)


def compare(run: Path) -> dict[str, object]:
    record = manifest.read(epath.Path(run))
    own = style.load(run).state.backbone.tokenizer if record.kind == "style" else kyc.load(run).backbone.tokenizer
    with tempfile.TemporaryDirectory() as folder:
        export.write(run, folder)
        ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
        ours, theirs = (style_logits if record.kind == "style" else kyc_logits)(run, folder, ids)
    return {
        "system": record.system,
        "model": Path(record.model).name,
        "same_tokens": ids[0].tolist() == own.encode(TEXT).ids,
        "largest": float(np.abs(ours).max()),
        "difference": float(np.abs(ours - theirs.numpy()).max()),
    }


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    found = [compare(run) for run in options.runs]
    print(*found, sep="\n")
    common.save(options.out / "export_parity.json", {"machine": common.machine("torch", "transformers"), "runs": found})


if __name__ == "__main__":
    main()
