"""Every public function says what it takes and returns, and has an example that runs."""

import doctest
import importlib
import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dam_jax import kyc, models, style
from dam_jax.style import losses
from docs.build_reference import MODULES
from tests.kyc.test_stored import STORED as KYC
from tests.style.test_stored_run import STORED

PUBLIC = {
    f"{module}.{name}": getattr(importlib.import_module(module), name)
    for module in MODULES
    for name in importlib.import_module(module).__all__
}
# What an example may take for granted, as docs/build_reference.py tells its reader.
GIVEN = {"jax": jax, "jnp": jnp, "np": np, "models": models, "style": style, "kyc": kyc}
GIVEN |= {"style_run": STORED, "kyc_run": KYC / "classify_2"}


def test_every_function_has_its_arguments_its_result_and_an_example():
    for name, value in PUBLIC.items():
        if callable(value) and not inspect.isclass(value):
            text = inspect.getdoc(value) or ""
            assert "Returns:" in text and ">>>" in text, name
            assert "Args:" in text or not inspect.signature(value).parameters, name


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")])
def test_an_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = GIVEN | vars(sys.modules[PUBLIC[name].__module__])
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_a_wrong_shape_is_caught_in_the_tests():
    t5 = models.load("t5-tiny")
    pairs = losses.tokenize_pairs(t5, ["a", "b"], ["c", "d"], 8)
    with pytest.raises(TypeError, match="batch"):
        t5.network().apply({"params": t5.params}, pairs.source, pairs.source[:1] > 0, pairs.target)


def test_meta_runs_with_jax_alone():
    """Here other packages are hidden. `.ci/run` does the same in an environment that lacks them."""
    program = """
import sys
from importlib import metadata

needed = {"jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum", "dam_jax", "dam_kernels"}
for name in metadata.packages_distributions().keys() - needed - sys.stdlib_module_names:
    sys.modules.setdefault(name, None)
import jax
from dam_jax import meta

task_loss = meta.maml(lambda w, x, key: ((x @ w - 1) ** 2).mean(), inner_lr=0.1, method="factored")
x = jax.numpy.ones((2, 1, 2))
print(meta.value_and_grad(task_loss)(jax.numpy.zeros((2, 1)), x, x, jax.random.key(0))[0], sys.modules["flax"])
"""
    value, flax = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert float(value) == pytest.approx(0.36) and flax == "None"
