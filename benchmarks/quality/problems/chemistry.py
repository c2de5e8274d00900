"""Molecules: their properties, their energies and forces, and their toxicity."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.quality.problems.supervised import Supervised, squares
from examples.data import ethanol, moleculenet, qm9
from examples.data.dataset import Arrays
from examples.networks.molecular import AtomSum, Potential, describe
from examples.networks.towers import Net, relu_layers


def properties(path: Path) -> Supervised:
    """QM9's molecules of up to 19 atoms. Scored by each target's mean absolute error."""
    train, *rest, spreads = qm9.load(path, train=20_000, held_back=4000, most_atoms=19)

    def described(*splits: Any) -> Arrays:
        chunks = (x for split in splits for x in np.split(split.inputs, len(split) // 1000))
        features = np.concatenate([describe(x) for x in chunks])
        return Arrays(features, np.concatenate([split.targets for split in splits]))

    def errors(outputs: list[jax.Array], y: jax.Array) -> jax.Array:
        return spreads * abs(outputs[0] - y).mean(0)

    model = AtomSum(len(qm9.TARGETS))
    return Supervised((described(train), described(*rest)), model, squares, 64, errors)


def _energy_and_forces(power: int, outputs: list[jax.Array], y: jax.Array) -> jax.Array:
    errors = abs(jnp.hstack(outputs) - y) ** power
    return jnp.stack([errors[:, 0].mean(), errors[:, 1:].mean()])


class Ethanol(Supervised):
    """The forces are the energy's derivative, so there is no split. Scored in meV and meV/Å."""

    has_encoder = False

    def __init__(self, folder: Path) -> None:
        splits, squared = ethanol.load(folder), functools.partial(_energy_and_forces, 2)
        super().__init__(splits, Potential(), squared, 32, functools.partial(_energy_and_forces, 1))

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return 1000 * super().scores(params, z, batch)

    def encode(self, params: Any, variables: Any, batch: Any, train: bool) -> tuple[Any, Any]:
        return None, {}

    def outputs(self, params: Any, z: Any, batch: Any) -> Any:
        return self.model.apply({"params": params}, batch[0])


def _labelled_losses(outputs: list[jax.Array], y: jax.Array) -> jax.Array:
    known = ~jnp.isnan(y)
    losses = optax.sigmoid_binary_cross_entropy(outputs[0], jnp.nan_to_num(y))
    return (known * losses).sum(0) / jnp.maximum(known.sum(0), 1)


def misordered(outputs: list[jax.Array], y: jax.Array) -> jax.Array:
    """1 − AUC, averaged over the assays that have both an active and an inactive molecule."""
    ranked = jnp.take_along_axis(y, outputs[0].argsort(0), axis=0)
    active, inactive = ranked == 1, ranked == 0
    pairs = active.sum(0) * inactive.sum(0)
    return ((inactive * active.cumsum(0)).sum(0) / pairs).mean(where=pairs > 0, keepdims=True)


def toxicity(path: Path) -> Supervised:
    """Each assay is a task, on the molecules that were measured in it."""
    splits = moleculenet.load(path)
    model = Net(relu_layers(128, 64), [splits[0].targets.shape[1:]])
    return Supervised(splits, model, _labelled_losses, 64, misordered)
