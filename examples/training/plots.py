"""The plot of one run."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

# The prefix of each panel's columns, its title and its scale.
_PANELS = [
    ("loss", "Training loss", "log"),
    ("weight", "Task weight", "linear"),
    ("learning_rate", "Learning rate", "log"),
]


def plot_run(steps: pd.DataFrame, title: str, path: Path) -> None:
    """Plots each step's values faintly, under their running means."""
    steps = steps.set_index("step")
    panels = [panel for panel in _PANELS if steps.columns.str.startswith(panel[0]).any()]
    figure = Figure(figsize=(4.2 * len(panels), 3.4), layout="constrained")
    figure.suptitle(title)
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (prefix, label, scale) in zip(all_axes, panels, strict=True):
        columns = steps.filter(regex=f"^{prefix}")
        for name, values in columns.items():
            smooth = values.rolling(1 + len(steps) // 50, min_periods=1, center=True).mean()
            (line,) = axes.plot(smooth, label=str(name).removeprefix(f"{prefix}/"))
            axes.plot(values, color=line.get_color(), alpha=0.15, linewidth=0.5)
        axes.set(
            title=label, xlabel="Step", yscale=scale if columns.gt(0).any(axis=None) else "linear"
        )
    all_axes[0].legend(fontsize="small", ncols=2)
    figure.savefig(path, dpi=100)
