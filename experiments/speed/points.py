"""What the benchmark measures: shapes, who runs at each, and the axes of its plot."""

import math
import os
from typing import NamedTuple

# On a CPU, a PyTorch peer named "_split" gives each core tasks of its own. The JAX contenders always do, but for
# "auto_whole", in which the cores share every operation.
_SPLIT_TORCH = ("torch_func_split", "torch_autograd_split")
TORCH_PEERS = (
    *("torch_autograd", "torch_func", "torch_torchopt", "torch_compile", "torch_autograd_stock"),
    *_SPLIT_TORCH,
)
HAND_WRITTEN = ("jax_scan", "jax_checkpoint", "jax_mixflow")
JAX_PEERS = (*HAND_WRITTEN, "jax_vmap")

PEER_NAMES = {
    "auto": "ours",
    "jax_scan": "`scan`",
    "jax_checkpoint": "`scan` with checkpoints",
    "jax_mixflow": "MixFlow-MG",
    "jax_vmap": "`vmap`",
    "torch_autograd": "`autograd`",
    "torch_autograd_split": "`autograd`, a thread for each core",
    "torch_autograd_stock": "`autograd`, stock modules",
    "torch_compile": "`torch.compile`",
    "torch_func": "`torch.func`",
    "torch_func_split": "`torch.func`, a thread for each core",
    "torch_torchopt": "TorchOpt",
}
SETTING_COLUMNS = "Model", "Tasks", "Examples a task", "Tokens an example", "Inner steps"
_MODEL_NAMES = {
    "conv4": "Conv4 on 28 x 28 images",
    "conv4-84": "Conv4 on 84 x 84 images",
    "controlgen": "ControlGen's GRU",
    "llama-7b": "a 7B Llama on eight GPUs",
    "mlp": "an MLP",
    "stream": "test-time training",
}


class Point(NamedTuple):
    """For Conv4, `sentences` counts the images of each class, and `tokens` means nothing."""

    model: str = "t5-small"
    tasks: int = 4
    sentences: int = 4
    tokens: int = 16
    inner_steps: int = 1
    dtype: str = "float32"

    @property
    def name(self) -> str:
        shape = f"{self.tasks}x{self.sentences}" + f"x{self.tokens}" * (not self.model.startswith("conv4"))
        dtype = [self.dtype] * (self.dtype != "float32")
        return ":".join([self.model, shape, str(self.inner_steps), *dtype])

    @property
    def settings(self) -> list[str]:
        """Its cells under `SETTING_COLUMNS`."""
        model = _MODEL_NAMES.get(self.model, self.model) + f", {self.dtype}" * (self.dtype != "float32")
        examples = (
            [f"{self.sentences} a class", "-"] if self.model.startswith("conv4") else [self.sentences, self.tokens]
        )
        return [model, *map(str, (self.tasks, *examples, self.inner_steps))]

    @property
    def lanes(self) -> int:
        """Into how many equal shares a CPU's cores can split the tasks."""
        return math.gcd(self.tasks, os.cpu_count() or 1)


class Race(NamedTuple):
    """`auto` against `rivals`."""

    point: Point
    rivals: tuple[str, ...]
    rounds: int = 5
    warm_ups: int = 2  # the heap needs two steps to settle, which matters only where a step is short


class Axis(NamedTuple):
    title: str
    points: dict[int, Point]


class Preset(NamedTuple):
    races: list[Race]
    axes: list[Axis]


def _mlp(sentences: int) -> Point:
    return Point("mlp", sentences=sentences)


def _conv4(steps: int, model: str = "conv4") -> Point:
    return Point(model, 16, 1, inner_steps=steps)


_STREAM = Point("stream", 16, 1, inner_steps=16)
_MAPPED = ("jax_vmap", "jax_mixflow", "torch_func")
_TORCH = ("torch_func", "torch_autograd")
_CPU_AXES = [
    Axis("tasks (t5-small, 16 sentences in all)", {4: Point(), 16: Point(tasks=16, sentences=1)}),
    Axis("inner steps (Conv4, 16 tasks)", {steps: _conv4(steps) for steps in (1, 5)}),
    Axis(
        "inner steps (t5-small: 4x4, 2x2, 1x1)",
        {steps: Point(tasks=n, sentences=n, inner_steps=steps) for steps, n in ((1, 4), (5, 2), (16, 1))},
    ),
    Axis("support rows (MLP, 4 tasks)", {16 * n: _mlp(n) for n in (1, 4, 16)}),
]

PRESETS = {
    # Sized so that two cores finish in about half an hour: the slowest points have only their closest rivals.
    "cpu": Preset(
        [
            Race(_conv4(1), ("auto_whole", "jax_scan", *_TORCH, *_SPLIT_TORCH), 9),
            Race(_conv4(5), ("auto_whole", "torch_func", *_SPLIT_TORCH), 9),
            Race(Point(), ("jax_mixflow", "torch_func", "torch_func_split"), 3, 1),
            Race(Point(tasks=2, sentences=2, inner_steps=5), ("torch_func", "torch_autograd_split")),
            Race(_STREAM, ("auto_whole", "torch_autograd", "torch_autograd_split"), 3, 1),
            Race(_mlp(1), ("jax_scan", *_MAPPED, "torch_func_split", "torch_torchopt", "torch_compile")),
            Race(Point(tasks=16, sentences=1), ("torch_func",), 3, 1),
            Race(Point(tasks=1, sentences=1, inner_steps=16), ("torch_autograd",), 3, 1),
            Race(_conv4(1, "conv4-84"), ("torch_autograd", "torch_autograd_split")),
            *(Race(_mlp(sentences), (*_MAPPED, "torch_func_split")) for sentences in (16, 4)),
            Race(Point("controlgen"), ("jax_vmap",)),
        ],
        _CPU_AXES,
    ),
    "tiny": Preset([Race(_mlp(1), ("factored", "jax_scan"), 2, 1)], [Axis("support rows (MLP)", {16: _mlp(1)})]),
}
