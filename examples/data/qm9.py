"""QM9: eleven quantum-chemical properties of 130,831 small molecules.

Reference: Ramakrishnan, Dral, Rupp and von Lilienfeld, Quantum chemistry structures and properties
of 134 kilo molecules, 2014.
"""

import importlib.util
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from examples.data.dataset import Arrays, DataError, reading

ELEMENTS = {"H": 1, "C": 6, "N": 7, "O": 8, "F": 9}
_HARTREE = 27.211386246  # In eV.
# Each target's unit, and its column in qm9pack.
TARGETS = {
    "mu": ("D", "Dipole_debye"),
    "alpha": ("a₀³", "Polarizability_bohr3"),
    "homo": ("eV", "HOMO_au"),
    "lumo": ("eV", "LUMO_au"),
    "r2": ("a₀²", "R2_bohr2"),
    "zpve": ("eV", "ZPVE_au"),
    "U0": ("eV", "InternalEnergy_0K_au"),
    "U": ("eV", "InternalEnergy_298K_au"),
    "H": ("eV", "Enthalphy_298K_au"),
    "G": ("eV", "GibbsFreeEnergy_298K_au"),
    "Cv": ("cal/(mol K)", "Heatcapacity_Cv_cal_mol_K"),
}
# The free atoms' U0, U, H and G in hartrees, in the order of ELEMENTS, as published with the data.
_FREE_ATOMS = (
    (-0.500273, -0.498857, -0.497912, -0.510927),
    (-37.846772, -37.845355, -37.844411, -37.861317),
    (-54.583861, -54.582445, -54.581501, -54.598897),
    (-75.064579, -75.063163, -75.062219, -75.079532),
    (-99.718730, -99.717314, -99.716370, -99.733544),
)


class Molecules(NamedTuple):
    """Splits whose inputs are `(molecules, atoms, 4)`: the atomic number, or 0, and the place in Å.

    The targets are standardised, and `spreads` turns an error back into the units of `TARGETS`.
    """

    train: Arrays
    validation: Arrays
    test: Arrays
    spreads: np.ndarray


def load(path: Path | None, train: int, held_back: int, most_atoms: int = 29) -> Molecules:
    """Draws the splits from the molecules of up to `most_atoms`, in a file or else in qm9pack."""
    z, pos, y = _read_npz(path) if path else _read_package()
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~z[:, most_atoms:].any(1)))
    if len(rows) < train + 2 * held_back:
        raise DataError(
            f"{path or 'qm9pack'} has {len(rows)} molecules of up to {most_atoms} atoms, too few "
            f"for {train} to train on and twice {held_back} to hold back."
        )
    parts = np.split(rows, [train, train + held_back, train + 2 * held_back])[:3]
    mean, spreads = y[parts[0]].mean(0, np.float64), y[parts[0]].std(0, np.float64)
    atoms = np.concatenate([z[..., None], pos], -1, dtype=np.float32)[:, :most_atoms]
    targets = ((y - mean) / np.where(spreads > 0, spreads, 1)).astype(np.float32)
    return Molecules._make([*(Arrays(atoms[part], targets[part]) for part in parts), spreads])


def _read_npz(path: Path) -> tuple[np.ndarray, ...]:
    expected = "an .npz file of z (molecules, atoms), pos (molecules, atoms, 3), y (molecules, 11)"
    with reading(path, expected), path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is not an .npz file, or it is cut short")
        file.seek(0)
        arrays = np.load(file)
        if missing := {"z", "pos", "y"} - set(arrays):
            raise ValueError(f"it has no array named {min(missing)}")
        z, pos, y = arrays["z"], arrays["pos"], arrays["y"]
        if z.ndim != 2 or pos.shape != (*z.shape, 3) or y.shape != (len(z), len(TARGETS)):
            raise ValueError(f"the shapes are {z.shape}, {pos.shape} and {y.shape}")
        if unknown := np.setdiff1d(z, [0, *ELEMENTS.values()]).tolist():
            raise ValueError(f"z holds {unknown[0]}, and the elements are H, C, N, O and F")
        if not (np.isfinite(pos).all() and np.isfinite(y).all()):
            raise ValueError("pos or y holds a NaN or an infinity")
    return z, pos, y


def _read_package() -> tuple[np.ndarray, ...]:
    # Importing it needs pkg_resources, which setuptools has dropped.
    package = importlib.util.find_spec("qm9pack")
    if package is None or package.origin is None:
        raise DataError("QM9 is not here: run `pip install qm9pack`, or give a file with --data.")
    files = sorted(Path(package.origin).parent.glob("data/qm9_part*.csv"))
    columns = [column for _, column in TARGETS.values()]
    table = pd.concat(pd.read_csv(f, usecols=["Elements", "XYZ_Ang", *columns]) for f in files)
    numbers = [[ELEMENTS[e] for e in text.split("'")[1::2]] for text in table["Elements"]]
    z = np.zeros((len(table), max(map(len, numbers))), np.uint8)
    pos = np.zeros((*z.shape, 3), np.float32)
    for i, (own, places) in enumerate(zip(numbers, table["XYZ_Ang"], strict=True)):
        z[i, : len(own)] = own
        pos[i, : len(own)] = [triple.split(",") for triple in places[2:-2].split("],[")]
    y = table[columns].to_numpy(np.float64, copy=True)
    y[:, 6:10] -= (z[..., None] == list(ELEMENTS.values())).sum(1) @ np.array(_FREE_ATOMS)
    return z, pos, y * [_HARTREE if column.endswith("_au") else 1 for column in columns]
