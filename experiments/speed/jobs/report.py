"""The Markdown tables of the jobs' JSON file."""

from statistics import geometric_mean, median
from typing import Any

from experiments.common import table
from experiments.speed.jobs.catalogue import MODELS, PARTS, Job, is_left_out
from experiments.speed.points import PEER_NAMES

Entries = dict[str, dict[str, Any]]  # of one job, by contender

_PEER_NAMES = PEER_NAMES | {"jax_reverse": "reverse mode"}
_SAME_NORM = {"float32": 0.01, "bfloat16": 0.1}  # the most that two contenders' results may differ by


def fastest(entries: Entries, family: str) -> str | None:
    timed = [name for name, own in entries.items() if name.startswith(family) and "seconds" in own]
    return min(timed, key=lambda name: median(entries[name]["seconds"]), default=None)


def speed_up(entries: Entries, family: str) -> float | None:
    name = fastest(entries, family)
    return None if name is None else median(entries[name]["seconds"]) / median(entries["ours"]["seconds"])


def _settings(job: Job) -> list[str]:
    stepping = PARTS[job.part], "Adam" if job.optimizer == "adam" else "SGD"
    return [
        MODELS[job.model],
        *stepping,
        *map(str, (job.tasks, job.tokens, job.steps)),
        job.dtype,
        f"`{job.interface}`",
    ]


def _columns(entries: Entries) -> list[dict[str, Any]]:
    """Ours, ours imported, and the fastest of each family of peers."""
    names = "ours", "imported", fastest(entries, "jax_"), fastest(entries, "torch_")
    return [entries[name] | {"name": name} if "seconds" in entries.get(name or "", {}) else {} for name in names]


def _in_words(contender: str) -> str:
    return _PEER_NAMES.get(contender, contender.partition("_")[2].replace("_", " ") or contender)


def _step(own: dict[str, Any]) -> str:
    if not own:
        return "-"
    way = f", {_in_words(own['name'])}" * ("_" in own["name"])
    return f"{median(own['seconds']):.3g} ({min(own['seconds']):.3g} to {max(own['seconds']):.3g}){way}"


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _notes(label: str, job: Job, entries: Entries) -> list[str]:
    notes = [
        f"{_in_words(name)}: {own.get('left_out') or own['failed']}"
        for name, own in entries.items()
        if "seconds" not in own
    ]
    norm = entries["ours"].get("norm")
    notes += [
        f"{_in_words(name)} gave a result of another norm, {own['norm']:.3g} against {norm:.3g}"
        for name, own in entries.items()
        if norm and not abs(own.get("norm", norm) / norm - 1) <= _SAME_NORM[job.dtype]
    ]
    return [f"- {label}, {'; '.join(notes)}."] if notes else []


def _peaks(jobs: dict[Job, Entries]) -> str:
    def peak(dtype: str, is_torch: bool) -> str:
        own = (entries.items() for job, entries in jobs.items() if job.dtype == dtype)
        found = [
            each for items in own for name, each in items if name.startswith("torch_") == is_torch and "seconds" in each
        ]
        return f"{median(each['matmul_peak'] for each in found) / 1e9:,.0f}" if found else "-"

    rows = [[dtype, peak(dtype, False), peak(dtype, True)] for dtype in _SAME_NORM]
    return table(["Matmul peak", "JAX, GFLOP/s", "PyTorch, GFLOP/s"], rows)


def summary(jobs: dict[Job, Entries]) -> str:
    lines = []
    for title, family in (("plain JAX", "jax_"), ("PyTorch", "torch_")):
        if ratios := [ratio for entries in jobs.values() if (ratio := speed_up(entries, family))]:
            spread = f"{min(ratios):.2f}x to {max(ratios):.2f}x over {len(ratios)} jobs"
            lines.append(f"Our speed-up over {title} is {spread}; the geometric mean is {geometric_mean(ratios):.2f}x.")
    return "\n".join(lines)


def tables(result: dict[str, Any]) -> str:
    started = {Job.named(name): entries for name, entries in result["jobs"].items() if "ours" in entries}
    timed = {
        job: entries for job, entries in started.items() if "seconds" in entries["ours"] and not is_left_out(entries)
    }
    settings, steps, costs, notes = [], [], [], []
    for number, (job, entries) in enumerate(timed.items(), 1):
        columns, ratios = _columns(entries), [_ratio(speed_up(entries, family)) for family in ("jax_", "torch_")]
        settings.append([str(number), *_settings(job)])
        steps.append([str(number), *map(_step, columns), *ratios])
        compiling = [f"{own['compile_seconds']:.0f}" if own else "-" for own in columns[:3]]
        costs.append([str(number), *compiling, *(f"{own['peak_bytes'] / 1e9:.1f}" if own else "-" for own in columns)])
        notes += _notes(f"Job {number}", job, entries)
    for job, entries in started.items():
        notes += [] if job in timed else _notes(f"Not timed ({', '.join(_settings(job))})", job, entries)
    who = "ours", "imported", "plain JAX", "PyTorch"
    parts = [
        summary(timed),
        table(
            ["Job", "Model", "Stepped", "Optimiser", "Tasks", "Tokens a step", "Steps", "Matmuls", "Interface"],
            settings,
        ),
        table(["Job", *(f"Step, s: {name}" for name in who), "Speed-up over JAX", "Speed-up over PyTorch"], steps),
        table(["Job", *(f"Compile, s: {name}" for name in who[:3]), *(f"Peak GB: {name}" for name in who)], costs),
        "\n".join(notes),
        _peaks(timed),
    ]
    return "\n\n".join(filter(None, parts))
