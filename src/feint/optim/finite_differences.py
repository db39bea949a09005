"""Partial derivatives by central finite differences, in chunks of bounded memory.

A caller that can evaluate the function uses `estimate_partial_derivatives`. A generator that yields its
probes to an engine combines the three steps itself:

    for chunk in split_into_chunks(len(coordinates), point.nbytes):
        sent, values = yield create_probes(point, coordinates[chunk], step)
        gradient[coordinates[chunk]] = compute_difference_quotients(values, sent, coordinates[chunk])
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from feint.core.arrays import Array

CHUNK_BYTES = 1 << 21
"""The approximate memory of one chunk of probes."""


def estimate_partial_derivatives(
    function: Callable[[Array, Array], Array],
    points: Array,
    rows: Array,
    coordinates: Array,
    step: Array,
    low: Array,
    high: Array,
) -> Array:
    """Estimate the derivative at `points[rows[i]]` along `coordinates[i]`, with two evaluations for each i.

    Args:
        function: Maps probes, shape (k, d), and the row index of each, shape (k,), to values, shape (k, ...).
        points: Flat points, shape (n, d).
        rows: Row index of each derivative, shape (m,).
        coordinates: Column index of each derivative, shape (m,).
        step: Finite-difference step of each column, shape (d,).
        low: Lower bound of each column, shape (d,).
        high: Upper bound of each column, shape (d,).

    Returns:
        The derivatives, shape (m, ...).
    """
    derivatives = []
    for chunk in split_into_chunks(len(rows), points[0].nbytes):
        chunk_rows, columns = rows[chunk], coordinates[chunk]
        probes = create_probes(points[chunk_rows], columns, step[columns], low[columns], high[columns])
        values = function(probes, np.concatenate([chunk_rows, chunk_rows]))
        derivatives.append(compute_difference_quotients(values, probes, columns))
    return np.concatenate(derivatives)


def split_into_chunks(count: int, point_bytes: int) -> Iterator[slice]:
    """Split `count` coordinates into slices whose probes, `point_bytes` each, take about `CHUNK_BYTES`."""
    chunk_size = max(1, CHUNK_BYTES // (2 * point_bytes))
    return (slice(start, start + chunk_size) for start in range(0, count, chunk_size))


def create_probes(
    points: Array, coordinates: Array, step: ArrayLike, low: ArrayLike = -np.inf, high: ArrayLike = np.inf
) -> Array:
    """Create a forward and a backward probe for each of m coordinates.

    Args:
        points: One flat point, shape (d,), or one per coordinate, shape (m, d).
        coordinates: Indices to perturb, shape (m,).
        step: Finite-difference step, a scalar or shape (m,).
        low: Lower bound of the perturbed coordinates, a scalar or shape (m,).
        high: Upper bound of the perturbed coordinates, a scalar or shape (m,).

    Returns:
        The m forward probes, then the m backward probes, shape (2m, d).
    """
    count = len(coordinates)
    pairs = np.empty((2, count, points.shape[-1]), points.dtype)
    pairs[:] = points
    rows = np.arange(count)
    center = pairs[0, rows, coordinates].astype(np.float64)
    upper_limit: Array = np.maximum(np.asarray(high), center)
    lower_limit: Array = np.minimum(np.asarray(low), center)
    pairs[0, rows, coordinates] = np.minimum(center + step, upper_limit)
    pairs[1, rows, coordinates] = np.maximum(center - step, lower_limit)
    return pairs.reshape(2 * count, -1)


def compute_difference_quotients(values: Array, sent: Array, coordinates: Array) -> Array:
    """Compute one central difference quotient per coordinate.

    Args:
        values: Function values at the probes of `create_probes`, shape (2m, ...).
        sent: The probes as evaluated, shape (2m, ...). The denominators come from these, so that clipping
            and quantization do not bias the result.
        coordinates: Perturbed indices, shape (m,).

    Returns:
        The quotients, shape (m, ...). They are 0 where clipping or quantization erased the step.
    """
    count = len(coordinates)
    endpoints = sent.reshape(2, count, -1)[:, np.arange(count), coordinates].astype(np.float64)
    steps = (endpoints[0] - endpoints[1]).reshape(count, *[1] * (values.ndim - 1))
    differences = values[:count].astype(np.float64) - values[count:]
    return np.divide(differences, steps, out=np.zeros_like(differences), where=steps != 0)
