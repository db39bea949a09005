"""The reasons why a finished search may overstate robustness. A gate passes only if it allows for them."""

import math
from dataclasses import dataclass
from typing import Literal

BUDGET_GROWTH_FACTOR = 4
"""Factor by which a suggested budget exceeds the current one. A trend then comes from new queries only."""
EXTRAPOLATED_DOUBLINGS = math.log2(BUDGET_GROWTH_FACTOR)
"""Number of doublings of the budget over which a trend is extrapolated."""

type LimitationKind = Literal["trend", "budget", "validity"]


@dataclass(frozen=True)
class SearchLimitation:
    """One reason why the true value of a gated metric may be lower than the measured one."""

    kind: LimitationKind
    """`trend`: the search was still improving. `budget`: it was too short to have a trend, or to overcome
    noise. Neither applies to an attacker with a fixed budget. `validity`: it was absent or blinded, which
    applies to all."""
    message: str
    possible_drop: float = math.inf
    """By how much the metric may be too high, as a fraction. Infinite if the run gives no evidence."""
    suggested_budget: int | None = None
    """The budget to resume with, if a larger one can remove the limitation."""


def suggest_budget(budget: int, min_budget: int = 0) -> int:
    """Return the budget with which to resume an inconclusive run."""
    return max(BUDGET_GROWTH_FACTOR * budget, min_budget)
