"""Perturbations made of sinusoidal gratings, mutated one window at a time.

On large images, networks are far more sensitive to texture than to individual pixels.
"""

import math
from typing import NamedTuple

import numpy as np

from feint.classifiers.methods.base import Task
from feint.core.arrays import Array
from feint.optim.norms import normalize_l2

MIN_PERIOD = 2.1
"""The shortest period, in pixels."""
MAX_PERIOD_FRACTION = 0.1
"""The longest period, relative to the side of the image."""
AXIS_ALIGNED_FRACTION = 0.4
"""The fraction of gratings aligned with an image axis, as convolution kernels and strides are."""
CHROMATIC_FRACTION = 0.6
"""The fraction of the coarsest gratings with one inverted channel. Networks ignore fine chroma."""
PERIOD_MUTATION_STD = 0.3
"""The standard deviation of the log-period of a grating around that of its parent."""
FULL_IMAGE_PROPOSAL_COUNT = 10
"""The number of initial proposals that cover the entire image."""
INITIAL_WINDOW_AREA = {"linf": 0.3, "l2": 0.15}
"""The area of the first window, as a fraction of the image."""
WINDOW_DECAY_EXPONENT = {"linf": 1.0, "l2": 0.6}
"""The window area decays with this power of the proposal count."""
WINDOW_OVERHANG_FRACTION = 0.4
"""The fraction of a window's side that may lie outside the image, so that borders are covered too."""
MUTATION_FRACTION = 0.5
"""The fraction of gratings that are mutations of an accepted one."""
SIGN_FLIP_FRACTION = 0.2
"""The fraction of proposals that negate a window, which preserves its texture and exploits the gradient."""
PATCH_ENERGY_DENSITY = 4.0
"""In L2, the energy per pixel of a new patch, relative to the mean of the image."""
PATCH_ATTENUATION = 0.5
"""In L2, the fraction of the existing perturbation that a new patch removes at its center."""

type Window = tuple[slice, ...]


class Grating(NamedTuple):
    """A plane wave.

    Attributes:
        angle: Direction of propagation, in radians.
        period: Wavelength, in pixels.
        channel_signs: The sign of each channel, shape (C,).
    """

    angle: float
    period: float
    channel_signs: Array

    def render_patch(self, height: int, width: int, rng: np.random.Generator) -> Array:
        """Return the wave at a random phase, with values in [-1, 1], shape (C, height, width)."""
        wavenumber = 2 * math.pi / self.period
        row_phases = np.arange(height) * (wavenumber * math.sin(self.angle)) + 2 * math.pi * rng.random()
        column_phases = np.arange(width) * (wavenumber * math.cos(self.angle))
        # The cosine of the sum of the phases, as a rank-2 product.
        row_terms = np.array([np.cos(row_phases), -np.sin(row_phases)], np.float32).T
        column_terms = np.array([np.cos(column_phases), np.sin(column_phases)], np.float32)
        return (row_terms * self.channel_signs[:, None, None]) @ column_terms


class GratingSampler:
    """The proposal distribution of a random search over perturbation directions of unit Linf or L2 norm.

    Args:
        task: The input under attack.
        rng: Random generator.
        start: The initial direction, shape (C, H, W). Defaults to zero.

    Attributes:
        current: The last accepted direction, shape (C, H, W).
        proposal_count: Number of proposals so far.
    """

    def __init__(self, task: Task, rng: np.random.Generator, start: Array | None = None) -> None:
        self._norm, self._rng, self.proposal_count = task.threat.norm, rng, 0
        self.current = self._proposal = np.zeros_like(task.x) if start is None else start
        self._accepted_gratings: list[Grating] = []
        self._grating: Grating | None = None

    @property
    def is_windowed(self) -> bool:
        """Whether the full-image proposals are over."""
        return self.proposal_count >= FULL_IMAGE_PROPOSAL_COUNT

    def propose_direction(self) -> Array:
        """Return a mutation of `current`. A grating that was just accepted is retried in another window."""
        if self.is_windowed:
            repeated = self._grating if self._proposal is self.current else None
            self._grating, self._proposal = repeated or self._sample_mutation(), self.current.copy()
            self._apply_grating(self._proposal, self._sample_window(), self._grating)
        else:
            self._grating = _sample_grating(self.current.shape, self._rng)
            self._proposal = self.render_direction(self._grating)
        self.proposal_count += 1
        return self._proposal

    def accept_proposal(self) -> None:
        """Make the latest proposal the current direction."""
        self.current = self._proposal
        if self._grating:
            self._accepted_gratings.append(self._grating)

    def render_direction(self, grating: Grating) -> Array:
        """Return the direction, shape (C, H, W), in which `grating` covers the entire image."""
        direction = np.zeros_like(self.current)
        self._apply_grating(direction, (slice(None),), grating)
        return direction

    def _sample_mutation(self) -> Grating | None:
        """Return the grating of the next window, or None for a sign flip."""
        rng, accepted = self._rng, self._accepted_gratings
        if rng.random() < SIGN_FLIP_FRACTION:
            return None
        has_parent = accepted and rng.random() < MUTATION_FRACTION
        parent = accepted[rng.integers(len(accepted))] if has_parent else None
        return _sample_grating(self.current.shape, rng, parent)

    def _sample_window(self) -> Window:
        decay = (self.proposal_count / FULL_IMAGE_PROPOSAL_COUNT) ** WINDOW_DECAY_EXPONENT[self._norm]
        area = INITIAL_WINDOW_AREA[self._norm] / decay
        window = [slice(None)]
        for length in self.current.shape[1:]:
            side = math.ceil(math.sqrt(area) * length)
            overhang = int(WINDOW_OVERHANG_FRACTION * side)
            start = int(self._rng.integers(-overhang, length - side + overhang + 1))
            window.append(slice(max(start, 0), start + side))
        return tuple(window)

    def _apply_grating(self, direction: Array, window: Window, grating: Grating | None) -> None:
        """Write `grating` into a window of `direction` in place. None negates the window."""
        patch = direction[window]
        _, height, width = patch.shape
        if grating is None:
            patch *= -1
        elif self._norm == "linf":
            np.copysign(np.float32(1), grating.render_patch(height, width, self._rng), out=patch)
        else:
            taper = np.outer(_create_taper(height), _create_taper(width))
            median_energy = PATCH_ENERGY_DENSITY * patch.size / self.current.size
            energy = min(median_energy * self._rng.lognormal(0, 0.5), 0.8)
            patch *= 1 - PATCH_ATTENUATION * taper
            patch += normalize_l2(grating.render_patch(height, width, self._rng) * taper) * math.sqrt(energy)
            direction[:] = normalize_l2(direction)


def sample_low_frequency_grating(
    shape: tuple[int, ...], rng: np.random.Generator, chromatic: bool
) -> Grating:
    """Sample a grating of one to four periods per image, to which texture-insensitive models respond too.

    Args:
        shape: Image shape (C, H, W).
        rng: Random generator.
        chromatic: Whether each channel gets a random sign.
    """
    channel_signs = np.where(chromatic & (rng.random(shape[0]) < 0.5), -1, 1).astype(np.float32)
    return Grating(math.pi * rng.random(), max(shape[1:]) / 4 ** rng.random(), channel_signs)


def _sample_grating(
    shape: tuple[int, ...], rng: np.random.Generator, parent: Grating | None = None
) -> Grating:
    """Sample a grating. It inherits color and approximate period, the model-specific parts, from `parent`."""
    angle = math.pi * (int(rng.integers(2)) / 2 if rng.random() < AXIS_ALIGNED_FRACTION else rng.random())
    if parent:
        return Grating(
            angle, max(parent.period * rng.lognormal(0, PERIOD_MUTATION_STD), 2), parent.channel_signs
        )
    channels, height, width = shape
    coarseness, channel_signs = rng.random(), np.ones(channels, np.float32)
    if rng.random() < CHROMATIC_FRACTION * coarseness**2:
        channel_signs[rng.integers(channels)] = -1
    max_period = MAX_PERIOD_FRACTION * math.sqrt(height * width)
    return Grating(angle, MIN_PERIOD * (max_period / MIN_PERIOD) ** coarseness, channel_signs)


def _create_taper(length: int) -> Array:
    return np.hanning(length + 2)[1:-1].astype(np.float32) ** 0.25
