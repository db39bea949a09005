"""VecNormalize statistics: reading them, applying them before a network, and detecting their use."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from feint.agents.policies.base import Network
from feint.agents.policies.safe_unpickle import PickleStub, decode_array, decode_mapping, unpickle_safely
from feint.core.arrays import Array
from feint.core.errors import FeintError

_DEFAULT_CLIP = 10.0
"""VecNormalize's default `clip_obs`."""


@dataclass(frozen=True)
class NormalizationStatistics:
    """Defines `clip((observation - mean) / std)`, by Dict key or else under the key None."""

    mean: dict[str | None, Array]
    std: dict[str | None, Array]
    clip: float


def read_normalization(source: Any) -> NormalizationStatistics | None:
    """Copy the statistics of a VecNormalize or its file. Returns None if `norm_obs` is off."""
    try:
        is_file = isinstance(source, Path)
        fields = _get_attributes(unpickle_safely(source.read_bytes(), str(source)) if is_file else source)
        if not fields["norm_obs"]:
            return None
        running_statistics = fields["obs_rms"]
        is_keyed = isinstance(running_statistics, dict) or (
            isinstance(running_statistics, PickleStub) and running_statistics.items
        )
        moments = {
            key: _get_attributes(entry)
            for key, entry in (
                decode_mapping(running_statistics) if is_keyed else {None: running_statistics}
            ).items()
        }
        return NormalizationStatistics(
            mean={key: decode_array(entry["mean"]).copy() for key, entry in moments.items()},
            std={
                key: np.sqrt(decode_array(entry["var"]) + fields["epsilon"]) for key, entry in moments.items()
            },
            clip=float(decode_array(fields["clip_obs"])),
        )
    except (KeyError, TypeError, OSError) as error:
        raise FeintError(
            f"cannot read VecNormalize statistics from {source} ({error!r}); "
            "give the file that VecNormalize.save wrote"
        ) from error


def describe_normalization(source: Any) -> str:
    """Return the summary's note on the statistics of a VecNormalize or its file."""
    origin = source.name if isinstance(source, Path) else "the VecNormalize object"
    return f"Observations are normalized by the frozen statistics of {origin}; returns are not."


def _get_attributes(value: Any) -> dict[str, Any]:
    return value.state if isinstance(value, PickleStub) else vars(value)


class NormalizedNetwork:
    """Normalizes raw observations to float32 as VecNormalize does, and passes them to `network`."""

    def __init__(self, network: Network, normalization: NormalizationStatistics) -> None:
        self._network, self._normalization = network, normalization

    def __call__(self, observations: Any, *extra_inputs: Array) -> tuple[Array, ...]:
        return self._network(self._normalize_arrays(observations), *extra_inputs)

    def has_tanh_output(self, observations: Any, *extra_inputs: Array) -> bool:
        return self._network.has_tanh_output(self._normalize_arrays(observations), *extra_inputs)

    def as_torch(self) -> Callable[..., Any]:
        network = self._network.as_torch()
        import torch

        return lambda observations, *extra_inputs: network(
            self._normalize_batches(observations, torch.tensor, torch.Tensor.float), *extra_inputs
        )

    def _normalize_arrays(self, observations: Any) -> Any:
        return self._normalize_batches(observations, np.asarray, lambda batch: batch.astype(np.float32))

    def _normalize_batches(self, observations: Any, as_array: Callable[[Array], Any], to_float32: Any) -> Any:
        statistics = self._normalization
        batches = dict(observations) if isinstance(observations, dict) else {None: observations}
        for key, mean in statistics.mean.items():
            if key not in batches or batches[key].shape[1:] != mean.shape:
                shapes = [tuple(batch.shape[1:]) for batch in batches.values()]
                raise FeintError(
                    f"the VecNormalize statistics have shape {mean.shape}, but observations have {shapes}; "
                    "give the agent's own statistics with the normalization option"
                )
            scaled = (batches[key] - as_array(mean)) / as_array(statistics.std[key])
            batches[key] = to_float32(scaled.clip(-statistics.clip, statistics.clip))
        return batches if isinstance(observations, dict) else batches[None]


def was_trained_normalized(space: Space[Any], last: Any, original: Any, *, is_off_policy: bool) -> bool:
    """Whether the agent shows evidence of VecNormalize. For off-policy agents, False is inconclusive.

    Args:
        space: The policy's observation space.
        last: The agent's `_last_obs`: a batch, a dict of batches, or None.
        original: Its `_last_original_obs`. On-policy algorithms set it only under VecNormalize. Off-policy
            ones always set it: without VecNormalize, to the observation before `last`.
        is_off_policy: Whether the algorithm has a replay buffer.
    """
    if original is None or last is None or not is_off_policy:
        return original is not None and not is_off_policy
    if isinstance(space, spaces.Dict):
        return any(_is_normalized(member, last[key], original[key]) for key, member in space.items())
    return _is_normalized(space, last, original)


def _is_normalized(space: Space[Any], last: Array, original: Array) -> bool:
    if not isinstance(space, spaces.Box) or last.shape[1:] != space.shape or last.shape != original.shape:
        return False
    is_last_inside, is_original_inside = (
        ((space.low <= batch) & (batch <= space.high)).all() for batch in (last, original)
    )
    was_cast = last.dtype == np.float32 and original.dtype == space.dtype != np.float32
    was_scaled_down = np.abs(last).max() <= _DEFAULT_CLIP < np.median(np.abs(original))
    return bool((is_original_inside and not is_last_inside) or was_cast or was_scaled_down)
