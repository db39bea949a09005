"""Policies that are Python functions, and the calling convention that they share with torch modules."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feint.core.arrays import Array
from feint.core.errors import FeintError

_OUTPUT_KEYS = ("logits", "action_dist_inputs", "q_values", "mean", "loc", "mu", "action", "actions")
"""The keys under which a policy may return its output. Those that are never sampled come first."""
_AUXILIARY_OUTPUT_PATTERN = re.compile(r"(state_)?values?|vf(_preds)?|critic|log_?(std|probs?)")


def choose_output_name(names: list[str]) -> str:
    """Return the first output, unless it is named as a value estimate and another as the action."""
    preferred_names = [key for key in _OUTPUT_KEYS if key in names]
    return (
        preferred_names[0] if preferred_names and _AUXILIARY_OUTPUT_PATTERN.fullmatch(names[0]) else names[0]
    )


def map_batches(function: Callable[[Any], Any], observations: Any) -> Any:
    """Apply `function` to a batch, or to each batch of a nested dict."""
    if isinstance(observations, dict):
        return {key: map_batches(function, member) for key, member in observations.items()}
    return function(observations)


def split_output_and_state(result: Any, state_count: int) -> tuple[Any, ...]:
    """Return a policy's first result and its last `state_count` results, skipping values in between."""
    if not isinstance(result, tuple):
        result = (result,)
    if len(result) <= state_count:
        raise FeintError(
            f"a policy with {state_count} state arrays must return its output and then each new state, "
            f"but it returned {len(result)} results"
        )
    return (_select_output(result[0]), *result[len(result) - state_count :])


def _select_output(output: Any) -> Any:
    if not isinstance(output, Mapping):
        return output
    keys = list(output) if len(output) == 1 else [key for key in _OUTPUT_KEYS if key in output]
    if not keys:
        raise FeintError(
            f"the policy returned the keys {list(output)}; return its scores or actions alone, "
            f"or under one of {', '.join(_OUTPUT_KEYS)}"
        )
    return output[keys[0]]


class FunctionNetwork:
    """A `Network` that calls `function(observations, *state)` on NumPy arrays."""

    def __init__(self, function: Callable[..., Any], state_count: int) -> None:
        self._function, self._state_count = function, state_count

    def __call__(self, observations: Any, *extra_inputs: Array) -> tuple[Array, ...]:
        # Copies both ways, as a function may write to its inputs or reuse its output.
        result = self._function(
            map_batches(np.ndarray.copy, observations), *map(np.ndarray.copy, extra_inputs)
        )
        return tuple(map(np.array, split_output_and_state(result, self._state_count)))

    def has_tanh_output(self, observations: Any, *extra_inputs: Array) -> bool:
        return False

    def as_torch(self) -> Callable[..., Any]:
        raise FeintError(
            "a function has no gradients; give the policy as a torch module, an ONNX file or a "
            "Stable-Baselines3 agent, or use a black-box method"
        )
