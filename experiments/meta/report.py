"""Prints the tables of docs/results/when-exact-pays.md from the stored results, and draws its curves."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from experiments import common
from experiments.meta.compare import LOWER_IS_BETTER

LEARNING_RATES = ("Outer learning rate", "Inner learning rate")


def load(folder: Path) -> dict[str, Any]:
    """By the example's name, or by that and what `--set` changed."""
    paths = [path for name in LOWER_IS_BETTER for path in sorted(folder.glob(f"meta_{name}*.json"))]
    return {path.stem.removeprefix("meta_"): common.load(path) for path in paths}


def spread(values: Iterable[float], digits: int = 1) -> str:
    """The mean and the standard deviation over seeds."""
    values = list(values)
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def learning_rates(arm: dict[str, Any]) -> list[str]:
    """The cells under `LEARNING_RATES`. A method without one of the two loops has none for it."""
    return [f"{rate:g}" if rate else "-" for rate in arm["rates"]]


def arms_table(result: dict[str, Any]) -> str:
    rows = [
        [
            arm,
            *(spread(run[limit]["test"] for run in record["runs"]) for limit in ("equal_updates", "equal_time")),
            f"{record['updates_in_equal_time']:,}",
            *learning_rates(record),
        ]
        for arm, record in result["arms"].items()
    ]
    rows += [[rival, f"{score:.1f}", f"{score:.1f}", "-", "-", "-"] for rival, score in result["untrained"].items()]
    header = [f"Test {result['metric']}", "Equal updates", "Equal time", "Updates in that time", *LEARNING_RATES]
    return common.table(header, rows)


def tables(results: dict[str, Any]) -> list[str]:
    return [arms_table(result) for result in results.values()]


def plot(results: dict[str, Any], path: Path) -> None:
    """Dev scores against training time, with a line for each seed."""
    figure = Figure((4 * len(results), 4), layout="constrained")
    for panel, (name, result) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items()):
        for number, (arm, record) in enumerate(result["arms"].items()):
            for seed, run in enumerate(record["runs"]):
                updates, scores = zip(*run["dev_curve"])
                seconds = [count * result["seconds"][arm] for count in updates]
                panel.plot(seconds, scores, color=f"C{number}", linewidth=1, label=None if seed else arm)
        panel.set(title=name, xlabel="seconds of training", ylabel=f"dev {result['metric']}", xlim=(0, None))
        panel.legend(frameon=False, fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    figure.savefig(path, dpi=110)


def main() -> None:
    folder = common.new_parser(__doc__).parse_args().out
    results = load(folder)
    if not results:
        raise SystemExit(f"{folder} holds no results of the examples")
    print(*tables(results), sep="\n\n")
    if compared := {name: result for name, result in results.items() if name in LOWER_IS_BETTER}:
        plot(compared, folder / "meta_curves.png")


if __name__ == "__main__":
    main()
