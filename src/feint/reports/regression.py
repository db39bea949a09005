"""The metrics of the regression gate: each compared run's difference from the baseline."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from feint.classifiers.results import Run
from feint.core.limitations import SearchLimitation
from feint.reports.base import GateMetric
from feint.reports.comparison import Comparison
from feint.reports.dispatch import create_run_builder


def build_regression_metrics(comparison: Comparison) -> list[GateMetric]:
    """Return one metric per run after the baseline.

    For classifiers it is the difference in robust accuracy. For agents it is the difference in mean attacked
    return, as a fraction of the magnitude of the baseline's clean return.
    """
    eps, (baseline_entry, *entries) = comparison.eps, comparison.entries
    assert eps is not None
    baseline = comparison.runs[baseline_entry.name]
    baseline_limitations = create_run_builder(baseline).get_gate_metric(eps).limitations
    baseline_drop = sum(item.possible_drop for item in baseline_limitations if item.kind == "trend")
    is_classifier = isinstance(baseline, Run)
    unit = 1 if is_classifier else abs(baseline_entry.clean)
    metrics = []
    for entry in entries:
        run, format_value = comparison.runs[entry.name], comparison.metric.format_value
        name = f"the difference in {comparison.metric.name} of {entry.name} from {baseline_entry.name}"
        if not unit:
            metrics.append(GateMetric(name, None, "The baseline's clean return, which is the unit, is 0."))
            continue
        scale = 1 if is_classifier else abs(entry.clean) / unit
        limitations = [
            _rebase_limitation(item, scale, baseline_drop)
            for item in create_run_builder(run).get_gate_metric(eps).limitations
        ]
        limitations = [item for item in limitations if item.possible_drop > 0]
        remark = f"It went from {format_value(baseline_entry.attacked)} to {format_value(entry.attacked)}."
        metrics.append(
            GateMetric(
                name,
                (entry.attacked - baseline_entry.attacked) / unit,
                remark if is_classifier else f"{remark} The unit is the baseline's clean return.",
                [*_check_equal_attacks(run, baseline), *limitations],
                min_value=-baseline_entry.attacked if is_classifier else GateMetric.min_value,
            )
        )
    return metrics


def _rebase_limitation(limitation: SearchLimitation, scale: float, baseline_drop: float) -> SearchLimitation:
    """Keep only the part of a trend that exceeds the baseline's, as more queries would lower both."""
    if limitation.kind != "trend":
        return limitation
    return replace(limitation, possible_drop=scale * limitation.possible_drop - baseline_drop)


def _check_equal_attacks(run: Any, baseline: Any) -> Iterator[SearchLimitation]:
    """Yield the differences by which a weaker attack on `run` could hide a regression."""
    if run.budget < baseline.budget:
        message = f"Its budget of {run.budget:,} is smaller than the baseline's."
        yield SearchLimitation("validity", message, suggested_budget=baseline.budget)
    method_names, baseline_names = ({method["name"] for method in item.methods} for item in (run, baseline))
    if missing_names := baseline_names - method_names:
        message = (
            f"Only the baseline was attacked with {', '.join(sorted(missing_names))}: use the same methods."
        )
        yield SearchLimitation("validity", message)
    if run.identity["threat"] | {"eps": None} != baseline.identity["threat"] | {"eps": None}:
        yield SearchLimitation("validity", "Its threat model is not the baseline's: use the same one.")
