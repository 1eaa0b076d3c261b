"""The paper's human evaluation: a blinded rating sheet, and a summary of the filled ones."""

import codecs
import csv
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic

from dam_jax.data.disk import files, outputs, spreadsheet_text, stored
from dam_jax.data.readers import tables
from dam_jax.data.rows.columns import Columns, NoSuchColumn
from dam_jax.data.rows.reading import Notes, Reading
from dam_jax.errors import InputError
from dam_jax.style.scoring import metrics

FORMAT_VERSION = 1
CRITERIA, BEST = ("content", "style", "fluency"), 5
_HEADER = ("id", "original", "wanted style", "rewrite", *(f"{name} (0-{BEST})" for name in CRITERIA))
_KNOWN_COLUMNS = Columns(text=["id"], label=[_HEADER[-1], CRITERIA[-1]])  # by these the table reader finds the header
_MAX_SHEET_BYTES = 50 * 2**20

Ratings = dict[str, dict[str, float]]  # one rater's, by item and criterion


class Item(NamedTuple):
    row: int
    systems: list[str]  # every system that wrote this rewrite, which is rated only once


class _Key(pydantic.BaseModel):
    items: dict[str, Item]


class Sheet(NamedTuple):
    cells: Sequence[tuple[str, ...]]  # for the raters
    key: dict[str, Item]  # not for the raters


def make(
    inputs: Sequence[str], wanted: Sequence[str], rewrites: Mapping[str, Sequence[str]], size: int, seed: int
) -> Sheet:
    """Every system's rewrite of `size` random rows, in a random order."""
    rng, systems = np.random.default_rng(seed), defaultdict(list)
    for row in rng.permutation(len(inputs))[:size].tolist():
        for system, lines in rewrites.items():
            systems[row, lines[row]].append(system)
    pairs = list(systems)
    shuffled = [pairs[i] for i in rng.permutation(len(pairs))]
    # Every id has this prefix, so that a sheet is never read with another's key. The letter keeps a spreadsheet from
    # reading it as a number.
    mark = "r" + hashlib.sha256(json.dumps([shuffled, list(rewrites)]).encode()).hexdigest()[:5]
    cells = [(f"{mark}_{i}", inputs[row], wanted[row], text) for i, (row, text) in enumerate(shuffled, 1)]
    return Sheet(cells, {line[0]: Item(pair[0], systems[pair]) for line, pair in zip(cells, shuffled)})


def _as_text(cell: str) -> str:
    return spreadsheet_text.kept_as_text(" ".join(cell.split()))


def write(sheet: Sheet, path: Path, key: Path) -> None:
    items = {name: item._asdict() for name, item in sheet.key.items()}
    outputs.write_text(key, json.dumps({"version": FORMAT_VERSION, "items": items}))
    # Excel reads UTF-8 only if it has a byte-order mark.
    with outputs.replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([_HEADER, *([*map(_as_text, line), *[""] * len(CRITERIA)] for line in sheet.cells)])


def read_key(path: Path) -> dict[str, Item]:
    return stored.read(path, _Key, FORMAT_VERSION, "the key of a rating sheet").items


def _encoding(content: bytes) -> str:
    """Only ids and numbers are read. They are ASCII, so Latin-1 can stand for any spreadsheet's legacy encoding."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return files.UTF8 if files.is_unicode(content.decode(errors="surrogateescape")) else "latin-1"


def _filled_rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row under the header, with its place in the file. A column is known by the first word of its title."""
    if path.stat().st_size > _MAX_SHEET_BYTES:
        raise InputError(f"{path} is over {_MAX_SHEET_BYTES >> 20} MB, too large for a rating sheet")
    no_header = InputError(f"{path} has no header with id, {', '.join(CRITERIA)}; save the sheet as CSV in UTF-8")
    reading = Reading(_KNOWN_COLUMNS, _encoding(path.read_bytes()), labelled=False, notes=Notes(), keeps_fields=True)
    try:
        rows = [(row.place, row.fields) for row in tables.delimited(path, reading) if row.fields]
    except NoSuchColumn:
        raise no_header from None
    for place, fields in rows:
        titles = [title.lower().partition(" ")[0] for title in fields]
        if any(titles.count(name) != 1 for name in ("id", *CRITERIA)):
            raise no_header
        yield place, {title: (cell or "").strip() for title, cell in zip(titles, fields.values())}


def read(path: Path, key: Mapping[str, Item]) -> Ratings:
    """One rater's sheet. Empty cells are left out."""
    ratings: Ratings = {}
    for place, row in _filled_rows(path):
        name, given = row["id"].lower(), [criterion for criterion in CRITERIA if row[criterion]]
        if not given:
            continue
        if name not in key or name in ratings:
            cause = "comes twice" if name in ratings else "is not in the key"
            raise InputError(f"{path}, {place}: the id {name!r} {cause}")
        ratings[name] = {criterion: _rating(row[criterion], f"{path}, {place}: {criterion}") for criterion in given}
    if not ratings:
        raise InputError(f"{path} has no ratings")
    return ratings


def _rating(cell: str, where: str) -> float:
    try:
        if 0 <= (value := float(cell.replace(",", "."))) <= BEST:
            return value
    except ValueError:
        pass
    raise InputError(f"{where} must be a number from 0 to {BEST}; got {cell!r}")


def agreement(units: Sequence[Sequence[float]]) -> float | None:
    """Krippendorff's alpha for interval data. None if no item was rated twice, or all ratings are equal."""
    paired = [np.array(unit, float) for unit in units if len(unit) > 1]
    if not paired or not (overall := np.concatenate(paired).var(ddof=1)):
        return None
    return float(1 - np.average([unit.var(ddof=1) for unit in paired], weights=list(map(len, paired))) / overall)


def summarise(key: Mapping[str, Item], raters: Sequence[Ratings]) -> dict[str, Any]:
    """Each system's mean over sentences, with an interval, and the raters' agreement, for each criterion."""
    systems: dict[str, Any] = {name: {} for name in sorted({name for item in key.values() for name in item.systems})}
    alphas = {}
    for criterion in CRITERIA:
        given = {name: [each[name][criterion] for each in raters if criterion in each.get(name, ())] for name in key}
        alphas[criterion] = agreement(list(given.values()))
        for system, figures in systems.items():
            figures[criterion] = _mean(
                [np.mean(given[name]) for name in key if given[name] and system in key[name].systems]
            )
    return {"raters": len(raters), "systems": systems, "agreement": alphas}


def _mean(values: Sequence[Any]) -> dict[str, Any] | None:
    if not values:
        return None
    means = np.array(values)
    interval = metrics.intervals(lambda chosen: {"mean": means[chosen].mean()}, len(means))["mean"]
    return {"mean": float(means.mean()), "interval": interval, "sentences": len(means)}
