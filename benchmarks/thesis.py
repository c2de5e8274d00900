"""The comparisons of Filatov and Merkulov: test error against epochs and against time.

FBLS (`fbls_sgd`) is compared with MGDA-UB at constant rates and with classical backtracking.
Each number in --rates serves as a constant rate and as both searches' upper bound.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure

from examples import cifar10, multimnist, training

BASELINES = {"mgda_ub": "Constant rate", "mgda_backtracking": "Classical backtracking"}
CLOCKS = {"seconds": "Training time (s)", "cpu_seconds": "Training CPU time (s)"}


def plot_comparison(
    curves: Mapping[tuple[str, float], pd.DataFrame], baseline: str, clock: str, title: str
) -> Figure:
    """Draws FBLS solid and the baseline dashed, in one colour per rate."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    figure.suptitle(f"{title}: FBLS against {BASELINES[baseline].lower()}")
    rates = sorted({rate for _, rate in curves})
    methods = {"fbls_sgd": ("FBLS", "-"), baseline: (BASELINES[baseline], "--")}
    x_axes = {"epoch": "Epoch", clock: CLOCKS[clock]}
    for axes, (x, x_label) in zip(figure.subplots(1, 2, sharey=True), x_axes.items(), strict=True):
        for optimizer, (name, style) in methods.items():
            for index, rate in enumerate(rates):
                curve = curves[optimizer, rate]
                axes.plot(curve[x], curve.error, f"C{index}{style}", label=f"{name}, {rate:g}")
        axes.set(xlabel=x_label, yscale="log")
        axes.yaxis.set_major_formatter(ticker.ScalarFormatter())
        axes.yaxis.set_minor_formatter(ticker.ScalarFormatter())
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].set_ylabel("Test error (%)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def summarize(curve: pd.DataFrame, steps: pd.DataFrame, clock: str) -> dict[str, float]:
    last = curve.iloc[-1]
    summary = {"test error (%)": last.error, f"{clock} an epoch": last[clock] / last.epoch}
    if "step_size" in steps:
        summary |= {"median step": steps.step_size.median(), "mean trials": steps.num_trials.mean()}
    return summary


def main(argv: Sequence[str] | None = None) -> None:
    parser = training.make_parser("thesis", __doc__, epochs=4, batch_size=256, width=64)
    parser.add_argument("--data", type=Path, required=True, help="the data set's folder")
    parser.add_argument("dataset", choices=["multimnist", "cifar10"])
    parser.add_argument("--rates", nargs="+", type=training.rate, default=[0.1, 0.3, 1.0, 10.0])
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--clock", choices=CLOCKS, default="seconds")
    args = training.parse(parser, argv)
    if args.dataset == "cifar10":
        experiment = cifar10.make_experiment(args.data, args.width)
    else:
        experiment = multimnist.make_experiment(args.data)

    curves, rows = {}, {}
    for rate in args.rates:
        for optimizer in ("fbls_sgd", *args.baselines):
            own = {"optimizer": optimizer, "learning_rate": rate}
            own["output"] = args.output / training.Options(optimizer, rate).label
            run, *_ = experiment.run(argparse.Namespace(**vars(args) | own))[1].values()
            curve = curves[optimizer, rate] = run.table("metrics")
            curve["error"] = 100 * (1 - curve.accuracy)
            rows[optimizer, rate] = summarize(curve, run.table("steps"), args.clock)
    for baseline in args.baselines:
        figure = plot_comparison(curves, baseline, args.clock, experiment.name)
        figure.savefig(args.output / f"{args.dataset}_{baseline}.png", dpi=90)
    table = pd.DataFrame(rows).T.rename_axis(["optimizer", "rate"]).sort_index()
    table.to_csv(args.output / "summary.csv")
    print(f"\n{table.to_string(float_format='{:.3g}'.format, na_rep='')}\n\nPlots: {args.output}")


if __name__ == "__main__":
    training.run_main(main)
