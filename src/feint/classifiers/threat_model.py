"""The threat model for classifiers: score-based or decision-based access, the norm and the radius."""

from typing import Literal, Self

from pydantic import Field, model_validator

from feint.core.settings import Settings
from feint.optim.norms import Norm

Access = Literal["scores", "top-k", "label"]


class Threat(Settings):
    """A black-box threat model: the attacker can only query the classifier."""

    access: Access = "scores"
    """What a query returns: all scores (score-based), the top `k` scores, or labels (decision-based)."""
    norm: Norm = "linf"
    """The norm in which perturbations are measured."""
    eps: float | None = Field(default=None, ge=0)
    """The maximum perturbation norm, as a fraction of the input range (for `l0`, in pixels).
    None selects a minimum-norm attack."""
    k: int | None = Field(default=None, ge=1)
    """The number of top classes that a query returns."""

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.access == "top-k" and self.k is None:
            raise ValueError("access is 'top-k' but k is missing; set k to the number of classes returned")
        if self.access == "scores" and self.k is not None:
            raise ValueError("k is given, but access 'scores' returns every class; use 'top-k' or omit k")
        if self.eps is not None and self.norm == "linf" and self.eps > 1:
            raise ValueError(
                f"eps is {self.eps:g}, but a Linf radius is a fraction of the input range, at most 1; "
                f"for {self.eps:g} 8-bit levels write {self.eps:g}/255"
            )
        if self.eps is not None and self.norm == "l0" and not self.eps.is_integer():
            raise ValueError(f"eps is {self.eps:g}, but for l0 it counts pixels; pass an integer")
        return self

    def __str__(self) -> str:
        access = {"scores": "all scores", "top-k": f"top-{self.k} scores", "label": "label only"}[self.access]
        if self.access == "label" and (self.k or 1) > 1:
            access = f"top-{self.k} labels"
        radius = "minimum-norm" if self.eps is None else f"eps {format_distance(self.eps, self.norm)}"
        return f"{access}, {self.norm.capitalize()}, {radius}"


def format_distance(distance: float, norm: Norm) -> str:
    """Format a perturbation norm with its unit."""
    if norm == "l0":
        return f"{distance:g} pixels"
    return f"{distance:.4g} ({distance * 255:.3g}/255)" if norm == "linf" else f"{distance:.4g}"
