import http.server
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sentencepiece
from etils import epath

from dam_jax import models
from dam_jax.errors import InputError
from dam_jax.models.weights import tensor_files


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
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(InputError, match="of type mamba; only t5"):
        models.load(str(tmp_path))
    with pytest.raises(InputError, match="the hub cannot be reached"):
        models.load("t5-small")


T5_FOLDER = Path(__file__).parent / "stored" / "v1_1"


@pytest.fixture
def t5_folder(tmp_path):
    folder = epath.Path(shutil.copytree(T5_FOLDER, tmp_path / "t5"))
    (folder / "tokenizer.json").write_text(models.load("t5-tiny").tokenizer.to_str())
    return folder


def restate(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_a_t5_may_keep_its_embedding_under_another_name(t5_folder):
    expected, tensors = models.load(str(t5_folder)), tensor_files.read(t5_folder / "model.safetensors")
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    tensor_files.write(tensors, t5_folder / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, models.load(str(t5_folder)).params, expected.params)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_the_stated_activation_of_a_t5_is_the_one_that_pytorch_uses(t5_folder, tmp_path, activation):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    restate(t5_folder, feed_forward_proj="relu", is_gated_act=True, dense_act_fn=activation)
    model, tokens = models.load(str(t5_folder)), np.array([[5, 9, 2, 1]])
    found = model.network().apply({"params": model.params}, tokens, tokens > 0, tokens)
    models.save(model, tmp_path / "saved")
    assert models.load(str(tmp_path / "saved")).config == model.config
    for folder in (t5_folder, tmp_path / "saved"):
        peer = transformers.T5ForConditionalGeneration.from_pretrained(str(folder)).eval()
        expected = peer(input_ids=torch.tensor(tokens), decoder_input_ids=torch.tensor(tokens)).logits
        np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dense_act_fn": "mish"}, "activation mish"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({}, "spiece"),
    ],
)
def test_what_cannot_load_is_refused_before_the_weights_are_looked_for(t5_folder, changes, message):
    restate(t5_folder, **changes)
    for name in ("model.safetensors", "tokenizer.json"):
        (t5_folder / name).unlink()
    with pytest.raises(InputError, match=message):
        models.load(str(t5_folder))


@pytest.mark.parametrize(("settings", "expected"), [({}, [2, 5, 6, 7, 3]), ({"do_lower_case": False}, [2, 8, 6, 7, 3])])
def test_a_bert_may_have_only_its_list_of_pieces(folder, settings, expected):
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_bytes("[PAD] [UNK] [CLS] [SEP] [MASK] cafe ##s ! Café ".replace(" ", "\r\n").encode())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert models.load(str(folder)).tokenizer.encode("Cafés!").ids == expected


def test_a_t5_may_have_only_its_sentencepiece_model(t5_folder):
    texts, stored = ["the soup was cold.", "the tea was fine!", "a ﬁne  old soup"], io.BytesIO()
    numbers = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "vocab_size": 24}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=stored, minloglevel=2, **numbers
    )
    (t5_folder / "tokenizer.json").unlink()
    (t5_folder / "spiece.model").write_bytes(stored.getvalue())
    tokenizer, own = (
        models.load(str(t5_folder)).tokenizer,
        sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue()),
    )
    assert [tokenizer.encode(text).ids for text in texts] == [[*own.encode(text), 1] for text in texts]
    assert tokenizer.encode("<extra_id_0>").ids == [24 + 99, 1]


@pytest.mark.slow
def test_a_mirror_that_answers_a_bare_404_for_tokenizer_json_still_gives_the_model(folder, tmp_path_factory):
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nsoup\n")

    class Mirror(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(folder / path.rpartition("/")[2])

        def end_headers(self):
            self.send_header("ETag", f'"{zlib.crc32(self.path.encode())}"')
            self.send_header("X-Repo-Commit", "a" * 40)
            super().end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server, ThreadPoolExecutor(1) as thread:
        thread.submit(server.serve_forever)
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        program = "from dam_jax import models; print(models.load('a/b').tokenizer.encode('soup').ids)"
        environment = os.environ | hub | {"HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub"))}
        done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert done.stdout == "[2, 5, 3]\n", done.stderr
