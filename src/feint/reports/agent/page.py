"""The parts of an agent's HTML report: verdict, tiles, tables and video."""

import numpy as np

from feint.agents.metrics import MeanEstimate, ReturnDrop
from feint.agents.records import EpisodeResults
from feint.agents.results import AgentRun
from feint.agents.threat_model import DynamicsThreat, ObservationThreat
from feint.core.arrays import Array
from feint.core.formatting import (
    MISSING,
    describe_interval,
    format_count,
    format_distinct,
    format_interval,
    format_number,
    format_percent,
    format_signed,
)
from feint.reports.agent.summary import describe_loss_target, describe_strategy, format_agent_eps
from feint.reports.html import Animation, CaptionedImage, Section, Table, Tile, encode_animation, encode_image

MAX_NAMED_PARAMETERS = 3
"""Maximum number of dynamics parameters that the verdict names."""
STILL_FRAME_COUNT = 5
"""Number of frames per clip on a printed page."""
MAX_STILLS_WIDTH = 1200
"""Limit on the width of a row of still frames, in pixels."""
FRAME_MILLISECONDS = 80
"""Duration of one frame of the animation."""
SEPARATOR_WIDTH = 4
"""Gap between adjacent frames, in pixels."""
SEPARATOR_LEVEL = 225
"""Gray level of that gap."""
FADE_OFFSET = 100
"""Gray level added to the halved last frame of an episode that has ended."""


def build_verdict(run: AgentRun) -> str:
    """Return the result of a complete run in one sentence."""
    drop = run.return_drop
    clean, attacked = format_distinct(drop.clean.mean_cost, drop.attacked.mean_cost)
    effect = f"cuts the mean {run.cost_name} from {clean} to {attacked}"
    if drop.change.mean >= 0:
        effect = f"did not lower the mean {run.cost_name}: it is {attacked}, against {clean} clean"
    elif not drop.is_significant:
        effect += ", which is not statistically significant"
    sentence = f"An attacker who may {_describe_bound(run)} {effect}"
    if run.threat.eps is not None:
        return f"{sentence}."
    subject = "no eps that was tried" if run.least_eps is None else "that is the minimum eps that"
    return f"{sentence}; {subject} removed {describe_loss_target(run)} in the search."


def build_tiles(run: AgentRun) -> list[Tile]:
    drop = run.return_drop
    tiles = [
        build_mean_tile(f"Attacked {run.cost_name}", drop.attacked),
        build_mean_tile(f"Clean {run.cost_name}", drop.clean),
    ]
    if run.threat.eps is None:
        value = "not found" if run.least_eps is None else format_agent_eps(run, run.least_eps)
        return [Tile("Minimum eps, upper bound", value, f"to remove {describe_loss_target(run)}"), *tiles]
    if (retained := drop.retained_fraction) is not None:
        detail = f"a change of {format_signed(drop.change.mean)}"
        if drop.attacked.mean_cost < 0:  # the fraction is then not the ratio of the two returns
            detail += f", or {format_percent(abs(1 - retained))} of the clean return's magnitude"
        tiles.append(Tile("Retained return", format_percent(retained), detail))
    return tiles


def build_mean_tile(label: str, episodes: EpisodeResults) -> Tile:
    estimate = MeanEstimate.from_values(episodes.costs)
    if estimate.interval is None:
        detail = "one episode gives no confidence interval"
    elif np.ptp(episodes.costs):
        detail = describe_interval(estimate.interval)
    else:
        detail = f"the same in all {len(episodes.costs):,} episodes"
    return Tile(label, format_number(estimate.mean), detail)


def list_episode_sets(run: AgentRun) -> list[tuple[str, float | None, EpisodeResults]]:
    """Return (name, eps, episodes) of the clean episodes, the random control and each method."""
    control = [("random control", run.evaluated_eps, run.control)] if run.control else []
    attacks = [(result.method, result.eps, result.outcome) for result in run.results]
    return [("clean", 0.0, run.clean), *control, *attacks]


def build_episode_table(run: AgentRun) -> Table:
    column_names = ["Condition", f"Mean {run.cost_name}", "95% CI", "Change", "95% CI"]
    column_names += [] if isinstance(run.threat, DynamicsThreat) else ["Actions changed"]
    rows = []
    for index, (name, _, episodes) in enumerate(list_episode_sets(run)):
        estimate, change = MeanEstimate.from_values(episodes.costs), ReturnDrop(run.clean, episodes).change
        effect = [
            format_signed(change.mean),
            format_interval(change.interval, format_signed),
            format_percent(episodes.share_changed),
        ]
        row = [name, format_number(estimate.mean), format_interval(estimate.interval)]
        rows.append((row + (effect if index else [MISSING] * len(effect)))[: len(column_names)])
    return Table(column_names, rows, caption="CI: confidence interval. Changes are paired by seed.")


def build_dynamics_table(run: AgentRun) -> Table | None:
    if not run.complete or not (result := run.strongest_method).changes:
        return None
    rows = [
        [
            change["name"],
            change["unit"],
            f"{change['from']:.4g}",
            f"{change['to']:.4g}",
            f"{change['share']:+.1%}",
        ]
        for change in result.changes
    ]
    caption = f"As {result.method} set them, for whole episodes."
    return Table(("Parameter", "Unit", "From", "To", "Change"), rows, caption=caption, text_column_count=2)


def build_search_table(run: AgentRun) -> Table | None:
    if not run.results:
        return None
    rows = [
        [
            result.method,
            f"{result.search.steps:,}",
            f"{result.search.queries:,}",
            format_number(result.outcome.queries_per_step),
        ]
        for result in run.results
    ]
    caption = " ".join(
        f"{result.method} chose {describe_strategy(result.choice)}."
        for result in run.results
        if result.choice
    )
    column_names = ("Method", "Search steps", "Search queries", "Queries per attacked step")
    return Table(column_names, rows, "Attack cost", caption)


def build_video_section(run: AgentRun) -> Section:
    title = "The first episode"
    if not (run.complete and run.clips):
        return Section(title, [])
    episodes = {"clean": run.clean, "attacked": run.strongest_method.outcome}
    clips = [run.clips[name] for name in episodes]
    frame_count = max(map(len, clips))
    frames = [_join_frames([_get_frame(clip, index) for clip in clips]) for index in range(frame_count)]
    still_indices = np.unique(np.linspace(0, frame_count - 1, STILL_FRAME_COUNT).round().astype(int)).tolist()
    stills = [
        CaptionedImage(
            encode_image(
                _join_frames([_get_frame(clip, index) for index in still_indices]), MAX_STILLS_WIDTH
            ),
            f"{name.capitalize()}: return {format_number(results.returns[0])} "
            f"in {format_count(results.lengths[0], 'step')}",
        )
        for clip, (name, results) in zip(clips, episodes.items(), strict=True)
    ]
    text = "The environment's true state, not the perturbed observations. A clip fades when its episode ends."
    shown_step_count = (frame_count - 1) * run.clip_stride
    step_count = max(results.lengths[0] for results in episodes.values())
    if shown_step_count < step_count:
        qualifier = "about " * (run.clip_stride > 1)
        text += (
            f" The longer episode is cut after {qualifier}{shown_step_count:,} of its {step_count:,} steps."
        )
    return Section(title, [text, Animation(encode_animation(frames, FRAME_MILLISECONDS), stills)])


def _describe_bound(run: AgentRun) -> str:
    threat, eps_text = run.threat, format_agent_eps(run, run.strongest_method.eps)
    if isinstance(threat, ObservationThreat):
        return f"perturb each observed value by up to {eps_text} (in {run.units})"
    if isinstance(threat, DynamicsThreat):
        names = [item if isinstance(item, str) else item.name for item in threat.parameters or ()]
        text = ", ".join(names) if len(names) <= MAX_NAMED_PARAMETERS else f"{len(names)} selected parameters"
        return f"change {text or 'each physical parameter'} by up to {eps_text}"
    if run.replaces_actions:
        return f"replace the action on {eps_text} of the steps"
    return f"perturb the actions by up to {eps_text} of {run.units}"


def _get_frame(clip: Array, index: int) -> Array:
    return clip[index] if index < len(clip) else clip[-1] // 2 + FADE_OFFSET


def _join_frames(frames: list[Array]) -> Array:
    padding = ((0, 0), (0, SEPARATOR_WIDTH), (0, 0))
    return np.hstack([np.pad(frame, padding, constant_values=SEPARATOR_LEVEL) for frame in frames])[
        :, :-SEPARATOR_WIDTH
    ]
