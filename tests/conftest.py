"""Every test sees four CPU devices, no network, and a compiler that favours its own speed.

With DAM_TEST_ACCELERATOR=1 the tests run on the machine's GPUs or TPUs instead.
"""

import atexit
import gc
import logging
import os
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

if os.environ.get("DAM_TEST_ACCELERATOR") == "1":
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # the tolerances are those of float32
else:
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["JAX_NUM_CPU_DEVICES"] = "4"
    os.environ["PJRT_NPROC"] = "16"  # see machine.spare_cpu_threads
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # workers and their subprocesses compile many of the same programs
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="dam-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # they take time to lower, and only a profiler reads them
os.environ["JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS"] = "0"
os.environ["OMP_NUM_THREADS"] = "1"  # each core has a worker of its own
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_CACHE"] = str(Path(__file__).parent / "no_models")  # nor what the machine has downloaded
if metadata.version("jaxlib").startswith("0.10."):  # three times as quick to compile; later versions drop the flag
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

import hypothesis
import jax
import jaxtyping
import pytest

gc.set_threshold(200_000, 50, 100)  # tracing makes millions of objects that stay alive

# From here on, each call in these modules checks the shapes that its signature states.
jaxtyping.install_import_hook(["dam_jax.models", "dam_jax.style.losses", "dam_jax.kyc.heads"], "beartype.beartype")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    if os.environ.get("DAM_TEST_ACCELERATOR") == "1":  # a TPU belongs to one process
        config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []


def pytest_sessionstart():
    if os.environ.get("DAM_TEST_ACCELERATOR") == "1":
        if jax.default_backend() == "cpu":
            raise pytest.UsageError("DAM_TEST_ACCELERATOR is set, but JAX sees no GPU or TPU")
        os.environ["JAX_PLATFORMS"] = "cpu"  # this process now holds the device, so those that tests start get none


def pytest_runtest_setup(item):
    if item.get_closest_marker("four_devices") and jax.device_count() < 4:
        pytest.skip("needs four devices")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_silent_fallback(request, caplog):
    """A fast path that breaks gives way to a plain one, whose results would pass any comparison."""
    caplog.set_level(logging.INFO, "dam_jax.meta")
    yield
    fallbacks = [record for record in caplog.get_records("call") if record.name == "dam_jax.meta"]
    if fallbacks and not request.node.get_closest_marker("falls_back"):
        raise AssertionError(fallbacks[0].getMessage()) from fallbacks[0].exc_info[1]


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def free_compiled_code():
    """Thousands of live executables would exhaust the memory mappings that Linux allows a process."""
    yield
    jax.clear_caches()
