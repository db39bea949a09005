"""Query a model with stored adversarial examples and their clean inputs.

Every query has batch size 1, as in the verification of a search's result, so no output depends on a batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from feint.classifiers.engine.access_filter import ABSTAINED, CLASSIFIED, INVALID, filter_output
from feint.classifiers.engine.budget import QueryLimiter
from feint.classifiers.engine.clean_prediction import validate_classes
from feint.classifiers.engine.oracle import ModelOracle
from feint.classifiers.engine.verification import MIN_SCORE_SCALE, SCORE_TOLERANCE
from feint.classifiers.methods.base import FIRST_UNLISTED_CLASS
from feint.classifiers.records import Record, Status
from feint.classifiers.replay.model_setup import ReplayModel
from feint.classifiers.replay.results import STOCHASTIC_REPEATS, Replay
from feint.classifiers.replay_records import ReplayRecord
from feint.classifiers.results import Run
from feint.classifiers.sample import Sample
from feint.classifiers.scores import are_probabilities
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.progress import show_progress
from feint.core.storage import write_store

MIN_TEST_REPEATS = 24
"""Minimum number of repeats, over all examples, that must agree for the model to count as deterministic."""
CLEAN_REPEATS = 4
"""Further queries of a stochastic model's clean input. With the first, they decide by majority."""
QUERY_LIMIT_REASON = "max_queries was reached"
INVALID_OUTPUT_REASON = "the model returned NaN, infinity or null"


@dataclass
class _ExampleResponses:
    """The responses for one example and for its clean input, each of shape ()."""

    record: Record
    adversarial: list[Array] = field(default_factory=list)
    clean: list[Array] = field(default_factory=list)
    is_truncated: bool = False
    """Whether `max_queries` prevented a query."""


def replay_examples(run: Run, records: Sequence[Record], model: ReplayModel) -> Replay:
    """Send the examples of `records`, which belong to `run`, to `model`.

    A deterministic model gets three queries per example: the example, a repeat of it, and the clean input.
    With fewer than `MIN_TEST_REPEATS` examples, each has more repeats.
    """
    with write_store(None, "replay", {}) as store:
        sender = _ExampleSender(model, QueryLimiter(store, model.settings, model.adapter))
        examples = [_ExampleResponses(record) for record in records]
        repeat_count = math.ceil(MIN_TEST_REPEATS / len(records)) if model.settings.random is None else 0
        with show_progress("Replaying", len(examples)) as advance_progress:
            for example in examples:
                sender.query_adversarial(example, 1 if sender.is_stochastic else 1 + repeat_count)
                # The clean input comes last, so that it also detects an outage that began earlier.
                sender.query_clean(example, 1)
                advance_progress(1)
        if sender.is_stochastic:
            with show_progress("Repeating", len(examples)) as advance_progress:
                for example in examples:
                    sender.query_adversarial(example, STOCHASTIC_REPEATS)
                    sender.query_clean(example, CLEAN_REPEATS)
                    advance_progress(1)
    results = [sender.create_record(example) for example in examples]
    return Replay(run, model.name, results, sender.is_stochastic, model.notes)


class _ExampleSender:
    """Queries the oracle, and detects a stochastic model from repeats that differ."""

    def __init__(self, model: ReplayModel, limiter: QueryLimiter) -> None:
        self._config, self._class_map, self._limiter = model.config, model.class_map, limiter
        self._oracle = ModelOracle(model.adapter, model.config, limiter.charge_queries)
        self.is_stochastic = bool(model.config.is_stochastic)

    def query_adversarial(self, example: _ExampleResponses, count: int) -> None:
        self._query_input(example, example.record.adversarial, count, example.adversarial)

    def query_clean(self, example: _ExampleResponses, count: int) -> None:
        self._query_input(example, example.record.original, count, example.clean)

    def create_record(self, example: _ExampleResponses) -> ReplayRecord:
        record, states = (
            example.record,
            [int(response["state"]) for response in example.adversarial + example.clean],
        )
        status: Status = "error"
        accuracy, reason = 0.0, ""
        if example.is_truncated or INVALID in states:
            reason = QUERY_LIMIT_REASON if example.is_truncated else INVALID_OUTPUT_REASON
        elif not self._is_clean_correct(example):
            status = "misclassified"
        else:
            # An abstention does not refute a success, so only classified responses count.
            responses = [response for response in example.adversarial if response["state"] == CLASSIFIED]
            accuracy = (
                sum(not response["fooled"] for response in responses) / len(responses) if responses else 1.0
            )
            status = "held" if accuracy > 1 / 2 else "fooled"
        return ReplayRecord(
            index=record.index,
            name=record.name,
            label=record.label,
            status=status,
            accuracy=accuracy,
            distance=record.distance or 0.0,
            queries=len(states),
            reason=reason,
            abstentions=states.count(ABSTAINED),
        )

    def _is_clean_correct(self, example: _ExampleResponses) -> bool:
        label, responses = self._map_class(example.record.label), _drop_refused_repeats(example.clean)
        correct_count = sum(item["state"] == CLASSIFIED and item["ranking"][0] == label for item in responses)
        return bool(2 * correct_count > len(responses))

    def _query_input(
        self, example: _ExampleResponses, raw: Array | None, count: int, responses: list[Array]
    ) -> None:
        """Append up to `count` responses for `raw` to `responses`."""
        if raw is None:
            raise FeintError(f"the example of input {example.record.index} is missing from the stored run")
        first_output = None
        for _ in range(count):
            if not self._limiter.remaining:
                example.is_truncated = True
                return
            output = self._oracle.query_raw_inputs([raw])
            responses.append(response := self._create_response(output, example.record, raw))
            if response["state"] == INVALID:
                continue
            if first_output is None:
                first_output = output
            elif response["state"] == CLASSIFIED and _has_changed(first_output, output):
                self.is_stochastic = True

    def _create_response(self, output: Array, record: Record, raw: Array) -> Array:
        config, label, target = self._config, self._map_class(record.label), self._map_class(record.target)
        sample = Sample(record.index, record.name, raw, "", label, target)
        highest_class = max(label or 0, target or 0)
        if highest_class < FIRST_UNLISTED_CLASS:
            description = record.name or f"input {record.index}"
            validate_classes(output, sample, replace(config, highest_class=(highest_class, description)))
        elif output.ndim == 2:
            raise FeintError(
                "the run's classes are names without an order, and this model returns unnamed scores; "
                "repeat the run with class_names in this model's order"
            )
        reference_class = np.array([label if target is None else target])
        is_probability = np.array([are_probabilities(output[0])])
        return filter_output(
            output, reference_class, is_probability, config.threat, config.is_targeted, config.abstain_class
        )[0]

    def _map_class(self, index: int | None) -> int | None:
        return None if index is None else self._class_map.get(index, index)


def _drop_refused_repeats(responses: list[Array]) -> list[Array]:
    """Return only the first response if all later ones abstain, as when the model rejects duplicates."""
    return responses[:1] if all(response["state"] == ABSTAINED for response in responses[1:]) else responses


def _has_changed(first: Array, second: Array) -> bool:
    """Compare two outputs for one input: labels of shape (1,), or scores of shape (1, classes)."""
    if first.ndim == 1 or first.shape != second.shape:
        return not np.array_equal(first, second)
    scale = np.abs(first).max(initial=MIN_SCORE_SCALE, where=np.isfinite(first))
    return first.argmax() != second.argmax() or not np.allclose(first, second, 0, SCORE_TOLERANCE * scale)
