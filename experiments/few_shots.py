"""DAML beside plain fine-tuning at few shots, on Yelp dev, at equal training time and equal tuning. Resumable.

    python -m experiments.few_shots DATA WORK

The arguments are as for `experiments.style_headline`. Both share stage 1 and then try as many values of their own
rate. Plain stage 2 takes as many steps as fit in the time that DAML's took, compilation aside. Stage 1 takes
the plain step, so those two times come from stage 1 and the first DAML run: keep the machine quiet until then.
"""

import dataclasses
import statistics
from pathlib import Path
from typing import Any

from dam_jax import style
from dam_jax.cli.shared import start_jax
from dam_jax.data import domains, sampling
from experiments import common

SHOTS, DEV_ROWS = (16, 128), 500
RATES = {"daml": ("inner_lr", (1e-4, 1e-2, 1e-1)), "fine-tuning": ("learning_rate", (3e-5, 1.5e-4, 6e-4))}
BASE = style.Settings(loss="infill", buckets=(24,))  # one length, so that a step's time is one number


def write_dev(yelp: Path, path: Path) -> None:
    """A balanced sample: the file itself is sorted by label."""
    rows = domains.read_split(yelp, "dev")
    common.write_rows(path, [rows[i] for i in sampling.draw_shots(rows, DEV_ROWS, 0)])


def table(result: dict[str, Any]) -> str:
    def row(run: dict[str, Any]) -> list[str]:
        setting, _ = RATES[run["strategy"]]
        scores = [f"{run['scores'][str(shots)][name]:.1f}" for shots in SHOTS for name in ("acc", "g")]
        rate = "inner " * (setting == "inner_lr") + f"{run[setting]:g}"
        return [run["strategy"], str(run["meta_steps"]), rate, *scores]

    columns = (title for shots in SHOTS for title in (f"acc, {shots} shots", "g"))
    return common.table(("Stage 2", "Steps", "Rate", *columns), map(row, result["runs"].values()))


def main() -> None:
    parser = common.style_parser(__doc__)
    parser.add_argument("--model", default="t5-small")
    options = parser.parse_args()
    start_jax()
    work, yelp, path = options.work, options.data / "yelp", options.out / "few_shots.json"
    sources, dev = common.sources_for(options.data, "yelp"), work / "dev.jsonl"
    result = {"machine": common.machine(), "seed": 0, "dev_rows": DEV_ROWS, "runs": {}} | common.load(path)

    def cell(name: str, **changes: object) -> None:
        if name in result["runs"]:
            return
        style.train(sources, work / "stage_one", model=options.model, settings=dataclasses.replace(BASE, meta_steps=0))
        write_dev(yelp, dev)
        settings = dataclasses.replace(BASE, pretrain_steps=0, **changes)
        style.train(sources, work / name, model=str(work / "stage_one" / "model"), settings=settings)
        if "step_seconds" not in result:  # kept with the results, since WORK may be gone when this resumes
            plain, meta = common.step_seconds(work / "stage_one")["pretrain"], common.step_seconds(work / name)["meta"]
            result["step_seconds"] = {"plain": statistics.median(plain), "meta": statistics.median(meta)}
        adapting = dataclasses.replace(settings, learning_rate=BASE.learning_rate)
        for shots in SHOTS:
            style.adapt(work / name, yelp, work / f"{name}_{shots}", shots=shots, settings=adapting)
        scores = common.score(
            options.scorer, dev, [common.rewrite(work / f"{name}_{shots}", dev, "dev") for shots in SHOTS]
        )
        result["runs"][name] = changes | {"scores": dict(zip(map(str, SHOTS), scores))}
        common.save(path, result)

    setting, rates = RATES["daml"]
    for rate in rates:
        cell(f"daml_{rate:g}", strategy="daml", meta_steps=BASE.meta_steps, **{setting: rate})
    setting, rates = RATES["fine-tuning"]
    steps = round(BASE.meta_steps * result["step_seconds"]["meta"] / result["step_seconds"]["plain"])
    for rate in rates:
        cell(f"fine-tuning_{rate:g}", strategy="fine-tuning", meta_steps=steps, **{setting: rate})
    print(table(result))


if __name__ == "__main__":
    main()
