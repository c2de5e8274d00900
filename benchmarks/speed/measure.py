"""All the contenders on one workload and batch size, in one interleaved run."""

import contextlib
import dataclasses
import json
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from filelock import FileLock, Timeout

import fbls_jax as fb
from benchmarks.speed import jax_steps
from benchmarks.speed.workloads import JAX_ONLY, SCALING, WORKLOADS, Workload, many_arrays
from benchmarks.timing import time_interleaved
from benchmarks.workers import device_lock, log, surviving

Figures = dict[str, dict[str, float]]

INTERFACES = ("linen", "nnx", "sharded")
TORCH = ("torch", "torchjd", "torch_mgda_ub")
EVERYTHING = (
    *jax_steps.OPTIMIZERS,
    "fbls bare",
    "fbls_adam bare",
    "fbls_adam marked",
    *(f"{name} {interface}" for interface in INTERFACES for name in ("adam", "fbls_adam")),
    *TORCH,
)

_CYCLE = 32  # Steps that hold a whole number of the cycles between searches.
_WARM_UP = 64  # Steps that pass the searches of the start.


@dataclasses.dataclass(frozen=True)
class Job:
    """What is saved in one file.

    Attributes:
      group: "timed" for one of `WORKLOADS`, "scaling" for one of `SCALING`, or "arrays", whose
        name is the size of `many_arrays`, and which is compiled and not run.
    """

    group: str
    name: str
    batch_size: int
    contenders: tuple[str, ...]

    @property
    def label(self) -> str:
        return f"{self.group}-{self.name}-{self.batch_size}"

    @property
    def workload(self) -> Workload:
        if self.group == "arrays":
            return many_arrays(int(self.name))
        return (SCALING if self.group == "scaling" else WORKLOADS)[self.name]

    def read(self, out: Path) -> dict[str, Any]:
        """The saved `device`, `figures`, and whether the timing was `undisturbed`."""
        path = out / f"{self.label}.json"
        return json.loads(path.read_text()) if path.exists() else {"figures": {}}

    def lacks(self, out: Path) -> bool:
        """Whether any contender is still to be measured."""
        return not set(_runnable(self)) <= set(self.read(out)["figures"])


def _runnable(job: Job) -> list[str]:
    return [n for n in job.contenders if not (n in TORCH and job.workload.kind in JAX_ONLY)]


def _build(job: Job) -> dict[str, Any]:
    workload, rng = job.workload, np.random.default_rng(0)
    batches = [workload.make_batch(rng, job.batch_size) for _ in range(16)]
    # Compiling thousands of initialisers together would take minutes.
    init: Any = workload.init if job.group == "arrays" else jax.jit(workload.init)
    variables = init(jax.random.key(0), batches[0][0])
    on_device = jax.device_put(batches)
    steps: dict[str, Any] = {}
    for name in _runnable(job):
        with surviving(f"{job.label}, {name}"):
            if name in TORCH:
                from benchmarks.speed import torch_steps

                size = optax.tree.size(variables["params"])
                steps[name] = torch_steps.Step(workload, name, batches, size)
            else:
                steps[name] = jax_steps.Step(workload, variables, on_device, *name.split())
    return steps


def _prepare(job: Job, steps: dict[str, Any], at_once: bool) -> Figures:
    """Compiles and warms up. Each contender that works gets the memory of its larger program."""
    with ThreadPoolExecutor(16 if at_once else 1) as pool:
        compiled = {
            name: [pool.submit(step.compile, program) for program in step.programs]
            for name, step in steps.items()
            if name not in TORCH
        }
    figures = {}
    for name, step in steps.items():
        with surviving(f"{job.label}, {name}"):
            costs = [future.result() for future in compiled.get(name, ())]
            if job.group != "arrays":
                for _ in range(_WARM_UP if getattr(step, "periodic", False) else 2):
                    jax.block_until_ready(step())
            figures[name] = {k: max(c[k] for c in costs) for k in ("bytes", "scratch") if costs}
            if costs and not at_once:
                figures[name]["compile"] = step.init_seconds + sum(c["compile"] for c in costs)
    return figures


def _time(steps: dict[str, Any], figures: Figures, rounds: int) -> None:
    accelerated = jax.default_backend() != "cpu"
    queued = [n for n in figures if n not in TORCH and (accelerated or steps[n].periodic)]
    seconds = time_interleaved(
        {name: steps[name] for name in figures},
        rounds=rounds,
        min_seconds=0.05,
        cycles=dict.fromkeys(queued, _CYCLE),
        pause_after=TORCH,
    )
    for name, row in figures.items():
        row["seconds"] = seconds[name]
        if name in ("fbls_sgd", "classical"):
            row["trials"] = statistics.mean(_trials(steps[name]) for _ in range(4))


def _trials(step: jax_steps.Step) -> int:
    step()
    return int(fb.diagnostics(step.carry[1])["num_trials"])


def _wait_for(locks: Sequence[Path], until: float) -> bool:
    """Whether every lock was free by the time `until`."""
    with contextlib.suppress(Timeout):
        for path in locks:
            with FileLock(path, timeout=max(until - time.time(), 0)):
                pass
        return True
    return False


def measure(job: Job, out: Path, rounds: int, at_once: bool, patient_until: float) -> None:
    """Saves each contender's seconds a step and, where known, compile time, memory and trials.

    Other processes' compiling would disturb the timing, which waits for it until `patient_until`.
    With `at_once` the programs compile in threads, and the time that they take is not kept.
    """
    jax.config.update("jax_num_cpu_devices", 2)  # For the sharded step.
    compiling = FileLock(out / f"{job.label}.compiling")
    with device_lock(out):
        compiling.acquire()
    try:
        steps = _build(job)
        figures = _prepare(job, steps, at_once)
    finally:
        compiling.release()
    undisturbed = True
    if job.group != "arrays":
        log(f"{job.label}: compiled")
        with device_lock(out):
            undisturbed = _wait_for(list(out.glob("*.compiling")), patient_until)
            _time(steps, figures, rounds)
    device = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
    partial = out / f"{job.label}.partial"
    partial.write_text(
        json.dumps({"device": device, "undisturbed": undisturbed, "figures": figures})
    )
    partial.replace(partial.with_suffix(".json"))
    log(f"{job.label}: saved")
    jax.clear_caches()
