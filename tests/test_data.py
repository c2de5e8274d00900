"""The readers, on small files written in the real formats."""

import gzip
import lzma
import struct

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from examples.data import census, cifar10, cityscapes, idx, multimnist, sarcos
from examples.data.dataset import Arrays, DataError


def random_bytes(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def assert_reports(load, path, cause):
    """The message names the file, the cause, what was expected and where to get it."""
    with pytest.raises(DataError, match=f"{cause}.*Expected .*https://") as error:
        load()
    assert str(path) in str(error.value)


def idx_bytes(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_mnist(folder, separator="-", suffix="", pack=bytes):
    for split in ("train", "t10k"):
        for kind, array in (("images", random_bytes(3, 28, 28)), ("labels", np.array([7, 0, 9]))):
            name = f"{split}-{kind}{separator}idx{array.ndim}-ubyte{suffix}"
            (folder / name).write_bytes(pack(idx_bytes(array)))


@pytest.mark.parametrize(
    "naming", [("-", "", bytes), (".", "", bytes), ("-", ".gz", gzip.compress)]
)
def test_idx_files_are_read_under_their_usual_names(tmp_path, naming):
    write_mnist(tmp_path, *naming)
    for split in idx.load(tmp_path):
        np.testing.assert_array_equal(split.inputs, random_bytes(3, 28, 28))
        assert split.targets.tolist() == [7, 0, 9]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("images-idx3", None, "No such file"),
        ("images-idx3", idx_bytes(random_bytes(3, 28, 28))[:-2], "2350 values.*says 2352"),
        ("images-idx3", idx_bytes(random_bytes(3, 28, 28))[:9], "inside its header"),
        ("images-idx3", idx_bytes(random_bytes(3, 4, 4)), r"shape is \(3, 4, 4\)"),
        ("images-idx3", b"<!DOCTYPE html>", "starts with the bytes"),
        ("labels-idx1", idx_bytes([1, 2]), "holds 2 labels"),
        ("labels-idx1", idx_bytes([1, 2, 26]), "up to 26"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_idx_file(tmp_path, name, contents, cause):
    write_mnist(tmp_path)
    path = tmp_path / f"t10k-{name}-ubyte"
    path.unlink()
    if contents:
        path.write_bytes(contents)
    assert_reports(lambda: idx.load(tmp_path), path, cause)


def test_truncated_gzip(tmp_path):
    write_mnist(tmp_path, "-", ".gz", lambda raw: gzip.compress(raw)[:-20])
    assert_reports(lambda: idx.load(tmp_path), "train-images-idx3-ubyte.gz", "ended before")


def test_the_sample_keeps_its_splits_apart_and_balanced():
    train, test = idx.load_sample()
    assert not {x.tobytes() for x in train.inputs} & {x.tobytes() for x in test.inputs}
    assert np.bincount(test.targets).tolist() == [100] * 10


@pytest.mark.parametrize("make_pairs", [multimnist.overlay, multimnist.FreshPairs])
def test_pairs_match_pillow(make_pairs):
    digits = random_bytes(6, 28, 28)
    pairs = make_pairs(Arrays(digits, np.arange(6)), repeats=2)
    pairs = Arrays(*pairs.take(np.arange(len(pairs))))
    assert [np.bincount(labels).tolist() for labels in pairs.targets.T] == [[2] * 6] * 2
    assert (pairs.targets[:, 0] != pairs.targets[:, 1]).any()
    for image, (left, right) in zip(pairs.inputs, pairs.targets, strict=True):
        canvas = np.zeros((36, 36), np.uint8)
        canvas[:28, :28] = digits[left]
        canvas[6:34, 6:34] = np.maximum(canvas[6:34, 6:34], digits[right])
        expected = Image.fromarray(canvas).resize((28, 28), Image.Resampling.NEAREST)
        np.testing.assert_allclose(255 * image[..., 0], expected, atol=1e-3)


def cifar_record(label):
    """A black image whose green plane is bright at row 1, column 2."""
    green = bytes(32 + 2) + b"\xff" + bytes(1024 - 35)
    return bytes([label]) + bytes(1024) + green + bytes(1024)


@pytest.fixture
def cifar_folder(tmp_path):
    for label, name in enumerate(["data_batch_1", "data_batch_2", "test_batch"]):
        (tmp_path / f"{name}.bin").write_bytes(cifar_record(label) * 2)
    return tmp_path


def test_cifar_layout(cifar_folder):
    train, test = cifar10.load(cifar_folder)
    assert (train.targets.tolist(), test.targets.tolist()) == ([0, 0, 1, 1], [2, 2])
    assert np.argwhere(test.inputs[0] != -1).tolist() == [[1, 2, 1]]
    assert test.inputs.max() == 1


@pytest.mark.parametrize(
    ("written", "contents", "blamed", "cause"),
    [
        ("test_batch", cifar_record(1)[:-1], "test_batch", "3072 bytes"),
        ("data_batch_2", cifar_record(10), "data_batch_2", "label 10"),
        ("data_batch_4", cifar_record(1), "data_batch_3", "No such file"),
    ],
    ids=["truncated", "wrong", "missing"],
)
def test_bad_cifar_file(cifar_folder, written, contents, blamed, cause):
    (cifar_folder / f"{written}.bin").write_bytes(contents)
    assert_reports(lambda: cifar10.load(cifar_folder), cifar_folder / f"{blamed}.bin", cause)


def census_lines():
    """Twenty people, with the age i. Only the documented leaks tell anything else about them."""
    lines = []
    for i in range(20):
        row = ["1"] * 42
        row[0], row[7] = str(i), "Never married" if i < 5 else "Widowed"
        row[41] = "50000+." if i >= 12 else "- 50000."
        for leak in (5, 16, 17, 18, 19, 22, 23, 24, 31):
            row[leak] = str(i)
        lines.append(", ".join(row))
    return lines


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("plain.test", lambda text: text.encode()),
        ("packed.test.xz", lambda text: lzma.compress(text.encode())),
        ("windows.csv", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("spaced.csv", lambda text: ("\n" + text.replace("\n", "\n\n")).encode()),
        ("semicolons.csv", lambda text: text.replace(",", ";").encode()),
        ("trailing.csv", lambda text: (" \n" + text.replace("\n", ",\n")).encode()),
        ("tabs.tsv", lambda text: text.replace(", ", "\t").encode()),
        ("header.csv", lambda text: f"{','.join(census.COLUMNS).upper()}\n{text}".encode()),
        ("duplicated.csv", lambda text: (text + text).encode()),
    ],
)
def test_census_has_the_right_labels_and_no_leaks(tmp_path, name, save):
    (tmp_path / name).write_bytes(save("\n".join(census_lines()) + "\n"))
    train, test = census.load(tmp_path / name)
    assert (len(train), len(test)) == (16, 4)
    inputs = np.concatenate([train.inputs, test.inputs])
    assert np.flatnonzero(np.ptp(inputs, axis=0)).tolist() == [0]
    by_age = np.concatenate([train.targets, test.targets])[inputs[:, 0].argsort()]
    assert by_age.tolist() == [[i >= 12, i < 5] for i in range(20)]
    np.testing.assert_allclose(train.inputs[:, 0].mean(), 0, atol=1e-6)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-30], "line 20 has '' for"),
        (lambda text: text[:-3], "line 20 has '5000' for income"),
        (lambda text: text.replace("\n3,", "\n\nthree,"), "line 5 has 'three' for age"),
        (lambda text: text.replace("Never", "never"), "line 1 has 'never married'"),
        (lambda text: text.replace(",", "|"), "1 columns between commas"),
        (lambda text: "AAGE," * 41 + "X\n" + text, "A header must name age"),
        (lambda text: "0, " + text.replace("\n", "\n0, "), "43 columns.*row numbers"),
        (lambda text: "0, 0, " + text.replace("\n", "\n0, 0, "), "44 columns"),
        (lambda text: "Census, 1995\n\n" + text, "Remove any title"),
        (lambda text: "Census" + "," * 41 + "\n" + text, "Remove it if it is a title"),
        (lambda text: "", "No columns"),
    ],
)
def test_bad_census_file(tmp_path, damage, cause):
    path = tmp_path / "census-income.test"
    path.write_text(damage("\n".join(census_lines())))
    assert_reports(lambda: census.load(path), path, cause)


@pytest.mark.parametrize("header", ["", ",".join(sarcos.COLUMNS)], ids=["bare", "header"])
def test_sarcos_is_split_by_blocks_and_scaled_by_the_training_rows(tmp_path, header):
    rows = np.arange(100)
    path = tmp_path / "sarcos.csv.gz"
    np.savetxt(path, np.outer(rows, [1] * 21 + [-1] * 7), delimiter=",", header=header, comments="")
    train, test = sarcos.load(path)
    held_out = np.r_[10:15, 35:40, 60:65, 85:90]
    kept = np.delete(rows, held_out)
    expected = (held_out - kept.mean()) / kept.std()
    np.testing.assert_allclose(test.inputs, np.outer(expected, [1] * 21), atol=1e-5)
    np.testing.assert_allclose(test.targets, np.outer(expected, [-1] * 7), atol=1e-5)
    assert len(train) == 80


@pytest.mark.parametrize(
    "save",
    [
        lambda frame: frame.to_csv(index=False),
        lambda frame: frame.to_csv(),
        lambda frame: frame.to_json(orient="records", lines=True),
        lambda frame: frame.to_csv(header=False, index=False, sep=";"),
        lambda frame: frame.to_csv(index_label="row", sep="\t"),
        lambda frame: (
            frame.rename(columns=lambda i: sarcos.COLUMNS[i].upper()).iloc[:, ::-1].to_csv()
        ),
    ],
)
def test_sarcos_as_pandas_saves_it(tmp_path, save):
    matrix = np.random.default_rng(0).normal(size=(20, 28))
    text = save(pd.DataFrame(matrix))
    (path := tmp_path / f"sarcos.{'jsonl' if text[0] == '{' else 'csv'}").write_text(text)
    train, _ = sarcos.load(path)
    kept = np.delete(matrix, [2, 7, 12, 17], axis=0)
    expected = (kept - kept.mean(0)) / kept.std(0)
    np.testing.assert_allclose(np.c_[train.inputs, train.targets], expected, atol=1e-5)


# Road, unlabelled, a crowd of people, a caravan (not evaluated), and two cars.
INSTANCE_IDS = np.array([[7, 0, 24, 29000], [26000, 26000, 26000, 26001]], np.uint16)
PNGS = {
    "leftImg8bit/{}/ulm/ulm_000001_000019_leftImg8bit.png": np.full((2, 4, 3), 51, np.uint8),
    "gtFine/{}/ulm/ulm_000001_000019_gtFine_labelIds.png": np.uint8([[7, 0, 24, 29], [26] * 4]),
    "gtFine/{}/ulm/ulm_000001_000019_gtFine_instanceIds.png": INSTANCE_IDS,
    "disparity/{}/ulm/ulm_000001_000019_disparity.png": np.uint16([[0, 1, 257, 513], [32769] * 4]),
}
NPYS = {
    "{}/image/0.npy": np.full((2, 2, 3), 0.2),
    "{}/label_7/0.npy": np.array([[-1.0, 0], [3, 6]]),
    "{}/depth/0.npy": np.array([[0.5, 0], [0.25, 0.125]])[..., None],
}


def write_array(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        # At twice the size that is read, to show that labels are not interpolated.
        Image.fromarray(array.repeat(2, axis=0).repeat(2, axis=1)).save(path)


def write_tree(root, files):
    for split in ("train", "val"):
        for name, array in files.items():
            write_array(root / name.format(split), array)


def read_tree(root, files):
    _, val = cityscapes.load(root, size=next(iter(files.values())).shape[:2])
    return val.take(np.array([0]))


def test_official_cityscapes_layout(tmp_path):
    write_tree(tmp_path, PNGS)
    images, targets = read_tree(tmp_path, PNGS)
    np.testing.assert_allclose(images, np.full((1, 2, 4, 3), 0.2), rtol=1e-6)
    classes, valid = targets["segmentation"]
    assert valid[0, 0].tolist() == [True, False, True, False]
    assert classes[valid].tolist() == [0, 11, 13, 13, 13, 13]
    offsets, valid = targets["instance"]
    assert valid[0].tolist() == [[False] * 4, [True] * 4]
    assert offsets[valid].tolist() == [[0, 1], [0, 0], [0, -1], [0, 0]]
    disparity, valid = targets["disparity"]
    assert valid[0, 0].tolist() == [False, True, True, True]
    assert disparity[valid].ravel().tolist() == [0, 1, 2, 128, 128, 128, 128]


def test_a_scene_with_no_instances():
    offsets, valid = cityscapes.instance_offsets(np.full((2, 2), 7, np.uint16))
    assert not valid.any() and not offsets.any()


def test_mtan_layout(tmp_path):
    write_tree(tmp_path, NPYS)
    images, targets = read_tree(tmp_path, NPYS)
    assert images.shape == (1, 2, 2, 3)
    kept = {task: values[valid].ravel().tolist() for task, (values, valid) in targets.items()}
    assert kept == {"segmentation": [0, 3, 6], "depth": [0.5, 0.25, 0.125]}


@pytest.mark.parametrize(
    ("files", "index", "array", "cause"),
    [
        (PNGS, 0, None, "truncated"),
        (PNGS, 3, np.zeros((2, 4), np.uint8), "pixel format is L"),
        (NPYS, 0, None, "read all data"),
        (NPYS, 0, np.full((2, 2, 3), 255.0), "values run from 255"),
        (NPYS, 1, np.full((2, 2), 18), "values run from 18"),
        (NPYS, 2, np.ones((4, 4, 1)), r"shape is \(4, 4, 1\)"),
    ],
)
def test_bad_cityscapes_file_is_reported_when_its_batch_is_read(
    tmp_path, files, index, array, cause
):
    write_tree(tmp_path, files)
    path = tmp_path / list(files)[index].format("val")
    if array is None:
        path.write_bytes(path.read_bytes()[:-30])
    else:
        write_array(path, array)
    assert len(cityscapes.load(tmp_path)[1]) == 1
    assert_reports(lambda: read_tree(tmp_path, files), path, cause)


def test_missing_cityscapes_files_are_reported_before_training(tmp_path):
    assert_reports(lambda: cityscapes.load(tmp_path), tmp_path / "leftImg8bit", "no images")
    write_tree(tmp_path, PNGS)
    path = tmp_path / list(PNGS)[3].format("val")
    path.unlink()
    assert_reports(lambda: cityscapes.load(tmp_path), path, "No such file")
