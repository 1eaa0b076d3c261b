"""Tables and figures from the results' JSON."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from experiments import common
from experiments.kyc import measure, presets
from experiments.kyc.presets import OURS

Pick = Callable[[str, dict[str, Any]], bool]  # of a client's name and record

_TITLES = {"classify": "Sentiment, accuracy", "lm": "LM, perplexity", "ner": "NER, F1"}
_GROUPS: dict[str, Pick] = {"**unseen**": lambda _, own: not own["seen"], "**seen**": lambda _, own: own["seen"]}
_UNSEEN = _GROUPS["**unseen**"]
_CLAIMS = (  # with the averages of the paper's Tables 1 to 3
    ("ner", "unseen", "the base", "76.2 to 80.1"),
    ("ner", "seen", "the base", "84.7 to 86.0"),
    ("ner", "unseen", "MoE", "75.8 to 80.1"),
    ("classify", "unseen", "the base", "86.1 to 86.6"),
    ("classify", "seen", "the base", "88.5 to 88.9"),
    ("lm", "unseen", "the base", "28.2 to 27.9"),
    ("lm", "seen", "the base", "28.0 to 27.7"),
    ("lm", "unseen", "MoE", "28.7 to 27.9"),
)


def _records(result: dict[str, Any], task: str, variant: str) -> list[tuple[str, str, str, dict[str, Any]]]:
    """(fold, seed, client, record)"""
    named = ((name.split("/"), cell) for name, cell in result["cells"].items())
    return [
        (p[1], p[3], *each) for p, cell in named if (p[0], p[2]) == (task, variant) for each in cell["clients"].items()
    ]


def _by_seed(result: dict[str, Any], task: str, variant: str, pick: Pick, *keys: str) -> np.ndarray:
    """The mean over the picked clients."""
    found = defaultdict(list)
    for _, seed, name, value in _records(result, task, variant):
        if pick(name, value):
            for key in keys:
                value = value[key]
            found[seed].append(value)
    return np.array([np.mean(each) for each in found.values()])


def _cell(values: np.ndarray) -> str:
    if not len(values):
        return "not run"
    return f"{values.mean():.1f}" + (f" ± {values.std(ddof=1):.1f}" if len(values) > 1 else "")


def _p_value(a: np.ndarray, b: np.ndarray) -> float:
    """Of a paired t-test over the seeds, or NaN where they allow none."""
    return stats.ttest_rel(a, b).pvalue if len(a) == len(b) > 1 and np.ptp(a - b) > 0 else np.nan


def _p(a: np.ndarray, b: np.ndarray) -> str:
    value = _p_value(a, b)
    return "-" if np.isnan(value) else f"{value:.2g}"


def _groups(result: dict[str, Any], task: str) -> dict[str, Pick]:
    names = dict.fromkeys(name for _, _, name, own in _records(result, task, OURS) if not own["seen"])
    return {name: lambda other, own, name=name: other == name and not own["seen"] for name in names} | _GROUPS


def _main(result: dict[str, Any], task: str) -> str:
    rows = []
    for title, pick in _groups(result, task).items():
        base, paper_base = (_by_seed(result, task, each, pick, "without_sketch") for each in (OURS, "paper"))
        moe, paper, ours = (_by_seed(result, task, each, pick, "with_sketch") for each in ("moe", "paper", OURS))
        cheap = [
            scores[name]
            for fold, seed, name, own in _records(result, task, OURS)
            if seed == "0" and pick(name, own) and (scores := result["baselines"].get(f"{task}/{fold}"))
        ]
        rival = f"{np.mean(cheap):.1f}" if cheap else "-"
        rows.append(
            [title, _cell(base), rival, _cell(moe), _cell(paper), _p(paper, paper_base), _cell(ours), _p(ours, base)]
        )
    return common.table([_TITLES[task], "Base", "Simple baseline", "MoE", "Paper's head", "p", "Our head", "p"], rows)


def claims(result: dict[str, Any]) -> str:
    """Each claim is that the paper's head beats a rival. It holds if it does so here with p < 0.05 over the seeds."""
    rows = []
    for task, group, rival, published in _CLAIMS:
        pick = _GROUPS[f"**{group}**"]
        paper = _by_seed(result, task, "paper", pick, "with_sketch")
        variant, side = ("moe", "with_sketch") if rival == "MoE" else ("paper", "without_sketch")
        theirs = _by_seed(result, task, variant, pick, side)
        ours, verdict = "not run", "-"
        if len(paper) == len(theirs) > 1:
            is_better = paper.mean() < theirs.mean() if task == "lm" else paper.mean() > theirs.mean()
            is_sure = is_better and _p_value(paper, theirs) < 0.05
            ours = f"{theirs.mean():.1f} to {paper.mean():.1f}"
            verdict = "yes" if is_sure else "not significantly" if is_better else "no"
        rows.append([_TITLES[task], f"KYC beats {rival} on {group} clients", published, ours, verdict])
    return common.table(["Task", "Claim", "The paper's figures", "Ours, with its head", "Held?"], rows)


def _largest_losses(result: dict[str, Any], tasks: list[str]) -> str:
    """Of any one client with any one seed, as a share of its score without a sketch."""

    def row(title: str, task: str, part: Callable[[dict[str, Any]], dict[str, float]]) -> list[str]:
        cells, sign = [], 1 if task == "lm" else -1
        for pick in _GROUPS.values():
            scores = [part(own) for _, _, name, own in _records(result, task, OURS) if pick(name, own)]
            losses = [
                sign * 100 * (own["with_sketch"] / own["without_sketch"] - 1) for own in scores if own["without_sketch"]
            ]
            cells.append(f"{max(losses):.1f}" if max(losses, default=0) > 0 else "none loses")
        return [title, *cells]

    rows = [row(_TITLES[task], task, lambda own: own) for task in tasks]
    if "lm" in tasks:
        rows.append(row(f"LM, on a post's first {measure.OPENING_WORDS} words", "lm", lambda own: own["openings"]))
    return common.table(["Largest loss by registering", "Unseen clients, %", "Seen clients, %"], rows)


def _sketch_sizes(result: dict[str, Any], tasks: list[str]) -> str:
    sizes = [str(size) for size in measure.SIZES]
    keys = [("without_sketch",), *(("sketches", size) for size in sizes), ("with_sketch",), ("sketches", "another's")]
    rows = [[_TITLES[task], *(_cell(_by_seed(result, task, OURS, _UNSEEN, *key)) for key in keys)] for task in tasks]
    return common.table(
        ["Unseen clients", "No sketch", *(f"{n} words" for n in sizes), "All", "Another client's"], rows
    )


def _shares(result: dict[str, Any]) -> str:
    columns = [
        (OURS, "without_sketch"),
        ("paper", "with_sketch"),
        *((OURS, str(n)) for n in measure.SIZES),
        (OURS, "with_sketch"),
    ]
    rows = [
        [
            f"{name}, {share:.0%}",
            *(_cell(_by_seed(result, "classify", v, pick, "shares", str(share), key)) for v, key in columns),
        ]
        for name, pick in _groups(result, "classify").items()
        if name not in _GROUPS
        for share in measure.SHARES
    ]
    sizes = [f"Our head, {n} words" for n in measure.SIZES]
    return common.table(
        ["Client, and its share of positive reviews", "Base", "Paper's head", *sizes, "Our head, all words"], rows
    )


def _ner_extras(result: dict[str, Any]) -> list[str]:
    sides = ("without_sketch", "with_sketch")
    ablations = [
        [name, *(_cell(_by_seed(result, "ner", name, pick, side)) for pick in _GROUPS.values() for side in sides)]
        for name in ("paper", *presets.ABLATIONS)
    ]
    lower = [
        [name, *(_cell(_by_seed(result, "ner", OURS, pick, "lower_case", side)) for side in sides)]
        for name, pick in _groups(result, "ner").items()
        if name != "**seen**"
    ]
    return [
        common.table(["NER, sketch or head", "Unseen, base", "Unseen", "Seen, base", "Seen"], ablations),
        common.table(["NER in lower case", "Base", "Our head"], lower),
    ]


_FURTHER_TABLES = {"classify": lambda result: [_shares(result)], "ner": _ner_extras}


def tables(result: dict[str, Any]) -> str:
    tasks = [task for task in _TITLES if _records(result, task, OURS)]
    parts = [*(_main(result, task) for task in tasks), _sketch_sizes(result, tasks)]
    parts.append(_largest_losses(result, tasks))
    parts += [table for task in tasks if task in _FURTHER_TABLES for table in _FURTHER_TABLES[task](result)]
    return "\n\n".join(parts)


def plot(result: dict[str, Any], path: Path) -> None:
    """The paper's Figures 2 and 3, from the first fold and seed."""
    from matplotlib.figure import Figure

    def first(task: str, variant: str) -> dict[str, Any]:
        return result["cells"].get(f"{task}/0/{variant}/0", {"clients": {}})["clients"]

    lines = {"base": (OURS, "without_sketch"), "paper's KYC": ("paper", "with_sketch"), "ours": (OURS, "with_sketch")}
    unseen = [name for name, own in first("ner", OURS).items() if not own["seen"]]
    figure = Figure((3.2 * (len(unseen) + 1), 3.2), layout="constrained")
    *bars, scatter = figure.subplots(1, len(unseen) + 1, squeeze=False)[0]
    for panel, name in zip(bars, unseen):
        kinds = sorted(first("ner", OURS)[name]["labels"]["true"])
        for i, (title, (variant, side)) in enumerate((lines | {"true": (OURS, "true")}).items()):
            if own := first("ner", variant).get(name):
                counts = own["labels"][side]
                shares = [100 * counts.get(kind, 0) / max(sum(counts.values()), 1) for kind in kinds]
                panel.bar(np.arange(len(kinds)) + (i - 1.5) / 5, shares, 0.2, label=title, color=f"C{i}")
        panel.set(title=name, xticks=range(len(kinds)), xticklabels=kinds, ylabel="% of entities")
    for i, (title, (variant, side)) in enumerate(lines.items()):
        if clients := first("classify", variant).values():
            last = max(label for own in clients for label in own["labels"]["true"])
            x = [own["mean_words"] for own in clients]
            counts = [(own["labels"][side], own["labels"]["true"]) for own in clients]
            y = [100 * (said.get(last, 0) - true.get(last, 0)) / sum(true.values()) for said, true in counts]
            scatter.plot(x, y, ".", color=f"C{i}", label=title)
            if np.ptp(x):
                fit = stats.linregress(x, y)
                scatter.axline((0, fit.intercept), slope=fit.slope, color=f"C{i}", linestyle=":")
    scatter.set(title="sentiment clients", xlabel="mean words in a review", ylabel="% predicted positive, less true %")
    figure.legend(*(bars or [scatter])[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=110)
