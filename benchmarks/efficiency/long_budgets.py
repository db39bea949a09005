"""Compare `auto` with the best baseline at 5,000 and 10,000 queries, and plot the curves."""

from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.efficiency.cases import find_case
from benchmarks.efficiency.curves import (
    QUERY_GRID,
    format_curve,
    measure_baseline_envelope,
    measure_curve,
    print_row,
)
from benchmarks.victims import create_argument_parser

CASE_NAMES = [
    "cifar10-lenet-natural, scores, Linf 2/255",
    "cifar10-lenet-natural, scores, Linf 8/255, targeted",
    "cifar10-cnn-adv, scores, L2 1",
    "mnist-cnn-adv, scores, Linf 0.3",
    "mnist-cnn-trades, scores, Linf 0.3",
    "cifar10-lenet-natural, label, L2",
    "cifar10-cnn-adv, label, Linf",
]
CHECKPOINTS = (5000, 10_000)
"""The query counts at which results are printed."""


def main() -> None:
    argument_parser = create_argument_parser(__doc__)
    argument_parser.add_argument("--figure", type=Path, help="output file of the plot")
    arguments = argument_parser.parse_args()
    figure, axes_grid = plt.subplots(2, 4, figsize=(13, 6), layout="constrained")
    is_plotted = QUERY_GRID >= 50
    print_row("Victim and threat model", "n", "`auto`", "Best baseline", header=True)
    for case, axes in zip(map(find_case, CASE_NAMES), axes_grid.flat, strict=False):
        curves = {
            "auto": measure_curve(arguments.assets, case, "auto", CHECKPOINTS[-1]),
            "best baseline": measure_baseline_envelope(arguments.assets, case),
        }
        print_row(case, case.input_count, *(format_curve(curve, CHECKPOINTS) for curve in curves.values()))
        for name, curve in curves.items():
            axes.semilogx(QUERY_GRID[is_plotted], curve[is_plotted], label=name)
        axes.set_title(str(case).replace(", ", "\n", 1), fontsize=10)
        axes.set(xlabel="Queries", ylabel="Inputs fooled" if case.threat.eps else "Median distance", ylim=0)
    axes_grid[0, 0].legend()
    axes_grid[-1, -1].remove()
    if arguments.figure:
        figure.savefig(arguments.figure, dpi=80)


if __name__ == "__main__":
    main()
