"""Every test sees four CPU devices, no network, and a compiler that favours its own speed."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["JAX_COMPILATION_CACHE_DIR"] = ""
os.environ["HF_HUB_OFFLINE"] = "1"

import hypothesis
import jax
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def free_compiled_code():
    """Thousands of live executables would exhaust the memory mappings that Linux allows a process."""
    yield
    jax.clear_caches()
