"""The examples that have their own loss functions, at a tiny size, and what they share."""

import argparse
import functools
import gzip
import json
import lzma
import math

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import fbls_jax as fb
from examples import finetune, pinn, reinforcement, training
from examples.data import mdps, sentences, text
from examples.data.dataset import DataError
from examples.networks import encoder, hub
from examples.training import Options, Run
from examples.training.options import on_the_sum
from examples.training.runs import RunError
from examples.training.tuning import tune
from tests.test_benchmarks import _save_bert

WORDS = ["good", "bad", "cat", "dog", "a", "b", "c", "d"]


def run(example, folder, flags, *more):
    """Returns what each optimiser recorded, with `fbls` last."""
    example.main([*flags.split(), *map(str, more), "--output", str(folder)])
    assert [plot.read_bytes()[:4] for plot in folder.glob("*.png")] == [b"\x89PNG"] * 2
    tests = [*folder.glob("*/test.csv"), folder / "test.csv"]
    return [{"test": pd.read_csv(path).iloc[0].to_dict()} for path in tests]


def assert_resumes_exactly(example, folder, flags, monkeypatch):
    """Repeats the run in `folder`, with an interruption after its first checkpoint."""
    save, again = training.runs.save, folder.with_name(f"{folder.name} again")

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training.runs, "save", save_and_stop)
        run(example, again, flags)
    run(example, again, flags)
    assert (again / "steps.csv").read_text() == (folder / "steps.csv").read_text()


@pytest.fixture
def adam_direction(monkeypatch):
    """For networks of many shapes, whose preconditioners are most of the compile time."""
    monkeypatch.setattr(fb, "fbls", functools.partial(fb.fbls, optimizer=optax.scale_by_adam()))


def test_multi_token_learns_a_periodic_text_with_both_optimisers(
    tmp_path, adam_direction, monkeypatch
):
    pytest.importorskip("flax.nnx", exc_type=Exception)
    from examples import multi_token

    (tmp_path / "text.txt").write_text("abcdefg" * 100)
    flags = "--steps 200 --width 16 --depth 1 --context 4 --tokens 2 --eval-every 100"
    flags += f" --data {tmp_path / 'text.txt'}"
    adam, fbls = run(multi_token, tmp_path / "out", flags, "--adam-rate", 0.02)
    flags += " --optimizer adam --learning-rate 0.02"
    assert_resumes_exactly(multi_token, tmp_path / "out/adam-0.02", flags, monkeypatch)
    for record in adam, fbls:  # Knowing only how common each byte is gives log 7.
        assert max(record["test"].values()) < math.log(7) / 2


def test_pinn_finds_the_viscosity(tmp_path, capsys):
    (fbls,) = run(
        pinn, tmp_path, "--steps 600 --width 16 --depth 2 --batch-size 64 --eval-every 600"
    )
    assert fbls["test"]["relative error"] < 0.1
    assert fbls["test"]["viscosity"] == pytest.approx(0.05, rel=0.3)
    assert "0.05 in truth" in capsys.readouterr().out


def test_reinforcement_learns_to_play(tmp_path):
    flags = "--steps 1000 --tasks 2 --states 6 --width 16 --batch-size 32 --eval-every 1000"
    (fbls,) = run(reinforcement, tmp_path, flags)
    world = mdps.random_world(2, 6)
    constant = max(world.returns(np.full((2, 6), action)).mean() for action in range(4))
    assert fbls["test"]["return"] > constant and fbls["test"]["regret"] < 0.1


def test_reinforcement_resumes_with_its_replay_buffer(tmp_path, monkeypatch):
    flags = "--steps 30 --eval-every 15 --tasks 2 --states 6 --width 4 --optimizer adam"
    run(reinforcement, tmp_path / "out", flags)
    assert_resumes_exactly(reinforcement, tmp_path / "out", flags, monkeypatch)


def test_returns_are_those_of_play():
    world, rng = mdps.random_world(2, 6), np.random.default_rng(0)
    policy, task = world.action_values().argmax(-1), np.arange(20_000) % 2
    state, total = rng.integers(6, size=len(task)), 0
    for t in range(40):
        reward, state = world.step(rng, task, state, policy[task, state])
        total += mdps.DISCOUNT**t * reward
    for returns in world.returns(policy), world.returns():
        np.testing.assert_allclose(total.reshape(-1, 2).mean(0), returns, atol=0.03)


@pytest.fixture
def model(tmp_path):
    """A one-layer BERT whose opening token is 0, as in the multilingual MiniLM."""
    _save_bert(tmp_path)
    vocabulary = {word: i for i, word in enumerate(["[CLS]", "[SEP]", "[UNK]", *WORDS])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 1], "cls": ["[CLS]", 0]},
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path


@pytest.fixture
def files(tmp_path):
    """In each task one word gives the label away."""
    paths = tmp_path / "mood.csv", tmp_path / "$pets_$.tsv"
    for path, cues, separator in zip(paths, (WORDS[:2], WORDS[2:4]), ",\t", strict=True):
        rows = [(f"{cue} {a} {b}", cue.upper()) for cue in cues for a in "abcd" for b in "abcd"]
        pd.DataFrame(rows, columns=["text", "label"]).to_csv(path, sep=separator)
    return paths


def test_finetuning_learns_users_files_and_saves_the_weights(
    tmp_path, model, files, adam_direction
):
    flags = "--steps 150 --length 6 --freeze 0 --model"
    (fbls,) = run(finetune, tmp_path / "out", flags, model, "--data", *files)
    assert fbls["test"] == {"mean error": 0, "error on mood": 0, "error on $pets_$": 0}
    saved = flax.serialization.msgpack_restore((tmp_path / "out/trained.msgpack").read_bytes())
    assert saved["classes"] == {"mood": ["bad", "good"], "$pets_$": ["cat", "dog"]}
    assert set(saved["params"]) == {"heads", "layers"}


@pytest.mark.parametrize(
    ("freeze", "lora", "trained"),
    [(None, None, {"embeddings", "layers"}), (1, None, {"layers"}), (None, 2, {"adapters"})],
)
def test_each_way_to_finetune_starts_as_the_pretrained_model(model, freeze, lora, trained):
    network, base = hub.load(model)
    base["layers"].append(jax.tree.map(np.negative, base["layers"][0]))
    args = argparse.Namespace(freeze=freeze, lora=lora, seed=0)
    params, frozen = finetune.split_weights(args, base, {})
    assert set(params) == {"heads", *trained}
    tokens = np.array([[3, 7, 1]])
    z = jax.jit(finetune.encode, static_argnums=0)(network, params, frozen, tokens)
    np.testing.assert_allclose(z, jax.jit(network.encode)(base, tokens), atol=1e-6)


def test_tokens_are_cut_and_padded(model):
    tokens = sentences.tokenize(model / "tokenizer.json", ["cat", "a b c d"], 4, padding=-1)
    assert tokens.tolist() == [[0, 5, 1, -1], [0, 7, 8, 1]]
    (pair,) = sentences.tokenize(model / "tokenizer.json", [("a b c d", "cat")], 6)
    assert pair.tolist() == [0, 7, 8, 1, encoder.SECOND + 5, encoder.SECOND + 1]


@pytest.mark.parametrize(
    ("name", "contents", "flags", "cause"),
    [
        ("config.json", '{"model_type": "roberta"}', "", "model_type is 'roberta'"),
        ("config.json", '{"position_embedding_type": "relative_key"}', "", "'relative_key'"),
        ("config.json", '{"is_decoder": true}', "", "is_decoder is True"),
        ("model.safetensors", "version https://git-lfs", "", "model.safetensors is damaged"),
        ("tokenizer.json", None, "--length 6", "has no tokenizer.json"),
        ("other", "", "--length 7", "reads 6 tokens at most"),
        ("other", "", "--length 6 --freeze 1", "must leave one of the 1 layers"),
        (
            "mood.csv",
            "text,label\na cat,1\na dog,0\n",
            "--length 6",
            "mood has 2 distinct sentences",
        ),
        (
            "mood.csv",
            "text,label\n" + "".join(f"s {i},0.{i}\n" for i in range(30)),
            "--length 6",
            "distinct labels",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_finetuning_names_what_it_cannot_use(model, files, name, contents, flags, cause):
    (model / name).unlink(missing_ok=True)
    if contents is not None:
        (model / name).write_text(contents)
    with pytest.raises(DataError, match=cause):
        finetune.main([*flags.split(), "--model", str(model), "--data", *map(str, files)])


FRAME = pd.DataFrame(
    {"text": ['"Hi," she said; twice', "naïve", "NA", "5"], "label": ["yes", "no", "yes", "no"]}
)


PLACES = {"text": ["1"], "label": "2"}


@pytest.mark.parametrize(
    ("name", "contents", "columns"),
    [
        ("csv", FRAME.to_csv(index=False), {}),
        ("csv", FRAME.to_csv(), {}),
        ("csv", FRAME.to_csv(index=False, header=False), PLACES),
        ("csv", FRAME.to_csv(index=False, header=["A", "B"]), {"text": ["a"], "label": "B"}),
        ("csv", "\ufeff" + FRAME.to_csv(index=False, sep=";", lineterminator="\r\n"), {}),
        ("csv", "\n" + FRAME.assign(id=7).to_csv(index=False) + ",,\n", {}),
        ("csv", FRAME.to_csv(index=False).replace("5,no", "5, No "), {}),
        ("tsv", "".join(f"{sentence}\t{label}\n" for sentence, label in FRAME.to_numpy()), PLACES),
        ("jsonl", FRAME.to_json(orient="records", lines=True), {}),
    ],
)
def test_sentences_as_people_save_them(tmp_path, name, contents, columns):
    (path := tmp_path / f"set.{name}.gz").write_bytes(gzip.compress(contents.encode()))
    texts, labels = sentences.read(path, **columns)
    assert {"text": texts, "label": labels.tolist()} == FRAME.to_dict("list")


def test_pairs_of_sentences_from_parquet(tmp_path):
    frame = pd.DataFrame({"question": ["a", "b", "c"], "sentence": "d", "label": [1, None, 0]})
    frame.to_parquet(tmp_path / "set.parquet")
    texts, labels = sentences.read(tmp_path / "set.parquet", ["question", "sentence"])
    assert (texts, labels.tolist()) == ([("a", "d"), ("c", "d")], [1, 0])


def test_semicolons_in_the_texts_do_not_split_them(tmp_path):
    (tmp_path / "set.csv").write_text("text,label\na; b; c,1\nd; e,0\n")
    assert sentences.read(tmp_path / "set.csv")[0] == ["a; b; c", "d; e"]


def test_a_quote_in_a_raw_tsv_swallows_no_line_and_blank_cells_are_reported(tmp_path, capsys):
    (tmp_path / "set.tsv").write_text('1\t"open\n\tno label\n0\t\nNA\tnor here\n0e0\tclosed"\n')
    texts, labels = sentences.read(tmp_path / "set.tsv", ["2"], "1")
    assert (texts, labels.tolist()) == (['"open', 'closed"'], [1, 0])
    assert "left out 3 row(s) with no text or no label, from row 2" in capsys.readouterr().err


TEN = b"text,label\n" + b"".join(b"s %d,%d\n" % (i, i % 2) for i in range(10))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"text,label\nwell, no,0\nfine,1\n", "2 fields in line 2, saw 3"),
        (b"question,sentence,label\na,b,1\n", "text's column among 'question', 'sentence'.*--text"),
        (b"text,label,category\na,b,1\n", "label's column among .*--label"),
        (b"0,1\nfine,1\n", "among '0', '1'"),
        (b"fine,1\n", "with no header"),
        (b'text,label\n"open,1\nb,0\n', "EOF inside string"),
        ("a,1\nnaïve,0\n".encode("latin-1"), "'utf-8' codec"),
        ("a,1\n".encode("utf-16"), "UTF-16"),
        (TEN + b"c,one\n", "row 11 has the label 'one'"),
        (TEN + b"Total,5\n", "last row alone has the label 5"),
        (TEN + b"c,-1\nd,-1\n", "-1 often marks a row with none"),
        (b"text,label\n", "no row has both"),
        (b"", "No columns"),
    ],
)
def test_bad_sentence_file(tmp_path, contents, cause):
    (tmp_path / "set.csv").write_bytes(contents)
    with pytest.raises(DataError, match=f"set.csv: .*{cause}"):
        sentences.read(tmp_path / "set.csv")


def test_text_files(tmp_path):
    path = tmp_path / "book.txt.xz"
    with pytest.raises(DataError, match="No such file"):
        text.read(path, 1)
    path.write_bytes(lzma.compress("é\r\nb".encode("utf-8-sig")))
    assert text.read(path, 4).tobytes() == "é\nb".encode()
    with pytest.raises(DataError, match=r"only 4 bytes.*at least 5"):
        text.read(path, 5)


def test_tuning_widens_the_grid_and_returns_to_the_rate():
    def loss(adam):
        best = 0.1 if adam.b2 == 0.99 else 0.46
        return abs(math.log(adam.learning_rate / best)) + (2 if adam.b2 == 0.99 else 0)

    choices = {"b2": (0.99, 0.999)}
    assert tune(loss, Options("adam", 1e-3), choices) == Options("adam", 0.46, 0.999)
    assert tune(loss, Options("adam", 1e-3), choices, [0.3]) == Options("adam", 0.3, 0.999)


@pytest.mark.parametrize(("period", "expected"), [(None, [0.6, 0.8]), (1, [0.5**0.5] * 2)])
def test_a_rival_gets_the_clipped_sum_or_the_same_pull_from_each_loss(period, expected):
    tx = on_the_sum(optax.sgd(-1), 2, period)
    step, state = fb.make_step(lambda x: x * jnp.array([3, 4]), tx), tx.init(None)
    for _ in range(150):
        x, state, _ = step(jnp.zeros(2), state)
    np.testing.assert_allclose(x, expected, rtol=1e-3)


def test_adam_is_chosen_on_validation_data_and_its_runs_are_reused(tmp_path):
    trained = []

    def train(run):
        rate = run.options.learning_rate or 1
        scores = {"validation": abs(rate - 0.01) if rate < 0.02 else math.nan, "test": rate}
        for _ in run:
            trained.append(rate)
            run.record(np.ones(1), lambda _, split: {"error": scores[split]}, np.ones(1), ())

    def start(*flags):
        flags = ["--compare", "--output", str(tmp_path), *flags]
        args = training.parse(training.make_parser("", "", steps=(1, 3)), flags)
        return list(training.compare(train, args, 0.01)[1])

    assert start() == start() == ["fbls", "adam-0.01"]
    assert trained == [1, 0.01, 0.0046, 0.022]
    with pytest.raises(RunError, match="steps was 1 and is now 3"):
        start("--full")


def test_the_clock_leaves_out_the_steps_that_compile(monkeypatch):
    ticks, run = iter(range(99)), Run(Options(steps=4, eval_every=4))
    monkeypatch.setattr("examples.training.loop.time.perf_counter", lambda: next(ticks))
    double = jax.jit(lambda x: 2 * x)
    for _ in run:
        run.record(double(np.ones(1)), lambda *_: {}, None, None)
    assert run.table("metrics")[["seconds", "compile_seconds"]].to_numpy().tolist() == [[3, 1]]
