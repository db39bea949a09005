"""The `auto` attack: strategy selection from the threat model and from what the model's outputs reveal."""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.auto.class_margins import (
    MAX_MARGIN,
    get_score_scale,
    has_noisy_scores,
    has_strong_score_noise,
    has_usable_scores,
    stop_on_tied_scores,
)
from feint.classifiers.methods.auto.decision_based import BoundarySearch
from feint.classifiers.methods.auto.integer_features import IntegerFeatureSearch, is_integer_search_applicable
from feint.classifiers.methods.auto.label_fallback import (
    FixedRadiusValidator,
    hide_scores,
    run_validated_minimum_norm_search,
    run_validated_stochastic_search,
)
from feint.classifiers.methods.auto.portfolio import (
    compute_inverse_distance,
    run_portfolio,
    sample_when_stalled,
)
from feint.classifiers.methods.auto.score_based import NoisyScoreSearch, ScoreSearch
from feint.classifiers.methods.auto.stochastic_scores import StochasticScoreSearch
from feint.classifiers.methods.auto.texture import (
    MinimumNormTextureSearch,
    is_texture_search_applicable,
    run_fixed_radius_texture_search,
)
from feint.classifiers.methods.auto.transfer_prior import LearnedPrior, learn_prior
from feint.classifiers.methods.base import Method, QueryResult, Search, SetupTask, SurrogateUse, Task
from feint.classifiers.methods.common.random_search import is_loss_visible
from feint.classifiers.methods.sparse_rs import SparseRS
from feint.classifiers.methods.square import Square
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array

QUERIES_BEFORE_SQUARE = 150
"""The query count after which Square continues a targeted Linf attack."""
MIN_TRANSFER_QUERIES = 12
"""The queries that surrogates get on a large image. They get more while they stay informative."""
MAX_LOW_DIMENSIONAL_SIZE = 16
"""The largest input size at which a stalled search is supplemented by uniform sampling."""
RESTART_SQUARE_AREA_FRACTION = 0.3
"""Square's initial patch area `p` when it serves as a restart."""


class Auto(Method):
    """Bayesian gradient estimation that queries where the posterior is most uncertain. The default."""

    name: ClassVar[str] = "auto"
    needs: ClassVar[str] = "any threat"
    surrogates: ClassVar[SurrogateUse] = "optional"

    learn: int = Field(default=0, ge=0)
    """Queries for learning a prior across inputs. Requires torch, and makes results depend on the pool."""

    @property
    def setup_budget(self) -> int:
        return self.learn

    def prepare(self, setup: SetupTask, rng: np.random.Generator) -> Search[LearnedPrior]:
        return learn_prior(setup, self.learn, rng)

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return True

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        search = _run_strategies(task.prepared.apply_to_task(task) if self.learn else task, rng)
        if is_integer_search_applicable(task):
            search = IntegerFeatureSearch(task, rng).interleave_with(search)
        elif task.x.size <= MAX_LOW_DIMENSIONAL_SIZE:
            search = sample_when_stalled(search, task, rng)
        yield from search


def _run_strategies(task: Task, rng: np.random.Generator) -> Search[None]:
    """Run the fixed-radius portfolio if there are an eps and usable scores, else the minimum-norm one."""
    if task.threat.access == "label":
        yield from _run_minimum_norm_portfolio(task, (), rng)
    label_rng = deepcopy(rng)  # the fallback draws what an attack under label access would

    def create_search(visible_task: Task, hints: Sequence[Array]) -> Search[None]:
        has_scores = visible_task.threat.access != "label"
        return _run_minimum_norm_portfolio(visible_task, hints, rng if has_scores else label_rng)

    validation_rng = rng.spawn(1)[0]  # so that a test that passes changes no later candidate
    if task.threat.eps is not None and has_strong_score_noise(task):
        search = StochasticScoreSearch(task, task.threat.eps, rng).run()
        yield from run_validated_stochastic_search(task, search, create_search, validation_rng)
    if task.score_rounding_step and not has_usable_scores(task):
        yield from create_search(hide_scores(task), ())
    if (eps := task.threat.eps) is not None and has_usable_scores(task):
        searches = _iterate_fixed_radius_searches(task, eps, rng)
        search = run_portfolio(task, searches, partial(_compute_margin_reduction, task, eps))
        if task.threat.norm in ("linf", "l2"):
            search = FixedRadiusValidator(task, eps, search, create_search, validation_rng).run()
        yield from stop_on_tied_scores(search)
    yield from run_validated_minimum_norm_search(task, create_search, validation_rng)


def _run_minimum_norm_portfolio(task: Task, hints: Sequence[Array], rng: np.random.Generator) -> Search[None]:
    searches = _iterate_minimum_norm_searches(task, rng, hints)
    return run_portfolio(task, searches, partial(compute_inverse_distance, task))


def _iterate_fixed_radius_searches(
    task: Task, eps: float, rng: np.random.Generator
) -> Iterator[Search[object]]:
    """Yield the initial search, then restarts.

    The restarts are a random search, which a misleading gradient cannot trap; a score-based search against
    one competing class; and a boundary search, which approaches from outside the ball.
    """
    is_targeted = task.target is not None
    if has_noisy_scores(task):
        yield NoisyScoreSearch(task, eps, rng).run()
    else:
        if is_texture_search_applicable(task) and is_loss_visible(task.threat, is_targeted):
            yield _run_transfer_then_texture_search(task, eps, rng)
        yield _run_score_search_then_square(task, eps, rng)
    random_searches = [
        method
        for method in (Square(p=RESTART_SQUARE_AREA_FRACTION), SparseRS())
        if method.fits(task.threat, is_targeted)
    ]
    has_random_scores = task.score_noise_std and has_noisy_scores(task)
    for restart_index in count():
        if not has_random_scores:  # greedy searches would select for favorable noise
            yield from (method.search(task, rng) for method in random_searches)
            yield ScoreSearch(task, eps, rng, competitor_rank=restart_index + 2).run()
        if task.threat.k != 1 or has_random_scores:
            relaxed_task = replace(task, starts=partial(task.starts, needed=False))
            yield BoundarySearch(relaxed_task, rng, restart_index).run()


def _run_transfer_then_texture_search(task: Task, eps: float, rng: np.random.Generator) -> Search[None]:
    get_score_search = cache(partial(ScoreSearch, task, eps, rng))  # lazy, because its posterior is large
    start = (yield from get_score_search().run(MIN_TRANSFER_QUERIES)) if task.surrogates else task.x
    yield from run_fixed_radius_texture_search(task, eps, rng, start)
    yield from get_score_search().run()


def _run_score_search_then_square(task: Task, eps: float, rng: np.random.Generator) -> Search[None]:
    """Switch to Square in a targeted Linf attack on an image, where its patches outperform the gradient."""
    is_targeted, square = task.target is not None, Square()
    prefers_patches = task.space.layout != "flat" and is_targeted and task.threat.norm == "linf"
    uses_square = prefers_patches and square.fits(task.threat, is_targeted)
    start = yield from ScoreSearch(task, eps, rng).run(QUERIES_BEFORE_SQUARE if uses_square else math.inf)
    yield from square.search(task, rng, start)


def _iterate_minimum_norm_searches(
    task: Task, rng: np.random.Generator, hints: Sequence[Array]
) -> Iterator[Search[object]]:
    """Yield the initial search, then restarts with other initializations."""
    if _is_texture_search_preferred(task):
        yield _run_texture_then_boundary_search(task, rng)
    for restart_index in count():
        yield BoundarySearch(task, rng, restart_index).run(() if restart_index else hints)


def _is_texture_search_preferred(task: Task) -> bool:
    """Whether a minimum-norm attack begins with the texture search.

    A targeted attack needs its starting point, and surrogates and noise need a posterior. In decision-based
    L2 attacks, gradient estimation is stronger.
    """
    if task.target is not None or task.surrogates or task.is_stochastic():
        return False
    return is_texture_search_applicable(task) and (task.threat.norm == "linf" or has_usable_scores(task))


def _run_texture_then_boundary_search(task: Task, rng: np.random.Generator) -> Search[None]:
    yield from MinimumNormTextureSearch(task, rng).run()
    yield from BoundarySearch(task, rng).run()


def _compute_margin_reduction(task: Task, eps: float, result: QueryResult) -> float:
    """Return how far the best candidate lowers the clean margin, scaled by eps / distance beyond `eps`."""
    margins, clean_margin = result.margin, float(task.clean.margin[0])
    best_index = int(margins.argmin())
    # Top-k access can hide the true class once it is beaten.
    margin = float(margins[best_index]) if margins[best_index] > -np.inf else 0
    reduction = min(max(clean_margin - margin, -abs(clean_margin)), MAX_MARGIN * get_score_scale(task.clean))
    return reduction * eps / max(task.distance(result.sent[best_index]), eps)
