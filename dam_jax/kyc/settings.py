"""Everything that `dam kyc train --config FILE.toml` can set. docs/reference/settings.md explains each."""

from typing import Annotated, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dam_jax.kyc import heads
from dam_jax.training import configs


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=configs.STRICT)
class Settings:
    """What `train` and `--config FILE.toml` can set. docs/reference/settings.md explains each.

    None stands for the task's default. A run records the value that it used.

    >>> Settings(head="concat", sketch="tfidf").digest
    128
    """

    head: Literal["counts", "none", "concat", "deep", "decompose", "moe", "moe-g"] = "counts"
    sketch: Literal["saliency", "tfidf", "binary", "length", "summary"] = "saliency"
    virtual_clients: NonNegativeInt | None = None
    recased: Annotated[float, Field(ge=0, le=1)] = 0.2
    folds: Annotated[int, Field(ge=0, le=3)] | None = None
    vocabulary: Annotated[int, Field(ge=2)] = 10_000
    rows_per_client: Annotated[int, Field(ge=2)] | None = None
    held_out_share: Annotated[float, Field(ge=0, le=0.4)] | None = None
    least_word_rows: PositiveInt | None = None

    fine_tune: bool | None = None
    encoder_layers: PositiveInt | None = None
    text_prefix: bool | None = None
    window: Annotated[int, Field(ge=16, le=512)] | None = None
    trunk_steps: NonNegativeInt | None = None
    trunk_rate: PositiveFloat | None = None
    trunk_slowdown: PositiveInt | None = None
    trunk_rows: PositiveInt = 4
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1

    head_steps: NonNegativeInt | None = None
    head_rate: PositiveFloat | None = None
    head_units: PositiveInt | None = None
    hidden: NonNegativeInt | None = None
    weight_penalty: NonNegativeFloat | None = None
    unigram_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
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
        if value == 0 and heads.get(info.data.get("head", heads.PLAIN)).corrects_plain:
            raise ValueError("the counts head learns from virtual clients, so virtual_clients must be at least 1")
        return value
