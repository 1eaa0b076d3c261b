"""Makes the tables and plots from the cells' results, and puts the tables in a Markdown page.

    python -m experiments.style.paper.report [--out FOLDER] [--into docs/results/daml-atm.md]

In the page, a table replaces what stands between `<!-- NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments import common
from experiments.style.paper import cells, claims, plots, scoring

NOT_RUN = "Not run"
_HEADER = ("Steps", "S-Acc", "BLEU", "G-score", "D-Acc", "J", "Unchanged")
_SHOWN = ("ControlGen, joint", "ControlGen, fine-tuning", "ControlGen, domain-shift", "ControlGen, maml", "DAML-ATM")


def _with_interval(figure: Sequence[float]) -> str:
    value, low, high = figure
    return f"{value:.1f} ± {(high - low) / 2:.1f}"


def _row(title: str, result: dict[str, Any]) -> list[str]:
    found = result["figures"]
    figures = (_with_interval(found[name]) if name in found else "-" for name in scoring.FIGURES)
    return [title, " + ".join(map(str, result.get("steps", "-"))), *figures]


def _table(results: dict[str, dict[str, Any]]) -> str:
    rows = [_row(title, result) for title, result in results.items() if result]
    if not rows:
        return f"{NOT_RUN}."
    left = len(results) - len(rows)
    missing = f"\n\nAnother {left} rows were not run; `--list` names them."
    if left == 1:
        missing = "\n\nOne more row was not run; `--list` names it."
    tested = max(result["rows"] for result in results.values() if result)
    return common.table((f"{tested:,} test rows", *_HEADER), rows) + (missing if left else "")


def _shots(out: Path) -> str:
    if not any((curves := plots.curves(out)).values()):
        return f"{NOT_RUN}."
    rows = [
        [title, *(_with_interval(curve[shots]) if shots in curve else NOT_RUN.lower() for shots in cells.SHOTS)]
        for title, curve in curves.items()
    ]
    return common.table(("G-score", *(f"{shots:,} shots" for shots in cells.SHOTS)), rows)


def _tsne(out: Path) -> str:
    panels = common.load(scoring.result_path(out, "tsne")).get("panels", {})
    rows = [[steps, f"{panel['apart']:.1f}%", f"{panel['inputs_apart']:.1f}%"] for steps, panel in panels.items()]
    return common.table(("DAML steps", "Rewrites told apart", "Inputs told apart"), rows) if rows else f"{NOT_RUN}."


def _examples(results: dict[str, dict[str, Any]]) -> str:
    rows = []
    for number, example in enumerate(scoring.examples()):
        rows.append([f"**Input, {example.label}**", example.text])
        rows += [[title, results[title]["examples"][number]] for title in _SHOWN if results[title]]
    escaped = [[title, re.sub(r"([|_*<\[`])", r"\\\1", text)] for title, text in rows]
    return common.table(("System", "Text"), escaped) if any(results[title] for title in _SHOWN) else f"{NOT_RUN}."


def sections(out: Path) -> dict[str, str]:
    results = {
        name: {title: common.load(scoring.result_path(out, cell.name)) for title, cell in table.items()}
        for name, table in cells.TABLES.items()
    }
    for target in ("yelp", "amazon"):
        paths = sorted(out.glob(f"{target}.published.*.json"))
        results[f"{target}-published"] = {path.stem.split(".", 2)[2]: common.load(path) for path in paths}
    special = {"shots": _shots(out), "tsne": _tsne(out), "examples": _examples(results["yelp-1pct"])}
    return {"claims": claims.table(out)} | {name: _table(table) for name, table in results.items()} | special


def filled(page: str, out: Path) -> str:
    made = sections(out)
    pattern = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)
    return pattern.sub(lambda found: f"<!-- {found[1]} -->\n\n{made[found[1]]}\n\n<!-- end -->", page)


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("--into", type=Path, help="Without it, the tables are printed.")
    parser.set_defaults(out=common.RESULTS / "paper_cpu")
    options = parser.parse_args()
    plots.draw(options.out)
    if options.into:
        options.into.write_text(filled(options.into.read_text("utf-8"), options.out), "utf-8")
    else:
        print(*(f"## {name}\n\n{text}\n" for name, text in sections(options.out).items()), sep="\n")


if __name__ == "__main__":
    main()
