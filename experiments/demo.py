"""Measures `dam demo` on empty caches: its download, time and memory, and its rewrites.

    python -m experiments.demo WORK [--draft]

WORK must be new. `--draft` instead has the teacher write the drafts that the demo bundles, which needs 12 GB of memory.
"""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from dam_jax.cli.shared import start_jax
from dam_jax.runs import training_text
from dam_jax.style import pair_files
from dam_jax.style.rewriter.distillation.drafting import ATTEMPTS
from dam_jax.tools import demo
from experiments import common

DRAFTS_FILE = Path(training_text.FOLDER, training_text.DRAFTS, "target", "00001.jsonl")


def write_drafts(work: Path) -> None:
    """Another seed or model asks for other attempts. Those get the sentence's latest draft, and so need no teacher."""
    start_jax()
    demo.train("t5-small", None, 0, work, work / "adapted", reuse_drafts=[])
    drafts = pair_files.drafts_of([work / "adapted"])
    latest = {key._replace(attempt=0): drafts[key] for key in sorted(drafts)}
    every = {key._replace(attempt=attempt): draft for key, draft in latest.items() for attempt in ATTEMPTS}
    rows = [key._asdict() | {"draft": draft} for key, draft in (every | dict(drafts)).items()]
    (demo.DRAFTS / DRAFTS_FILE).parent.mkdir(parents=True, exist_ok=True)
    (demo.DRAFTS / DRAFTS_FILE).write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


def measure(work: Path) -> dict[str, object]:
    caches = {"HF_HUB_CACHE": str(work / "hub"), "JAX_COMPILATION_CACHE_DIR": str(work / "xla")}
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-m", "dam_jax.cli", "demo"], env=os.environ | caches, text=True)
    downloads = [path for path in (work / "hub").rglob("*") if path.is_file() and not path.is_symlink()]
    return {
        "seconds": round(time.perf_counter() - started),
        "peak_bytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024,
        "download_bytes": sum(path.stat().st_size for path in downloads),
        "printed": [line.strip() for line in printed.splitlines() if line],
    }


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--draft", action="store_true", help="Write the bundled drafts, and measure nothing.")
    options = parser.parse_args()
    if options.draft:
        write_drafts(options.work)
    else:
        common.save(options.out / "demo.json", {"machine": common.machine(), "seed": 0} | measure(options.work))


if __name__ == "__main__":
    main()
