import gc
import os

import jax
import pytest

from tests import problem

jax.config.update("jax_num_cpu_devices", 4)
# The tolerances are for float32, where a GPU would multiply in TF32.
jax.config.update("jax_default_matmul_precision", "highest")
# Under `make test`, use the older code generator while JAX has it. It compiles twice as fast.
if "optimization_level=0" in os.environ.get("XLA_FLAGS", "") and jax.__version_info__ < (0, 11):
    flags = " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] += flags
gc.set_threshold(100_000)  # Tracing makes many objects, which the default would scan over and over.


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator-routes", action="store_true", help="on a CPU, run the code for a GPU or TPU"
    )


def pytest_configure(config):
    if config.getoption("--accelerator-routes"):
        jax.lax.platform_dependent = problem.as_on_an_accelerator
