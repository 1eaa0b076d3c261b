import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.preprocessing import normalize

from dam_kernels import sparse_counts


def packed(counts, blocks=None):
    matrix = sparse.csr_array(counts)
    return sparse_counts.from_csr(matrix.data, matrix.indices, matrix.indptr, blocks)


@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 999))
def test_the_sketches_equal_their_dense_definitions(float64, seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 10**6, (5, 200)) * (rng.random((5, 200)) < np.array([[0.1], [0], [1], [0.5], [0]]))
    p, idf, matrix, counts = rng.dirichlet(np.ones(200)), rng.random(200), rng.normal(size=(200, 3)), packed(n, 9)
    for sketches, definition in (
        (sparse_counts.saliency(counts, p), -n * np.log(p) - (n.sum(1, keepdims=True) - n) * np.log1p(-p)),
        (sparse_counts.tf_idf(counts, idf), n * idf),
        (sparse_counts.binary(counts, 200), n > 0),
    ):
        np.testing.assert_allclose(sparse_counts.dense(sketches), normalize(definition), atol=1e-12)
        np.testing.assert_allclose(sparse_counts.project(sketches, matrix), normalize(definition) @ matrix, atol=1e-12)


def test_no_words_give_zeros_and_huge_counts_stay_finite():
    rates = np.array([0.1, 0.2], np.float32)
    assert not sparse_counts.dense(sparse_counts.saliency(packed(np.zeros((2, 2))), rates)).any()
    small, huge = sparse_counts.dense(sparse_counts.saliency(packed(np.array([[1, 2], [1e30, 2e30]])), rates))
    np.testing.assert_allclose(huge, small, rtol=1e-6)
    with pytest.raises(ValueError, match="needs 2 blocks"):
        packed(np.ones((2, 2)), 1)
