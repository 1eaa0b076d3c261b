"""The benchmark's Markdown tables and its plot, made from its JSON file."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from experiments.common import table
from experiments.speed.points import HAND_WRITTEN, JAX_PEERS, PEER_NAMES, SETTING_COLUMNS, TORCH_PEERS, Preset

Contenders = dict[str, dict[str, Any]]  # at one point

_FAMILIES = {"PyTorch": TORCH_PEERS, "plain JAX": JAX_PEERS}
_EXAMPLE_NAMES = {
    "few_shot_images": "few-shot images",
    "write_memory": "writing to a memory",
    "learn_while_reading": "learning while reading",
}


def slowdown(rival: dict[str, Any]) -> float:
    """The rival's time over ours in the same rounds."""
    return median(rival["seconds"]) / median(rival["auto_seconds"])


def _fastest(point: Contenders, names: tuple[str, ...]) -> str | None:
    timed = [name for name in names if point.get(name, {}).get("seconds")]
    return min(timed, key=lambda name: slowdown(point[name]), default=None)


def _best(point: Contenders, names: tuple[str, ...]) -> float | None:
    name = _fastest(point, names)
    return None if name is None else slowdown(point[name])


def _ratio(point: Contenders, names: tuple[str, ...]) -> str:
    """The fastest rival's slowdown, with its least and greatest in any one round."""
    name = _fastest(point, names)
    if name is None:
        return "-"
    each = [theirs / ours for theirs, ours in zip(point[name]["seconds"], point[name]["auto_seconds"])]
    return f"{slowdown(point[name]):.2f}x ({min(each):.2f} to {max(each):.2f}), {PEER_NAMES[name]}"


def _seconds(entry: dict[str, Any]) -> str:
    seconds = entry.get("seconds")
    return f"{median(seconds):.3g} ({min(seconds):.3g} to {max(seconds):.3g})" if seconds else entry.get("skipped", "-")


def _number(value: float | None, unit: float = 1, digits: int = 2) -> str:
    return "-" if value is None else f"{value / unit:.{digits}f}"


def _peaks(points: Iterable[Contenders], is_torch: bool) -> list[float]:
    entries = [entry for point in points for name, entry in point.items() if (name in TORCH_PEERS) == is_torch]
    return [entry["matmul_peak"] / 1e9 for entry in entries if "matmul_peak" in entry]


def _speeds(point: Contenders) -> list[str]:
    ratios = [_ratio(point, names) for names in _FAMILIES.values()]
    return [_seconds(point["auto"]), *ratios, _seconds(point.get("auto_whole", {}))]


def _costs(point: Contenders) -> list[str]:
    ours, peak = point["auto"], max(_peaks([point], is_torch=False), default=math.nan)
    return [
        _number(ours.get("factored_share"), 0.01, 0),
        _number(ours.get("flop"), 1e9, 0),
        f"{100 * ours['flop'] / 1e9 / median(ours['seconds']) / peak:.0f}" if ours.get("seconds") else "-",
        _number(ours.get("compile_seconds"), digits=0),
        _number(ours.get("temp_bytes"), 1e9),
    ]


def tables(result: dict[str, Any], preset: Preset) -> str:
    points = {
        race.point: result["points"][race.point.name] for race in preset.races if race.point.name in result["points"]
    }
    peaks = {"JAX": _peaks(points.values(), is_torch=False), "PyTorch": _peaks(points.values(), is_torch=True)}
    parts = [
        f"{name}'s matmul peak was {median(own):.0f} GFLOP/s ({min(own):.0f} to {max(own):.0f})."
        for name, own in peaks.items()
        if own
    ]

    def numbered(header: list[str], rows: Iterable[list[str]]) -> str:
        return table(["Job", *header], [[str(number), *row] for number, row in enumerate(rows, 1)])

    speeds = ["Step, s", *(f"Speed-up over {name}" for name in _FAMILIES), "Step on one device, s"]
    costs = ["Weights with low-rank steps, %", "GFLOP a step", "Of the matmul peak, %", "Compile, s", "Temporary GB"]
    parts.append(numbered([*SETTING_COLUMNS], (point.settings for point in points)))
    parts += [numbered(speeds, map(_speeds, points.values())), numbered(costs, map(_costs, points.values()))]
    for number, point in enumerate(points.values(), 1):
        skipped = {rival: entry["skipped"] for rival, entry in point.items() if "skipped" in entry}
        parts += [f"Job {number}, {PEER_NAMES.get(rival, rival)}: {reason}" for rival, reason in skipped.items()]
    return "\n\n".join(parts)


def against_hand_written(points: dict[str, Contenders]) -> str:
    """For the examples."""

    def memory(name: str) -> Callable[[Contenders], str]:
        return lambda point: _number(point[name]["temp_bytes"], 1e6, 0)

    columns = {
        "Step, s": lambda point: _seconds(point["auto"]),
        "Speed-up over plain JAX": partial(_ratio, names=HAND_WRITTEN),
    }
    columns |= {f"Temporary MB: {PEER_NAMES[name]}": memory(name) for name in ("auto", *HAND_WRITTEN)}
    rows = [[_EXAMPLE_NAMES[name], *(cell(point) for cell in columns.values())] for name, point in points.items()]
    return table(["Example", *columns], rows)


def plot(result: dict[str, Any], preset: Preset, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((3.2 * max(len(preset.axes), 2), 3.2), layout="constrained")
    panels = figure.subplots(1, len(preset.axes), sharey=True, squeeze=False)[0]
    for panel, axis in zip(panels, preset.axes):
        for (family, names), colour in zip(_FAMILIES.items(), ("tab:orange", "tab:blue")):
            ratios = {x: _best(result["points"].get(point.name, {}), names) for x, point in axis.points.items()}
            measured = {x: ratio for x, ratio in ratios.items() if ratio}
            panel.plot(list(measured), list(measured.values()), "o-", color=colour, label=family)
        panel.axhline(1, color="grey", linewidth=1)
        panel.set(xscale="log", xlabel=axis.title, xlim=(min(axis.points) / 1.3, max(axis.points) * 1.3))
        panel.set_xticks(list(axis.points), [str(x) for x in axis.points])
        panel.minorticks_off()
    panels[0].set(ylabel="our speed-up", ylim=(0, None))
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)
