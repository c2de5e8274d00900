"""The problems, roughly from the cheapest: `SMALL` for two cores, and `LARGE` for a GPU."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.quality.problems import chemistry, datasets
from benchmarks.quality.problems.adversarial import Domains
from benchmarks.quality.problems.base import Problem, Sources, Unsplit
from benchmarks.quality.problems.images import Cifar
from benchmarks.quality.problems.language import Bytes
from benchmarks.quality.problems.physics import Physics
from benchmarks.quality.problems.policy import PPO
from benchmarks.quality.problems.pretrained import Sentences
from benchmarks.quality.problems.reinforcement import QLearning
from benchmarks.quality.problems.sines import Picture
from benchmarks.quality.problems.supervised import (
    Supervised,
    binary,
    class_and_image,
    classes,
    squares,
)
from benchmarks.quality.problems.transfer import Transfer
from examples.data import census, periodic, sarcos
from examples.data.dataset import Arrays
from examples.data.pdes import EQUATIONS
from examples.networks.lenet import LeNet
from examples.networks.towers import Lookup, Net, Regularized
from examples.networks.towers import relu_layers as relu
from examples.networks.towers import tanh_layers as tanh
from examples.networks.transformer import Transformer


def _supervised(
    load: Callable[[Sources], Sequence[Arrays]],
    model: Any,
    losses_fn: Any,
    batch: int,
    steps: int,
    rate: float,
    scores_fn: Any = None,
    **options: Any,
) -> Problem:
    return Problem(
        lambda s: Supervised(load(s), model, losses_fn, batch, scores_fn),
        steps,
        (rate, rate),
        **options,
    )


def _pde(
    name: str, width: int, depth: int, batch: int, steps: int, rate: float, **options: Any
) -> Problem:
    def load(sources: Sources) -> Physics:
        if name in EQUATIONS:
            return Physics(EQUATIONS[name], width, depth, batch)
        return Physics(periodic.load(sources.folder("data") / "pde", name), width, depth, batch, 1)

    return Problem(load, steps, (rate, rate), pde=True, **options)


def _toxicity(name: str, **options: Any) -> Problem:
    return Problem(
        lambda s: chemistry.toxicity(s.folder("data") / "moleculenet" / f"{name}.csv.gz"),
        600,
        (1e-3, 1e-3),
        **options,
    )


def _bytes(
    shape: tuple[int, int, int, int], steps: int, rates: tuple[float, float], **variant: bool
) -> Problem:
    """`shape` is the width, depth, context and batch."""
    held_out = variant.pop("held_out", False)
    return Problem(lambda _: Bytes(*shape, **variant), steps, rates, held_out)


def _sentences(
    sizes: tuple[int, int, int], steps: int, lora: bool = False, gpt2: bool = False
) -> Problem:
    """`sizes` is the batch, the length and the number held back."""
    rate = 4.6e-3 if lora else 1e-3 if gpt2 else 2.2e-4
    return Problem(
        lambda s: Sentences(s, *sizes, lora, gpt2), steps, (rate, rate), weight_decay=0.01
    )


def _unsplit(problem: Problem) -> Problem:
    return dataclasses.replace(problem, load=lambda sources: Unsplit(problem.load(sources)))


def _few_digits(size: int, redrawn: float, **options: Any) -> Problem:
    return _supervised(
        lambda s: datasets.few_digits(s.folder("data") / "mnist", size, redrawn),
        Net(relu(64, 64), [(10,), (4,)]),
        classes,
        64,
        3000,
        1e-3,
        **options,
    )


def _resnet(width: int, batch: int, steps: int, rates: tuple[float, float]) -> Problem:
    return Problem(lambda s: Cifar(s.folder("data") / "cifar-10", width, batch), steps, rates)


def _embedding(rows: int, width: int, batch: int, steps: int) -> Problem:
    model = Net(Lookup(rows, width), [(3,)])
    return _supervised(
        lambda _: datasets.clicks(rows, batch * steps),
        model,
        binary,
        batch,
        steps,
        0.01,
        held_out=True,
    )


def _digits(sources: Sources) -> Sequence[Arrays]:
    return datasets.overlaid(sources.folder("data") / "mnist")


def _variants(shape: tuple[int, int, int, int]) -> dict[str, Problem]:
    return {
        "bytes_lecun": _bytes(shape, 1000, (4.6e-3, 0.01), lecun=True),
        "bytes_tied": _bytes(shape, 1000, (2.2e-3, 4.6e-3), tied=True, held_out=True),
        "bytes_scan": _bytes(shape, 1000, (2.2e-3, 4.6e-3), scan=True),
    }


_SMALL_BYTES = (128, 4, 64, 16)
_BYTES_128 = _bytes(_SMALL_BYTES, 1000, (1e-3, 4.6e-3))
_GPT2 = _sentences((8, 24, 500), 100, gpt2=True)
_SINES = Problem(lambda s: Picture(s.folder("data") / "cifar-10"), 1000, (1e-3, 1e-3))

SMALL = {
    "sarcos": _supervised(
        lambda s: sarcos.load(s.folder("data") / "sarcos_test.csv.gz"),
        Net(relu(64, 64), [(7,)]),
        squares,
        64,
        2000,
        0.01,
        long=True,
    ),
    "small_batch": _supervised(
        lambda _: datasets.teacher(np.full(20, 0.05)),
        Net(tanh(64, 64), [(20,)]),
        squares,
        16,
        4000,
        0.022,
    ),
    "conflict": _supervised(
        lambda _: datasets.conflicting(), Net(tanh(64, 32), [(1,)]), squares, 64, 2000, 0.022
    ),
    "q_learning": Problem(lambda _: QLearning(), 4000, (4.6e-4, 4.6e-4), decay=False),
    "ppo": Problem(lambda _: PPO(), 1600, (4.6e-3, 4.6e-3)),
    "adversarial": Problem(lambda s: Domains(s.folder("data")), 2000, (2.2e-3, 2.2e-3)),
    "sines": _SINES,
    "sines_unsplit": _unsplit(_SINES),
    "noisy_labels": _few_digits(2000, 0.2),
    "small_data": _few_digits(500, 0),
    "noisy_labels_stopped": _few_digits(2000, 0.2, stops_early=True),
    "small_data_stopped": _few_digits(500, 0, stops_early=True),
    "census": _supervised(
        lambda s: census.load(s.folder("data") / "census-income.test.xz"),
        Net(relu(32, 32), [(16, 1)] * 2),
        binary,
        1024,
        300,
        0.01,
    ),
    "garments": _supervised(
        lambda s: datasets.overlaid(s.folder("fashion")),
        Net(relu(64, 64), [(32, 10)] * 2),
        classes,
        32,
        4000,
        4.6e-3,
        long=True,
    ),
    "mixed": _supervised(
        lambda s: datasets.top_half(s.folder("fashion")),
        Net(relu(64, 64), [(10,), (98,)]),
        class_and_image,
        8,
        8000,
        2.2e-3,
    ),
    "one_vs_rest": _supervised(
        lambda s: datasets.one_against_rest(s.folder("data") / "mnist"),
        Net(relu(64, 32), [(10,)]),
        binary,
        16,
        15000,
        4.6e-3,
    ),
    "multimnist": _supervised(_digits, LeNet(), classes, 64, 500, 0.01),
    "transformer": _supervised(
        lambda _: datasets.sequences(),
        Net(Transformer(8, 32, 2), [(8,)] * 3),
        classes,
        32,
        1000,
        4.6e-3,
    ),
    "burgers": _pde("burgers", 32, 3, 64, 3000, 0.022, long=True),
    "heat": _pde("heat", 32, 3, 128, 2000, 0.022),
    "helmholtz": _pde("helmholtz", 48, 3, 128, 3000, 0.01),
    "wave": _pde("wave", 48, 3, 128, 3000, 0.01),
    "tox21": _toxicity("tox21"),
    "toxcast": _toxicity("toxcast", held_out=True),
    "ethanol": Problem(
        lambda s: chemistry.Ethanol(s.folder("data") / "ethanol"),
        4000,
        (0.01, 0.01),
        two_terms=True,
    ),
    "qm9": Problem(
        lambda s: chemistry.properties(s.folder("data") / "qm9.npz"),
        3000,
        (2.2e-3, 2.2e-3),
        single_tasks=11,
    ),
    "allen_cahn_64": _pde("allen_cahn", 64, 4, 256, 2000, 0.01),
    "kdv_64": _pde("kdv", 64, 4, 256, 2000, 0.01, held_out=True),
    "allen_cahn_128": _pde("allen_cahn", 128, 4, 256, 1000, 4.6e-3),
    "allen_cahn_256": _pde("allen_cahn", 256, 4, 256, 1000, 4.6e-3),
    "allen_cahn_384": _pde("allen_cahn", 384, 4, 256, 1000, 4.6e-3),
    "kdv_256": _pde("kdv", 256, 4, 256, 1000, 4.6e-3, held_out=True),
    "bytes_32": _bytes((32, 2, 32, 16), 1000, (0.01, 0.01)),
    "bytes_64": _bytes((64, 3, 32, 16), 1000, (4.6e-3, 0.01)),
    "batchnorm": _supervised(
        _digits, Net(Regularized((64, 64)), [(10,)] * 2), classes, 128, 1500, 0.022, held_out=True
    ),
    "mixed_digits": _supervised(
        lambda s: datasets.top_half(s.folder("data") / "mnist"),
        Net(tanh(64, 64), [(10,), (98,)]),
        class_and_image,
        256,
        800,
        0.01,
        held_out=True,
    ),
    "kovasznay": _pde("kovasznay", 32, 3, 128, 3000, 0.022, held_out=True),
    "embedding": _embedding(65_536, 16, 256, 1000),
    **_variants((64, 3, 32, 16)),
    "bytes_128": _BYTES_128,
    "resnet": _resnet(8, 32, 600, (0.01, 0.01)),
    "resnet_pretrained": Problem(
        lambda s: Transfer(s.folder("data") / "cifar-10"), 100, (4.6e-4, 4.6e-4), weight_decay=0.01
    ),
    "gpt2_lora": _sentences((8, 24, 500), 100, lora=True, gpt2=True),
    "gpt2": _GPT2,
    "gpt2_unsplit": _unsplit(_GPT2),
    "minilm_lora": _sentences((8, 32, 500), 150, lora=True),
    "minilm": _sentences((8, 32, 500), 150),
    "minilm_large_batch": _sentences((32, 32, 500), 100),
}

LARGE = {
    "bytes_128": _BYTES_128,
    **_variants(_SMALL_BYTES),
    "embedding": _embedding(1_048_576, 32, 4096, 1000),
    "helmholtz": _pde("helmholtz", 128, 4, 1024, 6000, 4.6e-3),
    "wave": _pde("wave", 128, 4, 1024, 6000, 4.6e-3),
    "kovasznay": _pde("kovasznay", 128, 4, 1024, 6000, 4.6e-3, held_out=True),
    "minilm_lora": _sentences((32, 48, 1000), 600, lora=True),
    "minilm": _sentences((32, 48, 1000), 600),
    "resnet": _resnet(64, 128, 2000, (2.2e-3, 4.6e-3)),
    "bytes_384": _bytes((384, 6, 256, 32), 1500, (2.2e-3, 2.2e-3)),
    "bytes_768": _bytes((768, 12, 256, 32), 800, (4.6e-4, 1e-3), held_out=True),
}
