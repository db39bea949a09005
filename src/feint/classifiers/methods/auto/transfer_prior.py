"""Transfer-based priors: gradients of surrogate models, and a prior learned across inputs."""

from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import softmax

from feint.classifiers.methods.auto.class_margins import get_score_scale
from feint.classifiers.methods.auto.lp_ball import LpBall
from feint.classifiers.methods.base import (
    FIRST_UNLISTED_CLASS,
    QueryResult,
    ScoreWeighting,
    Search,
    SetupTask,
    Task,
    create_goal_weighting,
    create_random_weighting,
)
from feint.classifiers.methods.common.sampling import CoarseGrid
from feint.core.arrays import EPSILON, Array
from feint.core.errors import import_extra
from feint.optim.cosine_basis import CosineBasis
from feint.optim.gradient_prior import GradientPrior, get_shared_prior
from feint.optim.norms import compute_norms, normalize_l2

if TYPE_CHECKING:
    from feint.classifiers.methods.common.substitute import Substitute

TRANSFER_STEPS = 6
"""The number of gradient ascent steps of the transfer attack on the surrogates."""
ORTHOGONALIZATION_HISTORY = 24
"""The number of earlier surrogate gradients to which a new one is made orthogonal."""
RANDOM_WEIGHTING_FRACTION = 0.3
"""The fraction of surrogate gradients taken of a random combination of scores instead of the attack loss."""
SUBSTITUTE_RESOLUTION = 32
"""The side, in pixels, of the substitute model's input."""
SUBSTITUTE_TRAINING_STEPS = 1500
"""The number of optimizer steps of the substitute model."""
DISTILLATION_TEMPERATURE = 2.0
"""The softmax temperature of the substitute model's soft labels."""
MIN_PROBES_PER_INPUT = 3
"""The minimum number of basis vectors probed at each input."""
MAX_PROBES_PER_INPUT = 30
"""The maximum number of basis vectors probed at each input."""
LOG_SENSITIVITY_VARIANCE = 2.0
"""The noise variance of the logarithm of one measured sensitivity."""


def get_task_prior(task: Task) -> GradientPrior:
    """Return the prior learned across inputs, if any, else the default prior.

    Networks respond to every frequency band, so the default basis is broadband. But removing a targeted
    starting point, or following a surrogate's gradient, requires all the low frequencies.
    """
    broadband = task.target is None and not (task.surrogates and task.threat.access != "label")
    return task.prepared or get_shared_prior(task.x.shape, task.space.layout == "flat", broadband)


class SurrogateGradients:
    """Supplies probe directions from surrogate models. The posteriors learn how informative they are.

    In each method, `competitor` is the class that an untargeted attack promotes, or None for all classes.
    """

    def __init__(self, task: Task, basis: CosineBasis, ball: LpBall, rng: np.random.Generator) -> None:
        self._task, self._basis, self._ball, self._rng = task, basis, ball, rng
        self._history = np.zeros((0, basis.size), np.float32)

    def compute_transfer_direction(self, radius: float, competitor: int | None) -> Array:
        """Attack the surrogate ensemble within `radius`. Return the summed gradients, shape (C, H, W)."""
        task, ball, weighting = self._task, self._ball, self._create_weighting(competitor)
        total, iterate = np.zeros_like(task.x)[None], task.x[None]
        for step in range(1, TRANSFER_STEPS + 1):
            total += sum(normalize_l2(surrogate(iterate, weighting)) for surrogate in task.surrogates)
            iterate = task.x + ball.maximize_linear(
                total, radius * step / TRANSFER_STEPS, ball.default_sharpness
            )
        return total[0]

    def compute_transfer_gradient(self, radius: float, competitor: int | None) -> Array:
        """Return the transfer direction as a unit row of basis coefficients, shape (1, size)."""
        return self._orthonormalize_gradients(self.compute_transfer_direction(radius, competitor)[None])

    def sample_gradients(self, points: Array, competitor: int | None) -> Array:
        """Compute the gradients of one randomly chosen surrogate.

        Args:
            points: Where to differentiate, shape (n, C, H, W).
            competitor: See the class docstring.

        Returns:
            Unit rows of basis coefficients, shape (n, size). A row is zero if earlier gradients span it.
        """
        surrogates, rng = self._task.surrogates, self._rng

        def compute_weights(scores: Array) -> Array:
            is_random = rng.random((len(scores), 1)) < RANDOM_WEIGHTING_FRACTION
            random_weights = create_random_weighting(rng)(scores)
            return np.where(is_random, random_weights, self._create_weighting(competitor)(scores))

        surrogate = surrogates[int(rng.integers(len(surrogates)))]
        return self._orthonormalize_gradients(surrogate(points, compute_weights))

    def _create_weighting(self, competitor: int | None) -> ScoreWeighting:
        return create_goal_weighting(self._task.reference_class, self._task.target is not None, competitor)

    def _orthonormalize_gradients(self, gradients: Array) -> Array:
        """Convert to basis coefficients, and apply Gram-Schmidt against the recent gradients."""
        rows = self._basis.to_coefficients(gradients)
        rows /= compute_norms(rows, "l2")[:, None] + EPSILON
        history_size = min(ORTHOGONALIZATION_HISTORY, self._basis.size // 2 + 2)
        for row in rows:
            row -= (self._history @ row) @ self._history
            row[:] = normalize_l2(row) if np.vdot(row, row) > 1e-6 else 0
            self._history = np.concatenate([self._history[1 - history_size :], row[None]])
        return rows


@dataclass(frozen=True)
class LearnedPrior:
    """What the model's gradients have in common across inputs.

    Attributes:
        prior: A prior fitted to the frequency band, region and color to which the model is sensitive.
        substitute: A network distilled from the model's outputs, or None if they showed only one class.
    """

    prior: GradientPrior
    substitute: "Substitute | None"

    def apply_to_task(self, task: Task) -> Task:
        """Return a copy of `task` with this prior, and with the substitute as an additional surrogate."""
        if self.substitute is None or task.reference_class >= FIRST_UNLISTED_CLASS:
            return replace(task, prepared=self.prior)
        surrogate = partial(self.substitute.compute_surrogate_gradient, classes=task.reference_class + 1)
        return replace(task, prepared=self.prior, surrogates=[*task.surrogates, surrogate])


def learn_prior(setup: SetupTask, query_limit: int, rng: np.random.Generator) -> Search[LearnedPrior]:
    """Query the pool's inputs and, if scores are visible, a few random basis vectors at each.

    Args:
        setup: The threat model, the input space and the pool.
        query_limit: Maximum number of queries for all inputs together.
        rng: Random generator.
    """
    import_extra("torch", extra="torch", needed_for="auto's setting learn")
    from feint.classifiers.methods.common.substitute import Substitute

    prior = get_shared_prior(setup.space.unit_shape, setup.space.layout == "flat")
    basis, grid = prior.basis, CoarseGrid(setup.space.unit_shape, SUBSTITUTE_RESOLUTION)
    has_scores = setup.threat.access != "label"
    max_input_count = query_limit // (1 + MIN_PROBES_PER_INPUT * has_scores)
    input_count = sum(1 for _ in islice(setup.iterate_inputs(), max_input_count))
    probe_count = (
        min(query_limit // input_count - 1, MAX_PROBES_PER_INPUT) if has_scores and input_count else 0
    )
    inputs, rankings, scores, features, residuals = [], [], [], [], []
    for x in islice(setup.iterate_inputs(), input_count):
        indices = rng.integers(basis.size, size=probe_count)
        steps = np.zeros((1 + probe_count, basis.size), np.float32)
        steps[1 + np.arange(probe_count), indices] = 3 * basis.min_step_length
        result = yield x + basis.to_pixels(steps)
        if not result.valid.all():
            continue
        inputs.append(grid.downsample_gradient(x) / grid.cell_area)
        rankings.append(result.ranking[0])
        scores.append(result.scores[0] if has_scores else np.where(np.arange(len(rankings[0])), -np.inf, 0))
        if probe_count and (is_visible := (sensitivities := _compute_sensitivities(result)) > 0).any():
            # Each input has its own gradient scale, so only differences between its probes are informative.
            indices = indices[is_visible]
            features.append(_subtract_mean(prior.features.T[indices]))
            residuals.append(_subtract_mean(np.log(sensitivities[is_visible]) - prior.log_variance[indices]))

    substitute = None
    if len(np.unique(rankings)) > 1:
        soft_labels = softmax(np.array(scores) / DISTILLATION_TEMPERATURE, axis=1)
        substitute = Substitute(
            grid, np.array(inputs), np.array(rankings), SUBSTITUTE_TRAINING_STEPS, rng, soft_labels
        )
    if residuals:
        prior = _fit_prior(prior, np.concatenate(features), np.concatenate(residuals))
    return LearnedPrior(prior, substitute)


def _compute_sensitivities(result: QueryResult) -> Array:
    """Return the mean squared change of the top scores from row 0 to each other row, or 0 if hidden."""
    scores = result.get_class_scores(result.ranking[0, :10])
    differences = (scores[1:] - scores[0]) / get_score_scale(result)
    return np.nan_to_num(
        np.var(differences, axis=1) if differences.shape[1] > 1 else np.square(differences[:, 0])
    )


def _subtract_mean(rows: Array) -> Array:
    return rows - rows.mean(axis=0)


def _fit_prior(prior: GradientPrior, features: Array, residuals: Array) -> GradientPrior:
    """Return a copy of `prior` fitted by ridge regression of the log-variance `residuals` on `features`."""
    precision = features.T @ features + LOG_SENSITIVITY_VARIANCE * np.eye(features.shape[1])
    coefficients = np.linalg.solve(precision, features.T @ residuals)
    log_variance = prior.log_variance + (coefficients @ prior.features).astype(np.float32)
    fitted = copy(prior)
    fitted.log_variance = log_variance - log_variance.max()
    return fitted
