"""An agent's charts: return by episode, by step, by search cost and by eps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feint.agents.metrics import ReturnDrop, compute_reward_curve
from feint.agents.records import EpisodeResults
from feint.agents.results import AgentRun
from feint.agents.threat_model import ObservationThreat
from feint.core.formatting import format_count
from feint.reports.plotting import (
    ATTACKED_COLOR,
    CLEAN_COLOR,
    CONTROL_COLOR,
    MAX_CURVE_POINTS,
    Axis,
    Chart,
    LineStyle,
    Series,
    create_reference_line,
    get_color,
)

DODGE_WIDTH = 0.6
"""Width, in episodes, over which an episode's dots are spread so that equal returns stay visible."""
MAX_MARKED_POINTS = 20
"""A search trace with at least this many points is drawn without markers."""
MAX_LINEAR_EPS_RATIO = 20
"""A larger ratio between the largest and the smallest eps gets a logarithmic axis."""


class Condition(NamedTuple):
    """One set of evaluation episodes in a chart."""

    label: str
    episodes: EpisodeResults
    color: str
    style: LineStyle = "line"


def get_conditions(run: AgentRun) -> list[Condition]:
    """Return the clean episodes, the random control and the strongest method's, as far as they exist."""
    conditions = [Condition("Clean", run.clean, CLEAN_COLOR)]
    if run.control:  # noise often changes nothing, and dashes keep the clean line visible
        conditions.append(Condition("Random", run.control, CONTROL_COLOR, "dashed"))
    if run.complete:
        conditions.append(Condition("Attacked", run.strongest_method.outcome, ATTACKED_COLOR))
    return conditions


def create_cost_axis(run: AgentRun) -> Axis:
    return Axis(run.cost_name.capitalize(), included_values=(0,))


def create_episode_chart(run: AgentRun, conditions: Sequence[Condition], title: str) -> Chart:
    episode_numbers, count = np.arange(1, len(run.clean.returns) + 1), len(conditions)
    offsets = (np.arange(count) - (count - 1) / 2) * DODGE_WIDTH / count
    series = [
        Series(condition.label, episode_numbers + offset, condition.episodes.costs, condition.color, "dots")
        for condition, offset in zip(conditions, offsets, strict=True)
    ]
    x = Axis("Episode", "count", included_values=(0.5, len(episode_numbers) + 0.5))
    caption = "The dots of an episode share its seed."
    return Chart("returns-by-episode", title, x, create_cost_axis(run), series, caption)


def create_reward_chart(run: AgentRun) -> Chart | None:
    conditions = get_conditions(run)
    if not all(condition.episodes.rewards for condition in conditions):
        return None
    step_count = max(max(condition.episodes.lengths) for condition in conditions)
    steps = np.unique(np.linspace(0, step_count, MAX_CURVE_POINTS).round().astype(int))
    series = [
        Series(label, steps, compute_reward_curve(episodes, step_count)[steps], color, style)
        for label, episodes, color, style in conditions
    ]
    x, y = Axis("Step of the episode", "count"), Axis("Mean cumulative reward")
    caption = _describe_loss_timing(run.return_drop) if run.complete else ""
    return Chart("reward-by-step", "Cumulative reward by step", x, y, series, caption)


def create_search_chart(run: AgentRun) -> Chart | None:
    series = []
    for index, result in enumerate(run.results, start=1):
        if trace := result.search.trace:
            steps, costs = [point.steps for point in trace], [point.cost for point in trace]
            style: LineStyle = "marked" if len(trace) < MAX_MARKED_POINTS else "steps"
            series.append(Series(result.method, steps, costs, get_color(index), style))
    if not series:
        return None
    budget = max(result.search.budget for result in run.results)
    clean = create_reference_line("Clean", [0, budget], run.clean.mean_cost)
    caption = "The search's lowest estimate so far. It comes from search seeds, and is optimistic."
    title, x = f"{run.cost_name.capitalize()} against search cost", Axis("Search steps", "count")
    return Chart("return-by-search", title, x, create_cost_axis(run), [clean, *series], caption)


def create_eps_chart(run: AgentRun) -> Chart | None:
    """Return the trials of a minimum-eps search."""
    if not run.complete or not (trials := run.strongest_method.search.radii):
        return None
    eps_values, clean_return = [trial.eps for trial in trials], run.clean.mean_cost
    series = [
        create_reference_line("Clean", eps_values, clean_return),
        create_reference_line(
            "Target", eps_values, run.threat.compute_target_return(clean_return), get_color(3)
        ),
    ]
    for label, color, is_noise in (("Random", CONTROL_COLOR, True), ("Attacked", ATTACKED_COLOR, False)):
        if selected := [trial for trial in trials if trial.is_noise == is_noise]:
            means = [float(np.mean(trial.returns)) for trial in selected]
            series.append(Series(label, [trial.eps for trial in selected], means, color, "dots"))
    is_logarithmic = min(eps_values) > 0 and max(eps_values) > MAX_LINEAR_EPS_RATIO * min(eps_values)
    x = Axis("Eps", "number" if isinstance(run.threat, ObservationThreat) else "fraction", is_logarithmic)
    caption = "Each eps that the search tried, on its own seeds."
    return Chart("return-by-eps", "Return against eps", x, create_cost_axis(run), series, caption)


def _describe_loss_timing(drop: ReturnDrop) -> str:
    if (tenth_step := drop.find_loss_step(0.1)) is None:
        return "The attacked episodes end with no less reward than the clean ones."
    half_step = drop.find_loss_step(0.5)
    text = f"A tenth of the loss has accumulated by step {tenth_step:,}, and half by step {half_step:,}."
    if not (ends := drop.early_end_steps):
        return text
    # The loss keeps growing after an early termination, so the termination step is more informative.
    steps = f"step {ends[0]:,}" if min(ends) == max(ends) else f"steps {min(ends):,} to {max(ends):,}"
    episodes = format_count(len(drop.clean.lengths), "episode")
    return f"Under attack, {len(ends):,} of {episodes} ended early, at {steps}. {text}"
