"""The result of the CI gate: its checks, and the outcome of each."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from feint.core.results import RunWarning

type Outcome = Literal["passed", "inconclusive", "failed"]

OUTCOME_ORDER: tuple[Outcome, ...] = ("passed", "inconclusive", "failed")
"""The outcomes from best to worst."""


@dataclass(frozen=True)
class GateCheck:
    """The outcome of one metric against one threshold."""

    name: str
    outcome: Outcome
    reason: str
    threshold: float
    value: float | None = None
    """The metric, if the result has it."""
    suggested_budget: int | None = None
    """For an inconclusive check, the budget to resume with, if a larger one can decide it."""

    def __str__(self) -> str:
        return f"{self.outcome.capitalize()}: {self.reason}"


@dataclass(frozen=True, repr=False)
class GateResult:
    """True only if every check passed. `str()` gives the reasons and the warnings."""

    checks: tuple[GateCheck, ...]
    """One per threshold, and in a comparison one per run after the baseline."""
    warnings: tuple[RunWarning, ...] = ()
    """All the result's warnings."""

    @property
    def deciding_check(self) -> GateCheck:
        """The first check with the worst outcome."""
        return max(self.checks, key=lambda check: OUTCOME_ORDER.index(check.outcome))

    @property
    def outcome(self) -> Outcome:
        return self.deciding_check.outcome

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def reason(self) -> str:
        return self.deciding_check.reason

    @property
    def value(self) -> float | None:
        return self.deciding_check.value

    @property
    def suggested_budget(self) -> int | None:
        """The budget to resume with, if the outcome is inconclusive and a larger budget can decide it."""
        budgets = (check.suggested_budget for check in self.checks if self.outcome == "inconclusive")
        return max(filter(None, budgets), default=None)

    def to_dict(self) -> dict[str, Any]:
        checks = list(map(asdict, self.checks))
        return {"outcome": self.outcome, "suggested_budget": self.suggested_budget, "checks": checks}

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        checks = sorted(self.checks, key=lambda check: -OUTCOME_ORDER.index(check.outcome))
        warnings = (f"- {warning.title}: {warning}" for warning in self.warnings)
        return "\n".join([*map(str, checks), *warnings])
