"""The step budget of a search: where environment steps are counted and the limit is enforced."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from feint.core.errors import FeintError


class BudgetError(FeintError):
    """The budget is smaller than the number of steps that a method requires."""

    def __init__(self, budget: int, method_name: str, required_steps: int) -> None:
        super().__init__(budget, method_name, required_steps)

    def __str__(self) -> str:
        return "budget is {:,} steps, but {} needs at least {:,}; increase it".format(*self.args)


@contextmanager
def rescale_budget_errors(budget: int, fraction: float) -> Iterator[None]:
    """Restate a `BudgetError` in terms of the user's `budget`, of which the search received `fraction`."""
    try:
        yield
    except BudgetError as error:
        _, method_name, required_steps = error.args
        raise BudgetError(budget, method_name, math.ceil(round(required_steps / fraction, 6))) from None


class StepBudget:
    """Counts the environment steps of a search.

    Args:
        budget: Maximum number of steps.
        report_progress: Called with the number of steps of each charge.
    """

    def __init__(self, budget: int, report_progress: Callable[[int], None]) -> None:
        self.budget, self.steps, self._report_progress = budget, 0, report_progress

    @property
    def remaining_steps(self) -> int:
        """Number of steps that may still be charged."""
        return self.budget - self.steps

    def require_steps(self, step_count: int, method_name: str) -> None:
        """Raise `BudgetError` unless `step_count` more steps are available."""
        if self.remaining_steps < step_count:
            raise BudgetError(self.budget, method_name, self.steps + step_count)

    def _add_steps(self, step_count: int) -> None:
        assert step_count <= self.remaining_steps, "a search exceeded its budget"
        self.steps += step_count
