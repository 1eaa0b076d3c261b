"""A client's latency while another sends the heaviest requests that the service accepts.

    python -m experiments.kyc.crowding RUN CLIENT [--seconds 15]

The arguments are as for `experiments.kyc.speed`. The measured client sends its test texts, cut to 300 characters, one
after another. Each kind of load gets a new service on loopback, and comes from another process on the same machine.
"""

import contextlib
import http.client
import itertools
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dam_jax import kyc
from dam_jax.data import corpora, counting, documents
from dam_jax.kyc.service import limits
from experiments import common
from experiments.kyc.speed import service

_PAUSE = 0.02  # seconds, between the measured client's requests
_MARKS = "\u0301" * 49 + "\u0316" * 50  # combining marks, out of order so that Unicode normalisation must sort them


class Load(NamedTuple):
    body: Callable[[], dict[str, Any]]  # texts, or a sketch
    connections: int


def _sketch(keys: Sequence[str]) -> dict[str, Any]:
    return {"version": 2, "texts": 1, "words": len(keys), "counts": dict.fromkeys(keys, 1)}


LOADS = {
    "longest texts, all punctuation": Load(
        lambda: {"texts": ["!?" * (limits.MAX_TEXT_LENGTH // 2)] * 20}, limits.MAX_REQUESTS_PER_CLIENT
    ),
    "longest texts, all combining marks": Load(
        lambda: {"texts": ["a" + _MARKS * 1000] * 10}, limits.MAX_REQUESTS_PER_CLIENT
    ),
    "most texts": Load(lambda: {"texts": ["so it goes. " * 160] * limits.MAX_TEXTS}, limits.MAX_REQUESTS_PER_CLIENT),
    "sketches of the most words": Load(lambda: _sketch([f"é-{n:020}" for n in range(counting.MAX_WORDS)]), 4),
    "sketches of combining marks": Load(lambda: _sketch([f"{n}{_MARKS[5:]}" for n in range(80_000)]), 4),
    "one text at a time, just short of large": Load(lambda: {"texts": ["!?" * 2040]}, 1),
}


def _send(link: http.client.HTTPConnection, method: str, path: str, body: bytes | None = None, token: str = "") -> Any:
    link.request(method, path, body, {"Authorization": f"Bearer {token}"})
    response = link.getresponse()
    if (answer := response.read()) and response.status >= 300:
        raise RuntimeError(f"{response.status}: {answer[:200]!r}")
    return json.loads(answer)


def _crowd(name: str, port: int, client: dict[str, str], is_ready: Any, seconds: float) -> None:
    """If the service refuses a request, the process ends at once."""
    threading.excepthook = lambda failure: (print(failure.exc_value, flush=True), os._exit(1))
    fields = LOADS[name].body()
    body = json.dumps(fields, ensure_ascii=False).encode()
    request = ("PUT", f"/clients/{client['id']}") if "counts" in fields else ("POST", "/predict")

    def keep_sending() -> None:
        link = http.client.HTTPConnection("127.0.0.1", port)
        while time.perf_counter() < end:
            _send(link, *request, body, client["token"])

    end = time.perf_counter() + seconds
    is_ready.set()
    for _ in range(LOADS[name].connections):
        threading.Thread(target=keep_sending).start()


def _waits(port: int, token: str, texts: Sequence[str], seconds: float) -> dict[str, float]:
    """Latency percentiles, in milliseconds."""
    times, end = {"/predict": [], "/health": []}, time.perf_counter() + seconds
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        for text in itertools.takewhile(lambda _: time.perf_counter() < end, itertools.cycle(texts)):
            for method, path, body in (("POST", "/predict", json.dumps({"texts": [text]})), ("GET", "/health", "")):
                started = time.perf_counter()
                _send(link, method, path, body.encode(), token)
                times[path].append(1000 * (time.perf_counter() - started))
            time.sleep(_PAUSE)
    percentiles = {f"p{q}": round(np.percentile(times["/predict"], q), 1) for q in (50, 99)}
    return percentiles | {"requests": len(times["/predict"]), "slowest_health": round(max(times["/health"]), 1)}


def measured(run: Path, name: str, sketch: kyc.Sketch, texts: Sequence[str], seconds: float) -> dict[str, Any]:
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, service(run, Path(folder) / "db") as port:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
            light, heavy = (_send(link, "POST", "/clients", sketch.to_json().encode()) for _ in range(2))
            # A large request is answered once the service's second process has started.
            _send(link, "POST", "/predict", json.dumps({"texts": ["a"] * 99}).encode(), heavy["token"])
        usual, is_ready = _waits(port, light["token"], texts, seconds), processes.Event()
        (crowd := processes.Process(target=_crowd, args=(name, port, heavy, is_ready, 2 * seconds + 10))).start()
        try:
            is_ready.wait(120)
            crowded = _waits(port, light["token"], texts, seconds)
            if not crowd.is_alive():
                raise RuntimeError(f"the load stopped early: {name}")
        finally:
            crowd.kill()
    return {"usual": usual, "crowded": crowded}


def table(loads: dict[str, Any]) -> str:
    def row(name: str, usual: dict[str, float], crowded: dict[str, float]) -> list[str]:
        meanwhile = f"{crowded['p99']:.0f} ({crowded['p99'] / usual['p99']:.1f}x)"
        return [name, f"{usual['p99']:.0f}", meanwhile, f"{crowded['slowest_health']:.0f}"]

    rows = (row(name, **own) for name, own in loads.items())
    return common.table(("The other client sends", "Usual p99, ms", "p99 meanwhile", "Slowest `/health`, ms"), rows)


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("client", type=Path)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--only", default="", help="The loads whose names hold this.")
    options = parser.parse_args()
    train, test = ([d.text for d in documents.stream(corpora.need_split(options.client, s))] for s in ("train", "test"))
    sketch, texts = kyc.sketch(train), [text[:300] for text in test]
    loads = {
        name: measured(options.run, name, sketch, texts, options.seconds) for name in LOADS if options.only in name
    }
    result = {"machine": common.machine(), "run": options.run.name, "seconds": options.seconds, "loads": loads}
    common.save(options.out / "kyc_crowding.json", result)
    print(table(loads))


if __name__ == "__main__":
    main()
