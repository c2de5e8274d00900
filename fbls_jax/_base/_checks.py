"""Argument checks whose errors name the argument, its value and the remedy."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax


def check_range(
    name: str,
    value: Any,
    low: float,
    high: float = math.inf,
    *,
    open_low: bool = False,
    open_high: bool = False,
) -> None:
    """Requires a finite number in the interval. A traced value cannot be read, and passes."""
    if isinstance(value, jax.core.Tracer):
        return
    open_high = open_high or high == math.inf
    try:
        valid = (low < value if open_low else low <= value) and (
            value < high if open_high else value <= high
        )
    except TypeError, ValueError:
        valid = False
    if not valid:
        interval = f"{'(' if open_low else '['}{low}, {high}{')' if open_high else ']'}"
        raise ValueError(f"{name}={value!r} is out of range: pass a number in {interval}.")


def check_count(name: str, value: Any) -> None:
    """Requires a positive Python integer."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(
            f"{name}={value!r} is not a positive integer: pass a Python int of at least 1. "
            f"Under optax.inject_hyperparams, list {name!r} in static_args."
        )


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Requires one of `choices`."""
    if value not in choices:
        raise ValueError(
            f"{name}={value!r} is not an option: pass one of {', '.join(map(repr, choices))}."
        )
