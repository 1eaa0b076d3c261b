"""The paper's claims, each beside our result."""

from pathlib import Path
from typing import Any, NamedTuple

from experiments import common
from experiments.style.paper import cells, scoring

_SYSTEMS = ("CrossAlign", "FGIM", "DAST", "CatGen", "ControlGen, fine-tuning")
_OTHER_STRATEGIES = {title: name for title, name in cells.STRATEGIES.items() if name != "daml"}
_FIGURE_NAMES = {"g_score": "G-score", "s_acc": "S-Acc", "bleu": "BLEU"}
_NOT_RUN = "not run", "-"


class Claim(NamedTuple):
    """That one row of a table has a higher figure than each of some others."""

    text: str
    published: str  # the paper's figures: that row's, and its best rival's
    table: str
    row: str
    rivals: tuple[str, ...]
    figure: str = "g_score"


def _other_target(target: str, published: str) -> Claim:
    rivals = tuple(f"{target}, {title}" for title in _OTHER_STRATEGIES if title != "Joint")
    return Claim(
        f"DAML is the best strategy for {target} (Table 4)", published, "leave-one-out", f"{target}, DAML", rivals
    )


def _ablation(part: str, published: str, row: str, figure: str) -> Claim:
    return Claim(f"{part} (Table 5)", published, "ablations", row.partition(",")[0], (row,), figure)


# The G-scores of Tables 4 and 5 are worked out from their S-Acc and BLEU.
_CLAIMS = (
    Claim("DAML-ATM beats five earlier systems (Table 2)", "48.9 against 39.7", "yelp-1pct", "DAML-ATM", _SYSTEMS),
    Claim("So does ATM without DAML (Table 2)", "42.4 against 39.7", "yelp-1pct", "ATM alone", _SYSTEMS),
    Claim("DAML improves ATM (Table 2)", "48.9 against 42.4", "yelp-1pct", "DAML-ATM", ("ATM alone",)),
    Claim(
        "DAML is the best of six strategies for ControlGen (Table 2)",
        "43.8 against 40.5",
        "yelp-1pct",
        "ControlGen, daml",
        tuple(f"ControlGen, {name}" for name in _OTHER_STRATEGIES.values()),
    ),
    _other_target("imdb", "50.4 against 46.3"),
    _other_target("amazon", "41.6 against 39.1"),
    _other_target("yahoo", "44.2 against 40.9"),
    _ablation("The reconstruction loss keeps the content", "25.4 against 0", "Default loss, no reconstruction", "bleu"),
    _ablation("The style loss changes the style", "94.5 against 2.1", "Default loss, no discriminator", "s_acc"),
    _ablation("Pretrained weights keep the content", "25.4 against 17.3", "Default loss, no pretrained", "bleu"),
    _ablation("Hidden states beat Gumbel samples", "94.5 against 85.6", "As written, Gumbel", "s_acc"),
)


def _figure(out: Path, cell: cells.Cell, name: str) -> list[float] | None:
    """A cell's figure, followed by the two ends of its interval."""
    return common.load(scoring.result_path(out, cell.name)).get("figures", {}).get(name)


def _compared(own: list[float] | None, rivals: list[Any]) -> tuple[str, str]:
    """A claim holds if its row's 95% interval lies above every rival's."""
    if not (own and all(rivals)):
        return _NOT_RUN
    best, highest_end = max(value for value, _, _ in rivals), max(high for _, _, high in rivals)
    verdict = "yes" if own[1] > highest_end else "not significantly" if own[0] > best else "no"
    return f"{own[0]:.1f} against {best:.1f}", verdict


def _row(out: Path, claim: Claim) -> list[str]:
    own, *rivals = (_figure(out, cells.TABLES[claim.table][row], claim.figure) for row in (claim.row, *claim.rivals))
    return [claim.text, _FIGURE_NAMES[claim.figure], claim.published, *_compared(own, rivals)]


def _bart(out: Path) -> tuple[str, str]:
    """It holds unless BART is significantly worse."""
    bart, t5 = (_figure(out, cells.TABLES["backbones"][f"yelp, {name}"], "g_score") for name in ("BART", "T5"))
    return (f"{bart[0]:.1f} against {t5[0]:.1f}", "no" if bart[2] < t5[1] else "yes") if bart and t5 else _NOT_RUN


def _shots(out: Path) -> tuple[str, str]:
    fewest, *_, most = (_figure(out, cells.curve_point("DAML", shots), "g_score") for shots in cells.SHOTS)
    return _compared(most, [fewest])


def _separation(out: Path) -> tuple[str, str]:
    if not (panels := list(common.load(scoring.result_path(out, "tsne")).get("panels", {}).values())):
        return _NOT_RUN
    first, last = panels[0]["apart"], panels[-1]["apart"]
    return f"{first:.1f}% to {last:.1f}%", "yes" if last > first else "no"


def table(out: Path) -> str:
    rows = [_row(out, claim) for claim in _CLAIMS]
    rows += [
        ["BART serves as well as T5 (Table 6)", "G-score", "47.8 against 48.9", *_bart(out)],
        ["More shots give better rewrites (Figure 4)", "G-score", "a plot", *_shots(out)],
        ["DAML moves rewrites away from the sources (Figure 5)", "told apart", "a plot", *_separation(out)],
    ]
    return common.table(("Claim", "Metric", "The paper's figures", "Ours", "Held?"), rows)
