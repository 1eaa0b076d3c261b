"""What the benchmark measures: shapes, who runs at each, and the axes of its plot."""

from typing import NamedTuple

TORCH_PEERS = ("torch_autograd", "torch_func", "torch_torchopt", "torch_autograd_stock")
JAX_PEERS = ("jax_scan", "jax_vmap")


class Point(NamedTuple):
    model: str = "t5-small"
    tasks: int = 4
    sentences: int = 4
    tokens: int = 16
    inner_steps: int = 1

    @property
    def name(self) -> str:
        return f"{self.model}:{self.tasks}x{self.sentences}x{self.tokens}:{self.inner_steps}"


class Race(NamedTuple):
    """`auto` against `rivals`. With no rounds it is only compiled, for its memory."""

    point: Point
    rivals: tuple[str, ...] = ("factored", "jax_scan", "torch_autograd")
    rounds: int = 3
    warm_ups: int = 1  # the heap needs two steps to settle, which matters only where a step is short


class Axis(NamedTuple):
    title: str
    points: dict[int | str, Point]


class Preset(NamedTuple):
    races: list[Race]
    axes: list[Axis]


def _mlp(sentences: int) -> Point:
    return Point("mlp", sentences=sentences)


_MLP_RIVALS = ("factored", *JAX_PEERS, "torch_autograd", "torch_func")
_BATCHED_RIVALS = ("factored", "jax_vmap", "torch_func")  # the fastest of each kind at the headline point
_GPU_POINTS = {tasks: Point("t5-base", tasks) for tasks in (4, 64)}

PRESETS = {
    # Away from the two headline shapes a point has few tasks or sentences, so that two cores finish in 90 minutes.
    "cpu": Preset(
        [
            *(Race(_mlp(sentences), _MLP_RIVALS, warm_ups=2) for sentences in (1, 4, 16)),
            Race(_mlp(48), ("factored", "jax_vmap", "torch_func"), 2),
            Race(Point(), ("factored", *JAX_PEERS, *TORCH_PEERS), warm_ups=2),
            Race(Point(tasks=16, sentences=1), (*_BATCHED_RIVALS, "torch_autograd"), 2),
            Race(Point(tasks=1), warm_ups=2),
            Race(Point(tasks=1, sentences=1), warm_ups=2),
            Race(Point(tasks=1, sentences=32), rounds=2),
            Race(Point(tasks=1, sentences=1, inner_steps=4)),
            Race(Point(tasks=1, sentences=1, inner_steps=16), rounds=2),
            Race(Point(tasks=16), ("auto_quarter", *_BATCHED_RIVALS), 2),
            Race(Point("t5-base", 2, 1), _BATCHED_RIVALS, 2, 2),
            Race(Point("controlgen"), ("factored", *JAX_PEERS), warm_ups=2),
            *(Race(Point(inner_steps=steps), (), 0) for steps in (4, 16)),
        ],
        [
            Axis("tasks (t5-small, 4 sentences)", {n: Point(tasks=n) for n in (1, 4, 16)}),
            Axis("inner steps (t5-small, 1 x 1)", {n: Point(tasks=1, sentences=1, inner_steps=n) for n in (1, 4, 16)}),
            Axis("support tokens (t5-small, 1 task)", {16 * n: Point(tasks=1, sentences=n) for n in (1, 4, 32)}),
            Axis("support rows (MLP, 4 tasks)", {16 * n: _mlp(n) for n in (1, 4, 16, 48)}),
        ],
    ),
    "gpu": Preset(
        [Race(point, ("jax_vmap", "torch_autograd", "torch_func")) for point in _GPU_POINTS.values()],
        [Axis("tasks (t5-base, 4 sentences)", dict(_GPU_POINTS))],
    ),
    "tiny": Preset([Race(_mlp(1), ("factored", "jax_scan"), 2)], [Axis("support rows (MLP)", {16: _mlp(1)})]),
}
