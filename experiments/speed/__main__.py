"""Times meta-gradients beside plain JAX and PyTorch. Needs no download.

    python -m experiments.speed --preset jobs --seed 1     twelve real jobs, drawn at random with this seed
    python -m experiments.speed --preset tuned             the real jobs that the engine was tuned to
    python -m experiments.speed --preset gpu               checks the gradients on a GPU, and then races six jobs
    python -m experiments.speed                            small batches of DAML, Conv4 and a stream, on a CPU
    python -m experiments.speed --preset h100-model        compiled for H100s and modelled; needs no GPU
    python -m experiments.speed --only t5-small:4x4x16:1   one point of a preset, again if need be

Each saves a JSON file as it goes, and ends with its tables. What that file already holds is kept unless --only names
it, so the same command resumes; use another --out for another machine.
"""

import argparse
import math
from pathlib import Path

from experiments import common
from experiments.speed import points

_DRAWN_JOBS = 12


def _small_batches(name: str, path: Path, only: list[str] | None) -> None:
    from experiments.speed import race, report

    preset, result = points.PRESETS[name], {"points": {}} | common.load(path)
    races = {each.point.name: each for each in preset.races}
    if unknown := set(only or ()) - set(races):
        raise SystemExit(f"no point {min(unknown)}; this preset has {', '.join(races)}")
    wanted = [races[name] for name in only or races if only or name not in result["points"]]
    uses_torch = any(name.startswith("torch_") for each in wanted for name in each.rivals)
    for each in wanted:
        found, machine = race.run(each), common.machine(*["torch"] * uses_torch)
        if result.setdefault("machine", machine) != machine:
            found["auto"]["machine"] = machine
        result["points"][each.point.name] = found
        common.save(path, result)
    report.plot(result, preset, path.with_suffix(".png"))
    print(report.tables(result, preset))


def _jobs(options: argparse.Namespace, path: Path) -> None:
    from experiments.speed.jobs import catalogue, gpu, report, running

    on_a_gpu = options.preset == "gpu"
    minutes = options.minutes or math.inf
    if on_a_gpu:
        minutes -= gpu.prepare(path) / 60
    fixed = {"gpu": catalogue.ON_A_GPU, "tuned": catalogue.TUNED}.get(options.preset)
    if options.only:
        fixed, stored = list(map(catalogue.Job.named, options.only)), common.load(path)
        kept = {name: own for name, own in stored.get("jobs", {}).items() if name not in options.only}
        common.save(path, stored | {"jobs": kept})
    jobs, count = (fixed, len(fixed)) if fixed else (catalogue.drawn(options.seed), _DRAWN_JOBS)
    print(report.tables(running.run(jobs, count, path, on_a_gpu, minutes, options.contenders)))


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("--preset", choices=[*points.PRESETS, "jobs", "tuned", "gpu", "h100-model"], default="cpu")
    parser.add_argument("--only", nargs="+", metavar="POINT", help="Measure these points or jobs, again if need be.")
    parser.add_argument("--seed", type=int, default=0, help="Of the draw of jobs.")
    parser.add_argument("--contenders", nargs="+", metavar="NAME", help="Run only these at each job.")
    parser.add_argument("--minutes", type=float, help="Stop the jobs after so long.")
    options = parser.parse_args()
    path = options.out / f"speed_{options.preset}{f'_{options.seed}' * (options.preset == 'jobs')}.json"
    if options.preset == "h100-model":
        from experiments.speed import modelled

        modelled.run(path, options.only)
    elif options.preset in points.PRESETS:
        _small_batches(options.preset, path, options.only)
    else:
        _jobs(options, path)


if __name__ == "__main__":
    main()
