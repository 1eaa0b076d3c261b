import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from dam_jax import models
from dam_jax.models import language
from experiments import common
from experiments.attribution import lds, peer, race, samples, selection
from tests.experiments.helpers import RESULTS_PAGES, in_process


@pytest.mark.parametrize("script", [race, lds, selection])
def test_the_page_shows_the_stored_results(script):
    name = script.__name__.rpartition(".")[2]
    assert script.table(common.load(common.RESULTS / f"attribution_{name}.json")) in RESULTS_PAGES


@pytest.mark.parametrize("name", ["llama-tiny", "gpt2-tiny"])
def test_the_peer_gets_our_very_adapters(name, tmp_path):
    model, tokens = language.with_lora(models.load(name), 2, key=jax.random.key(0)), np.arange(5)
    models.save(model, tmp_path / "base")
    moved = jax.tree.map_with_path(lambda path, leaf: leaf + 0.1 * (path[-1].key == "lora_b"), model.params)
    folder = peer.save_adapter(model._replace(params=moved), str(tmp_path / "base"), tmp_path / "adapter")
    merged = models.load(str(folder))
    assert len(load_file(folder / "adapter_model.safetensors")) == (28 if name == "llama-tiny" else 16)
    expected = language.logits(model, moved, tokens)
    np.testing.assert_allclose(language.logits(merged, merged.params, tokens), expected, atol=1e-4)


@pytest.mark.slow
def test_the_scripts_measure_a_tiny_model(tmp_path):
    rows = [
        {"text": f"{word} {n}", "label": label}
        for n in range(20)
        for word, label in (("a", "positive"), ("b", "negative"))
    ]
    for split in ("train", "dev", "test"):
        samples.write(tmp_path / f"data/style/yelp/{split}.jsonl", rows)
    shared = f"{tmp_path / 'data'} {tmp_path / 'work'} --out {tmp_path} --model llama-tiny --rows 40 --queries 2"
    in_process("attribution.lds", f"{shared} --retrainings 6 --only sentiment")
    in_process("attribution.selection", f"{shared} --test-rows 4 --seeds 0")
    assert min(json.loads((tmp_path / "attribution_lds.json").read_text())["data sets"]["sentiment"]["lds"]) > 0.7
    ways = json.loads((tmp_path / "attribution_selection.json").read_text())["runs"]["0"]
    assert (ways["nothing"]["found"], ways["knowing the corrupted rows"]["found"]) == (0, 1)
