"""Each table's columns for a problem. A title in brackets marks a figure that is not a ratio."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.quality.methods import ABLATIONS, PUBLISHED, RATE_FREE, WEIGHTINGS
from benchmarks.quality.problems.base import Problem
from benchmarks.quality.store import Entry, Store

ADAM = Entry("adam")


class Column(NamedTuple):
    """A field of one entry's `Result`, over the same of another's. `worst` is the worst task's."""

    entry: Entry
    over: Entry | None = ADAM
    figure: str = "score"

    def read(self, store: Store) -> float:
        if self.over is None:
            return getattr(store.result(self.entry), self.figure)
        top, bottom = store.result(self.entry), store.result(self.over)
        if self.figure == "worst":
            return (top.scores / bottom.scores).max()
        return getattr(top, self.figure) / getattr(bottom, self.figure)


Columns = dict[str, Column]


def default(problem: Problem, subjects: Sequence[str]) -> Columns:
    """Test scores over tuned Adam's."""
    rival = Entry("soap" if problem.pde else "muon")
    columns = {
        "(Adam's rate)": Column(ADAM, None, "rate"),
        "(Adam's score)": Column(ADAM, None),
        "Muon or SOAP": Column(rival),
    }
    for name in subjects:
        columns[f"`{name}`"] = Column(Entry(name))
        columns[f"`{name}`, worst task"] = Column(Entry(name), figure="worst")
        columns[f"`{name}`, half the steps"] = Column(Entry(name, 0.5))
    return columns


def steps(problem: Problem, subjects: Sequence[str]) -> Columns:
    """In 0.85 of the steps, over tuned Muon in all of them."""
    return {f"`{name}`": Column(Entry(name, 0.85), Entry("muon")) for name in subjects}


def decayed(problem: Problem, subjects: Sequence[str]) -> Columns:
    """Over AdamW, whose weight decay is tuned too."""
    columns = {f"`{name}`": Column(Entry(name), Entry("adamw")) for name in subjects}
    return {"(AdamW's score)": Column(Entry("adamw"), None), **columns}


def cost(problem: Problem, subjects: Sequence[str]) -> Columns:
    """Wall time, without compilation, and the state's bytes, over Adam's."""
    rival = Entry("soap" if problem.pde else "muon")
    columns = {
        "(Adam's seconds)": Column(ADAM, None, "seconds"),
        "Muon or SOAP, time": Column(rival, figure="seconds"),
    }
    for name in subjects:
        columns[f"`{name}`, time"] = Column(Entry(name), figure="seconds")
        columns[f"`{name}`, time of half the steps"] = Column(Entry(name, 0.5), figure="seconds")
        columns[f"`{name}`, state"] = Column(Entry(name), figure="state_bytes")
    return columns


def no_schedule(problem: Problem, subjects: Sequence[str]) -> Columns:
    """With no decay, over Adam tuned with none."""
    suffix = "_no_schedule" if problem.decay else ""
    adam = Entry(f"adam{suffix}")
    columns = {f"`{name}`": Column(Entry(name + suffix), adam) for name in subjects}
    return {"(Adam's score)": Column(adam, None), **columns}


def longer(problem: Problem, subjects: Sequence[str]) -> Columns:
    """Ten times the steps, over Adam tuned for as many."""
    adam = Entry("adam", 10)
    columns = {f"`{name}`": Column(Entry(name, 10), adam) for name in subjects}
    return {"(Adam's score)": Column(adam, None), **columns} if problem.long else {}


def units(problem: Problem, subjects: Sequence[str]) -> Columns:
    """With one loss or the latent in other units, over the same method as it is."""
    changes = {f"a loss ×{x:g}": Entry("", loss_scale=x) for x in (1e-4, 1e4)}
    if not problem.pde:
        changes |= {f"latent ×{x:g}": Entry("", latent_scale=x) for x in (0.01, 100)}
    return {
        f"`{name}`, {title}": Column(entry._replace(method=name), Entry(name))
        for name in subjects
        for title, entry in changes.items()
    }


def ablation(problem: Problem, subjects: Sequence[str]) -> Columns:
    """With one part taken away or replaced, over tuned Adam."""
    return {f"`{name}`": Column(Entry(name)) for name in (*subjects, *ABLATIONS)}


def rate_free(problem: Problem, subjects: Sequence[str]) -> Columns:
    """The optimisers that need no rate or no schedule, over tuned Adam."""
    return {f"`{name}`": Column(Entry(name)) for name in (*subjects, *RATE_FREE)}


def published(problem: Problem, subjects: Sequence[str]) -> Columns:
    """The published multi-task methods, tuned, over tuned Adam."""
    return {f"`{name}`": Column(Entry(name)) for name in PUBLISHED}


def weightings(problem: Problem, subjects: Sequence[str]) -> Columns:
    """On the direction and the rate of `fbls`: the mean over the seeds, and half their range."""
    names = ["sum", *subjects, *WEIGHTINGS, *(["best_ratio"] if problem.two_terms else [])]
    alone = (Entry("single_task", knob=task + 1) for task in range(problem.single_tasks))
    return {str(e): Column(e, None) for e in (*map(Entry, names), *alone)}


TABLES: dict[str, Callable[[Problem, Sequence[str]], Columns]] = {
    table.__name__: table
    for table in (
        default,
        steps,
        decayed,
        cost,
        no_schedule,
        longer,
        units,
        ablation,
        rate_free,
        published,
        weightings,
    )
}
