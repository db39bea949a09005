"""The cache of search rollouts, with which a resumed or extended search repeats no episode."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_128_hexdigest

from feint.agents.engine.parallel import Task
from feint.core.arrays import Array

KEY_PREFIX = "journal"
"""Prefix of the store keys of cached rollouts. It is part of the file format."""


class RolloutCache(Protocol):
    """The subset of the run store that caches rollouts."""

    def get(self, key: str) -> dict[str, Any] | None: ...

    def get_arrays(self, key: str) -> dict[str, Array]: ...

    def put(self, key: str, fields: dict[str, Any], arrays: dict[str, Array]) -> None: ...


class RolloutResult(NamedTuple):
    """The output of some rollouts, and the environment steps and policy queries that they used."""

    arrays: dict[str, Array]
    steps: int
    queries: int


def load_or_compute(
    cache: RolloutCache | None, eps: float, inputs: tuple[Any, ...], task: Task[RolloutResult]
) -> Task[RolloutResult]:
    """Return the cached result of `task`, or run it and cache its result.

    Args:
        cache: None disables caching.
        eps: The perturbation bound of the rollouts.
        inputs: Arrays and values with a stable `repr` that, together with `eps`, determine the result.
        task: Runs the rollouts.
    """
    encoded = [value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode() for value in inputs]
    key = f"{KEY_PREFIX}/{eps}/{xxh3_128_hexdigest(b'/'.join(encoded))}"
    if cache and (counts := cache.get(key)):
        return RolloutResult(cache.get_arrays(key), **counts)
    result = yield from task
    if cache:
        cache.put(key, {"steps": result.steps, "queries": result.queries}, result.arrays)
    return result
