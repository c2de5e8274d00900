"""What all the readers share: the data set interface and the error for a bad file."""

import bz2
import codecs
import contextlib
import dataclasses
import gzip
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np


class Dataset(Protocol):
    """Examples that can be fetched by index, from memory or from disk."""

    def __len__(self) -> int: ...

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, Any]:
        """Returns a batch of inputs and a pytree of their targets."""


@dataclasses.dataclass(frozen=True)
class Arrays:
    """A data set held in memory. Examples lie along the first axis of both arrays."""

    inputs: np.ndarray
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.inputs[indices], self.targets[indices]


class DataError(Exception):
    """A data file is missing, truncated or of the wrong kind."""


@contextlib.contextmanager
def reading(path: Path | str, expected: str, source: str | None = None) -> Iterator[None]:
    """Turns a failure to read `path` into an error that says what belongs there.

    A reader's own checks raise `ValueError` with the cause alone.
    """
    try:
        yield
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        cause = str(getattr(error, "strerror", None) or error).strip().rstrip(".")
        advice = f" Get it from {source}" if source else ""
        raise DataError(f"Cannot read {path}: {cause}. Expected {expected}.{advice}") from error


def read_text_bytes(path: Path) -> bytes:
    """A text file, unpacked if it is .gz, .bz2 or .xz, with Unix line ends and no BOM."""
    packing: Any = {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(path.suffix.lower())
    raw = packing.decompress(path.read_bytes()) if packing else path.read_bytes()
    if b"\0" in raw:
        raise ValueError("it has zero bytes, as ZIP and UTF-16 files do. Save it as UTF-8 text")
    return raw.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
