"""What each table and figure is made of. A cell is one trained system, scored on one target's test rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from experiments.common import ONE_PERCENT


class Cell(NamedTuple):
    name: str  # tables that name the same cell share its result
    target: str
    shots: int | None  # None: the whole pool
    changes: Mapping[str, Any]  # to the default settings
    backbone: str = "t5"
    all_rows: bool = False  # of the test set, whatever the preset


Table = dict[str, Cell]  # by the row's title

STRATEGIES = {"In-domain": "in-domain", "Joint": "joint", "Fine-tuning": "fine-tuning"}
STRATEGIES |= {"Domain shift": "domain-shift", "MAML": "maml", "DAML": "daml"}
CURVES = {
    "DAML": {"strategy": "daml"},
    "First-order DAML": {"strategy": "daml", "method": "first_order"},
    "MAML": {"strategy": "maml"},
    "Fine-tuning": {"strategy": "fine-tuning"},
    "In-domain": {"strategy": "in-domain"},
}
SHOTS = (2, 16, 128, 1024)
_CURVE_TARGET = "amazon"  # as in the paper's Figure 4


def _slug(title: str) -> str:
    return title.lower().replace(" ", "-")


def _main(target: str, pool: str) -> Table:
    def cell(name: str, **changes: Any) -> Cell:
        shots = ONE_PERCENT[target] if pool == "1pct" else None
        where = "none" if changes.get("strategy") == "domain-shift" else pool
        return Cell(f"{target}.{where}.{name}", target, shots, changes, all_rows=True)

    systems = {title: cell(title.lower(), system=title.lower()) for title in ("CrossAlign", "FGIM", "DAST", "CatGen")}
    strategies = {
        f"ControlGen, {name}": cell(f"controlgen-{name}", system="controlgen", strategy=name)
        for name in STRATEGIES.values()
    }
    ours = {
        "ATM alone": cell("atm", strategy="fine-tuning"),
        "DAML-ATM": cell("daml-atm"),
        "DAML-ATM, the loss as written": cell("as-written", loss="paper"),
    }
    return systems | strategies | ours


def _small(target: str, name: str, backbone: str = "t5", **changes: Any) -> Cell:
    return Cell(f"{target}.{backbone}.{name}", target, ONE_PERCENT[target], changes, backbone)


def _leave_one_out() -> Table:
    return {
        f"{target}, {title}": _small(target, name, strategy=name)
        for target in ("imdb", "amazon", "yahoo")
        for title, name in STRATEGIES.items()
        if name != "joint"
    }


def _ablations() -> Table:
    off = {f"no {name}": {name: False} for name in ("reconstruction", "discriminator", "pretrained")}
    table = {"Default loss": _small("yelp", "daml", strategy="daml")}
    table |= {f"Default loss, {title}": _small("yelp", _slug(title), **changes) for title, changes in off.items()}
    table |= {"As written": _small("yelp", "as-written", loss="paper")}
    for title, changes in (off | {"Gumbel": {"gumbel": True}}).items():
        table[f"As written, {title}"] = _small("yelp", f"as-written-{_slug(title)}", loss="paper", **changes)
    return table


def _backbones() -> Table:
    return {
        f"{target}, {backbone.upper()}": _small(target, "daml", backbone, strategy="daml")
        for target in ONE_PERCENT
        for backbone in ("t5", "bart")
    }


def curve_point(curve: str, shots: int) -> Cell:
    return Cell(f"shots.{_slug(curve)}.{shots}", _CURVE_TARGET, shots, CURVES[curve])


def _shots() -> Table:
    points = [curve_point(curve, shots) for shots in SHOTS for curve in CURVES]
    return {point.name: point for point in points}


TABLES: dict[str, Table] = {
    **{f"{target}-{pool}": _main(target, pool) for target in ("yelp", "amazon") for pool in ("1pct", "all")},
    "leave-one-out": _leave_one_out(),
    "ablations": _ablations(),
    "backbones": _backbones(),
    "shots": _shots(),
}
CELLS = {cell.name: cell for table in TABLES.values() for cell in table.values()}
