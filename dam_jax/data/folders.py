"""Which files of a folder make up a split. It goes by their names alone. docs/data.md lists the layouts."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dam_jax.data import files
from dam_jax.errors import InputError

_SPLIT_NAMES = {"dev": ("dev", "valid", "validation", "val", "tune")}
_ANY_SPLIT = "|".join(("train", "test", *_SPLIT_NAMES["dev"]))
_SPLIT_FILE = re.compile(rf"(?:[^.]+\.)?(?:{_ANY_SPLIT})(?:[.-].*)?", re.IGNORECASE)
_SHARD = re.compile(r"-(\d+)-of-(\d+)(?:-[0-9a-f]+)?\.")
_HUB_FOLDERS = ("data", "plain_text", "default")  # where Hugging Face's repositories keep their shards
_LEFTOVERS = (".bak", ".old", ".orig", ".tmp", ".lock", ".md", ".py", ".sh", ".log", ".ipynb", "~")
_NO_DATA = re.compile(
    r"(?:\.|~\$|__|(?:readme|licen[cs]e)\b).*|dataset_(?:infos?|dict)\.json|state\.json|thumbs\.db|_success"
)
_UNLABELLED = "unsup"  # as IMDB's release calls its reviews that have no label
_NUMBERED = re.compile(r"(.*\D)\d+")


class Part(NamedTuple):
    path: Path
    label: str | None = None  # that of each of its lines, or for a folder of each of its files
    references: Sequence[Path] = ()  # files with rewrites of its lines


class Found(NamedTuple):
    parts: Sequence[Part]
    passed_over: Sequence[Path] = ()


def names_of(split: str) -> Sequence[str]:
    return _SPLIT_NAMES.get(split, (split,))


def contents(folder: Path) -> list[Path]:
    """Without notes, scripts, backups and hidden files."""
    names = {path: path.name.lower() for path in sorted(folder.iterdir())}
    return [path for path, name in names.items() if not (_NO_DATA.fullmatch(name) or name.endswith(_LEFTOVERS))]


def find(folder: Path, split: str) -> Found | None:
    """By the split's name, in the name of a file or of a folder."""
    inside, names = contents(folder), "|".join(map(re.escape, names_of(split)))
    hub_files = [path for name in _HUB_FOLDERS if (folder / name).is_dir() for path in contents(folder / name)]
    sharded = re.compile(rf"(?:.*-)?(?:{names}){_SHARD.pattern}.+", re.IGNORECASE)
    shards = [path for path in inside + hub_files if sharded.fullmatch(path.name)]
    whole, labelled = _named_files(inside, names)
    own_folders = [path for path in inside if path.is_dir() and re.fullmatch(names, path.name, re.IGNORECASE)]

    if len(labelled) == 1 and not _is_a_label(labelled[0], inside):
        whole.append(labelled.pop().path)
    readable = [path for path in whole if files.suffix_of(path) not in files.FOREIGN]
    if len(readable) > 1:  # a table that was exported from the spreadsheet beside it
        readable = [path for path in readable if files.format_of(path) != "spreadsheet"] or readable
    if len(rivals := readable + shards[:1] + [part.path for part in labelled[:1]]) > 1:
        raise InputError(f"{folder} has both {rivals[0].name} and {rivals[1].name}; keep one")
    if labelled:
        _require_one_each(folder, labelled)
        return Found([_with_references(part, inside) for part in labelled] if split == "test" else labelled)
    if shards:
        return Found(_all_shards(shards))
    if readable or whole:
        return Found([Part((readable or whole)[0])])
    if own_folders and not any(map(_is_a_corpus, inside)):  # or else it is a client that has a split's name
        return _in_a_folder(own_folders[0])
    references = [path for path in inside if split == "test" and re.fullmatch(r"reference\.[^.]+", path.name)]
    labelled = [Part(path, path.suffix[1:], [path]) for path in references if _is_plain(path)]
    return Found(labelled) if len(labelled) > 1 else None


def _is_a_corpus(path: Path) -> bool:
    is_other_folder = path.is_dir() and not _SPLIT_FILE.fullmatch(path.name)
    return is_other_folder and any(_SPLIT_FILE.fullmatch(own.name) for own in contents(path))


def _named_files(inside: Sequence[Path], names: str) -> tuple[list[Path], list[Part]]:
    """Those like train.csv and train.txt.gz; and those like train.pos, train.0.txt and sentiment.train.1."""
    named = re.compile(rf"(?:[^.]+\.)?(?:{names})(?:\.([^.]+))??(?:\.txt)?(?:\.gz)?", re.IGNORECASE)
    whole, labelled = [], []
    for path in inside:
        if (found := named.fullmatch(path.name)) and path.is_file():
            if found[1] and _is_plain(path):
                labelled.append(Part(path, found[1]))
            else:
                whole.append(path)
    return whole, labelled


def _is_plain(path: Path) -> bool:
    return files.suffix_of(path) not in files.FOREIGN and not files.format_of(path)


def _is_a_label(lone: Part, inside: Sequence[Path]) -> bool:
    """The ending of test.neg is one if train.neg and train.pos are there. That of train.dat is just a suffix."""
    labels = {part.label for part in _named_files(inside, _ANY_SPLIT)[1]}
    return len(labels) > 1 or str(lone.label).isdecimal()


def _require_one_each(folder: Path, parts: Sequence[Part]) -> None:
    counts = Counter(part.label for part in parts)
    if twice := [part.path.name for part in parts if counts[part.label] > 1]:
        raise InputError(f"{folder} has both {twice[0]} and {twice[1]}; keep one")


def _with_references(part: Part, inside: Sequence[Path]) -> Part:
    """Li et al.'s reference.0, and further ones such as reference1.0."""
    named = re.compile(rf"reference\d*\.{re.escape(str(part.label))}")
    return part._replace(references=[path for path in inside if named.fullmatch(path.name)])


def _all_shards(paths: Sequence[Path]) -> list[Part]:
    numbers = [found.groups() for path in paths if (found := _SHARD.search(path.name))]
    stated = {int(count) for _, count in numbers}
    if numbers and (stated != {len(paths)} or len(set(numbers)) < len(numbers)):
        raise InputError(
            f"{paths[0]} is one of {int(numbers[0][1])} shards, but {len(paths)} such files are there; "
            "the folder must hold each shard once"
        )
    return [Part(path) for path in paths]


def by_label(folder: Path) -> Found | None:
    """For a folder that names no split, and holds just a file or a folder for each label."""
    if any(_SPLIT_FILE.fullmatch(path.name) for path in contents(folder)):
        return None
    found = _in_a_folder(folder)
    return found if found and found.parts[0].label is not None else None


def _in_a_folder(folder: Path) -> Found | None:
    """A folder that is one split: it holds a folder for each label, a file for each label, or the split's parts."""
    inside = contents(folder)
    label_folders = [path for path in inside if path.is_dir() and path.name != _UNLABELLED]
    if len(label_folders) > 1:
        documents = (path for own in label_folders for path in contents(own))
        if not all(path.is_file() and _is_plain(path) and not _SPLIT_FILE.fullmatch(path.name) for path in documents):
            return None
        return Found([Part(path, path.name) for path in label_folders], sorted(set(inside) - set(label_folders)))
    loose = [path for path in inside if path.is_file() and not re.search(r"\.ref\d+$", path.name)]
    if not loose:
        return None
    passed_over = [path for path in inside if path.is_dir()]
    labels = _labels_in_names(loose)
    if len(loose) < 2 or labels is None:
        return Found(_all_shards(loose), passed_over)
    parts = [Part(path, label, _rewrites_into_the_other(label, labels, inside)) for path, label in zip(loose, labels)]
    _require_one_each(folder, parts)
    return Found(parts, passed_over)


def _labels_in_names(paths: Sequence[Path]) -> list[str] | None:
    """Of pos.txt and neg.txt, or of reviews.pos and reviews.neg. None for tables, and for part1.txt and part2.txt."""
    names = [re.sub(r"(?:\.txt)?(?:\.gz)?$", "", path.name, count=1, flags=re.IGNORECASE) for path in paths]
    if not all(map(_is_plain, paths)) or any(_NUMBERED.fullmatch(name) for name in names if "." not in name):
        return None
    stems, endings = zip(*(name.partition(".")[::2] for name in names))
    return list(endings if len(set(stems)) == 1 else stems)


def _rewrites_into_the_other(label: str, labels: Sequence[str], inside: Sequence[Path]) -> list[Path]:
    """GYAFC has the rewrites of the file informal in formal.ref0, formal.ref1 and so on."""
    others = [other for other in labels if other != label]
    return [path for path in inside if len(others) == 1 and re.fullmatch(rf"{re.escape(others[0])}\.ref\d+", path.name)]
