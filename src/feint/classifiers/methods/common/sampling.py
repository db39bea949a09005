"""Sampling of random directions: Gaussian, spherical and low-resolution, in batches of bounded memory."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
from scipy.special import ndtri

from feint.core.arrays import Array
from feint.core.random import create_rng

BATCH_BYTES = 1 << 23
"""The approximate memory limit of one batch of probes."""
LOOKUP_CHUNK_SIZE = 1 << 14
"""The number of Gaussian values drawn at a time, so that their indices stay in the CPU cache."""
QUANTILE_COUNT = 1 << 16
"""The size of the Gaussian lookup table, which is indexed by uint16."""
BLOCK_LENGTH = 256
"""The number of consecutive table entries that `sample_gaussian_blocks` copies at a time."""
BLOCK_STREAM_KEY = "runs"
"""Seeds the permutation of the table, so changing it changes results."""
MIN_GRID_SIDE = 8
"""The smallest default grid side. Fewer cells leave too few dimensions to search."""


def iterate_batch_sizes(item_count: int, item_bytes: int) -> Iterator[int]:
    """Yield batch sizes that sum to `item_count`, each for about `BATCH_BYTES` of memory."""
    batch_size = max(1, BATCH_BYTES // item_bytes)
    return (min(batch_size, item_count - start) for start in range(0, item_count, batch_size))


def sample_gaussian(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Sample standard normal float32 values from a quantile table, which is faster than exact sampling."""
    values = np.empty(math.prod(shape), np.float32)
    for start in range(0, len(values), LOOKUP_CHUNK_SIZE):
        chunk = values[start : start + LOOKUP_CHUNK_SIZE]
        indices = np.asarray(rng.bit_generator.random_raw(-(-len(chunk) // 4))).view(np.uint16)
        _get_quantiles().take(indices[: len(chunk)], mode="wrap", out=chunk)
    return values.reshape(shape)


def sample_gaussian_blocks(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """A faster `sample_gaussian` that copies blocks from random offsets of a shuffled quantile table."""
    size, blocks = math.prod(shape), _get_quantile_blocks()
    return blocks[rng.integers(len(blocks), size=-(-size // BLOCK_LENGTH))].ravel()[:size].reshape(shape)


def iterate_gaussians(rng: np.random.Generator, shape: tuple[int, ...], *, prefetch: bool) -> Iterator[Array]:
    """Yield `sample_gaussian` arrays indefinitely. `prefetch` draws small ones in bulk, which is faster."""
    batch_size = max(LOOKUP_CHUNK_SIZE // math.prod(shape), 1) if prefetch else 1
    while True:
        yield from sample_gaussian(rng, (batch_size, *shape))


def sample_unit_sphere(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Sample `shape[0]` uniform directions of unit L2 norm."""
    rows = sample_gaussian(rng, shape).reshape(shape[0], -1)
    rows /= np.sqrt(np.vecdot(rows, rows))[:, None]
    return rows.reshape(shape)


def sample_unit_ball(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Sample `shape[0]` points uniformly from the unit L2 ball."""
    radii = rng.random(shape[0], dtype=np.float32) ** (1 / math.prod(shape[1:]))
    return sample_unit_sphere(rng, shape) * radii.reshape(-1, *[1] * (len(shape) - 1))


@cache
def _get_quantiles() -> Array:
    return ndtri((np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT).astype(np.float32)


@cache
def _get_quantile_blocks() -> Array:
    shuffled = create_rng(0, BLOCK_STREAM_KEY).permutation(_get_quantiles())
    return np.lib.stride_tricks.sliding_window_view(shuffled, BLOCK_LENGTH)


class CoarseGrid:
    """A low-resolution search space for perturbations, with bilinear upsampling to the input's size.

    Args:
        shape: The input's shape, (C, H, W).
        side: Maximum number of cells per spatial axis. If it is None, or the input is a smaller image or a
            feature vector, the grid has the input's own resolution.

    Attributes:
        shape: The grid's shape, (C, h, w).
        size: The number of cells, C * h * w.
        is_coarse: Whether the grid is smaller than the input.
        cell_area: The number of pixels per cell.
    """

    def __init__(self, shape: tuple[int, ...], side: int | None = None) -> None:
        channels, height, width = shape
        if side is None or 1 in (height, width):
            side = max(height, width)
        self.shape = (channels, min(height, side), min(width, side))
        self.size = math.prod(self.shape)
        self.is_coarse = self.shape != shape
        self.cell_area = height * width * channels / self.size
        if self.is_coarse:
            self._row_weights = _compute_bilinear_weights(height, self.shape[1])
            self._column_weights = _compute_bilinear_weights(width, self.shape[2])

    def upsample(self, cells: Array) -> Array:
        """Interpolate from shape (..., C, h, w) to (..., C, H, W)."""
        return self._row_weights @ (cells @ self._column_weights.T) if self.is_coarse else cells

    def downsample_gradient(self, pixels: Array) -> Array:
        """Apply the transpose of `upsample`, which maps a gradient from (..., C, H, W) to (..., C, h, w)."""
        return self._row_weights.T @ pixels @ self._column_weights if self.is_coarse else pixels

    def average_pixels(self, pixels: Array) -> Array:
        """Downsample images from (..., C, H, W) to (..., C, h, w) by weighted averaging."""
        return self.downsample_gradient(pixels) / self.cell_area

    def compute_bounds(self, x: Array, radius: float = 1.0) -> tuple[Array, Array]:
        """Return the lower and upper bounds per cell of a perturbation of `x` within the Linf `radius`.

        On a coarse grid they ignore the input bounds, which clipping enforces after upsampling.
        """
        if self.is_coarse:
            return np.full(self.shape, -radius, np.float32), np.full(self.shape, radius, np.float32)
        return np.maximum(-x, -radius), np.minimum(1 - x, radius)


def choose_grid_side(shape: tuple[int, ...], *, max_side: int) -> int:
    """Return half the longer side of a (C, H, W) image, clipped to [`MIN_GRID_SIDE`, `max_side`]."""
    return min(max(max(shape[1:]) // 2, MIN_GRID_SIDE), max_side)


def _compute_bilinear_weights(pixel_count: int, cell_count: int) -> Array:
    """Return each cell's weight at each pixel center, shape (pixel_count, cell_count)."""
    positions = np.clip((np.arange(pixel_count) + 0.5) * cell_count / pixel_count - 0.5, 0, cell_count - 1)
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(cell_count)), 0).astype(np.float32)
