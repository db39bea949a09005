"""A Gaussian prior over an input gradient, with a learnable variance by frequency, position and color."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from feint.core.arrays import Array
from feint.optim.cosine_basis import CosineBasis

CUTOFF_FREQUENCY = 0.8
"""The normalized frequency at which the variance of a basis vector has halved."""
CENTER_BIAS_EXPONENT = 0.4
"""The exponent of the sine window that favors the center of the image."""
CHROMA_VARIANCE_RATIO = 0.14
"""The variance of a chroma basis vector, relative to that of a luminance one."""
TILT_FEATURE_SCALE = 2.7
"""The prior standard deviation of the log-variance's linear trend in frequency."""
FREQUENCY_FEATURE_SCALE = 1.45
"""The prior standard deviation of the log-variance's smooth variation with frequency."""
POSITION_FEATURE_SCALE = 0.65
"""The prior standard deviation of the log-variance's smooth variation with position."""
CHROMA_FEATURE_SCALE = 0.5
"""The prior standard deviation of the log-variance's difference between chroma and luminance."""
LENGTH_SCALE = 0.25
"""The correlation length of the smooth features, in normalized frequency or position."""
SELECTION_NOISE_STD = 0.3
"""The noise on log-variances during selection, so that one batch does not consist of adjacent vectors."""
SHORTLIST_FACTOR = 4
"""The number of basis vectors considered for each one that is selected."""


class GradientPrior:
    """Basis coefficients are independent Gaussians of variance `exp(log_variance + c @ features)`.

    The log-variance coefficients `c` are standard normal. An attack learns them, and so finds the frequency
    band and the image region to which the model is sensitive.

    Attributes:
        log_variance: Log-variance at `c = 0`, with a maximum of 0, shape (size,).
        frequency: Normalized radial frequency of each basis vector, shape (size,).
        features: Smooth log-variance features, shape (feature_count, size). The first is the spectral tilt.
        coarse_features: Fewer features, with most resolution at low frequencies, which reweight a difference
            between two images, shape (coarse_feature_count, size).
    """

    def __init__(self, basis: CosineBasis) -> None:
        self.basis, axes = basis, (basis.vertical, basis.horizontal)
        channels = basis.coefficient_shape[0]
        frequencies, positions = [axis.frequency for axis in axes], [axis.position for axis in axes]
        frequency = np.hypot.outer(*frequencies).reshape(1, -1)
        window = np.outer(*(np.sin(np.pi * position) for position in positions)).ravel()
        all_colors, is_chroma = np.ones(channels), np.arange(channels) > 0
        variance = np.kron(
            np.where(is_chroma, CHROMA_VARIANCE_RATIO, 1),
            window ** (2 * CENTER_BIAS_EXPONENT) / (1 + (frequency / CUTOFF_FREQUENCY) ** 4),
        )
        self.log_variance = np.log(variance[0] / variance.max()).astype(np.float32)
        self.frequency = np.tile(frequency[0], channels).astype(np.float32)

        constant = np.ones_like(frequency)
        chroma_modes = np.concatenate([constant, _compute_smooth_modes(frequencies, 3, 1.5)])
        self.features = _stack_nonzero_rows(
            np.kron(all_colors, TILT_FEATURE_SCALE * (frequency - 0.6)),
            np.kron(all_colors, FREQUENCY_FEATURE_SCALE * _compute_smooth_modes(frequencies, 5)),
            np.kron(all_colors, POSITION_FEATURE_SCALE * _compute_smooth_modes(positions, 5)),
            np.kron(is_chroma, CHROMA_FEATURE_SCALE * chroma_modes),
        )
        self.coarse_features = _stack_nonzero_rows(
            np.kron(all_colors, _compute_smooth_modes(map(np.sqrt, frequencies), 3)),
            np.kron(all_colors, _compute_smooth_modes(positions, 4, 0.8)),
            np.kron(is_chroma, constant),
            np.kron(all_colors, constant),
        )


@lru_cache(maxsize=2)
def get_shared_prior(shape: tuple[int, ...], flat: bool, broadband: bool = False) -> GradientPrior:
    """Return the cached prior over `CosineBasis(shape, flat, broadband)`. Callers must not modify it."""
    return GradientPrior(CosineBasis(shape, flat, broadband))


def select_uncertain_basis_vectors(variance: Array, count: int, rng: np.random.Generator) -> Array:
    """Select approximately the `count` basis vectors of highest variance.

    Args:
        variance: Variance of each coefficient, shape (size,).
        count: Number of vectors. They repeat if it exceeds `size`.
        rng: Source of the selection noise and the signs.

    Returns:
        One-hot rows of coefficients with random signs, shape (count, size).
    """
    shortlist_size = min(SHORTLIST_FACTOR * count, len(variance))
    shortlist = np.argpartition(variance, -shortlist_size)[-shortlist_size:]
    priorities = variance[shortlist] * np.exp(SELECTION_NOISE_STD * rng.standard_normal(shortlist_size))
    vectors = np.zeros((count, len(variance)), np.float32)
    selected = shortlist[np.argsort(-priorities)[np.arange(count) % shortlist_size]]
    vectors[np.arange(count), selected] = np.sign(rng.random(count) - 0.5)
    return vectors


def _compute_smooth_modes(axes: Iterable[Array], mode_count: int, length_factor: float = 1) -> Array:
    """Compute the leading eigenmodes of a separable RBF kernel, each scaled by its standard deviation.

    Args:
        axes: The frequency or the position of each vertical and each horizontal basis vector.
        mode_count: Maximum number of modes per axis.
        length_factor: The kernel's length scale, relative to `LENGTH_SCALE`.

    Returns:
        One two-dimensional mode per row.
    """
    axis_modes = []
    for values in axes:
        points, index = np.unique(values, return_inverse=True)
        distances = np.subtract.outer(points, points) / (length_factor * LENGTH_SCALE)
        eigenvalues, modes = np.linalg.eigh(np.exp(-(distances**2) / 2))
        signs = np.where(modes[0] < 0, -1, 1)  # LAPACK's signs are arbitrary
        modes *= signs * np.sqrt(np.maximum(eigenvalues, 0))
        axis_modes.append(modes[index, -mode_count:].T)
    return np.kron(*axis_modes)


def _stack_nonzero_rows(*blocks: Array) -> Array:
    rows = np.concatenate(blocks, dtype=np.float32)
    return rows[rows.any(axis=1)]
