"""Geometries of ethanol, with their energies and forces, in extended XYZ.

Reference: Christensen and von Lilienfeld, On the role of gradients for machine learning of
molecular energies and forces, 2020 (rMD17).
"""

import re
from pathlib import Path

import numpy as np

from examples.data.dataset import Arrays, read_text_bytes, reading

ATOMS = 9


def load(folder: Path) -> tuple[Arrays, ...]:
    """Places `(geometries, 9, 3)` in Å, and rows of the energy in eV and 27 forces in eV/Å.

    The training set's mean energy is taken off before rounding to float32.
    """
    splits = [_read(folder / f"{name}.xyz.gz") for name in ("train", "test")]
    mean = splits[0][0].mean()
    return tuple(
        Arrays(
            np.float32(atoms[..., :3]),  # type: ignore[arg-type]
            np.column_stack([energies - mean, atoms[..., 3:].reshape(-1, 3 * ATOMS)]).astype("f"),
        )
        for energies, atoms in splits
    )


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with reading(path, f"frames of {ATOMS} atoms, with energy= and columns of places and forces"):
        text = read_text_bytes(path).decode()
        energies = np.array(re.findall(r"\benergy=(\S+)", text), float)
        atoms = np.loadtxt(re.findall(r"^[CHO]\s+(.*)$", text, re.MULTILINE))
        return energies, atoms.reshape(len(energies), ATOMS, 6)
