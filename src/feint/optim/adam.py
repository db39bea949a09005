"""The Adam optimizer (Kingma and Ba, 2015) in NumPy, with optional sparse updates."""

from types import EllipsisType

import numpy as np
from numpy.typing import DTypeLike

from feint.core.arrays import Array

CoordinateIndex = Array | EllipsisType
"""Indices into the first axis, or `...` for all coordinates."""

FIRST_MOMENT_RATE = 0.1
"""Update rate of the gradient's moving average: 1 - beta1."""


class Adam:
    """Moment estimates for one parameter array. Use one of the two `compute_` methods per instance.

    Args:
        shape: Shape of the parameter array.
        dtype: Data type of the moment estimates.
        second_moment_rate: Update rate of the squared gradient's moving average: 1 - beta2.
        epsilon: Constant added to the denominator.
        moment_offset: Constant added to each sample of both moments. A small positive value keeps the
            moments of zero gradients out of the slow subnormal range.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike = np.float32,
        *,
        second_moment_rate: float = 0.001,
        epsilon: float = 1e-12,
        moment_offset: float = 0.0,
    ) -> None:
        self._second_moment_rate = second_moment_rate
        self._epsilon = epsilon
        self._moment_offset = moment_offset
        self._first_moment, self._second_moment = np.zeros((2, *shape), dtype)
        self._first_correction, self._second_correction = np.zeros((2, *shape), dtype)
        self._step_count = 0

    def compute_direction(self, gradient: Array, where: CoordinateIndex = ...) -> Array:
        """Update the moments at `where`, with a separate bias correction for each coordinate.

        Args:
            gradient: Gradient at the coordinates `where`.
            where: Coordinates to update.

        Returns:
            The ascent direction, with the shape of `gradient` and a magnitude of about 1 per coordinate.
        """
        self._update_moments(gradient, where)
        _update_average(self._first_correction, 1, FIRST_MOMENT_RATE, where)
        _update_average(self._second_correction, 1, self._second_moment_rate, where)
        first_moment = self._first_moment[where] / self._first_correction[where]
        second_moment = self._second_moment[where] / self._second_correction[where]
        return first_moment / (np.sqrt(second_moment) + self._epsilon)

    def compute_step(self, gradient: Array, learning_rate: float) -> Array:
        """Update all moments, with the bias correction folded into the learning rate (section 2).

        Unlike in the paper, the first moment is not corrected, so the first steps are smaller.

        Args:
            gradient: Gradient at all coordinates.
            learning_rate: Step size per coordinate.

        Returns:
            The step to subtract from the parameters, with the shape of `gradient`.
        """
        self._update_moments(gradient, ...)
        self._step_count += 1
        step_size = learning_rate * (1 - (1 - self._second_moment_rate) ** self._step_count) ** 0.5
        return step_size * self._first_moment / (np.sqrt(self._second_moment) + self._epsilon)

    def _update_moments(self, gradient: Array, where: CoordinateIndex) -> None:
        squared = gradient * gradient
        if self._moment_offset:
            gradient, squared = gradient + self._moment_offset, squared + self._moment_offset
        _update_average(self._first_moment, gradient, FIRST_MOMENT_RATE, where)
        _update_average(self._second_moment, squared, self._second_moment_rate, where)


def _update_average(average: Array, value: Array | float, rate: float, where: CoordinateIndex) -> None:
    """Update an exponential moving average in place."""
    average[where] += rate * (value - average[where])
