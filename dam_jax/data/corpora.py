"""Where a domain's or a client's splits are: in a folder, in one file, in tensorflow-datasets, or in memory."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax.data import catalog, files, memory
from dam_jax.data.columns import Columns
from dam_jax.errors import InputError

TABLES = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_CONLL = re.compile(r"\.(?:\w+_)?(?:conll\w*|iob[12]?|bio(?:es)?)")
_FOREIGN = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".bz2", ".xz", ".zst", ".pdf", ".docx", ".pkl", ".arrow")
_LEFTOVERS = (".bak", ".old", ".orig", ".tmp", ".lock", ".md")
_SPLIT_NAMES = {"dev": ("dev", "valid", "validation", "val")}


def format_of(path: Path) -> str | None:
    """None where only the content can tell."""
    if (suffix := files.suffix_of(path)) in _FOREIGN:
        raise InputError(f"{path}: cannot read {suffix} files; save it as CSV, TSV, JSON Lines, Parquet or text")
    return "conll" if _CONLL.fullmatch(suffix) else TABLES.get(suffix)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Where some data is, and how to read it. It goes wherever a path does.

    Attributes:
        location: A folder of splits, one file, or `"tfds:NAME"`.
        columns: Which columns hold the text and the label, and how labels are renamed.
        sentences: For style, each row is a whole review, to be cut into sentences.

    >>> str(Corpus("reviews.csv", Columns(text=["body"], label=["stars"]), sentences=True))
    'reviews.csv'
    """

    location: str
    columns: Columns = dataclasses.field(default_factory=Columns)
    sentences: bool = False  # a domain's rows are whole reviews, to be cut up; those of tensorflow-datasets always are

    def __str__(self) -> str:
        return self.location

    @property
    def dataset(self) -> str | None:
        return self.location.removeprefix(catalog.PREFIX) if self.location.startswith(catalog.PREFIX) else None

    @property
    def is_one_file(self) -> bool:
        """Which then serves as any split."""
        return self.dataset is None and not Path(self.location).is_dir()


_ANY_SPLIT = ""


@dataclasses.dataclass(frozen=True)
class _InMemory(Corpus):
    """A list of rows stands for one file, and a dictionary of lists for a folder. `location` only names it."""

    splits: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def dataset(self) -> None:
        return None

    @property
    def is_one_file(self) -> bool:
        return _ANY_SPLIT in self.splits


Location = str | os.PathLike[str] | Corpus
Data = Location | Iterable[Any]  # or rows in memory, alone or in a dictionary by split


def at(data: Data, name: str = "the data") -> Corpus:
    """`name` is what messages call rows in memory."""
    if isinstance(data, Corpus):
        return data
    if isinstance(data, str | os.PathLike):
        return Corpus(os.fspath(data))
    by_split = data if isinstance(data, Mapping) else {_ANY_SPLIT: data}
    return _InMemory(name, splits={split: memory.as_rows(rows) for split, rows in by_split.items()})


def each_of(domains: Iterable[Data] | Mapping[str, Data]) -> list[Corpus]:
    if isinstance(domains, str | os.PathLike | Corpus):
        raise TypeError("the sources are a list of domains; wrap a single one in a list")
    if isinstance(domains, Mapping):
        return [at(data, str(name)) for name, data in domains.items()]
    return [at(data, f"source {number}") for number, data in enumerate(domains, 1)]


class Split(NamedTuple):
    corpus: Corpus
    name: str
    paths: Sequence[Path] = ()  # none in tensorflow-datasets
    labels: Sequence[str] = ()  # where each label has a file
    rows: Sequence[Any] | None = None  # where they are in memory

    def __str__(self) -> str:
        return str(self.paths[0]) if len(self.paths) == 1 else f"{self.corpus} ({self.name})"


def find_split(location: Data, split: str) -> Split | None:
    corpus, names = at(location), _SPLIT_NAMES.get(split, (split,))
    if isinstance(corpus, _InMemory):
        held = next((name for name in (*names, _ANY_SPLIT) if name in corpus.splits), None)
        return None if held is None else Split(corpus, split, rows=corpus.splits[held])
    if corpus.dataset is not None:
        return next((Split(corpus, name) for name in names if name in catalog.splits(corpus.dataset)), None)
    if not (folder := Path(corpus.location)).exists():
        raise InputError(f"{folder}: no such file or folder")
    if corpus.is_one_file:
        return Split(corpus, split, [folder])
    # train.csv, train.txt.gz; train.pos, train.0.txt, sentiment.train.1
    named = re.compile(rf"(?:[^.]+\.)?(?:{'|'.join(map(re.escape, names))})(?:\.([^.]+))??(?:\.txt)?(?:\.gz)?", re.I)
    whole, foreign, by_label = [], [], []
    for path in sorted(folder.iterdir()):
        if (found := named.fullmatch(path.name)) and path.is_file() and not path.name.endswith(("~", *_LEFTOVERS)):
            if files.suffix_of(path) in _FOREIGN:
                foreign.append(path)
            elif found[1] and not format_of(path):
                by_label.append((found[1], path))
            else:
                whole.append(path)
    if len(rivals := whole + [path for _, path in by_label[:1]]) > 1:
        raise InputError(f"{folder} has both {rivals[0].name} and {rivals[1].name}; keep one")
    if by_label:
        labels, paths = zip(*by_label)
        if twice := [path.name for label, path in by_label if labels.count(label) > 1]:
            raise InputError(f"{folder} has both {twice[0]} and {twice[1]}; keep one")
        return Split(corpus, split, paths, labels)
    return Split(corpus, split, (whole or foreign)[:1]) if whole or foreign else None


def need_split(location: Data, split: str) -> Split:
    corpus = at(location)
    if (found := find_split(corpus, split)) is None:
        has_files = not (corpus.dataset or isinstance(corpus, _InMemory))
        wanted = f"{split}.jsonl, {split}.csv or other {split} file" if has_files else f"split {split}"
        raise InputError(f"{corpus} has no {wanted}")
    return found


Clients = Location | Sequence[Location] | Mapping[str, Data]


def clients_in(locations: Clients) -> dict[str, Corpus]:
    """By name. Each location is a client, or a folder of clients. A dictionary names each client itself."""
    if isinstance(locations, Mapping):
        return {str(name): at(data, str(name)) for name, data in locations.items()}
    found: dict[str, Corpus] = {}
    for corpus in map(at, [locations] if isinstance(locations, str | os.PathLike | Corpus) else locations):
        if isinstance(corpus, _InMemory):
            raise InputError("clients in memory need names: pass a dictionary from each one's name to its rows")
        for client in _clients_at(corpus):
            name = client.dataset or Path(client.location).absolute().name
            name = Path(name.removesuffix(".gz")).stem if client.is_one_file else name
            if name in found:
                raise InputError(f"{found[name]} and {client} would both be the client {name}; rename one")
            found[name] = client
    return found


def _has_splits(corpus: Corpus) -> bool:
    return bool(find_split(corpus, "train") or find_split(corpus, "test"))


def _clients_at(corpus: Corpus) -> list[Corpus]:
    if corpus.dataset is None and not Path(corpus.location).exists():
        raise InputError(f"{corpus}: no such folder or file")
    if _has_splits(corpus):
        return [corpus]
    visible = sorted(Path(corpus.location).glob("[!.]*")) if corpus.dataset is None else []
    inside = {path: dataclasses.replace(corpus, location=str(path)) for path in visible}
    folders = [client for path, client in inside.items() if path.is_dir() and _has_splits(client)]
    # Beside clients' folders, a file is more likely a note or a sketch than one more client.
    loose = [path for path in inside if path.is_file() and not path.name.lower().startswith(("readme", "licen"))]
    if not (clients := folders or [inside[path] for path in loose if files.suffix_of(path) not in _LEFTOVERS]):
        raise InputError(f"{corpus} has no client: a folder with a train or test file, or a file of its own")
    return clients
