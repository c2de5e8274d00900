"""A pretrained encoder on sentence tasks, each with its own data set."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.quality.problems.base import Setup, Sources
from benchmarks.quality.problems.supervised import cross_entropy
from examples.data import sentences
from examples.networks import encoder, hub

_GPT2 = "distilbert/distilgpt2"


class Sentences(Setup):
    """Scored by the mean of the tasks' errors. With `lora`, the base is not among the parameters.

    Each task has `batch` sentences a step, of `length` tokens, and `held_back` sentences each for
    validation and test. With `gpt2`, the first two layers of distilgpt2 learn two of the tasks.
    """

    def __init__(
        self,
        sources: Sources,
        batch: int,
        length: int,
        held_back: int,
        lora: bool,
        gpt2: bool = False,
    ) -> None:
        name, tasks = (_GPT2, sentences.TASKS[1:]) if gpt2 else (sources.model, sentences.TASKS)
        folder, tokenizer = sources.folder("data") / "sentences", hub.fetch(name, "tokenizer.json")
        self.model, base = hub.load(name)
        sets = [
            sentences.load(folder / f"{task}.tsv.gz", tokenizer, length, self.model.padding)
            for task in tasks
        ]
        base["layers"], self.num_tasks = base["layers"][: 2 if gpt2 else None], len(tasks)
        self.batch, self.lora = batch, lora
        self.classes = [int(each.targets.max()) + 1 for each in sets]
        self.data = base, [each.take(np.arange(2 * held_back, len(each))) for each in sets]
        self.validation, self.test = (
            [[each.take(rows) for each in sets] for rows in half]
            for half in np.arange(2 * held_back).reshape(2, -1, 100)
        )

    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        base, (key, *keys) = data[0], jax.random.split(key, 1 + self.num_tasks)
        outputs = [
            {"kernel": 0.02 * jax.random.normal(k, (self.model.width, n)), "bias": jnp.zeros(n)}
            for k, n in zip(keys, self.classes, strict=True)
        ]
        if self.lora:
            return {"adapters": encoder.init_adapters(key, base), "outputs": outputs}, {
                "base": base
            }
        return {"base": base, "outputs": outputs}, {}

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        def take(key: jax.Array, tokens: jax.Array, labels: jax.Array) -> Any:
            rows = jax.random.randint(key, (self.batch,), 0, len(tokens))
            return tokens[rows], labels[rows]

        keys = jax.random.split(key, self.num_tasks)
        return [take(k, *each) for k, each in zip(keys, data[1], strict=True)]

    def encode(self, params: Any, variables: Any, batch: Any, train: bool) -> tuple[Any, Any]:
        tokens, weights = jnp.concatenate([tokens for tokens, _ in batch]), params | variables
        return self.model.encode(weights["base"], tokens, weights.get("adapters")), {}

    def _logits(self, params: Any, z: jax.Array, batch: Any) -> list[tuple[jax.Array, jax.Array]]:
        tasks = zip(jnp.split(z, self.num_tasks), params["outputs"], batch, strict=True)
        return [(rows @ head["kernel"] + head["bias"], y) for rows, head, (_, y) in tasks]

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return jnp.stack([cross_entropy(*pair).mean() for pair in self._logits(params, z, batch)])

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        wrong = [logits.argmax(-1) != y for logits, y in self._logits(params, z, batch)]
        return jnp.concatenate(wrong).mean(keepdims=True)
