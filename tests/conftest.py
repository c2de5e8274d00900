import gc

import jax

jax.config.update("jax_num_cpu_devices", 4)
# The tolerances are for float32, where a GPU would multiply in TF32.
jax.config.update("jax_default_matmul_precision", "highest")
gc.set_threshold(100_000)  # Tracing makes many objects, which the default would scan over and over.
