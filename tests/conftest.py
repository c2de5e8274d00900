import gc
import os

import jax

jax.config.update("jax_num_cpu_devices", 4)
# The tolerances are for float32, where a GPU would multiply in TF32.
jax.config.update("jax_default_matmul_precision", "highest")
# Under `make test`, use the older code generator while JAX has it. It compiles twice as fast.
if os.environ.get("JAX_DISABLE_MOST_OPTIMIZATIONS") and jax.__version_info__ < (0, 11):
    flags = " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + flags
gc.set_threshold(100_000)  # Tracing makes many objects, which the default would scan over and over.
