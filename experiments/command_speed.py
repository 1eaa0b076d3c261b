"""Speed through the commands: `dam bench` compiling cold and from the cache, and the DAML stage of `dam style train`.

    python -m experiments.command_speed SOURCE...

Training takes ten steps of the default loss in one bucket, by `auto` and by `autodiff`. It downloads t5-small.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from experiments import common

STEPS, SETTLING = 10, 3  # the first compiles, and the heap grows during the next two


def train(sources: list[Path], method: str, work: Path) -> dict[str, Any]:
    config = work / f"{method}.toml"
    config.write_text(f'method = "{method}"\npretrain_steps = 0\nmeta_steps = {STEPS}\nbuckets = [24]\n', "utf-8")
    seconds, _ = common.dam("style", "train", *sources, "--config", config, "--out", work / method)
    steps = common.step_seconds(work / method)["meta"]
    return {"steps": steps, "median": statistics.median(steps[SETTLING:]), "outside": round(seconds - sum(steps), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+", type=Path)
    sources, result = parser.parse_args().sources, {"machine": common.machine()}
    with tempfile.TemporaryDirectory() as work:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(work, "cache"))
        result["compile_seconds"] = {
            name: json.loads(common.dam("bench", "--json", "--repeats", 1)[1])["compile_seconds"]
            for name in ("cold", "cached")
        }
        result["train"] = {method: train(sources, method, Path(work)) for method in ("auto", "autodiff")}
    common.save(common.RESULTS / "command_speed.json", result)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
