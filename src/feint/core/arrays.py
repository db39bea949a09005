"""The array type, and the numerical constants and 8-bit arithmetic that all packages share."""

import math
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

LEVELS = 255
"""The number of quantization steps between 0 and 1 in an 8-bit image."""

LEVEL_TOLERANCE = 0.1
"""The fraction of an 8-bit level by which a decimal eps may fall short of the k/255 that it abbreviates."""

MIN_PROBABILITY = 1e-30
"""The lower bound of a probability before its logarithm or reciprocal is taken."""

EPSILON = 1e-20
"""Added to a denominator or a variance to keep it positive."""


def round_eps_to_level(eps: float) -> float:
    """Return k/255 if `eps` is a truncated decimal form of it, such as 0.0078 for 2/255, and otherwise `eps`.

    Args:
        eps: A Linf radius on 8-bit inputs, as a fraction of the input range.
    """
    level_count = math.ceil(eps * LEVELS)
    return level_count / LEVELS if round(level_count - eps * LEVELS, 9) <= LEVEL_TOLERANCE else eps
