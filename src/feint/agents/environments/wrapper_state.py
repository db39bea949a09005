"""Restore the numeric state of user-defined wrappers, such as running statistics, before each episode."""

from collections import deque
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from feint.agents.environments.wrappers import Env

LIBRARY_PACKAGES = ("feint", "gymnasium", "sb3_contrib", "stable_baselines3")
"""Packages whose wrappers either reset their own state or are handled by `EvaluationMode`."""
MAX_STATE_DEPTH = 3
"""Number of levels of containers and objects that a state attribute may have."""

_TRANSFORM_WRAPPERS = (gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper)
_BASE_ATTRIBUTES = (
    "env",
    "_metadata",
    "_saved_kwargs",
    "_cached_spec",
    "_action_space",
    "_observation_space",
)

WrapperStates = list[tuple[Any, dict[str, Any]]]
"""Wrappers, each with the initial values of its state attributes by name."""


def find_wrapper_states(wrappers: Iterable[Any]) -> WrapperStates:
    """Collect the numeric attributes of user-defined wrappers that are transforms or that hold arrays.

    Lists and the counters of other wrappers are excluded, because they are typically logs.
    """
    states = []
    for wrapper in wrappers:
        if type(wrapper).__module__.partition(".")[0] in LIBRARY_PACKAGES:
            continue
        leaves = {
            name: values
            for name, value in vars(wrapper).items()
            if name not in _BASE_ATTRIBUTES and (values := _list_numeric_leaves(value)) is not None
        }
        has_array = any(isinstance(leaf, np.ndarray) for values in leaves.values() for leaf in values)
        if leaves and (has_array or isinstance(wrapper, _TRANSFORM_WRAPPERS)):
            states.append((wrapper, {name: vars(wrapper)[name] for name in leaves}))
    return states


def _list_numeric_leaves(value: Any, depth: int = MAX_STATE_DEPTH) -> list[Any] | None:
    """List the numbers and arrays in `value`. Returns None if it contains any other kind of object."""
    if isinstance(value, int | float | np.generic | np.ndarray | None):
        return [value]
    if depth == 0 or callable(value) or isinstance(value, gym.Space):
        return None
    members = getattr(value, "__dict__", value) or value
    if not isinstance(members, dict | deque | tuple):
        return None
    leaves = []
    for member in members.values() if isinstance(members, dict) else members:
        if (member_leaves := _list_numeric_leaves(member, depth - 1)) is None:
            return None
        leaves += member_leaves
    return leaves


class StateRestoringEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Assigns copies of the initial `states` to their wrappers at each `reset`."""

    def __init__(self, env: Env, states: WrapperStates) -> None:
        super().__init__(env)
        self._states = states

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        for wrapper, state in self._states:
            for attribute, value in deepcopy(state).items():
                setattr(wrapper, attribute, value)
        return self.env.reset(seed=seed, options=options)
