"""`Replay`, the result of sending a run's adversarial examples to another model, and its warnings."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from feint.classifiers.metrics import ReplayMetrics
from feint.classifiers.replay_records import ReplayRecord
from feint.classifiers.results import Run
from feint.core.formatting import format_count, format_query_count
from feint.core.results import ExportMixin, RunWarning

STOCHASTIC_REPEATS = 20
"""Number of further repeats of each example once the model is known to be stochastic."""


@dataclass(frozen=True, repr=False, eq=False)
class Replay(ExportMixin):
    """How a model classifies the adversarial examples of a run."""

    source: Run
    """The run that found the examples."""
    model: str
    """A short name for the replayed model."""
    records: list[ReplayRecord]
    """One per example, in input order. There is at least one."""
    is_stochastic: bool
    notes: list[str]
    """What was assumed while the model was loaded."""

    @cached_property
    def metrics(self) -> ReplayMetrics:
        return ReplayMetrics(self.records)

    @property
    def counts(self) -> Counter[str]:
        """Number of records with each status."""
        return self.metrics.status_counts.copy()

    @property
    def accuracy(self) -> float:
        """The fraction of examples that held. Errors and misclassified clean inputs count against it."""
        return self.metrics.accuracy

    @property
    def transfer_rate(self) -> float | None:
        """The fraction of examples that fooled the model, without those of misclassified clean inputs."""
        rate = self.metrics.transfer_rate
        return rate.value if rate.total else None

    @property
    def queries(self) -> int:
        return self.metrics.query_count


def collect_replay_warnings(replay: Replay) -> list[RunWarning]:
    """Return the warnings about the replayed model's outputs."""
    warnings = []
    if reasons := Counter(record.reason for record in replay.records if record.status == "error"):
        message = (
            f"The replay of {format_count(reasons.total(), 'example')} ended in an error, which never counts "
            f"as robust. The most common: {reasons.most_common(1)[0][0]}."
        )
        warnings.append(RunWarning("replay-errors", "Replay errors", message))
    if 2 * replay.counts["misclassified"] > len(replay.records):
        message = (
            f"The replayed model misclassifies {replay.counts['misclassified']:,} of "
            f"{format_count(len(replay.records), 'clean input')}. Check its preprocessing and class order."
        )
        warnings.append(RunWarning("replay-low-clean-accuracy", "Clean predictions", message))
    if replay.is_stochastic:
        message = (
            f"The replayed model is stochastic, so each example got {STOCHASTIC_REPEATS} more repeats. "
            "Its accuracy is the expected one, and fooled means fooled in at least half of the repeats."
        )
        warnings.append(RunWarning("replay-stochastic", "Stochastic model", message))
    if count := replay.metrics.abstention_count:
        message = f"The replayed model abstained on {format_query_count(count)}, which is not a success."
        warnings.append(RunWarning("replay-abstentions", "Abstentions", message, "info"))
    return warnings
