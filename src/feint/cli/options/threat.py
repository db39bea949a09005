"""Options of a classifier's threat model, apart from eps."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from feint.cli.options.common import create_option
from feint.cli.options.data import read_targets

if TYPE_CHECKING:
    from feint.classifiers.threat_model import Threat

create_threat_option = partial(create_option, "Threat model")


@dataclass(frozen=True)
class ThreatOptions:
    norm: Annotated[
        Literal["linf", "l2", "l1", "l0"], create_threat_option("Perturbation norm.", case_sensitive=False)
    ] = "linf"
    access: Annotated[
        Literal["scores", "top-k", "label"],
        create_threat_option("What a query returns: score-based or decision-based.", case_sensitive=False),
    ] = "scores"
    k: Annotated[int | None, create_threat_option("Number of top classes that a query returns.")] = None
    targets: Annotated[
        str | None,
        create_threat_option("Target classes: next (the label's successor), or a file with one per input."),
    ] = None
    starts: Annotated[
        Path | None, create_threat_option("Starting points for targeted attacks.", show_default="DATA")
    ] = None

    def create_threat(self, eps: float | None) -> "Threat":
        from feint.classifiers.threat_model import Threat

        return Threat(access=self.access, norm=self.norm, eps=eps, k=self.k)

    def create_goal_arguments(self) -> dict[str, Any]:
        """Return the `targets` and `starts` arguments of `evaluate`."""
        return {"targets": read_targets(self.targets), "starts": self.starts}
