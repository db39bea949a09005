"""Observation spaces as flat vectors, and the Linf ball that bounds their perturbations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from feint.core.arrays import Array
from feint.core.errors import FeintError

ROUNDING_TOLERANCE = 1e-9
"""Added before rounding down, so that floating-point error does not lower an exact integer."""
MIN_IMAGE_SIDE = 8
"""An array with bounds [0, 1] is an image only if one of at least two axes has this length."""


def list_leaves(tree: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """List each leaf of nested mappings, such as a Dict space, with the keys that lead to it."""
    if not isinstance(tree, Mapping | spaces.Dict):
        return [(path, tree)]
    return [leaf for key, child in tree.items() for leaf in list_leaves(child, (*path, key))]


def join_path(path: tuple[Any, ...]) -> Any:
    """Return the key of a leaf: None for the root, and "outer/inner" in nested mappings."""
    return "/".join(map(str, path)) if len(path) > 1 else next(iter(path), None)


def flatten_mapping(tree: Any) -> dict[Any, Any]:
    """Return the leaves of nested mappings by their `join_path` keys."""
    return {join_path(path): leaf for path, leaf in list_leaves(tree)}


@dataclass(frozen=True)
class ObservationPart:
    """One array of an observation: the whole observation, or one leaf of a Dict.

    Attributes:
        key: The `join_path` key of `path`.
        path: The keys that lead to the array.
        columns: Its position in a flat observation.
        low: Flat lower bounds.
        high: Flat upper bounds.
        is_categorical: Whether its space is discrete, so that it is never perturbed.
    """

    key: str | None
    path: tuple[Any, ...]
    columns: slice
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    low: Array
    high: Array
    is_categorical: bool

    @classmethod
    def from_space(cls, path: tuple[Any, ...], space: Space[Any], start: int) -> "ObservationPart":
        """Describe the leaf `space` at `path`, whose first flat column is `start`."""
        categorical_spaces = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
        if not isinstance(space, (spaces.Box, *categorical_spaces)):
            raise FeintError(
                f"observations of {space} are not supported; use a Box, a Discrete or a Dict of them, "
                "for instance through gymnasium.wrappers.FlattenObservation"
            )
        shape = tuple(space.shape or ())
        size = int(np.prod(shape))
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else (-np.inf, np.inf)
        low, high = (np.broadcast_to(bound, shape).astype(np.float64).ravel() for bound in bounds)
        columns = slice(start, start + size)
        is_categorical = isinstance(space, categorical_spaces)
        return cls(join_path(path), path, columns, shape, np.dtype(space.dtype), low, high, is_categorical)

    def select_from(self, observation: Any) -> Any:
        """Return this part of an observation, or of a batch of them."""
        return reduce(getitem, self.path, observation)

    @property
    def channel_axis(self) -> int | None:
        """For three axes, the shorter of the first and the last. Otherwise None."""
        return (0 if self.shape[0] <= self.shape[2] else 2) if len(self.shape) == 3 else None

    @property
    def pixel_range(self) -> float | None:
        """255 or 1 for an image, otherwise None."""
        maxima = (255.0, 1.0) if len(self.shape) >= 2 and max(self.shape) >= MIN_IMAGE_SIDE else (255.0,)
        return next(
            (maximum for maximum in maxima if (self.low == 0).all() and (self.high == maximum).all()), None
        )


class ObservationLayout:
    """Converts between structured observations and flat rows of `size` values, which attacks work on."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.is_dict = isinstance(space, spaces.Dict)
        self.parts: list[ObservationPart] = []
        self.size = 0
        for path, child in list_leaves(space):
            self.parts.append(ObservationPart.from_space(path, child, self.size))
            self.size = self.parts[-1].columns.stop
        self._batch_shape = (-1, *self.parts[0].shape)
        self.dtype = np.result_type(*(part.dtype for part in self.parts))
        self.low = np.concatenate([part.low for part in self.parts])
        self.high = np.concatenate([part.high for part in self.parts])
        self.is_integer = self.join_parts({part.key: part.dtype.kind != "f" for part in self.parts}) > 0

    @property
    def shapes(self) -> Any:
        """The observation's shape, or a dict of shapes."""
        return {part.key: part.shape for part in self.parts} if self.is_dict else self.parts[0].shape

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """The shape of an observation that is a single image."""
        part = self.parts[0]
        return part.shape if not self.is_dict and part.pixel_range and len(part.shape) in (2, 3) else None

    def flatten(self, observations: Sequence[Any]) -> Array:
        """Copy observations into an array of shape (len(observations), size)."""
        count = len(observations)
        if not self.is_dict:
            rows = np.array(observations, self.dtype)
            return rows if rows.shape == (count, self.size) else rows.reshape(count, self.size)
        rows = np.empty((count, self.size), self.dtype)
        for part in self.parts:
            rows[:, part.columns] = np.reshape(
                [part.select_from(observation) for observation in observations], (count, -1)
            )
        return rows

    def split_rows(self, rows: Any) -> Any:
        """Reshape an array or tensor of shape (batch, size) to the observation's structure."""
        if not self.is_dict:
            return rows.reshape(self._batch_shape)
        return self._build_dict(lambda part: rows[:, part.columns].reshape(-1, *part.shape))

    def _build_dict(self, get_value: Callable[[ObservationPart], Any]) -> dict[Any, Any]:
        root: dict[Any, Any] = {}
        for part in self.parts:
            parent = reduce(lambda node, key: node.setdefault(key, {}), part.path[:-1], root)
            parent[part.path[-1]] = get_value(part)
        return root

    def unflatten(self, rows: Array) -> Any:
        """Convert rows of shape (batch, size) to a batch in the environment's structure and dtypes."""
        if not self.is_dict:
            return rows if len(self._batch_shape) == 2 else rows.reshape(self._batch_shape)
        batch = self.split_rows(rows)
        return self._build_dict(lambda part: part.select_from(batch).astype(part.dtype))

    def unflatten_row(self, row: Array) -> Any:
        """Convert a row of shape (size,) to one observation of the environment."""
        batch = self.unflatten(row[None])
        return self._build_dict(lambda part: part.select_from(batch)[0]) if self.is_dict else batch[0]

    def join_parts(self, values: Mapping[Any, Any]) -> Array:
        """Broadcast each part's value to its shape, and concatenate them to floats of shape (size,)."""
        return np.concatenate(
            [np.broadcast_to(np.asarray(values[part.key], float), part.shape).ravel() for part in self.parts]
        )

    def parse_row(self, name: str, value: Any) -> Array:
        """Convert the setting `name`, a number, an array or a dict of them, to shape (size,)."""
        try:
            if isinstance(value, dict):
                return self.join_parts(flatten_mapping(value))
            return self.join_parts({part.key: value for part in self.parts})
        except (KeyError, ValueError):
            description = f"keys {list(value)}" if isinstance(value, dict) else f"shape {np.shape(value)}"
            raise FeintError(
                f"{name} has {description}, but observations have shape {self.shapes}; "
                "give one value per coordinate"
            ) from None


class LinfBall:
    """A Linf ball with a radius per coordinate. It clips every perturbation to the eps bound.

    Args:
        layout: The bounds and dtypes of the points.
        radius: In raw units, shape (layout.size,). Rounded down for integer coordinates.
    """

    def __init__(self, layout: ObservationLayout, radius: Array) -> None:
        self._layout = layout
        self.radius = np.where(layout.is_integer, np.floor(radius + ROUNDING_TOLERANCE), radius)
        # Single precision is exact for 8-bit values, and much faster on images.
        precision = np.float32 if layout.dtype == np.uint8 else np.float64
        self._low, self._high = layout.low.astype(precision), layout.high.astype(precision)
        self.step_radius = self.radius.astype(precision)
        """The radius in the floating-point precision of the offsets."""
        self._is_all_integer, self._has_integer = bool(layout.is_integer.all()), bool(layout.is_integer.any())
        self._is_bounded = bool(np.isfinite(layout.low).any() or np.isfinite(layout.high).any())

    def clip_and_apply_perturbation(self, points: Array, perturbation: Array) -> Array:
        """Return `points + perturbation * radius`, clipped to the bounds and cast to the points' dtype.

        Args:
            points: Shape (batch, size).
            perturbation: Fractions of the radius, broadcastable to `points`. Clipped to [-1, 1].
        """
        clipped: Array = np.maximum(perturbation, -1, dtype=self.step_radius.dtype)
        clipped = np.minimum(clipped, 1)
        return self.add_offsets(points, clipped * self.step_radius)

    def add_offsets(self, points: Array, offsets: Array) -> Array:
        """Add unbounded `offsets`, in raw units. An out-of-bounds point moves no further out."""
        if self._is_all_integer:
            return np.clip(points + np.rint(offsets), self._low, self._high).astype(points.dtype)
        if self._has_integer:
            offsets = np.where(self._layout.is_integer, np.rint(offsets), offsets)
        exact: Array = points + offsets
        if self._is_bounded:
            lower: Array = np.minimum(self._low, points)
            upper: Array = np.maximum(self._high, points)
            exact = np.maximum(exact, lower)
            exact = np.minimum(exact, upper)
        perturbed = exact.astype(points.dtype, copy=False)
        is_rounded_outward = np.abs(np.subtract(perturbed, points, dtype=np.float64)) > np.abs(offsets)
        return np.nextafter(perturbed, points, out=perturbed, where=is_rounded_outward)
