"""Validate the threat model's eps against 8-bit quantization and integer feature steps."""

import math

from feint.classifiers.input_space import InputSpace, count_levels, resolve_eps
from feint.classifiers.table_space import TableSpace
from feint.classifiers.threat_model import Threat
from feint.core.arrays import LEVELS
from feint.core.errors import FeintError


def resolve_threat(threat: Threat, is_quantized: bool) -> Threat:
    """Return `threat` with the radius that its eps stands for; see `resolve_eps`."""
    if threat.eps is None:
        return threat
    return threat.model_copy(update={"eps": resolve_eps(threat.eps, threat.norm, is_quantized)})


def validate_eps(threat: Threat, space: InputSpace) -> list[str]:
    """Return a note that names the integer features whose step exceeds eps, if there are any.

    Raises:
        FeintError: If eps allows no pixel or feature to change.
    """
    if not threat.eps or threat.norm == "l0":
        return []
    if space.is_quantized and count_levels(threat.eps) == 0:
        raise FeintError(
            f"eps is {threat.eps:g}, less than one 8-bit level ({1 / LEVELS:.4g}), so no pixel could change; "
            "raise it to 1/255, or pass float inputs to search between the levels"
        )
    if not isinstance(space, TableSpace):
        return []
    minimum_eps = {
        space.feature_names[index]: math.ceil(round(step * 1e6, 6)) / 1e6
        for index, step, radius in zip(
            space.free_indices, space.feature_steps, space.get_linf_radius(threat.eps), strict=True
        )
        if step and not radius
    }
    features = ", ".join(f"{name} (needs eps {eps:g})" for name, eps in minimum_eps.items())
    if len(minimum_eps) == len(space.free_indices):
        raise FeintError(
            f"eps is {threat.eps:g}, less than one integer step of every feature, so nothing could change; "
            f"raise it to {min(minimum_eps.values()):g}, or list only the features that must stay integers "
            f"(feint.Data(inputs, integer=...), or --integer). The features: {features}"
        )
    note = f"Not attacked, because one integer step exceeds eps {threat.eps:g}: {features}."
    return [note] if minimum_eps else []
