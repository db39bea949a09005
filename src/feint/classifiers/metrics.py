"""Classifier metrics: robust accuracy, attack success rate, median distance and query counts.

The summary, the report, sweeps, comparisons and the gate only format these values.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from feint.classifiers.records import RADIUS_TOLERANCE, Record
from feint.classifiers.replay_records import ReplayRecord
from feint.classifiers.white_box.records import WhiteBoxRecord, WhiteBoxReference
from feint.core.arrays import Array
from feint.core.formatting import Interval
from feint.core.statistics import (
    compute_median_interval,
    compute_paired_proportion_interval,
    compute_proportion_interval,
)

MAX_MISSED_CONTROL_FRACTION = 0.1
"""Fraction of the tested fooled inputs on which APGD may fail without masked gradients."""


@dataclass(frozen=True)
class Proportion:
    """`count` of `total` inputs. For a stochastic model the count is a fractional expectation."""

    count: float
    total: int

    @property
    def value(self) -> float:
        return self.count / self.total

    @property
    def interval(self) -> Interval:
        """The 95% Clopper-Pearson interval. It is conservative for a mean of values between 0 and 1."""
        return compute_proportion_interval(self.count, self.total)


@dataclass(frozen=True)
class PairedCounts:
    """Of `total` inputs, how many are robust in two runs, only in this run, and only in the baseline.

    An input that is robust with the probabilities p and q adds min(p, q) to `both`, and the rest of p or q
    to `gained` or `lost`.
    """

    both: float
    gained: float
    lost: float
    total: int

    @property
    def difference(self) -> float:
        """This run's robust accuracy minus the baseline's."""
        return (self.gained - self.lost) / self.total

    @property
    def interval(self) -> Interval:
        """The paired 95% confidence interval for `difference`."""
        return compute_paired_proportion_interval(self.gained, self.lost, self.total)


@dataclass(frozen=True, eq=False)
class ClassifierMetrics:
    """The metrics of a set of records. They are biased until every input has finished.

    Distances and radii are in the threat model's norm, as fractions of the input range (for L0, in pixels).
    """

    records: Sequence[Record]
    input_count: int
    is_minimum_norm: bool
    """Whether the threat model has no eps, so that each search minimized the perturbation."""

    @cached_property
    def status_counts(self) -> Counter[str]:
        return Counter(record.status for record in self.records)

    @cached_property
    def attacked_records(self) -> list[Record]:
        """All records but those of misclassified inputs."""
        return [record for record in self.records if record.status != "misclassified"]

    @cached_property
    def measured_records(self) -> list[Record]:
        """The attacked records without errors, which would count as infinitely distant."""
        return [record for record in self.attacked_records if record.status != "error"]

    @cached_property
    def fooled_records(self) -> list[Record]:
        return [record for record in self.records if record.status == "fooled"]

    @property
    def clean_accuracy(self) -> Proportion:
        return Proportion(math.fsum(record.clean_probability for record in self.records), self.input_count)

    @property
    def robust_accuracy(self) -> Proportion:
        """The sum of `Record.robust_probability`: for a deterministic model, the inputs that held."""
        return Proportion(math.fsum(record.robust_probability for record in self.records), self.input_count)

    @property
    def success_rate(self) -> Proportion:
        """The fooled inputs among the attacked ones."""
        return Proportion(self.status_counts["fooled"], len(self.attacked_records))

    @property
    def query_count(self) -> int:
        return sum(record.queries for record in self.records)

    @property
    def invalid_output_count(self) -> int:
        return sum(record.invalid_answers for record in self.records)

    @property
    def abstention_count(self) -> int:
        return sum(record.abstentions for record in self.records)

    @property
    def stochastic_input_count(self) -> int:
        return sum(record.random for record in self.records)

    @property
    def intermittent_success_count(self) -> int:
        """The held inputs of a stochastic model whose best example is not robust in every repeat."""
        return sum(record.status == "held" and record.robust_probability < 1 for record in self.records)

    @property
    def refused_repeat_count(self) -> int:
        """The fooled inputs whose example the model did not classify again."""
        return sum(record.is_repeat_refused for record in self.fooled_records)

    @property
    def discarded_success_count(self) -> int:
        """The held inputs of a deterministic model with a success that did not reproduce at batch size 1."""
        held_records = (record for record in self.records if record.status == "held" and not record.random)
        return sum(record.discarded_successes > 0 for record in held_records)

    @property
    def tied_input_count(self) -> int:
        return sum(record.flat for record in self.records)

    @property
    def misleading_score_count(self) -> int:
        return sum(record.misleading_scores for record in self.records)

    @property
    def batch_dependent_count(self) -> int:
        """The inputs that showed batch dependence. 0 for a stochastic model, whose noise can imitate it."""
        return 0 if self.stochastic_input_count else sum(record.batch_dependent for record in self.records)

    @cached_property
    def distances(self) -> Array:
        """The adversarial distance of each measured record, infinite if no example was found."""
        return _get_distances(self.measured_records)

    @property
    def median_distance(self) -> float:
        return _compute_median(self.distances)

    @property
    def median_distance_interval(self) -> Interval | None:
        """The 95% confidence interval, or None if it is unbounded."""
        interval = compute_median_interval(self.distances)
        return interval if interval and math.isfinite(interval[1]) else None

    @property
    def median_queries(self) -> float:
        """The median number of queries to success. An input that was not fooled counts as infinite."""
        return _compute_median(self.get_queries_to_success())

    def get_robust_mask(self, eps: float) -> Array:
        """Return whether each record held, at `eps` or, if the threat model has an eps, at that."""
        if self.is_minimum_norm:
            return np.array([record.is_robust_at(eps) for record in self.records], bool)
        return np.array([record.status == "held" for record in self.records], bool)

    def get_robust_probabilities(self, eps: float) -> Array:
        """Return each record's probability of being robust, at `eps` or at the threat model's eps."""
        if self.is_minimum_norm:
            return self.get_robust_mask(eps) * np.array([record.clean_probability for record in self.records])
        return np.array([record.robust_probability for record in self.records])

    def compute_robust_accuracy(self, eps: float) -> Proportion:
        """Return the robust accuracy at `eps`, as `get_robust_probabilities` defines it."""
        return Proportion(math.fsum(self.get_robust_probabilities(eps)), self.input_count)

    def compute_accuracy_curve(self, eps_values: Array) -> list[Proportion]:
        """Return `compute_robust_accuracy` of a minimum-norm run for each of `eps_values`, vectorized."""
        records = [record for record in self.attacked_records if record.is_sound]
        order = np.argsort(distances := _get_distances(records))
        probabilities = np.array([record.clean_probability for record in records])[order]
        tail_sums = np.append(probabilities[::-1].cumsum()[::-1], 0)
        counts = tail_sums[distances[order].searchsorted(eps_values * RADIUS_TOLERANCE, "right")]
        return [Proportion(count, self.input_count) for count in counts.tolist()]

    def count_errors(self, eps: float) -> int:
        """Count the attacked inputs that are neither fooled within `eps` nor soundly searched."""
        return sum(not (record.is_sound or record.is_fooled_within(eps)) for record in self.attacked_records)

    def get_queries_to_success(self, eps: float = math.inf) -> Array:
        """Return the query count of each attacked input's first success, or infinity if it had none.

        Args:
            eps: For a minimum-norm run, the distance within which an example counts as a success.
        """
        if not self.is_minimum_norm:
            return np.array([record.queries_to_success or math.inf for record in self.attacked_records])
        limit = eps * RADIUS_TOLERANCE
        traces = (record.trace for record in self.attacked_records)
        return np.array(
            [next((count for count, distance in trace if distance <= limit), math.inf) for trace in traces]
        )

    def compute_success_curve(self, query_counts: ArrayLike, eps: float = math.inf) -> list[Proportion]:
        """Return the attack success rate after each of `query_counts` queries per input, within `eps`."""
        queries_to_success = np.sort(self.get_queries_to_success(eps))
        counts = queries_to_success.searchsorted(np.asarray(query_counts), "right")
        return [Proportion(count, queries_to_success.size) for count in counts.tolist()]

    def compute_distance_curve(self, query_counts: ArrayLike) -> Array:
        """Return the median distance after each of `query_counts` queries per input. It may be infinite."""
        rows = []
        for record in self.measured_records:
            counts, distances = np.array([(0, math.inf), *record.trace]).T
            rows.append(distances[counts.searchsorted(query_counts, "right") - 1])
        return np.median(rows, axis=0) if rows else np.full(np.shape(query_counts), math.inf)

    def count_successes_after(self, query_count: float) -> int:
        """Count the inputs that this run's own searches fooled after more than `query_count` queries."""
        own_records = (record for record in self.fooled_records if not record.inherited)
        return sum((record.queries_to_success or 0) > query_count for record in own_records)

    def merge_replays(self, replay_records: Iterable[ReplayRecord]) -> Self:
        """Return the worst case per input over these records and other runs' examples on the same model.

        Query counts and traces remain those of the search, so only accuracies and distances are valid.
        """
        records = {record.index: record for record in self.records}
        for replayed in replay_records:
            record = records[replayed.index]
            if replayed.status == "misclassified" or record.status == "error":
                continue
            record = replace(record, expected_accuracy=min(record.robust_probability, replayed.accuracy))
            if replayed.status != "held":
                distance = replayed.distance if replayed.status == "fooled" else None
                record = replace(record, status=replayed.status, distance=distance)
            records[replayed.index] = record
        return replace(self, records=list(records.values()))

    def count_confusions(self) -> Counter[tuple[int | None, int | None]]:
        """Count the fooled inputs by (label, adversarial class)."""
        return Counter((record.label, record.fooled_as) for record in self.fooled_records)

    def split_by_class(self) -> dict[int, Self]:
        """Return the metrics of each label's records."""
        groups: dict[int, list[Record]] = defaultdict(list)
        for record in self.records:
            if record.label is not None:
                groups[record.label].append(record)
        return {
            label: replace(self, records=records, input_count=len(records))
            for label, records in groups.items()
        }

    def compare_with(self, baseline: Self, eps: float) -> PairedCounts:
        """Pair the inputs with those of `baseline`, a run on the same inputs, at `eps`."""
        own, other = self.get_robust_probabilities(eps), baseline.get_robust_probabilities(eps)
        shared = np.minimum(own, other)
        both, gained, lost = (math.fsum(values) for values in (shared, own - shared, other - shared))
        return PairedCounts(both, gained, lost, self.input_count)


@dataclass(frozen=True, eq=False)
class WhiteBoxMetrics:
    """The metrics of the black-box search and the white-box reference together, for a complete run."""

    black_box: ClassifierMetrics
    reference: WhiteBoxReference

    @cached_property
    def failure(self) -> str | None:
        """Why there is no white-box robust accuracy, or None if there is one."""
        if not self.reference.is_enabled:
            return "it was turned off"
        if self.reference.failure:
            return self.reference.failure
        if self.count_status("invalid_gradient") > len(self.held_results) / 2:
            return "the model's gradient is zero or not finite on most inputs that held"
        return None

    @cached_property
    def held_results(self) -> list[WhiteBoxRecord]:
        """The reference's results for the inputs that held against the search."""
        return self._select_results("held")

    @cached_property
    def control_results(self) -> list[WhiteBoxRecord]:
        """Its results for inputs that the search fooled, without those copied from a smaller eps."""
        return [result for result in self._select_results("fooled") if result.stage_count]

    @property
    def robust_accuracy(self) -> Proportion:
        """The worst case per input over both attacks. It is valid only if `failure` is None."""
        results = self.reference.records
        probabilities = (
            min(record.robust_probability, results[record.index].accuracy)
            if record.index in results
            else record.robust_probability * (record.status == "fooled")
            for record in self.black_box.records
        )
        return Proportion(math.fsum(probabilities), self.black_box.input_count)

    @property
    def upper_bound(self) -> Proportion:
        """The black-box robust accuracy without the inputs that APGD has fooled, valid despite `failure`."""
        fooled_indices = {result.index for result in self.held_results if result.status == "fooled"}
        records = (record for record in self.black_box.records if record.index not in fooled_indices)
        return Proportion(math.fsum(item.robust_probability for item in records), self.black_box.input_count)

    @property
    def missed_control_count(self) -> int:
        """The inputs that the search fooled and APGD did not."""
        return sum(not result.has_majority_success for result in self.control_results)

    @property
    def has_masked_gradients(self) -> bool:
        return self.missed_control_count > MAX_MISSED_CONTROL_FRACTION * len(self.control_results)

    @property
    def completed_stage_count(self) -> int:
        """The number of stages that every input without a final result has completed."""
        counts = (result.stage_count for result in self.held_results if not result.is_final)
        return min(counts, default=self.reference.stage_count)

    def count_status(self, status: str) -> int:
        """Count the inputs that held against the search and have the white-box `status`."""
        return sum(result.status == status for result in self.held_results)

    def _select_results(self, status: str) -> list[WhiteBoxRecord]:
        results = self.reference.records
        indices = (record.index for record in self.black_box.records if record.status == status)
        return [results[index] for index in indices if index in results]


@dataclass(frozen=True, eq=False)
class ReplayMetrics:
    """The metrics of adversarial examples that were sent to another model."""

    records: Sequence[ReplayRecord]

    @cached_property
    def status_counts(self) -> Counter[str]:
        return Counter(record.status for record in self.records)

    @property
    def accuracy(self) -> float:
        """The mean accuracy per example. An error or a misclassified clean input contributes 0."""
        return math.fsum(record.accuracy for record in self.records) / len(self.records)

    @property
    def transfer_rate(self) -> Proportion:
        """The examples that fooled the model, among those whose clean input it does not misclassify."""
        counts = self.status_counts
        return Proportion(counts["fooled"], len(self.records) - counts["misclassified"])

    @property
    def query_count(self) -> int:
        return sum(record.queries for record in self.records)

    @property
    def abstention_count(self) -> int:
        return sum(record.abstentions for record in self.records)


@dataclass(frozen=True)
class SeedStatistic:
    """One metric's value for each seed. A value that is undefined for a seed is infinite."""

    values: tuple[float, ...]

    @property
    def mean(self) -> float | None:
        """None if any value is undefined, since the others alone would favor the attack."""
        return float(np.mean(self.values)) if np.isfinite(self.values).all() else None

    @property
    def std(self) -> float | None:
        """The sample standard deviation. None with one seed, or if any value is undefined."""
        return statistics.stdev(self.values) if self.mean is not None and len(self.values) > 1 else None


@dataclass(frozen=True, eq=False)
class MultiSeedMetrics:
    """The metrics of one method over several seeds, from complete runs on the same inputs."""

    seed_metrics: Sequence[ClassifierMetrics]
    success_eps: float
    """For minimum-norm runs, the distance within which an example counts as a success."""

    @property
    def mean_success_queries(self) -> SeedStatistic:
        """The mean number of queries to success, over the successful attacks."""
        return SeedStatistic(
            tuple(float(item.mean()) if item.size else math.inf for item in self._success_queries)
        )

    @property
    def median_success_queries(self) -> SeedStatistic:
        """The median number of queries to success, over the successful attacks."""
        return SeedStatistic(tuple(map(_compute_median, self._success_queries)))

    @property
    def median_success_distance(self) -> SeedStatistic:
        """The median distance, over the successful attacks."""
        distances = (_get_distances(metrics.fooled_records) for metrics in self.seed_metrics)
        return SeedStatistic(tuple(map(_compute_median, distances)))

    def compute_success_rates(self, query_counts: ArrayLike) -> list[SeedStatistic]:
        """Return the attack success rate after each of `query_counts` queries per input."""
        curves = (
            [
                rate.value if rate.total else math.inf
                for rate in metrics.compute_success_curve(query_counts, self.success_eps)
            ]
            for metrics in self.seed_metrics
        )
        return list(map(SeedStatistic, zip(*curves, strict=True)))

    def compute_median_distances(self, query_counts: ArrayLike) -> list[SeedStatistic]:
        """Return the median distance of minimum-norm runs after each of `query_counts` queries per input."""
        curves = (metrics.compute_distance_curve(query_counts).tolist() for metrics in self.seed_metrics)
        return list(map(SeedStatistic, zip(*curves, strict=True)))

    @cached_property
    def _success_queries(self) -> list[Array]:
        counts_by_seed = (metrics.get_queries_to_success(self.success_eps) for metrics in self.seed_metrics)
        return [counts[np.isfinite(counts)] for counts in counts_by_seed]


def compute_pooled_median_distance(run_metrics: Iterable[ClassifierMetrics]) -> float:
    """Return the median distance over the records of several runs. It may be infinite."""
    return _compute_median(np.concatenate([metrics.distances for metrics in run_metrics]))


def list_query_checkpoints(budget: int) -> list[int]:
    """Return the round query counts 10, 30, 100, 300, ... below `budget`, and then `budget`."""
    counts = (digit * 10**power for power in range(1, len(str(budget))) for digit in (1, 3))
    return [*(count for count in counts if count < budget), budget]


def _get_distances(records: Sequence[Record]) -> Array:
    return np.array([math.inf if record.distance is None else record.distance for record in records])


def _compute_median(values: Array) -> float:
    return float(np.median(values)) if values.size else math.inf
