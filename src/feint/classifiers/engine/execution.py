"""Run the attacks in this process or on parallel workers, and yield each result as it finishes."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple

from feint.classifiers.engine.attack_state import AttackState
from feint.classifiers.engine.config import ModelEvidence, RunConfig
from feint.classifiers.engine.oracle import ModelOracle
from feint.classifiers.engine.query_log import QueryLogEntry
from feint.classifiers.engine.scheduler import BatchScheduler
from feint.classifiers.models.config import Model
from feint.classifiers.models.loading import open_model
from feint.classifiers.records import Record
from feint.classifiers.sample import Sample
from feint.core.arrays import Array
from feint.core.parallel import Workers, open_pool

MIN_JOB_BATCHES = 1 / 8
"""Minimum number of inputs in a worker's job, as a multiple of the model's batch size."""
MAX_JOB_BATCHES = 2
"""Maximum number of inputs in a worker's job, as a multiple of the model's batch size."""


class AttackOutcome(NamedTuple):
    """The part of a finished attack that is stored."""

    record: Record
    clean_output: Array | None
    cached_responses: Array | None
    last_query: tuple[Array, int] | None
    """For an input that held: its last candidate in raw form, and the model's class for it."""


def run_in_process(
    samples: Iterator[Sample],
    config: RunConfig,
    oracle: ModelOracle,
    is_resumable: bool,
    query_limit: float = math.inf,
    log_responses: Callable[[list[QueryLogEntry]], None] | None = None,
) -> Generator[AttackOutcome, None, None]:
    """Attack `samples` in this process.

    Args:
        samples: The inputs to attack.
        config: The run's settings.
        oracle: The model.
        is_resumable: Whether the outcomes must include the responses that a resume replays.
        query_limit: An input starts only if its budget and those of the inputs in progress fit into this.
        log_responses: Called with the responses of each batch before another is sent.
    """
    next_sample = next(samples, None)

    def admit_next_sample() -> Sample | None:
        nonlocal query_limit, next_sample
        if next_sample is None or config.budget - next_sample.stored_query_count > query_limit:
            return None
        sample, next_sample = next_sample, next(samples, None)
        query_limit -= config.budget - sample.stored_query_count
        return sample

    for state in BatchScheduler(admit_next_sample, config, oracle, log_responses).run_attacks():
        query_limit += config.budget - state.sample.stored_query_count - state.sent_count
        yield _create_outcome(state, config, is_resumable)


def run_on_workers(
    samples: Iterator[Sample],
    config: RunConfig,
    oracle: ModelOracle,
    is_resumable: bool,
    sample_count: int,
    model: Model,
    workers: Workers,
) -> Generator[AttackOutcome, None, None]:
    """Like `run_in_process`, on `workers` that each open `model`.

    Jobs shrink toward the end of the `sample_count` samples, so that the workers finish together.
    """
    batch_size = oracle.adapter.batch_size

    def iterate_jobs(worker_count: int) -> Iterator[tuple[list[Sample], ModelEvidence]]:
        remaining_count = sample_count
        min_size = min(math.ceil(sample_count / worker_count), math.ceil(batch_size * MIN_JOB_BATCHES))
        while True:
            size = min(max(remaining_count // (2 * worker_count), min_size), MAX_JOB_BATCHES * batch_size)
            if not (job_samples := list(islice(samples, size))):
                return
            remaining_count -= len(job_samples)
            yield job_samples, oracle.evidence

    with open_pool(workers, partial(_open_worker, model, config)) as pool:
        known_names = list(oracle.vocabulary.returned_names.values())
        run_job = partial(_run_job, is_resumable=is_resumable, known_names=known_names)
        for outcomes, returned_names, evidence in pool.map(run_job, iterate_jobs(pool.size)):
            oracle.vocabulary.register_names(returned_names)
            oracle.evidence.merge_from(evidence)
            yield from outcomes


@contextmanager
def _open_worker(model: Model, config: RunConfig) -> Iterator[tuple[RunConfig, ModelOracle]]:
    with open_model(model, config.space) as adapter:
        yield config, ModelOracle(adapter, config)


def _run_job(
    worker: tuple[RunConfig, ModelOracle],
    job: tuple[list[Sample], ModelEvidence],
    is_resumable: bool,
    known_names: list[str],
) -> tuple[list[AttackOutcome], list[str], ModelEvidence]:
    """Return the job's outcomes, the class names that the model has returned, and the updated evidence."""
    (config, oracle), (samples, evidence) = worker, job
    oracle.vocabulary.register_names(known_names)
    oracle.evidence.merge_from(evidence)
    outcomes = list(run_in_process(iter(samples), config, oracle, is_resumable))
    return outcomes, list(oracle.vocabulary.returned_names.values()), oracle.evidence


def _create_outcome(state: AttackState, config: RunConfig, is_resumable: bool) -> AttackOutcome:
    """Keep the responses only if the input may be attacked again: after an error, or with a larger budget."""
    record = state.create_record()
    may_continue = record.status == "error" or record.can_use_budget(config.budget + 1, config.threat)
    clean_output = state.clean.output if state.clean and record.predicted is not None else None
    cached_responses = last_query = None
    if is_resumable and may_continue and clean_output is not None:
        cached_responses = state.cache.export_query_log(include_abstentions=not state.has_outage)
    if is_resumable and record.status == "held" and state.search and state.search.last_query:
        point, predicted_class = state.search.last_query
        last_query = state.tracker.convert_to_raw(point).copy(), predicted_class
    return AttackOutcome(record, clean_output, cached_responses, last_query)
