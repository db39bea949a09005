"""Print, per victim and threat model, how many times more queries the best baseline needs than `auto`."""

from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from benchmarks.efficiency.cases import AUTO_BUDGET, AUTO_CHECKPOINTS, CASE_GROUPS, CHECKPOINTS, BenchmarkCase
from benchmarks.efficiency.curves import (
    compute_query_ratio,
    format_curve,
    format_query_ratio,
    format_values,
    measure_baseline_envelope,
    measure_curve,
    print_row,
)
from benchmarks.victims import create_argument_parser
from feint.core.arrays import Array

MIN_SINGLE_SEED_RATIO = 2
"""A case whose first seed gives a smaller query ratio is averaged over `SEED_COUNT` seeds."""
SEED_COUNT = 3
"""The number of seeds of an averaged curve."""


def measure_auto_curve(assets: Path, case: BenchmarkCase, baseline: Array) -> tuple[Array, int]:
    """Return the mean curve of `auto` and its number of seeds."""
    ratio, _ = compute_query_ratio(case, measure_curve(assets, case, "auto", AUTO_BUDGET), baseline)
    seed_count = SEED_COUNT if ratio < MIN_SINGLE_SEED_RATIO else 1
    curves = [measure_curve(assets, case, "auto", AUTO_BUDGET, seed) for seed in range(seed_count)]
    return np.mean(curves, axis=0), seed_count


def main() -> None:
    argument_parser = create_argument_parser(__doc__)
    argument_parser.add_argument(
        "--only", default="", help="run only the cases whose name contains this text"
    )
    arguments = argument_parser.parse_args()

    ratios = {}
    for title, cases in CASE_GROUPS.items():
        print_row(
            title, "n", "`auto`", "feint's baselines", "Reference implementations", "Ratio", header=True
        )
        for case in (case for case in cases if arguments.only in str(case)):
            baseline = measure_baseline_envelope(arguments.assets, case)
            builtin_baseline = measure_baseline_envelope(
                arguments.assets, replace(case, reference_results=())
            )
            curve, seed_count = measure_auto_curve(arguments.assets, case, baseline)
            ratios[case], _ = compute_query_ratio(case, curve, baseline)
            print_row(
                case,
                f"{case.input_count} × {seed_count}" if seed_count > 1 else case.input_count,
                format_curve(curve, AUTO_CHECKPOINTS),
                format_curve(builtin_baseline, CHECKPOINTS),
                format_values(case.reference_results),
                format_query_ratio(case, curve, baseline),
            )
    print()
    for input_type, is_quantized in (("float", False), ("8-bit", True)):
        selected = [
            ratio
            for case, ratio in ratios.items()
            if case.reference_results and case.is_quantized == is_quantized and ratio > 0
        ]
        if selected:
            averages = f"geometric mean {geometric_mean(selected):.2f}, median {median(selected):.2f}"
            print(
                f"Query ratio over the {len(selected)} {input_type} cases with reference results: {averages}"
            )


if __name__ == "__main__":
    main()
