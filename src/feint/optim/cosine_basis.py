"""An orthonormal local cosine basis (a windowed DCT) in which image gradients are represented."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from feint.core.arrays import LEVELS, Array

MAX_COEFFICIENTS_PER_CHANNEL = 96 * 96
"""The basis of a larger image is truncated to this size, which bounds time and memory."""
MAX_COEFFICIENTS_PER_AXIS = 1024
"""The same bound along one axis, for very elongated images."""
MIN_AMPLITUDE_LEVELS = 0.8
"""The RMS amplitude, in 8-bit levels, at which a basis vector survives quantization."""
WINDOW_COUNT_FACTOR = 1.25
"""The number of windows along an axis, relative to the cube root of its length."""


@dataclass(frozen=True)
class AxisBasis:
    """The one-dimensional basis along one image axis.

    Attributes:
        vectors: One basis vector per row, shape (count, length).
        position: Center of each vector's window, in [0, 1], shape (count,).
        frequency: Frequency of each vector, in [0, 1] where 1 is the highest retained, shape (count,).
    """

    vectors: Array
    position: Array
    frequency: Array


class CosineBasis:
    """Converts between perturbations, shape (n, C, H, W), and their coefficients, shape (n, size).

    A basis vector is the product of a color vector (luminance first), a vertical cosine and a horizontal
    cosine. A flat input has no spatial correlation to exploit, so it uses the standard basis.

    Args:
        shape: Input shape (C, H, W).
        flat: Whether the input is a feature vector rather than an image.
        broadband: Whether a truncated basis samples every frequency band instead of the lowest frequencies.

    Attributes:
        coefficient_shape: Number of color, vertical and horizontal vectors.
        size: Number of basis vectors.
        min_step_length: The L2 length at which a step along one basis vector survives 8-bit quantization.
    """

    def __init__(self, shape: tuple[int, ...], flat: bool, broadband: bool = False) -> None:
        channels, height, width = self.shape = shape
        self.is_flat = flat
        if flat:
            axes = (AxisBasis(np.empty(0), np.full(n, 0.5), np.full(n, 0.5)) for n in (1, width))
        else:
            retained_fraction = min(math.sqrt(MAX_COEFFICIENTS_PER_CHANNEL / (height * width)), 1)
            axes = (_build_axis_basis(length, retained_fraction, broadband) for length in (height, width))
        self.vertical, self.horizontal = axes
        colors = np.cos(np.pi * np.outer(np.arange(channels), np.arange(channels) + 0.5) / channels)
        self._colors = (colors / np.linalg.norm(colors, axis=1, keepdims=True)).astype(np.float32)
        self.coefficient_shape = (channels, len(self.vertical.position), len(self.horizontal.position))
        self.size = math.prod(self.coefficient_shape)
        window_count = (
            self.size if flat else len(set(self.vertical.position)) * len(set(self.horizontal.position))
        )
        self.min_step_length = MIN_AMPLITUDE_LEVELS * math.sqrt(math.prod(shape) / window_count) / LEVELS

    def to_pixels(self, coefficients: Array) -> Array:
        """Apply the inverse transform: shape (n, size) or (size,) to shape (n, C, H, W)."""
        if self.is_flat:
            return coefficients.reshape(-1, *self.shape).copy()
        channels, rows, columns = self.coefficient_shape
        values = self._colors.T @ coefficients.reshape(-1, channels, rows * columns)
        values = values.reshape(-1, columns) @ self.horizontal.vectors
        return self.vertical.vectors.T @ values.reshape(-1, channels, rows, self.shape[2])

    def to_coefficients(self, perturbations: Array) -> Array:
        """Apply the forward transform: shape (n, C, H, W) or (C, H, W) to shape (n, size)."""
        if self.is_flat:
            return perturbations.reshape(-1, self.size).copy()
        channels, height, width = self.shape
        values = perturbations.reshape(-1, width) @ self.horizontal.vectors.T
        values = self.vertical.vectors @ values.reshape(-1, height, self.coefficient_shape[2])
        return (self._colors @ values.reshape(-1, channels, self.size // channels)).reshape(-1, self.size)


def _build_axis_basis(length: int, retained_fraction: float, broadband: bool) -> AxisBasis:
    """Build the local cosine basis of Coifman and Meyer along one axis.

    Args:
        length: Axis length in pixels.
        retained_fraction: Fraction of each window's frequencies to retain.
        broadband: Whether the retained frequencies cover all bands, more sparsely at high frequencies.
            Otherwise they are the lowest.
    """
    edges = np.rint(np.linspace(0, length, round(WINDOW_COUNT_FACTOR * length ** (1 / 3)) + 1))
    centers, overlap = np.arange(length) + 0.5, np.diff(edges).min() / 2

    def compute_taper(distance: Array) -> Array:
        return np.sin(np.pi / 4 * (1 + np.clip(distance / overlap, -1, 1)))

    vectors, positions, frequencies = [], [], []
    for start, end in pairwise(edges):
        left_taper = compute_taper(centers - start) if start else 1
        right_taper = compute_taper(end - centers) if end < length else 1
        count = math.ceil((end - start) * min(retained_fraction, MAX_COEFFICIENTS_PER_AXIS / length))
        bandwidth = end - start if broadband else count
        wavenumbers = np.arange(count) + np.floor((bandwidth - count) * np.linspace(0, 1, count) ** 2) + 0.5
        phases = np.pi * np.outer(wavenumbers, centers - start) / (end - start)
        vectors.append(left_taper * right_taper * np.sqrt(2 / (end - start)) * np.cos(phases))
        positions.append(np.full(count, (start + end) / 2 / length))
        frequencies.append(wavenumbers / bandwidth)
    return AxisBasis(
        np.concatenate(vectors, dtype=np.float32), np.concatenate(positions), np.concatenate(frequencies)
    )
