"""Find and read the mask of legal discrete actions that an environment provides."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from feint.agents.environments.factory import Env
from feint.agents.spaces import ObservationLayout, ObservationPart, flatten_mapping
from feint.core.arrays import Array
from feint.core.errors import FeintError

_METHOD_NAME = "action_masks"
_AMBIGUOUS_NAMES = ("mask", "masks")
"""Keys that can also name sensor data, such as a segmentation mask."""
_MASK_NAME = re.compile(
    r"masks?|.*action.?masks?|(legal|valid|avail|available)_(action|move)s?(_masks?)?", re.IGNORECASE
)


def is_mask_name(name: Any, *, expects_mask: bool = True) -> bool:
    """Return whether a Dict key, an `info` key or an ONNX input has a conventional name of an action mask.

    Args:
        name: The key or the input's name.
        expects_mask: Whether the agent is known to use action masks. Otherwise "mask" alone does not match.
    """
    if not isinstance(name, str) or (not expects_mask and name.lower() in _AMBIGUOUS_NAMES):
        return False
    return _MASK_NAME.fullmatch(name) is not None


def find_mask_parts(
    layout: ObservationLayout, example: Array, mask_size: int, *, expects_mask: bool
) -> list[ObservationPart]:
    """Return the parts of an observation that are action masks, given a `(1, layout.size)` example."""
    return [
        part
        for part in layout.parts
        if part.path
        and is_mask_name(part.path[-1], expects_mask=expects_mask)
        and _is_mask(example[0, part.columns], mask_size)
    ]


def _is_mask(values: Any, mask_size: int) -> bool:
    array = np.asarray(values)
    return array.size == mask_size and bool(np.isin(array, (0, 1)).all())


@dataclass(frozen=True)
class MaskSource:
    """Where an environment provides its action mask."""

    kind: Literal["method", "observation", "info"]
    key: Any
    size: int

    def __str__(self) -> str:
        return f"{self.key}()" if self.kind == "method" else f"{self.kind}[{self.key!r}]"

    def read_mask(self, env: Env, observation: Any, info: dict[str, Any]) -> Array:
        """Return a boolean array of shape `(size,)` that is true for the legal actions."""
        if self.kind == "method":
            values = env.get_wrapper_attr(self.key)()
        else:  # some environments omit the mask when an episode ends
            values = flatten_mapping(info if self.kind == "info" else observation).get(
                self.key, np.ones(self.size)
            )
        mask = np.array(values, bool).ravel()
        if mask.size != self.size:
            raise FeintError(
                f"the action mask from {self} has {mask.size} entries; return {self.size}, one per action"
            )
        return mask


def find_mask_source(
    env: Env, info: dict[str, Any], parts: list[ObservationPart], mask_size: int, *, expects_mask: bool
) -> MaskSource | None:
    """Look for a mask in the environment's method, its observation's `parts` and the `info` of its reset."""
    if env.has_wrapper_attr(_METHOD_NAME) and callable(env.get_wrapper_attr(_METHOD_NAME)):
        return MaskSource("method", _METHOD_NAME, mask_size)
    if parts:
        return MaskSource("observation", parts[0].key, mask_size)
    keys = (
        key
        for key, values in info.items()
        if is_mask_name(key, expects_mask=expects_mask) and _is_mask(values, mask_size)
    )
    return next((MaskSource("info", key, mask_size) for key in keys), None)
