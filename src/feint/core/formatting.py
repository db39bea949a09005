"""Format numbers, counts, percentages and confidence intervals for warnings and reports."""

import math
from collections.abc import Callable

from feint.core.arrays import LEVELS

type Interval = tuple[float, float]

MISSING = "–"
"""The text for a value that is undefined."""
MAX_SIGNIFICANT_DIGITS = 17
"""Enough to distinguish any two float64 values."""
LEVELS_PER_FIFTH = 51
"""A multiple of 51/255 is a short decimal, such as 0.2, and is written as one."""


def format_percent(fraction: float | None) -> str:
    """Format a fraction as a percentage. A value near 0 or 1 is never rounded to 0.0% or 100.0%."""
    if fraction is None:
        return MISSING
    if 0 < fraction < 0.001 or 0.999 < fraction < 1:
        return f"{min(max(fraction, 0.0001), 0.9999):.2%}"
    return f"{fraction:.1%}"


def format_number(value: float | None, sign: str = "", digits: int = 3) -> str:
    """Format `value` with `digits` significant digits, or as an integer if it has more than that."""
    if value is None or not math.isfinite(value):
        return MISSING
    sign = sign if value else ""
    return f"{value:{sign},.0f}" if abs(value) >= 10**digits - 0.5 else f"{value + 0.0:{sign},.{digits}g}"


def format_signed(value: float) -> str:
    return format_number(value, "+")


def format_distinct(first: float, second: float, digits: int = 3) -> tuple[str, str]:
    """Format two numbers with at least `digits` significant digits, and enough to distinguish them."""
    pairs = [
        (format_number(first, digits=digit_count), format_number(second, digits=digit_count))
        for digit_count in range(digits, MAX_SIGNIFICANT_DIGITS + 1)
    ]
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])


def format_interval(interval: Interval | None, format_bound: Callable[[float], str] = format_number) -> str:
    return " to ".join(map(format_bound, interval)) if interval else MISSING


def describe_interval(interval: Interval, format_bound: Callable[[float], str] = format_number) -> str:
    return f"95% confidence interval {format_interval(interval, format_bound)}"


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_expected_count(count: float) -> str:
    """Format a count of inputs, with one decimal if it is a fractional expectation."""
    return f"{count:,.1f}".removesuffix(".0")


def format_query_count(count: int) -> str:
    return format_count(count, "query", "queries")


def format_eps(eps: float) -> str:
    """Format a radius as `8/255` if it is an integer number of 8-bit levels, and otherwise as a decimal."""
    level_count = round(eps * LEVELS)
    is_level = 0 < level_count < LEVELS and math.isclose(eps * LEVELS, level_count, rel_tol=1e-6)
    return f"{level_count}/{LEVELS}" if is_level and level_count % LEVELS_PER_FIFTH else f"{eps:.4g}"


def format_versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{package} {version}" for package, version in versions.items())
