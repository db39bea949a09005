"""Attack many inputs concurrently, and pack their candidates into full model batches."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np

from feint.classifiers.engine.access_filter import CLASSIFIED, filter_output
from feint.classifiers.engine.attack_state import AttackState
from feint.classifiers.engine.clean_prediction import validate_classes
from feint.classifiers.engine.config import RunConfig
from feint.classifiers.engine.gradients import compute_loss_gradients
from feint.classifiers.engine.oracle import ModelOracle
from feint.classifiers.engine.query_log import QueryLogEntry
from feint.classifiers.sample import Sample
from feint.classifiers.scores import get_top_classes
from feint.core.arrays import Array

type Request = tuple[AttackState, Array, int]
"""An input's pending points, and their offset among all the points that it yielded at once."""


class BatchScheduler:
    """Fills model batches from the inputs in progress, and starts a new input when a batch has free rows.

    An attack advances only when a batch has room for it, so few candidates wait in memory.

    Args:
        get_next_sample: Returns the next input to start, or None if none may start now.
        config: The run's settings.
        oracle: The model.
        log_responses: Called with the responses of each batch before another is sent.
    """

    def __init__(
        self,
        get_next_sample: Callable[[], Sample | None],
        config: RunConfig,
        oracle: ModelOracle,
        log_responses: Callable[[list[QueryLogEntry]], None] | None = None,
    ) -> None:
        self._get_next_sample, self._log_responses = get_next_sample, log_responses
        self._config, self._oracle = config, oracle
        self._ready: deque[tuple[AttackState, Array]] = deque()
        """Attacks that can advance, with their responses."""
        self._overflow: Request | None = None
        """The points that did not fit into the last batch."""
        self._unbatched: deque[Request] = deque()
        """Single points that each need a model call of their own."""
        self._partial_responses: dict[AttackState, tuple[int, dict[int, Array]]] = {}
        """For requests that span several batches: their row count, and their responses so far by offset."""
        self._finished: list[AttackState] = []

    def run_attacks(self) -> Iterator[AttackState]:
        """Yield each input's attack as it finishes."""
        if self._oracle.adapter.concurrency > 1 and not self._config.is_white_box:
            yield from self._run_concurrent_calls()
            return
        while (requests := self._collect_requests()) or self._finished:
            yield from self._pop_finished()
            if requests:
                self._deliver_output(requests, self._query_model(requests))

    def _run_concurrent_calls(self) -> Iterator[AttackState]:
        concurrency = self._oracle.adapter.concurrency
        executor = ThreadPoolExecutor(concurrency)
        in_flight: dict[Future[Array], list[Request]] = {}
        error: BaseException | None = None
        try:
            while True:
                while not error and len(in_flight) < concurrency and (requests := self._collect_requests()):
                    in_flight[executor.submit(self._oracle.query_batch, self._create_batch(requests))] = (
                        requests
                    )
                if not (in_flight or self._finished):
                    break
                # After an error the other calls are still awaited, since their queries have been charged.
                for future in wait(in_flight, 0 if self._finished else None, FIRST_COMPLETED).done:
                    requests = in_flight.pop(future)
                    if future.exception() is None:
                        self._deliver_output(requests, future.result())
                    error = error or future.exception()
                yield from self._pop_finished()
        finally:
            executor.shutdown(wait=False)
        if error:
            raise error

    def _pop_finished(self) -> list[AttackState]:
        finished, self._finished = self._finished, []
        return finished

    def _collect_requests(self) -> list[Request]:
        """Return the next batch's requests. Stop early if a new attack finishes without a query."""
        if self._unbatched:
            return [self._unbatched.popleft()]
        requests, self._overflow = [self._overflow] if self._overflow else [], None
        free_rows = self._oracle.adapter.batch_size - (len(requests[0][1]) if requests else 0)
        responses: Array | None
        while free_rows > 0:
            if self._ready:
                state, responses = self._ready.popleft()
            elif (sample := self._get_next_sample()) is not None:
                state, responses = AttackState(sample, self._config, self._oracle.evidence), None
            else:
                break
            try:
                points = state.queries.send(responses)  # type: ignore[arg-type]
            except StopIteration:
                self._finished.append(state)
                if responses is None:
                    break
                continue
            if state.cache.is_unbatched:
                self._unbatched.append((state, points, 0))
                continue
            requests.append((state, points, 0))
            free_rows -= len(points)
        if free_rows < 0:
            state, points, offset = requests[-1]
            fitting_count = len(points) + free_rows
            self._partial_responses.setdefault(state, (len(points), {}))
            requests[-1] = state, points[:fitting_count], offset
            self._overflow = state, points[fitting_count:], offset + fitting_count
        return [self._unbatched.popleft()] if self._unbatched and not requests else requests

    def _create_batch(self, requests: list[Request]) -> Array:
        return self._oracle.create_batch([(state.cache.origin, points) for state, points, _ in requests])

    def _query_model(self, requests: list[Request]) -> Array:
        """Return the model's output, and give white-box searches the gradients of their rows."""
        batch, config, oracle = self._create_batch(requests), self._config, self._oracle
        if not (
            config.is_white_box and any(losses := [_get_gradient_loss(state) for state, _, _ in requests])
        ):
            return oracle.query_batch(batch)
        assert oracle.adapter.differentiate is not None
        row_counts = [len(points) for _, points, _ in requests]
        output, gradients = compute_loss_gradients(
            oracle.adapter.differentiate,
            batch,
            *_describe_rows(requests, row_counts),
            np.repeat([loss == "margin" for loss in losses], row_counts),
            config.is_targeted,
        )
        for (state, _, _), rows in zip(
            requests, np.split(gradients, np.cumsum(row_counts)[:-1]), strict=True
        ):
            if state.search and state.search.gradient_loss:
                state.search.gradients.append(rows)
        return oracle.parse_output(output, len(batch))

    def _deliver_output(self, requests: list[Request], output: Array) -> None:
        """Filter `output`, log it, and queue each attack whose pending points all have responses."""
        config, log_responses, ready = self._config, self._log_responses, self._ready
        row_counts = [len(points) for _, points, _ in requests]
        responses = filter_output(
            output,
            *_describe_rows(requests, row_counts),
            config.threat,
            config.is_targeted,
            config.abstain_class,
        )
        log_entries: list[QueryLogEntry] = []
        end, is_batched = 0, len(output) > 1
        for (state, _, offset), row_count in zip(requests, row_counts, strict=True):
            start, end = end, end + row_count
            state.sent_count += row_count
            state.cache.was_batched |= is_batched
            if state.clean is None:
                rows = output[start:end]
                if responses["state"][start] == CLASSIFIED:
                    self._oracle.evidence.add_control_input(int(get_top_classes(rows)[0]), state.sample.raw)
                    if log_responses:  # logging an output that stops the run would block a corrected call
                        validate_classes(rows, state.sample, config)
                        log_entries.append(QueryLogEntry(state.sample.index, None, rows))
            else:
                rows = responses[start:end]
                if log_responses and not _get_gradient_loss(state):
                    keys = state.cache.pending_keys[offset : offset + row_count]
                    log_entries.append(QueryLogEntry(state.sample.index, keys, rows))
            if state in self._partial_responses:
                self._add_partial_responses(state, offset, rows)
            elif row_count == 1:
                ready.append((state, rows))
            else:  # a block of probes is processed first, while it is still in the CPU cache
                ready.appendleft((state, rows))
        if log_responses:
            log_responses(log_entries)

    def _add_partial_responses(self, state: AttackState, offset: int, rows: Array) -> None:
        row_count, chunks = self._partial_responses[state]
        chunks[offset] = rows
        if sum(map(len, chunks.values())) == row_count:
            responses = np.concatenate([chunks[offset] for offset in sorted(chunks)])
            responses.setflags(write=False)
            del self._partial_responses[state]
            self._ready.appendleft((state, responses))


def _get_gradient_loss(state: AttackState) -> str | None:
    return state.search.gradient_loss if state.search else None


def _describe_rows(requests: list[Request], row_counts: list[int]) -> tuple[Array, Array]:
    """Return each row's reference class and whether its output holds probabilities, both of shape (n,)."""
    predictions = [state.clean for state, _, _ in requests]
    reference_classes = np.array([clean.reference_class if clean else 0 for clean in predictions])
    is_probability = np.array([clean.is_probability if clean else False for clean in predictions])
    return reference_classes.repeat(row_counts), is_probability.repeat(row_counts)
