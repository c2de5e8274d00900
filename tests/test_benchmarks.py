"""The benchmarks' networks, reference solutions and rivals, against independent answers."""

import functools
import json
import math
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import special

from benchmarks import muon, timing, workers
from benchmarks.quality import store
from benchmarks.quality.problems import SMALL
from benchmarks.quality.problems.base import Problem, Sources
from benchmarks.quality.problems.physics import Physics
from benchmarks.quality.soap import scale_by_soap
from examples.data import sentences
from examples.data.dataset import DataError
from examples.data.pdes import EQUATIONS
from examples.networks import encoder, hub
from examples.networks.resnet import ResNet18

POINTS = np.random.default_rng(0).random((64, 2))


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("name", ["helmholtz", "wave", "kovasznay"])
def test_a_closed_form_solution_has_no_loss(name):
    equation = EQUATIONS[name]
    with jax.enable_x64():
        losses = jax.jit(functools.partial(equation.losses, equation.solution))(POINTS)
    assert max(map(float, losses.values())) < 1e-20


def _cole_hopf(t, x):
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    angle = np.pi * (x - np.sqrt(0.2 * t) * nodes[:, None])
    density = weights[:, None] * np.exp(-np.cos(angle) / (0.1 * np.pi))
    return -(np.sin(angle) * density).sum(0) / density.sum(0)


@pytest.mark.parametrize(
    ("name", "oracle", "tolerance"),
    [
        ("heat", lambda t, x: np.exp(-0.2 * np.pi**2 * t) * np.sin(2 * np.pi * x), 2e-6),
        ("burgers", _cole_hopf, 2e-6),
    ],
)
def test_a_numerical_solution_matches_another_method(name, oracle, tolerance):
    at = EQUATIONS[name].place(POINTS)
    np.testing.assert_allclose(EQUATIONS[name].solution(*at), oracle(*at), atol=tolerance)


def _soap(grads, b1, b2, period):
    """The authors' algorithm for one matrix, which keeps the momentum in the eigenbases."""
    first, *rest = grads
    left, right = (1 - b2) * first @ first.T, (1 - b2) * first.T @ first
    q_left, q_right = (np.linalg.eigh(side)[1][:, ::-1] for side in (left, right))
    mean, square = np.zeros((2, *first.shape))
    for step, g in enumerate(rest, 1):
        mean = b1 * mean + (1 - b1) * q_left.T @ g @ q_right
        square = b2 * square + (1 - b2) * (q_left.T @ g @ q_right) ** 2
        size = math.sqrt(1 - b2**step) / (1 - b1**step)
        yield size * q_left @ (mean / (np.sqrt(square) + 1e-8)) @ q_right.T
        left, right = b2 * left + (1 - b2) * g @ g.T, b2 * right + (1 - b2) * g.T @ g
        if step % period == 0:
            mean = q_left @ mean @ q_right.T
            rows = np.argsort(-np.diag(q_left.T @ left @ q_left))
            columns = np.argsort(-np.diag(q_right.T @ right @ q_right))
            q_left = np.linalg.qr(left @ q_left[:, rows])[0]
            q_right = np.linalg.qr(right @ q_right[:, columns])[0]
            mean, square = q_left.T @ mean @ q_right, square[rows][:, columns]


def test_soap_follows_the_published_algorithm():
    grads = np.random.default_rng(0).normal(size=(9, 3, 4))
    tx = scale_by_soap(0.9, 0.8, period=3)
    state, update = tx.init(jnp.zeros((3, 4))), jax.jit(tx.update)
    for g, expected in zip(grads, [0 * grads[0], *_soap(grads, 0.9, 0.8, 3)], strict=True):
        direction, state = update(g, state)
        np.testing.assert_allclose(direction, expected, atol=1e-3)


def _save_bert(folder, width=8):
    rng, shapes = np.random.default_rng(0), {}
    for name, rows in (("word", 11), ("position", 6), ("token_type", 2)):
        shapes[f"embeddings.{name}_embeddings.weight"] = (rows, width)
    layer = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
    layer |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
    layer |= {"intermediate.dense": (12, width), "output.dense": (width, 12)}
    layer |= {"output.LayerNorm": (width,)}
    parts = {f"encoder.layer.0.{name}": shape for name, shape in layer.items()}
    for name, shape in {"embeddings.LayerNorm": (width,), **parts}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    weights = {name: rng.normal(0, 0.5, shape).astype("f") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "bert", "hidden_act": "gelu", "hidden_size": width}
    config |= {"num_attention_heads": 2, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return {name.removeprefix("encoder.layer.0."): array for name, array in weights.items()}


def _bert(w, ids):
    """One sentence, with no padding."""

    def dense(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1)[:, None]) / x.std(1)[:, None]
        return x * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    rows = {"word": ids, "position": np.arange(len(ids)), "token_type": 0}
    x = norm("embeddings", sum(w[f"embeddings.{k}_embeddings.weight"][i] for k, i in rows.items()))
    qkv = [np.hsplit(dense(f"attention.self.{n}", x), 2) for n in ("query", "key", "value")]
    mixed = np.hstack([special.softmax(q @ k.T / 2, 1) @ v for q, k, v in zip(*qkv, strict=True)])
    x = norm("attention.output", x + dense("attention.output.dense", mixed))
    hidden = dense("intermediate.dense", x)
    return norm("output", x + dense("output.dense", hidden * special.ndtr(hidden))).mean(0)


def test_bert_reads_a_folder_ignores_padding_and_starts_lora_unchanged(tmp_path):
    weights = _save_bert(tmp_path)
    model, params = hub.load(tmp_path)
    tokens = np.array([[3, 7, 1, 0, 0], [2, 2, 9, 10, 4]])
    expected = [_bert(weights, row[row > 0]) for row in tokens]
    for adapters in (None, encoder.init_adapters(jax.random.key(0), params, 2)):
        z = jax.jit(model.encode)(params, tokens, adapters)
        np.testing.assert_allclose(z, expected, atol=1e-4)


def test_gpt2_is_read_as_hugging_face_saves_it_and_other_models_are_refused(tmp_path):
    shapes = {"wte.weight": (11, 8), "wpe.weight": (6, 8)}
    parts = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "ln_1": (8,), "ln_2": (8,)}
    parts |= {"mlp.c_fc": (8, 12), "mlp.c_proj": (12, 8)}
    for name, shape in {"ln_f": (8,), **{f"h.0.{k}": s for k, s in parts.items()}}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    w = {name: rng.normal(0, 0.5, shape).astype("f") for name, shape in shapes.items()}
    save_file({f"transformer.{k}": x for k, x in w.items()}, tmp_path / "model.safetensors")
    config = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def dense(name, x):
        return x @ w[f"h.0.{name}.weight"] + w[f"h.0.{name}.bias"]

    def norm(name, x):
        return (x - x.mean(1)[:, None]) / x.std(1)[:, None] * w[f"{name}.weight"] + w[
            f"{name}.bias"
        ]

    x = w["wte.weight"][[3, 0, 9]] + w["wpe.weight"][:3]
    heads = np.hsplit(dense("attn.c_attn", norm("h.0.ln_1", x)), 6)
    future = np.triu(np.full((3, 3), -np.inf), 1)
    mixed = [special.softmax(q @ k.T / 2 + future, 1) @ v for q, k, v in (heads[::2], heads[1::2])]
    x = x + dense("attn.c_proj", np.hstack(mixed))
    h = dense("mlp.c_fc", norm("h.0.ln_2", x))
    x = x + dense("mlp.c_proj", h / 2 * (1 + np.tanh(0.797885 * (h + 0.044715 * h**3))))
    model, params = hub.load(tmp_path)
    z = jax.jit(model.encode)(params, np.array([[3, 0, 9, -1, -1]]))
    np.testing.assert_allclose(z[0], norm("ln_f", x).mean(0), atol=1e-4)

    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "llama"}))
    with pytest.raises(DataError, match="model_type is 'llama'"):
        hub.load(tmp_path)


def test_sentences_lose_their_duplicates_and_a_bad_label_is_named(tmp_path):
    path = tmp_path / "set.tsv"
    path.write_text("1\tgood\n0\tbad\n1\tgood\n")
    texts, labels = sentences.read(path, ["2"], "1")
    assert (texts, labels.tolist()) == (["good", "bad"], [1, 0])
    path.write_text("label\ttext\n")
    with pytest.raises(DataError, match="label"):
        sentences.read(path)


def test_the_byte_transformer_is_causal_and_the_same_when_scanned():
    nnx = pytest.importorskip("flax.nnx", exc_type=Exception)
    from examples.networks.byte_transformer import ByteTransformer

    @functools.partial(jax.jit, static_argnums=1)
    def run(window, scan):
        model = ByteTransformer(16, 2, 6, tied=True, scan=scan, rngs=nnx.Rngs(0))
        z = model.encode(window[:, :6])
        return z.astype(jnp.float32), model.losses(z, window)

    window = np.stack([np.arange(10), [0, 1, 2, *range(50, 57)]])
    (z, losses), (scanned, _) = run(window, False), run(window, True)
    np.testing.assert_allclose(z[0, :3], z[1, :3], atol=1e-5)
    np.testing.assert_allclose(z, scanned, atol=0.05)
    np.testing.assert_allclose(losses, np.full(4, np.log(256)), rtol=0.03)


def test_muon_takes_inner_kernels_and_a_bfloat16_resnet_keeps_float32_parameters():
    model = ResNet18(2, 2, jnp.bfloat16)
    logits, variables = jax.eval_shape(
        model.init_with_output, jax.random.key(0), np.ones((1, 8, 8, 3))
    )
    assert {leaf.dtype for leaf in jax.tree.leaves((logits, variables))} == {np.dtype("float32")}
    numbers = muon.dimension_numbers(variables["params"])
    assert numbers["trunk"]["Conv_1"]["kernel"] == ((0, 1, 2), -1)
    assert numbers["towers"]["Dense_0"] == {"kernel": (-2, -1), "bias": None}
    assert numbers["towers"]["Dense_1"]["kernel"] is None


@pytest.mark.parametrize("name", ["q_learning", "embedding", "conflict"])
def test_a_problem_gives_a_finite_loss_for_each_task(name):
    setup = SMALL[name].load(Sources())

    @jax.jit
    def losses(data, key):
        params, variables = setup.init(data, key)
        batch = setup.draw(data, params, key, 0.0)
        return setup.losses(params, setup.encode(params, variables, batch, True)[0], batch)

    assert np.isfinite(losses(setup.data, jax.random.key(0))).sum() == setup.num_tasks


def test_a_problem_that_reads_files_names_its_flag():
    with pytest.raises(DataError, match="--fashion"):
        SMALL["garments"].load(Sources())


def test_the_search_for_a_rate_walks_to_the_best_and_away_from_divergence():
    assert store.best_rate(lambda rate: math.log(rate / 0.1) ** 2, 1e-3) == 0.1
    assert store.best_rate(lambda rate: -rate if rate < 2e-3 else math.inf, 0.1) == 1e-3


def test_tuning_is_saved_and_is_not_repeated(tmp_path, monkeypatch):
    problem = Problem(lambda _: Physics(EQUATIONS["helmholtz"], 4, 1, 8), 4, (0.01, 0.01), pde=True)
    monkeypatch.setitem(SMALL, "tiny", problem)
    runs, adam = store.Store("tiny", tmp_path), store.Entry("adam")
    with pytest.raises(store.Missing):
        runs.result(adam)
    runs.complete(adam)
    monkeypatch.setattr(store, "Trainer", None)
    runs.complete(adam)
    assert 0 < runs.result(adam).score < math.inf


def test_a_job_that_dies_or_overruns_does_not_stop_the_others(tmp_path, capfd):
    jobs = {
        "slow": functools.partial(time.sleep, 60),
        "dies": functools.partial(os._exit, 3),
        "works": (tmp_path / "done").touch,
    }
    workers.run_jobs(jobs, workers=3, deadline=3)
    assert (tmp_path / "done").exists()
    assert "deadline: slow" in capfd.readouterr().err


def test_a_timed_turn_queues_whole_cycles_and_then_waits():
    events = []

    class Pending:
        def block_until_ready(self):
            events.append("|")

    def call():
        events.append("x")
        return Pending()

    timing.time_interleaved({"f": call}, rounds=2, min_seconds=0, cycles={"f": 4})
    assert "".join(events).endswith("|xxxx|xxxx|")
