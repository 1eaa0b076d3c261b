"""Runs the cells of a table or figure that have no result yet, and prints it. Resumable.

    python -m experiments.style.paper DATA WORK --table yelp-1pct [--only CELL...] [--scorer SCRIPT] [--published DIR]

DATA is as for `experiments.style.headline`. SCRIPT, such as experiments/style/score.py, adds g to each result.
WORK gets the runs, and every cell's rewrites.
FOLDER has released outputs to score, as TARGET/SYSTEM.txt. Results go to experiments/results/paper_PRESET; to run
cells again, name an empty --out.
"""

from pathlib import Path

from dam_jax.cli.shared import start_jax
from experiments import common
from experiments.style.paper import plots, report, scoring, tsne
from experiments.style.paper.cells import CELLS, TABLES
from experiments.style.paper.presets import PRESETS
from experiments.style.paper.training import Job


def main() -> None:
    parser = common.style_parser(__doc__, default_scorer=None)
    parser.add_argument("--table", nargs="+", choices=[*TABLES, "tsne"], default=[])
    parser.add_argument("--only", nargs="+", metavar="CELL", default=[], help="--list gives their names.")
    parser.add_argument("--list", action="store_true", help="Print the cells that would run, and run none.")
    parser.add_argument("--published", type=Path, metavar="FOLDER")
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.set_defaults(out=None)
    options = parser.parse_args()
    if not (options.table or options.only or options.published):
        parser.error("name a --table, a cell with --only, or a --published folder")
    if unknown := [name for name in options.only if name not in CELLS]:
        parser.error(f"there is no cell {unknown[0]}; --list with a --table gives the names")
    out = options.out or common.RESULTS / f"paper_{options.preset}"
    job = Job(options.data, options.work, out, options.scorer, PRESETS[options.preset])

    def is_missing(name: str) -> bool:
        return not scoring.result_path(out, name).exists()

    in_tables = (cell.name for table in options.table for cell in TABLES.get(table, {}).values())
    wanted = filter(is_missing, dict.fromkeys(options.only or in_tables))
    if options.list:
        print(*wanted, sep="\n")
        return
    start_jax()
    results = scoring.Scoring(job)
    for name in wanted:
        results.cell(CELLS[name])
    if "tsne" in options.table and is_missing("tsne"):
        common.save(scoring.result_path(out, "tsne"), tsne.measure(job), indent=None)
    for path in sorted(options.published.glob("*/*.txt")) if options.published else ():
        if is_missing(name := f"{path.parent.name}.published.{path.stem}"):
            results.published(name, path.parent.name, path)
    plots.draw(out)
    for table in options.table:
        print(report.sections(out)[table], end="\n\n")


if __name__ == "__main__":
    main()
