"""The CI gate: judge a result against thresholds, as passed, failed or inconclusive."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from feint.benchmarks.results import Benchmark
from feint.classifiers.replay.results import Replay
from feint.classifiers.threat_model import Threat
from feint.core.errors import FeintError
from feint.core.limitations import SearchLimitation
from feint.core.results import RunWarning
from feint.reports import create_builder
from feint.reports.base import GateMetric, RunReportBuilder
from feint.reports.comparison import Comparison
from feint.reports.dispatch import create_run_builder
from feint.reports.gate_result import GateCheck, GateResult
from feint.reports.regression import build_regression_metrics
from feint.reports.sweep import SweepReportBuilder
from feint.sweeps.results import Sweep

THRESHOLD_TOLERANCE = 1e-12
"""A value this far below the threshold equals it, up to rounding error."""
MAX_DECIMALS = 8
"""Maximum number of decimals with which a failing percentage is distinguished from the threshold."""


def gate(
    result: Any,
    fail_under: float | None = None,
    *,
    eps: float | None = None,
    fail_under_white_box: float | None = None,
    fixed_budget: bool = False,
) -> GateResult:
    """Compare a classifier's robust accuracy, or an agent's retained return, with a threshold.

    A value below the threshold fails. Any other passes only if a search ran, was not blinded, and has a
    trend that stays above the threshold; otherwise the outcome is inconclusive.

    Args:
        result: A run, a sweep, a comparison or a replay.
        fail_under: The minimum value that passes, as a fraction. For a comparison, the minimum difference
            from the baseline: -0.02 allows a drop of two points.
        eps: The radius to evaluate at: any for a minimum-norm run, and for a sweep one of its own
            (by default the largest).
        fail_under_white_box: The minimum for a classifier's white-box robust accuracy.
        fixed_budget: Whether the attacker is limited to the run's budget, so that the trend is irrelevant.

    Raises:
        FeintError: If no threshold is given, or the result has no such metric.
    """
    if fail_under is None and fail_under_white_box is None:
        raise FeintError("a gate needs a threshold; give fail_under or fail_under_white_box")
    if isinstance(result, Benchmark):
        raise FeintError("a benchmark has no single result to gate; gate one of its runs")
    builder = create_builder(result)
    if isinstance(result, Comparison):
        if fail_under is None or fail_under_white_box is not None or eps is not None:
            raise FeintError("a comparison's gate takes fail_under and fixed_budget; give eps to compare")
        validate_gate(result.metric.baseline.threat, None, result.eps)
        _validate_threshold(fail_under, min_threshold=-1 if _is_classifier(result) else -math.inf)
        metrics = [(metric, fail_under) for metric in build_regression_metrics(result)]
    elif isinstance(result, Replay):
        if fail_under is None or fail_under_white_box is not None or eps is not None:
            raise FeintError("a replay's gate takes only fail_under; give eps to replay")
        _validate_threshold(fail_under, min_threshold=0)
        metrics = [(GateMetric("the accuracy on the examples", result.accuracy), fail_under)]
    else:
        eps = _select_eps(result, fail_under, eps, fail_under_white_box)
        assert isinstance(builder, RunReportBuilder | SweepReportBuilder)
        metrics = [
            (_get_error_metric(builder.error, name) if builder.error else get_metric(eps), threshold)
            for name, get_metric, threshold in (
                ("black-box result", builder.get_gate_metric, fail_under),
                ("white-box result", builder.get_white_box_gate_metric, fail_under_white_box),
            )
            if threshold is not None
        ]
    checks = tuple(_apply_threshold(metric, threshold, fixed_budget) for metric, threshold in metrics)
    return GateResult(checks, tuple(builder.warnings))


def validate_gate(
    threat: Any, fail_under: float | None, eps: float | None = None, fail_under_white_box: float | None = None
) -> None:
    """Raise `FeintError` if a gate could not be evaluated. It needs no run, so it can precede all queries."""
    is_classifier = isinstance(threat, Threat)
    for threshold in (fail_under, fail_under_white_box):
        if threshold is not None:
            _validate_threshold(threshold, min_threshold=0 if is_classifier else -math.inf)
    if fail_under_white_box is not None and (not is_classifier or threat.eps is None):
        raise FeintError(
            "fail_under_white_box (--fail-under-white-box) is for a classifier evaluated with an eps; "
            "use fail_under"
        )
    if threat.eps is None and (eps is None or not is_classifier):
        time = ", also later to `feint report`" if is_classifier else " when you evaluate"
        raise FeintError(f"a gate needs a radius to evaluate at; give eps (--eps){time}")
    if getattr(threat, "goal", None) is not None:
        raise FeintError("a gate tests the return, which an attack with a goal does not lower; omit the goal")


def _validate_threshold(threshold: float, min_threshold: float) -> None:
    if not isinstance(threshold, Real) or not (math.isfinite(threshold) and min_threshold <= threshold <= 1):
        raise FeintError(f"the gate's threshold is {threshold!r}, but must be a fraction; write 0.6 or 60%")


def _is_classifier(comparison: Comparison) -> bool:
    return isinstance(comparison.metric.baseline.threat, Threat)


def _select_eps(
    result: Any, fail_under: float | None, eps: float | None, fail_under_white_box: float | None
) -> float:
    """Validate the gate of a run or a sweep, and return the radius at which it applies."""
    run = result.first if isinstance(result, Sweep) else result
    builder = create_run_builder(run)
    validate_gate(run.threat, fail_under, eps, fail_under_white_box)
    if run.threat.eps is not None:
        return builder.select_eps(result.eps if isinstance(result, Sweep) else [run.threat.eps], eps)
    assert eps is not None
    return builder.resolve_eps(eps)


def _get_error_metric(error: RunWarning, name: str) -> GateMetric:
    """Return the metric of a result without valid metrics. Only an unfinished one can still pass."""
    if error.code == "unfinished":
        return GateMetric(name, None, limitations=[SearchLimitation("validity", str(error))])
    return GateMetric(name, None, str(error))


def _apply_threshold(metric: GateMetric, threshold: float, fixed_budget: bool) -> GateCheck:
    limitations = [item for item in metric.limitations if item.kind == "validity" or not fixed_budget]
    if metric.value is None:
        reason = _join_sentences(metric.remark, *(item.message for item in limitations))
        return GateCheck(metric.name, "inconclusive" if limitations else "failed", reason, threshold)
    if metric.value < threshold - THRESHOLD_TOLERANCE:
        value_text = _format_failing_value(metric.value, threshold)
        reason = _join_sentences(f"{metric.name} is {value_text}, below {100 * threshold:g}%.", metric.remark)
        return GateCheck(metric.name, "failed", reason, threshold, metric.value)

    statement = f"{metric.name} is {metric.value:.1%}, at least {100 * threshold:g}%"
    total_drop = sum(item.possible_drop for item in limitations)
    lower_estimate = max(metric.value - total_drop, metric.min_value if total_drop < math.inf else -math.inf)
    if lower_estimate >= threshold - THRESHOLD_TOLERANCE:
        scope = "This holds only for an attacker with this budget." if fixed_budget else ""
        reason = _join_sentences(f"{statement}.", metric.remark, scope)
        return GateCheck(metric.name, "passed", reason, threshold, metric.value)

    if math.isfinite(lower_estimate):
        statement += f", but may be as low as {_format_failing_value(lower_estimate, threshold)}."
    else:
        statement += ", but this search cannot show it."
        limitations = [item for item in limitations if item.kind != "trend"]
    budget = _suggest_budget(limitations, metric.value - threshold)
    advice = f"Resume with a budget of {budget:,} (`feint resume RUN --budget {budget}`)." if budget else ""
    if budget and all(item.kind != "validity" for item in limitations):
        advice += " If an attacker has no more than the present budget, set fixed_budget (--fixed-budget)."
    reason = _join_sentences(statement, metric.remark, *(item.message for item in limitations), advice)
    return GateCheck(metric.name, "inconclusive", reason, threshold, metric.value, budget)


def _suggest_budget(limitations: Sequence[SearchLimitation], margin: float) -> int | None:
    """Return the largest suggested budget, or None if the other limitations alone exceed `margin`."""
    permanent_drop = sum(item.possible_drop for item in limitations if item.suggested_budget is None)
    if permanent_drop > margin + THRESHOLD_TOLERANCE:
        return None
    return max(filter(None, (item.suggested_budget for item in limitations)), default=None)


def _format_failing_value(value: float, threshold: float) -> str:
    """Format a percentage with enough decimals that it is not rounded up to `threshold`."""
    decimals = 1
    while decimals < MAX_DECIMALS and f"{value:.{decimals}%}" == f"{threshold:.{decimals}%}":
        decimals += 1
    return f"{value:.{decimals}%}"


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
