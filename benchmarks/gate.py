"""Count the gate's false passes and needless inconclusive outcomes, on truncated classifier runs.

A run with a smaller budget makes the first queries of a longer one, so each long run is truncated to many
budgets. The gate judges each at every threshold from 1% to 99% that its measured value meets. A pass is
false if the long run ends below the threshold, and an inconclusive outcome is needless if it does not.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import feint
from benchmarks.victims import create_argument_parser
from feint.classifiers.limitations import MIN_TREND_BUDGET
from feint.classifiers.records import Record

RUNS = {
    "calibration": [
        ("mnist-cnn-natural", "scores", "linf", 0.15, 80, 4000, "auto"),
        ("cifar10-cnn-adv", "scores", "linf", 4 / 255, 80, 4000, "auto"),
        ("mnist-cnn-natural", "label", "linf", 0.2, 60, 4000, "auto"),
        ("cifar10-cnn-adv", "label", "linf", 8 / 255, 70, 4000, "auto"),
        ("mnist-cnn-natural", "scores", "linf", None, 25, 3000, "auto"),
        ("cifar10-cnn-adv", "scores", "linf", 8 / 255, 80, 4000, "square"),
    ],
    "held out": [
        ("cifar10-lenet-natural", "scores", "linf", 2 / 255, 100, 4000, "auto"),
        ("mnist-cnn-adv", "scores", "linf", 0.3, 50, 4000, "auto"),
        ("cifar10-lenet-natural", "label", "linf", 2 / 255, 70, 4000, "auto"),
        ("mnist-cnn-adv", "scores", "linf", 0.1, 30, 2000, "auto"),
        ("cifar10-lenet-natural", "scores", "l2", None, 35, 3000, "auto"),
        ("cifar10-lenet-natural", "scores", "linf", 4 / 255, 80, 4000, "square"),
        ("cifar10-resnet20-natural", "scores", "linf", 4 / 255, 40, 2000, "auto"),
        ("mnist-cnn-adv", "label", "linf", 0.4, 40, 4000, "auto"),
    ],
}
"""(victim, access, norm, eps, input count, budget, method) by split. No victim is in both."""
BUDGETS = (4, 8, 16, 32, 64, 100, 150, 200, 250, 350, 500, 700, 1000)
MIN_BUDGET_RATIO = 3
"""A run is truncated only to budgets this many times smaller than its own."""
DISTANCE_QUANTILES = (0.1, 0.3, 0.6)
"""A minimum-norm run is judged at these quantiles of its final distances."""
LARGE_ERROR = 0.05
"""A false pass is large if the long run ends this far below the threshold."""


def truncate_record(record: Record, threat: feint.Threat, budget: int) -> Record:
    """Return the record that the search had after `budget` queries."""
    if record.queries <= budget:
        return replace(record, budget=budget)
    trace = tuple(entry for entry in record.trace if entry[0] <= budget)
    is_fooled = bool(trace) if threat.eps is None else record.status == "fooled" and trace == record.trace
    return replace(
        record,
        status="fooled" if is_fooled else "held",
        distance=trace[-1][1] if is_fooled else None,
        queries=budget,
        budget=budget,
        trace=trace,
    )


def count_outcomes(run: feint.Run, budget: int) -> Counter[str]:
    """Judge `run`, truncated to `budget`, at every radius and threshold."""
    records = [truncate_record(record, run.threat, budget) for record in run.records]
    # The method name auto exempts Square from the limitation of unvalidated scores, which hides its trend.
    short_run = replace(run, records=records, budget=budget, methods=[{"name": "auto"}])
    counts = Counter[str]()
    for eps in [run.threat.eps] if run.threat.eps else np.quantile(run.metrics.distances, DISTANCE_QUANTILES):
        final_value = run.robust_accuracy_at(eps)
        assert final_value is not None
        for threshold in np.arange(1, 100) / 100:
            if (result := feint.gate(short_run, threshold, eps=eps)).outcome == "failed":
                break
            if final_value < threshold:
                counts["unsafe"] += 1
                counts["false passes"] += result.passed
                counts["large false passes"] += result.passed and bool(final_value < threshold - LARGE_ERROR)
            else:
                counts["safe"] += 1
                counts["needless inconclusive"] += not result.passed
    return counts


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("benchmarks/.cache/gate"), help="the runs' directory"
    )
    arguments = parser.parse_args()
    directory, run_index = arguments.assets / "classifiers", 0
    for split, settings in RUNS.items():
        totals: dict[str, Counter[str]] = {}
        for victim, access, norm, eps, input_count, long_budget, method in settings:
            run_directory, run_index = arguments.out / f"r{run_index:02}", run_index + 1
            if not run_directory.exists() or not (run := feint.load_run(run_directory)).complete:
                data = np.load(directory / f"{victim.split('-')[0]}-test.npz")
                run = feint.evaluate(
                    directory / f"{victim}.onnx",
                    data["images"][:input_count],
                    data["labels"][:input_count],
                    feint.Threat(access=access, norm=norm, eps=eps),
                    budget=long_budget,
                    method=method,
                    white_box=False,
                    out=run_directory,
                )
            assert isinstance(run, feint.Run)
            for budget in (item for item in BUDGETS if item * MIN_BUDGET_RATIO <= long_budget):
                group = "4 to 150" if budget < MIN_TREND_BUDGET else "200 to 1,000"
                totals.setdefault(group, Counter()).update(count_outcomes(run, budget))
        for group, counts in totals.items():
            print(f"{split}, budgets {group}: {dict(sorted(counts.items()))}", flush=True)


if __name__ == "__main__":
    main()
