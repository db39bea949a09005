"""Initialization and restarts of decision-based attacks, which begin at an adversarial starting point."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from feint.classifiers.methods.base import NoStartingPointError, Search, Task
from feint.core.arrays import Array

NOISE_ATTEMPTS = 48
"""The number of random images that an untargeted attack queries before the pool of starting points."""
MIN_RELATIVE_IMPROVEMENT = 1e-3
"""The fraction by which the distance must decrease to count as progress."""


def find_starting_point(task: Task, rng: np.random.Generator) -> Search[Array]:
    """Find an adversarial point at any distance, with one query per candidate.

    A targeted attack uses the pool of starting points. An untargeted one tries random images first.

    Returns:
        The point as it was queried, shape (C, H, W).

    Raises:
        NoStartingPointError: If no candidate is adversarial.
    """
    for candidate in _iterate_candidates(task, rng):
        result = yield candidate[None]
        if result.fooled[0]:
            return result.sent[0]
    if task.target is None:
        raise NoStartingPointError("neither random noise nor any other input changes the predicted class")
    raise NoStartingPointError(
        f"the model predicts target class {task.target} for no input in starts; add an input of that class"
    )


def _iterate_candidates(task: Task, rng: np.random.Generator) -> Iterator[Array]:
    if task.target is None:
        yield from _iterate_noise_images(task, rng)
    yield from task.starts()  # called last, because the call marks a starting point as required


def _iterate_noise_images(task: Task, rng: np.random.Generator) -> Iterator[Array]:
    """Yield uniform noise at several block sizes, because pixel-level noise tends to have a single class."""
    channels, height, width = task.x.shape
    for attempt in range(NOISE_ATTEMPTS):
        side = max(height, width) >> (attempt % 4) * 2 or 1 + attempt // 4 % 3
        blocks = rng.random((channels, min(side, height), min(side, width)), dtype=np.float32)
        blocks = blocks.round() if attempt >= 8 and attempt // 4 % 2 else blocks
        rows = np.arange(height) * blocks.shape[1] // height
        columns = np.arange(width) * blocks.shape[2] // width
        yield blocks[:, rows][:, :, columns]


class EarlyStopping:
    """Detects `max_stalled_steps` consecutive iterations in which the distance has not improved."""

    def __init__(self, max_stalled_steps: int) -> None:
        self._max_stalled_steps = max_stalled_steps
        self._stalled_steps = 0
        self._threshold = math.inf

    def should_continue(self, distance: float) -> bool:
        """Record the `distance` of one iteration, and return whether to run another."""
        if distance < self._threshold:
            self._threshold, self._stalled_steps = distance * (1 - MIN_RELATIVE_IMPROVEMENT), 0
        else:
            self._stalled_steps += 1
        return self._stalled_steps < self._max_stalled_steps and distance > 0


def run_with_restarts(
    find_start: Callable[[], Search[Array]], run_attack: Callable[[Array], Search[None]]
) -> Search[None]:
    """Restart `run_attack` indefinitely, reusing the last starting point if `find_start` has no new one."""
    starting_point = yield from find_start()
    while True:
        yield from run_attack(starting_point)
        with suppress(NoStartingPointError):
            starting_point = yield from find_start()
