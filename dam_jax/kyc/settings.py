"""Everything that `dam kyc train --config FILE.toml` can set. docs/kyc.md explains each."""

import dataclasses
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dam_jax.errors import InputError
from dam_jax.training import configs


@pydantic.dataclasses.dataclass(frozen=True, config=configs.STRICT)
class Settings:
    """None stands for the task's own default, which a run records."""

    head: Literal["counts", "none", "concat", "deep", "decompose", "moe", "moe-g"] = "counts"
    sketch: Literal["saliency", "tfidf", "binary", "length", "summary"] = "saliency"
    virtual_clients: NonNegativeInt | None = None
    recased: Annotated[float, Field(ge=0, le=1)] = 0.2
    folds: Annotated[int, Field(ge=0, le=3)] | None = None
    vocabulary: Annotated[int, Field(ge=2)] = 10_000
    rows_per_client: Annotated[int, Field(ge=2)] | None = None

    fine_tune: bool | None = None
    encoder_layers: PositiveInt | None = None
    window: Annotated[int, Field(ge=16, le=512)] | None = None
    trunk_steps: NonNegativeInt | None = None
    trunk_rate: PositiveFloat | None = None
    trunk_rows: PositiveInt = 4
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1

    head_steps: NonNegativeInt | None = None
    head_rate: PositiveFloat | None = None
    head_units: PositiveInt | None = None
    hidden: NonNegativeInt | None = None
    weight_penalty: NonNegativeFloat | None = None
    sketch_hidden: PositiveInt = 1024
    digest: PositiveInt = 128

    groups: PositiveInt = 8
    warmup_steps: NonNegativeInt = 20
    clip_norm: PositiveFloat = 1.0
    checkpoint_every: PositiveInt = 500
    checkpoint_seconds: PositiveFloat = 300

    @pydantic.field_validator("virtual_clients")
    @classmethod
    def _fits_the_head(cls, value: int | None, info: pydantic.ValidationInfo) -> int | None:
        if value == 0 and info.data.get("head") == "counts":
            raise ValueError("the counts head learns from virtual clients, so it needs at least 1")
        return value


_BERT = {"trunk_steps": 3000, "trunk_rate": 3e-5, "head_rate": 1e-3, "folds": 3}
_BY_TASK: dict[str, dict[str, Any]] = {
    "ner": _BERT | {"window": 128, "head_steps": 600, "head_units": 128},
    "classify": _BERT | {"window": 256, "head_steps": 400, "head_units": 16},
    "lm": {"window": 80, "trunk_steps": 1500, "trunk_rate": 5e-3, "head_steps": 150, "head_rate": 2e-4}
    | {"head_units": 64, "folds": 1, "fine_tune": True},
}
# A classifier must be well calibrated for a change of label shares to move it rightly. A tagger has far more units.
_FROZEN: dict[str, dict[str, Any]] = {"classify": {"weight_penalty": 0.4}, "ner": {"hidden": 256}}


def default_model(task: str, fine_tune: bool) -> str:
    if task == "classify":
        return "bert-base-uncased" if fine_tune else "intfloat/e5-small-v2"
    return "bert-base-cased" if task == "ner" else "lstm"


def resolved(settings: Settings, task: str, accelerator: bool, parent: Settings | None) -> Settings:
    """With the task's defaults in place of None. `parent` is for a run that takes over another's trunk."""
    if task == "lm" and (settings.hidden or (settings.fine_tune is False and parent is None)):
        raise InputError("a language model needs fine_tune = true and hidden = 0: it starts from nothing, and is tied")
    if parent is not None:
        inherited = {name: getattr(parent, name) for name in ("hidden", "window", "vocabulary", "encoder_layers")}
        settings = dataclasses.replace(settings, fine_tune=False, **inherited)
    defaults: dict[str, Any] = {"fine_tune": accelerator, "virtual_clients": 16 * (settings.head == "counts")}
    defaults |= _BY_TASK[task]
    fine_tune = defaults["fine_tune"] if settings.fine_tune is None else settings.fine_tune
    defaults |= {"hidden": 0, "weight_penalty": 0.0} | ({} if fine_tune or parent else _FROZEN[task])
    return dataclasses.replace(settings, **{k: v for k, v in defaults.items() if getattr(settings, k) is None})
