"""Adversarial attacks on reinforcement-learning agents, through observations, actions and dynamics.

`evaluate.py` connects the subpackages: `policies/` and `environments/` load the user's inputs, `methods/`
proposes perturbations, `engine/` runs the rollouts, and `video/` renders them.
"""

from typing import TYPE_CHECKING, Any

from feint.agents.environments.factory import Environment
from feint.agents.environments.parameters import Parameter
from feint.agents.policies.loading import Agent

if TYPE_CHECKING:
    from feint.agents.wrappers import Attacked

__all__ = ["Agent", "Attacked", "Environment", "Parameter"]


def __getattr__(name: str) -> Any:
    """Import `Attacked` lazily: it imports every method, which would slow the start of child processes."""
    if name != "Attacked":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from feint.agents.wrappers import Attacked

    return Attacked
