"""Plots and tables as one HTML page that needs no other file, no script and no network."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLOUR = "#1f5fa8"
_MAX_POINTS = 400  # in a curve; each is a mean of neighbouring steps


class Piece(NamedTuple):
    """A span of text in a table's cell."""

    text: str
    is_marked: bool = False
    note: str = ""
    share: float | None = None  # from -1 to 1: it is shaded blue below zero, and orange above


Cell = str | list[Piece]


class Table(NamedTuple):
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


class Plot(NamedTuple):
    description: str
    svg: str  # in base64


def render(
    name: str,
    summary: str,
    plots_title: str,
    plots: Mapping[str, Plot],
    tables: Sequence[Table],
    settings: Mapping[str, Any],
) -> str:
    """The page's HTML. `plots` maps captions to plots."""
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return (
        jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        .from_string(template)
        .render(
            name=name,
            summary=summary,
            plots_title=plots_title,
            plots=plots,
            tables=[table for table in tables if table.rows],
            settings={name: value for name, value in settings.items() if value not in (None, "")},
        )
    )


def plot(description: str, draw: Callable[[Axes], None]) -> Plot:
    figure, image = Figure((4.2, 2.6), layout="constrained"), io.BytesIO()
    draw(axes := figure.subplots())
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Plot(description, base64.b64encode(image.getvalue()).decode())


def loss_curve(stage: str, steps_and_losses: Sequence[tuple[int, float]]) -> Plot:
    def draw(axes: Axes) -> None:
        parts = np.array_split(np.array(steps_and_losses), min(len(steps_and_losses), _MAX_POINTS))
        means = np.array([part.mean(0) for part in parts])
        axes.plot(*means.T, color=COLOUR, linewidth=1.2, marker="." if len(means) < 30 else None)
        axes.set(xlabel="step", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))

    return plot(f"The loss at each step of {stage}", draw)
