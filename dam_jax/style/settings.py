"""Everything that `--config FILE.toml` can set. docs/style.md explains each."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic_core import ArgsKwargs

from dam_jax.style import presets
from dam_jax.training import configs


@pydantic.dataclasses.dataclass(frozen=True, config=configs.STRICT)
class Settings:
    """The defaults below are the T5 system's. Another `system`, or a `preset`, brings its own."""

    loss: Literal["infill", "paper"] = "infill"

    pretrain_steps: NonNegativeInt = 120
    meta_steps: NonNegativeInt = 60
    adapt_steps: NonNegativeInt | None = None  # None: from the number of shots
    batch_size: Annotated[int, Field(gt=0, multiple_of=4)] = 32
    learning_rate: PositiveFloat = 6e-4
    meta_learning_rate: PositiveFloat = 1e-4
    warmup_steps: NonNegativeInt = 15
    clip_norm: PositiveFloat = 1.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0

    tasks: PositiveInt = 4
    support_sentences: PositiveInt = 2
    query_sentences: PositiveInt = 2
    inner_steps: PositiveInt = 1
    inner_lr: PositiveFloat = 1e-2
    method: Literal["auto", "factored", "autodiff", "first_order"] = "auto"
    tasks_per_pass: PositiveInt | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"

    buckets: Annotated[tuple[Annotated[int, Field(ge=8)], ...], Field(min_length=1)] | None = None  # None: by model
    beams: Annotated[int, Field(ge=1, le=64)] = 4
    reranker: str | None = None  # None: by model
    checkpoint_every: PositiveInt = 100
    checkpoint_seconds: PositiveFloat = 300

    strategy: Literal["in-domain", "joint", "fine-tuning", "domain-shift", "maml", "daml"] = "daml"
    # The paper's ablations.
    reconstruction: bool = True
    discriminator: bool = True
    pretrained: bool = True
    gumbel: bool = False

    system: Literal["t5", "crossalign", "controlgen", "dast", "catgen", "fgim"] = "t5"
    preset: Literal["cpu", "paper"] = "cpu"
    # Of the five comparison systems.
    vocabulary: Annotated[int, Field(ge=16)] = 4000
    embedding: Annotated[int, Field(gt=0, multiple_of=4)] = 128
    hidden: PositiveInt = 192
    style_width: PositiveInt = 64
    filters: PositiveInt = 64
    layers: PositiveInt = 2
    word_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.15
    word_shuffle: NonNegativeInt = 0
    style_weight: NonNegativeFloat = 0.1
    content_weight: NonNegativeFloat = 0.4
    temperature: PositiveFloat = 1.0
    candidates: Annotated[int, Field(ge=2)] = 16
    latent_step: NonNegativeFloat = 0.5
    latent_margin: PositiveFloat = 2.0

    precision: Literal["highest", "high", "default"] = "highest"  # of float32 products on an accelerator

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_the_systems_defaults(cls, given: Any) -> Any:
        named = given if isinstance(given, dict) else given.kwargs or {}
        filled = presets.changes(named.get("system", "t5"), named.get("preset")) | named
        return filled if isinstance(given, dict) else ArgsKwargs(given.args, filled)

    @pydantic.field_validator("discriminator", "gumbel")
    @classmethod
    def _fits_the_others(cls, value: bool, info: pydantic.ValidationInfo) -> bool:
        if info.field_name == "gumbel" and value and info.data.get("loss") != "paper":
            raise ValueError('it needs loss = "paper"')
        if info.field_name == "discriminator" and not (value or info.data.get("reconstruction")):
            raise ValueError("without it and reconstruction, no loss is left")
        return value
