"""Speed through the commands: `dam bench` compiling cold and from the cache, and the DAML stage of `dam style train`.

    python -m experiments.speed.commands SOURCE...

Training takes ten steps of the default loss in one bucket, by `auto` and by `autodiff`.
"""

import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from experiments import common

STEPS, SETTLING = 10, 3  # the first compiles, and the heap grows during the next two


def compile_seconds(model: str) -> float:
    return json.loads(common.dam("bench", "--model", model, "--json", "--repeats", 1)[1])["compile_seconds"]


def train(sources: list[Path], model: str, method: str, work: Path) -> dict[str, Any]:
    config = work / f"{method}.toml"
    config.write_text(f'method = "{method}"\npretrain_steps = 0\nmeta_steps = {STEPS}\nbuckets = [24]\n', "utf-8")
    seconds, _ = common.dam("style", "train", *sources, "--model", model, "--config", config, "--out", work / method)
    steps = common.step_seconds(work / method)["meta"]
    return {"steps": steps, "median": statistics.median(steps[SETTLING:]), "outside": round(seconds - sum(steps), 1)}


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--model", default="t5-small")
    options, result = parser.parse_args(), {"machine": common.machine()}
    with tempfile.TemporaryDirectory() as work:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(work, "cache"))
        result["compile_seconds"] = {name: compile_seconds(options.model) for name in ("cold", "cached")}
        result["train"] = {
            method: train(options.sources, options.model, method, Path(work)) for method in ("auto", "autodiff")
        }
    common.save(options.out / "command_speed.json", result)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
