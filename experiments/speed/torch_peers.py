"""The benchmark's DAML step in PyTorch, three ways, on our weights and batches.

The peers get every saving that is not factoring: our fused projections, a bare functional model with no module
overhead, fused updates, and one stacked pass for both losses wherever only their sum is needed.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import psutil
import torch
from flax import traverse_util
from torch.nn import functional

from dam_jax.models import t5
from dam_jax.tools.bench import Workload
from experiments.speed import mlp

Params = dict[str, torch.Tensor]
Step = Callable[[], tuple[torch.Tensor, Params]]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_WEIGHT_COPIES = 10  # that `torch.func` holds for each task and inner step, generously


def unstack(tree: Any) -> dict[str, np.ndarray]:
    """One tensor per layer: slicing a stacked one would cost autograd a whole zero stack for each slice."""
    flat = {}
    for name, leaf in traverse_util.flatten_dict(jax.device_get(tree), sep="/").items():
        layered = "/layers/" in name
        flat |= {name.replace("layers", str(i)): part for i, part in enumerate(leaf)} if layered else {name: leaf}
    return flat


def _tensor(array: Any) -> torch.Tensor:
    tensor = torch.tensor(np.asarray(array), device=DEVICE)
    return tensor if tensor.is_floating_point() else tensor.long()


def _losses(config: t5.T5Config, critic: Params, tokens: int) -> SimpleNamespace:
    buckets = {causal: _tensor(t5.position_buckets(tokens, config, causal)) for causal in (False, True)}
    future = torch.full((tokens, tokens), -1e9, device=DEVICE).triu(1)

    def norm(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + config.epsilon) * scale

    def attend(parts: Any, bias: Any) -> torch.Tensor:
        q, k, v = (part.unflatten(-1, (config.heads, -1)).transpose(1, 2) for part in parts)
        return ((q @ k.mT + bias).softmax(-1) @ v).transpose(1, 2).flatten(2)

    def stack(p: Params, name: str, depth: int, ids: torch.Tensor, memory: Any = None) -> torch.Tensor:
        x, causal = functional.embedding(ids, p["embedding"]), memory is not None
        bias = p[f"{name}/position_bias"][buckets[causal]].permute(2, 0, 1) + future * causal
        for i in range(depth):
            at = f"{name}/{i}/"
            projected = norm(x, p[at + "self_norm/scale"]) @ p[at + "self_qkv/kernel"]
            x = x + attend(projected.chunk(3, -1), bias) @ p[at + "self_out/kernel"]
            if causal:
                queries = norm(x, p[at + "cross_norm/scale"]) @ p[at + "cross_q/kernel"]
                x = x + attend((queries, *memory[2 * i : 2 * i + 2]), 0) @ p[at + "cross_out/kernel"]
            x = x + (norm(x, p[at + "feed_norm/scale"]) @ p[at + "up/kernel"]).relu() @ p[at + "down/kernel"]
        return norm(x, p[f"{name}/norm/scale"])

    def states(p: Params, pairs: Any) -> torch.Tensor:
        memory = stack(p, "encoder", config.encoder_layers, pairs.source) @ p["cross_kv/kernel"]
        fed = functional.pad(pairs.target[:, :-1], (1, 0))
        return stack(p, "decoder", config.decoder_layers, fed, memory.chunk(2 * config.decoder_layers, -1))

    def copying(p: Params, hidden: torch.Tensor, batch: Any) -> torch.Tensor:
        logits = functional.linear(hidden * config.width**-0.5, p["embedding"])
        return functional.cross_entropy(logits.flatten(0, 1), batch.kept.target.flatten())

    def flipping(hidden: torch.Tensor, batch: Any) -> torch.Tensor:
        hidden = hidden.mean(1)
        for layer in range(len(critic) // 2):
            hidden = (hidden.relu() if layer else hidden) @ critic[f"kernel_{layer}"] + critic[f"bias_{layer}"]
        return functional.cross_entropy(hidden, batch.wanted)

    def both(p: Params, batch: Any) -> torch.Tensor:
        kept, flipped = states(p, jax.tree.map(lambda *pair: torch.cat(pair), batch.kept, batch.flipped)).chunk(2)
        return copying(p, kept, batch) + flipping(flipped, batch)

    return SimpleNamespace(
        rec=lambda p, batch: copying(p, states(p, batch.kept), batch),
        style=lambda p, batch: flipping(states(p, batch.flipped), batch),
        both=both,
    )


def _tasks_that_fit(params: Params, steps: int) -> int:
    free = torch.cuda.mem_get_info()[0] if DEVICE == "cuda" else psutil.virtual_memory().available
    return max(1, free // (_WEIGHT_COPIES * steps * sum(leaf.nbytes for leaf in params.values())))


def make(way: str, work: Workload, rate: float, steps: int) -> Step:
    """`way` is "autograd", "func" or "torchopt"."""
    # TF32 on a GPU exactly when JAX uses it.
    torch.backends.cuda.matmul.allow_tf32 = jax.default_matmul_precision.value != "highest"
    tree, support, query, _, critic = work.arguments
    params = {name: _tensor(leaf).requires_grad_(way != "func") for name, leaf in unstack(tree).items()}
    support, query, critic = jax.tree.map(_tensor, (support, query, critic))
    tasks, *_, tokens = jax.tree.leaves(support)[0].shape
    losses = mlp.losses(torch) if work.config is None else _losses(work.config, critic, tokens)
    per_pass = math.ceil(tasks / math.ceil(tasks / _tasks_that_fit(params, steps)))

    def gradient(loss: Callable, p: Params, batch: Any) -> Params:
        if way == "func":
            return torch.func.grad(loss)(p, batch)
        return dict(zip(p, torch.autograd.grad(loss(p, batch), list(p.values()), create_graph=True)))

    def descend(p: Params, grads: Params) -> Params:
        if way == "torchopt":
            import torchopt

            sgd = torchopt.sgd(rate)
            return torchopt.apply_updates(p, sgd.update(grads, sgd.init(p), inplace=False)[0], inplace=False)
        return {name: torch.add(p[name], grads[name], alpha=-rate) for name in p}

    def task_loss(p: Params, support: Any, query: Any) -> torch.Tensor:
        for _ in range(steps - 1):
            p = descend(p, gradient(losses.both, p, support))
        old = descend(p, gradient(losses.rec, p, support))
        return losses.rec(old, query) + losses.style(descend(old, gradient(losses.style, p, support)), query)

    def in_passes() -> tuple[torch.Tensor, Params]:
        each = torch.func.vmap(task_loss, (None, 0, 0))
        one_pass, total = torch.func.grad_and_value(lambda *arguments: each(*arguments).sum() / tasks), None
        for first in range(0, tasks, per_pass):
            part = one_pass(params, *jax.tree.map(lambda leaf, at=first: leaf[at : at + per_pass], (support, query)))
            total = part if total is None else jax.tree.map(torch.Tensor.add_, total, part)
        return total[::-1]

    def task_by_task() -> tuple[torch.Tensor, Params]:
        total = torch.zeros((), device=DEVICE)
        for leaf in params.values():
            leaf.grad = None
        for task in range(tasks):
            value = task_loss(params, *jax.tree.map(lambda leaf, t=task: leaf[t], (support, query))) / tasks
            value.backward()
            total += value.detach()
        return total, {name: leaf.grad for name, leaf in params.items()}

    return in_passes if way == "func" else task_by_task
