"""The benchmark's Markdown tables and its plot, made from its JSON file."""

import math
from pathlib import Path
from statistics import median
from typing import Any

from experiments.common import table
from experiments.speed.points import JAX_PEERS, TORCH_PEERS, Preset

Contenders = dict[str, dict[str, Any]]  # at one point

_FAMILIES = {"PyTorch": TORCH_PEERS, "plain JAX": JAX_PEERS, "`factored`": ("factored",)}
_DETAILED = 5  # a point with more contenders than this gets a table of its own


def slowdown(rival: dict[str, Any]) -> float:
    """The rival's time over ours in the same rounds."""
    return median(rival["seconds"]) / median(rival["auto_seconds"])


def _best(point: Contenders, names: tuple[str, ...]) -> float | None:
    return min((slowdown(point[name]) for name in names if point.get(name, {}).get("seconds")), default=None)


def _seconds(entry: dict[str, Any]) -> str:
    seconds = entry.get("seconds")
    return f"{median(seconds):.3g} ({min(seconds):.3g} to {max(seconds):.3g})" if seconds else entry.get("skipped", "")


def _number(value: float | None, unit: float = 1, digits: int = 2) -> str:
    return "" if value is None else f"{value / unit:.{digits}f}"


def _share_of_peak(entry: dict[str, Any], peak: float) -> str:
    return f"{entry['flop'] / median(entry['seconds']) / peak:.0%}" if entry.get("seconds") else ""


def _details(point: Contenders, peak: float) -> str:
    header = ["Contender", "Seconds", "Over ours", "GFLOP", "Of peak", "Compile, s", "Temporary GB", "Resident GB"]
    rows = [
        [
            f"`{name}`",
            _seconds(entry),
            _number(slowdown(entry) if "auto_seconds" in entry else None),
            _number(entry.get("flop"), 1e9, 0),
            _share_of_peak(entry, peak),
            _number(entry.get("compile_seconds"), digits=0),
            _number(entry.get("temp_bytes"), 1e9),
            _number(entry.get("peak_resident_bytes"), 1e9, 1),
        ]
        for name, entry in point.items()
    ]
    return table(header, rows)


def tables(result: dict[str, Any], preset: Preset) -> str:
    points = {name: result["points"][name] for race in preset.races if (name := race.point.name) in result["points"]}
    peaks = [point["auto"]["matmul_peak"] for point in points.values() if "matmul_peak" in point["auto"]] or [math.nan]
    peak = median(peaks)
    header = ["Point", "Seconds", *_FAMILIES, "Share factored", "Of peak", "Compile, s", "Temporary GB"]
    rows = [
        [
            f"`{name}`",
            _seconds(point["auto"]),
            *(_number(_best(point, names)) for names in _FAMILIES.values()),
            _number(point["auto"].get("factored_share")),
            _share_of_peak(point["auto"], peak),
            _number(point["auto"].get("compile_seconds"), digits=0),
            _number(point["auto"].get("temp_bytes"), 1e9),
        ]
        for name, point in points.items()
    ]
    detailed = {name: point for name, point in points.items() if len(point) > _DETAILED and not name.startswith("mlp")}
    parts = [f"`{name}`\n\n{_details(point, peak)}" for name, point in detailed.items()]
    summary = (
        f"Matmul peak: {peak / 1e9:.0f} GFLOP/s ({min(peaks) / 1e9:.0f} to {max(peaks) / 1e9:.0f} over the points)"
    )
    return "\n\n".join([summary, *parts, table(header, rows)])


def plot(result: dict[str, Any], preset: Preset, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((3.2 * max(len(preset.axes), 2), 3.2), layout="constrained")
    panels = figure.subplots(1, len(preset.axes), sharey=True, squeeze=False)[0]
    for panel, axis in zip(panels, preset.axes):
        for (family, names), colour in zip(_FAMILIES.items(), ("tab:orange", "tab:blue", "tab:green")):
            ratios = {x: _best(result["points"].get(point.name, {}), names) for x, point in axis.points.items()}
            measured = {x: ratio for x, ratio in ratios.items() if ratio}
            panel.plot(list(measured), list(measured.values()), "o-", color=colour, label=family.strip("`"))
        panel.axhline(1, color="grey", linewidth=1)
        panel.set(xscale="log", xlabel=axis.title, xlim=(min(axis.points) / 1.3, max(axis.points) * 1.3))
        panel.set_xticks(list(axis.points), [str(x) for x in axis.points])
        panel.minorticks_off()
    panels[0].set(ylabel="best time over that of auto", ylim=(0, None))
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)
