"""Identifies weights by their content."""

import hashlib
from typing import Any

import jax
import numpy as np


def fingerprint(tree: Any) -> str:
    """A hash of the arrays in a pytree."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        hashed.update(np.ascontiguousarray(leaf).data)
    return hashed.hexdigest()[:16]
