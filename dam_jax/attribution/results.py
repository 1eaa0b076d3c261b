"""The manifest of a `dam attribute` folder. docs/reference/formats.md describes the folder."""

from pathlib import Path

import pydantic

from dam_jax.attribution.settings import Settings
from dam_jax.data.disk import stored

FILE, VERSION = "attribution.json", 1


class Row(pydantic.BaseModel):
    number: int  # from 1
    score: float
    tokens: list[tuple[str, float | None]]  # each token's text and its part of the score, or None if it is not scored

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.tokens)


class Query(pydantic.BaseModel):
    text: str
    loss_before: float
    loss: float
    helped: list[Row]
    hurt: list[Row]


class Check(pydantic.BaseModel):
    scale: float | None
    lds: float | None  # only with --retrainings
    predicted: list[list[float]]  # for each retraining, the change in each query's loss
    true: list[list[float]]
    rows: list[list[int]]  # the rows that each retraining down-weighted, numbered from 1
    had_other_queries: bool = False


class Scoring(pydantic.BaseModel):
    queries_hash: str
    rows: int
    training_losses: list[float]
    queries: list[Query]
    check: Check | None


class Record(pydantic.BaseModel):
    version: int = VERSION
    settings: Settings
    rows_hash: str
    eps_root: float
    passed_check: bool = False  # whether the run has passed the check, with these queries or earlier ones
    scoring: Scoring | None = None  # set only after all files have been written


def are_in(folder: Path) -> bool:
    return (folder / FILE).is_file()


def read(folder: Path) -> Record:
    return stored.read(folder / FILE, Record, VERSION, "a record of `dam attribute`")


def verdict(check: Check | None) -> str:
    if check is None:
        return "These scores were not checked by retraining."
    count = len(check.true)
    if check.scale is None:
        return f"{count} retrainings changed nothing, as the scores predict."
    lds = "" if check.lds is None else f" The linear datamodeling score (LDS) is {check.lds:.3f}."
    when = "With earlier queries, " * check.had_other_queries
    return f"{when}{count} retrainings showed {check.scale:.2f} times the predicted change, where 1 is right.{lds}"
