"""Load, resume or replay a stored result. Agent modules import Gymnasium, so they are imported on use."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feint.benchmarks.results import BENCHMARK_KIND, Benchmark
from feint.classifiers.replay.results import Replay
from feint.classifiers.results import Run
from feint.classifiers.storage import KIND as CLASSIFIER_KIND
from feint.classifiers.white_box.records import get_stored_choice
from feint.core.errors import FeintError
from feint.core.parallel import Workers
from feint.core.storage import PathLike, read_store
from feint.sweeps.results import EPS_VALUES_KEY, SWEEP_KIND, Sweep, get_run_directory, read_run
from feint.sweeps.runner import run_sweep

if TYPE_CHECKING:
    from feint.agents.results import AgentRun


def load_run(folder: PathLike) -> "Run | AgentRun | Sweep | Benchmark":
    """Load the result that `out=` stored in the directory `folder`, without its model or data."""
    with read_store(folder) as store:
        if store.kind == BENCHMARK_KIND:
            return Benchmark.from_store(store)
        return Sweep.from_store(store) if store.kind == SWEEP_KIND else read_run(store)


def replay(run: Any, model: Any, *, eps: float | None = None, inputs: Any = None) -> Replay:
    """Send the adversarial examples of a classifier's run, and their clean inputs, to another model.

    Args:
        run: A run, a sweep (for the examples at its largest eps), or the directory of either.
        model: As for `evaluate`. It must take the run's inputs and have the run's classes. Its `max_queries`
            limits this call, and the examples beyond it are errors.
        eps: Replay only the examples within this radius. Defaults to all of them.
        inputs: For a table that was passed as a Python object: that table, for its column types.

    Returns:
        The result, with one record per example.

    Raises:
        FeintError: If the run has no examples, or the model does not fit its inputs or classes.
    """
    from feint.classifiers.replay.model_setup import open_replay_model
    from feint.classifiers.replay.runner import replay_examples

    run = load_run(run) if isinstance(run, str | os.PathLike) else run
    run = run.last if isinstance(run, Sweep) else run
    if not isinstance(run, Run):
        raise FeintError(f"run is a {type(run).__name__}; a replay needs a classifier's run or sweep")
    records = run.metrics.fooled_records
    if eps is not None and (eps := run.resolve_eps(eps)) != run.threat.eps:
        records = [record for record in records if record.is_fooled_within(eps)]
    if not records:
        scope = "" if eps is None else f" within eps {eps:g}"
        raise FeintError(f"the run has no adversarial example{scope}; use a larger eps or budget")
    with open_replay_model(model, run, inputs) as opened_model:
        return replay_examples(run, records, opened_model)


def resume_run(
    folder: PathLike,
    budget: int | None = None,
    max_queries: int | None = None,
    workers: Workers = 1,
    *,
    white_box: bool | None = None,
    white_box_seconds: float | None = None,
) -> "Run | AgentRun | Sweep | Benchmark":
    """Finish a run, sweep or benchmark that was made from files, and retry its errors.

    Args:
        folder: The run's directory.
        budget: A larger budget, which extends the run. Defaults to the stored one.
        max_queries: A new limit on a classifier's total queries. Defaults to the stored one.
        workers: The number of worker processes, or an executor.
        white_box: Whether to run a classifier's white-box reference. Defaults to the stored choice.
        white_box_seconds: A time limit for that reference, which also turns it on.
    """
    from feint.benchmarks.runner import resume_benchmark
    from feint.classifiers.engine.resume import load_stored_call
    from feint.classifiers.evaluate import evaluate

    with read_store(folder) as store:
        call = load_stored_call(store) if store.kind == CLASSIFIER_KIND else None
        kind, identity = store.kind, store.identity
        if white_box is None:
            white_box = True if white_box_seconds is not None else get_stored_choice(store)
    options: dict[str, Any] = (
        {} if white_box is None else {"white_box": white_box, "white_box_seconds": white_box_seconds}
    )
    if kind == BENCHMARK_KIND:
        if white_box:
            raise FeintError("a benchmark has no white-box reference; omit white_box and white_box_seconds")
        return resume_benchmark(folder, budget, max_queries, workers)
    if kind == SWEEP_KIND:
        return _resume_sweep(Path(folder).expanduser(), identity, budget, max_queries, workers, options)
    if call is not None:
        call["budget"] = call["budget"] if budget is None else budget
        if max_queries is not None:
            call["model"] = replace(call["model"], max_queries=max_queries)
        return evaluate(**call, **options, out=folder, workers=workers)
    if max_queries is not None:
        raise FeintError("max_queries is for classifiers; an agent's search is bounded by its budget")
    if white_box:
        raise FeintError("white_box and white_box_seconds are for classifiers, and this is an agent's run")
    from feint.agents.resume import resume_agent_run

    return resume_agent_run(folder, budget, workers)


def _resume_sweep(
    directory: Path,
    identity: dict[str, Any],
    budget: int | None,
    max_queries: int | None,
    workers: Workers,
    white_box_options: dict[str, Any],
) -> Sweep:
    eps_values = identity[EPS_VALUES_KEY]
    # The smallest eps runs first, so it has the settings of the latest call.
    with read_store(get_run_directory(directory, eps_values[0])) as store:
        plan = store.get("plan") or {}
        white_box_options = white_box_options or {"white_box": get_stored_choice(store)}
    budget = plan.get("budget") if budget is None else budget
    max_queries = plan.get("max_queries") if max_queries is None else max_queries
    return run_sweep(
        identity["subject"],
        eps_values,
        directory,
        lambda _, run_directory: resume_run(run_directory, budget, max_queries, workers, **white_box_options),
    )
