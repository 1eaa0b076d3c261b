"""Figures 4 and 5, from the results that there are."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments import common
from experiments.style.paper import cells, scoring

Curve = dict[int, list[float]]  # by shots, the G-score and the ends of its interval


def curves(out: Path) -> dict[str, Curve]:
    def curve(title: str) -> Curve:
        paths = {shots: scoring.result_path(out, cells.curve_point(title, shots).name) for shots in cells.SHOTS}
        return {shots: common.load(path)["figures"]["g_score"] for shots, path in paths.items() if path.exists()}

    return {title: curve(title) for title in cells.CURVES}


def draw(out: Path) -> None:
    if any(curves(out).values()):
        _shots(curves(out)).savefig(out / "shots.png", dpi=90)
    if panels := common.load(scoring.result_path(out, "tsne")).get("panels"):
        _tsne(panels).savefig(out / "tsne.png", dpi=90)


def _shots(found: dict[str, Curve]) -> Figure:
    figure = Figure((6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for number, (title, curve) in enumerate(found.items()):
        if not curve:
            continue
        x = np.array(list(curve)) * 1.06 ** (number - 2)  # side by side, so that the bars do not hide each other
        middle, *ends = np.transpose(list(curve.values()))
        axes.errorbar(x, middle, np.abs(ends - middle), marker="o", capsize=2, label=title, color=f"C{number}")
    axes.set(xscale="log", xlabel="Shots", ylabel="G-score, with its 95% interval")
    axes.set_xticks(cells.SHOTS, map(str, cells.SHOTS))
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
