"""A run's folder: its settings, checkpoint and metrics."""

import json
from pathlib import Path
from typing import Any

import optax
import orbax.checkpoint as ocp
import pandas as pd

import fbls_jax as fb

History = dict[str, list[dict[str, Any]]]

_MOST_SKIPPED = 50
_CAUSES = {
    fb.SearchStatus.NONFINITE: "a loss or a gradient is NaN or infinite",
    fb.SearchStatus.NO_STEP: "the gradient or the rate is zero",
    fb.SearchStatus.OUT_OF_TRIALS: "every step size that the search tries raises a loss",
    fb.SearchStatus.NOT_DESCENT: "the direction raises a loss",
    fb.SearchStatus.UNVERIFIED: "steps that pass on the latent fail on the real encoder",
}


class RunError(Exception):
    """The flags do not fit the data, or the run that is in the output folder."""


def check_progress(log: dict[str, Any], step: int) -> None:
    """Stops a run whose optimiser keeps refusing its steps."""
    if (skipped := int(log.get("skipped_in_a_row", 0))) >= _MOST_SKIPPED:
        status = fb.SearchStatus(int(log.get("status", fb.SearchStatus.NONFINITE)))
        raise RunError(
            f"At step {step} the parameters have not moved for {skipped} steps: {_CAUSES[status]} "
            f"({status.name})."
        )


def claim(directory: Path, settings: dict[str, Any]) -> None:
    """Starts a run in an empty folder, or checks that the run there has the same settings."""
    path = directory / "settings.json"
    if path.exists():
        saved = json.loads(path.read_text())
        changes = [
            f"{name} was {saved.get(name)!r} and is now {value!r}"
            for name, value in settings.items()
            if saved.get(name) != value
        ]
        if changes:
            raise RunError(
                f"{directory} holds a run with other settings: {'; '.join(changes)}. "
                "Give the same flags to resume it, or another --output."
            )
    elif directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise RunError(f"{directory} is neither a run nor an empty folder. Give another --output.")
    else:
        directory.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings, indent=2) + "\n")


def _checkpoints(directory: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    return ocp.CheckpointManager(directory.resolve() / "checkpoints", options=options)


def save(directory: Path, step: int, state: Any, history: History) -> None:
    """Writes the history as CSV files, then it and the state as one atomic checkpoint."""
    for name, rows in history.items():
        pd.DataFrame(rows).to_csv(directory / f"{name}.csv", index=False)
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(state), history=ocp.args.JsonSave(history)
    )
    with _checkpoints(directory) as checkpoints:
        checkpoints.save(step, args=items)


def restore_history(directory: Path) -> History:
    """Returns the history up to the last checkpoint, which is empty for a new run."""
    with _checkpoints(directory) as checkpoints:
        if checkpoints.latest_step() is None:
            return {}
        return checkpoints.restore(None, args=ocp.args.Composite(history=ocp.args.JsonRestore()))[
            "history"
        ]


def restore_state(directory: Path, like: Any) -> Any:
    """Returns the last checkpoint's state, of whichever release, in the structure of `like`."""
    items = ocp.args.Composite(state=ocp.args.StandardRestore())
    with _checkpoints(directory) as checkpoints:
        saved = checkpoints.restore(None, args=items)["state"]
    return fb.upgrade_state(saved, optax.identity()._replace(init=lambda _: like), None)
