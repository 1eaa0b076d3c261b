"""The five comparison systems on all of Yelp with their default settings, beside their authors' outputs. Resumable.

    python -m experiments.style.comparison DATA WORK --published FOLDER [--only SYSTEM...]

The arguments are as for `experiments.style.headline`. FOLDER has the released outputs on Yelp, as SYSTEM.txt.
"""

import statistics
from pathlib import Path
from typing import Any

from etils import epath

from dam_jax import style
from dam_jax.cli.shared import start_jax
from dam_jax.runs import history
from experiments import common

RELEASED = {"crossalign": "crossalign", "controlgen": "controlgen_100pct", "dast": "dast_100pct"}
SYSTEMS = (*RELEASED, "catgen", "fgim")
SOURCES = {"dast": ["imdb"]}  # as in its paper; the others learn from Yelp alone
_STILL_FALLING = 0.02  # a loss has not converged if it falls by this share between a stage's last two quarters


def train(system: str, data: Path, run: Path, changes: dict[str, Any]) -> dict[str, Any]:
    sources = [data / name for name in SOURCES.get(system, ())]
    settings = style.Settings(system=system, strategy="joint" if sources else "in-domain", **changes)
    style.train(sources, run, settings=settings, target=data / "yelp", shots="all")
    steps = history.read(epath.Path(run))
    last = [entry["loss"] for entry in steps if entry["stage"] == steps[-1]["stage"]]
    quarter = max(1, len(last) // 4)
    before, after = statistics.fmean(last[-2 * quarter : -quarter] or last), statistics.fmean(last[-quarter:])
    return {
        "steps": [settings.pretrain_steps, settings.meta_steps],
        "minutes": round(sum(entry["seconds"] for entry in steps) / 60, 1),
        "last_losses": [round(before, 4), round(after, 4)],
    }


def table(result: dict[str, Any]) -> str:
    def scores(found: dict[str, float] | None) -> list[str]:
        return [f"{found[name]:.1f}" if found else "-" for name in ("acc", "bleu1", "g", "same")]

    def row(name: str, own: dict[str, Any]) -> list[str]:
        before, after = own["last_losses"]
        state = f"{100 * (after / before - 1):+.0f}%" + ", not converged" * (after < (1 - _STILL_FALLING) * before)
        steps = " + ".join(f"{count:,}" for count in own["steps"] if count)
        return [name, steps, f"{own['minutes']:.0f}", state, *scores(own["ours"]), *scores(own.get("released"))[:3]]

    header = ("System", "Steps", "Minutes", "Last change of loss", "acc", "BLEU", "g", "Unchanged")
    rows = [row(name, result["systems"][name]) for name in SYSTEMS if name in result["systems"]]
    return common.table((*header, "Authors' acc", "BLEU", "g"), rows)


def main() -> None:
    parser = common.style_parser(__doc__)
    parser.add_argument("--published", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--steps", type=int, help="Of each stage, in place of the defaults.")
    options = parser.parse_args()
    path = options.out / "comparison.json"
    changes = {} if options.steps is None else {"pretrain_steps": options.steps, "meta_steps": options.steps}
    start_jax()
    for system in options.only:
        run, yelp = options.work / system, options.data / "yelp"
        found, outputs = train(system, options.data, run, changes), [common.rewrite(run, yelp, "test")]
        outputs += [options.published / f"{RELEASED[system]}.txt"] if system in RELEASED else []
        found |= zip(("ours", "released"), common.score(options.scorer, yelp / "test.jsonl", outputs))
        systems = common.load(path).get("systems", {}) | {system: found}
        common.save(path, {"machine": common.machine(), "seed": 0, "systems": systems})
    print(table(common.load(path)))


if __name__ == "__main__":
    main()
