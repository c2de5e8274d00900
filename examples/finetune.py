"""Fine-tunes a Hugging Face BERT or GPT-2 on several sentence tasks, each with its own data set.

Give a CSV, TSV, JSON Lines or Parquet file of texts and labels for each task. With none, it makes
three tasks from the docstrings and error messages of Python's standard library.
"""

import collections
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fbls_jax as fb
from examples import training
from examples.data import docstrings, sentences
from examples.data.dataset import DataError
from examples.networks import encoder, hub
from examples.training import Run, plots

SIZES = {"steps": (100, 600), "batch_size": (8, 32), "length": (24, 48), "held_back": (300, 1000)}
Tasks = dict[str, sentences.Task]


def split_weights(args: Any, base: Any, tasks: Tasks) -> tuple[Any, Any]:
    """The parameters to train, and the frozen ones, which get no gradient and no state."""
    (key, *keys), heads = jax.random.split(jax.random.key(args.seed), 1 + len(tasks)), {}
    for k, (name, task) in zip(keys, tasks.items(), strict=True):
        shape = base["embeddings"]["words"].shape[1], len(task.classes)
        heads[name] = {"kernel": 0.02 * jax.random.normal(k, shape), "bias": jnp.zeros(shape[1])}
    if args.lora:
        return {"heads": heads, "adapters": encoder.init_adapters(key, base, args.lora)}, base
    if args.freeze is None:
        return {"heads": heads, **base}, {}
    lower, upper = base["layers"][: args.freeze], base["layers"][args.freeze :]
    return {"heads": heads, "layers": upper}, base | {"layers": lower}


def encode(model: hub.Encoder, params: Any, frozen: Any, tokens: jax.Array) -> jax.Array:
    layers = frozen.get("layers", []) + params.get("layers", [])
    return model.encode(frozen | params | {"layers": layers}, tokens, params.get("adapters"))


def train(args: Any, model: hub.Encoder, base: Any, tasks: Tasks, run: Run) -> Any:
    params, frozen = split_weights(args, base, tasks)
    params = jax.tree.map(jnp.copy, params)  # The step reuses its input's memory.
    features = jax.jit(functools.partial(encode, model))

    def logits(params: Any, name: str, z: Any) -> jax.Array:
        return z @ params["heads"][name]["kernel"] + params["heads"][name]["bias"]

    def loss_fn(params: Any, frozen: Any, batch: Any) -> dict[str, jax.Array]:
        """One pass over every task's sentences. The latent has a part for each task."""
        rows = encode(model, params, frozen, jnp.concatenate([x for x, _ in batch.values()]))
        z = fb.shared(dict(zip(batch, jnp.split(rows, len(batch)), strict=True)))
        loss = optax.softmax_cross_entropy_with_integer_labels
        return {t: loss(logits(params, t, z[t]), y).mean() for t, (_, y) in batch.items()}

    def score(params: Any, split: str) -> dict[str, float]:
        errors = {}
        for name, task in tasks.items():
            x, y = task.splits[split]
            padded = np.resize(x, (-(-len(x) // 50), 50, args.length))  # Whole batches.
            z = np.concatenate([features(params, frozen, rows) for rows in padded])[: len(x)]
            errors[f"error on {name}"] = np.mean(np.argmax(logits(params, name, z), -1) != y)
        return {"mean error": np.mean(list(errors.values())), **errors}

    def draw(rng: Any, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = rng.integers(len(x), size=args.batch_size)
        return x[rows], y[rows]

    schedule = optax.cosine_decay_schedule(1.0, args.steps)
    tx = run.baseline(len(tasks)) or fb.fbls(len(tasks), schedule)
    step = fb.make_step(loss_fn, tx)

    params, opt_state = run.resume(params, tx.init(params))
    for _ in run:
        rng = run.rng
        batch = {name: draw(rng, *task.splits["train"]) for name, task in tasks.items()}
        params, opt_state, losses = step(params, opt_state, frozen, batch)
        run.record(losses, score, params, opt_state)
    return params


def load(args: Any) -> tuple[hub.Encoder, Any, Tasks]:
    """Returns the architecture, its weights and the tasks, each named after its file."""
    names = [path.name.split(".")[0] for path in args.data]
    if len(set(names)) < len(names):
        names = list(map(str, args.data))
    if len(args.text or ()) > 2:
        raise DataError(f"--text names {len(args.text)} columns: give one, or two for a pair.")
    read = functools.partial(sentences.read, text=args.text or (), label=args.label)
    sets: Any = dict(zip(names, map(read, args.data), strict=True)) or docstrings.load()
    model, base = hub.load(args.model)
    model = model._replace(padding=-1)  # In some vocabularies 0 is a real token.
    if args.length > (most := len(base["embeddings"]["positions"])):
        raise DataError(f"--length is {args.length}, but {args.model} reads {most} tokens at most.")
    if (args.freeze or 0) >= (depth := len(base["layers"])):
        raise DataError(f"--freeze must leave one of the {depth} layers of {args.model} to train.")
    tasks, tokenizer = {}, hub.fetch(args.model, "tokenizer.json")
    for name, (texts, labels) in sets.items():
        tokens = sentences.tokenize(tokenizer, texts, args.length, model.padding)
        tasks[name] = sentences.make_task(name, tokens, labels, args.held_back)
        print(f"{name}: {dict(collections.Counter(labels.tolist()).most_common())}")
    return model, base, tasks


def main(argv: Sequence[str] | None = None) -> None:
    parser = training.make_parser("finetune", __doc__, **SIZES)
    parser.add_argument("--data", type=Path, nargs="+", default=[], help="a file for each task")
    parser.add_argument("--text", nargs="+", help="its column, or two for a pair")
    parser.add_argument("--label", help="its column. With no header, give both as places from 1")
    parser.add_argument("--model", default=hub.MINILM, help="a name on the hub, or a folder")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--freeze", type=training.whole, metavar="N", help="freeze the embeddings and N layers")
    add("--lora", type=training.count, metavar="RANK", help="train only adapters and the heads")
    args = training.parse(parser, argv)
    model, base, tasks = load(args)

    args.eval_every = args.eval_every or args.steps  # Scoring costs as much as many steps.
    rate = 1e-2 if args.lora else 4.6e-4 if args.freeze is None else 1e-3
    fit = functools.partial(train, args, model, base, tasks)
    params, runs = training.compare(fit, args, rate)
    training.report(runs)

    trained = {"params": params, "classes": {name: task.classes for name, task in tasks.items()}}
    (args.output / "trained.msgpack").write_bytes(flax.serialization.msgpack_serialize(trained))
    figure, panels = plots.make_figure(len(tasks))
    for axes, name in zip(panels, tasks, strict=True):
        plots.curves(axes, runs, f"loss/{name}", title=name, ylabel="Training loss")
    plots.save(figure, args.output / "finetune.png")


if __name__ == "__main__":
    training.run_main(main)
