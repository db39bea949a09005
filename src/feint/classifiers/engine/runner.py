"""Attack the pending inputs of a run, and store each record as its attack finishes."""

import logging
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from feint.classifiers.engine.budget import QueryLimiter
from feint.classifiers.engine.config import RunConfig
from feint.classifiers.engine.execution import AttackOutcome, run_in_process, run_on_workers
from feint.classifiers.engine.method_setup import run_method_setup
from feint.classifiers.engine.oracle import ModelOracle
from feint.classifiers.engine.query_log import QueryLog, QueryLogEntry, get_stored_output_shape
from feint.classifiers.engine.revision import (
    find_resolvable_records,
    load_evidence,
    remove_outage_names,
    restore_progress,
    revise_all_for_stochastic_model,
    revise_for_outage,
    revise_for_stochastic_model,
)
from feint.classifiers.evaluation_set import EvaluationSet
from feint.classifiers.methods import METHODS
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.records import Record
from feint.classifiers.storage import get_record, get_record_key, get_returned_names, put_names, put_record
from feint.core.errors import FeintError
from feint.core.parallel import Workers, is_single_process, limit_numpy_threads
from feint.core.progress import show_progress
from feint.core.random import create_rng
from feint.core.results import get_package_versions
from feint.core.storage import Store

logger = logging.getLogger("feint")

EXAMPLE_FIELDS = ("status", "reason", "distance", "fooled_as", "method", "trace")
"""The fields of a `Record` that describe its adversarial example."""
MAX_STORED_LAST_QUERIES = 32
"""Number of held inputs per pass that store their last candidate, to identify the model on a resume."""
ORDER_STREAM = "order"
"""Key of the random stream that shuffles the inputs of a metered run."""


def attack_pending_inputs(
    store: Store,
    evaluation_set: EvaluationSet,
    config: RunConfig,
    model: Model,
    adapter: ModelAdapter,
    workers: Workers,
) -> None:
    """Attack each input that has no record, ended as an error, or can use a larger budget.

    Args:
        store: The run, with its plan.
        evaluation_set: The inputs.
        config: The run's settings.
        model: The model's settings, from which workers open it.
        adapter: The model, open in this process.
        workers: The parallel workers. A metered run ignores them.
    """
    is_single_process(workers)  # validates `workers`, also if nothing is pending
    limiter = QueryLimiter(store, model, adapter)
    are_built_in = all(method.name in METHODS for method in config.methods)
    store.is_cli_resumable = bool(store["plan"]["call"]) and are_built_in and not model.trust_code
    order = _shuffle_indices(evaluation_set, config.seed) if limiter.is_metered else evaluation_set.indices
    evidence = load_evidence(store, evaluation_set, config)
    if evidence.is_stochastic:
        revise_all_for_stochastic_model(store)
    resolvable_indices = find_resolvable_records(store, evidence, config.budget)
    pending_indices = [
        index for index in order if index in resolvable_indices or _is_pending(store, index, config)
    ]
    if not pending_indices:
        return
    _check_query_limit(limiter, config, len(pending_indices))
    _store_versions(store, adapter)
    config = replace(config, output_shape=get_stored_output_shape(store, evaluation_set.indices))
    oracle = ModelOracle(adapter, config, limiter.charge_queries)
    oracle.evidence = evidence
    oracle.vocabulary.register_names(get_returned_names(store).values())
    setup_results = {
        method: run_method_setup(method, config, evaluation_set, oracle, store)
        for method in config.methods
        if method.setup_budget
    }
    config = replace(config, setup_results=setup_results)
    while pending_indices:
        writer = _ResultWriter(store, oracle, QueryLog(store, pending_indices, config))
        samples = (
            restore_progress(
                store,
                writer.query_log.restore_responses(evaluation_set.get_sample(index)),
                evidence,
                config.budget,
            )
            for index in pending_indices
        )
        is_resumable = store.directory is not None
        if limiter.is_metered:  # one process, so that there is one rate limit, query limit and log
            log_responses = writer.log_responses if is_resumable else None
            outcomes = run_in_process(samples, config, oracle, is_resumable, limiter.remaining, log_responses)
        elif is_single_process(workers):
            outcomes = run_in_process(samples, config, oracle, is_resumable)
        else:
            outcomes = run_on_workers(
                samples, config, oracle, is_resumable, len(pending_indices), model, workers
            )
        with closing(limiter), _limit_search_threads(adapter):
            skipped_count = len(pending_indices) - writer.store_outcomes(outcomes, len(pending_indices))
        revise_for_outage(store, pending_indices, evidence)
        remove_outage_names(store, evidence)
        if skipped_count:
            store.put("plan", store["plan"] | {"capped": _is_random_sample(store, order)})
            logger.info(f"Stopped at max_queries={limiter.limit:,}, with {skipped_count:,} inputs pending.")
            return
        resolvable_indices = find_resolvable_records(store, evidence, config.budget)
        pending_indices = [index for index in order if index in resolvable_indices]


class _ResultWriter:
    """Writes the responses, class names and records of one pass over the pending inputs to the store."""

    def __init__(self, store: Store, oracle: ModelOracle, query_log: QueryLog) -> None:
        self._store, self._oracle, self.query_log = store, oracle, query_log
        self._has_revised_records = oracle.evidence.is_stochastic
        self._stored_name_count = self._last_query_count = 0

    def log_responses(self, entries: list[QueryLogEntry]) -> None:
        self._store_new_names()  # a logged response holds only class indices
        self.query_log.append_batch(entries)

    def store_outcomes(self, outcomes: Generator[AttackOutcome, None, None], expected_count: int) -> int:
        """Store `outcomes` while showing progress, and return their number."""
        stored_count = 0
        with closing(outcomes), show_progress("Searching", expected_count) as advance_progress:
            for outcome in outcomes:
                self._store_new_names()
                self._store_outcome(outcome)
                self.query_log.release_input(outcome.record.index)
                stored_count += 1
                advance_progress(1)
        return stored_count

    def _store_new_names(self) -> None:
        if len(names := self._oracle.vocabulary.returned_names) > self._stored_name_count:
            self._stored_name_count = put_names(self._store, dict(names))

    def _store_outcome(self, outcome: AttackOutcome) -> None:
        store, is_stochastic = self._store, self._oracle.evidence.is_stochastic
        if is_stochastic and not self._has_revised_records:
            revise_all_for_stochastic_model(store)
            self._has_revised_records = True
        record, arrays = _keep_nearer_example(store, outcome.record), {}
        if outcome.last_query and self._last_query_count < MAX_STORED_LAST_QUERIES:
            self._last_query_count += 1
            arrays = {"last_query": outcome.last_query[0], "last_class": np.array([outcome.last_query[1]])}
        put_record(store, record, outcome.clean_output, outcome.cached_responses, **arrays)
        if is_stochastic:
            revise_for_stochastic_model(store, record)


def _keep_nearer_example(store: Store, record: Record) -> Record:
    """Keep a nearer stored example: an extended search can diverge on another release or machine."""
    stored = get_record(store, record.index, arrays=False)
    if stored is None or stored.distance is None or stored.random != record.random:
        return record
    if record.distance is not None and record.distance <= stored.distance:
        return record
    key = get_record_key(record.index)
    fields = {name: getattr(stored, name) for name in EXAMPLE_FIELDS}
    fields |= {name: store.get_array(key, name) for name in ("adversarial", "original")}
    return replace(record, **fields)


def _is_pending(store: Store, index: int, config: RunConfig) -> bool:
    record = get_record(store, index, arrays=False)
    return record is None or record.status == "error" or record.can_use_budget(config.budget, config.threat)


def _shuffle_indices(evaluation_set: EvaluationSet, seed: int) -> list[int]:
    """Order the inputs so that a run that stops at `max_queries` has covered a random sample."""
    ranks = create_rng(seed, ORDER_STREAM).permutation(len(evaluation_set.dataset))
    return sorted(evaluation_set.indices, key=lambda index: ranks[index])


def _is_random_sample(store: Store, order: list[int]) -> bool:
    """Return whether the finished inputs are a prefix of `order`. An interruption favors easy inputs."""
    has_record = [store.get(get_record_key(index)) is not None for index in order]
    return has_record == sorted(has_record, reverse=True)


def _check_query_limit(limiter: QueryLimiter, config: RunConfig, input_count: int) -> None:
    """Reject a `max_queries` that is too small for one input, and log the run's maximum query count."""
    setup_budget = sum(method.setup_budget for method in config.methods)
    if limiter.limit is not None and limiter.limit < config.budget + setup_budget:
        raise FeintError(
            f"max_queries is {limiter.limit:,}, less than one input may need "
            f"({config.budget + setup_budget:,}); raise it, or lower the budget"
        )
    max_query_count = min(input_count * config.budget + setup_budget, limiter.remaining)
    logger.info(f"At most {max_query_count:,} queries, for {input_count:,} input{'s' * (input_count > 1)}.")


def _store_versions(store: Store, adapter: ModelAdapter) -> None:
    plan, versions = store["plan"], get_package_versions("scipy", *adapter.packages)
    if (stored_version := plan["versions"].get("feint", versions["feint"])) != versions["feint"]:
        logger.warning(f"The run is from feint {stored_version}. A changed attack sends its queries again.")
    store.put("plan", plan | {"versions": versions})


def _limit_search_threads(adapter: ModelAdapter) -> AbstractContextManager[Any]:
    """Restrict NumPy to one thread, unless the model itself may run on NumPy."""
    has_own_runtime = adapter.is_remote or {"onnxruntime", "torch"} & set(adapter.packages)
    return limit_numpy_threads() if has_own_runtime else nullcontext()
