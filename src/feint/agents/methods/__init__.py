"""Registry of the attacks on RL agents. Each method has a name and a class that holds its settings."""

from typing import Any

from feint.agents.methods.auto.attack import Auto
from feint.agents.methods.dynamics import LearnedDynamics, RandomDynamics
from feint.agents.methods.gradient_based import CarliniWagner, Critic, Fd, Fgsm, Mad, Sfd
from feint.agents.methods.learned.attacks import ActionNetwork, Imitation, ObservationNetwork, Transfer
from feint.agents.methods.method import Method
from feint.agents.methods.noise import Noise
from feint.agents.methods.universal import SequentialFd, SequentialFgsm, SequentialNoise, SequentialSfd
from feint.core.registry import resolve_methods

_METHOD_CLASSES: list[type[Method]] = [
    Auto,
    Noise,
    Mad,
    Critic,
    Fgsm,
    CarliniWagner,
    ObservationNetwork,
    Transfer,
    Imitation,
    Fd,
    Sfd,
    SequentialFgsm,
    SequentialFd,
    SequentialSfd,
    SequentialNoise,
    ActionNetwork,
    RandomDynamics,
    LearnedDynamics,
]
METHODS = {method_class.name: method_class for method_class in _METHOD_CLASSES}


def select_methods(method: Any) -> list[Method]:
    """Resolve the `method` argument: a name with optional settings, a `Method`, or a list of those."""
    return resolve_methods(method, METHODS, Method)


def parse_method_description(description: dict[str, Any]) -> Method:
    """Create a method from the output of `Method.describe`."""
    settings = dict(description)
    return METHODS[settings.pop("name")](**settings)


def list_methods() -> list[tuple[str, str, str]]:
    """Return each method's name, its attack surfaces and required access, and a one-line summary."""
    return [
        (
            name,
            f"{', '.join(method_class.changes)}; sees {method_class.needs}",
            (method_class.__doc__ or "").partition("\n")[0],
        )
        for name, method_class in METHODS.items()
    ]
