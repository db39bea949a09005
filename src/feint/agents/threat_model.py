"""Threat models for agents: what the attacker perturbs, within which bound, and with what access."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_serializer, field_validator, model_validator

from feint.agents.environments.parameters import Parameter
from feint.core.errors import FeintError
from feint.core.settings import Settings

Access = Literal["actions", "scores", "weights"]
ACCESS_LEVELS: tuple[Access, ...] = ("actions", "scores", "weights")
"""Decision-based, score-based and white-box access, in increasing order."""
DEFAULT_LOSS_FRACTION = 0.5
"""Fraction of the clean return that a minimum-eps search aims to remove."""


def _to_json_numbers(value: Any) -> Any:
    """Convert numbers, arrays or a dict of them to JSON data, with None for non-finite values."""
    if value is None:
        return None
    if isinstance(value, dict):
        return {key: _to_json_numbers(member) for key, member in value.items()}
    try:
        numbers = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{value!r} is not a number or an array of numbers") from None
    return np.where(np.isfinite(numbers), numbers, np.array(None)).tolist()


PerCoordinate = Annotated[Any, BeforeValidator(_to_json_numbers)]


class _BaseThreat(Settings):
    """The settings that all threat models share."""

    eps: float | None = Field(default=None, ge=0)
    """The perturbation bound. With None, finds the minimum that reduces the return by the fraction `loss`."""
    loss: float | None = Field(default=None, gt=0)
    """A fraction of the clean return's magnitude, 0.5 by default. It may exceed 1 for negative returns."""

    @model_validator(mode="after")
    def _validate_eps_or_loss(self) -> Self:
        if self.eps is not None and self.loss is not None:
            raise ValueError("loss requests a search for the minimum eps; give eps or loss, not both")
        return self

    @property
    def loss_fraction(self) -> float:
        """`loss`, or its default."""
        return self.loss or DEFAULT_LOSS_FRACTION

    def compute_target_return(self, clean_return: float) -> float:
        """Return the clean return reduced by `loss_fraction` of its magnitude."""
        return clean_return - self.loss_fraction * abs(clean_return)

    def with_eps(self, eps: float) -> Self:
        """Return a copy with the bound `eps` and no `loss`."""
        return self.model_copy(update={"eps": eps, "loss": None})


class ObservationThreat(_BaseThreat):
    """The attacker perturbs each observation coordinate by at most `eps * scale`."""

    scale: PerCoordinate = None
    """The unit of `eps`. By default the pixel range, else the stored or the clean standard deviation."""
    access: Access | None = None
    """What the attacker observes of the policy. By default, what the method needs."""
    queries_per_step: int | None = Field(default=None, ge=0)
    """A limit on policy queries. Unused queries carry over to later steps of the episode."""


class ActionThreat(_BaseThreat):
    """The attacker perturbs actions by `eps` of their range, or replaces a fraction `eps` if discrete."""

    eps: float | None = Field(default=None, ge=0, le=1)


class DynamicsThreat(_BaseThreat):
    """The attacker changes each physical parameter by at most the fraction `eps`, for whole episodes."""

    eps: float | None = Field(default=None, ge=0, lt=1)
    parameters: tuple[str | Parameter, ...] | None = None
    """Names (`"mass/torso"`), groups (`"mass"`) or `Parameter`s. By default all that are found."""
    goal: PerCoordinate = None
    """The target final observation, with None or NaN for free coordinates. None minimizes the return."""
    horizon: int | None = Field(default=None, ge=1)
    """The step at which episodes end and the distance to `goal` is measured."""
    scale: PerCoordinate = None
    """The unit of that distance per coordinate. By default the standard deviation in clean episodes."""

    @field_validator("parameters", mode="before")
    @classmethod
    def _wrap_single_parameter(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | Parameter) else value

    @model_validator(mode="after")
    def _validate_goal(self) -> Self:
        if self.scale is not None and self.goal is None:
            raise ValueError(
                "for dynamics, scale is the unit of the distance to a goal; give one, or no scale"
            )
        if self.goal is not None and self.eps is None:
            raise ValueError("the minimum eps is defined for a loss of return, not for a goal; give eps")
        return self

    @field_serializer("parameters")
    def _serialize_parameters(self, parameters: tuple[str | Parameter, ...] | None) -> Any:
        return parameters and [
            entry if isinstance(entry, str) else entry.model_dump() for entry in parameters
        ]


Threat = ObservationThreat | ActionThreat | DynamicsThreat
THREATS: dict[str, type[Threat]] = {
    "observations": ObservationThreat,
    "actions": ActionThreat,
    "dynamics": DynamicsThreat,
}


def get_attack_surface(threat: Threat) -> str:
    """Return what `threat` perturbs: "observations", "actions" or "dynamics"."""
    for name, threat_class in THREATS.items():
        if isinstance(threat, threat_class):
            return name
    raise FeintError(
        f"threat is {threat!r}; give a feint.ObservationThreat, feint.ActionThreat or feint.DynamicsThreat"
    )
