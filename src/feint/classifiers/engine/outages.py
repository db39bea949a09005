"""Detect outages with control queries: repeats of a clean input that the model has classified before.

A failing endpoint may abstain on every input, or return one constant output, such as an error message.
"""

from itertools import cycle, islice

import numpy as np
from xxhash import xxh3_64_intdigest

from feint.classifiers.engine.access_filter import ABSTAINED, CLASSIFIED
from feint.classifiers.engine.config import ModelEvidence, RunConfig
from feint.classifiers.engine.query_cache import QueryCache, Querying
from feint.classifiers.methods.base import FIRST_UNLISTED_CLASS
from feint.core.arrays import LEVELS, Array

MAX_CONTROL_ATTEMPTS = 8
"""Consecutive failed control queries that count as an outage. A stochastic model may fail a few."""
MAX_CONTROL_INTERVAL = 32
"""Maximum number of abstentions between two control queries. The interval starts at 1 and doubles."""
SUSPICIOUS_STREAK_LENGTH = 16
"""Consecutive identical responses that call for a control query. Half the input's queries do if fewer."""
NEAR_COPY_CHANGE_COUNT = 4
"""Number of values in which a near copy differs from its control input."""
NEAR_COPY_STEPS = (1 / LEVELS, 1 / 32, 1 / 4, 1)
"""Sizes of those changes, as fractions of the range. The first one that survives rounding is used."""
CONSTANT_OUTPUT = "the model returned the same output for a control input, which indicates an outage"


class OutageDetector:
    """Sends one input's control queries, and charges them to its budget."""

    def __init__(self, cache: QueryCache, config: RunConfig, evidence: ModelEvidence) -> None:
        self._cache, self._space, self._evidence = cache, config.space, evidence
        self._has_scores = config.threat.access != "label"
        self.has_constant_output = False
        """Whether every control query got the suspicious response, not its own."""
        self._checked_count = 0
        self.has_outage = False
        """Whether every attempt of a control query failed."""
        self.is_intermittent = False
        """Whether it abstained on some attempts, as an unstable endpoint or a stochastic model does."""

    def is_control_due(self) -> bool:
        """Return whether enough abstentions are unchecked, or any is and one query remains."""
        is_last_query = self._cache.budget.remaining == 1
        interval = 1 if is_last_query else min(max(self._checked_count, 1), MAX_CONTROL_INTERVAL)
        return self._cache.abstention_count - self._checked_count >= interval

    def query_control(self, raw_input: Array, reserved_queries: int = 0) -> Querying[None]:
        """Query `raw_input` until the model classifies it.

        Every second attempt is a near copy. A model that classifies only those rejects repeated queries,
        which is not an outage.

        Args:
            raw_input: A clean input that the model has classified before.
            reserved_queries: The number of queries that must remain in the budget.
        """
        cache, evidence, has_abstained = self._cache, self._evidence, False
        attempt_count = min(MAX_CONTROL_ATTEMPTS, cache.budget.remaining - reserved_queries)
        classified_copy_count = 0
        for attempt in range(attempt_count):
            is_near_copy = attempt % 2 == 1
            (state,) = (yield from self._query_raw_input(raw_input, is_near_copy))["state"]
            if state == CLASSIFIED and (evidence.rejects_repeats or not is_near_copy):
                self._checked_count = cache.abstention_count
                self.is_intermittent |= has_abstained and not evidence.rejects_repeats
                return
            classified_copy_count += state == CLASSIFIED
            has_abstained |= state == ABSTAINED
        if classified_copy_count and classified_copy_count == attempt_count // 2:
            self._checked_count = cache.abstention_count
            evidence.rejects_repeats |= attempt_count == MAX_CONTROL_ATTEMPTS
        elif attempt_count == MAX_CONTROL_ATTEMPTS and not classified_copy_count:
            self.has_outage |= has_abstained
        else:
            self.is_intermittent |= has_abstained

    def has_suspicious_responses(self) -> bool:
        """Return whether the last responses are identical, or the last is a success with an unlisted name."""
        cache, (response,) = self._cache, self._cache.get_last_response()
        if response["fooled"] and _get_class(response) >= FIRST_UNLISTED_CLASS:
            return True
        return cache.streak_length >= min(SUSPICIOUS_STREAK_LENGTH, max(cache.budget.spent // 2, 2))

    def check_constant_output(self, response: Array, clean_response: Array) -> Querying[None]:
        """Test whether the model gives `response` to clean inputs that got another response before.

        A working model costs one query, whichever other inputs are known, so that the query count does not
        depend on the rest of the run.

        Args:
            response: The suspicious response, shape (1,).
            clean_response: The response for this input's clean form, shape (1,).
        """
        cache, evidence, suspicious_class = self._cache, self._evidence, _get_class(response[0])
        if response["state"][0] != CLASSIFIED or not cache.budget.remaining or self.has_outage:
            return
        controls = [item for item in evidence.control_inputs.items() if item[0] != suspicious_class]
        if response.tobytes() != clean_response.tobytes():
            controls.insert(0, (_get_class(clean_response[0]), cache.origin))
        if not controls:
            yield from self._query_raw_input(cache.origin)
            return
        attempt_count, failure_count = min(MAX_CONTROL_ATTEMPTS, cache.budget.remaining), 0
        for expected_class, raw_input in islice(cycle(controls), attempt_count):
            control_response = yield from self._query_raw_input(raw_input)
            if control_response["state"][0] != CLASSIFIED:
                continue
            control_class = _get_class(control_response[0])
            # Error messages may vary, for example by a request id, and are all unlisted names.
            are_both_unlisted = min(control_class, suspicious_class) >= FIRST_UNLISTED_CLASS
            if control_response.tobytes() != response.tobytes() and not (
                are_both_unlisted and control_class != expected_class
            ):
                return
            failure_count += 1
        may_be_noise = evidence.is_stochastic and not self._has_scores
        if failure_count >= (MAX_CONTROL_ATTEMPTS if may_be_noise else 1):
            self.has_outage = self.has_constant_output = True
            evidence.outage_classes.add(suspicious_class)

    def _query_raw_input(self, raw_input: Array, is_near_copy: bool = False) -> Querying[Array]:
        """Query `raw_input`, or a new near copy if `is_near_copy` or if the model rejects repeats."""
        cache, point = self._cache, self._space.to_unit(raw_input[None])[0]
        if is_near_copy or self._evidence.rejects_repeats:
            point = self._create_near_copy(point)
        origin, cache.origin = cache.origin, raw_input
        response = yield from cache.repeat_query(point, 1)
        cache.origin = origin
        return response

    def _create_near_copy(self, point: Array) -> Array:
        """Return a valid point near `point`, shape (C, H, W), that varies by input and query count."""
        cache = self._cache
        rng = np.random.default_rng([xxh3_64_intdigest(cache.origin.tobytes()), cache.budget.spent])
        direction = np.zeros(point.size, np.float32)
        direction[rng.integers(point.size, size=NEAR_COPY_CHANGE_COUNT)] = rng.uniform(
            1, 2, NEAR_COPY_CHANGE_COUNT
        )
        direction = direction.reshape(point.shape) * np.where(point > 0.5, -1, 1)
        copies = (self._space.clip_and_quantize(point + step * direction, point) for step in NEAR_COPY_STEPS)
        return next((near_copy for near_copy in copies if (near_copy != point).any()), point)


def _get_class(response: Array) -> int:
    return int(response["ranking"][0])
