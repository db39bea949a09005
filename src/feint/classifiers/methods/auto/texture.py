"""Random searches over grating textures for large images, at a fixed radius or for the minimum norm.

Each returns early if the model is insensitive to texture, as one that is adversarially trained or that
downsamples its input may be.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from feint.classifiers.methods.auto.class_margins import has_usable_scores
from feint.classifiers.methods.auto.gratings import GratingSampler, sample_low_frequency_grating
from feint.classifiers.methods.auto.lp_ball import LpBall
from feint.classifiers.methods.base import QueryResult, Search, Task
from feint.classifiers.methods.common.random_search import get_loss
from feint.core.arrays import Array
from feint.optim.cosine_basis import MAX_COEFFICIENTS_PER_CHANNEL

INITIAL_RADIUS_FRACTION = 0.03
"""The first radius, relative to the maximum radius."""
FULL_IMAGE_STEP = 0.15
"""The reduction of the log-radius that a full-image grating must achieve."""
SCORE_BASED_STEP = 0.06
"""The reduction of the log-radius at which the score-based search minimizes the loss."""
INITIAL_DECISION_STEP = 0.05
"""The reduction of the log-radius that the first window of the decision-based search must achieve."""
STEP_GROWTH_FACTOR = 1.25
"""The factor on that step after a success."""
STEP_DECAY_FACTOR = 0.93
"""The factor on that step after a failure. The two factors balance at a success rate of one in four."""
NEGATION_TEST_PROPOSAL_COUNTS = (15, 40, 100)
"""The proposal counts at which the negated perturbation is queried."""
MIN_NEGATED_GAIN_FRACTION = 0.1
"""The fraction of the loss reduction that the negated perturbation must retain."""
LOW_FREQUENCY_RADIUS_FACTOR = 1.4
"""The radius, relative to that of the best grating, at which low-frequency gratings must still fail."""


def is_texture_search_applicable(task: Task) -> bool:
    """Whether this is a Linf or L2 attack on an image too large to estimate its gradient in few queries."""
    _, height, width = task.x.shape
    return height > 1 and height * width > MAX_COEFFICIENTS_PER_CHANNEL and task.threat.norm in ("linf", "l2")


def run_fixed_radius_texture_search(
    task: Task, eps: float, rng: np.random.Generator, start: Array
) -> Search[None]:
    """Minimize the loss at radius `eps`, until the model proves insensitive to texture.

    Args:
        task: The input under attack.
        eps: The radius, in the threat model's norm.
        rng: Random generator.
        start: The clean input or an already queried candidate, shape (C, H, W).
    """

    def query_direction(direction: Array) -> Search[QueryResult]:
        return (yield task.project(task.x + np.float32(eps) * direction, eps)[None])

    sampler = GratingSampler(task, rng, (start - task.x) / np.float32(eps))
    best_loss = get_loss(task, (yield start[None])) if sampler.current.any() else math.inf
    while not (yield from _is_gain_linear(task, sampler, query_direction, best_loss)):
        if (loss := get_loss(task, (yield from query_direction(sampler.propose_direction())))) < best_loss:
            best_loss = loss
            sampler.accept_proposal()


class MinimumNormTextureSearch:
    """An untargeted search that maintains an adversarial texture and mutates it to reduce its radius."""

    def __init__(self, task: Task, rng: np.random.Generator) -> None:
        self._task, self._rng = task, rng
        self._ball, self._sampler = LpBall(task, rng), GratingSampler(task, rng)
        self._radius = INITIAL_RADIUS_FRACTION * self._ball.max_radius

    def run(self) -> Search[None]:
        """Search until the model proves texture-insensitive or stochastic, where noise would be accepted."""
        if (yield from self._find_initial_grating()) and not (yield from self._is_low_frequency_sufficient()):
            yield from (
                self._run_score_based() if has_usable_scores(self._task) else self._run_decision_based()
            )

    def _find_initial_grating(self) -> Search[bool]:
        """Compare full-image gratings, and return whether any is adversarial."""
        sampler = self._sampler
        while not (yield from self._try_step(sampler.propose_direction(), 0)).fooled[0]:
            if self._radius >= self._ball.max_radius:
                return False
            self._radius *= 2
        yield from self._accept_and_minimize_radius()
        while not sampler.is_windowed:
            if (yield from self._try_step(sampler.propose_direction(), FULL_IMAGE_STEP)).fooled[0]:
                yield from self._accept_and_minimize_radius()
        return True

    def _is_low_frequency_sufficient(self) -> Search[bool]:
        shape = self._task.x.shape
        gratings = (sample_low_frequency_grating(shape, self._rng, chromatic) for chromatic in (False, True))
        directions = np.stack([self._sampler.render_direction(grating) for grating in gratings])
        perturbations = directions * (LOW_FREQUENCY_RADIUS_FACTOR * self._radius)
        result = yield self._ball.to_candidates(np.concatenate([perturbations, -perturbations]))
        return bool(result.fooled.any())

    def _run_decision_based(self) -> Search[None]:
        step = INITIAL_DECISION_STEP
        while not self._task.is_stochastic():
            if (yield from self._try_step(self._sampler.propose_direction(), step)).fooled[0]:
                self._sampler.accept_proposal()
                step *= STEP_GROWTH_FACTOR
            else:
                step *= STEP_DECAY_FACTOR

    def _run_score_based(self) -> Search[None]:
        """Minimize the loss just inside the current radius until that succeeds, and repeat."""
        task, sampler = self._task, self._sampler
        query_direction = partial(self._query_direction, step=SCORE_BASED_STEP)
        while not task.is_stochastic():
            result = yield from self._try_step(sampler.current, SCORE_BASED_STEP)
            best_loss = get_loss(task, result)
            while not result.fooled[0]:
                if (yield from _is_gain_linear(task, sampler, query_direction, best_loss)):
                    return
                result = yield from self._try_step(sampler.propose_direction(), SCORE_BASED_STEP)
                if (loss := get_loss(task, result)) < best_loss or result.fooled[0]:
                    best_loss = loss
                    sampler.accept_proposal()

    def _accept_and_minimize_radius(self) -> Search[None]:
        self._sampler.accept_proposal()
        step = FULL_IMAGE_STEP
        while (yield from self._try_step(self._sampler.current, step)).fooled[0]:
            step *= 1.5

    def _try_step(self, direction: Array, step: float) -> Search[QueryResult]:
        """Query `direction` at a log-radius reduced by `step`, and keep that radius on success."""
        if (result := (yield from self._query_direction(direction, step))).fooled[0]:
            self._radius *= math.exp(-step)
        return result

    def _query_direction(self, direction: Array, step: float) -> Search[QueryResult]:
        return (yield self._ball.to_candidates(np.float32(self._radius * math.exp(-step)) * direction)[None])


def _is_gain_linear(
    task: Task,
    sampler: GratingSampler,
    query_direction: Callable[[Array], Search[QueryResult]],
    best_loss: float,
) -> Search[bool]:
    """Test, when due, whether the loss reduction comes from the gradient rather than from texture.

    The negated perturbation has the same texture and the opposite first-order effect.
    """
    if sampler.proposal_count not in NEGATION_TEST_PROPOSAL_COUNTS:
        return False
    clean_loss = get_loss(task, task.clean)
    negated_loss = get_loss(task, (yield from query_direction(-sampler.current)))
    return clean_loss - negated_loss < MIN_NEGATED_GAIN_FRACTION * (clean_loss - best_loss)
