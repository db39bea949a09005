"""`benchmark`: evaluate each method with each seed, and resume a stored benchmark."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from feint.benchmarks.results import BENCHMARK_KIND, Benchmark, get_run_directory
from feint.classifiers.engine.budget import TRAFFIC_KEY
from feint.classifiers.engine.resume import REPEAT_CALL_ADVICE, load_stored_call
from feint.classifiers.evaluate import evaluate
from feint.classifiers.methods import METHODS, select_methods
from feint.classifiers.methods.base import Method
from feint.classifiers.metrics import list_query_checkpoints
from feint.classifiers.models.config import Model
from feint.classifiers.threat_model import Threat
from feint.core.errors import FeintError
from feint.core.parallel import Workers
from feint.core.registry import resolve_methods
from feint.core.run_directory import DATABASE_NAME, create_temporary_directory
from feint.core.settings import validate_integer
from feint.core.storage import PathLike, read_store, remove_resume_notes, write_store

logger = logging.getLogger("feint")

DEFAULT_CHECKPOINT_COUNT = 3
"""Number of query counts in the table, including the budget, unless `checkpoints` is given."""


def benchmark(
    model: Any,
    inputs: Any,
    labels: Any = None,
    threat: Threat | None = None,
    *,
    methods: Sequence[str | Method],
    seeds: int | Iterable[int] = 3,
    budget: int = 1000,
    checkpoints: Iterable[int] | None = None,
    success_eps: float | None = None,
    targets: Any = None,
    starts: Any = None,
    surrogates: Any = None,
    out: PathLike | None = None,
    workers: Workers = 1,
) -> Benchmark:
    """Run each of several classifier attacks with each of several seeds, on the same inputs.

    Args:
        model: As for `evaluate`, like `inputs`, `labels`, `threat`, `targets`, `starts` and `workers`. Its
            `max_queries` limits all runs together.
        methods: Method names or configured methods. Each has runs of its own.
        seeds: The seeds, or their number N for the seeds 0 to N - 1.
        budget: Maximum number of queries per input in each run.
        checkpoints: The query counts at which the table reports progress. The budget is always one.
        success_eps: For a threat model without an eps: the distance within which an example counts as a
            success. Defaults to the median distance over all runs.
        surrogates: As for `evaluate`. They are passed to the methods that can use them.
        out: The benchmark's directory, with a subdirectory per method and seed. Repeating the call resumes
            it, also with more methods, more seeds or a larger budget.

    Raises:
        FeintError: If an argument is invalid, or does not match the runs stored in `out`.
    """
    if not isinstance(threat, Threat):
        raise FeintError(f"threat is {threat!r}; pass a threat model such as feint.Threat(eps=8 / 255)")
    if success_eps is not None:
        if threat.eps is not None:
            raise FeintError("success_eps is for minimum-norm attacks; omit it, or omit the threat's eps")
        success_eps = Threat(norm=threat.norm, eps=success_eps).eps
    budget = validate_integer("budget", budget, minimum=1)
    methods_by_name = _resolve_methods(methods, threat, targets is not None, surrogates is not None)
    plan: dict[str, Any] = {
        "methods": {name: _get_settings(method) for name, method in methods_by_name.items()},
        "seeds": _resolve_seeds(seeds),
        "budget": budget,
        "checkpoints": _resolve_checkpoints(checkpoints, budget),
        "has_default_checkpoints": checkpoints is None,
        "success_eps": success_eps,
    }
    model = model if isinstance(model, Model) else Model(model)
    plan["query_limit"] = model.max_queries
    directory = create_temporary_directory() if out is None else Path(out).expanduser()
    settings = {"budget": budget, "targets": targets, "starts": starts, "workers": workers}
    pairs = list(product(plan["seeds"], methods_by_name.items()))
    try:
        with write_store(directory, BENCHMARK_KIND, {}) as store:
            stored_plan = store.get("plan")
            store.put("plan", plan)
            for index, (seed, (name, method)) in enumerate(pairs):
                logger.info(f"Run {index + 1} of {len(pairs)}: {name}, seed {seed}.")
                run_directory = get_run_directory(directory, plan["methods"][name], seed)
                limit = _compute_query_limit(model, directory, run_directory)
                if index and limit is not None and limit < budget + method.setup_budget:
                    logger.info(f"Stopped at max_queries={model.max_queries:,}.")
                    break
                try:
                    run = evaluate(
                        replace(model, max_queries=limit),
                        inputs,
                        labels,
                        threat,
                        seed=seed,
                        method=method,
                        surrogates=None if method.surrogates == "unused" else surrogates,
                        out=run_directory,
                        white_box=False,
                        **settings,
                    )
                except FeintError:
                    if stored_plan and not index:  # a rejected call must not replace the stored benchmark
                        store.put("plan", stored_plan)
                    raise
                store.put("begun", {})  # a store with entries is not taken over by another type of run
                if not run.complete:
                    break
            return Benchmark.from_store(store)
    except BaseException as error:
        if out is None:  # the temporary directory is deleted when the process exits
            remove_resume_notes(error)
        raise


def resume_benchmark(
    directory: PathLike, budget: int | None, max_queries: int | None, workers: Workers
) -> Benchmark:
    """Finish a benchmark that was made from files. The arguments are those of `resume_run`."""
    with read_store(directory) as store:
        plan, runs = store["plan"], Benchmark.from_store(store).runs
    method_settings = list(plan["methods"].values())
    if any(settings["name"] not in METHODS for settings in method_settings):
        raise FeintError(f"a method of this benchmark is a Python object; {REPEAT_CALL_ADVICE}")
    started_name, started_seed = next((name, seed) for name in runs for seed in runs[name])
    with read_store(get_run_directory(Path(directory), plan["methods"][started_name], started_seed)) as store:
        call = load_stored_call(store)
    return benchmark(
        replace(call["model"], max_queries=plan["query_limit"] if max_queries is None else max_queries),
        **{name: call[name] for name in ("inputs", "threat", "targets", "starts")},
        methods=[METHODS[settings.pop("name")](**settings) for settings in method_settings],
        seeds=plan["seeds"],
        budget=plan["budget"] if budget is None else budget,
        checkpoints=None if plan["has_default_checkpoints"] else plan["checkpoints"],
        success_eps=plan["success_eps"],
        out=directory,
        workers=workers,
    )


def _resolve_methods(
    methods: Any, threat: Threat, is_targeted: bool, has_surrogates: bool
) -> dict[str, Method]:
    """Return the distinct methods by name, all validated before the first query."""
    resolved = resolve_methods(methods, METHODS, Method)  # type: ignore[type-abstract]
    select_methods(resolved, threat, is_targeted, has_surrogates)
    return {_name_method(_get_settings(method)): method for method in resolved}


def _get_settings(method: Method) -> dict[str, Any]:
    return {"name": method.name, **method.model_dump(mode="json", exclude_defaults=True)}


def _name_method(settings: Mapping[str, Any]) -> str:
    assignments = ",".join(f"{key}={value}" for key, value in settings.items() if key != "name")
    return f"{settings['name']}:{assignments}" if assignments else settings["name"]


def _resolve_seeds(seeds: Any) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(validate_integer("seeds", seeds, minimum=1)))
    if not (values := sorted({validate_integer("a seed", seed, minimum=0) for seed in seeds})):
        raise FeintError("seeds is empty; pass a number of seeds, or a list of them")
    return values


def _resolve_checkpoints(checkpoints: Any, budget: int) -> list[int]:
    if checkpoints is None:
        return list_query_checkpoints(budget)[-DEFAULT_CHECKPOINT_COUNT:]
    counts = checkpoints if isinstance(checkpoints, Iterable) else [checkpoints]
    values = sorted({budget, *(validate_integer("a checkpoint", count, minimum=1) for count in counts)})
    if values[-1] > budget:
        raise FeintError(f"the checkpoint {values[-1]:,} exceeds the budget, {budget:,}; raise the budget")
    return values


def _compute_query_limit(model: Model, benchmark_directory: Path, run_directory: Path) -> int | None:
    """Return what the benchmark's other runs leave of `model.max_queries`, or None if there is no limit."""
    if model.max_queries is None:
        return None
    limit = validate_integer("max_queries", model.max_queries, minimum=1)
    for path in benchmark_directory.glob(f"*/*/{DATABASE_NAME}"):
        if path.parent != run_directory:
            with suppress(FeintError), read_store(path.parent) as store:
                limit -= (store.get(TRAFFIC_KEY) or {}).get("queries", 0)
    return max(limit, 1)
