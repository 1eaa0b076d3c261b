"""Runs EleutherAI's bergson, which has an environment of its own: `pip install bergson==2.5.1`."""

import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from dam_jax import models
from dam_jax.models import gpt2, llama
from dam_jax.models.parts.decoders import DOWN, UP

# The same allocator settings that `dam` applies to itself.
_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}
_READ_SCORES = """
import sys, numpy
from bergson.data import load_scores_loss_signed
numpy.save(sys.argv[2], numpy.asarray(load_scores_loss_signed(sys.argv[1])[0]))
"""


def save_adapter(model: models.Pretrained, base: str, folder: Path) -> Path:
    """In PEFT's format, so that bergson works on the very adapters that we do."""
    is_gpt2, tensors = model.kind == "gpt2", {}
    for group in (gpt2 if is_gpt2 else llama).places(model.config):
        *path, leaf = group.path.split("/")
        node: Any = model.params
        for name in path:
            node = node[int(name) if name.isdecimal() else name]
        if leaf == "kernel":
            module = "base_model.model." + "transformer." * is_gpt2 + group.names[0].removesuffix(".weight")
            for theirs, ours in (("lora_A", DOWN), ("lora_B", UP)):
                factor = np.asarray(node[ours] if group.layer is None else node[ours][group.layer])
                tensors[f"{module}.{theirs}.weight"] = np.ascontiguousarray(factor.T)
    rank = min(next(iter(tensors.values())).shape)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "r": rank}
    config |= {"lora_alpha": rank, "fan_in_fan_out": is_gpt2}
    config["target_modules"] = sorted({name.split(".")[-3] for name in tensors})
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def run(python: Path, command: str, settings: dict[str, Any], folder: Path) -> tuple[float, np.ndarray]:
    """Returns the elapsed seconds, and the scores `[rows, queries]`.

    `settings` go into bergson's configuration file.
    """
    config = folder.with_suffix(".yaml")
    config.write_text(json.dumps({"steps": [{command: settings}]}))
    started = time.perf_counter()
    subprocess.run([python, "-m", "bergson", config], check=True, env=os.environ | _ENVIRONMENT)
    seconds, scores = time.perf_counter() - started, folder.with_suffix(".npy")
    subprocess.run([python, "-c", _READ_SCORES, folder / "scores", scores], check=True)
    return round(seconds, 1), np.load(scores)
