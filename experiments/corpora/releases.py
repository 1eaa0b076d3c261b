"""Where each public release keeps its files, and how they are laid out."""

import difflib
import itertools
import json
import re
import shutil
import tarfile
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dam_jax.data.disk import files
from dam_jax.data.domains import Row
from dam_jax.data.readers import label_files
from dam_jax.data.rows.tags import chunks
from dam_jax.errors import InputError

LABELS = ("negative", "positive")  # by their number in the style corpora
NEWSGROUPS = "20news-bydate.tar.gz"
_NEWSGROUPS_URL = "https://ndownloader.figshare.com/files/5975967"  # the copy that scikit-learn uses
_ENTITIES = ("PER", "ORG", "LOC")
_MIN_SIMILARITY = 0.8

Sentence = list[tuple[str, str]]  # words and their BIO tags


class Downloads(NamedTuple):
    """A file of a GitHub repository is kept at `folder/OWNER/REPOSITORY/PATH`, so a clone can be used instead."""

    folder: Path
    offline: bool = False
    github: str = "https://raw.githubusercontent.com"

    def path(self, name: str) -> Path:
        path = self.folder / name
        if path.exists():
            return path
        parts = name.split("/")
        url = _NEWSGROUPS_URL if name == NEWSGROUPS else "/".join([self.github, *parts[:2], "HEAD", *parts[2:]])
        if self.offline:
            raise InputError(f"{path} is missing; it comes from {url}")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.part")
        try:
            with urllib.request.urlopen(url, timeout=60) as response, draft.open("wb") as file:
                shutil.copyfileobj(response, file)
                if getattr(response, "length", 0):  # reading in pieces does not notice a dropped connection
                    raise OSError("the connection ended early")
        except OSError as error:
            raise InputError(f"cannot download {url} ({error}); save it as {path}") from error
        return draft.rename(path)

    def lines(self, name: str) -> list[str]:
        # A few of the releases have stray bytes that are not UTF-8, and those must not stop the rest.
        return self.path(name).read_text("utf-8-sig", "replace").removesuffix("\n").split("\n")


def by_label(downloads: Downloads, *names: str) -> list[Row]:
    """A file for each label, in the order of `LABELS`. After a tab, a line may have a person's rewrite."""
    cut = (
        (line.split("\t"), label) for name, label in zip(names, LABELS, strict=True) for line in downloads.lines(name)
    )
    return [Row(text, label, tuple(references)) for (text, *references), label in cut if text.strip()]


def in_the_order_of(rows: Sequence[Row], order: Sequence[Row]) -> list[Row]:
    """Reorders `rows` to match `order`, by label and text. The few that are spelled differently are matched fuzzily."""
    waiting: dict[str, list[Row]] = {}
    for row in rows:
        waiting.setdefault(row.label + label_files.join_key(row.text), []).append(row)
    keys = [row.label + label_files.join_key(row.text) for row in order]
    joined = [waiting[key].pop(0) if waiting.get(key) else None for key in keys]
    for number, key in enumerate(keys):
        if joined[number] is None:
            if not (
                alike := difflib.get_close_matches(key, [own for own in waiting if waiting[own]], 1, _MIN_SIMILARITY)
            ):
                raise InputError(f"no reference file has the test sentence {order[number].text!r}")
            joined[number] = waiting[alike[0]].pop(0)
    return list(filter(None, joined))


def dast(downloads: Downloads, name: str) -> list[Row]:
    """JSON Lines. IMDB's rows have the sentence's label and its review's, and are kept where the two agree."""
    records = map(json.loads, filter(str.strip, downloads.lines(name)))
    agreed = (each for each in records if each.get("original_score", each["score"]) == each["score"])
    return [Row(each["review"], LABELS[each["score"]]) for each in agreed]


def reviews(downloads: Downloads, name: str) -> list[Row]:
    """A number, a comma and the text. Here 0 is positive, unlike in the style corpora."""
    cut = (line.partition(",") for line in downloads.lines(name))
    return [Row(text.strip(), LABELS[1 - int(number)]) for number, _, text in cut if text.strip()]


def tagged(downloads: Downloads, name: str, word: int = 0, tag: int = -1, genre: str | None = None) -> list[Sentence]:
    """Reads the columns `word` and `tag`. In Universal NER, a comment above each sentence gives its `genre`."""
    sentences = []
    for _, group in itertools.groupby(downloads.lines(name), lambda line: bool(line.strip())):
        lines = list(group)
        if genre and not any(line.startswith(f"# sent_id = {genre}-") for line in lines):
            continue
        rows = [line.split() for line in lines if not line.startswith("#" if genre else "-DOCSTART-")]
        rows = [cells for cells in rows if len(cells) > 1]  # some tweets have a tag with no word
        tags = ["O"] * len(rows)
        for first, last, label in chunks([cells[tag] for cells in rows]):
            if label in _ENTITIES:
                tags[first : last + 1] = [f"B-{label}", *[f"I-{label}"] * (last - first)]
        sentences += [[(cells[word], own) for cells, own in zip(rows, tags)]] if rows else []
    return sentences


def posts(downloads: Downloads) -> Iterator[tuple[str, str, str]]:
    """Each post's split, newsgroup and own words: no header, signature, quotation or address."""
    with files.opened(downloads.path(NEWSGROUPS)) as compressed, tarfile.open(fileobj=compressed, mode="r|") as archive:
        for member in archive:
            if file := archive.extractfile(member):
                *_, folder, topic, _ = member.name.split("/")
                body = re.split(r"\n-- ?\n", file.read().decode("latin-1").partition("\n\n")[2])[0]
                own = [
                    line
                    for line in body.split("\n")
                    if not re.search(r"^\s*[>|]|(writes|wrote):\s*$|^In article", line)
                ]
                if text := " ".join(word for word in " ".join(own).split() if "@" not in word):
                    yield folder.rpartition("-")[2], topic, text
