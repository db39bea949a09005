"""Format an agent run's metrics and settings for the terminal and for JSON."""

from typing import Any

import numpy as np

from feint.agents.metrics import MeanEstimate, ReturnDrop, find_largest_insufficient_eps
from feint.agents.records import NOISE_CHOICE, AttackResult, EpisodeResults
from feint.agents.results import AgentRun
from feint.agents.threat_model import ActionThreat, DynamicsThreat, ObservationThreat, get_attack_surface
from feint.core.formatting import format_eps, format_number, format_percent, format_versions
from feint.core.results import LabeledRows

MAX_PARAMETER_CHANGES = 6
"""Number of changed dynamics parameters that the summary lists."""
MAX_LISTED_COORDINATES = 20
"""Maximum observation size for which the raw bound of each coordinate is listed."""
STRATEGY_DESCRIPTIONS = {
    NOISE_CHOICE: "noise: random perturbations, which no tuned attack outperformed",
    "director": "a linear adversary: an affine function of the state and policy output, tuned by CMA-ES",
    "bias": "a linear adversary that perturbs without querying the policy, tuned by CMA-ES",
    "learner": "a value-based adversary: it steers toward actions that its learned value network rates low",
    "steady": "a constant perturbation, the same at every step",
    "gradient": "a finite-difference gradient attack on the policy at every step",
    "timed": "a timed attack: the agent's least preferred action, where its preference is strongest",
    "burst": "a burst attack: it replaces the actions of consecutive steps, with timing tuned by CMA-ES",
    "tracker": "a gradient-tracking attack: it perturbs each image along the policy's estimated Jacobian",
}
"""What each stored `AttackResult.choice` means."""
CONSTANT_IMAGE_CHOICE_PREFIX = "a steady push "
"""In the stored choice of a constant image perturbation, this precedes the direction."""


def build_json_metrics(run: AgentRun) -> dict[str, Any]:
    def describe_episodes(episodes: EpisodeResults) -> dict[str, Any]:
        estimate, change = MeanEstimate.from_values(episodes.returns), ReturnDrop(run.clean, episodes).change
        return episodes.model_dump(exclude={"rewards"}) | {
            "mean_return": estimate.mean,
            "return_interval": estimate.interval,
            "change_from_clean": change.mean,
            "change_interval": change.interval,
            "share_changed": episodes.share_changed,
            "queries_per_step": episodes.queries_per_step,
            "seconds_per_step": episodes.seconds_per_step,
        }

    return {
        "kind": "agent",
        "complete": run.complete,
        "episodes": len(run.clean.returns),
        "clean": describe_episodes(run.clean),
        "control": run.control and describe_episodes(run.control),
        "attacks": [
            result.model_dump(exclude={"outcome"}) | describe_episodes(result.outcome)
            for result in run.results
        ],
        "strongest": run.strongest.method if run.complete else None,
        "attacked": describe_episodes(run.return_drop.attacked) if run.complete else None,
        "retained_return": run.return_drop.retained_fraction if run.complete else None,
        "least_eps": run.least_eps if run.complete else None,
        "threat": {"changes": get_attack_surface(run.threat), **run.threat.model_dump(mode="json")},
        "units": run.units,
        "policy": run.policy,
        "env": run.env,
        "max_steps": run.max_steps,
        "budget": run.budget,
        "methods": run.methods,
        "seed": run.seed,
        "versions": run.versions,
    }


def build_result_rows(run: AgentRun) -> LabeledRows:
    rows = []
    if not run.complete:
        rows.append(("Unfinished", f"{len(run.results)} of {len(run.methods)} methods are done"))
    elif run.threat.eps is None:
        rows.append(
            ("Minimum eps", _describe_minimum_eps(run, run.strongest_method, run.return_drop.attacked))
        )
    elif (retained := run.return_drop.retained_fraction) is not None:
        rows.append(("Retained return", f"{format_percent(retained)}, under {run.strongest.method}"))
    rows.append(("Clean", _describe_means(run.clean)))
    rows += [("Random control", _describe_effect(run, run.control))] if run.control else []
    for result in run.results:
        rows.append((result.method, _describe_effect(run, result.outcome)))
        rows += [("", line) for line in _describe_attack(run, result)]
    if len(run.clean.returns) > 1:
        rows.append(("Intervals", "[95% confidence interval] over episodes; changes are paired by seed"))
    return rows


def build_setting_rows(run: AgentRun) -> LabeledRows:
    threat, eps = run.threat, run.evaluated_eps
    fraction = "a fraction to be found" if eps is None else format_agent_eps(run, eps)
    if isinstance(threat, DynamicsThreat):
        bound = f"each parameter within {fraction}" + (f"; distances in {run.units}" if run.units else "")
    elif isinstance(threat, ActionThreat):
        bound = f"{fraction} of {run.units}"
    else:
        bound = f"Linf {'radius to be found' if eps is None else f'{eps:.4g}'}, in {run.units}"
        bound += "" if threat.queries_per_step is None else f", {threat.queries_per_step} queries per step"
    return [
        ("Threat model", f"{get_attack_surface(threat)}: {bound}"),
        *_build_raw_bound_rows(run),
        ("Episodes", f"{len(run.clean.returns)} of at most {run.max_steps:,} steps, seed {run.seed}"),
        ("Budget", f"{run.budget:,} search steps"),
        *build_shared_setting_rows(run),
    ]


def build_shared_setting_rows(run: AgentRun) -> LabeledRows:
    return [("Agent", f"{run.policy} in {run.env}"), ("Versions", format_versions(run.versions))]


def format_agent_eps(run: AgentRun, eps: float) -> str:
    return format_eps(eps) if isinstance(run.threat, ObservationThreat) else f"{100 * eps:.4g}%"


def describe_loss_target(run: AgentRun) -> str:
    return f"{100 * run.threat.loss_fraction:g}% of the return"


def describe_strategy(choice: str) -> str:
    """Explain the strategy that a search selected, given its stored name."""
    if (direction := choice.removeprefix(CONSTANT_IMAGE_CHOICE_PREFIX)) != choice:
        return f"a constant perturbation {direction}"
    return STRATEGY_DESCRIPTIONS.get(choice, choice)


def _format_estimate(estimate: MeanEstimate, sign: str = "") -> str:
    bounds = ", ".join(format_number(bound, sign) for bound in estimate.interval or ())
    return format_number(estimate.mean, sign) + (bounds and f" [{bounds}]")


def _describe_means(episodes: EpisodeResults) -> str:
    text = f"return {_format_estimate(MeanEstimate.from_values(episodes.returns))}"
    if episodes.distances is None:
        return text
    return f"distance to goal {_format_estimate(MeanEstimate.from_values(episodes.distances))}, {text}"


def _describe_effect(run: AgentRun, episodes: EpisodeResults) -> str:
    change = ReturnDrop(run.clean, episodes).change
    return f"{_describe_means(episodes)}, paired change {_format_estimate(change, '+')}"


def _describe_minimum_eps(run: AgentRun, result: AttackResult, episodes: EpisodeResults) -> str:
    """Describe the minimum-eps search of `result`, and the loss in the evaluation `episodes`."""
    if result.least_eps is None:
        return f"not found: no eps up to {result.eps:.3g} removed {describe_loss_target(run)} in the search"
    retained = ReturnDrop(run.clean, episodes).retained_fraction
    loss = "an undefined fraction" if retained is None else f"{1 - retained:.0%}"
    text = (
        f"{result.eps:.3g} removed {describe_loss_target(run)} in the search, and {loss} in held-out episodes"
    )
    insufficient_eps = find_largest_insufficient_eps(result)
    return text if insufficient_eps is None else f"{text}; {insufficient_eps:.3g} was not enough"


def _describe_attack(run: AgentRun, result: AttackResult) -> list[str]:
    episodes, search = result.outcome, result.search
    lines = [f"{episodes.steps:,} steps of {format_number(1000 * episodes.seconds_per_step)} ms"]
    if not isinstance(run.threat, DynamicsThreat):
        lines[0] += f", {episodes.share_changed:.0%} of actions changed"
        lines[0] += (
            f", {format_number(episodes.queries_per_step)} queries per step, with access to {result.access}"
        )
    if search.steps:
        lines.append(
            f"search: {search.steps:,} steps, {search.queries:,} queries, {format_number(search.seconds)} s"
        )
    if result.choice:
        lines.append(f"chose {describe_strategy(result.choice)}")
    if run.threat.eps is None and len(run.methods) > 1:
        lines.append(f"eps {_describe_minimum_eps(run, result, episodes)}")
    for change in result.changes[:MAX_PARAMETER_CHANGES]:
        values = f"{change['from']:.4g} to {change['to']:.4g} {change['unit']}".rstrip()
        lines.append(f"{change['name']}: {values} ({change['share']:+.1%})")
    if omitted_changes := result.changes[MAX_PARAMETER_CHANGES:]:
        lines.append(f"and {len(omitted_changes)} more, which the JSON summary lists")
    return lines


def _build_raw_bound_rows(run: AgentRun) -> LabeledRows:
    """Return eps in the observation's raw units, if that differs between coordinates."""
    if run.scale is None or not run.evaluated_eps or not np.ptp(run.scale):
        return []
    bounds = run.evaluated_eps * run.scale
    if len(bounds) > MAX_LISTED_COORDINATES:
        return [("Raw bounds", f"in raw units from {bounds.min():.2g} to {bounds.max():.2g}, by coordinate")]
    return [("Raw bounds", f"in raw units {', '.join(f'{bound:.2g}' for bound in bounds)}")]
