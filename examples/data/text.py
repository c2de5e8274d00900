"""Text as bytes, for a language model."""

import random
import sysconfig
from pathlib import Path

import numpy as np

from examples.data.dataset import read_text_bytes, reading

_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def library_files() -> dict[Path, Path]:
    """The source files of this Python's standard library, by their path within it."""
    root = Path(sysconfig.get_path("stdlib"))
    files = {path.relative_to(root): path for path in sorted(root.rglob("*.py"))}
    return {name: path for name, path in files.items() if _LEFT_OUT.isdisjoint(name.parts)}


def standard_library() -> np.ndarray:
    """The source of this Python's standard library, about 10 MB, with its files shuffled."""
    paths = list(library_files().values())
    random.Random(0).shuffle(paths)
    return np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)


def read(path: Path, at_least: int) -> np.ndarray:
    """The bytes of a text file, which may be compressed."""
    with reading(path, f"a text file of at least {at_least:,} bytes"):
        raw = read_text_bytes(path)
        if len(raw) < at_least:
            raise ValueError(f"it has only {len(raw):,} bytes")
    return np.frombuffer(raw, np.uint8)


def windows(text: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Rows of `length` bytes. `starts` are in [0, 1], from the first place to the last."""
    return text[(starts * (len(text) - length)).astype(int)[..., None] + np.arange(length)]


def split(text: np.ndarray, fraction: float = 0.05) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the training, validation and test text. The last two are `fraction` of it each."""
    size = int(len(text) * fraction)
    return text[2 * size :], text[:size], text[size : 2 * size]
