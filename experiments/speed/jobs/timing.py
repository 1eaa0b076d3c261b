"""Times the steps of a job, whoever runs them."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

MAX_STEP_SECONDS = 60
_SHORT_STEP_SECONDS, _LONG_STEP_SECONDS = 0.1, 8


class Timed(NamedTuple):
    seconds: list[float]  # of each step, once warm
    compile_seconds: float  # all that the first result takes beyond a warm step: tracing, compiling and loading
    norm: float  # of the result, to show that all contenders compute the same


def has_enough(seconds: Sequence[float]) -> bool:
    """Five steps after two to warm up. Of short ones it is twenty, and of long ones two after one."""
    shortest = min(seconds[1:], default=0)
    wanted = 3 if shortest > _LONG_STEP_SECONDS else 7 if shortest > _SHORT_STEP_SECONDS else 22
    return shortest > MAX_STEP_SECONDS or len(seconds) >= wanted


def of_steps(seconds: list[float], norm: float) -> Timed:
    warm = seconds[2:] if len(seconds) > 3 else seconds[1:]
    return Timed(warm, seconds[0] - statistics.median(warm), norm)


def repeated(step: Callable[[], Any], norm: Callable[[Any], float]) -> Timed:
    """`step` returns once its result is ready. The norm is that of the first."""
    seconds: list[float] = []
    norms = []
    while not has_enough(seconds):
        started = time.perf_counter()
        result = step()
        seconds.append(time.perf_counter() - started)
        norms = norms or [norm(result)]
        del result
    return of_steps(seconds, norms[0])


class _Watched(Sequence[Any]):
    """Batches that note when each is read."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self._batches, self.reads = batches, list[tuple[int, float]]()

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, number: Any) -> Any:
        self.reads.append((number, time.perf_counter()))
        return self._batches[number]


def whole_run(attribute: Callable[[Sequence[Any]], float], batches: Sequence[Any]) -> Timed:
    """A step is a batch's backward step, which its last reading starts, and all its forward steps."""
    watched, started = _Watched(batches), time.perf_counter()
    norm = attribute(watched)
    ended, numbers = time.perf_counter(), [number for number, _ in watched.reads]
    gaps = [later - earlier for (_, earlier), (_, later) in zip(watched.reads, [*watched.reads[1:], (0, ended)])]
    backward = [gap for i, gap in enumerate(gaps) if numbers[i] not in numbers[i + 1 :]]
    forward = [gap for i, gap in enumerate(gaps) if numbers[i] in numbers[i + 1 :]]
    training = statistics.median(forward) * len(forward) / len(batches)
    seconds = [training + gap for gap in backward[2:-1]]  # the last is followed by the wrapping up
    return Timed(seconds, ended - started - len(batches) * statistics.median(seconds), norm)
