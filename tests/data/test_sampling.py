from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dam_jax.data import sampling
from dam_jax.data.domains import Row


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=30), st.integers(0, 30), st.integers(0, 9))
def test_shots_are_balanced_and_nested(labels, count, seed):
    rows = [Row("", label) for label in labels]
    everything, shots = (sampling.draw_shots(rows, n, seed) for n in (len(rows), count))
    assert sorted(everything) == list(range(len(rows))) and shots == everything[:count]
    drawn = Counter(labels[i] for i in shots)
    assert all(drawn[y] >= min(labels.count(y), max(drawn.values(), default=0) - 1) for y in labels)


@given(st.integers(2, 6), st.integers(1, 8), st.integers(0, 99))
def test_daml_keeps_support_and_query_domains_apart(count, tasks, seed):
    support, query = zip(*sampling.daml_domains(count, tasks, np.random.default_rng(seed)))
    assert len(support) == tasks and not set(support) & set(query)
    assert len(set(support)) == min(2, count - 1, tasks)


@given(st.lists(st.integers(1, 16), min_size=2, max_size=20), st.integers(0, 99))
def test_a_draw_fits_its_bucket_and_holds_every_label(lengths, seed):
    labels, rng = np.arange(len(lengths)) % 2, np.random.default_rng(seed)
    pool = sampling.Pool.of(lengths, labels, (4, 8, 16))
    bucket = sampling.draw_bucket([pool], rng)
    drawn = pool.draw(bucket, 4, rng)
    assert max(lengths[i] for i in drawn) <= (4, 8, 16)[bucket] and labels[drawn].sum() == 2
