"""Send one input's queries, charge them to its budget, and cache their responses by candidate hash."""

from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from feint.classifiers.engine.access_filter import ABSTAINED, INVALID, STATE_OFFSET
from feint.classifiers.engine.budget import QueryBudget
from feint.core.arrays import Array

MAX_CACHED_RESPONSES = 50_000
"""Maximum number of cached responses per input. It bounds memory under any budget."""
TIE_SAMPLE_SIZE = 64
"""Number of initial responses in which tied scores are counted."""

type Querying[T] = Generator[Array, Array, T]
"""Yields points for the model, shape (n, C, H, W), is sent their responses, and returns `T`."""

_hash_point: Callable[..., int] = xxh3_64_intdigest


class QueryCache:
    """One input's queries. A cached point costs no budget and is not sent again.

    Args:
        budget: The input's query budget.
        cached_responses: Responses stored by an earlier run. They are charged to the budget, but not sent.
        origin: The clean input in raw form.
    """

    def __init__(self, budget: QueryBudget, cached_responses: Array | None, origin: Array) -> None:
        self.budget = budget
        self.origin = origin
        """The raw input from which the yielded points take their immutable features."""
        self.streak_length, self._last_response = 0, b""
        """The number of consecutive identical responses, up to the last valid one."""
        self.invalid_count = self.abstention_count = self._repeat_count = 0
        self.pending_keys: list[int] = []
        """The hashes of the points that were last yielded."""
        self.is_unbatched = False
        """Whether the point that was last yielded must be the only row of its model call."""
        self.was_batched = cached_responses is not None
        """Whether any of this input's points may have shared a model call with another row."""
        self._responses: dict[int, bytes] = {}
        self._overridden_responses: dict[int, bytes] = {}
        self._stored_responses: dict[int, bytes] = {}
        if cached_responses is not None:
            keys, responses = cached_responses["point"].tolist(), map(bytes, cached_responses["answer"])
            self._stored_responses = dict(zip(keys, responses, strict=True))

    def set_clean_response(self, x: Array, clean_response: Array) -> None:
        """Cache the response for the clean input `x`. A copy marked `INVALID` replaces invalid ones."""
        self._responses[_hash_point(x)] = clean_response.tobytes()
        self._response_dtype: np.dtype[Any] = clean_response.dtype
        self._bytes_dtype = np.dtype(f"V{clean_response.itemsize}")
        placeholder = clean_response.copy()
        placeholder["state"], placeholder["fooled"] = INVALID, False
        self._placeholder = placeholder.tobytes()

    def query_points(self, points: Array) -> Querying[tuple[Array, Sequence[int]]]:
        """Query the `points`, shape (n, C, H, W), that are not cached.

        Returns:
            The responses, without the rows that exceed the budget, and the input's query count at each row.
        """
        if (
            len(points) != 1
            or (key := _hash_point(points)) in self._responses
            or self._stored_responses
            or not self.budget.charge_queries(1)
        ):
            return (yield from self._query_by_key(points, list(map(_hash_point, points))))
        self.pending_keys = [key]  # fast path: one new point
        responses = yield points
        if self._cache_response(key, responses.tobytes()) is self._placeholder:
            responses = self._unpack_responses([self._placeholder])
        return responses, (self.budget.spent,)

    def query_uncached(self, points: Array) -> Querying[tuple[Array, Sequence[int]]]:
        """Like `query_points`, but bypass the cache, which holds no gradients."""
        spent_before = self.budget.spent
        responses = (yield points[: self.budget.charge_queries(len(points))]).copy()
        is_invalid = responses["state"] == INVALID
        self.invalid_count += int(is_invalid.sum())
        responses[is_invalid] = self._unpack_responses([self._placeholder])
        return responses, range(spent_before + 1, self.budget.spent + 1)

    def repeat_query(self, point: Array, repeat_count: int) -> Querying[Array]:
        """Return `repeat_count` new responses for `point`, or as many as the budget allows."""
        first_seed = self._repeat_count + 1
        self._repeat_count += repeat_count
        keys = [_hash_point(point, seed) for seed in range(first_seed, first_seed + repeat_count)]
        return (yield from self._query_by_key(np.repeat(point[None], repeat_count, axis=0), keys))[0]

    def repeat_unbatched(self, point: Array) -> Querying[Array]:
        """Query `point` at batch size 1. The result is empty if the budget is exhausted."""
        self.is_unbatched = True
        responses = yield from self.repeat_query(point, 1)
        self.is_unbatched = False
        return responses

    def get_response(self, point: Array) -> Array:
        """Return the cached response for `point`, shape (1,), or an `INVALID` one if there is none."""
        return self._unpack_responses([self._responses.get(_hash_point(point), self._placeholder)])

    def get_last_response(self) -> Array:
        """Return the last valid response, shape (1,), or an `INVALID` one if there is none."""
        return self._unpack_responses([self._last_response or self._placeholder])

    def override_response(self, point: Array, response: Array | None) -> None:
        """Replace the cached response for `point`, with an `INVALID` one if `response` is None.

        The journal keeps the original response, so that a replay follows the same path.
        """
        if (key := _hash_point(point)) in self._responses:
            self._overridden_responses.setdefault(key, self._responses[key])
        self._responses[key] = self._placeholder if response is None else response.tobytes()

    def has_frequent_ties(self) -> bool:
        """Return whether over a quarter of the initial responses duplicate an earlier one."""
        responses = list(islice(self._responses.values(), TIE_SAMPLE_SIZE))
        return len(responses) - len(set(responses)) > max(len(responses) // 4, self._repeat_count + 2)

    def export_query_log(self, include_abstentions: bool = True) -> Array:
        """Return the valid cached responses as a journal."""
        responses = self._responses | self._overridden_responses
        cached_responses = create_query_log(list(responses), b"".join(responses.values()))
        states = get_response_states(cached_responses)
        return cached_responses[(states != INVALID) & (include_abstentions | (states != ABSTAINED))]

    def _query_by_key(self, points: Array, keys: list[int]) -> Querying[tuple[Array, Sequence[int]]]:
        budget, new_keys = self.budget, set(keys).difference(self._responses)
        if 0 < len(new_keys) == len(keys) <= budget.remaining and not self._stored_responses:
            first_count = budget.spent + 1  # fast path: only distinct new points, as in gradient estimation
            budget.charge_queries(len(keys))
            packed_responses = yield from self._send_points(points, keys)
            return self._unpack_responses(packed_responses), range(first_count, budget.spent + 1)
        query_counts: list[int] = []
        responses: dict[int, bytes] = {}
        new_rows: list[int] = []
        for row, key in enumerate(keys):
            if key in self._responses:
                responses[key] = self._responses[key]
            elif key not in responses:
                if not budget.charge_queries(1):
                    break
                if key in self._stored_responses:
                    responses[key] = self._cache_response(key, self._stored_responses.pop(key))
                else:
                    responses[key] = self._placeholder
                    new_rows.append(row)
            query_counts.append(budget.spent)
        if new_rows:
            packed_responses = yield from self._send_points(points[new_rows], [keys[row] for row in new_rows])
            responses.update(zip(self.pending_keys, packed_responses, strict=True))
        return self._unpack_responses([responses[key] for key in keys[: len(query_counts)]]), query_counts

    def _send_points(self, points: Array, keys: list[int]) -> Querying[list[bytes]]:
        self.pending_keys = keys
        responses = yield points
        return list(map(self._cache_response, keys, responses.view(self._bytes_dtype).tolist()))

    def _cache_response(self, key: int, response: bytes) -> bytes:
        """Cache and return `response` if it is valid. Otherwise return the placeholder."""
        if (state := response[STATE_OFFSET]) == INVALID:
            self.invalid_count += 1
            return self._placeholder
        if state == ABSTAINED:
            self.abstention_count += 1
        self.streak_length = self.streak_length + 1 if response == self._last_response else 1
        self._last_response = response
        if len(self._responses) < MAX_CACHED_RESPONSES:
            self._responses[key] = response
        return response

    def _unpack_responses(self, responses: Iterable[bytes]) -> Array:
        return np.frombuffer(b"".join(responses), self._response_dtype)


def create_query_log(keys: list[int], responses: bytes) -> Array:
    """Return the stored form of responses: rows with a `point` hash and the `response` bytes.

    Args:
        keys: The hash of each point.
        responses: The concatenated responses, one per key, all of one size.
    """
    cached_responses = np.empty(
        len(keys), [("point", np.uint64), ("answer", f"V{len(responses) // len(keys)}")]
    )
    cached_responses["point"], cached_responses["answer"] = (
        keys,
        np.frombuffer(responses, cached_responses.dtype["answer"]),
    )
    return cached_responses


def get_response_states(cached_responses: Array) -> Array:
    """Return `INVALID`, `CLASSIFIED` or `ABSTAINED` for each row of `cached_responses`."""
    responses = cached_responses["answer"]
    return np.frombuffer(responses.tobytes(), np.uint8)[STATE_OFFSET :: responses.itemsize]
