import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from dam_jax import models
from dam_jax.errors import InputError
from dam_jax.models import tensor_files


@pytest.fixture(scope="module")
def tiny():
    return models.load("bert-tiny")


@pytest.fixture
def folder(tiny, tmp_path):
    models.save(tiny, tmp_path)
    return epath.Path(tmp_path)


def test_shards_load_in_bfloat16_too(tiny, folder):
    tensors = tensor_files.read(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        own = {name: tensors[name].astype(jnp.bfloat16) for name in tensors if places[name] == shard}
        tensor_files.write(own, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    rounded = jax.tree.map(lambda leaf: np.asarray(leaf).astype(jnp.bfloat16).astype("float32"), tiny.params)
    jax.tree.map(np.testing.assert_array_equal, models.load(str(folder)).params, rounded)
    (folder / shard).unlink()
    with pytest.raises(InputError, match=f"has no {shard}"):
        models.load(str(folder))


@pytest.mark.parametrize(("name", "message"), [("pytorch_model.bin", "pickled"), ("model.safetensors", "cannot read")])
def test_a_pickle_is_never_opened(folder, name, message):
    class Trap:
        def __reduce__(self):
            return open, (str(folder / "opened"), "w")

    (folder / "model.safetensors").unlink()
    (folder / name).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match=message):
        models.load(str(folder))
    assert not (folder / "opened").exists()


def test_another_architecture_and_no_network_are_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(InputError, match="of type llama; only t5"):
        models.load(str(tmp_path))
    with pytest.raises(InputError, match="the hub cannot be reached"):
        models.load("t5-small")
