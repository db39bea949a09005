"""Format a classifier run's metrics and settings for the terminal and for JSON."""

import math
from typing import Any, get_args

import numpy as np

from feint.classifiers.metrics import Proportion, list_query_checkpoints
from feint.classifiers.records import Status
from feint.classifiers.results import Run
from feint.core.arrays import LEVELS
from feint.core.formatting import (
    describe_interval,
    format_count,
    format_eps,
    format_expected_count,
    format_percent,
    format_versions,
)
from feint.core.results import LabeledRows

MAX_QUERY_CHECKPOINTS = 5
"""Number of query counts at which the summary reports progress."""


def build_json_metrics(run: Run, has_input_mismatch: bool = False) -> dict[str, Any]:
    """Return the JSON summary, in which a metric that is undefined or would mislead is None."""
    metrics = run.metrics
    fields: dict[str, Any] = {"kind": "classifier", "complete": run.complete, "n": run.size}
    for name, value, proportion in (
        ("clean_accuracy", run.clean_accuracy, metrics.clean_accuracy),
        ("robust_accuracy", None if has_input_mismatch else run.robust_accuracy, metrics.robust_accuracy),
        ("white_box_robust_accuracy", run.white_box_robust_accuracy, run.white_box_metrics.robust_accuracy),
        ("success_rate", None if has_input_mismatch else run.success_rate, metrics.success_rate),
    ):
        fields |= {name: value, f"{name}_interval": None if value is None else proportion.interval}
    fields["white_box_failure"] = run.white_box_failure
    fields["counts"] = {status: metrics.status_counts[status] for status in get_args(Status)}
    if run.threat.eps is None:
        fields["median_distance_by_queries"] = _get_distance_checkpoints(run)
    else:
        fields["success_by_queries"] = checkpoints = _get_success_checkpoints(run)
        fields["median_queries"] = _replace_infinity(metrics.median_queries) if checkpoints else None
    return fields | {
        "queries": metrics.query_count,
        "setup_queries": run.setup_queries,
        "invalid_answers": metrics.invalid_output_count,
        "abstentions": metrics.abstention_count,
        "random_inputs": metrics.stochastic_input_count,
        "batch_dependent_inputs": metrics.batch_dependent_count,
        "flat_inputs": metrics.tied_input_count,
        "misleading_score_inputs": metrics.misleading_score_count,
        "retries": run.retries,
        "max_queries": run.max_queries,
        "threat": run.threat.model_dump(),
        "effective_eps": run.effective_eps,
        "targeted": run.targeted,
        "surrogates": run.surrogates,
        "white_box": run.white_box,
        "labels": "given" if run.labelled else "predicted",
        "budget": run.budget,
        "methods": run.methods,
        "seed": run.seed,
        "inputs": run.form,
        "versions": run.versions,
    }


def build_result_rows(run: Run) -> LabeledRows:
    """Return the terminal rows with the metrics of a complete run."""
    metrics = run.metrics
    rows = [("Clean accuracy", _format_proportion(metrics.clean_accuracy) if run.labelled else "unknown")]
    if run.threat.eps is not None:
        label = run.accuracy_name.capitalize() + ", errors as not robust" * bool(run.counts["error"])
        rows.append((label, _format_proportion(metrics.robust_accuracy)))
        white_box = _format_proportion(run.white_box_metrics.robust_accuracy)
        label = f"White-box {run.accuracy_name}"
        rows.append((label, "not measured (see below)" if run.white_box_failure else white_box))
    if metrics.attacked_records:
        label = "Attack success rate" + ", any distance" * (run.threat.eps is None)
        rows.append((label, _format_proportion(metrics.success_rate)))
    rows.append(
        ("Inputs", ", ".join(f"{metrics.status_counts[status]} {status}" for status in get_args(Status)))
    )
    if not metrics.attacked_records:
        return rows
    if run.threat.eps is not None:
        rates = ", ".join(f"{rate:.0%} by {count:,}" for count, rate in _get_success_checkpoints(run).items())
        rows.append(("Success by queries", f"{rates} (of {metrics.success_rate.total} attacked inputs)"))
        median = format_median_queries(run)
        return [*rows, ("Median queries", f"{median} (inputs not fooled count as above the budget)")]
    median = _describe_distance(run, metrics.median_distance)
    rows.append(("Median distance", f"{median} (inputs not fooled count as infinitely distant)"))
    *earlier, _ = _get_distance_checkpoints(run).items()
    if medians := ", ".join(f"{value:.3g} by {count:,}" for count, value in earlier if value is not None):
        rows.append(("Distance by queries", medians))
    return rows


def build_setting_rows(run: Run) -> LabeledRows:
    eps, effective_eps = run.threat.eps, run.effective_eps
    bound = "minimum-norm" if eps is None else f"eps {_describe_distance(run, eps)}"
    goal = "targeted" if run.targeted else "untargeted"
    rows = [("Threat model", f"{describe_access(run)}, {run.threat.norm.capitalize()}, {bound}, {goal}")]
    if eps and effective_eps is not None and not math.isclose(effective_eps, eps, rel_tol=1e-6):
        rows.append(
            ("Effective eps", f"{effective_eps:.4g} ({effective_eps * LEVELS:.3g}/255) on the 8-bit grid")
        )
    budget = f"{run.budget:,} queries per input; {run.metrics.query_count:,} used"
    budget += f", and {run.setup_queries:,} for setup" if run.setup_queries else ""
    return [*rows, ("Budget", budget), *build_shared_setting_rows(run)]


def build_shared_setting_rows(run: Run) -> LabeledRows:
    """Return the settings that do not depend on eps."""
    (low, high), is_l0 = run.form["bounds"], run.threat.norm == "l0"
    if np.ndim(low):
        units = "features changed" if is_l0 else "fractions of each feature's own range"
    else:
        units = f"{get_element_name(run)}s changed" if is_l0 else "fractions of the input range"
        units += (
            f"; inputs span {low:g} to {high:g}, {'on the 8-bit grid' if run.is_quantized else 'continuous'}"
        )
    methods = ", ".join(method["name"] for method in run.methods)
    methods += f", with {format_count(run.surrogates, 'surrogate')}" if run.surrogates else ""
    return [
        ("Units", units),
        ("Method", f"{methods}; seed {run.seed}"),
        ("Versions", format_versions(run.versions)),
    ]


def describe_access(run: Run) -> str:
    """Return the attack's category, with what it observes."""
    if run.white_box:
        return "WHITE-BOX (reads gradients)"
    category = "decision-based" if run.threat.access == "label" else "score-based"
    return f"{category} ({describe_visible_output(run)})"


def describe_visible_output(run: Run) -> str:
    access, k = run.threat.access, run.threat.k or 1
    if access == "label":
        return "only the label" if k == 1 else f"the top {k} labels"
    return "all scores" if access == "scores" else f"the top {format_count(k, 'score')}"


def get_element_name(run: Run) -> str:
    return "feature" if run.is_tabular else "pixel"


def has_level_units(run: Run) -> bool:
    """Return whether distances are written in 8-bit levels, which holds for Linf on images."""
    return run.threat.norm == "linf" and not run.is_tabular


def format_distance(run: Run, distance: float) -> str:
    """Format a distance or a radius in the run's norm."""
    if not math.isfinite(distance):
        return "not found"
    if run.threat.norm == "l0":
        return f"{distance:,g} {get_element_name(run)}{'s' * (distance != 1)}"
    return format_eps(distance) if has_level_units(run) else f"{distance:.4g}"


def format_median_queries(run: Run) -> str:
    median = run.metrics.median_queries
    return f"{median:,.0f}" if math.isfinite(median) else f"over {run.budget:,}"


def describe_proportion(proportion: Proportion) -> str:
    interval = describe_interval(proportion.interval, format_percent)
    return f"{format_expected_count(proportion.count)} of {proportion.total:,}; {interval}"


def _format_proportion(proportion: Proportion) -> str:
    return f"{format_percent(proportion.value)}  ({describe_proportion(proportion)})"


def _describe_distance(run: Run, distance: float) -> str:
    """Format a distance like `format_distance`, but for Linf on images as a decimal and in levels."""
    if has_level_units(run) and math.isfinite(distance):
        return f"{distance:.4g} ({distance * LEVELS:.3g}/255)"
    return format_distance(run, distance)


def _get_query_checkpoints(run: Run) -> list[int]:
    """Return round query counts that end at the budget, or none if the run has no attack metrics."""
    if not (run.complete and run.metrics.attacked_records):
        return []
    return list_query_checkpoints(run.budget)[-MAX_QUERY_CHECKPOINTS:]


def _get_success_checkpoints(run: Run) -> dict[int, float]:
    counts = _get_query_checkpoints(run)
    rates = run.metrics.compute_success_curve(counts)
    return {count: rate.value for count, rate in zip(counts, rates, strict=True)}


def _get_distance_checkpoints(run: Run) -> dict[int, float | None]:
    counts = _get_query_checkpoints(run)
    medians = run.metrics.compute_distance_curve(counts).tolist() if counts else []
    return dict(zip(counts, map(_replace_infinity, medians), strict=True))


def _replace_infinity(value: float) -> float | None:
    return value if math.isfinite(value) else None
