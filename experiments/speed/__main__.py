"""Times one DAML meta-gradient beside its peers, over a sweep of shapes. Needs no download.

    python -m experiments.speed                            the CPU sweep
    python -m experiments.speed --preset gpu               t5-base, 4 and 64 tasks
    python -m experiments.speed --only t5-small:4x4x16:1   model:TASKSxSENTENCESxTOKENS:INNER_STEPS

It writes speed_PRESET.json and .png after every point, and prints the tables. Points that the JSON file already
holds are kept unless --only names them, so the same command resumes; use another --out for another machine.
"""

import multiprocessing

from experiments import common
from experiments.speed import race, report
from experiments.speed.points import PRESETS


def _check_peers(names: list[str]) -> dict[str, float]:
    from experiments.speed import contenders

    return contenders.gradient_differences(names)


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument(
        "--only", nargs="+", metavar="POINT", help="Measure these points of the preset, again if need be."
    )
    options = parser.parse_args()
    preset, path = PRESETS[options.preset], options.out / f"speed_{options.preset}.json"
    races = {each.point.name: each for each in preset.races}
    if unknown := set(options.only or ()) - set(races):
        parser.error(f"no point {min(unknown)}; this preset has {', '.join(races)}")

    result = {"points": {}} | common.load(path)
    peers = sorted({name for each in preset.races for name in each.rivals if name.startswith(("torch_", "jax_"))})
    uses_torch = any(name.startswith("torch_") for name in peers)
    for name in options.only or [name for name in races if name not in result["points"]]:
        result["machine"] = common.machine(*["torch", "torchopt"] * uses_torch)
        result["points"][name] = race.run(races[name])
        common.save(path, result)
        report.plot(result, preset, path.with_suffix(".png"))
    if uses_torch and not options.only and "gradient_differences" not in result:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            result["gradient_differences"] = pool.apply(_check_peers, ([n for n in peers if "stock" not in n],))
        common.save(path, result)
    print(report.tables(result, preset))


if __name__ == "__main__":
    main()
