"""Time and memory of reading, privacy filtering and writing back a domain's rows, at one size and at ten times that.

    python -m experiments.corpora.growth DOMAIN WORK [--rows 15000]

Each job has a process of its own. Its memory is the growth of that process's peak, as Linux reports it.
"""

import json
import multiprocessing
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dam_jax.data import corpora, counting, documents, domains, whole_rows
from dam_jax.data.domains import Row
from dam_jax.data.text import privacy, words
from experiments import common


def _studio(row: Row) -> dict[str, Any]:
    result = {"from_name": "sentiment", "type": "choices", "value": {"choices": [row.label]}}
    return {"data": {"text": row.text}, "annotations": [{"result": [result]}]}


def write_files(rows: Sequence[Row], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("rows.tsv", "rows.xlsx"):
        whole_rows.write([{"text": row.text, "label": row.label} for row in rows], folder / name)
    (folder / "studio.json").write_text(json.dumps(list(map(_studio, rows))))
    # Each repeats the start of an address or a number without finishing it: the worst case for the privacy patterns.
    (folder / "one_line.txt").write_text("".join(each * (10 * len(rows)) + " " for each in ("a.", "a", "1 a", "a-")))


def _rows(folder: Path) -> list[Row]:
    return domains.read_split(folder / "rows.tsv", "train")


def _sketch(path: Path) -> object:
    return counting.sketch(each.text for each in documents.stream(corpora.need_split(path, "train")))


def _write_back(folder: Path) -> None:
    rows = whole_rows.read(corpora.need_split(folder / "rows.xlsx", "test"))
    whole_rows.write([row.fields for row in rows], folder / "written.xlsx")


JOBS: dict[str, Callable[[Path], object]] = {
    "read TSV": _rows,
    "read xlsx": lambda folder: domains.read_split(folder / "rows.xlsx", "train"),
    "read Label Studio's JSON": lambda folder: domains.read_split(folder / "studio.json", "train"),
    "read xlsx and write it back": _write_back,
    "hold rows out": lambda folder: domains.keys(domains.divide(_rows(folder), 0.1)[0]),
    "find the common words": lambda folder: privacy.common_words(domains.as_written(_rows(folder)), words.keys),
    "sketch": lambda folder: _sketch(folder / "rows.tsv"),
    "sketch one hostile line": lambda folder: _sketch(folder / "one_line.txt"),
}


def _peak_bytes() -> int:
    """Unlike getrusage's, this peak does not begin at the parent's."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def measure(job: str, folder: Path) -> dict[str, float]:
    import openpyxl  # noqa: F401 - so that importing is not timed
    import xlsxwriter  # noqa: F401

    before, started = _peak_bytes(), time.perf_counter()
    JOBS[job](folder)
    seconds = time.perf_counter() - started
    return {"seconds": round(seconds, 2), "mb": round((_peak_bytes() - before) / 1e6)}


def table(result: dict[str, Any]) -> str:
    sizes = list(result["rows"])
    header = ["Job", *(f"{unit} at {int(size):,} rows" for unit in ("s", "MB") for size in sizes)]
    rows = [
        [job, *(str(result["rows"][size][job][unit]) for unit in ("seconds", "mb") for size in sizes)] for job in JOBS
    ]
    return common.table(header, rows)


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("domain", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rows", type=int, default=15_000)
    options = parser.parse_args()
    found: dict[str, Any] = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for size in (options.rows, 10 * options.rows):
            write_files(domains.read_split(options.domain, "train")[:size], folder := options.work / str(size))
            found[str(size)] = {job: pool.apply(measure, (job, folder)) for job in JOBS}
    common.save(options.out / "growth.json", result := {"machine": common.machine(), "rows": found})
    print(table(result))


if __name__ == "__main__":
    main()
