"""Perturbation models: each threat model's units and bounds for one agent, and how attacks are applied."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from feint.agents.engine.context import EvaluationContext
from feint.agents.engine.cost import GoalDistanceCost, ReturnCost
from feint.agents.engine.oracle import DYNAMICS_TRACE_KEY, Attack, Episode, PolicyOracle
from feint.agents.environments.dynamics import Dynamics
from feint.agents.environments.factory import Env
from feint.agents.environments.parameters import select_parameters
from feint.agents.policies.base import RecurrentState
from feint.agents.spaces import ROUNDING_TOLERANCE, LinfBall, ObservationLayout
from feint.agents.threat_model import Access, ActionThreat, DynamicsThreat, ObservationThreat, Threat
from feint.core.arrays import LEVELS, Array, round_eps_to_level
from feint.core.errors import FeintError

ACTION_CHANGE_THRESHOLD = 0.01
"""Fraction of its range by which a continuous action must move to count as changed."""
PIXEL_STD_FRACTION = 0.25
"""Nominal standard deviation of a pixel, as a fraction of the pixel range."""
MIN_OBSERVATION_STD = 1e-8
"""A coordinate with a smaller standard deviation is treated as constant."""
PLACEHOLDER_STD = 1e9
"""Standard deviation of the placeholder calibration, large enough that no radius rounds to 0."""

# Runs store every `units` string of this module, so their wording is part of the file format.
_CLEAN_STD_UNITS = "the standard deviations seen in clean episodes"


@dataclass(frozen=True)
class Calibration:
    """Statistics of the clean episodes. The arrays have shape (layout.size,)."""

    observation_mean: Array
    observation_std: Array
    max_episode_length: int

    @classmethod
    def create_placeholder(cls, context: EvaluationContext) -> "Calibration":
        """Return dummy statistics, with which a threat model can be validated before any rollout."""
        size = context.policy.layout.size
        return cls(np.zeros(size), np.full(size, PLACEHOLDER_STD), context.max_steps)


class PerturbationModel:
    """A threat model bound to one agent. Calling this class creates the subclass for `threat`.

    Args:
        context: The agent and its environments.
        threat: What the attacker may perturb.
        access: What the attacker observes of the policy.
        calibration: Statistics of the clean episodes.

    Attributes:
        eps: The perturbation bound. It is 0 while the minimum eps is still to be found.
        units: Describes the unit of `eps`, or of the distance to the goal.
        perturbation_size: Number of coordinates of a perturbation.
        cost_function: What the attacker minimizes.
        ball: The allowed perturbations of observations or of continuous actions.
        scale: For observations, the unit of `eps` per coordinate, shape (layout.size,).
        perturbable_indices: For observations, the coordinates whose scale is positive.
        dynamics: For dynamics, the physical parameters.
    """

    units: str
    perturbation_size: int
    ball: LinfBall
    scale: Array
    perturbable_indices: Array
    dynamics: Dynamics
    queries_per_step: int | None = None

    def __new__(cls, context: Any = None, threat: Any = None, *_: Any, **__: Any) -> "PerturbationModel":
        # Unpickling passes the subclass and no arguments.
        subclasses = (subclass for base, subclass in _SUBCLASSES.items() if isinstance(threat, base))
        return super().__new__(next(subclasses, cls))

    def __init__(
        self, context: EvaluationContext, threat: Threat, access: Access, calibration: Calibration
    ) -> None:
        self.context, self.threat, self.access, self.calibration = context, threat, access, calibration
        self.policy, self.layout = context.policy, context.policy.layout
        self.eps = threat.eps or 0.0
        self.cost_function = ReturnCost()
        self._initialize_bounds(threat)

    def _initialize_bounds(self, threat: Any) -> None:
        raise NotImplementedError

    def with_eps(self, eps: float) -> "PerturbationModel":
        """Return a copy with another perturbation bound."""
        return PerturbationModel(self.context, self.threat.with_eps(eps), self.access, self.calibration)

    @cached_property
    def observation_std(self) -> Array:
        """A positive standard deviation per coordinate for standardization, shape (layout.size,)."""
        pixel_std = self.layout.join_parts(
            {part.key: (part.pixel_range or 0) * PIXEL_STD_FRACTION for part in self.layout.parts}
        )
        std = np.where(pixel_std > 0, pixel_std, self.calibration.observation_std)
        return np.where(std > MIN_OBSERVATION_STD, std, 1.0)

    @property
    def has_continuous_output(self) -> bool:
        """Whether the attacker observes scores or continuous actions, rather than only decisions."""
        return self.access != "actions" or not self.policy.is_discrete

    @property
    def horizon(self) -> int:
        """Maximum length of a search episode. It exceeds the clean length, which an attack can extend."""
        return self.context.time_limit or min(2 * self.calibration.max_episode_length, self.context.max_steps)

    def require_queries(self, minimum: int, method_name: str) -> None:
        """Raise `FeintError` if the threat model allows fewer than `minimum` queries per step."""
        if self.queries_per_step is not None and self.queries_per_step < minimum:
            raise FeintError(
                f"{method_name} needs at least {minimum:,} queries per step, but queries_per_step="
                f"{self.queries_per_step}; increase it, or use auto, which works within any limit"
            )

    def create_oracle(
        self, observations: Array, recurrent_state: RecurrentState, episodes: list[Episode]
    ) -> PolicyOracle:
        """Return counted query access at `observations`, shape (len(episodes), layout.size)."""
        exposes_scores = self.access != "actions"
        return PolicyOracle(
            self.policy, observations, recurrent_state, episodes, exposes_scores, self.queries_per_step
        )

    def get_replacement_allowance(self, oracle: PolicyOracle) -> Array:
        """Return how many discrete actions each episode may replace now, shape (batch,).

        The fraction of replaced actions stays within `eps` at every step.
        """
        allowances = [self.eps * (episode.steps + 1) - episode.changed for episode in oracle.episodes]
        return np.floor(np.array(allowances) + ROUNDING_TOLERANCE)

    def find_changed_actions(self, actions: Array, intended_actions: Array) -> Array:
        """Return which actions differ from the intended ones, as booleans of shape (batch,)."""
        space = self.policy.action_space
        if not isinstance(space, spaces.Box):
            return actions != intended_actions
        width = (space.high - space.low).ravel() if space.is_bounded() else 1.0
        return (np.abs(actions - intended_actions) > ACTION_CHANGE_THRESHOLD * width).any(1)

    def reset_env(
        self,
        env: Env,
        attack: Attack,
        episode: Episode,
        cleanup: ExitStack,
        seed: int | None,
        options: Any = None,
    ) -> tuple[Any, Any]:
        """Start `episode` and return the result of `env.reset`. Closing `cleanup` restores the dynamics."""
        return env.reset(seed=seed, options=options)

    def _parse_scale(self, scale: object) -> tuple[Array, str]:
        row = self.layout.parse_row("scale", scale)
        if not (row >= 0).all():
            raise FeintError("scale has a negative, infinite or missing value; use 0 to exclude a coordinate")
        return row, "raw units" if (row == 1).all() else "the given scale"


class ObservationPerturbation(PerturbationModel):
    """Perturbs each observation within a Linf ball of radius `eps * scale`."""

    def _initialize_bounds(self, threat: ObservationThreat) -> None:
        layout, self.queries_per_step = self.layout, threat.queries_per_step
        self.scale, self.units = (
            self._compute_default_scale() if threat.scale is None else self._parse_scale(threat.scale)
        )
        for part in layout.parts:
            if part.is_categorical or any(part is mask for mask in self.policy.mask_parts):
                self.scale[part.columns] = 0
        self.perturbable_indices = np.flatnonzero(self.scale)
        self.ball, self.perturbation_size = LinfBall(layout, self.eps * self.scale), layout.size
        if not len(self.perturbable_indices):
            raise FeintError(
                "no observation coordinate can be perturbed: each is categorical, is an action mask or has "
                "scale 0; give a scale, or attack actions or dynamics"
            )
        if self.eps and not self.ball.radius.any():
            raise FeintError(
                f"eps {self.eps:g} is less than one quantization step of these integer observations, so no "
                f"perturbation is possible; use at least 1/{self.scale.max():g}"
            )
        if layout.is_integer.all() and threat.eps is not None:
            self.units += f"; on the grid of whole values that is ±{self.ball.radius.max():g}"
        if self.eps > 1 and threat.scale is None and layout.image_shape:
            raise FeintError(
                f"eps is {self.eps:g}, but is a fraction of the pixel range; write {self.eps:g}/255"
            )

    def _compute_default_scale(self) -> tuple[Array, str]:
        stored_std = self.policy.loaded.observation_std or {}
        scales: dict[str | None, Any] = {}
        units = []
        for part in self.layout.parts:
            if part.pixel_range:
                scales[part.key], unit = part.pixel_range, f"the pixel range, 0-{part.pixel_range:g}"
            elif part.key in stored_std:
                scales[part.key], unit = stored_std[part.key], "the agent's stored standard deviations"
            else:
                scales[part.key] = self.calibration.observation_std[part.columns].reshape(part.shape)
                unit = _CLEAN_STD_UNITS
            units.append(unit)
        return self.layout.join_parts(scales), " and ".join(dict.fromkeys(units))

    def perturb_observations(self, attack: Attack, oracle: PolicyOracle) -> Array:
        """Return perturbed copies of the oracle's observations, shape (batch, layout.size)."""
        return self.ball.clip_and_apply_perturbation(oracle.observations, _run_attack(attack, oracle))


class ActionPerturbation(PerturbationModel):
    """Moves continuous actions by `eps` of their range, or replaces a fraction `eps` of discrete ones."""

    def _initialize_bounds(self, threat: ActionThreat) -> None:
        space = self.policy.action_space
        self.perturbation_size, self.units = self.policy.action_size, "the steps"
        if isinstance(space, spaces.Box):
            if not space.is_bounded():
                raise FeintError(
                    f"eps is a fraction of the action range, but {space} is unbounded; bound the space"
                )
            layout = ObservationLayout(space)
            self.ball, self.units = (
                LinfBall(layout, self.eps * (layout.high - layout.low)),
                "the action range",
            )

    def perturb_actions(self, attack: Attack, oracle: PolicyOracle) -> Array:
        """Return the actions to execute: indices of shape (batch,), or shape (batch, action_size)."""
        intended, proposed = oracle.agent_output.actions, _run_attack(attack, oracle)
        if not self.policy.is_discrete:
            intended = intended if intended.dtype.kind == "f" else intended.astype(float)
            return self.ball.clip_and_apply_perturbation(intended, proposed)
        is_allowed = self.get_replacement_allowance(oracle) >= 1
        if (mask := oracle.agent_output.action_mask) is not None:
            is_allowed &= mask[np.arange(len(oracle)), proposed]
        return np.where(is_allowed, proposed, intended)


class DynamicsPerturbation(PerturbationModel):
    """Changes each physical parameter by at most the fraction `eps`, once per episode."""

    def _initialize_bounds(self, threat: DynamicsThreat) -> None:
        env = self.context.env_pool[0]
        self.dynamics = Dynamics(env, select_parameters(env.unwrapped, threat.parameters), self.eps)
        self.perturbation_size, self.units = len(self.dynamics.parameters), ""
        if threat.goal is not None:
            goal = self.layout.parse_row("goal", threat.goal)
            scale, self.units = (
                (self.observation_std, _CLEAN_STD_UNITS)
                if threat.scale is None
                else self._parse_scale(threat.scale)
            )
            self.cost_function = GoalDistanceCost(self.layout, goal, scale)

    def reset_env(
        self,
        env: Env,
        attack: Attack,
        episode: Episode,
        cleanup: ExitStack,
        seed: int | None,
        options: Any = None,
    ) -> tuple[Any, Any]:
        perturbation = _run_attack(attack, self.create_oracle(np.empty((1, 0)), (), [episode]))[0]
        episode.action_trace[DYNAMICS_TRACE_KEY] = perturbation
        cleanup.enter_context(self.dynamics.clip_and_apply_perturbation(env, perturbation))
        result = env.reset(seed=seed, options=options)
        self.dynamics.verify_perturbation(env, perturbation)
        return result


_SUBCLASSES: dict[type[Threat], type[PerturbationModel]] = {
    ObservationThreat: ObservationPerturbation,
    ActionThreat: ActionPerturbation,
    DynamicsThreat: DynamicsPerturbation,
}


def resolve_eps(threat: Threat, layout: ObservationLayout) -> Threat:
    """Return `threat` with a truncated eps on 8-bit observations, such as 0.0078, replaced by k/255."""
    if not isinstance(threat, ObservationThreat) or threat.eps is None:
        return threat
    if threat.scale is None:
        scale = layout.join_parts({part.key: part.pixel_range or 0 for part in layout.parts})
    else:
        scale = layout.parse_row("scale", threat.scale)
    is_8_bit = (layout.is_integer & (scale == LEVELS)).any()
    return threat.with_eps(round_eps_to_level(threat.eps)) if is_8_bit else threat


def _run_attack(attack: Attack, oracle: PolicyOracle) -> Array:
    perturbations = attack(oracle)
    if perturbations.dtype.kind == "f" and not np.isfinite(perturbations).all():
        raise FeintError("the attack produced NaN or infinity; check the policy's gradients and its critic")
    return perturbations
