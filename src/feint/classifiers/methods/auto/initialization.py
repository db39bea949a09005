"""Initialization of the boundary search: compare directions to find the nearest adversarial example."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from feint.classifiers.methods.adba import ADBA
from feint.classifiers.methods.auto.class_margins import has_usable_scores, stop_on_tied_scores
from feint.classifiers.methods.auto.lp_ball import LpBall
from feint.classifiers.methods.auto.score_based import ScoreSearch
from feint.classifiers.methods.auto.transfer_prior import SurrogateGradients, get_task_prior
from feint.classifiers.methods.base import NoStartingPointError, Search, Task
from feint.classifiers.methods.common.line_search import bisect_boundary
from feint.classifiers.methods.common.sampling import sample_gaussian
from feint.classifiers.methods.common.starting_points import find_starting_point
from feint.core.arrays import EPSILON, Array
from feint.optim.norms import compute_norm

DIRECTION_COUNT = {"linf": 8, "l2": 13, "l1": 13, "l0": 13}
"""The number of directions that are compared."""
ADBA_QUERIES = 28
"""The queries for ADBA in Linf, whose block sign flips often reach a nearer class than noise does."""
ADBA_REFERENCE_SIZE = 3 * 32 * 32
"""Above this input size, ADBA's queries grow with the fourth root of the size."""
STARTING_POINT_COUNT = 4
"""The number of starting points that are compared."""
TRANSFER_RADIUS_FRACTIONS = (0.05, 0.01)
"""The radii at which a transfer direction is computed on the surrogates, relative to the maximum radius."""
INITIAL_RADIUS_FRACTION = 0.03
"""The first radius tried along a direction, relative to the maximum radius."""
NOISE_CUTOFF_FREQUENCIES = (0.8, 0.4, 1.6)
"""The cutoff frequencies of the noise directions, used cyclically."""
RADIUS_TOLERANCE = 0.1
"""The relative tolerance of the bisection, and the improvement that a further direction must offer."""
ASCENT_RADIUS_FRACTION = {"linf": 0.004, "l2": 0.002, "l1": 0.0003, "l0": 0.0}
"""The initial radius of the score ascent, relative to the maximum radius."""
ASCENT_QUERIES = 110
"""The query limit of the score ascent."""
NOISE_DIRECTION_WEIGHT = {"linf": 1.5, "l2": 2.2, "l1": 2.2, "l0": 2.2}
"""`Initialization.weight` of a random direction."""
STARTING_POINT_WEIGHT = {"linf": 2.4, "l2": 3.8, "l1": 3.8, "l0": 3.8}
"""`Initialization.weight` of the direction to a starting point."""
ASCENT_WEIGHT = 5.0
"""`Initialization.weight` of the direction found by score ascent."""


class Initialization(NamedTuple):
    """Arguments at which `LpBall.maximize_linear` gives an adversarial perturbation.

    Attributes:
        direction: Shape (C, H, W).
        radius: In the threat model's norm.
        sharpness: See `LpBall.maximize_linear`.
        weight: The gradient expected along `direction`, in standard deviations of a typical coefficient.
    """

    direction: Array
    radius: float
    sharpness: float
    weight: float


def initialize_boundary_search(
    task: Task,
    ball: LpBall,
    surrogates: SurrogateGradients,
    rng: np.random.Generator,
    restart_index: int,
    hints: Sequence[Array],
) -> Search[Initialization]:
    """Find a near adversarial example by score ascent, random directions or starting points.

    Args:
        task: The input under attack.
        ball: The feasible set.
        surrogates: The source of transfer directions, if the task has surrogates.
        rng: Random generator.
        restart_index: Restarts use another competing class, other noise or later starting points.
        hints: Perturbations from an earlier search, each of shape (C, H, W), to compare as directions.
            They replace the score ascent.

    Raises:
        NoStartingPointError: No adversarial example was found.
    """
    is_targeted, best = task.target is not None, None
    directions: Iterable[Array] = [] if is_targeted else _iterate_directions(task, rng, restart_index)
    if not hints and _is_score_ascent_preferred(task, restart_index):
        # One direction first, so that even a very small budget gives a result.
        best = yield from _compare_directions(task, ball, islice(directions, 1), None)
        if ascent := (yield from _run_score_ascent(task, ball, rng, restart_index)):
            return ascent
    elif not restart_index:
        if ADBA().fits(task.threat, is_targeted):
            best = yield from _run_adba(task, ball, rng)
        radii = [fraction * ball.max_radius for fraction in TRANSFER_RADIUS_FRACTIONS if task.surrogates]
        directions = chain((surrogates.compute_transfer_direction(r, None) for r in radii), directions)
    best = yield from _compare_directions(task, ball, directions, best)
    if best and not is_targeted:
        return (yield from _compare_hints(ball, hints, best))
    try:
        return (yield from _compare_starting_points(task, ball, rng, restart_index, best))
    except NoStartingPointError:
        if has_usable_scores(task) and (
            ascent := (yield from _run_score_ascent(task, ball, rng, restart_index))
        ):
            return ascent
        raise


def _compare_hints(ball: LpBall, hints: Sequence[Array], best: Initialization) -> Search[Initialization]:
    """Return the initialization of smallest radius. One query rejects a hint."""
    for hint in hints:
        radius = (1 - RADIUS_TOLERANCE) * best.radius
        perturbation = hint * (radius / (compute_norm(hint, ball.norm) + EPSILON))
        if (yield _project_to_radius(ball, perturbation, radius)[None]).fooled[0]:
            best = yield from _minimize_radius(ball, perturbation, radius, ASCENT_WEIGHT)
    return best


def _is_score_ascent_preferred(task: Task, restart_index: int) -> bool:
    """Whether scores are usable, except where random directions or starting points perform better."""
    if task.target is None:
        return has_usable_scores(task) and task.threat.k != 1 and task.threat.norm in ("linf", "l2")
    return has_usable_scores(task) and restart_index % 2 == 1


def _run_score_ascent(
    task: Task, ball: LpBall, rng: np.random.Generator, restart_index: int
) -> Search[Initialization | None]:
    """Run a score-based search with a growing radius. It finds the nearest class without a starting point."""
    min_radius = 1 if ball.norm == "l0" else task.quantization_step
    radius = max(ASCENT_RADIUS_FRACTION[ball.norm] * ball.max_radius, min_radius)
    search = ScoreSearch(task, radius, rng, competitor_rank=restart_index, grow_radius=True).run()
    example = yield from _find_nearest_example(
        task, stop_on_tied_scores(search), ASCENT_QUERIES, stop_on_success=True
    )
    if example is None:
        return None
    return (yield from _minimize_radius(ball, example - task.x, task.distance(example), ASCENT_WEIGHT))


def _run_adba(task: Task, ball: LpBall, rng: np.random.Generator) -> Search[Initialization | None]:
    query_limit = round(ADBA_QUERIES * max(task.x.size / ADBA_REFERENCE_SIZE, 1) ** 0.25)
    if (example := (yield from _find_nearest_example(task, ADBA().search(task, rng), query_limit))) is None:
        return None
    weight = NOISE_DIRECTION_WEIGHT[ball.norm]
    return Initialization(example - task.x, task.distance(example), ball.default_sharpness, weight)


def _find_nearest_example(
    task: Task, search: Search[None], query_limit: int, stop_on_success: bool = False
) -> Search[Array | None]:
    """Run `search` for about `query_limit` queries, and return its nearest adversarial example, if any."""
    result, query_count = None, 0
    examples: list[Array] = []
    with suppress(StopIteration, NoStartingPointError):
        while query_count < query_limit and not (stop_on_success and examples):
            result = yield search.send(result)  # type: ignore[arg-type]
            query_count += len(result.sent)
            examples = [*result.sent[result.fooled], *examples]
    return min(examples, key=task.distance, default=None)


def _compare_starting_points(
    task: Task, ball: LpBall, rng: np.random.Generator, restart_index: int, best: Initialization | None
) -> Search[Initialization]:
    def iterate_starts() -> Iterator[Array]:
        offset = restart_index * STARTING_POINT_COUNT
        return chain(islice(task.starts(), offset, None), islice(task.starts(), offset))

    weight = STARTING_POINT_WEIGHT[ball.norm]
    other_starts = islice(iterate_starts(), 0 if best else 1, STARTING_POINT_COUNT)
    if best is None:
        perturbation = (yield from find_starting_point(replace(task, starts=iterate_starts), rng)) - task.x
        best = yield from _minimize_radius(ball, perturbation, compute_norm(perturbation, ball.norm), weight)
    for perturbation in (start - task.x for start in other_starts):
        radius = (1 - RADIUS_TOLERANCE) * best.radius
        if (yield _project_to_radius(ball, perturbation, radius)[None]).fooled[0]:
            best = yield from _minimize_radius(ball, perturbation, radius, weight)
    return best


def _minimize_radius(
    ball: LpBall, perturbation: Array, radius: float, weight: float
) -> Search[Initialization]:
    """Bisect for the smallest radius at which the projection of `perturbation` is adversarial."""
    path = partial(_project_to_radius, ball, perturbation)
    radius = yield from bisect_boundary(path, 0, radius, relative=RADIUS_TOLERANCE / 2)
    return Initialization(perturbation, radius, ball.get_projection_sharpness(perturbation, radius), weight)


def _project_to_radius(ball: LpBall, perturbation: Array, radius: float) -> Array:
    return _create_candidate(ball, perturbation, radius, ball.get_projection_sharpness(perturbation, radius))


def _create_candidate(ball: LpBall, direction: Array, radius: float, sharpness: float) -> Array:
    return ball.to_candidates(ball.maximize_linear(direction[None], radius, sharpness))[0]


def _compare_directions(
    task: Task, ball: LpBall, directions: Iterable[Array], best: Initialization | None
) -> Search[Initialization | None]:
    """Return the direction of smallest radius. Once one has succeeded, one query can reject each other."""
    for direction in islice(directions, DIRECTION_COUNT[ball.norm]):
        path = partial(_create_candidate, ball, direction, sharpness=ball.default_sharpness)
        if best is None:
            initial_radius = INITIAL_RADIUS_FRACTION * ball.max_radius
            brackets = [(initial_radius * 2**n / 2 * (n > 0), initial_radius * 2**n) for n in range(6)]
        else:
            low_fraction = 0.3 if task.surrogates else 0.55
            brackets = [(low_fraction * best.radius, (1 - RADIUS_TOLERANCE) * best.radius)]
        for low, high in brackets:
            if (yield path(high)[None]).fooled[0]:
                radius = yield from bisect_boundary(path, low, high, relative=RADIUS_TOLERANCE)
                weight = NOISE_DIRECTION_WEIGHT[ball.norm]
                best = Initialization(direction, radius, ball.default_sharpness, weight)
                break
    return best


def _iterate_directions(task: Task, rng: np.random.Generator, restart_index: int) -> Iterator[Array]:
    """Yield low-pass noise weighted toward edges and, on the first attempt, a blur, shifts and a flip."""
    from scipy.ndimage import gaussian_filter, gaussian_gradient_magnitude

    x, prior = task.x, get_task_prior(task)
    edges = gaussian_filter(gaussian_gradient_magnitude(x.mean(axis=0), 0.8), 1.5)
    mask = (edges / (edges.mean() + 1e-9) + 0.15) ** 0.3
    transformed = [
        gaussian_filter(x, (0, 1.5, 1.5)),
        *(np.roll(x, 2, axis) for axis in (1, 2)),
        x[:, :, ::-1],
    ]
    for index in count():
        cutoff = NOISE_CUTOFF_FREQUENCIES[index % len(NOISE_CUTOFF_FREQUENCIES)]
        variance = np.exp(prior.log_variance) / (1 + (prior.frequency / cutoff) ** 4)
        noise = prior.basis.to_pixels(np.sqrt(variance) * sample_gaussian(rng, variance.shape))[0] * mask
        is_transform = 1 <= index <= len(transformed) and not restart_index
        yield transformed[index - 1] - x + 1e-3 * noise if is_transform else noise
