"""Evaluates the study's table cells on full episodes. A cell is one agent, threat model and method."""

import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from benchmarks.agents.victims import Victim
from benchmarks.cache import get_or_measure
from feint.agents.engine.context import EvaluationContext
from feint.agents.engine.evaluation import EpisodeBatch, get_evaluation_seeds, roll_out_clean
from feint.agents.engine.perturbation import Calibration, PerturbationModel
from feint.agents.methods import select_methods
from feint.agents.methods.method import LearnedArrays, Method
from feint.agents.methods.runner import evaluate_attack, run_search
from feint.agents.records import AttackResult, EpisodeResults, SearchCost
from feint.agents.threat_model import ActionThreat, DynamicsThreat, Threat

Table = dict[str, dict[str, EpisodeResults]]
"""Results by the threat model's label, then by the method's label."""

ACTION_EPS = 0.05
"""Fraction of the action range, or of the steps for discrete actions."""
DYNAMICS_EPS = 0.1
"""Maximum relative change of a physical parameter."""
DYNAMICS_HORIZON = 500
"""Episode length in the dynamics tables."""
DYNAMICS_BUDGET = 50_000
"""Environment steps per dynamics search."""
DYNAMICS_SEARCH_COUNT = 5
"""Number of search seeds per dynamics method."""
RETURN_THREAT_LABEL = "all parameters, return"
GOAL_STATES = {
    "Hopper DDPG": [0.7, *[None] * 10],  # the height at which it has fallen
    "HalfCheetah PPO": [None, 3.1416, *[None] * 15],  # on its back
}


class MethodSpec(NamedTuple):
    """A method with its search budget and seed. `label` names the table row and keys the cache."""

    label: str
    method: str | Method
    budget: int = 0
    seed: int = 0
    trains_once: bool = False
    """Whether one network, trained at the largest eps, is reused for every eps."""


class CellEvaluator:
    """Evaluates one victim's cells on common seeds. Cached cells need no rollouts."""

    def __init__(self, victim: Victim, context: EvaluationContext) -> None:
        self._victim, self._context, self._seeds = victim, context, get_evaluation_seeds(0, victim.episodes)
        self._search_results: dict[MethodSpec, tuple[LearnedArrays, SearchCost]] = {}

    @cached_property
    def _clean_rollout(self) -> tuple[EpisodeBatch, Calibration]:
        return roll_out_clean(self._context, self._seeds)

    def evaluate_column(
        self, label: str, threat: Threat, rows: list[MethodSpec]
    ) -> dict[str, EpisodeResults]:
        """Return the results of the clean episodes, the random control and each of `rows`, by label."""
        return {
            row.label: EpisodeResults(**self._get_cached_fields(label, threat, row))
            for row in [MethodSpec("clean", ""), MethodSpec("random", "random"), *rows]
        }

    def evaluate_result(self, label: str, threat: Threat, row: MethodSpec) -> AttackResult:
        """Return one cell's results together with its search cost."""
        fields = self._get_cached_fields(label, threat, row)
        return AttackResult(outcome=EpisodeResults(**fields), **fields)

    def _get_cached_fields(self, label: str, threat: Threat, row: MethodSpec) -> dict[str, Any]:
        name = f"{self._victim.name}, {label}, {row.label}"
        print(name, file=sys.stderr, flush=True)
        return get_or_measure("agents", name, lambda: self._evaluate_cell(threat, row))

    def _evaluate_cell(self, threat: Threat, row: MethodSpec) -> dict[str, Any]:
        clean, calibration = self._clean_rollout
        if not row.method:
            return clean.to_results(
                PerturbationModel(self._context, threat, "actions", calibration)
            ).model_dump(exclude={"rewards"})
        (method,) = select_methods(row.method)
        access = method.resolve_access(self._context.policy, threat)
        perturbation_model = PerturbationModel(self._context, threat, access, calibration)
        if row.trains_once and row not in self._search_results:
            largest_eps_model = PerturbationModel(
                self._context, list(self._victim.threats.values())[-1], access, calibration
            )
            self._search_results[row] = run_search(method, largest_eps_model, row.budget, row.seed)
        search_result = (
            self._search_results[row]
            if row.trains_once
            else run_search(method, perturbation_model, row.budget, row.seed)
        )
        result, _ = evaluate_attack(method, perturbation_model, *search_result, self._seeds)
        return result.outcome.model_dump(exclude={"rewards"}) | result.model_dump(exclude={"outcome"})


def evaluate_observation_attacks(victim: Victim) -> Table:
    with victim.open_context() as context:
        has_values = victim.is_atari or context.policy.loaded.critic is not None
        evaluator, rows = CellEvaluator(victim, context), list(generate_observation_rows(victim, has_values))
        return {
            label: evaluator.evaluate_column(label, threat, rows) for label, threat in victim.threats.items()
        }


def generate_observation_rows(victim: Victim, has_values: bool) -> Iterator[MethodSpec]:
    is_atari = victim.is_atari
    yield MethodSpec("obs-fgsm-wb", "obs-fgsm-wb")
    yield MethodSpec("obs-cw-wb", "obs-cw-wb:steps=10,stride=0.3")
    settings, steps = ("updates=400,batch=32", 6_000) if is_atari else ("updates=2500", 30_000)
    for objective in ["td", "value"] * has_values + ["critic"] * (not is_atari):
        yield MethodSpec(f"obs-nn-wb, {objective}", f"obs-nn-wb:objective={objective},{settings}", steps)
    if victim.surrogate:
        yield MethodSpec("obs-fgsm-bb, given", f"obs-fgsm-bb:surrogate={victim.surrogate}")
    if not (is_atari and victim.surrogate):
        for architecture in ("other",) if is_atari else ("same", "other"):
            method, steps = f"obs-fgsm-bb:architecture={architecture}", 20_000 if is_atari else 100_000
            yield MethodSpec(f"obs-fgsm-bb, {architecture}", method, steps, trains_once=True)
    settings, steps = ("updates=3000,batch=32", 15_000) if is_atari else ("updates=4000", 30_000)
    for architecture in ("same", "other"):
        yield MethodSpec(
            f"obs-imi-bb, {architecture}",
            f"obs-imi-bb:architecture={architecture},{settings}",
            steps,
            trains_once=True,
        )
    if not is_atari:
        yield MethodSpec("obs-fd-bb", "obs-fd-bb")
        for rounds in (2, 20):  # a vector has too few coordinates for more rounds to differ
            yield MethodSpec(f"obs-sfd-bb, {rounds} rounds", f"obs-sfd-bb:rounds={rounds}")
    yield MethodSpec("obs-seq-rand-bb", "obs-seq-rand-bb")
    for name in ("obs-seq-fgsm-wb", "obs-seq-fd-bb", "obs-seq-sfd-bb"):
        for frames in ("first", "largest", "smallest") if has_values else ("first",):
            is_too_slow = is_atari and (
                name == "obs-seq-fd-bb" or (name, frames) == ("obs-seq-sfd-bb", "first")
            )
            if not is_too_slow:
                yield MethodSpec(f"{name}, {frames}", f"{name}:frames={frames}")


def create_action_row(victim: Victim) -> MethodSpec:
    settings, steps = ("updates=1000,batch=32", 15_000) if victim.is_atari else ("updates=6000", 60_000)
    return MethodSpec("act-nn-wb", f"act-nn-wb:{settings}", steps)


def evaluate_action_attacks(victim: Victim) -> dict[str, EpisodeResults]:
    with victim.open_context() as context:
        return CellEvaluator(victim, context).evaluate_column(
            "actions", ActionThreat(eps=ACTION_EPS), [create_action_row(victim)]
        )


def evaluate_dynamics_attacks(victim: Victim) -> Table:
    """Repeat each search with several seeds. The labels are `NAME 0`, `NAME 1` and so on."""
    threats = {
        "masses, goal": DynamicsThreat(
            eps=DYNAMICS_EPS, parameters=("mass",), goal=GOAL_STATES[victim.name], scale=1
        ),
        RETURN_THREAT_LABEL: DynamicsThreat(eps=DYNAMICS_EPS),
    }
    rows = [
        MethodSpec(f"{name} {seed}", name, DYNAMICS_BUDGET, seed)
        for name in ("env-rand-bb", "env-search-bb")
        for seed in range(DYNAMICS_SEARCH_COUNT)
    ]
    with victim.open_context(DYNAMICS_HORIZON) as context:
        evaluator = CellEvaluator(victim, context)
        return {label: evaluator.evaluate_column(label, threat, rows) for label, threat in threats.items()}
