"""Figures 4 and 5, from the results that there are."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments import common
from experiments.style.paper import cells, scoring

Curve = dict[int, list[dict[str, Any]]]  # by shots, the result of each draw


def curves(out: Path) -> dict[str, Curve]:
    """A point counts once all its draws have run, so that every curve's mean is over the same ones."""

    def point(curve: str, shots: int) -> list[dict[str, Any]]:
        names = (cells.curve_point(curve, shots, draw).name for draw in range(cells.DRAWS[shots]))
        draws = [common.load(scoring.result_path(out, name)) for name in names]
        return draws if all(draws) else []

    return {curve: {shots: point(curve, shots) for shots in cells.DRAWS} for curve in cells.CURVES}


def draw(out: Path) -> None:
    if any(any(curve.values()) for curve in curves(out).values()):
        _shots(curves(out)).savefig(out / "shots.png", dpi=90)
    if panels := common.load(scoring.result_path(out, "tsne")).get("panels"):
        _tsne(panels).savefig(out / "tsne.png", dpi=90)


def _shots(found: dict[str, Curve]) -> Figure:
    figure = Figure((6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for number, (title, curve) in enumerate(found.items()):
        if not (points := {shots: draws for shots, draws in curve.items() if draws}):
            continue
        x = np.array(list(points)) * 1.06 ** (number - 2)  # side by side, so that the bars do not hide each other
        means = [np.mean([draw["figures"]["g_score"] for draw in draws], axis=0) for draws in points.values()]
        middle, *ends = np.transpose(means)
        axes.errorbar(x, middle, np.abs(ends - middle), marker="o", capsize=2, label=title, color=f"C{number}")
    axes.set(xscale="log", xlabel="Shots", ylabel="G-score, with its 95% interval")
    axes.set_xticks(list(cells.DRAWS), map(str, cells.DRAWS))
    axes.minorticks_off()
    axes.legend()
    return figure


def _tsne(panels: dict[str, Any]) -> Figure:
    figure = Figure((3.4 * len(panels), 3.4), layout="constrained")
    for axes, (steps, panel) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items()):
        for kind, label, marker in (("source", "source sentences", "o"), ("generated", "rewrites of Yelp", "^")):
            axes.scatter(*np.transpose(panel[kind]), s=10, label=label, marker=marker)
        axes.set(title=f"{steps} DAML steps", xticks=[], yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
