"""The search for a rival's settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from examples.training.options import Options

_FURTHEST = 9  # Rates that a search may add to its first three.


def rate_at(index: int) -> float:
    """A grid with three rates a decade: ..., 0.001, 0.0022, 0.0046, 0.01, ..."""
    return float(f"{10 ** (index / 3):.2g}")


def index_of(rate: float) -> int:
    """The place on that grid nearest to `rate`."""
    return round(3 * math.log10(rate))


def best_rate(loss: Callable[[float], float], start: float) -> float:
    """Widens the grid from `start` until the best rate has a worse one on each side."""
    centre = index_of(start)
    losses = {index: loss(rate_at(index)) for index in (centre, centre - 1, centre + 1)}
    for _ in range(_FURTHEST):
        best = min(sorted(losses), key=losses.__getitem__)  # A tie goes to the lower rate.
        if not (unseen := {best - 1, best + 1} - set(losses)):
            break
        losses |= {index: loss(rate_at(index)) for index in unseen}
    return rate_at(min(sorted(losses), key=losses.__getitem__))


def tune(
    loss: Callable[[Options], float],
    start: Options,
    choices: Mapping[str, Sequence[Any]],
    rates: Sequence[float] | None = None,
) -> Options:
    """Picks the rate, among `rates` if given; then each field in `choices`; then the rate again.

    Each field starts at its first choice. It asks `loss` for some settings more than once.
    """

    def with_best_rate(options: Any) -> Options:
        def at(rate: float) -> float:
            return loss(options._replace(learning_rate=rate))

        rate = min(rates, key=at) if rates else best_rate(at, options.learning_rate)
        return options._replace(learning_rate=rate)

    options = with_best_rate(start._replace(**{field: x[0] for field, x in choices.items()}))
    for field, values in choices.items():
        options = min((options._replace(**{field: value}) for value in values), key=loss)
    return with_best_rate(options)
