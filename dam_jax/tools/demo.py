"""The whole method on the bundled sample: three source domains with pairs, DAML, and shots of a fourth with none."""

import logging
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from dam_jax import style
from dam_jax.models import pretrained
from dam_jax.runs import manifest
from dam_jax.style.scoring import evaluation

SAMPLE = Path(__file__).parent / "sample"
SOURCES, TARGET = ("films", "gadgets", "hotels"), "restaurants"

_log = logging.getLogger(__name__)


class Rewrite(NamedTuple):
    label: str
    before: str
    wanted: str
    after: str


def run(model: str, steps: int | None, seed: int, out: str | None = None) -> list[Rewrite]:
    """Trains, and rewrites the target's test sentences. The adapted run is kept only if `out` names its folder."""
    pretrain, meta, adapt = (60, 5, 10) if steps is None else (steps,) * 3
    # A model of bytes has random weights. It could learn nothing from a teacher in so few steps, and needs no download.
    for_the_model: dict[str, Any] = {"loss": "infill", "buckets": (96,)}
    if not pretrained.reads_bytes(model):
        for_the_model = {"loss": "made-pairs", "drafts": 48, "buckets": (24,)}  # one length compiles once a stage
    sizes = {"pretrain_steps": pretrain, "meta_steps": meta, "adapt_steps": adapt, "batch_size": 24, "warmup_steps": 5}
    settings = style.Settings(**sizes, **for_the_model)
    if out is not None:
        manifest.require_empty_or_a_run(epath.Path(out))  # before the minutes of training on the sources
    _log.info("A model-written sample: learning from %s, then adapting to %s.", ", ".join(SOURCES), TARGET)
    with tempfile.TemporaryDirectory(prefix="dam-demo-") as scratch:
        trained, adapted = Path(scratch, "sources"), out or Path(scratch, "adapted")
        style.train([SAMPLE / name for name in SOURCES], trained, model=model, settings=settings, seed=seed)
        style.adapt(trained, SAMPLE / TARGET, adapted, shots="all", seed=seed)
        test = evaluation.read(SAMPLE / TARGET, "test")
        rewriter = style.load(adapted)
    outputs = evaluation.rewritten(rewriter, test.rows)
    return [
        Rewrite(row.label, row.text, wanted, output) for row, wanted, output in zip(test.rows, test.wanted, outputs)
    ]
