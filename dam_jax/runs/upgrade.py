"""The one place that knows how old a run is.

`upgrade` says what a stored record means today, by a step from each version to the next. The values in those steps are
facts about the past, so they stay as they are when a default changes. The stored record is left alone, since other runs
hold its hash. The functions at the end find the files that have moved.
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
    first_version: int | None  # as today's record of this run states it
    former_defaults: dict[str, Any]  # the run itself goes on with these, but one that is adapted from it does not
    left_open: tuple[str, ...] = ()  # settings that it may go on with at any value, since they meant nothing then
    has_other_stages: bool = False  # whether today's plan for the same settings may name others

    def steps_in(self, planned: Mapping[str, int]) -> dict[str, int]:
        """Its steps in the stages that are `planned` today."""
        return {name: self.stages.get(name, n) for name, n in planned.items()} if self.has_other_stages else self.stages


def upgrade(record: Record) -> Upgraded:
    first = record.first_version or record.version  # a run that was resumed is still what it was begun as
    stated_first = first if first < FORMAT_VERSION else None
    run = Upgraded(record.model, dict(record.settings), dict(record.data), dict(record.stages), stated_first, {})
    for version, step in _STEPS.items():
        run = step(record, run) if version > first else run
    return run


def _assuming(run: Upgraded, **settings: Any) -> Upgraded:
    """Each is a setting that did not yet exist, with the value that such a run was trained with."""
    return run._replace(settings=settings | run.settings)


def _to_2(record: Record, run: Upgraded) -> Upgraded:
    """Strategies and ablations. There were only style runs before."""
    return _assuming(run, strategy="daml", reconstruction=True, discriminator=True, pretrained=True, gumbel=False)


def _to_3(record: Record, run: Upgraded) -> Upgraded:
    """Precision, and the settings that only the later runs of version 2 have."""
    if record.kind == "kyc":
        return _assuming(run, weight_penalty=None)
    return _assuming(run, checkpoint_seconds=300, system="t5", preset="cpu", reranker=None, precision="highest")


def _only_adds(record: Record, run: Upgraded) -> Upgraded:
    return run


def _to_8(record: Record, run: Upgraded) -> Upgraded:
    """Held-out rows, no rare words in tables, a prefix for E5, and a teacher."""
    run = run._replace(former_defaults={"held_out_share": 0.0, "least_word_rows": 1})
    return _kyc_to_8(record, run) if record.kind == "kyc" else _style_to_8(run)


def _style_to_8(run: Upgraded) -> Upgraded:
    """Rules made the pairs before a teacher did. `rewriter.distillation.before_teachers` rewrites for such a run."""
    of_rules, of_a_teacher = ("filler", "proofreader", "own_drafts"), ("teacher", "styles", "drafts")
    dropped = list(run.former_defaults)  # which a run states once it has been resumed
    if "filler" in run.settings:
        dropped, run = [*dropped, *of_rules, *of_a_teacher], run._replace(left_open=of_a_teacher)
    return run._replace(settings={name: value for name, value in run.settings.items() if name not in dropped})


def _kyc_to_8(record: Record, run: Upgraded) -> Upgraded:
    """Only the later runs of version 7 state the second word rule, a slowdown and a share of unigrams."""
    run = _assuming(run, trunk_slowdown=None, unigram_share=0.0, text_prefix=False, **run.former_defaults)
    former = run.former_defaults | {"text_prefix": False, "folds": run.settings.get("folds")}
    max_rows = {"classify": 8000}.get(record.system)  # that a frozen trunk read
    if max_rows and not (run.settings.get("fine_tune") or "parent" in run.data):
        each = max(2, max_rows // max(1, len(run.data.get("clients", ()))))
        former["rows_per_client"] = run.settings.get("rows_per_client") or each
    # It also held out other numbers of folds.
    return run._replace(data={"word_rule": 1} | run.data, former_defaults=former, has_other_stages=True)


_STEPS: dict[int, Callable[[Record, Upgraded], Upgraded]] = {
    2: _to_2,
    3: _to_3,
    4: _only_adds,  # runs on given pairs
    5: _only_adds,  # runs on made pairs
    6: _only_adds,  # checksums
    7: _only_adds,  # KYC's second word rule, and its trunks other than BERT
    8: _to_8,
}


def text_file(folder: epath.Path, name: str) -> epath.Path | None:
    """A file of a run's `folder` of training text, if it has one. Before version 8 it lay beside the record."""
    return next((path for path in (folder / name, folder.parent / name) if path.exists()), None)


def move_training_text(run: epath.Path, make_folder: Callable[[epath.Path], epath.Path]) -> None:
    """For a run that is about to be written in today's format."""
    pairs = run / "pairs"
    rounds = [f"{pairs.name}/{path.name}" for path in pairs.iterdir()] if pairs.is_dir() else []
    for name in ("samples.json", "sources.json", *rounds):
        if (run / name).exists():
            (moved := make_folder(run) / name).parent.mkdir(exist_ok=True)
            (run / name).replace(moved)
    if pairs.exists():
        pairs.rmtree()


def checkpoint_state(step: epath.Path, item: str) -> epath.Path:
    """Before version 8, the state was a checkpoint's whole folder, and not an `item` in it."""
    return step / item if (step / item).exists() else step
