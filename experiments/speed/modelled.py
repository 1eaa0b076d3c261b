"""The preset `h100-model`: our step and plain JAX's, compiled for H100s from shapes alone. Nothing is run."""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from dam_jax import meta
from dam_jax.training import precision
from experiments import common
from experiments.speed import contenders, decoder, h100
from experiments.speed.points import PEER_NAMES, SETTING_COLUMNS, Point

PRESET = "h100-model"
_POINTS = Point("t5-base", 64, 1), Point("t5-base", 4, 4), Point("t5-base", 4, 4, inner_steps=5)
_CONTENDERS = "auto", "jax_scan", "jax_vmap", "jax_mixflow"
_MAPPED_PEER_TASKS = 8  # in one pass, so that their copies of t5-base fit
_DEVICES, _TOKENS = 8, 64
_SHARDED = Point("llama-7b", _DEVICES, 1, _TOKENS)


def _compile(gradient: Callable[..., Any], arguments: Any) -> dict[str, Any]:
    started = time.perf_counter()
    compiled = jax.jit(gradient).lower(*arguments).compile(h100.COMPILER_OPTIONS)
    seconds, memory = time.perf_counter() - started, compiled.memory_analysis()
    held = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    facts = {"compile_seconds": round(seconds), "temp_bytes": memory.temp_size_in_bytes, "total_bytes": held}
    return h100.model(compiled.as_text()) | facts


def _placed(tree: Any, sharding_of: Callable[[Any], Any]) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding_of(leaf)), tree)


def _on_one(point: Point, name: str) -> dict[str, Any]:
    work = contenders.workload_of_shapes(point)
    arguments = _placed(work.arguments, lambda _: SingleDeviceSharding(h100.devices(1)[0]))
    if name != "auto":
        per_pass = 1 if name == "jax_scan" else _MAPPED_PEER_TASKS
        with meta.target("cpu"):  # which leaves their scans as they wrote them
            task_loss = contenders.plain_jax(name, work, point, contenders.RATE)
            return _compile(meta.value_and_grad(task_loss, tasks_per_pass=per_pass), arguments)
    with meta.target("h100"):
        estimated = meta.estimate(work.task_loss, *work.arguments, methods=["auto"])["auto"]
        facts = {"estimate": estimated, "factored_share": precision.factored_share(work.task_loss, *work.arguments)}
        return _compile(meta.value_and_grad(work.task_loss), arguments) | facts


def _on_eight(name: str) -> dict[str, Any]:
    """MAML on a user's own decoder, with every matrix sharded over the axis of tasks, as in FSDP."""
    sizes, mesh = decoder.Sizes(), Mesh(np.array(h100.devices(_DEVICES)), ("tasks",), (AxisType.Auto,))
    loss = decoder.Decoder(sizes.heads).loss

    def by_rows(leaf: Any) -> NamedSharding:
        is_matrix = leaf.ndim > 1 and leaf.shape[-2] != sizes.layers
        return NamedSharding(mesh, PartitionSpec(*[None] * (leaf.ndim - 2), "tasks" if is_matrix else None))

    tokens = jax.ShapeDtypeStruct(
        (_DEVICES, _TOKENS + 1), np.int32, sharding=NamedSharding(mesh, PartitionSpec("tasks"))
    )
    key = _placed(jax.random.key(0), lambda _: NamedSharding(mesh, PartitionSpec()))
    arguments = _placed(decoder.shapes(sizes), by_rows), tokens, tokens, key
    if name == "auto":
        task_loss = meta.maml(loss, contenders.RATE)
        with meta.target("h100"):
            share = precision.factored_share(task_loss, *arguments)
            return _compile(meta.value_and_grad(task_loss, mesh=mesh), arguments) | {"factored_share": share}

    def by_hand(params: Any, support: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        return loss(optax.tree.add_scale(params, -contenders.RATE, jax.grad(loss)(params, support, key)), query, key)

    return _compile(jax.value_and_grad(lambda *task: jax.vmap(by_hand, (None, 0, 0, None))(*task).mean()), arguments)


def jobs() -> dict[str, dict[str, Callable[[], dict[str, Any]]]]:
    """By point and contender."""
    found = {p.name: {name: functools.partial(_on_one, p, name) for name in _CONTENDERS} for p in _POINTS}
    return found | {_SHARDED.name: {name: functools.partial(_on_eight, name) for name in ("auto", "jax_vmap")}}


def run(path: Path, only: list[str] | None) -> None:
    """Resumes from what `path` holds, but for the points named in `only`."""
    if unknown := set(only or ()) - set(jobs()):
        raise SystemExit(f"no point {min(unknown)}; this preset has {', '.join(jobs())}")
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    try:
        h100.devices(1)
    except Exception as error:  # its type depends on which part of the plugin is missing
        raise SystemExit(
            f'{PRESET} needs XLA\'s GPU compiler, though no GPU: pip install ".[cuda13]" ({error})'
        ) from None
    result = {"points": {}} | common.load(path)
    for point in only or jobs():
        for name, job in jobs()[point].items():
            if only or name not in result["points"].get(point, {}):
                result["points"].setdefault(point, {})[name] = job()
                common.save(path, result | {"machine": common.machine()})
    print(table(result))


def table(result: dict[str, Any]) -> str:
    header = [*SETTING_COLUMNS, "Contender", "Modelled ms", "Of which copies, ms", "Kernels", "GFLOP", "Temporary GB"]
    settings = {point.name: point.settings for point in (*_POINTS, _SHARDED)}
    rows = [
        [
            *(*settings[point], PEER_NAMES[name], f"{own['modelled_ms']:,.0f}"),
            *(
                f"{own['modelled_ms_by_kind'].get('copies', 0):,.0f}",
                f"{own['kernels']:,}",
                f"{own['flop'] / 1e9:,.0f}",
            ),
            *(f"{own['temp_bytes'] / 1e9:.1f}", f"{own['total_bytes'] / 1e9:.1f}", str(own["compile_seconds"])),
        ]
        for point, entries in result["points"].items()
        for name, own in entries.items()
    ]
    return common.table([*header, "All GB", "Compile, s"], rows)
