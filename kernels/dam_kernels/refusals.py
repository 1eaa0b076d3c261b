"""Raises errors that depend on a computation's values, at run time if those are traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap


class Refused(ValueError):
    """A user's mistake that must not trigger a fallback, since the fallback would silently accept it."""


@custom_vmap
def anywhere(is_wrong: jax.Array) -> jax.Array:
    """As `any`, but also over `vmap`'s axes. A `cond` on a mapped predicate would run both branches."""
    return is_wrong.any()


anywhere.def_vmap(lambda size, is_mapped, is_wrong: (anywhere(is_wrong), False))


def zero_unless(is_wrong: Any, message: str) -> jax.Array:
    """An int32 zero, whose computation raises a `ValueError` if `is_wrong`. It must be used, or it is dead code.

    Under `jit`, JAX wraps the error in one of its own. The host callback runs only if there is an error.
    """

    def refuse() -> np.ndarray:
        raise Refused(message)

    if not isinstance(is_wrong, jax.core.Tracer):
        return jnp.asarray(refuse() if np.asarray(is_wrong).any() else 0, jnp.int32)
    zero = jax.ShapeDtypeStruct((), jnp.int32)
    return lax.cond(anywhere(is_wrong), lambda: jax.pure_callback(refuse, zero), lambda: jnp.int32(0))
