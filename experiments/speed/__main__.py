"""Times one meta-gradient beside its peers, over a sweep of shapes. Needs no download.

    python -m experiments.speed                            the CPU sweep
    python -m experiments.speed --preset decoder           a Llama-style decoder; decoder-gpu has a larger one
    python -m experiments.speed --preset gpu               t5-base, Conv4 and stream, with a profile by kernel
    python -m experiments.speed --preset h100-model        compiled for H100s and modelled; needs no GPU
    python -m experiments.speed --only t5-small:4x4x16:1   model:TASKSxSENTENCESxTOKENS:INNER_STEPS

It writes speed_PRESET.json after every point, and ends with a plot and the tables. Points that the JSON file already
holds are kept unless --only names them, so the same command resumes; use another --out for another machine.
"""

from experiments import common
from experiments.speed import modelled, race, report
from experiments.speed.points import PRESETS


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("--preset", choices=[*PRESETS, modelled.PRESET], default="cpu")
    parser.add_argument(
        "--only", nargs="+", metavar="POINT", help="Measure these points of the preset, again if need be."
    )
    options = parser.parse_args()
    path, is_modelled = options.out / f"speed_{options.preset}.json", options.preset == modelled.PRESET
    races = {} if is_modelled else {each.point.name: each for each in PRESETS[options.preset].races}
    names = list(races or modelled.jobs())
    if unknown := set(options.only or ()) - set(names):
        parser.error(f"no point {min(unknown)}; this preset has {', '.join(names)}")
    if is_modelled:
        modelled.run(path, options.only)
        return

    preset = PRESETS[options.preset]
    result = {"points": {}} | common.load(path)
    wanted = [races[name] for name in options.only or races if options.only or name not in result["points"]]
    uses_torch = any(name.startswith("torch_") for each in wanted for name in each.rivals)
    for each in wanted:
        found, machine = race.run(each, preset.on_accelerator), common.machine(*["torch"] * uses_torch)
        if result.setdefault("machine", machine) != machine:
            found["auto"]["machine"] = machine
        result["points"][each.point.name] = found
        common.save(path, result)
    if preset.axes:
        report.plot(result, preset, path.with_suffix(".png"))
    print(report.tables(result, preset))


if __name__ == "__main__":
    main()
