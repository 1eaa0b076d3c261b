"""Finds the files of a folder that make up a split, from their names alone. See docs/reference/data.md."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from dam_jax.data.disk import files
from dam_jax.errors import InputError

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "dev": ("dev", "valid", "validation", "val", "tune", "development"),
    "test": ("test", "testing"),
}
SPLITS = tuple(_SPLIT_NAMES)
_ANY_SPLIT = "|".join(name for names in _SPLIT_NAMES.values() for name in names)
_SPLIT_FILE = re.compile(rf"(?:[^.]+\.)?(?:{_ANY_SPLIT})(?:[.-].*)?", re.IGNORECASE)
_SHARD = re.compile(r"-(\d+)-of-(\d+)(?:-[0-9a-f]+)?\.")
_HUB_FOLDERS = ("data", "plain_text", "default")  # where Hugging Face's repositories keep their shards
_BACKUPS = (".bak", ".old", ".orig", ".tmp", ".lock", "~")
_DOCS_AND_SCRIPTS = (".md", ".py", ".sh", ".log", ".ipynb")
_HIDDEN = re.compile(r"(?:\.|~\$|__).*|thumbs\.db|desktop\.ini|_success", re.IGNORECASE)
_NOTICE = re.compile(r"(?i:readme|licen[cs]e)(?:\.\w+)?|(?:README|LICEN[CS]E)[\W_].*")
_METADATA = re.compile(r"dataset_(?:infos?|dict)\.json|state\.json|cache-[0-9a-f]{16}.*\.arrow")
MAPPING = "mapping.txt"  # where TweetEval names its numbered labels
_UNLABELLED = "unsup"  # the folder of unlabelled reviews in IMDB's release
_MAX_NUMBERED_LABELS = 20
_NUMBERED = re.compile(r"(.*\D)\d+")


class Part(NamedTuple):
    """One file of a split, or one folder of documents with the same label."""

    path: Path
    label: str | None = None  # the label of all its lines, or of all the files in a folder
    references: Sequence[Path] = ()  # files with rewrites of its lines
    sheet: str | None = None  # in a workbook that has a sheet for each split


class Found(NamedTuple):
    parts: Sequence[Part]
    ignored: Sequence[Path] = ()


def aliases(split: str) -> Sequence[str]:
    return _SPLIT_NAMES.get(split, (split,))


def canonical_split(name: str) -> str | None:
    return next((split for split, names in _SPLIT_NAMES.items() if name.strip().lower() in names), None)


def visible(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if not _HIDDEN.fullmatch(path.name)]


def documents_in(folder: Path) -> list[Path]:
    """Lists a folder without its backups, README and licence. In a label's folder, every other file is a document."""
    return [
        path
        for path in visible(folder)
        if not (path.name.lower().endswith(_BACKUPS) or (_NOTICE.fullmatch(path.name) and path.is_file()))
    ]


def contents(folder: Path) -> list[Path]:
    """Like `documents_in`, but also leaves out documentation, scripts and Hugging Face's metadata."""
    names = {path: path.name.lower() for path in documents_in(folder)}
    for path in names:
        if path.suffix == ".ann":  # otherwise the .txt files beside brat's annotations would pass for unlabelled text
            files.require_supported(path)
    return [path for path, name in names.items() if not (_METADATA.fullmatch(name) or name.endswith(_DOCS_AND_SCRIPTS))]


def is_saved_dataset(folder: Path) -> bool:
    """Whether Hugging Face's `Dataset.save_to_disk` wrote this folder. Like a single file, it has no splits."""
    return (folder / "state.json").is_file() and any(folder.glob("data-*.arrow"))


def find(folder: Path, split: str) -> Found | None:
    """Finds the files or the folder named after a split. Raises if several candidates have its name."""
    entries = contents(folder)
    if is_saved_dataset(folder):
        return Found(_all_shards([path for path in entries if path.suffix == ".arrow"]))
    found = _find(folder, entries, split)
    if found is None:
        return None
    used = {path for part in found.parts for path in (part.path, part.path.parent, *part.references)}
    unused = [path for path in entries if path not in used]
    for path in unused:
        is_split_folder = path.is_dir() and path.name.lower() in aliases(split) and contents(path)
        if is_split_folder or (_may_hold_rows(path) and _rest_of_name(path, "|".join(aliases(split))) is not None):
            raise _ambiguous_split(folder, found.parts[0].path, path)
    others = [
        path for path in unused if path.name not in (*_HUB_FOLDERS, MAPPING) and not path.name.startswith("reference")
    ]
    strays = [path for path in others if (path.is_dir() or _may_hold_rows(path)) and not _has_split_name(path)]
    return found._replace(ignored=[*found.ignored, *strays])


def _has_split_name(path: Path) -> bool:
    return bool(_SPLIT_FILE.fullmatch(path.name)) or _rest_of_name(path, _ANY_SPLIT) is not None


def _ambiguous_split(folder: Path, first: Path, second: Path) -> InputError:
    return InputError(
        f"{folder} has both {first.name} and {second.name}; keep one, give each a folder of its own if they are two "
        "clients, or to read both as one put them in a folder that is named after their split"
    )


def _may_hold_rows(path: Path) -> bool:
    suffix = files.suffix_of(path)
    return path.is_file() and suffix not in files.FOREIGN and (suffix in ("", ".txt") or bool(files.format_of(path)))


def _rest_of_name(path: Path, names: str) -> str | None:
    """Returns the stem without the split's name, such as "pos" for train_pos.txt, or None if it has no such name."""
    stem = re.sub(r"(?:\.\w+)?(?:\.gz)?$", "", path.name, count=1, flags=re.IGNORECASE)
    found = re.fullmatch(rf"(?:(.*?)[\W_])?(?:{names})(?![a-z])(.*)", stem, re.IGNORECASE)
    return None if found is None else "_".join(filter(None, (each.strip("_- .()") for each in found.groups(""))))


def _find(folder: Path, entries: Sequence[Path], split: str) -> Found | None:
    names = "|".join(map(re.escape, aliases(split)))
    hub_files = [path for name in _HUB_FOLDERS if (folder / name).is_dir() for path in contents(folder / name)]
    sharded = re.compile(rf"(?:.*-)?(?:{names}){_SHARD.pattern}.+", re.IGNORECASE)
    shards = [path for path in (*entries, *hub_files) if sharded.fullmatch(path.name)]
    whole, labelled = _named_files(entries, names)
    split_folders = [path for path in entries if path.is_dir() and re.fullmatch(names, path.name, re.IGNORECASE)]

    if len(labelled) == 1 and not _is_a_label(labelled[0], entries):
        whole.append(labelled.pop().path)
    readable = [path for path in whole if files.suffix_of(path) not in files.FOREIGN]
    if len(candidates := readable + shards[:1] + [part.path for part in labelled[:1]]) > 1:
        raise _ambiguous_split(folder, *candidates[:2])
    if labelled:
        _require_one_file_per_label(folder, labelled)
        return Found([_with_references(part, entries) for part in labelled] if split == "test" else labelled)
    if shards:
        return Found(_all_shards(shards))
    if readable or (whole and not split_folders):
        return Found([Part((readable or whole)[0])])
    if split_folders and not any(map(_is_a_corpus, entries)):  # otherwise it is a client named like a split
        return _split_in_folder(split_folders[0])
    references = [path for path in entries if split == "test" and re.fullmatch(r"reference\.[^.]+", path.name)]
    labelled = [Part(path, path.suffix[1:], [path]) for path in references if _is_plain(path)]
    return Found(labelled) if len(labelled) > 1 else _loosely_named(entries, names)


def _loosely_named(entries: Sequence[Path], names: str) -> Found | None:
    """Finds a split whose name is only part of a file's, as in yelp_train.csv, or train_pos.txt and train_neg.txt.

    In a folder of clients, train_station.csv is just another client. So either every data file must name a split, or
    the same name must occur with two splits.
    """
    data = [path for path in entries if _may_hold_rows(path) and path.name != MAPPING]
    of_any_split = [_rest_of_name(path, _ANY_SPLIT) for path in data]
    matches = {path: rest for path in data if (rest := _rest_of_name(path, names)) is not None}
    counts = Counter(of_any_split)
    is_in_two_splits = any(counts[rest] > 1 for rest in matches.values())
    if not matches or (None in counts and not is_in_two_splits) or any(map(_is_a_corpus, entries)):
        return None
    suffixes = [rest.replace("-", "_").rpartition("_")[2] for rest in matches.values()]
    prefixes = {rest.replace("-", "_").rpartition("_")[0] for rest in of_any_split if rest is not None}
    labels = suffixes if len(prefixes) == 1 else list(matches.values())
    are_labels = all(map(_is_plain, matches)) and all(label and not label[-1].isdigit() for label in labels)
    if are_labels and (len(matches) > 1 or (is_in_two_splits and len(counts.keys() - {None}) > 1)):
        return Found([Part(path, label) for path, label in zip(matches, labels)])
    return Found([Part(next(iter(matches)))])  # `find` raises if there is a second


def _is_a_corpus(path: Path) -> bool:
    is_other_folder = path.is_dir() and not _SPLIT_FILE.fullmatch(path.name)
    return is_other_folder and any(_SPLIT_FILE.fullmatch(each.name) for each in contents(path))


def _named_files(entries: Sequence[Path], names: str) -> tuple[list[Path], list[Part]]:
    """Returns the files that hold a whole split (train.csv), and those that hold one label (train.pos, train.0.txt)."""
    named = re.compile(rf"(?:[^.]+\.)?(?:{names})(?:\.([^.]+))??(?:\.txt|\.\w*tok)?(?:\.gz)?", re.IGNORECASE)
    whole, labelled = [], []
    for path in entries:
        if (found := named.fullmatch(path.name)) and path.is_file():
            if found[1] and _is_plain(path):
                labelled.append(Part(path, found[1]))
            else:
                whole.append(path)
    return whole, labelled


def _is_plain(path: Path) -> bool:
    return files.suffix_of(path) not in files.FOREIGN and not files.format_of(path)


def _is_a_label(lone: Part, entries: Sequence[Path]) -> bool:
    """Whether a lone file's suffix is a label, as in test.neg beside train.neg and train.pos, but not in train.dat."""
    labels = {part.label for part in _named_files(entries, _ANY_SPLIT)[1]}
    return len(labels) > 1 or str(lone.label).isdecimal()


def _require_one_file_per_label(folder: Path, parts: Sequence[Part]) -> None:
    counts = Counter(part.label for part in parts)
    if twice := [part.path for part in parts if counts[part.label] > 1]:
        raise _ambiguous_split(folder, *twice[:2])


def _with_references(part: Part, entries: Sequence[Path]) -> Part:
    """Attaches the human rewrites in Li et al.'s reference.0, and in further files such as reference1.0."""
    named = re.compile(rf"reference\d*\.{re.escape(str(part.label))}")
    return part._replace(references=[path for path in entries if named.fullmatch(path.name)])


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
    """Reads a folder as one split, if it names no split and holds only a file or a folder for each label."""
    if any(_SPLIT_FILE.fullmatch(path.name) for path in contents(folder)) or find(folder, "test"):
        return None
    found = _split_in_folder(folder)
    return found if found and found.parts[0].label is not None else None


def _split_in_folder(folder: Path) -> Found | None:
    """Finds the parts of a folder that is one split: a folder for each label, a file for each label, or shards."""
    entries = contents(folder)
    label_folders = [path for path in entries if path.is_dir() and path.name != _UNLABELLED]
    if len(label_folders) > 1:
        documents = [path for each in label_folders for path in documents_in(each)]
        are_splits = any(_named_files(contents(each), _ANY_SPLIT) != ([], []) for each in label_folders)
        if are_splits or not all(path.is_file() and _is_plain(path) for path in documents):
            return None
        return Found([Part(path, path.name) for path in label_folders], sorted(set(entries) - set(label_folders)))
    loose = [path for path in entries if path.is_file() and not re.search(r"\.ref\d+$", path.name)]
    if not loose:
        return None
    ignored = [path for path in entries if path.is_dir()]
    # Labels recur in the other splits and documents' names do not, so those splits show what these names are.
    names, elsewhere = {path.name for path in loose}, _in_other_splits(folder, {path.suffix for path in loose})
    all_labels = _labels_in_names([*loose, *(path for name, path in elsewhere.items() if name not in names)])
    if all_labels is None or len(all_labels) < 2 or (elsewhere and names.isdisjoint(elsewhere)):
        return Found(_all_shards(loose), ignored)
    labels = all_labels[: len(loose)]
    parts = [Part(path, label, _gyafc_references(label, all_labels, entries)) for path, label in zip(loose, labels)]
    _require_one_file_per_label(folder, parts)
    return Found(parts, ignored)


def _in_other_splits(folder: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """Returns, by name, the files with these suffixes in the folders of the other splits."""
    beside = folder.absolute().parent.iterdir() if canonical_split(folder.name) else ()
    others = [path for path in beside if path.is_dir() and canonical_split(path.name) and path.name != folder.name]
    return {each.name: each for path in others for each in contents(path) if each.is_file() and each.suffix in suffixes}


def _labels_in_names(paths: Sequence[Path]) -> list[str] | None:
    """Returns the labels of pos.txt and neg.txt, or reviews.pos and reviews.neg; None for tables or numbered parts."""
    names = [re.sub(r"(?:\.txt)?(?:\.gz)?$", "", path.name, count=1, flags=re.IGNORECASE) for path in paths]
    if not all(map(_is_plain, paths)) or any(_NUMBERED.fullmatch(name) for name in names if "." not in name):
        return None
    if all(map(str.isdecimal, names)) and (
        len(names) > _MAX_NUMBERED_LABELS or any(re.match(r"0\d", each) for each in names)
    ):
        return None
    stems, suffixes = zip(*(name.partition(".")[::2] for name in names))
    return list(suffixes if len(set(stems)) == 1 else stems)


def _gyafc_references(label: str, labels: Sequence[str], entries: Sequence[Path]) -> list[Path]:
    """GYAFC has the rewrites of the file informal in formal.ref0, formal.ref1 and so on."""
    others = [other for other in labels if other != label]
    return [
        path for path in entries if len(others) == 1 and re.fullmatch(rf"{re.escape(others[0])}\.ref\d+", path.name)
    ]
