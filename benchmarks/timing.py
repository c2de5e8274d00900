"""The timer that the benchmarks share."""

import contextlib
import gc
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping

import jax


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """As in `timeit`. A full collection takes half a second, and would fall on one contender."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@without_gc()
def _seconds_per_call(fn: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        fn()
    jax.block_until_ready(fn())
    return (time.perf_counter() - start) / calls


def _calls_per_turn(fn: Callable[[], object], min_seconds: float, cycle: int) -> int:
    """A turn starts with cold caches, so unequal turns would favour the longer."""
    _seconds_per_call(fn, 1)  # Compiles it.
    calls = cycle
    while (seconds := _seconds_per_call(fn, calls)) * calls < min_seconds:
        calls *= 2
    return cycle * max(1, round(min_seconds / seconds / cycle))


def time_interleaved(
    fns: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 15,
    min_seconds: float = 0.02,
    summary: Callable[[list[float]], float] = statistics.median,
    cycles: Mapping[str, int] | None = None,
    pause_after: Collection[str] = (),
) -> dict[str, float]:
    """Returns the seconds per call of each function.

    The functions take turns in a shuffled order, so that the machine's load falls on all alike.
    Each is warmed up beforehand. A turn queues its calls, as a training loop does, and then waits
    for what the last one returned: JAX arrays, or anything else with `block_until_ready`.

    Args:
      fns: Functions of no arguments, by name.
      rounds: The number of turns that each function gets.
      min_seconds: A turn repeats a fast function for about this long.
      summary: Reduces a function's turns to one figure. A mean counts occasional slow calls.
      cycles: By name, a number of calls that each turn is a multiple of.
      pause_after: Functions whose threads go on spinning, and would slow the next turn.
    """
    calls = {}
    for name, fn in fns.items():
        calls[name] = _calls_per_turn(fn, min_seconds, (cycles or {}).get(name, 1))
        time.sleep(0.05 * (name in pause_after))
    samples: dict[str, list[float]] = {name: [] for name in fns}
    for turn in range(rounds):
        for name, fn in random.Random(turn).sample(list(fns.items()), len(fns)):
            samples[name].append(_seconds_per_call(fn, calls[name]))
            time.sleep(0.05 * (name in pause_after))
    return {name: summary(seconds) for name, seconds in samples.items()}
