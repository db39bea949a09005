"""Store a metered run's responses after each batch, so that a resumed search replays them."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from feint.classifiers.engine.access_filter import CLASSIFIED, filter_output
from feint.classifiers.engine.config import RunConfig
from feint.classifiers.engine.query_cache import create_query_log, get_response_states
from feint.classifiers.sample import Sample
from feint.classifiers.storage import get_record_key
from feint.core.arrays import Array
from feint.core.storage import Store

BATCH_KEY_PREFIX = "answers/"
"""Prefix of the store keys of logged batches."""
SHAPE_SAMPLE_SIZE = 200
"""The number of stored clean outputs that determine the expected output shape."""


class QueryLogEntry(NamedTuple):
    """One input's rows of one batch."""

    input_index: int
    keys: list[int] | None
    """The hashes of the queried points, or None for the clean input."""
    rows: Array
    """The responses, or the clean input's unfiltered output."""


class QueryLog:
    """The logged batches of unfinished inputs.

    A batch is deleted once its inputs, and those of all earlier batches, have finished.
    """

    def __init__(self, store: Store, pending_indices: list[int], config: RunConfig) -> None:
        self._store, self._unfinished_indices, self._config = store, set(pending_indices), config
        self._batches: deque[tuple[int, set[int]]] = deque()
        """The number and the input indices of each logged batch."""
        self._responses: dict[int, list[Array]] = defaultdict(list)
        self._clean_outputs = dict(iterate_logged_clean_outputs(store))
        for fields in list_logged_batches(store):
            responses = store.get_array(f"{BATCH_KEY_PREFIX}{fields['number']}", "answers")
            self._batches.append((fields["number"], {*fields["clean"], *fields["inputs"]}))
            row_indices = np.repeat(fields["inputs"], fields["sizes"])
            for index in self._unfinished_indices.intersection(fields["inputs"]):
                assert responses is not None
                self._responses[index].append(responses[row_indices == index])
        self._next_number = self._batches[-1][0] + 1 if self._batches else 0

    def restore_responses(self, sample: Sample) -> Sample:
        """Return `sample` with the responses that were stored with its earlier record, and logged since."""
        key, clean_output = get_record_key(sample.index), self._clean_outputs.get(sample.index)
        record_responses = self._store.get_array(key, "journal")
        if record_responses is not None and clean_output is None:
            clean_output = self._store.get_array(key, "clean_output")
        if clean_output is not None and clean_output.shape[1:] != self._config.output_shape:
            return sample
        cached_responsess = self._responses.get(sample.index, [])
        if clean_output is not None:  # a run from 0.3.0 may hold responses with a malformed class count
            response = filter_output(
                clean_output, np.zeros(1, int), np.zeros(1, bool), self._config.threat, False
            )
            cached_responsess = [
                cached_responses
                for cached_responses in cached_responsess
                if cached_responses.dtype["answer"].itemsize == response.itemsize
            ]
        cached_responsess = (
            [_drop_trailing_abstentions(np.concatenate(cached_responsess))] if cached_responsess else []
        )
        cached_responsess = [
            cached_responses
            for cached_responses in (record_responses, *cached_responsess)
            if cached_responses is not None and len(cached_responses)
        ]
        return replace(
            sample,
            cached_responses=np.concatenate(cached_responsess) if cached_responsess else None,
            clean_output=clean_output,
        )

    def append_batch(self, entries: list[QueryLogEntry]) -> None:
        """Store the entries of one model batch."""
        clean_outputs = {entry.input_index: entry.rows for entry in entries if entry.keys is None}
        classified = [entry for entry in entries if entry.keys is not None]
        fields = {
            "number": self._next_number,
            "clean": list(clean_outputs),
            "inputs": [entry.input_index for entry in classified],
            "sizes": [len(entry.rows) for entry in classified],
        }
        arrays = {"clean": np.concatenate(list(clean_outputs.values()))} if clean_outputs else {}
        if classified:
            keys = [key for entry in classified for key in entry.keys or ()]
            arrays["answers"] = create_query_log(
                keys, b"".join([entry.rows.tobytes() for entry in classified])
            )
        self._store.put(f"{BATCH_KEY_PREFIX}{self._next_number}", fields, arrays)
        self._batches.append((self._next_number, {entry.input_index for entry in entries}))
        self._next_number += 1

    def release_input(self, index: int) -> None:
        """Drop the responses of an input whose record has been stored."""
        self._unfinished_indices.discard(index)
        self._responses.pop(index, None)
        while self._batches and self._unfinished_indices.isdisjoint(self._batches[0][1]):
            self._store.remove(f"{BATCH_KEY_PREFIX}{self._batches.popleft()[0]}")


def get_stored_output_shape(store: Store, indices: list[int]) -> tuple[int, ...] | None:
    """Return the most common row shape among the first stored clean outputs, or None if there are none."""
    finished = (store.get_array(get_record_key(index), "clean_output") for index in indices)
    outputs = chain((output for _, output in iterate_logged_clean_outputs(store)), finished)
    shapes = islice((output.shape[1:] for output in outputs if output is not None), SHAPE_SAMPLE_SIZE)
    return next((shape for shape, _ in Counter(shapes).most_common(1)), None)


def iterate_logged_clean_outputs(store: Store) -> Iterator[tuple[int, Array]]:
    """Yield the index and the one-row clean output of each input that was in progress."""
    for fields in list_logged_batches(store):
        if fields["clean"]:
            outputs = store.get_arrays(f"{BATCH_KEY_PREFIX}{fields['number']}")["clean"]
            yield from zip(fields["clean"], outputs[:, None], strict=True)


def list_logged_batches(store: Store) -> list[dict[str, Any]]:
    """Return the fields of each logged batch, oldest first."""
    return sorted(store.list_entries(BATCH_KEY_PREFIX), key=lambda fields: fields["number"])


def _drop_trailing_abstentions(cached_responses: Array) -> Array:
    """Drop the responses after the last classified point: the run may have stopped during an outage."""
    return cached_responses[
        : np.flatnonzero(get_response_states(cached_responses) == CLASSIFIED).max(initial=-1) + 1
    ]
