"""Array maths behind dam-jax, on JAX alone. All but these functions and `sparse_counts` is internal to `dam_jax`."""

from dam_kernels.attention import causal_attention
from dam_kernels.cross_entropy import softmax_cross_entropy

__all__ = ["causal_attention", "softmax_cross_entropy"]
