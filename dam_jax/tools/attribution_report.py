"""The HTML report of a `dam attribute` folder: the rows that most helped and hurt each query, and the check."""

import dataclasses
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from dam_jax.attribution import results
from dam_jax.errors import InputError
from dam_jax.tools import pages
from dam_jax.tools.pages import Cell, Piece, Table


def page(folder: Path) -> str:
    stored = results.read(folder)
    if (found := stored.scoring) is None:
        raise InputError(f"{folder} has no scores yet; repeat its `dam attribute` command to finish it")
    plots = {"Training": pages.loss_curve("training", list(enumerate(found.training_losses, 1)))}
    if found.check:
        plots["Predicted against true, for each query and retraining"] = _check_plot(found.check)
    summary = (
        f"The scores of {found.rows:,} rows for {len(found.queries):,} queries. A row above zero raised the "
        f"query's loss. Blue tokens lowered it, and orange ones raised it. {results.verdict(found.check)}"
    )
    tables = [_rows(number, query) for number, query in enumerate(found.queries, 1)]
    settings = dataclasses.asdict(stored.settings) | {"eps_root": f"{stored.eps_root:g}"}
    return pages.render(folder.resolve().name, summary, "The run and its check", plots, tables, settings)


def _check_plot(check: results.Check) -> pages.Plot:
    def draw(axes: Axes) -> None:
        axes.axline((0, 0), slope=1, color="#999999", linewidth=0.8)
        axes.plot(np.ravel(check.predicted), np.ravel(check.true), ".", color=pages.COLOUR, alpha=0.7)
        axes.set(xlabel="predicted change in loss", ylabel="true change")
        axes.locator_params(nbins=4)

    return pages.plot("The true change in each query's loss against the predicted one", draw)


def _rows(number: int, query: results.Query) -> Table:
    def shaded(row: results.Row) -> Cell:
        largest = max(abs(score or 0) for _, score in row.tokens) or 1
        return [
            Piece(text) if score is None else Piece(text, note=f"{score:+.2g}", share=score / largest)
            for text, score in row.tokens
        ]

    rows: list[list[Cell]] = [
        [effect, str(row.number), f"{row.score:+.3g}", shaded(row)]
        for effect, listed in (("helped", query.helped), ("hurt", query.hurt))
        for row in listed
    ]
    caption = f"{query.text} (Training took its loss from {query.loss_before:.3f} to {query.loss:.3f}.)"
    return Table(f"Query {number}", caption, ("Effect", "Row", "Score", "Text, with each token's share"), rows)
