"""Square Attack, a score-based Linf, L2 and L1 attack: random search with square-shaped updates.

Andriushchenko, Croce, Flammarion and Hein, "Square Attack: a query-efficient black-box adversarial attack
via random search", ECCV 2020. The L1 variant is from Croce and Hein, "Mind the box", ICML 2021.
"""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import count
from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.random_search import (
    REFERENCE_HORIZON,
    NeighborSampler,
    is_loss_visible,
    run_random_search,
)
from feint.classifiers.threat_model import Threat
from feint.core.arrays import LEVELS, Array
from feint.optim.norms import Norm, compute_norm, normalize_l2, project_onto_l1_box, round_inside_ball

INITIAL_AREA_FRACTIONS = {"linf": 0.05, "l2": 0.1, "l1": 0.8}
"""The default `p` for each supported norm."""
SCHEDULE_MILESTONES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""The steps, out of `REFERENCE_HORIZON`, after which the area of the squares halves."""
WINDOW_BATCH_SIZE = 256
"""The number of windows sampled at a time. Sampling them individually is slow."""
L1_OVERSHOOT_FACTOR = 3
"""Scales the mass of an L1 update, so that the projection onto the ball makes the perturbation sparse."""
_EPSILON = np.array(1e-20, dtype=np.float32)
"""Prevents division by zero."""

Window = tuple[slice, slice, bytes]
"""A row range, a column range, and one random sign bit per channel."""


class Square(Method):
    """Square Attack (score-based): update one random square at a time, and keep it if the loss decreases."""

    name: ClassVar[str] = "square"
    needs: ClassVar[str] = "scores (or top-k, untargeted), Linf, L2 or L1, and an eps"
    yields_quantized: ClassVar[bool] = True

    p: float | None = Field(default=None, gt=0, le=1)
    """Fraction of the image that the first squares cover. Defaults to 0.05 (Linf), 0.1 (L2) or 0.8 (L1)."""
    horizon: int = Field(default=REFERENCE_HORIZON, ge=1)
    """The number of steps over which the squares shrink."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        is_norm_supported = threat.norm in INITIAL_AREA_FRACTIONS
        return is_loss_visible(threat, targeted) and is_norm_supported and threat.eps is not None

    def search(self, task: Task, rng: np.random.Generator, start: Array | None = None) -> Search[None]:
        """Run the attack. `start`, a point in the eps-ball, replaces the first random initialization."""
        eps, norm = task.threat.eps, task.threat.norm
        assert eps is not None
        area_fraction = self.p or INITIAL_AREA_FRACTIONS[norm]
        create_windows = partial(
            sample_windows, task.x.shape, rng, area_fraction=area_fraction, horizon=self.horizon
        )
        while True:
            if norm == "linf":
                initial_point, sample_neighbors = _initialize_linf(task, eps, create_windows(odd=False), rng)
            else:
                window_pairs = zip(create_windows(odd=True), create_windows(odd=True), strict=True)
                initial_point = _sample_tiled_point(task, eps, rng)
                sample_neighbors = partial(_sample_mass_transfers, task, eps, window_pairs)
            yield from run_random_search(
                task, initial_point if start is None else start[None], sample_neighbors
            )
            start = None


def sample_windows(
    shape: tuple[int, ...], rng: np.random.Generator, *, area_fraction: float, horizon: int, odd: bool
) -> Iterator[Window]:
    """Yield one random window per step, with sizes that follow the paper's schedule.

    Args:
        shape: The input's shape, (C, H, W). The windows of a feature vector are intervals.
        rng: Source of the positions and signs.
        area_fraction: Fraction of the image that the first windows cover.
        horizon: Number of steps to which the schedule is rescaled.
        odd: Whether side lengths are odd and at least 3, as the L2 and L1 updates require.
    """
    channels, height, width = shape
    for first_step in count(0, WINDOW_BATCH_SIZE):
        steps = np.arange(first_step, first_step + WINDOW_BATCH_SIZE) * REFERENCE_HORIZON // horizon
        areas = area_fraction * height * width / 2.0 ** np.searchsorted(SCHEDULE_MILESTONES, steps)
        sides = np.rint(areas if 1 in (height, width) else np.sqrt(areas)).astype(int)
        sides = np.maximum(sides, 3) | 1 if odd else np.maximum(sides, 1)
        signs = rng.integers(2, size=(WINDOW_BATCH_SIZE, channels), dtype=bool)
        rows, columns = _sample_slices(sides, height, rng), _sample_slices(sides, width, rng)
        yield from zip(rows, columns, signs.view(f"V{channels}").ravel().tolist(), strict=True)


def _sample_slices(lengths: Array, axis_size: int, rng: np.random.Generator) -> Iterator[slice]:
    lengths = np.minimum(lengths, max(axis_size - 1, 1))
    starts = rng.integers(axis_size - lengths + 1)
    return map(slice, starts.tolist(), (starts + lengths).tolist())


def _initialize_linf(
    task: Task, eps: float, windows: Iterator[Window], rng: np.random.Generator
) -> tuple[Array, NeighborSampler]:
    """Return the initial point (vertical stripes) and the sampler. All points are vertices of the ball."""
    channels, _, width = task.x.shape
    low, high = task.get_linf_box(eps)

    @lru_cache(maxsize=8)
    def get_vertex(signs: bytes) -> Array:
        return np.where(np.frombuffer(signs, bool)[:, None, None], high, low)

    def sample_neighbors(best_point: Array) -> Iterator[Array]:
        for rows, columns, signs in windows:
            candidate = best_point.copy()
            candidate[0, :, rows, columns] = get_vertex(signs)[:, rows, columns]
            yield candidate

    return np.where(rng.random((channels, 1, width)) < 0.5, high, low)[None], sample_neighbors


def _sample_tiled_point(task: Task, eps: float, rng: np.random.Generator) -> Array:
    """Return the L2 or L1 initial point: about 5 × 5 tiles with random signs. Shape (1, C, H, W)."""
    channels, height, width = task.x.shape
    perturbation, rows, columns = np.zeros_like(task.x), max(height // 5, 1), max(width // 5, 1)
    for top in range(height % rows // 2, height - rows + 1, rows):
        for left in range(width % columns // 2, width - columns + 1, columns):
            is_vertical, *signs = (rng.random(1 + channels) < 0.5).tolist()
            tile = _create_signed_tile(rows, columns, bytes(signs), is_vertical, task.threat.norm)
            perturbation[:, top : top + rows, left : left + columns] = tile.reshape(-1, rows, columns)
    if task.threat.norm == "l2":
        return task.project(task.x + eps * normalize_l2(perturbation), eps)[None]
    return _project_l1(
        task, perturbation * (L1_OVERSHOOT_FACTOR * eps / compute_norm(perturbation, "l1")), eps
    )


def _sample_mass_transfers(
    task: Task, eps: float, window_pairs: Iterator[tuple[Window, Window]], best_point: Array
) -> Iterator[Array]:
    """Yield copies of `best_point` in which a source window's mass is moved to a destination window.

    Mass is the squared L2 norm or the L1 norm per channel. An L2 update conserves it, and therefore changes
    only its two windows.
    """
    x, norm = task.x, task.threat.norm
    channels, perturbation = len(x), best_point[0] - x
    power, compute_mass = (2, _compute_l2_mass) if norm == "l2" else (1, _compute_l1_mass)
    slack = _compute_safe_radius(task, eps) ** power - compute_norm(perturbation, norm) ** power
    unused_mass = np.float32(slack / channels)
    for (rows, columns, signs), (source_rows, source_columns, source_signs) in window_pairs:
        destination, source = (slice(None), rows, columns), (slice(None), source_rows, source_columns)
        candidate, clean_window, clean_source = best_point.copy(), x[destination], x[source]
        point = candidate[0]
        point[destination] = clean_window  # reset first, so that an overlap is counted once
        old_values = perturbation[destination].reshape(channels, -1)
        old_mass = compute_mass(old_values) + _EPSILON
        source_mass = compute_mass((point[source] - clean_source).reshape(channels, -1))
        total_mass = np.maximum(old_mass + source_mass + unused_mass, _EPSILON)
        point[source] = clean_source
        _, height, width = clean_window.shape
        tile = _create_signed_tile(height, width, signs, bool(source_signs[0]), norm)
        if norm == "l1":
            new_values = tile + old_values / old_mass
            new_values *= L1_OVERSHOOT_FACTOR * total_mass / (compute_mass(new_values) + _EPSILON)
            new_perturbation = point - x
            new_perturbation[destination] = new_values.reshape(clean_window.shape)
            yield _project_l1(task, new_perturbation, eps)
            continue
        new_values = tile + old_values / np.sqrt(old_mass)
        new_values *= np.sqrt(total_mass / (compute_mass(new_values) + _EPSILON))
        if task.space.is_quantized:
            new_values = _round_within_l2_norm(new_values * LEVELS) / LEVELS
        point[destination] = task.clip_and_quantize(clean_window + new_values.reshape(clean_window.shape))
        # Integer features can be rounded only as a complete row.
        yield task.project(point, eps)[None] if task.space.feature_steps.size else candidate


def _compute_safe_radius(task: Task, eps: float) -> float:
    """Return a radius that stays within `eps` despite floating-point error."""
    if task.space.is_quantized and task.threat.norm == "l2":
        # Squared norms in levels are integers, so adding 0.25 admits no larger one.
        return (int((eps * LEVELS) ** 2 * (1 + 1e-12)) * (1 - 2e-5) + 0.25) ** 0.5 / LEVELS
    return max(eps * (1 - 1e-5) - 2 * task.space.rounding_error, 0.0)


def _project_l1(task: Task, perturbation: Array, eps: float) -> Array:
    projected = project_onto_l1_box(perturbation, *task.perturbation_bounds, eps * (1 - 1e-4))
    return task.project(task.x + projected, eps)[None]


def _round_within_l2_norm(levels: Array) -> Array:
    """Round without increasing the L2 norm. Scaled `rint` is tried first: it is fast and usually suffices."""
    max_mass = np.vdot(levels, levels).item()
    for scale in (0.98, 0.9):
        rounded = np.rint(scale * levels)
        if (mass := np.vdot(rounded, rounded).item()) <= max_mass:
            break
    return rounded if max_mass / 2 <= mass <= max_mass else round_inside_ball(levels, "l2", max_mass**0.5)


def _compute_l2_mass(values: Array) -> Array:
    return np.vecdot(values, values)[:, None]


def _compute_l1_mass(values: Array) -> Array:
    return np.abs(values).sum(axis=1, keepdims=True)


@lru_cache(maxsize=256)
def _create_signed_tile(rows: int, columns: int, signs: bytes, is_vertical: bool, norm: Norm) -> Array:
    """Return one flattened tile per channel, shape (C, rows * columns)."""
    is_vertical = rows > 1 and (columns == 1 or is_vertical)
    tile = (_create_tile(rows, columns, norm) if is_vertical else _create_tile(columns, rows, norm).T).ravel()
    return np.where(np.frombuffer(signs, bool)[:, None], tile, -tile)


@lru_cache(maxsize=64)
def _create_tile(rows: int, columns: int, norm: Norm) -> Array:
    """Return the paper's eta: a positive peak above a negative one, with unit norm."""
    peaks = [_create_peak(rows // 2, columns, norm), -_create_peak(rows - rows // 2, columns, norm)]
    tile = np.concatenate(peaks)
    return tile / compute_norm(tile, norm)


def _create_peak(rows: int, columns: int, norm: Norm) -> Array:
    """Return the sum of concentric rectangles, the j-th with weight 1 / j² (L2) or 1 / j⁴ (L1)."""
    rings = np.maximum.outer(np.abs(np.arange(rows) - rows // 2), np.abs(np.arange(columns) - columns // 2))
    weights = np.arange(1, max(rows, columns) // 2 + 2, dtype=np.float32) ** (-2 if norm == "l2" else -4)
    peak = np.cumsum(weights[::-1])[::-1][rings]
    return peak / (compute_norm(peak, norm) or 1.0)
