"""What the scripts share: where results go, what they say about the machine, and running `dam`."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scipy import stats

if TYPE_CHECKING:  # the speed scripts must run where the readers' packages are missing
    from dam_jax.data.domains import Row

RESULTS = Path(__file__).parent / "results"
SCORER = Path(__file__).parent / "style" / "score.py"
ONE_PERCENT = {"yelp": 4440, "imdb": 3410, "amazon": 5540, "yahoo": 50}  # of the DAML-ATM paper's training sets


def _commit() -> str | None:
    """It ends in "-dirty" if code was changed since. None outside a clone."""

    def git(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["git", "-C", RESULTS.parents[1], *arguments], capture_output=True, text=True)

    if not (RESULTS.parents[1] / ".git").exists():
        return None
    commit = git("rev-parse", "--short", "HEAD").stdout.strip()
    return commit + "-dirty" * bool(git("diff", "--quiet", "HEAD", "--", "*.py").returncode)


def machine(*packages: str) -> dict[str, Any]:
    """What makes a result: this machine, its packages, and the commit."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    versions = {package: metadata.version(package) for package in ("jax", *packages)}
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()  # a run may be pinned to fewer
    return {"cpu": cpu, "cores": cores, "python": platform.python_version(), **versions, "commit": _commit()}


def peak_resident_bytes() -> int:
    """Of this process."""
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def resumed(path: Path, options: argparse.Namespace, *sizes: str) -> dict[str, Any]:
    """The results so far, which must have been measured with the same values of these options."""
    size = {name: getattr(options, name) for name in sizes}
    result = {"size": size, "machine": machine()} | load(path)
    if result["size"] != size:
        raise SystemExit(f"{path} holds results of another size; give another --out")
    return result


def save(path: Path, result: dict[str, Any], indent: int | None = 1) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=indent) + "\n", "utf-8")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """In Markdown."""
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def mean_difference(differences: Sequence[float], digits: int) -> str:
    """With half the width of its 95% t interval."""
    if len(differences) < 2:
        return "-"
    half = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return f"{statistics.fmean(differences):+z.{digits}f} ± {half:.{digits}f}"


def dam(*arguments: object) -> tuple[float, str]:
    """A command's seconds and its standard output."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "dam_jax.cli", *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return round(time.perf_counter() - started, 1), output


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=RESULTS, metavar="FOLDER", help="For the results.")
    return parser


def style_parser(description: str | None, default_scorer: Path | None = SCORER) -> argparse.ArgumentParser:
    parser = new_parser(description)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--scorer", type=Path, default=default_scorer, help="A script like experiments/style/score.py.")
    return parser


def sources_for(data: Path, target: str) -> list[Path]:
    return [data / name for name in sorted(ONE_PERCENT) if name != target]


def step_seconds(run: Path) -> dict[str, list[float]]:
    """By stage. Compiling a bucket counts towards its first step, or the step before it."""
    seconds: dict[str, list[float]] = {}
    for entry in map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines()):
        seconds.setdefault(entry["stage"], []).append(entry["seconds"])
    return seconds


def write_rows(path: Path, rows: Iterable["Row"]) -> None:
    records = ({key: value for key, value in row._asdict().items() if value} for row in rows)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")


def rewrite(run: Path, domain: Path, split: str) -> Path:
    """Into a file beside the run."""
    from dam_jax import style
    from dam_jax.data.domains import read_split
    from dam_jax.style.scoring import evaluation

    path = run.with_name(f"{run.name}.{split}")
    outputs = evaluation.rewritten(style.load(run), read_split(domain, split))
    path.write_text("".join(line + "\n" for line in outputs), "utf-8")
    return path


def score(scorer: Path, test: Path, outputs: Sequence[Path]) -> list[dict[str, float]]:
    """Runs a script that prints, for each output file, a name and then pairs of metric and value."""
    printed = subprocess.run([sys.executable, scorer, test, *outputs], check=True, stdout=subprocess.PIPE, text=True)
    lines = [line.split()[1:] for line in printed.stdout.splitlines()]
    return [dict(zip(pairs[::2], map(float, pairs[1::2]))) for pairs in lines]
