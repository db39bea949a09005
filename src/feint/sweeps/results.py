"""`Sweep`, the result of evaluating at several eps values, and its layout on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from feint.classifiers.results import Run
from feint.classifiers.storage import KIND as CLASSIFIER_KIND
from feint.core.errors import FeintError
from feint.core.results import ExportMixin
from feint.core.storage import Store, read_store

if TYPE_CHECKING:
    from feint.agents.results import AgentRun

SWEEP_KIND = "sweep"
"""The stored run type."""
EPS_VALUES_KEY = "list of radii"
"""The key of the eps values in a sweep's stored identity."""


@dataclass(frozen=True, repr=False, eq=False)
class Sweep(ExportMixin):
    """Runs that differ only in eps."""

    eps: list[float]
    """The eps values, in ascending order."""
    runs: dict[float, Any]
    """The `Run` or `AgentRun` of each eps that has started."""
    subject: str
    """`"classifier"` or `"agent"`."""

    @classmethod
    def from_store(cls, store: Store) -> Self:
        assert store.directory is not None
        eps_values, runs = store.identity[EPS_VALUES_KEY], {}
        for eps in eps_values:
            try:
                with read_store(get_run_directory(store.directory, eps)) as run_store:
                    runs[eps] = read_run(run_store)
            except FeintError:  # this run has not started
                if not runs:
                    raise
        return cls(eps_values, runs, store.identity["subject"])

    @property
    def first(self) -> Any:
        """The run at the smallest eps."""
        return self.runs[self.eps[0]]

    @property
    def last(self) -> Any:
        """The run at the largest eps that has started."""
        return self.runs[max(self.runs)]

    @property
    def finished(self) -> dict[float, Any]:
        """The runs that have had the whole budget, by eps."""
        budget = max(run.budget for run in self.runs.values())
        return {eps: run for eps, run in self.runs.items() if run.complete and run.budget == budget}

    @property
    def complete(self) -> bool:
        return len(self.finished) == len(self.eps)


def get_run_directory(sweep_directory: Path, eps: float) -> Path:
    return sweep_directory / f"eps-{eps:.6g}"


def read_run(store: Store) -> "Run | AgentRun":
    """Return the classifier's or the agent's run in `store`. Only an agent's imports Gymnasium."""
    if store.kind == CLASSIFIER_KIND:
        return Run.from_store(store)
    from feint.agents.results import AgentRun

    return AgentRun.from_store(store)
