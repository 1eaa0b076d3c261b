"""How the model is fine-tuned."""

from typing import Annotated, Literal

import pydantic
from pydantic import Field

from dam_jax.training import configs

Schedule = Literal["linear", "cosine", "constant"]
LORA_LEARNING_RATE, FULL_LEARNING_RATE = 5e-4, 5e-5


@pydantic.dataclasses.dataclass(frozen=True, config=configs.STRICT)
class Settings:
    model: str
    all_weights: bool = False
    rank: Annotated[int, Field(ge=1)] = 8
    epochs: Annotated[int, Field(ge=1)] = 1
    batch_size: Annotated[int, Field(ge=1)] = 8  # rows
    microbatches: Annotated[int, Field(ge=1)] = 1
    shuffle: bool = True
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    schedule: Schedule = "linear"
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1  # a fraction of the steps
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    eps_root: Annotated[float, Field(gt=0)] | None = None  # by default it is chosen by a trial
    max_length: Annotated[int, Field(ge=2)] = 1024  # tokens of a row
    truncate: bool = False
    seed: int = 0

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate or (FULL_LEARNING_RATE if self.all_weights else LORA_LEARNING_RATE)
