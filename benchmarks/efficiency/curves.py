"""Attack success or median distance as a function of the query count, and query ratios between curves."""

import math
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.cache import get_or_measure
from benchmarks.efficiency.cases import AUTO_CHECKPOINTS, CHECKPOINTS, BenchmarkCase
from benchmarks.victims import load_victim_inputs
from feint import Record
from feint.core.arrays import Array

QUERY_GRID = np.unique(np.append(np.rint(1000 * 2 ** (np.arange(-72, 27) / 8)), [5000, 10_000]).astype(int))
"""The query counts at which curves are sampled. They include `CHECKPOINTS`."""
TIE_TOLERANCE = 0.02
"""The relative difference within which two results count as equal."""


def measure_curve(
    assets: Path,
    case: BenchmarkCase,
    method: str,
    budget: int,
    seed: int = 0,
    variant: str = "",
    **options: Any,
) -> Array:
    """Run an attack, or load its cached curve.

    Args:
        assets: The directory that contains `classifiers/`.
        case: The victim and the threat model.
        method: The method's name and settings.
        budget: Queries per input.
        seed: Random seed.
        variant: A suffix of the cache key that identifies `options` or patched constants.
        **options: Further arguments of `feint.evaluate`.

    Returns:
        The number of inputs fooled or, without an eps, the median distance, at `QUERY_GRID` up to `budget`.
    """

    def run_attack() -> list[float]:
        inputs = load_victim_inputs(assets, case.victim, case.input_count, is_quantized=case.is_quantized)
        records = inputs.run_attack(
            case.threat, targeted=case.targeted, method=method, budget=budget, seed=seed, **options
        )
        return _compute_curve(records, case, budget)

    return np.array(
        get_or_measure("efficiency", f"{method}{variant}, {case}, budget={budget}, seed={seed}", run_attack)
    )


def measure_baseline_envelope(assets: Path, case: BenchmarkCase) -> Array:
    """Return, at each query count, the best of feint's baselines and of the reference implementations."""
    curves = [measure_curve(assets, case, method, case.baseline_budget) for method in case.baselines]
    best = np.min(curves, axis=0) if case.threat.eps is None else np.max(curves, axis=0)
    if not case.reference_results:
        return best
    log_queries, log_checkpoints = np.log(QUERY_GRID[: len(best)]), np.log(CHECKPOINTS)
    if case.threat.eps is None:
        log_distances = np.interp(log_queries, log_checkpoints, np.log(case.reference_results), left=np.inf)
        return np.minimum(best, np.exp(log_distances))
    return np.maximum(best, np.interp(log_queries, log_checkpoints, case.reference_results, left=0))


def get_curve_value(curve: Array, query_count: int) -> float:
    """Return the value of `curve` at the first point of `QUERY_GRID` that is at least `query_count`."""
    return float(curve[np.searchsorted(QUERY_GRID, query_count)])


def compute_query_ratio(case: BenchmarkCase, curve: Array, baseline: Array) -> tuple[float, bool]:
    """Compute how many times more queries `baseline` needs to match `curve`.

    Returns:
        The geometric mean over `AUTO_CHECKPOINTS`, and whether it is a lower bound because the baseline's
        budget ended first. Checkpoints at which `curve` equals the baseline's plateau are ties and are
        excluded. If all are ties, the ratio is NaN.
    """
    ratios, is_lower_bound, baseline_budget = [], False, QUERY_GRID[len(baseline) - 1]
    halfway_value = get_curve_value(baseline, baseline_budget // 2)
    plateau = baseline[-1] if math.isclose(halfway_value, baseline[-1], rel_tol=TIE_TOLERANCE) else -1
    for checkpoint in AUTO_CHECKPOINTS:
        value = get_curve_value(curve, checkpoint)
        if math.isclose(value, plateau, rel_tol=TIE_TOLERANCE):
            continue
        is_matched = baseline <= value if case.threat.eps is None else baseline >= value
        is_lower_bound |= not is_matched.any()
        index = int(is_matched.argmax())  # the crossing lies between this grid point and the previous one
        required_queries = math.sqrt(QUERY_GRID[index] * QUERY_GRID[max(index - 1, 0)])
        ratios.append((required_queries if is_matched.any() else baseline_budget) / checkpoint)
    return geometric_mean(ratios) if ratios else math.nan, is_lower_bound


def format_query_ratio(case: BenchmarkCase, curve: Array, baseline: Array) -> str:
    """Format `compute_query_ratio`, with "≥" before a lower bound."""
    ratio, is_lower_bound = compute_query_ratio(case, curve, baseline)
    return "tie" if math.isnan(ratio) else f"{'≥ ' * is_lower_bound}{ratio:.1f}"


def format_curve(curve: Array, checkpoints: Iterable[int]) -> str:
    """Format the values of `curve` at the query counts `checkpoints`."""
    return format_values(get_curve_value(curve, checkpoint) for checkpoint in checkpoints)


def format_values(values: Iterable[float]) -> str:
    """Join values with slashes, to three significant digits."""
    return " / ".join(f"{value:.3g}" for value in values)


def print_row(*cells: object, header: bool = False) -> None:
    """Print one row of a Markdown table."""
    print("\n" * header + f"| {' | '.join(map(str, cells))} |", flush=True)
    if header:
        print("|---" * len(cells) + "|")


def _compute_curve(records: list[Record], case: BenchmarkCase, budget: int) -> list[float]:
    if failures := [record.failure for record in records if " failed: " in (record.failure or "")]:
        raise RuntimeError(failures[0])
    query_counts = QUERY_GRID[budget >= QUERY_GRID]
    if case.threat.eps is None:
        return [
            float(np.median([record.get_distance_after(count) for record in records]))
            for count in query_counts
        ]
    queries_to_success = np.sort([record.queries_to_success or math.inf for record in records])
    return np.searchsorted(queries_to_success, query_counts, side="right").tolist()
