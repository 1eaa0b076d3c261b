"""Reads runs of older format versions. No other module depends on a run's version.

`upgrade` interprets a stored manifest in today's terms, by one migration per version. The values in the migrations are
historical, so they must not follow a change of default. The stored manifest is never rewritten here, since other runs
hold its hash. The functions at the end locate files that have moved.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from etils import epath

FORMAT_VERSION = 8


class Record(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def system(self) -> str: ...
    @property
    def model(self) -> str: ...
    @property
    def settings(self) -> Mapping[str, Any]: ...
    @property
    def stages(self) -> Mapping[str, int]: ...
    @property
    def data(self) -> Mapping[str, Any]: ...
    @property
    def version(self) -> int: ...
    @property
    def first_version(self) -> int | None: ...


class Upgraded(NamedTuple):
    model: str
    settings: dict[str, Any]
    data: dict[str, Any]
    stages: dict[str, int]
    first_version: int | None  # the value that a manifest written today would have
    former_defaults: dict[str, Any]  # used when this run resumes, but not inherited by a run adapted from it
    left_open: tuple[str, ...] = ()  # settings that may take any value on resuming, since they had no effect then
    has_other_stages: bool = False  # whether the same settings may give different stages today

    def steps_in(self, planned: Mapping[str, int]) -> dict[str, int]:
        """The run's step counts, for comparison with the stages that are `planned` today."""
        return {name: self.stages.get(name, n) for name, n in planned.items()} if self.has_other_stages else self.stages


def upgrade(record: Record) -> Upgraded:
    first = record.first_version or record.version  # resuming a run does not change the version that it follows
    stated_first = first if first < FORMAT_VERSION else None
    run = Upgraded(record.model, dict(record.settings), dict(record.data), dict(record.stages), stated_first, {})
    for version, step in _MIGRATIONS.items():
        run = step(record, run) if version > first else run
    return run


def _with_defaults(run: Upgraded, **settings: Any) -> Upgraded:
    """Fills in settings that did not exist yet, with the values that such runs were trained with."""
    return run._replace(settings=settings | run.settings)


def _to_2(record: Record, run: Upgraded) -> Upgraded:
    """Version 2 added strategies and ablations. Version 1 had only style runs."""
    return _with_defaults(run, strategy="daml", reconstruction=True, discriminator=True, pretrained=True, gumbel=False)


def _to_3(record: Record, run: Upgraded) -> Upgraded:
    """Version 3 added `precision`. The other settings are missing from early runs of version 2."""
    if record.kind == "kyc":
        return _with_defaults(run, weight_penalty=None)
    return _with_defaults(run, checkpoint_seconds=300, system="t5", preset="cpu", reranker=None, precision="highest")


def _unchanged(record: Record, run: Upgraded) -> Upgraded:
    return run


def _to_8(record: Record, run: Upgraded) -> Upgraded:
    """Version 8 added held-out rows, a minimum count for words in tables, the E5 prefix, and the teacher."""
    run = run._replace(former_defaults={"held_out_share": 0.0, "least_word_rows": 1})
    return _kyc_to_8(record, run) if record.kind == "kyc" else _style_to_8(run)


def _style_to_8(run: Upgraded) -> Upgraded:
    """Older runs made their pairs by rules. `rewriter.distillation.before_teachers` rewrites for them."""
    of_rules, of_a_teacher = ("filler", "proofreader", "own_drafts"), ("teacher", "styles", "drafts")
    dropped = list(run.former_defaults)  # a run stores these once it has been resumed
    if "filler" in run.settings:
        dropped, run = [*dropped, *of_rules, *of_a_teacher], run._replace(left_open=of_a_teacher)
    return run._replace(settings={name: value for name, value in run.settings.items() if name not in dropped})


def _kyc_to_8(record: Record, run: Upgraded) -> Upgraded:
    """Early runs of version 7 lack the word rule, the learning-rate drop and the unigram share."""
    run = _with_defaults(run, trunk_slowdown=None, unigram_share=0.0, text_prefix=False, **run.former_defaults)
    former = run.former_defaults | {"text_prefix": False, "folds": run.settings.get("folds")}
    max_rows = {"classify": 8000}.get(record.system)  # the most rows that a frozen backbone read
    if max_rows and not (run.settings.get("fine_tune") or "parent" in run.data):
        each = max(2, max_rows // max(1, len(run.data.get("clients", ()))))
        former["rows_per_client"] = run.settings.get("rows_per_client") or each
    # Older runs also used a different number of folds, so their stages differ.
    return run._replace(data={"word_rule": 1} | run.data, former_defaults=former, has_other_stages=True)


_MIGRATIONS: dict[int, Callable[[Record, Upgraded], Upgraded]] = {
    2: _to_2,
    3: _to_3,
    4: _unchanged,  # runs on given pairs
    5: _unchanged,  # runs on distilled pairs
    6: _unchanged,  # checksums
    7: _unchanged,  # KYC's second word rule, and backbones other than BERT
    8: _to_8,
}


def text_file(folder: epath.Path, name: str) -> epath.Path | None:
    """The path of a training-text file, if it exists. Before version 8 it was beside the manifest."""
    return next((path for path in (folder / name, folder.parent / name) if path.exists()), None)


def move_training_text(run: epath.Path, make_folder: Callable[[epath.Path], epath.Path]) -> None:
    """Moves an old run's training text into its own folder, before the run is written in today's format."""
    pairs = run / "pairs"
    rounds = [f"{pairs.name}/{path.name}" for path in pairs.iterdir()] if pairs.is_dir() else []
    for name in ("samples.json", "sources.json", *rounds):
        if (run / name).exists():
            (moved := make_folder(run) / name).parent.mkdir(exist_ok=True)
            (run / name).replace(moved)
    if pairs.exists():
        pairs.rmtree()


def checkpoint_state(step: epath.Path, item: str) -> epath.Path:
    """The path of a checkpoint's state. Before version 8 it was the step's folder itself, with no `item` inside."""
    return step / item if (step / item).exists() else step
