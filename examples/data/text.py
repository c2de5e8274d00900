"""Text as bytes, for a language model."""

import random
import sysconfig
from pathlib import Path

import numpy as np

_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def standard_library() -> np.ndarray:
    """The source of this Python's standard library, about 10 MB, with its files shuffled."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(p for p in root.rglob("*.py") if _LEFT_OUT.isdisjoint(p.relative_to(root).parts))
    random.Random(0).shuffle(paths)
    return np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)


def split(text: np.ndarray, fraction: float = 0.05) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the training, validation and test text. The last two are `fraction` of it each."""
    size = int(len(text) * fraction)
    return text[2 * size :], text[:size], text[size : 2 * size]
