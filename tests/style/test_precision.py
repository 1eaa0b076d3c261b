import dataclasses
import re

import jax
import numpy as np
import pytest

from dam_jax import meta, style
from dam_jax.style import stages
from dam_jax.style.baselines import infill
from dam_jax.style.records import Example
from dam_jax.training.precision import of_inner_steps
from tests.style.test_stored_run import STORED


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.slow
def test_every_matmul_of_a_training_step_has_the_settings_precision(precision):
    model = style.load(STORED)
    model = model.with_settings(dataclasses.replace(model.settings, precision=precision, method="factored"))
    examples = [Example(["pie", "is", "good"], 1), Example(["a", "bad", "egg"], 0)]
    one_task = infill.SYSTEM.batch(model, examples, 0, 24, np.random.default_rng(0), True)
    batch = jax.tree.map(lambda leaf: leaf[None], one_task)
    stage, state = stages.start(stages.META, model, [], 1, 0)
    program = jax.jit(stage.step).lower(state, (batch, batch), jax.random.key(0)).as_text()
    # A matmul that stands in for a look-up is always exact.
    assert set(re.findall(r"precision = \[(\w+)", program)) == {precision.upper(), "HIGHEST"}


@pytest.mark.parametrize(
    ("target", "method", "setting", "expected"),
    [
        ("h100", "auto", "high", "high"),
        ("h100", "autodiff", "high", "highest"),
        ("h100", "autodiff", "default", "default"),
        ("tpu-v5e", "autodiff", "high", "high"),
    ],
)
def test_only_plain_autodiff_is_kept_from_tf32(target, method, setting, expected):
    with meta.target(target):
        assert of_inner_steps(setting, method) == expected
