"""Times one meta-gradient beside its peers, over a sweep of shapes. Needs no download.

    python -m experiments.speed                            the CPU sweep
    python -m experiments.speed --preset gpu               t5-base, Conv4 and stream, with a profile by kernel
    python -m experiments.speed --only t5-small:4x4x16:1   model:TASKSxSENTENCESxTOKENS:INNER_STEPS

It writes speed_PRESET.json after every point, and ends with a plot and the tables. Points that the JSON file already
holds are kept unless --only names them, so the same command resumes; use another --out for another machine.
"""

from experiments import common
from experiments.speed import race, report
from experiments.speed.points import PRESETS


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
    wanted = [races[name] for name in options.only or races if options.only or name not in result["points"]]
    uses_torch = any(name.startswith("torch_") for each in wanted for name in each.rivals)
    started = race.start_all(wanted) if preset.side_by_side else {}
    for each in wanted:
        result["machine"] = common.machine(*["torch"] * uses_torch)
        result["points"][each.point.name] = race.run(each, started)
        common.save(path, result)
    report.plot(result, preset, path.with_suffix(".png"))
    print(report.tables(result, preset))


if __name__ == "__main__":
    main()
