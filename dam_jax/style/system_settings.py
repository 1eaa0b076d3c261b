"""The settings that the training stages read. Each system's schema extends these."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dam_jax.data import held_out
from dam_jax.data.text import privacy
from dam_jax.training.placement import Sharding

StrategyName = Literal["in-domain", "joint", "fine-tuning", "domain-shift", "maml", "daml"]
Precision = Literal["highest", "high", "default"]
BatchSize = Annotated[int, Field(gt=0, multiple_of=4)]
Buckets = Annotated[tuple[Annotated[int, Field(ge=8)], ...], Field(min_length=1)]
Probability = Annotated[float, Field(ge=0, lt=1)]


class Schedule(NamedTuple):
    group: int = 4  # in a plain step, up to this many sentences share a device, and so a domain
    adapt_epochs: int = 4
    min_adapt_steps: int = 10
    max_adapt_steps: int = 200
    averages: bool = False  # whether a stage's result is an average of its recent weights

    def adapt_steps(self, shots: int, batch_size: int) -> int:
        by_epochs = math.ceil(self.adapt_epochs * shots / batch_size)
        return min(max(by_epochs, self.min_adapt_steps), self.max_adapt_steps)


class TrainingSettings(pydantic.BaseModel):
    """What every system reads. A subclass adds its own fields, and may give these other defaults."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # By preset, the values that replace the defaults.
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # By preset, the pretrained model to start from. A system that starts from random weights has none.
    DEFAULT_MODELS: ClassVar[Mapping[str, str]] = {}
    # The settings that give the weights their shape or meaning, which adapting therefore cannot change.
    FIXED: ClassVar[tuple[str, ...]] = ()
    SCHEDULE: ClassVar[Schedule] = Schedule()
    MIN_SCORE: ClassVar[float] = 0.0  # the default of `--min-score`

    strategy: StrategyName = "fine-tuning"
    pretrain_steps: NonNegativeInt = 120
    meta_steps: NonNegativeInt = 60  # of stage 2, whether or not it is meta-learning
    adapt_steps: NonNegativeInt | None = None  # None lets the system choose from the number of shots
    batch_size: BatchSize = 32
    learning_rate: PositiveFloat = 6e-4
    warmup_steps: NonNegativeInt = 15
    clip_norm: PositiveFloat = 1.0
    buckets: Buckets | None = None  # None lets the system choose from the model
    held_out_share: Annotated[float, Field(ge=0, le=0.4)] = held_out.SHARE  # the share of a single-file domain
    least_word_rows: PositiveInt = privacy.MIN_ROWS  # a word is stored only if this many rows have it
    precision: Precision = "high"  # of float32 matmuls on an accelerator
    sharding: Sharding = "auto"  # of the weights, over several devices
    checkpoint_every: PositiveInt = 100
    checkpoint_seconds: PositiveFloat = 300

    @classmethod
    def with_preset(cls, preset: str, chosen: Mapping[str, Any]) -> Self:
        """Chosen values win over the preset's, and those over the defaults."""
        return cls(**{**cls.PRESETS.get(preset, {}), **chosen})

    def default_model(self, preset: str) -> str | None:
        return self.DEFAULT_MODELS.get(preset)

    @classmethod
    def for_this_machine(cls) -> Mapping[str, Any]:
        """Values for the settings that are None. A run records them, and keeps them on any machine."""
        return {}

    def max_steps(self, rows: int) -> int | None:
        """The step limit of a stage with early stopping. None leaves its length to the settings and `SCHEDULE`."""
        return None


class MetaSettings(TrainingSettings):
    """What a system reads if MAML and DAML can train it."""

    meta_learning_rate: PositiveFloat = 1e-4
    tasks: PositiveInt = 4
    support_sentences: PositiveInt = 2
    query_sentences: PositiveInt = 2
    inner_steps: PositiveInt = 1
    inner_lr: PositiveFloat = 1e-2
    method: Literal["auto", "factored", "autodiff", "first_order"] = "auto"
    tasks_per_pass: PositiveInt | None = None


class AblationSettings(TrainingSettings):
    """Switches that each remove one of a system's two losses."""

    reconstruction: bool = True
    discriminator: bool = True

    @pydantic.field_validator("discriminator")
    @classmethod
    def _leaves_a_loss(cls, discriminator: bool, info: pydantic.ValidationInfo) -> bool:
        if not (discriminator or info.data.get("reconstruction")):
            raise ValueError("without it and reconstruction, no loss is left")
        return discriminator
