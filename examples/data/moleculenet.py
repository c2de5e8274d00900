"""Tox21 and ToxCast: which toxicity assays a molecule is active in, where that was measured.

Reference: Wu et al., MoleculeNet: a benchmark for molecular machine learning, 2018.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from examples.data.dataset import Arrays, reading

_BITS = 1024


def load(path: Path) -> tuple[Arrays, Arrays]:
    """Morgan fingerprints of radius 2, and labels of 0, 1 or NaN. A random 30% is held out.

    The few strings that RDKit cannot read are left out.
    """
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdFingerprintGenerator

    with reading(path, "a CSV file with a SMILES string and then a column for each assay"):
        table = pd.read_csv(path, index_col=0).sample(frac=1, random_state=0)
        labels = table.to_numpy(np.float32)
    with rdBase.BlockLogs():
        molecules = list(map(Chem.MolFromSmiles, table.index))
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=_BITS)
    bits = np.stack([morgan.GetFingerprintAsNumPy(m) for m in molecules if m]).astype(np.float32)
    labels, cut = labels[[m is not None for m in molecules]], len(bits) * 7 // 10
    return Arrays(bits[:cut], labels[:cut]), Arrays(bits[cut:], labels[cut:])
