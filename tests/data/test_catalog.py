"""`tfds:NAME` through the real library: its builders download generated archives from a server on loopback."""

import functools
import http.server
import io
import json
import socket
import sys
import tarfile
import threading
import zipfile

import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.datasets.imdb_reviews import imdb_reviews_dataset_builder
from tensorflow_datasets.text import yelp_polarity
from tensorflow_datasets.text.conll2003 import conll2003

from dam_jax.data import corpora, documents, domains
from dam_jax.data.domains import Row
from dam_jax.data.readers import catalog
from dam_jax.data.rows.checking import Document
from dam_jax.data.rows.tags import Entity
from dam_jax.errors import InputError
from tests.cli.helpers import dam

YELP = '"1","Cold soup. A ""fresh"" bun?\\nNo!"\n"2","Kind staff."\n'
CONLL = "-DOCSTART- -X- -X- O\n\nAnn NNP B-NP B-PER\nLee NNP I-NP I-PER\nleft VBD B-VP O\n\n"
IMDB = {"neg/0_1.txt": "Dull.<br /><br />Too long.", "pos/0_9.txt": "Fine film."}


def write_tar(path, texts):
    with tarfile.open(path, "w:gz") as archive:
        for name, text in texts.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


class LocalConll(conll2003.Conll2003):
    """The catalogue's own has its address inside this method. Like many, this one opens a file through `tf`."""

    url = None

    def _split_generators(self, dl_manager):
        from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as tf

        path = dl_manager.download_and_extract(self.url)
        with tf.io.gfile.GFile(path / "splits.txt") as file:
            return {split: self._generate_examples(path / f"{split}.txt") for split in file.read().split()}


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    write_tar(folder / "yelp.tgz", {f"yelp_review_polarity_csv/{split}.csv": YELP for split in ("train", "test")})
    reviews = {f"aclImdb/{split}/{name}": text for split in ("train", "test") for name, text in IMDB.items()}
    write_tar(folder / "imdb.tar.gz", reviews | {"aclImdb/train/unsup/0_0.txt": "So so."})
    with zipfile.ZipFile(folder / "conll.zip", "w") as archive:
        for name, text in {"splits": "train dev", "train": CONLL, "dev": CONLL}.items():
            archive.writestr(f"{name}.txt", text)
    handler = functools.partial(Quiet, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as served, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=served.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{served.server_port}"
        # The library reads TFDS_DATA_DIR once, when it is imported.
        patch.setattr(tfds.core.constants, "DATA_DIR", str(folder / "prepared"))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(yelp_polarity, "_DOWNLOAD_URL", f"{address}/yelp.tgz")
        patch.setattr(imdb_reviews_dataset_builder, "_DOWNLOAD_URL", f"{address}/imdb.tar.gz")
        patch.setattr(LocalConll, "url", f"{address}/conll.zip")
        yield address
        served.shutdown()
    catalog.splits.cache_clear()


def test_a_server_that_cannot_be_reached_is_named_and_the_library_is_left_as_it_was(monkeypatch, tmp_path):
    catalog.splits.cache_clear()
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(LocalConll, "url", url := f"http://127.0.0.1:{closed.getsockname()[1]}/conll.zip")
        with pytest.raises(InputError, match=f"{url} cannot be reached; check the network"):
            catalog.splits("local_conll")
    assert tfds.core.download.downloader.MAX_RETRIES == 10
    assert "_module" not in vars(tfds.core.utils.lazy_imports_utils.tensorflow)


def test_reviews_become_sentences_with_one_pair_of_labels(tmp_path_factory):
    def read(name):
        return sorted(domains.read_split(f"tfds:{name}", "train"))

    negative = [Row(text, "negative") for text in ("Cold soup.", 'A "fresh" bun?', "No!")]
    assert read("yelp_polarity_reviews") == sorted([*negative, Row("Kind staff.", "positive")])
    assert read("imdb_reviews") == [
        Row("Dull.", "negative"),
        Row("Fine film.", "positive"),
        Row("Too long.", "negative"),
    ]
    assert "tensorflow" not in sys.modules
    assert catalog.splits("imdb_reviews")["train"].dataset_info.data_dir.startswith(str(tmp_path_factory.getbasetemp()))


def test_a_dataset_is_a_client(tmp_path, capfd):
    ((name, client),) = corpora.clients_in("tfds:local_conll").items()
    found = list(documents.stream(corpora.need_split(client, "dev"), labelled=True))
    assert name == "local_conll" and found == [Document("Ann Lee left", entities=(Entity(0, 7, "PER"),))]
    assert dam(f"kyc sketch tfds:imdb_reviews --out {tmp_path}/a.json") == 0
    assert json.loads((tmp_path / "a.json").read_text())["words"] == 5 and not capfd.readouterr().out


@pytest.mark.parametrize(
    ("name", "split", "message"), [("no_such_set", "train", "no such dataset"), ("imdb_reviews", "dev", "no split dev")]
)
def test_what_it_lacks_is_named(name, split, message):
    with pytest.raises(InputError, match=message):
        domains.read_split(f"tfds:{name}", split)
