"""DAML beside plain fine-tuning at few shots, on Yelp dev, at equal training time and equal tuning. Resumable.

    python -m experiments.few_shots DATA WORK --scorer SCRIPT

The arguments are as for `experiments.style_headline`. Both share stage 1 and then try as many values of their own
rate. Plain stage 2 takes as many steps as fit in the time that DAML's took, compilation aside. Stage 1 takes
the plain step, so those two times come from stage 1 and the first DAML run: keep the machine quiet until then.
"""

import dataclasses
import statistics
from pathlib import Path

from dam_jax import style
from dam_jax.cli.shared import start_jax
from dam_jax.data import domains, sampling
from experiments import common

RESULT = common.RESULTS / "few_shots.json"
SHOTS, DEV_ROWS = (16, 128), 500
RATES = {"daml": ("inner_lr", (1e-4, 1e-2, 1e-1)), "fine-tuning": ("learning_rate", (3e-5, 1.5e-4, 6e-4))}
BASE = style.Settings(buckets=(24,))  # one length, so that a step's time is one number


def write_dev(yelp: Path, path: Path) -> None:
    """A balanced sample: the file itself is sorted by label."""
    rows = domains.read_split(yelp, "dev")
    common.write_rows(path, [rows[i] for i in sampling.draw_shots(rows, DEV_ROWS, 0)])


def main() -> None:
    options = common.style_parser(__doc__).parse_args()
    start_jax()
    work, yelp = options.work, options.data / "yelp"
    sources, dev = common.sources_for(options.data, "yelp"), work / "dev.jsonl"
    style.train(sources, work / "stage_one", settings=dataclasses.replace(BASE, meta_steps=0))
    write_dev(yelp, dev)
    result = {"machine": common.machine(), "seed": 0, "dev_rows": DEV_ROWS, "runs": {}} | common.load(RESULT)

    def cell(name: str, **changes: object) -> None:
        if name in result["runs"]:
            return
        settings = dataclasses.replace(BASE, pretrain_steps=0, **changes)
        style.train(sources, work / name, model=str(work / "stage_one" / "model"), settings=settings)
        adapting = dataclasses.replace(settings, learning_rate=BASE.learning_rate)
        for shots in SHOTS:
            style.adapt(work / name, yelp, work / f"{name}_{shots}", shots=shots, settings=adapting)
        scores = common.score(
            options.scorer, dev, [common.rewrite(work / f"{name}_{shots}", dev, "dev") for shots in SHOTS]
        )
        result["runs"][name] = changes | {"scores": dict(zip(map(str, SHOTS), scores))}
        common.save(RESULT, result)

    setting, rates = RATES["daml"]
    for rate in rates:
        cell(f"daml_{rate:g}", strategy="daml", meta_steps=BASE.meta_steps, **{setting: rate})
    plain = statistics.median(common.step_seconds(work / "stage_one")["pretrain"])
    meta = statistics.median(common.step_seconds(work / f"daml_{rates[0]:g}")["meta"])
    result["step_seconds"] = {"plain": plain, "meta": meta}
    setting, rates = RATES["fine-tuning"]
    for rate in rates:
        steps = round(BASE.meta_steps * meta / plain)
        cell(f"fine-tuning_{rate:g}", strategy="fine-tuning", meta_steps=steps, **{setting: rate})


if __name__ == "__main__":
    main()
