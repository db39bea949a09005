"""A classifier's charts: attack success rate and distance against queries, robust accuracy against eps."""

import math
from collections.abc import Sequence

import numpy as np

from feint.classifiers.metrics import Proportion
from feint.classifiers.results import Run
from feint.core.arrays import LEVELS, Array
from feint.core.formatting import format_count
from feint.reports.classifier.summary import format_distance, get_element_name, has_level_units
from feint.reports.plotting import ATTACKED_COLOR, MAX_CURVE_POINTS, Axis, Chart, Series, get_color

MAX_LINEAR_BUDGET = 300
"""A larger budget gets a logarithmic query axis."""
DISTANCE_QUANTILE = 0.95
"""The quantile of the distances at which the eps axis ends, because outliers would compress the curve."""
DISTANCE_MARGIN = 1.1
"""Factor by which the eps axis extends beyond that quantile."""
DISTANCE_CURVE_POINTS = 40
"""Number of logarithmically spaced query counts at which the median distance is plotted."""
BAND_CAPTION = "The band is a 95% confidence interval."


def create_success_series(
    run: Run, eps: float = math.inf, label: str = "", color: str = ATTACKED_COLOR, *, has_band: bool = False
) -> Series | None:
    """Return the attack success rate by queries, within `eps` for a minimum-norm run."""
    if not run.metrics.attacked_records:
        return None
    query_counts = _select_breakpoints(run.metrics.get_queries_to_success(eps), 1, run.budget)
    rates = run.metrics.compute_success_curve(query_counts, eps)
    return _create_step_series(label, query_counts, rates, color, has_band)


def create_success_chart(budget: int, series: Sequence[Series | None], caption: str) -> Chart | None:
    if not any(series):
        return None
    x, y = _create_query_axis(budget), create_fraction_axis("Attack success rate")
    return Chart(
        "success-by-queries", f"{y.label} against queries", x, y, list(filter(None, series)), caption
    )


def create_run_success_chart(run: Run) -> Chart | None:
    caption = f"Of the {format_count(len(run.metrics.attacked_records), 'attacked input')}"
    eps = run.metrics.median_distance if run.threat.eps is None else math.inf
    if math.isfinite(eps):
        caption += f", fooled within the median distance, {format_distance(run, eps)}"
    series = create_success_series(run, eps, has_band=True)
    return create_success_chart(run.budget, [series], f"{caption}. {BAND_CAPTION}")


def create_accuracy_chart(runs: dict[str, Run]) -> Chart | None:
    """Return the robust accuracy against eps of minimum-norm `runs`, by name."""
    first = next(iter(runs.values()))
    distances = [run.metrics.distances[np.isfinite(run.metrics.distances)] for run in runs.values()]
    quantiles = [
        np.quantile(values, DISTANCE_QUANTILE, method="higher") for values in distances if values.size
    ]
    if not quantiles:
        return None
    series = []
    for index, (label, run) in enumerate(runs.items()):
        eps_values = _select_breakpoints(distances[index], 0, DISTANCE_MARGIN * max(quantiles))
        accuracies = run.metrics.compute_accuracy_curve(eps_values)
        positions = eps_values * get_distance_scale(first)
        series.append(_create_step_series(label, positions, accuracies, get_color(index), len(runs) == 1))
    caption = "The fraction of all inputs with no adversarial example found within each radius."
    x, y = Axis(get_distance_label(first)), create_fraction_axis(first.accuracy_name.capitalize())
    return Chart("accuracy-by-eps", f"{y.label} against eps", x, y, series, caption)


def create_distance_chart(run: Run) -> Chart | None:
    if not math.isfinite(run.metrics.median_distance):
        return None
    query_counts = np.unique(np.geomspace(1, run.budget, DISTANCE_CURVE_POINTS).round())
    medians = run.metrics.compute_distance_curve(query_counts) * get_distance_scale(run)
    series = Series("", query_counts[np.isfinite(medians)], medians[np.isfinite(medians)])
    caption = "The curve starts where half of the attacked inputs had been fooled."
    return create_median_distance_chart(run, [series], caption)


def create_median_distance_chart(run: Run, series: Sequence[Series | None], caption: str) -> Chart | None:
    """Return the chart of `series`, with the budget and the distance unit of `run`."""
    if not any(series):
        return None
    x, y = _create_query_axis(run.budget), Axis(get_distance_label(run), included_values=(0,))
    title = "Median distance against queries"
    return Chart("distance-by-queries", title, x, y, list(filter(None, series)), caption)


def create_fraction_axis(label: str) -> Axis:
    return Axis(label, "fraction", included_values=(0, 1))


def _create_query_axis(budget: int) -> Axis:
    is_logarithmic = budget > MAX_LINEAR_BUDGET
    return Axis("Queries per input", "count", is_logarithmic, included_values=(1 if is_logarithmic else 0,))


def get_distance_scale(run: Run) -> int:
    return LEVELS if has_level_units(run) else 1


def get_distance_label(run: Run) -> str:
    if run.threat.norm == "l0":
        return f"{get_element_name(run).capitalize()}s changed"
    return f"{run.threat.norm.capitalize()} distance" + ", in 255ths" * has_level_units(run)


def _select_breakpoints(values: Array, start: float, stop: float) -> Array:
    """Return `start`, `stop` and at most `MAX_CURVE_POINTS` of the `values` up to `stop`, sorted."""
    values = np.unique(values[values <= stop])
    if values.size > MAX_CURVE_POINTS:
        values = values[np.linspace(0, values.size - 1, MAX_CURVE_POINTS).astype(int)]
    return np.unique([start, *values, stop])


def _create_step_series(
    label: str, x: Array, proportions: list[Proportion], color: str, has_band: bool
) -> Series:
    band = [proportion.interval for proportion in proportions] if has_band else None
    return Series(label, x, [proportion.value for proportion in proportions], color, "steps", band)
