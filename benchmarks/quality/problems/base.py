"""What the trainer needs of a problem."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax

from examples.data.dataset import DataError
from examples.networks.hub import MINILM


@dataclasses.dataclass(frozen=True)
class Sources:
    """Where the data and the pretrained model are. Only a problem that reads one needs it."""

    data: Path | None = None
    fashion: Path | None = None
    model: str = MINILM

    def folder(self, flag: Literal["data", "fashion"]) -> Path:
        if (path := getattr(self, flag)) is None:
            raise DataError(f"This problem reads files: give their folder with --{flag}")
        return path


class Setup(abc.ABC):
    """A network, its data and its losses. Every method is pure, and is compiled.

    Attributes:
      data: the arrays that `init` and `draw` read. They are arguments, so that no program holds a
        copy of them.
      validation, test: batches of one shape, over which `scores` is averaged.
      has_encoder: if not, the latent is `None` and every parameter is shared.
      precision: of the matrix products.
      penalties: the losses that are no tasks.
      epochs: the steps that each batch is used for.
    """

    num_tasks: int
    data: Any
    validation: Sequence[Any]
    test: Sequence[Any]
    has_encoder = True
    precision: str | None = None
    penalties: tuple[int, ...] = ()
    epochs = 1

    @abc.abstractmethod
    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        """Returns the parameters, and the variables that are not trained."""

    @abc.abstractmethod
    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        """Returns a training batch. `progress` goes from 0 to 1 over the run."""

    def encode(self, params: Any, variables: Any, batch: Any, train: bool) -> tuple[Any, Any]:
        """Returns the latent, and those of the variables that have changed."""
        return None, {}

    @abc.abstractmethod
    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        """Returns each task's loss."""

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        """Returns the positive figures that a run is judged by. Lower is better."""
        return self.losses(params, z, batch)


@dataclasses.dataclass(frozen=True)
class Problem:
    """An entry of the suite.

    Attributes:
      load: reads the data and builds the network.
      steps: the length of a run.
      rates: where the search for Adam's rate starts, and that for Muon's or, on a PDE, SOAP's.
      held_out: none of the library's constants was tuned on it.
      pde: its rivals balance the losses by their gradients' norms.
      decay: whether any method may follow a decaying schedule.
      weight_decay: of the rivals.
      long: it is cheap enough to run ten times as long.
      single_tasks: its tasks, if the weightings are judged against a network for each.
      two_terms: they are also judged against the best fixed ratio of its two losses.
      stops_early: a run is scored at its best checkpoint on validation data, and not at its end.
    """

    load: Callable[[Sources], Setup]
    steps: int
    rates: tuple[float, float]
    held_out: bool = False
    pde: bool = False
    decay: bool = True
    weight_decay: float = 0.0
    long: bool = False
    single_tasks: int = 0
    two_terms: bool = False
    stops_early: bool = False


class Unsplit(Setup):
    """The same as one function, with no latent marked."""

    has_encoder = False

    def __init__(self, inner: Setup) -> None:
        self.inner, self.num_tasks, self.data = inner, inner.num_tasks, inner.data
        self.validation, self.test = inner.validation, inner.test

    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        return self.inner.init(data, key)

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        return self.inner.draw(data, params, key, progress)

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return self.inner.losses(params, self.inner.encode(params, {}, batch, True)[0], batch)

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return self.inner.scores(params, self.inner.encode(params, {}, batch, False)[0], batch)
