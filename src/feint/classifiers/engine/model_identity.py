"""Test whether a resumed run has the same model, by replaying stored queries."""

from collections.abc import Iterator
from itertools import batched, chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from feint.classifiers.engine.oracle import ModelOracle
from feint.classifiers.engine.query_log import get_stored_output_shape, iterate_logged_clean_outputs
from feint.classifiers.engine.verification import LOW_PRECISION_TOLERANCE, SCORE_TOLERANCE
from feint.classifiers.evaluation_set import EvaluationSet
from feint.classifiers.methods.base import NO_CLASS
from feint.classifiers.scores import are_probabilities, detect_rounding_step, extract_scores, get_top_classes
from feint.classifiers.storage import get_record_key
from feint.core.arrays import MIN_PROBABILITY, Array
from feint.core.storage import Store

MAX_LABEL_REPLAYS = 16
"""Successes and last candidates to replay for a model whose labels or rounded scores identify it poorly."""
MISMATCH_REPEATS = 8
"""Repeats of a query whose output has changed, which distinguish a stochastic model from another model."""
STOCHASTIC_MISMATCH_REPEATS = 64
"""Draws of a stochastic model that must all miss a stored class. The stored class may be a rare draw."""
MAX_THOROUGH_REPLAYS = 256
"""Clean inputs, and other stored queries, to replay for an estimator whose parameters have changed."""
MAX_PROBE_BATCH_SIZE = 64
"""Largest batch in which a changed clean input is queried, to test for batch dependence."""
RELATIVE_SCORE_TOLERANCE = 1e-3
"""Change of a score, relative to its own magnitude, that is ignored."""
MAX_NOISE_DEVIATIONS = 6
"""Maximum distance of a stored output from the mean of a stochastic model's, in standard deviations."""


class StoredQuery(NamedTuple):
    """A query near an input, in raw form, with the class that it got at batch size 1."""

    input_index: int
    raw: Array
    expected_class: int


class ModelIdentityTest:
    """Compares the model behind `oracle` with the outputs in `store`.

    Args:
        store: The stored run.
        evaluation_set: Its inputs.
        oracle: The model to test.
        clean_count: Maximum number of clean inputs to replay. With exact scores it bounds all replays.
        is_thorough: Whether to replay up to `MAX_THOROUGH_REPLAYS` queries of each kind instead.
    """

    def __init__(
        self,
        store: Store,
        evaluation_set: EvaluationSet,
        oracle: ModelOracle,
        clean_count: int,
        is_thorough: bool,
    ) -> None:
        self._store, self._evaluation_set, self._oracle = store, evaluation_set, oracle
        self._records = store.list_entries("record/")
        # With the same weights, only a change in the module's code remains to be detected.
        is_batch_dependent = any(fields.get("batch_dependent") for fields in self._records)
        is_imprecise = "weights" in oracle.adapter.identity or is_batch_dependent
        self._tolerance = LOW_PRECISION_TOLERANCE if is_imprecise else SCORE_TOLERANCE
        self._is_stochastic = any(fields.get("random") for fields in self._records)
        self.has_changed_shape = False
        """Whether a replayed clean input got an output of another shape."""
        adapter = oracle.adapter
        clean_count = min(clean_count, adapter.batch_size) if adapter.is_remote else clean_count
        outputs = self._load_clean_outputs(MAX_THOROUGH_REPLAYS if is_thorough else clean_count)
        self.has_exact_scores = any(
            output.ndim == 2 and not detect_rounding_step(output[0]) for _, output in outputs
        )
        if self.has_exact_scores and not is_thorough:  # exact scores identify a model in few queries
            self._queries = self._load_queries(clean_count // 2)
            outputs = outputs[: clean_count - len(self._queries)]
        else:
            self._queries = self._load_queries(MAX_THOROUGH_REPLAYS if is_thorough else MAX_LABEL_REPLAYS)
        self._clean_outputs = dict(outputs)

    @property
    def replay_count(self) -> int:
        """The number of queries that the test sends if no output differs."""
        return len(self._clean_outputs) + len(self._queries)

    @property
    def is_conclusive(self) -> bool:
        """Whether the replays can distinguish two models that agree on the classes of the clean inputs."""
        return self.has_exact_scores or bool(self._queries)

    def find_changed_input(self) -> int | None:
        """Replay the stored queries. Return the index of an input whose outputs have changed, if any."""
        rows = self._query_clean_inputs(list(self._clean_outputs))
        for (index, stored_output), row in zip(self._clean_outputs.items(), rows, strict=True):
            self.has_changed_shape = stored_output.shape[1:] != row.shape
            if self._has_changed_clean_output(index, stored_output[0], row):
                return index
        return next((query.input_index for query in self._queries if self._has_changed_class(query)), None)

    def _load_clean_outputs(self, max_count: int) -> list[tuple[int, Array]]:
        """Load misclassified inputs first: accurate models agree on the inputs that they get right."""
        store, indices = self._store, self._evaluation_set.indices
        misclassified = {fields["index"] for fields in self._records if fields["status"] == "misclassified"}
        finished = (
            (index, store.get_array(get_record_key(index), "clean_output"))
            for index in sorted(indices, key=lambda index: index not in misclassified)
        )
        shape = get_stored_output_shape(store, indices)
        outputs = (
            (index, output)
            for index, output in chain(finished, iterate_logged_clean_outputs(store))
            if output is not None and output.shape[1:] == shape
        )
        return list(islice(outputs, max_count))

    def _load_queries(self, max_count: int) -> list[StoredQuery]:
        """Load the last candidates of held inputs and adversarial examples, alternately."""
        store, records = self._store, self._records
        last_queries = (
            StoredQuery(fields["index"], store.get_arrays(key)["last_query"], int(last_class[0]))
            for fields in records
            if (last_class := store.get_array(key := get_record_key(fields["index"]), "last_class"))
            is not None
        )
        successes = (
            StoredQuery(fields["index"], example, fields["fooled_as"])
            for fields in records
            if fields.get("random", False) == self._is_stochastic
            and (example := store.get_array(get_record_key(fields["index"]), "adversarial")) is not None
        )
        return list(
            islice(filter(None, chain.from_iterable(zip_longest(last_queries, successes))), max_count)
        )

    def _query_clean_inputs(self, indices: list[int]) -> list[Array]:
        inputs = [self._evaluation_set.dataset.get_raw_input(index) for index in indices]
        batches = batched(inputs, self._oracle.adapter.batch_size)
        return [row for batch in batches for row in self._oracle.query_raw_inputs(batch)]

    def _has_changed_clean_output(self, index: int, stored_row: Array, row: Array) -> bool:
        if not _is_different(stored_row, row, self._tolerance):
            return False
        repeats = self._query_clean_inputs([index] * MISMATCH_REPEATS)
        if _is_consistent_with_repeats(stored_row, repeats, self._tolerance):
            return False
        if self.has_changed_shape or _has_variation(repeats):
            return True
        # The model is deterministic, but the stored output may come from another batch.
        rows = [row, repeats[0], *self._query_in_varied_batches(index)]
        return not (
            _has_variation(rows)
            and (
                not all(_is_different(stored_row, row, LOW_PRECISION_TOLERANCE) for row in rows)
                or _is_consistent_with_repeats(stored_row, rows, SCORE_TOLERANCE)
            )
        )

    def _query_in_varied_batches(self, index: int) -> Iterator[Array]:
        """Yield the output of one clean input in batches with 0, 1, 3, 7, ... other inputs."""
        indices = [index, *(other for other in self._evaluation_set.indices if other != index)]
        max_size = min(len(indices), self._oracle.adapter.batch_size, MAX_PROBE_BATCH_SIZE)
        for size in sorted({min(2**exponent, max_size) for exponent in range(max_size.bit_length() + 1)}):
            yield self._query_clean_inputs(indices[:size])[0]

    def _has_changed_class(self, query: StoredQuery) -> bool:
        """Return whether unbatched calls never give `query` its stored class."""
        classes = set()
        for _ in range(STOCHASTIC_MISMATCH_REPEATS if self._is_stochastic else MISMATCH_REPEATS):
            output = self._oracle.query_raw_inputs([query.raw])
            classes.add(int(get_top_classes(output)[0]))
            has_undetected_noise = len(classes) > 1 and not self._is_stochastic
            if has_undetected_noise or _may_have_class(output, query.expected_class, self._tolerance):
                return False
        return True


def _has_variation(rows: list[Array]) -> bool:
    return any(_is_different(rows[0], row, SCORE_TOLERANCE) for row in rows)


def _may_have_class(output: Array, expected_class: int, tolerance: float) -> bool:
    """Return whether a one-row `output` is invalid, or ranks `expected_class` first within `tolerance`."""
    if output.ndim == 1:
        return bool(output[0] == expected_class or output[0] < NO_CLASS)
    scores = extract_scores(output[0])
    classes = output["class"][0] if output.dtype.names else np.arange(len(scores))
    is_top = scores >= scores.max() - tolerance * np.abs(scores[np.isfinite(scores)]).max(initial=0)
    return bool(np.isnan(scores).any() or expected_class in classes[is_top])


def _is_different(stored_row: Array, row: Array, tolerance: float) -> bool:
    """Compare two output rows. An invalid `row` is no evidence of a change."""
    if stored_row.shape != row.shape or stored_row.dtype != row.dtype:
        return True
    if stored_row.ndim == 0:
        return bool(stored_row != row and row >= NO_CLASS)
    if np.isnan(extract_scores(row)).any():
        return False
    if stored_row.dtype.names:
        top_classes = stored_row["class"][stored_row["score"] == stored_row["score"][0]]
        if row["class"][0] not in top_classes:
            return True
    stored_scores, scores = _convert_to_log_scale([stored_row, row])
    scale = np.abs(stored_scores[np.isfinite(stored_scores)]).max()
    return not np.allclose(stored_scores, scores, rtol=RELATIVE_SCORE_TOLERANCE, atol=tolerance * scale)


def _is_consistent_with_repeats(stored_row: Array, repeats: list[Array], tolerance: float) -> bool:
    """Return whether `stored_row` equals constant `repeats`, or lies within the noise of varying ones."""
    if any(stored_row.shape != row.shape or stored_row.dtype != row.dtype for row in repeats):
        return False
    if not any(_is_different(repeats[0], row, tolerance) for row in repeats):
        return not _is_different(stored_row, repeats[0], tolerance)
    if stored_row.ndim == 0:
        return True
    stored_scores, *scores = _convert_to_log_scale([stored_row, *repeats]).clip(-1e30)
    squared_distance = np.square(stored_scores - np.mean(scores, axis=0)).sum()
    return bool(squared_distance <= MAX_NOISE_DEVIATIONS**2 * np.var(scores, axis=0).sum())


def _convert_to_log_scale(rows: list[Array]) -> Array:
    """Take logarithms if the first row holds probabilities: confident models differ only in small ones."""
    scores = np.array([extract_scores(row) for row in rows])
    return np.log(np.maximum(scores, MIN_PROBABILITY)) if are_probabilities(rows[0]) else scores
