PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test docs check-package speed

demo: .venv/examples.stamp
	$(BIN)/python -m examples.multimnist $(ARGS)

# Most of the tests' time is compiling. A bare pytest, as in .ci/versions, runs optimised code.
test: export XLA_FLAGS += --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true
test: export XLA_FLAGS += --xla_cpu_parallel_codegen_split_count=1
test: export OPENBLAS_NUM_THREADS = 1
test: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy & $(BIN)/pytest -q -n 2 --dist loadfile $(ARGS) && wait $$!

docs: .venv/docs.stamp
	$(BIN)/mkdocs build --strict

check-package:
	PYTHON=$(PYTHON) bash .ci/package

speed: .venv/benchmarks.stamp
	$(BIN)/python -m benchmarks.speed $(ARGS)

.venv/%.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
