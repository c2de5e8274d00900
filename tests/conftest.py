import gc

import jax
import pytest

from tests import problem

jax.config.update("jax_num_cpu_devices", 4)
# The tolerances are for float32, where a GPU would multiply in TF32.
jax.config.update("jax_default_matmul_precision", "highest")
gc.set_threshold(100_000)  # Tracing makes many objects, which the default would scan over and over.


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="module", autouse=True)
def _free_programs():
    """Each compiled kernel is a memory map, and Linux allows a process 65,530 by default."""
    yield
    jax.clear_caches()


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator-routes", action="store_true", help="on a CPU, run the code for a GPU or TPU"
    )


def pytest_configure(config):
    if config.getoption("--accelerator-routes"):
        jax.lax.platform_dependent = problem.as_on_an_accelerator
