"""KYC's speed: sketches beside scipy.sparse, registering, what a sketch adds to a prediction, and the service.

    python -m experiments.kyc.speed RUN CLIENT

CLIENT is a client's folder. Its train file is sketched, and its test file gives the requests. The service runs on
loopback, and shares the machine with the requests' threads.
"""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import sparse

from dam_jax import kyc
from dam_jax.cli.shared import start_jax
from dam_jax.data import corpora, documents
from dam_jax.kyc import inference
from dam_jax.kyc.service.registry import Digest, Registry
from dam_kernels import sparse_counts
from experiments import common

_CONNECTIONS = 16


def medians(contenders: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Median milliseconds of each, timed in alternation after one warm-up round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            started = time.perf_counter()
            jax.block_until_ready(work())
            seconds[name].append(time.perf_counter() - started)
    return {name: round(1000 * np.median(each[1:]), 3) for name, each in seconds.items()}


def sketches(clients: int, words: int, non_zeros: int) -> dict[str, Any]:
    """SciPy gets the same algebra, in float32, so neither side builds the dense term."""
    rng = np.random.default_rng(0)
    step = words // non_zeros
    columns = (np.arange(non_zeros) * step + rng.integers(step, size=(clients, non_zeros))).astype(np.int32)
    values = rng.geometric(0.2, columns.size).astype(np.float32)
    matrix = sparse.csr_array(
        (values, columns.ravel(), np.arange(clients + 1, dtype=np.int32) * non_zeros), (clients, words)
    )
    rates, idf = rng.dirichlet(np.ones(words)).astype(np.float32), rng.uniform(1, 9, words).astype(np.float32)

    def rows_of(data: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)

    def scaled(data: np.ndarray, factors: np.ndarray) -> np.ndarray:
        return np.multiply(data, np.repeat(factors, np.diff(matrix.indptr)), out=data)

    def saliency() -> np.ndarray:
        b = -np.log1p(-rates)
        own, total = matrix.data * (-b - np.log(rates))[matrix.indices], matrix.sum(1)
        return scaled(own, (rows_of(own * own).sum(1) + 2 * total * (rows_of(own) @ b) + total**2 * (b @ b)) ** -0.5)

    def tf_idf() -> np.ndarray:
        own = matrix.data * idf[matrix.indices]
        return scaled(own, rows_of(own * own).sum(1) ** -0.5)

    def binary() -> np.ndarray:
        own = (matrix.data > 0).astype(np.float32)
        return scaled(own, rows_of(own).sum(1) ** -0.5)

    def pack() -> sparse_counts.Counts:
        return sparse_counts.from_csr(matrix.data, matrix.indices, matrix.indptr)

    counts = pack()
    ours = {
        "saliency": lambda: sparse_counts.saliency(counts, rates).own.values,
        "tf_idf": lambda: sparse_counts.tf_idf(counts, idf).own.values,
        "binary": lambda: sparse_counts.binary(counts, words).own.values,
    }
    theirs = {"saliency": saliency, "tf_idf": tf_idf, "binary": binary}
    real, memory = (
        np.asarray(counts.values) > 0,
        sparse_counts.saliency.lower(counts, rates).compile().memory_analysis(),
    )
    return {
        "shape": [clients, words, non_zeros],
        "milliseconds": {name: medians({"ours": ours[name], "scipy": theirs[name]}, 7) for name in ours},
        "from_csr_milliseconds": medians({"ours": pack}, 3)["ours"],
        "largest_difference": max(float(np.abs(np.asarray(ours[n]())[real] - theirs[n]()).max()) for n in ours),
        "bytes_per_non_zero": (memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes)
        / matrix.nnz,
    }


@contextlib.contextmanager
def service(run: Path, database: Path) -> Iterator[int]:
    command = [sys.executable, "-m", "dam_jax.cli", "kyc", "serve", run, "--db", database, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(int(found[1]) for line in process.stderr if (found := re.search(r"127.0.0.1:(\d+)", line)))
        finally:
            process.kill()  # or it would finish the requests that it has


def timed_posts(port: int, path: str, requests: Sequence[tuple[str, str]]) -> list[float]:
    """Milliseconds for each token and body, on one connection."""
    found = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for token, body in requests:
            started = time.perf_counter()
            connection.request("POST", path, body.encode(), {"Authorization": f"Bearer {token}"})
            response = connection.getresponse()
            if (answer := response.read()) and response.status >= 300:
                raise RuntimeError(f"{response.status}: {answer!r}")
            found.append(1000 * (time.perf_counter() - started))
    return found


def served(run: Path, model: kyc.KycModel, sketch: kyc.Sketch, texts: Sequence[str], many: int) -> dict[str, Any]:
    """Latency of two services, with 10 and with `many` clients. Each request comes from a random client."""
    digest, rng = Digest(model.fingerprint(), kyc.register(model, sketch).to_bytes()), np.random.default_rng(0)
    stub = kyc.sketch(texts[:1])  # a prediction reads the digest alone, and the full sketch would take minutes to store
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        tokens, ports, times = {}, {}, {10: [], many: []}
        for count in times:
            clients = Registry(Path(folder) / f"{count}.db", create=True)
            with clients.kept_open():
                tokens[count] = [clients.add(stub, digest)["token"] for _ in range(count)]
            ports[count] = stack.enter_context(service(run, Path(folder) / f"{count}.db"))
        pool = stack.enter_context(ThreadPoolExecutor(_CONNECTIONS))
        for count in (10, many, many, 10):
            requests = [(tokens[count][rng.integers(count)], json.dumps({"texts": [text]})) for text in texts]
            parts = [requests[i::_CONNECTIONS] for i in range(_CONNECTIONS)]
            for each in pool.map(timed_posts, [ports[count]] * len(parts), ["/predict"] * len(parts), parts):
                times[count] += each
        registering = timed_posts(ports[many], "/clients", [("", sketch.to_json())] * 21)
    latency = {n: {f"p{q}": round(np.percentile(each, q), 1) for q in (50, 99)} for n, each in times.items()}
    return {"register_over_http": round(np.median(registering), 1), "requests": len(times[10]), "latency": latency}


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("client", type=Path)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    start_jax()
    model, path = kyc.load(options.run), options.out / "kyc_speed.json"
    train, test = ([d.text for d in documents.stream(corpora.need_split(options.client, s))] for s in ("train", "test"))
    sketch, texts = kyc.sketch(train), [text[:300] for text in np.resize(test, options.requests).tolist()]
    client = kyc.register(model, sketch)

    def one_text(known: kyc.Client) -> Callable[[], Any]:
        return lambda: list(kyc.predict(model, texts[:1], known))

    inference.warm_up(model)
    own = {"client": options.client.name, "distinct_words": len(sketch.counts)}
    own |= medians({"register": lambda: kyc.register(model, sketch)}, 21)
    own |= medians({"with_sketch": one_text(client), "without_sketch": one_text(inference.ANONYMOUS)}, 201)
    own |= served(options.run, model, sketch, texts, 20 if options.tiny else 10_000)
    result = common.load(path) | {"machine": common.machine("scipy"), model.task: own}
    if "sketches" not in result:
        result["sketches"] = sketches(*((20, 1000, 100) if options.tiny else (10_000, 100_000, 2000)))
    common.save(path, result)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
