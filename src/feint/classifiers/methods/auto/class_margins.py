"""Logit margins against the leading competing classes, and tests of whether scores carry a gradient."""

import math

import numpy as np

from feint.classifiers.methods.base import QueryResult, Search, Task
from feint.core.arrays import Array

MAX_COMPETITORS = 9
"""The number of competing classes that are tracked."""
COMPETITOR_TEMPERATURE = 0.12
"""The softmax temperature that weights competitors in an untargeted attack, relative to the best margin."""
MAX_MARGIN = 1e9
"""Margins are clipped to this magnitude, so that their squares are finite."""
MIN_UNSCALED_SCORE = 1e-6
"""Scores of smaller magnitude are rescaled, so that their squares do not underflow."""
MAX_UNSCALED_SCORE = 1e7
"""Scores of larger magnitude are rescaled, so that their squares do not overflow."""
NEGLIGIBLE_NOISE_RATIO = 0.002
"""The ratio of score noise to the clean margin up to which the noise is ignored."""
MAX_USABLE_NOISE_RATIO = 0.04
"""The ratio of score noise to the clean margin above which the noise masks the gradient."""
MIN_NOISE_FRACTION = 0.5
"""The ratio of the noise to the noise and rounding together above which it dithers the rounding."""
MAX_REFERENCE_MARGIN = 5.0
"""The upper bound of the clean margin in those two ratios."""
TIE_SAMPLE_SIZE = 24
"""The number of distinct initial candidates that are checked for tied scores."""
MAX_TIE_COUNT = 5
"""The number of ties among them above which the scores are considered constant."""


class ClassMargins:
    """Tracks the logit margins of several competing classes, signed so that the attack increases them.

    In an untargeted attack a margin is a competitor's score minus the true class's, and one must become
    positive. In a targeted attack it is the target's score minus a competitor's, and all must.

    Args:
        task: The input under attack.
        competitor_rank: If positive, an untargeted attack tracks only the competitor of this rank (1 = best).

    Attributes:
        count: Number of margins.
    """

    def __init__(self, task: Task, competitor_rank: int) -> None:
        self._reference_class, self._is_targeted = task.reference_class, task.target is not None
        ranking = task.clean.ranking[0]
        self._competitors = ranking[ranking != task.reference_class][:MAX_COMPETITORS]
        self._is_fixed = competitor_rank > 0 and not self._is_targeted and len(self._competitors) > 1
        if self._is_fixed:
            self._competitors = self._competitors[[(competitor_rank - 1) % len(self._competitors)]]
        self._scale = get_score_scale(task.clean)
        self._has_log_probabilities = bool(task.clean.scores.max() <= 0) and self._scale == 1
        self.count = max(len(self._competitors), 1)

    @property
    def tracked_classes(self) -> Array:
        """A copy of the class index of each margin, shape (count,)."""
        return np.resize(self._competitors, self.count)

    def compute_margins(self, result: QueryResult) -> Array:
        """Return shape (n, count). A hidden score is replaced by its upper bound, the lowest visible one."""
        if not len(self._competitors):
            return self._compute_top1_margins(result)
        scores = result.get_class_scores(np.append(self._competitors, self._reference_class))
        scores = np.where(np.isnan(scores), result.scores.min(axis=1, keepdims=True), scores)
        margins = self._normalize_scores(scores[:, :-1] - scores[:, -1:])
        return -margins if self._is_targeted else margins

    def compute_objective(self, margins: Array) -> Array:
        """Reduce the last axis to the value to maximize: the soft minimum if targeted, else the maximum."""
        return -np.logaddexp.reduce(-margins, axis=-1) if self._is_targeted else margins.max(axis=-1)

    def compute_weights(self, margins: Array) -> Array:
        """Return the weight of each margin at one candidate, shape (count,). The weights sum to 1."""
        if self._is_targeted:
            weights = np.exp(margins.min() - margins)
        else:
            temperature = COMPETITOR_TEMPERATURE * abs(margins.max()) + 1e-9
            weights = np.exp(-(margins.max() - margins) / temperature)
        return weights / weights.sum()

    def get_best_competitor(self, margins: Array) -> int | None:
        """Return the class with the largest margin, or None if no competitor is visible."""
        return int(self._competitors[margins.argmax()]) if len(self._competitors) else None

    def replace_competitor(self, ranking: Array, margins: Array) -> int | None:
        """Track the top competitor in `ranking`, if it is new, instead of the least relevant one.

        Returns:
            The index of the replaced margin, or None.
        """
        competitors = ranking[ranking != self._reference_class]
        if self._is_fixed or not len(self._competitors) or competitors[0] in self._competitors:
            return None
        index = int(margins.argmax() if self._is_targeted else margins.argmin())
        self._competitors[index] = competitors[0]
        return index

    def _normalize_scores(self, scores: Array) -> Array:
        return (scores / self._scale).clip(-MAX_MARGIN, MAX_MARGIN)

    def _compute_top1_margins(self, result: QueryResult) -> Array:
        """Treat all hidden classes as one competitor, whose margin is its log-odds."""
        log_odds = self._normalize_scores(result.scores)
        if self._has_log_probabilities:
            hidden_probability = -np.expm1(log_odds.clip(max=0))
            log_odds = log_odds - np.log(hidden_probability.clip(min=1e-9))
        return np.where(result.fooled[:, None], np.maximum(log_odds, 0), -log_odds)


def has_usable_scores(task: Task) -> bool:
    """Whether outputs near the input show the reference class's score precisely enough for a gradient."""
    return (
        task.threat.access != "label"
        and task.reference_class in task.clean.ranking
        and not has_noisy_scores(task, MAX_USABLE_NOISE_RATIO)
    )


def has_strong_score_noise(task: Task) -> bool:
    """Whether the reference class's score is visible, and masked by noise that averages out."""
    if not (task.score_noise_std and task.is_stochastic()) or task.reference_class not in task.clean.ranking:
        return False
    noise_fraction = (
        task.score_noise_std / get_score_scale(task.clean) / estimate_margin_std(task, task.clean)
    )
    return noise_fraction > MIN_NOISE_FRACTION and has_noisy_scores(task, MAX_USABLE_NOISE_RATIO)


def has_noisy_scores(task: Task, noise_ratio: float = NEGLIGIBLE_NOISE_RATIO) -> bool:
    """Whether score noise and rounding together exceed `noise_ratio` times the clean margin."""
    if not (task.score_noise_std or task.score_rounding_step):
        return False
    margin = abs(float(task.clean.margin[0])) / get_score_scale(task.clean)
    return estimate_margin_std(task, task.clean) > noise_ratio * min(margin, MAX_REFERENCE_MARGIN)


def get_score_scale(result: QueryResult) -> float:
    """Return the divisor of all scores: 1, or the magnitude of the first row's top two if that is extreme."""
    top_scores = result.scores[0, :2]
    magnitude = float(np.abs(top_scores).max())
    # A single score near 0 is the log-probability of a confident model, not a sign of a small scale.
    is_tiny = 0 < magnitude < MIN_UNSCALED_SCORE and len(top_scores) > 1
    return magnitude if is_tiny or magnitude > MAX_UNSCALED_SCORE else 1.0


def estimate_margin_std(task: Task, result: QueryResult, row: int = 0) -> float:
    """Return the standard deviation that noise and rounding give the top margin in `row`, after scaling."""
    scores = result.scores[row, :2]
    # For log-probabilities, the rounding error of the smaller probability dominates.
    amplification = math.exp(-max(scores[-1], -50)) if scores.max() <= 0 else 1
    rounding_std = task.score_rounding_step * amplification / math.sqrt(12)
    return math.hypot(task.score_noise_std, rounding_std) / get_score_scale(task.clean)


def stop_on_tied_scores(search: Search[object]) -> Search[None]:
    """Delegate to `search`, but return if its first margins tie, as rounded or saturated scores do."""
    margins: dict[int, float] = {}
    candidates = next(search)
    while True:
        result = yield candidates
        if len(margins) < TIE_SAMPLE_SIZE:
            rows = zip(result.sent, result.margin.tolist(), result.valid, strict=False)
            margins |= {hash(sent.tobytes()): margin for sent, margin, is_valid in rows if is_valid}
            if len(margins) - len(set(margins.values())) > MAX_TIE_COUNT:
                return
        candidates = search.send(result)
