import jax
import numpy as np
import pytest

from dam_kernels import eight_bit


@pytest.mark.parametrize("inputs", [256, 96])
def test_the_matmul_is_near_even_beside_a_huge_feature(inputs):
    rng = np.random.default_rng(0)
    x, matrix = rng.normal(size=(2, 5, inputs)), rng.normal(size=(inputs, 33)) * rng.lognormal(size=33)
    x[..., 3], matrix[3] = 30 * x[..., 3], matrix[3] / 30
    x[0, 0] = 0
    found = jax.jit(eight_bit.matmul)(x.astype(np.float32), eight_bit.rounded(matrix.astype(np.float32)))
    errors = np.linalg.norm(found - x @ matrix, axis=(0, 1)) / np.linalg.norm(x @ matrix, axis=(0, 1))
    assert errors.max() < 0.1 and np.median(errors) < 0.06 and not np.asarray(found[0, 0]).any()


def test_the_matmul_of_bytes_is_exact_at_the_ends_of_their_ranges():
    rng = np.random.default_rng(0)
    x, matrix = rng.choice([0, 1, 255], (64, 512)).astype(np.uint8), rng.choice([-127, 127], (512, 64)).astype(np.int8)
    assert np.array_equal(eight_bit._bytes_product.bind(x, matrix), x.astype(int) @ matrix.astype(int))
