"""The decoder's tasks in PyTorch, as carefully as the JAX peers. It keeps all activations, which is its fastest way."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional

from experiments.speed.decoder_tasks import EPS_ROOT, MLP, SIZES, frozen_layers
from experiments.speed.points import Point
from experiments.speed.torch_models import DEVICE, Params

_DECAYS, _EPS = (0.9, 0.999), 1e-8  # Optax's


def flattened(tree: dict[str, Any]) -> dict[str, np.ndarray]:
    """Of a model or of adapters, with an array for each layer."""
    if "layers" not in tree:
        tree = {"layers": {f"{name}/{side}": leaf for name, pair in tree.items() for side, leaf in zip("ab", pair)}}
    layers = {f"{i}/{name}": own for name, leaf in tree["layers"].items() for i, own in enumerate(np.asarray(leaf))}
    return {name: np.asarray(leaf) for name, leaf in tree.items() if name != "layers"} | layers


def make(point: Point, rate: float, arguments: tuple[Any, ...]) -> Callable[[], tuple[torch.Tensor, Params]]:
    torch.backends.cuda.matmul.allow_tf32 = jax.default_matmul_precision.value != "highest"
    sizes, (part, rule), (start, support, query, _, model) = SIZES[point.model], point.stepping, arguments
    params = {name: torch.tensor(leaf, device=DEVICE, requires_grad=True) for name, leaf in flattened(start).items()}
    frozen = {name: torch.tensor(leaf, device=DEVICE) for name, leaf in flattened(model or {}).items()}
    tokens = torch.tensor(np.concatenate([support, query[None]]), device=DEVICE).long()
    first = frozen_layers(sizes) if part == "mlps" else 0
    stepped = [f"{i}/{name}" for i in range(first, sizes.layers) for name in MLP] if part == "mlps" else list(params)

    half = sizes.width // sizes.heads // 2
    angles = torch.arange(point.tokens, device=DEVICE)[:, None] * 10000.0 ** (-torch.arange(half, device=DEVICE) / half)
    cos, sin = angles.cos(), angles.sin()
    future = torch.full((point.tokens, point.tokens), -1e9, device=DEVICE).triu(1)

    def norm(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * scale

    def times(x: torch.Tensor, p: Params, name: str) -> torch.Tensor:
        return x @ p[name] + (x @ p[f"{name}/a"]) @ p[f"{name}/b"] if part == "lora" else x @ p[name]

    def rotated(x: torch.Tensor) -> torch.Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def through(p: Params, x: torch.Tensor, layers: range) -> torch.Tensor:
        for i in layers:
            seen = norm(x, p[f"{i}/attention_norm"])
            heads = (
                times(seen, p, f"{i}/{name}").unflatten(-1, (sizes.heads, -1)) for name in ("query", "key", "value")
            )
            q, k, v = (each.transpose(-3, -2) for each in heads)
            if i < first:  # only one derivative passes here, which the fused kernel has
                mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
            else:
                mixed = torch.baddbmm(future, rotated(q), rotated(k).mT, alpha=(2 * half) ** -0.5).softmax(-1) @ v
            x = x + times(mixed.transpose(-3, -2).flatten(-2), p, f"{i}/out")
            seen = norm(x, p[f"{i}/mlp_norm"])
            x = x + times(functional.silu(times(seen, p, f"{i}/gate")) * times(seen, p, f"{i}/up"), p, f"{i}/down")
        return x

    def loss(p: Params, states: torch.Tensor | None, own: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(own[:-1], p["embedding"]) if states is None else states
        return functional.cross_entropy(norm(through(p, x, range(first, sizes.layers)), p["norm"]) @ p["head"], own[1:])

    def adam(grad: torch.Tensor, moments: list[Any], count: int) -> torch.Tensor:
        moments[:] = (decay * old + (1 - decay) * new for decay, old, new in zip(_DECAYS, moments, (grad, grad * grad)))
        mean, square = (moment / (1 - decay**count) for moment, decay in zip(moments, _DECAYS))
        return mean / ((square + EPS_ROOT).sqrt() + _EPS)

    def step() -> tuple[torch.Tensor, Params]:
        p, moments = frozen | params, {name: [0.0, 0.0] for name in stepped}
        states = (
            through(p, functional.embedding(tokens[:, :-1], p["embedding"]), range(first)).unbind()
            if first
            else [None] * len(tokens)
        )
        for count, batch in enumerate(zip(states[:-1], tokens[:-1]), 1):
            grads = torch.autograd.grad(loss(p, *batch), [p[name] for name in stepped], create_graph=True)
            for name, grad in zip(stepped, grads):
                p[name] = torch.add(p[name], adam(grad, moments[name], count) if rule == "adam" else grad, alpha=-rate)
        value = loss(p, states[-1], tokens[-1])
        return value.detach(), dict(zip(params, torch.autograd.grad(value, list(params.values()))))

    return step
