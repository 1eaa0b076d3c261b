import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dam_jax.models.frozen import overlap


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="batches overlap only on a CPU")
def test_two_batches_run_at_once_and_their_results_keep_their_order():
    second_is_done = threading.Event()

    def doubled(number):
        if number == 0:
            assert second_is_done.wait(60)
        if number == 2:  # the other thread takes it only after the second
            second_is_done.set()
        return {"doubled": jnp.full(2, 2 * number)}

    results = overlap.fetched(doubled, range(3))
    assert [type(result["doubled"]) for result in results] == [np.ndarray] * 3
    assert [result["doubled"].tolist() for result in results] == [[0, 0], [2, 2], [4, 4]]


def test_the_callers_precision_and_float64_hold_for_every_batch():
    def product(number):
        return str(jax.make_jaxpr(jnp.dot)(np.ones(3), np.ones(3)))

    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        programs = overlap.fetched(product, range(3))
    assert len(programs) == 3
    assert all("f64[3]" in program and "HIGHEST" in program for program in programs)


def test_the_callers_device_holds_for_every_batch():
    with jax.default_device(jax.devices()[-1]):
        used = overlap.fetched(lambda number: jnp.ones(number).device.id, [1, 2])
    assert used == [jax.devices()[-1].id] * 2


def test_a_batchs_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        overlap.fetched(lambda number: 1 // number, [1, 0, 2])
