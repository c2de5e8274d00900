"""Times every contender on the device that JAX finds, and writes the tables to OUT/tables.md.

Run it alone on the machine. Each workload is saved as it ends; delete OUT to measure afresh.
`fbls_adam` is `fbls` with `optimizer=optax.scale_by_adam()`. A "bare" contender calls `tx.update`
in one program, and the others that take a Jacobian use `make_step`.
"""

import argparse
import functools
import time
from pathlib import Path

from benchmarks.speed.measure import EVERYTHING, Job, measure
from benchmarks.speed.tables import report
from benchmarks.speed.workloads import SCALING, WORKLOADS
from benchmarks.workers import run_jobs, share_gpu

_BATCHES = ("small", "large")
_FOR_TWO_CORES = [name for name in WORKLOADS if name != "large_transformer"]

_CORE = ("adam", "fbls_adam", "fbls")
_RULES = (*_CORE, "muon", "fbls_adam bare")
_SEARCHES = (*_RULES, "sgd", "fbls_sgd")
_QUICK = (
    Job("timed", "large_transformer", 8, _RULES),
    Job("timed", "resnet_full", 256, _SEARCHES),
    Job("timed", "dense_full", 8, (*_SEARCHES, "torchjd")),
    Job("timed", "lenet", 256, (*_SEARCHES, "torch")),
    Job("timed", "transformer", 128, _RULES),
    *(Job("timed", f"stacked_{n}", 512, (*_RULES, "torchjd")) for n in (2, 10, 40)),
    Job("timed", "pinn", 4096, _RULES),
    Job("timed", "own_rows_segments", 800, _CORE),
    Job("timed", "own_rows_slices", 800, _CORE),
)
_QUICK_SECONDS = 230


def _jobs(args: argparse.Namespace) -> list[Job]:
    def only(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if name in (args.contenders or names))

    if args.quick:
        return [
            Job(job.group, job.name, job.batch_size, tuple(args.contenders or job.contenders))
            for job in _QUICK
            if args.workloads is None or job.name in args.workloads
        ]
    timed = [
        Job("timed", name, WORKLOADS[name].batch_sizes[-_BATCHES.index(batch)], only(EVERYTHING))
        for name in (_FOR_TWO_CORES if args.workloads is None else args.workloads)
        for batch in args.batches
    ]
    whole = args.workloads is None
    scaled = only((*_CORE, "sgd", "fbls_sgd"))
    scaling = [Job("scaling", name, w.batch_sizes[0], scaled) for name, w in SCALING.items()]
    counts = args.arrays or ((500, 1000, 2000) if whole else ())
    arrays = [Job("arrays", str(count), 8, only(_CORE)) for count in counts]
    return [*dict.fromkeys(timed), *(scaling if whole else ()), *arrays]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/speed"))
    add("--quick", action="store_true", help="the main figures in 4 minutes, on a GPU and 16 cores")
    add("--workloads", nargs="*", choices=WORKLOADS, help="only these, and any --arrays")
    add("--contenders", nargs="+", choices=EVERYTHING)
    add("--batches", nargs="+", choices=_BATCHES, default=_BATCHES)
    add("--arrays", nargs="+", type=int, help="numbers of parameter arrays to time compiling at")
    add("--rounds", type=int, default=5, help="turns of each contender, whose median is kept")
    add("--workers", type=int, help="processes that compile at once; compile times need just one")
    add("--deadline", type=float, help="seconds after which unfinished workloads are stopped")
    args = parser.parse_args()
    share_gpu()
    args.out.mkdir(parents=True, exist_ok=True)

    jobs = _jobs(args)
    workers = args.workers or (len(_QUICK) if args.quick else 1)
    deadline = args.deadline or (_QUICK_SECONDS if args.quick else None)
    patient_until = time.time() + (0.65 * deadline if deadline else float("inf"))
    settings = args.out, args.rounds, workers > 1, patient_until
    missing = [job for job in jobs if job.lacks(args.out)]
    run_jobs(
        {j.label: functools.partial(measure, j, *settings) for j in missing}, workers, deadline
    )

    text = report({job: job.read(args.out) for job in jobs})
    (args.out / "tables.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
