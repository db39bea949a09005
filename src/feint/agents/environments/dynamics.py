"""Bounded perturbation of an environment's physical parameters, and their restoration."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from feint.agents.environments.parameters import Parameter, recompute_derived_values
from feint.core.arrays import Array
from feint.core.errors import FeintError

READBACK_TOLERANCE = 1e-5
"""Relative error that a parameter may have when it is read back, for instance from float32 storage."""


class Dynamics:
    """Applies perturbations: one value in [-1, 1] per parameter, its change as a fraction of the bound.

    Args:
        env: An environment with the nominal parameter values.
        parameters: The parameters to perturb.
        eps: The bound, as a fraction of each parameter's reference or nominal value.
    """

    def __init__(self, env: Any, parameters: list[Parameter], eps: float) -> None:
        self.parameters, self._eps = parameters, eps
        self._nominal = [parameter.get_value(env.unwrapped) for parameter in parameters]
        for parameter, nominal in zip(parameters, self._nominal, strict=True):
            if nominal.dtype.kind not in "iuf":
                raise FeintError(f"the parameter {parameter.name!r} is {nominal}, but must be numeric")
            if parameter.reference is None and not nominal.any():
                raise FeintError(
                    f"the parameter {parameter.name!r} is 0, so a relative change has no effect; "
                    "give it a reference, the magnitude of which eps is a fraction"
                )

    def _compute_values(self, perturbation: Array) -> list[Array]:
        return [
            nominal + self._eps * fraction * (parameter.reference or nominal)
            for parameter, nominal, fraction in zip(
                self.parameters, self._nominal, np.clip(perturbation, -1, 1, dtype=np.float64), strict=True
            )
        ]

    @contextmanager
    def clip_and_apply_perturbation(self, env: Any, perturbation: Array) -> Iterator[None]:
        """Set the perturbed values in `env`, and restore the nominal ones on exit."""
        try:
            self._write_values(env.unwrapped, self._compute_values(perturbation))
            yield
        finally:
            self._write_values(env.unwrapped, self._nominal)

    def _write_values(self, env: Any, values: list[Array]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.set_value(env, value.copy())
        recompute_derived_values(env)

    def verify_perturbation(self, env: Any, perturbation: Array) -> None:
        """Raise `FeintError` if `reset` reverted the perturbation, which would be mistaken for robustness."""
        for parameter, value in zip(self.parameters, self._compute_values(perturbation), strict=True):
            if not np.allclose(parameter.get_value(env.unwrapped), value, rtol=READBACK_TOLERANCE, atol=0):
                raise FeintError(
                    f"the parameter {parameter.name!r} does not keep its new value through a reset; "
                    "declare the value that reset reads instead"
                )

    def describe_changes(self, perturbation: Array) -> list[dict[str, Any]]:
        """Return each change in physical units, largest first. An array reports its first nonzero entry."""
        changes = []
        for parameter, nominal, value in zip(
            self.parameters, self._nominal, self._compute_values(perturbation), strict=True
        ):
            index = int(np.argmax(nominal.ravel() != 0))
            old_value, new_value = float(nominal.ravel()[index]), float(np.ravel(value)[index])
            fraction = (new_value - old_value) / (parameter.reference or old_value)
            changes.append(
                {
                    "name": parameter.name,
                    "unit": parameter.unit,
                    "from": old_value,
                    "to": new_value,
                    "share": fraction,
                }
            )
        return sorted(changes, key=lambda change: -round(abs(change["share"]), 6))
