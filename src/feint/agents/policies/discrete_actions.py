"""Index the actions of a Discrete, MultiDiscrete or MultiBinary space, so that attacks see one choice."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from feint.core.arrays import Array
from feint.core.errors import FeintError

MAX_JOINT_ACTIONS = 4096
"""Maximum number of joint actions of a multi-dimensional space. The cost of attacks grows with it."""


class DiscreteActions:
    """Enumerates all combinations of the dimensions' values in row-major order.

    Attributes:
        sizes: The number of values of each dimension.
        count: The number of joint actions.
        logit_count: The length of a policy's scores or of a mask: one entry per value of each dimension.
    """

    def __init__(self, space: Space[Any]) -> None:
        self._space = space
        if isinstance(space, spaces.MultiBinary):
            sizes, starts = np.full(space.shape, 2), np.zeros(space.shape, int)
        elif isinstance(space, spaces.MultiDiscrete):
            sizes, starts = space.nvec, space.start
        else:
            assert isinstance(space, spaces.Discrete)
            sizes, starts = np.array(space.n), np.array(space.start)
        self.sizes: list[int] = sizes.ravel().tolist()
        self.count, self.logit_count = math.prod(self.sizes), sum(self.sizes)
        if len(self.sizes) > 1 and self.count > MAX_JOINT_ACTIONS:
            raise FeintError(
                f"{space} has {self.count:,} joint actions, but at most {MAX_JOINT_ACTIONS:,} are supported; "
                "wrap the environment so that it takes a Box of the policy's logits"
            )
        combinations = np.stack(np.unravel_index(np.arange(self.count), self.sizes), 1)
        self._starts = starts.ravel().astype(np.int64)
        self._actions = (combinations + self._starts).astype(space.dtype).reshape(-1, *sizes.shape)
        self._logit_columns = combinations + np.cumsum([0, *self.sizes[:-1]])

    def join_scores(self, scores: Any) -> Any:
        """Sum `(batch, logit_count)` scores, an array or a tensor, to `(batch, count)` joint scores."""
        return scores if len(self.sizes) == 1 else scores[:, self._logit_columns].sum(-1)

    def join_masks(self, masks: Array) -> Array:
        """Return `(batch, count)` booleans, true where the `(batch, logit_count)` masks allow each value."""
        joint = masks[:, self._logit_columns].all(-1)
        return np.asarray(joint | ~joint.any(1, keepdims=True))  # a mask that allows nothing is ignored

    def decode_actions(self, indices: Array) -> Any:
        """Return the environment's action for each index."""
        actions = self._actions[indices]
        return actions.tolist() if actions.ndim == 1 else actions

    def encode_actions(self, actions: Array) -> Array:
        """Return the index of each of the `(batch, dimensions)` actions."""
        values = actions.astype(np.int64) - self._starts
        if ((values < 0) | (values >= self.sizes) | (values + self._starts != actions)).any():
            raise FeintError(f"the policy returned {actions[:8].tolist()}, not all actions of {self._space}")
        return np.asarray(np.ravel_multi_index(tuple(values.T), self.sizes))
