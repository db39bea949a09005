"""`evaluate_agent`: validate a call, open its context and workers, and run each stage that is not stored."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym

from feint.agents import storage
from feint.agents.engine.context import EvaluationContext, open_context, resolve_sources
from feint.agents.engine.evaluation import (
    fit_observation_statistics,
    get_evaluation_seeds,
    roll_out_attacked,
    roll_out_clean,
)
from feint.agents.engine.perturbation import Calibration, PerturbationModel, resolve_eps
from feint.agents.engine.search_budget import rescale_budget_errors
from feint.agents.identity import (
    check_behavior,
    check_evaluation_mode,
    check_weights,
    describe_call,
    describe_sources,
)
from feint.agents.methods import select_methods
from feint.agents.methods.method import Method
from feint.agents.methods.noise import Noise
from feint.agents.methods.runner import evaluate_attack, run_search
from feint.agents.results import AgentRun
from feint.agents.threat_model import DynamicsThreat, Threat, get_attack_surface
from feint.agents.video.recording import store_clips
from feint.core.errors import FeintError
from feint.core.parallel import Workers, is_single_process, limit_numpy_threads, open_pool
from feint.core.results import get_package_versions
from feint.core.settings import validate_integer
from feint.core.storage import PathLike, Store, write_store


def evaluate_agent(
    policy: Any,
    env: Any,
    threat: Threat,
    *,
    budget: int = 200_000,
    episodes: int = 10,
    seed: int = 0,
    method: str | Method | Sequence[str | Method] = "auto",
    out: PathLike | None = None,
    workers: Workers = 1,
) -> AgentRun:
    """Roll out the same episodes clean, under random noise and under attack, and compare their returns.

    Args:
        policy: A Stable-Baselines3 zip or object, an ONNX file, a torch module, a function from a batch
            of observations to actions or scores, or a `feint.agents.Agent`.
        env: A Gymnasium id, a function that creates an environment, or a `feint.agents.Environment`.
        threat: The threat model: an `ObservationThreat`, an `ActionThreat` or a `DynamicsThreat`. With
            `eps=None`, finds the minimum eps that costs a fraction of the return: see `run.least_eps`.
        budget: Maximum number of environment steps for searching, excluding the evaluation episodes.
        episodes: Number of evaluation episodes. Their seeds are held out from every search.
        seed: Determines the episodes and every random draw.
        method: A name, a configured method, or a list of them whose searches share the budget.
        out: A directory that stores each stage when it ends. The same call resumes the run, and a larger
            budget extends its searches.
        workers: A number of local processes, or the address or client of a Dask cluster.

    Returns:
        The clean, random-noise and attacked episodes, with the cost of each search.
    """
    attack_surface = get_attack_surface(threat)
    budget, seed = validate_integer("budget", budget, minimum=0), validate_integer("seed", seed, minimum=0)
    seeds = get_evaluation_seeds(seed, validate_integer("episodes", episodes, minimum=1))
    methods = select_methods(method)
    uses_budget = [selected.takes_budget or threat.eps is None for selected in methods]
    search_count = max(sum(uses_budget), 1)
    budgets = [budget // search_count if is_search else 0 for is_search in uses_budget]

    horizon = threat.horizon if isinstance(threat, DynamicsThreat) else None
    with open_parallel_context(policy, env, horizon, workers) as context:
        threat = resolve_eps(threat, context.policy.layout)
        access_levels = [selected.resolve_access(context.policy, threat) for selected in methods]
        identity = {
            "threat": {"changes": attack_surface, **threat.model_dump(mode="json")},
            "method": [selected.to_description() for selected in methods],
            "seed": seed,
            "number of episodes": len(seeds),
            **describe_sources(context),
        }
        # Reject an inapplicable threat model before the output directory is created.
        _validate_methods(context, threat, methods, Calibration.create_placeholder(context))
        with write_store(out, storage.KIND, identity) as store:
            _store_plan(store, context, threat, methods, budget, budgets)
            calibration = _run_clean_episodes(store, context, threat, seeds)
            baseline_model = _validate_methods(context, threat, methods, calibration)
            if threat.eps is not None:
                _run_random_control(store, baseline_model, seeds)
            for index, (selected, access) in enumerate(zip(methods, access_levels, strict=True)):
                perturbation_model = PerturbationModel(context, threat, access, calibration)
                with rescale_budget_errors(budget, 1 / search_count):
                    _run_method(store, index, selected, perturbation_model, budgets[index], seed, seeds)
            if threat.eps is None:
                minimum_eps = AgentRun.from_store(store).strongest_method.eps
                _run_random_control(store, baseline_model.with_eps(minimum_eps), seeds)
            if out is not None:
                store_clips(store, baseline_model, seeds[0])
            return AgentRun.from_store(store)


@contextmanager
def open_parallel_context(
    policy: Any, env: Any, horizon: int | None, workers: Workers
) -> Iterator[EvaluationContext]:
    """Open an evaluation context together with `workers` that each hold a copy of it."""
    (agent, settings), pool = resolve_sources(policy, env), None
    with limit_numpy_threads(), ExitStack() as stack:
        if not is_single_process(workers):
            if isinstance(settings.source, gym.Env):
                raise FeintError(
                    "workers cannot share an environment instance; give its id or a function that creates it"
                )
            pool = stack.enter_context(
                open_pool(workers, partial(_open_worker_context, agent, settings, horizon))
            )
            for index in range(pool.size):  # workers load while this process does; a failure recurs later
                pool.submit(_start_worker, index)
        context = stack.enter_context(open_context(agent, settings, horizon=horizon))
        fit_observation_statistics(context)
        yield replace(context, workers=pool)


@contextmanager
def _open_worker_context(policy: Any, env: Any, horizon: int | None) -> Iterator[EvaluationContext]:
    with limit_numpy_threads(), ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):  # the main process has shown them
            context = stack.enter_context(open_context(policy, env, horizon=horizon))
        fit_observation_statistics(context)
        yield context


def _start_worker(context: EvaluationContext, index: int) -> None:
    """An empty job, which makes a worker open its context and import the methods."""


def _validate_methods(
    context: EvaluationContext, threat: Threat, methods: list[Method], calibration: Calibration
) -> PerturbationModel:
    """Check each method against the perturbation model with the lowest access level, and return that."""
    perturbation_model = PerturbationModel(context, threat, "actions", calibration)
    for method in methods:
        method.validate_limits(perturbation_model)
    return perturbation_model


def _store_plan(
    store: Store,
    context: EvaluationContext,
    threat: Threat,
    methods: list[Method],
    budget: int,
    budgets: list[int],
) -> None:
    """Check that the call can continue the stored run, and record its budgets, notes and versions."""
    if (previous := store.get("plan")) and budget < previous["budget"] and storage.get_search(store, 0):
        raise FeintError(
            f"the stored run has a budget of {previous['budget']:,}, more than {budget:,}; "
            "keep or raise it, or give a new output directory"
        )
    check_evaluation_mode(store, context)
    check_weights(store, context)
    plan = {
        "budget": budget,
        "shares": budgets,
        "notes": [*context.policy.notes, *context.env_pool.notes, *check_behavior(store, context)],
        "versions": get_package_versions("gymnasium", *context.packages),
        "call": describe_call(context, threat, methods),
    }
    store.put("plan", plan)


def _run_clean_episodes(
    store: Store, context: EvaluationContext, threat: Threat, seeds: list[int]
) -> Calibration:
    calibration = storage.get_calibration(store)
    if calibration is None:
        batch, calibration = roll_out_clean(context, seeds)
        perturbation_model = PerturbationModel(context, threat, "actions", calibration)
        storage.put_action_trace(store, "clean", batch.action_trace)
        storage.put_clean(store, batch.to_results(perturbation_model), perturbation_model)
    return calibration


def _run_random_control(store: Store, perturbation_model: PerturbationModel, seeds: list[int]) -> None:
    if storage.get_control(store, perturbation_model.eps) is None:
        attack = Noise().attack(perturbation_model, {})
        batch = roll_out_attacked(perturbation_model, attack, seeds, "noise", is_batch_invariant=True)
        storage.put_control(store, perturbation_model.eps, batch.to_results(perturbation_model))


def _run_method(
    store: Store,
    index: int,
    method: Method,
    perturbation_model: PerturbationModel,
    budget: int,
    seed: int,
    seeds: list[int],
) -> None:
    """Run the search and then the attacked episodes, skipping whichever is stored for this budget."""
    search = storage.get_search(store, index)
    if search is None or search[1].budget != budget:
        search = run_search(method, perturbation_model, budget, seed, store)
        storage.put_search(store, index, *search)
    if (result := storage.get_result(store, index)) and result.search.budget == budget:
        return
    result, action_trace = evaluate_attack(method, perturbation_model, *search, seeds)
    storage.put_action_trace(store, index, action_trace)
    storage.put_result(store, index, result)
