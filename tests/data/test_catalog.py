"""`tfds:NAME` through the real library. The catalogue's own builders run, on generated files in their layouts."""

import json
import sys

import pytest
import tensorflow_datasets as tfds

from dam_jax.data import catalog, corpora, documents, domains
from dam_jax.data.documents import Document, Entity
from dam_jax.data.domains import Row
from dam_jax.errors import InputError
from tests.cli.helpers import dam

YELP = '"1","Cold soup. A ""fresh"" bun?\\nNo!"\n"2","Kind staff."\n'
CONLL = "-DOCSTART- -X- -X- O\n\nAnn NNP B-NP B-PER\nLee NNP I-NP I-PER\nleft VBD B-VP O\n\n"
IMDB = {"neg/0_1.txt": "Dull.<br /><br />Too long.", "pos/0_9.txt": "Fine film."}


@pytest.fixture(scope="module", autouse=True)
def downloads(tmp_path_factory):
    """Stands in for the download alone."""
    folder = tmp_path_factory.mktemp("tfds")
    texts = {f"yelp_review_polarity_csv/{split}.csv": YELP for split in ("train", "test")}
    texts |= {f"{split}.txt": CONLL for split in ("train", "valid", "test")}
    texts |= {f"aclImdb/{split}/{name}": text for split in ("train", "test") for name, text in IMDB.items()}
    texts |= {"aclImdb/train/unsup/0_0.txt": "So so."}
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFDS_DATA_DIR", str(folder / "prepared"))
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        manager = tfds.download.DownloadManager
        for method in ("download", "download_and_extract"):
            patch.setattr(manager, method, lambda self, url: tfds.core.Path(folder))
        patch.setattr(manager, "iter_archive", lambda *_: ((name, (folder / name).open("rb")) for name in texts))
        yield
    catalog.splits.cache_clear()


def test_reviews_become_sentences_with_one_pair_of_labels():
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


def test_a_dataset_is_a_client(tmp_path, capfd):
    ((name, client),) = corpora.clients_in("tfds:conll2003").items()
    found = list(documents.stream(corpora.need_split(client, "dev"), labelled=True))
    assert name == "conll2003" and found == [Document("Ann Lee left", entities=(Entity(0, 7, "PER"),))]
    assert dam(f"kyc sketch tfds:imdb_reviews --out {tmp_path}/a.json") == 0
    assert json.loads((tmp_path / "a.json").read_text())["words"] == 5 and not capfd.readouterr().out


@pytest.mark.parametrize(
    ("name", "split", "message"), [("no_such_set", "train", "no such dataset"), ("imdb_reviews", "dev", "no split dev")]
)
def test_what_it_lacks_is_named(name, split, message):
    with pytest.raises(InputError, match=message):
        domains.read_split(f"tfds:{name}", split)
