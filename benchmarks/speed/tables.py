"""The tables of the speed benchmark."""

from collections.abc import Mapping
from typing import Any

from benchmarks.markdown import table
from benchmarks.speed.jax_steps import LOSS_WEIGHTINGS
from benchmarks.speed.measure import INTERFACES, Figures, Job

# A table's columns, as (figure, contender, what it is divided by).
Columns = dict[str, tuple[str, str, str | None]]

_PAIRS = (("fbls_adam", "adam"), ("fbls", "adam"), ("fbls_sgd", "sgd"))

_COMPILE: Columns = {
    "Adam, s": ("compile", "adam", None),
    **{f"`{name}`": ("compile", name, plain) for name, plain in _PAIRS},
}

_TIMED: dict[str, Columns] = {
    "Time over a plain step's": {
        "Adam, ms": ("milliseconds", "adam", None),
        "`fbls_adam`": ("seconds", "fbls_adam", "adam"),
        "`fbls_adam`, marked over split": ("seconds", "fbls_adam marked", "fbls_adam"),
        "`fbls_adam`, bare": ("seconds", "fbls_adam bare", "adam"),
        **{f"`fbls_adam`, {i}": ("seconds", f"fbls_adam {i}", f"adam {i}") for i in INTERFACES},
        "`fbls`": ("seconds", "fbls", "adam"),
        "`fbls`, bare": ("seconds", "fbls bare", "adam"),
        "Muon": ("seconds", "muon", "adam"),
        "`fbls_sgd`": ("seconds", "fbls_sgd", "sgd"),
    },
    "Loss-based weightings before Adam, over Adam's time": {
        f"`{name}`": ("seconds", name, "adam") for name in LOSS_WEIGHTINGS
    },
    "Memory of the larger program, over a plain step's": {
        "Adam's scratch, MB": ("megabytes", "adam", None),
        **{f"Scratch, `{name}`": ("scratch", name, plain) for name, plain in _PAIRS},
        **{f"Peak, `{name}`": ("bytes", name, plain) for name, plain in _PAIRS},
    },
    "Time to compile `init` and every program, over a plain step's": _COMPILE,
    "Against other methods in JAX": {
        "MGDA-UB / SGD": ("seconds", "mgda_ub", "sgd"),
        "MGDA / SGD": ("seconds", "mgda", "sgd"),
        "Optax search / SGD": ("seconds", "optax_search", "sgd"),
        "`fbls_sgd` / MGDA-UB": ("seconds", "fbls_sgd", "mgda_ub"),
        "Classical / `fbls_sgd`": ("seconds", "classical", "fbls_sgd"),
        "Trials, `fbls_sgd`": ("trials", "fbls_sgd", None),
        "Trials, classical": ("trials", "classical", None),
    },
    "Against PyTorch": {
        "Plain PyTorch / plain JAX": ("seconds", "torch", "adam"),
        "TorchJD / plain PyTorch": ("seconds", "torchjd", "torch"),
        "MGDA-UB / plain PyTorch": ("seconds", "torch_mgda_ub", "torch"),
        "TorchJD / `fbls_adam`": ("seconds", "torchjd", "fbls_adam"),
        "TorchJD / `fbls`": ("seconds", "torchjd", "fbls"),
        "MGDA-UB / `fbls_adam`": ("seconds", "torch_mgda_ub", "fbls_adam"),
    },
}

_UNITS = {"milliseconds": ("seconds", 1e3), "megabytes": ("scratch", 1e-6)}


def _row(figures: Figures, columns: Columns) -> dict[str, float]:
    row = {}
    for title, (figure, top, bottom) in columns.items():
        figure, factor = _UNITS.get(figure, (figure, 1))
        above = figures.get(top, {}).get(figure)
        below = figures.get(bottom, {}).get(figure) if bottom else 1
        if above is not None and below:
            row[title] = factor * above / below
    return row


def _growth(figures: Figures, base: Figures) -> dict[str, float]:
    return {
        f"{title}, `{name}`": figures[name][figure] / base[name][figure]
        for title, figure in (("Time", "seconds"), ("Memory", "bytes"))
        for name in figures
        if name in base
    }


def report(saved: Mapping[Job, Mapping[str, Any]]) -> str:
    """Every table that has a figure, in Markdown."""

    def group(name: str) -> dict[Job, Figures]:
        return {job: record["figures"] for job, record in saved.items() if job.group == name}

    sections = {
        title: (
            "Workload, batch",
            {f"{j.name}, {j.batch_size}": _row(f, columns) for j, f in group("timed").items()},
        )
        for title, columns in _TIMED.items()
    }
    arrays = {job.name: _row(figures, _COMPILE) for job, figures in group("arrays").items()}
    sections["Compile time with many arrays"] = ("Arrays", arrays)
    scaling = {job.name: figures for job, figures in group("scaling").items()}
    base = scaling.pop("base", {})
    sections["Ten times the size"] = (
        "Ten times the",
        {k: _growth(f, base) for k, f in scaling.items()},
    )

    devices = sorted({record["device"] for record in saved.values() if "device" in record})
    text = f"Device: {'; '.join(devices)}.\n"
    if disturbed := [job.name for job, r in saved.items() if not r.get("undisturbed", True)]:
        text += f"Timed while other processes were compiling: {', '.join(disturbed)}.\n"
    for title, (corner, rows) in sections.items():
        if filled := {name: row for name, row in rows.items() if row}:
            text += f"\n### {title}\n\n{table(corner, filled)}\n"
    return text
