"""The whole method on the bundled sample: three source domains with pairs, DAML, and shots of a fourth with none.

The teacher's drafts for the fourth are bundled too, since it would take a download of 3.4 GB and 12 GB of memory.
"""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from dam_jax import style
from dam_jax.models import pretrained
from dam_jax.runs import manifest
from dam_jax.style.scoring import evaluation

SAMPLE = Path(__file__).parent / "sample"
SOURCES, TARGET = ("films", "gadgets", "hotels"), "restaurants"
DRAFTS = SAMPLE.with_name("sample_drafts")  # laid out as a run's, for `reuse_drafts`

_log = logging.getLogger(__name__)


class Rewrite(NamedTuple):
    label: str
    before: str
    wanted: str
    after: str


def train(
    model: str, steps: int | None, seed: int, scratch: Path, out: epath.PathLike, reuse_drafts: Sequence[Path]
) -> None:
    """Trains on the sources in `scratch`, and adapts that run to the target in `out`."""
    pretrain, meta, adapt = (60, 5, 10) if steps is None else (steps,) * 3
    # A model of bytes has random weights. It could learn nothing from a teacher in so few steps, and needs no download.
    for_the_model: dict[str, Any] = {"loss": "infill", "buckets": (96,)}
    if distils := not pretrained.reads_bytes(model):
        for_the_model = {"loss": "made-pairs", "drafts": 160, "buckets": (24,)}  # one length compiles once a stage
    sizes = {"pretrain_steps": pretrain, "meta_steps": meta, "adapt_steps": adapt, "batch_size": 24, "warmup_steps": 5}
    settings, trained = style.Settings(**sizes, **for_the_model), scratch / "sources"
    _log.info("1/3 Training %s on model-written reviews of %s, and then meta-training it.", model, ", ".join(SOURCES))
    style.train([SAMPLE / name for name in SOURCES], trained, model=model, settings=settings, seed=seed)
    with_drafts = ", with a teacher model's bundled drafts" if distils and reuse_drafts else ""
    _log.info("2/3 Adapting it to %s%s.", TARGET, with_drafts)
    style.adapt(trained, SAMPLE / TARGET, out, shots="all", seed=seed, reuse_drafts=reuse_drafts)


def run(model: str, steps: int | None, seed: int, out: str | None = None) -> list[Rewrite]:
    """Trains, and rewrites the target's test sentences. The adapted run is kept only if `out` names its folder."""
    if out is not None:
        manifest.require_empty_or_a_run(epath.Path(out))  # before the minutes of training on the sources
    with tempfile.TemporaryDirectory(prefix="dam-demo-") as scratch:
        adapted = out or Path(scratch, "adapted")
        train(model, steps, seed, Path(scratch), adapted, [DRAFTS])
        rewriter = style.load(adapted)
    test = evaluation.read(SAMPLE / TARGET, "test")
    _log.info("3/3 Rewriting %d sentences that it has not seen.", len(test.rows))
    outputs = evaluation.rewritten(rewriter, test.rows)
    return [
        Rewrite(row.label, row.text, wanted, output) for row, wanted, output in zip(test.rows, test.wanted, outputs)
    ]
