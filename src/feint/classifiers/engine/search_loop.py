"""Drive the attack methods on one input: query their candidates and verify their successes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from feint.classifiers.engine.access_filter import CLASSIFIED, truncate_responses
from feint.classifiers.engine.best_example import BestExampleTracker
from feint.classifiers.engine.clean_prediction import CleanPrediction
from feint.classifiers.engine.config import ModelEvidence, RunConfig
from feint.classifiers.engine.expected_accuracy import BestExampleEstimator, Candidate, CleanRepeats
from feint.classifiers.engine.outages import MAX_CONTROL_ATTEMPTS, OutageDetector
from feint.classifiers.engine.query_cache import QueryCache, Querying
from feint.classifiers.engine.stochastic import SuccessConfirmer, estimate_score_noise
from feint.classifiers.engine.verification import FIRST_TEST_QUERY_COUNT, UnbatchedVerifier
from feint.classifiers.methods.base import Method, NoStartingPointError, QueryResult, Search, Task
from feint.classifiers.records import CONFIRMATION_REPEATS
from feint.classifiers.sample import Sample
from feint.core.arrays import Array
from feint.core.random import create_rng

MAX_STALLED_STEPS = 2000
"""Consecutive steps with only cached candidates after which a method is stopped."""
BATCH_NOISE_RESTART_LIMIT = 4 * FIRST_TEST_QUERY_COUNT
"""Query count below which the methods restart when batch dependence is detected."""
MIN_REFINEMENT_QUERIES = 100
"""After a confirmed success within eps, a stochastic model is searched for as many queries again, and at
least this many, since the example may still fail in a fifth of its repeats."""
CONFIRMATION_REFUSED = "the model is stochastic, and classified no repeat of an earlier success"
CONFIRMATION_OVER_BUDGET = (
    "the model is stochastic, and the budget was exhausted before a success was confirmed"
)


@dataclass(slots=True)
class _MethodRun:
    """One method's search on the input. The one with the fewest queries runs next."""

    method: Method
    search: Search[None]
    last_result: QueryResult | None = None
    query_count: int = 0
    stalled_steps: int = 0


class SearchLoop:
    """The attack on one correctly classified input `x`, shared between the run's methods."""

    def __init__(
        self,
        x: Array,
        sample: Sample,
        clean: CleanPrediction,
        config: RunConfig,
        cache: QueryCache,
        tracker: BestExampleTracker,
        outages: OutageDetector,
        evidence: ModelEvidence,
        clean_repeats: CleanRepeats,
    ) -> None:
        assert clean.label is not None
        self._sample, self._clean, self._config, self._evidence = sample, clean, config, evidence
        self._cache, self._budget, self._tracker, self._outages = cache, cache.budget, tracker, outages
        self._has_eps = config.threat.eps is not None
        self._task = task = Task(
            x,
            clean.label,
            sample.target,
            clean.truncated_threat or config.threat,
            config.space,
            self._create_result(x[None], clean.response),
            self._iterate_starting_points,
            [surrogate.bind_input(sample.raw) for surrogate in config.surrogates],
            score_rounding_step=clean.rounding_step,
            is_stochastic=lambda: self.verifier.is_stochastic,
            set_misleading_scores=self._set_misleading_scores,
        )
        self.verifier: UnbatchedVerifier = UnbatchedVerifier(
            task, cache, tracker, outages, evidence, tests_stochasticity=config.is_stochastic is None
        )
        self.estimator = BestExampleEstimator(task, cache, tracker)
        self._confirmer = SuccessConfirmer(task, cache, tracker, self.estimator)
        self._clean_repeats = clean_repeats
        self._stochastic_noise_std: float | None = None
        """The score noise of a stochastic model, once `_prepare_stochastic_search` has run."""
        self._is_refining = False
        self._control_reserve = min(MAX_CONTROL_ATTEMPTS, config.budget // 2)
        """The remaining budget at which to check for a constant output, or 0 once that is done."""
        self.failure: str | None = None
        """Why a method could not search."""
        self.needs_starting_point = False
        """Whether a method asked for a starting point that it cannot do without."""
        self.has_misleading_scores = False
        """Whether a method reported that the scores do not lead to the decision boundary."""
        self.last_query: tuple[Array, int] | None = None
        """The last unbatched candidate, with its class. Replaying it tests whether the model has changed."""
        self.gradient_loss: str | None = None
        """The loss to differentiate, while the pending points are a white-box method's."""
        self.gradients: list[Array] = []
        """The gradients of the pending points. The scheduler appends them."""

    def run_search(self) -> Querying[None]:
        """Search until a success within eps is verified, the budget is exhausted or every method stops."""
        if self._sample.unconfirmed_example:
            yield from self._confirm_stored_example(*self._sample.unconfirmed_example)
        yield from self._prepare_stochastic_search()
        while not self._is_finished():
            verifier = self.verifier
            noise_std = (
                (self._stochastic_noise_std or 0.0) if verifier.is_stochastic else verifier.batch_noise_std
            )
            self._task = replace(self._task, score_noise_std=noise_std)
            if not (yield from self._run_methods()):
                break
        if self._tracker.needs_verification:
            yield from self.verifier.run_test()
        yield from self._prepare_stochastic_search()
        self._budget.release_queries()
        if (self._has_eps and self._tracker.best) or (
            self._control_reserve and self._outages.has_suspicious_responses()
        ):
            yield from self._check_constant_output()
        if self._has_eps and self.verifier.is_stochastic and not self._outages.has_outage:
            yield from self.estimator.estimate_success_rate(self._confirmer.is_settled)

    def _prepare_stochastic_search(self) -> Querying[None]:
        """If the model is stochastic, query the clean repeats and reserve the queries for the estimate."""
        budget = self._budget
        if not self.verifier.is_stochastic:
            return
        if self._stochastic_noise_std is None:
            responses = yield from self._clean_repeats.query_repeats(self._task.label)
            self._stochastic_noise_std = estimate_score_noise(self._task, responses)
            budget.reserve_queries(self.estimator.required_queries if self._has_eps else 0)
        if self._has_eps and self._tracker.verified and not (self._is_refining or self._confirmer.is_settled):
            self._is_refining = True
            budget.reserve_queries(budget.remaining - max(budget.spent, MIN_REFINEMENT_QUERIES))

    def _check_constant_output(self) -> Querying[None]:
        yield from self._outages.check_constant_output(self._cache.get_last_response(), self._clean.response)

    def _is_control_due(self) -> bool:
        return self._budget.limit - self._budget.spent <= self._control_reserve != 0

    def _is_finished(self) -> bool:
        has_result = self._has_eps and self._tracker.verified is not None and not self._is_refining
        return has_result or self._budget.spent >= self._budget.limit or self._outages.has_outage

    def _confirm_stored_example(self, raw_example: Array, method_name: str) -> Querying[None]:
        if self._budget.remaining < CONFIRMATION_REPEATS:
            self.failure = CONFIRMATION_OVER_BUDGET
            return
        method = next(method for method in self._config.methods if method.name == method_name)
        point = self._config.space.to_unit(raw_example[None])[0]
        self.estimator.add_successes(Candidate(point, method), 1)
        if not (yield from self._confirmer.confirm_point(point, method)):
            self.failure = CONFIRMATION_REFUSED

    def _run_methods(self) -> Querying[bool]:
        """Run the methods. Return True if they must restart because the scores have proved noisy."""
        budget, cache, verifier = self._budget, self._cache, self.verifier
        runs = [self._start_method(method) for method in self._config.methods]
        space, x, was_stochastic = self._config.space, self._task.x, verifier.is_stochastic
        while runs:
            run = runs[0] if len(runs) == 1 else min(runs, key=lambda run: run.query_count)
            method = run.method
            try:
                candidates = run.search.send(run.last_result)  # type: ignore[arg-type]
                if not method.yields_quantized:
                    candidates = space.clip_and_quantize(candidates, x)
                    if candidates.shape[1:] != x.shape or math.isnan((flat := candidates.ravel()).dot(flat)):
                        raise ValueError(f"candidates must have the shape {('n', *x.shape)} and no NaN")
            except Exception as error:
                self._record_failure(method.name, error)
                runs.remove(run)
                continue
            run.last_result = None  # releases the previous candidates
            candidates.setflags(write=False)
            spent_before = budget.spent
            reserve = max(verifier.reserved_queries, self._control_reserve)
            if method.gradient_loss or spent_before + len(candidates) + reserve > budget.limit:
                run.last_result, query_count = yield from self._query_in_chunks(candidates, method)
            else:  # fast path: one batched chunk
                responses, query_counts = yield from cache.query_points(candidates)
                query_count = budget.spent - spent_before
                if self._needs_follow_up(responses):
                    responses = yield from self._check_responses(candidates, responses, query_counts, method)
                run.last_result = self._create_result(candidates, responses)
            if self._is_finished():
                break
            if query_count:
                run.query_count += query_count
                run.stalled_steps = 0
            else:
                run.stalled_steps += 1
                if run.stalled_steps == MAX_STALLED_STEPS:
                    runs.remove(run)
            if verifier.is_stochastic != was_stochastic and self._config.threat.access != "label":
                return True
            if (
                verifier.batch_noise_std
                and not (self._task.score_noise_std or was_stochastic)
                and budget.spent < BATCH_NOISE_RESTART_LIMIT
            ):
                return True
        return False

    def _start_method(self, method: Method) -> _MethodRun:
        config, task = self._config, self._task
        if method.setup_budget:
            task = replace(task, prepared=config.setup_results[method])
        rng = create_rng(config.seed, self._sample.digest, method.seed_key)
        return _MethodRun(method, method.search(task, rng))

    def _query_in_chunks(self, candidates: Array, method: Method) -> Querying[tuple[QueryResult, int]]:
        """Query `candidates`, one per model call within the last `reserved_queries` of the budget.

        A success among those unbatched queries needs no further verification.

        Returns:
            The result, truncated if the search has finished, and the queries that the candidates cost.
        """
        budget, cache = self._budget, self._cache
        query_points = cache.query_uncached if method.gradient_loss else cache.query_points
        response_chunks: list[Array] = []
        row_count = query_count = 0
        while True:
            spent_before = budget.spent
            batched_limit = budget.remaining - self.verifier.reserved_queries
            chunk_size = max(min(batched_limit, budget.remaining - self._control_reserve), 1)
            chunk = candidates[row_count : row_count + chunk_size]
            cache.is_unbatched, self.gradient_loss = batched_limit <= 0, method.gradient_loss
            responses, query_counts = yield from query_points(chunk)
            cache.is_unbatched, self.gradient_loss = False, None
            row_count += len(chunk)
            query_count += budget.spent - spent_before
            was_unbatched = batched_limit <= 0 and budget.spent > spent_before
            if was_unbatched and responses["state"][0] == CLASSIFIED:
                self.last_query = chunk[0], int(responses["ranking"][0, 0])
            responses = yield from self._check_responses(
                chunk, responses, query_counts, method, was_unbatched
            )
            response_chunks.append(responses)
            if row_count == len(candidates) or self._is_finished():
                break
        if len(response_chunks) > 1:
            responses = np.concatenate(response_chunks)
            responses.setflags(write=False)
        result = self._create_result(candidates[:row_count], responses)
        if method.gradient_loss:
            result.gradient, self.gradients = np.concatenate(self.gradients), []
        return result, query_count

    def _needs_follow_up(self, responses: Array) -> bool:
        """Return False if `_check_responses` would do nothing, which saves creating its generator."""
        return (
            True in responses["fooled"].tolist()
            or self._evidence.is_stochastic
            or self._cache.abstention_count > 0
            or self._is_test_due()
            or self._is_control_due()
        )

    def _is_test_due(self) -> bool:
        budget, verifier = self._budget, self.verifier
        return budget.spent >= verifier.next_test_count or (
            budget.limit - budget.spent <= verifier.reserved_queries and self._tracker.needs_verification
        )

    def _check_responses(
        self,
        points: Array,
        responses: Array,
        query_counts: Sequence[int],
        method: Method,
        was_unbatched: bool = False,
    ) -> Querying[Array]:
        """Record and verify the successes, and send the control queries and repeats that are due.

        Returns:
            `responses`, with the unbatched response in each row that did not reproduce.
        """
        tracker, verifier, outages = self._tracker, self.verifier, self._outages
        if self._evidence.is_stochastic and not verifier.is_stochastic:
            verifier.mark_stochastic()
        if verifier.is_stochastic:
            self.estimator.add_result(self._create_result(points[: len(responses)], responses), method)
        if True in responses["fooled"].tolist():
            result = self._create_result(points, responses)
            if verifier.is_stochastic:
                yield from self._confirmer.confirm_nearest_success(result, self._task.score_noise_std, method)
            else:
                earlier_best = tracker.best
                tracker.add_successes(result, query_counts, method)
                if was_unbatched and tracker.best is not earlier_best:
                    tracker.mark_verified()
                if self._has_eps and tracker.best and tracker.needs_verification:
                    self.estimator.add_successes(Candidate(tracker.best.point, method), 1)
                    responses = yield from self._verify_successes(points, responses, query_counts, method)
        if self._cache.abstention_count and not self._is_finished() and outages.is_control_due():
            yield from outages.query_control(self._sample.raw, reserved_queries=tracker.needs_verification)
        if self._is_control_due() and not self._is_finished():
            self._control_reserve = 0
            if outages.has_suspicious_responses():
                yield from self._check_constant_output()
        if not (self._has_eps and tracker.best) and self._is_test_due():
            yield from verifier.run_test()
        yield from self._prepare_stochastic_search()
        return responses

    def _verify_successes(
        self, points: Array, responses: Array, query_counts: Sequence[int], method: Method
    ) -> Querying[Array]:
        """Verify the successes within eps, nearest first, until one reproduces. Return the new responses."""
        tracker = self._tracker
        while tracker.needs_verification and (example := tracker.best):
            yield from self.verifier.run_test()
            if tracker.best or self.verifier.is_stochastic:
                break
            is_rejected = (points == example.point).reshape(len(points), -1).all(axis=1)
            responses = responses.copy()
            responses[is_rejected] = self._cache.get_response(example.point)
            responses.setflags(write=False)
            if responses["fooled"].any():
                tracker.add_successes(self._create_result(points, responses), query_counts, method)
        return responses

    def _create_result(self, points: Array, responses: Array) -> QueryResult:
        """Return the `responses` for `points` as a method sees them."""
        if (threat := self._clean.truncated_threat) is not None:
            responses = truncate_responses(
                responses, self._clean.reference_class, threat, self._config.is_targeted
            )
        return QueryResult(points, responses)

    def _iterate_starting_points(self, needed: bool = True) -> Iterator[Array]:
        self.needs_starting_point |= needed
        return self._config.iterate_starting_points(self._task.x, self._task.label, self._task.target)

    def _set_misleading_scores(self, is_misleading: bool) -> None:
        self.has_misleading_scores = is_misleading

    def _record_failure(self, method_name: str, error: Exception) -> None:
        if isinstance(error, NoStartingPointError):
            self.failure = f"{method_name} has no starting point: {error}"
        elif not isinstance(error, StopIteration):
            self.failure = f"{method_name} failed: {type(error).__name__}: {error}"
