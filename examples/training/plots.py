"""Plots of runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from examples.training.loop import Run

_MOST_NAMED = 12
# The prefix of each panel's columns, its title and its scale.
_PANELS = [
    ("loss", "Training loss", "log"),
    ("weight", "Task weight", "linear"),
    ("learning_rate", "Learning rate", "log"),
]


def _smoothed(values: pd.Series) -> pd.Series:
    return values.rolling(1 + len(values) // 20, min_periods=1, center=True).mean()


def make_figure(panels: int) -> tuple[Figure, Any]:
    """A figure, and its axes in rows of up to three."""
    columns, rows = min(panels, 3), -(-panels // 3)
    figure = Figure(figsize=(4.2 * columns, 3.4 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]


def curves(axes: Any, runs: Mapping[str, Run], y: str, timed: bool = False, **options: Any) -> None:
    """Draws each run's score or loss `y` against the step, or against the time if `timed`."""
    for label, run in runs.items():
        if y in (rows := run.table("metrics")):
            x = rows.seconds + rows.compile_seconds if timed else rows.step
            axes.plot(x, rows[y], marker=".", label=label)
        else:
            axes.plot(_smoothed(run.table("steps").set_index("step")[y]), label=label)
    axes.set(xlabel="Seconds, compiling included" if timed else "Step", **options)
    axes.set_xlim(left=0)
    axes.title.set_parse_math(False)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=100)
    print(f"\nPlot: {path}")


def plot_run(steps: pd.DataFrame, title: str, path: Path) -> None:
    """Plots each step's values faintly, under their running means."""
    steps = steps.set_index("step")
    panels = [panel for panel in _PANELS if steps.columns.str.startswith(panel[0]).any()]
    figure, all_axes = make_figure(len(panels))
    figure.suptitle(title)
    for axes, (prefix, label, scale) in zip(all_axes, panels, strict=True):
        columns = steps.filter(regex=f"^{prefix}")
        for name, values in columns.items():
            (line,) = axes.plot(_smoothed(values), label=str(name).removeprefix(f"{prefix}/"))
            axes.plot(values, color=line.get_color(), alpha=0.15, linewidth=0.5)
        axes.set(
            title=label, xlabel="Step", yscale=scale if columns.gt(0).any(axis=None) else "linear"
        )
    if len(all_axes[0].lines) <= 2 * _MOST_NAMED:
        for text in all_axes[0].legend(fontsize="small", ncols=2).get_texts():
            text.set_parse_math(False)
    figure.savefig(path, dpi=100)
