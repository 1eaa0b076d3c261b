"""The headline's timing of `transfer`, for a run that is already trained.

    python -m experiments.style.rewriting_speed DATA WORK RUN

The Yelp test sentences are rewritten twice. The first time may have to fill the compilation cache.
"""

from pathlib import Path

from dam_jax.runs import manifest
from experiments import common
from experiments.style.headline import transferred


def main() -> None:
    parser = common.style_parser(__doc__)
    parser.add_argument("run", type=Path)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    record = manifest.read(options.run)
    result = {"machine": common.machine(), "model": record.model, "stages": record.stages}
    for name in ("first", "second"):
        timed = transferred(options.run, options.data / "yelp", options.work, options.scorer)
        print(f"{name}: {timed['per_second']} sentences a second")
        result[name] = timed
    common.save(options.out / "rewriting_speed.json", result)


if __name__ == "__main__":
    main()
