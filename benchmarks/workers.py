"""Runs jobs in processes of their own, which compile at once and take turns on the device."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock


def share_gpu() -> None:
    """Makes JAX take GPU memory only as it needs it. Call it before any computation."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def device_lock(folder: Path) -> FileLock:
    """The lock to hold while timing. The system frees it if its holder dies."""
    return FileLock(folder / "device.lock")


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def surviving(name: str) -> Iterator[None]:
    """Reports an exception, and carries on after the block."""
    try:
        yield
    except Exception:
        log(f"{name} failed:\n{traceback.format_exc(limit=-4)}")


def _run(name: str, job: Callable[[], object]) -> None:
    with surviving(name):
        job()


def run_jobs(
    jobs: Mapping[str, Callable[[], object]], workers: int, deadline: float | None
) -> None:
    """Runs picklable jobs in order, `workers` at a time. One's failure does not stop the others.

    Those still running after `deadline` seconds are killed. One worker with no deadline stays in
    this process.
    """
    if workers == 1 and deadline is None:
        for name, job in jobs.items():
            _run(name, job)
        return
    end = time.monotonic() + (float("inf") if deadline is None else deadline)
    context, waiting = multiprocessing.get_context("spawn"), list(jobs.items())
    running: dict[Any, Any] = {}
    try:
        while (waiting or running) and time.monotonic() < end:
            while waiting and len(running) < workers:
                name, job = waiting.pop(0)
                process = context.Process(target=_run, args=(name, job), name=name)
                process.start()
                running[process.sentinel] = process
            for sentinel in multiprocessing.connection.wait(running, timeout=0.5):
                process = running.pop(sentinel)
                process.join()
                if process.exitcode:
                    log(f"{process.name} died with exit code {process.exitcode}")
    finally:
        for process in running.values():
            process.kill()
        for process in running.values():
            process.join()
    if unfinished := [process.name for process in running.values()] + [n for n, _ in waiting]:
        log(f"Unfinished at the deadline: {'; '.join(unfinished)}")
