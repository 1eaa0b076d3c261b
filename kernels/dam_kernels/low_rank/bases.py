"""Represents a weight by its coordinates in a basis of a few dense matrices and the low-rank gradients so far.

SGD with momentum, weight decay, clipping and any schedule only forms linear combinations of those. So the rule that
updates a dense leaf can run on the short vector of coordinates instead.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from dam_kernels import dithering
from dam_kernels.jaxprs import meshes
from dam_kernels.low_rank import updates, views
from dam_kernels.low_rank.interpreter import Weight
from dam_kernels.low_rank.updates import Coefficients, Update

# Up to this many updates are applied separately. With more, concatenating them costs less than the extra matmuls.
_MAX_SEPARATE_UPDATES = 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Basis:
    """Coordinates list the `matrices` first, and then the gradients by their term."""

    matrices: tuple[jax.Array, ...]  # the initial weight, then any initial momentum buffers
    gradients: tuple[Update, ...]
    cut: views.Cut = dataclasses.field(metadata={"static": True})
    decays: bool = dataclasses.field(metadata={"static": True})  # if not, the weight's first coordinate is always 1

    @property
    def coordinate_type(self) -> Any:
        return jnp.promote_types(self.matrices[0].dtype, jnp.float32)

    @property
    def rank(self) -> int:
        return sum(update.left.shape[-3] * update.left.shape[-2] for update in self.gradients)

    def extended(self, gradients: Sequence[Update]) -> "Basis":
        return dataclasses.replace(self, gradients=(*self.gradients, *gradients))

    def compacted(self) -> "Basis":
        kinds = [update.kind for update in self.gradients]
        crowded = any(kinds.count(kind) > _MAX_SEPARATE_UPDATES for kind in kinds)
        return dataclasses.replace(self, gradients=updates.join(self.gradients)) if crowded else self

    def weight(self, coordinates: jax.Array) -> Weight:
        """With `coefficients`, the weight at these coordinates as the interpreter takes it."""
        shared = self._mixture(coordinates) if len(self.matrices) > 1 else self.matrices[0]
        return Weight(shared.astype(self.matrices[0].dtype), self.gradients)

    def coefficients(self, coordinates: jax.Array) -> Coefficients:
        scaled = self.decays and len(self.matrices) == 1  # a mixture is already scaled
        return Coefficients(coordinates[0] if scaled else None, coordinates[len(self.matrices) :])

    def materialised(self, coordinates: jax.Array) -> jax.Array:
        """The array with these coordinates."""
        if meshes.is_sharded(self.matrices[0]):
            sharding = jax.typeof(self.matrices[0]).sharding
            return jax.sharding.auto_axes(Basis.materialised, out_sharding=sharding)(self, coordinates)
        like, cut, gradients = self.matrices[0], self.cut, updates.join(self.gradients)
        if views.lies_transposed(cut):  # transposing the factors is cheaper than transposing the matrix
            cut = cut._replace(rows=cut.columns, columns=cut.rows)
            gradients = tuple(update.transposed() for update in gradients)
        total = views.as_matrices(self._mixture(coordinates), cut)
        for update in gradients:
            total = updates.added_to(total, update, coordinates[len(self.matrices) :])
        return dithering.downcast(views.as_leaf(total, cut, like.shape), like.dtype)

    def _mixture(self, coordinates: jax.Array) -> jax.Array:
        parts = [coordinates[i] * matrix for i, matrix in enumerate(self.matrices)]
        return sum(parts[1:], parts[0])
