"""Locates a corpus's splits: in a folder, in one file, in tensorflow-datasets, or in memory."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax.data.disk import files, folders, outputs
from dam_jax.data.readers import catalog, memory, spreadsheets
from dam_jax.data.rows.columns import Columns
from dam_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A location of data, with the options for reading it. It is accepted wherever a path to data is.

    Attributes:
        location: A folder of splits, one file, or `"tfds:NAME"`.
        columns: Which columns hold the text and the label, and how labels are renamed.
        sentences: For style transfer, splits each row into sentences. Rows of tensorflow-datasets always are split.
        encoding: The encoding of the text files, by any name that Python knows.

    >>> str(Corpus("reviews.csv", Columns(text=["body"], label=["stars"]), sentences=True))
    'reviews.csv'
    """

    location: str
    columns: Columns = dataclasses.field(default_factory=Columns)
    sentences: bool = False
    encoding: str = files.UTF8

    def __str__(self) -> str:
        return self.location

    @property
    def dataset(self) -> str | None:
        """The name after `tfds:`, or None for a path."""
        return self.location.removeprefix(catalog.PREFIX) if self.location.startswith(catalog.PREFIX) else None

    @property
    def is_one_file(self) -> bool:
        """Whether the corpus has no splits of its own, so that its rows serve as whichever split is asked for."""
        is_a_file = not Path(self.location).is_dir() or folders.is_saved_dataset(Path(self.location))
        return self.dataset is None and is_a_file and not _sheets_by_split(self.location)


def _sheets_by_split(location: str) -> dict[str, str]:
    """Maps splits to sheet names, if this is a workbook with sheets for two splits or more. Otherwise it is empty."""
    named = _named_sheets(Path(location))
    return named if len(named) > 1 else {}


def _named_sheets(path: Path) -> dict[str, str]:
    names = spreadsheets.sheet_names(path) if path.is_file() and files.format_of(path) == "spreadsheet" else []
    return {split: name for name in names if (split := folders.canonical_split(name))}


def _with_sheet(part: folders.Part, split: str) -> folders.Part:
    named = _named_sheets(part.path)
    return part._replace(sheet=named.get(split) if len(named) > 1 else next(iter(named.values()), None))


_ANY_SPLIT = ""
_SKETCH = re.compile(rb'\W*version\W+\d+\W+texts"')


@dataclasses.dataclass(frozen=True)
class _InMemory(Corpus):
    """A list of rows acts as one file, and a dictionary of lists as a folder. `location` is only for messages."""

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
    """Returns the `Corpus` for a path or for rows in memory. Error messages call such rows `name`."""
    if isinstance(data, Corpus):
        return data
    if isinstance(data, str | os.PathLike):
        return Corpus(os.fspath(data))
    by_split = data if isinstance(data, Mapping) else {_ANY_SPLIT: data}
    return _InMemory(name, splits={split: memory.as_rows(rows) for split, rows in by_split.items()})


def each_of(domains: Iterable[Data] | Mapping[str, Data]) -> list[Corpus]:
    """Returns a `Corpus` for each of a list or a dictionary of domains."""
    if isinstance(domains, str | os.PathLike | Corpus):
        raise TypeError("the sources are a list of domains; wrap a single one in a list")
    if isinstance(domains, Mapping):
        return [at(data, str(name)) for name, data in domains.items()]
    return [at(data, f"source {number}") for number, data in enumerate(domains, 1)]


class Split(NamedTuple):
    """One split of a corpus, located but not yet read."""

    corpus: Corpus
    name: str
    parts: Sequence[folders.Part] = ()  # empty for tensorflow-datasets and for rows in memory
    ignored: Sequence[Path] = ()  # other files in the folder, which `dam data inspect` reports as skipped
    rows: Sequence[Any] | None = None  # for a corpus in memory

    @property
    def paths(self) -> list[Path]:
        return [path for part in self.parts for path in dict.fromkeys((part.path, *part.references))]

    def __str__(self) -> str:
        return str(self.paths[0]) if len(self.paths) == 1 else f"{self.corpus} ({self.name})"


def find_split(location: Data, split: str) -> Split | None:
    """Returns None if the corpus has no such split. A single file serves as any split."""
    corpus, names = at(location), folders.aliases(split)
    if isinstance(corpus, _InMemory):
        key = next((name for name in (*names, _ANY_SPLIT) if name in corpus.splits), None)
        return None if key is None else Split(corpus, split, rows=corpus.splits[key])
    if corpus.dataset is not None:
        return next((Split(corpus, name) for name in names if name in catalog.splits(corpus.dataset)), None)
    if not (path := Path(corpus.location)).exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        by_split = _sheets_by_split(corpus.location)
        if by_split and split not in by_split:
            return None
        return Split(corpus, split, [_with_sheet(folders.Part(path), split)])
    found = folders.find(path, split) or (folders.by_label(path) if split == "train" else None)
    return found and Split(corpus, split, [_with_sheet(part, split) for part in found.parts], found.ignored)


def need_split(location: Data, split: str) -> Split:
    """Like `find_split`, but raises if the split is missing."""
    corpus = at(location)
    if (found := find_split(corpus, split)) is None:
        has_files = not (corpus.dataset or isinstance(corpus, _InMemory))
        wanted = f"{split}.jsonl, {split}.csv or other {split} file" if has_files else f"split {split}"
        raise InputError(f"{corpus} has no {wanted}")
    return found


Clients = Location | Sequence[Location] | Mapping[str, Data]


def clients_in(locations: Clients) -> dict[str, Corpus]:
    """Returns the clients by name. Each location is a client or a folder of clients; a dictionary gives the names."""
    if isinstance(locations, Mapping):
        return {str(name): at(data, str(name)) for name, data in locations.items()}
    found: dict[str, Corpus] = {}
    for corpus in map(at, [locations] if isinstance(locations, str | os.PathLike | Corpus) else locations):
        if isinstance(corpus, _InMemory):
            raise InputError("clients in memory need names: pass a dictionary from each one's name to its rows")
        for client in _clients_at(corpus):
            name = client.dataset or Path(client.location).absolute().name
            is_a_file = client.dataset is None and not Path(client.location).is_dir()
            name = Path(name.removesuffix(".gz")).stem if is_a_file else name
            if name in found:
                raise InputError(f"{found[name]} and {client} would both be the client {name}; rename one")
            found[name] = client
    return found


def is_one_corpus(corpus: Corpus) -> bool:
    """False for a folder of clients, which is any folder that has neither a train nor a test split."""
    if corpus.dataset is not None or not Path(corpus.location).is_dir():
        return True
    return any(folders.find(Path(corpus.location), split) for split in ("train", "test"))


def _clients_at(corpus: Corpus) -> list[Corpus]:
    if corpus.dataset is None and not Path(corpus.location).exists():
        raise InputError(f"{corpus}: no such folder or file")
    if is_one_corpus(corpus):
        _require_no_client_inside(corpus)
        return [corpus]
    inside = {path: dataclasses.replace(corpus, location=str(path)) for path in folders.contents(Path(corpus.location))}
    clients = {
        path: client
        for path, client in inside.items()
        if not (_is_run_or_sketch(path) or _is_empty(path) or _is_extracted_archive(path))
    }
    for path, client in clients.items():
        if path.is_dir() and not (is_one_corpus(client) or folders.by_label(path)):
            raise InputError(f"{path} is among the clients, but has no train or test file; give it one, or move it")
    if not clients:
        raise InputError(f"{corpus} has no client: a folder with a train or test file, or a file of its own")
    return list(clients.values())


def _require_no_client_inside(corpus: Corpus) -> None:
    split = None if corpus.dataset else find_split(corpus, "train") or find_split(corpus, "test")
    for path in split.ignored if split else ():
        if path.is_dir() and folders.find(path, "train"):
            raise InputError(f"{corpus} has the files of one client, and the client {path.name} too; move one")


def _is_extracted_archive(path: Path) -> bool:
    """Whether this is an archive that lies beside the folder that was extracted from it."""
    return files.suffix_of(path) in files.FOREIGN and path.with_name(path.name.partition(".")[0]).is_dir()


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not folders.contents(path)


def _is_run_or_sketch(path: Path) -> bool:
    """Users often keep these beside their clients, and they must not be taken for clients."""
    if path.is_dir():
        return outputs.is_a_run(path)
    if path.suffix != ".json":
        return False
    with files.opened(path) as file:
        return bool(_SKETCH.match(file.read(100)))


def files_of(corpus: Corpus) -> list[Path]:
    """Lists every file that the corpus's splits, or its clients' splits, are read from."""
    if corpus.dataset is not None or not Path(corpus.location).exists():
        return []
    members = [corpus] if is_one_corpus(corpus) or find_split(corpus, "train") else _clients_at(corpus)
    splits = [found for member in members for split in folders.SPLITS if (found := find_split(member, split))]
    mappings = [Path(member.location, up, folders.MAPPING) for member in members for up in (".", "..")]
    return [*(path for split in splits for path in split.paths), *mappings]
