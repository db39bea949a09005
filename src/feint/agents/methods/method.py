"""The base class of attacks on agents: frozen settings, an optional search, and the resulting attack."""

from typing import Any, ClassVar

from feint.agents.engine.oracle import Attack
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.search_context import SearchContext
from feint.agents.policies.base import Policy
from feint.agents.threat_model import ACCESS_LEVELS, Access, ObservationThreat, Threat, get_attack_surface
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.settings import Settings

LearnedArrays = dict[str, Array]
"""The result of a search. It is stored with the run and suffices to replay the attack."""

# Array names in `LearnedArrays` that the engine reads. They are part of the storage format.
EPS_KEY = "eps"
STRATEGY_KEY = "choice"
DYNAMICS_KEY = "push"

IN_MEMORY = "(in memory)"
"""Placeholder for a Python object in a method's stored settings."""


class Method(Settings):
    """An attack on an agent. Subclasses implement `attack`, and `search` if they need training or tuning."""

    name: ClassVar[str]
    changes: ClassVar[tuple[str, ...]] = ("observations",)
    """The attack surfaces that the method supports."""
    needs: ClassVar[Access] = "actions"
    """The required access level. With continuous actions, "actions" satisfies "scores"."""
    searches: ClassVar[bool] = False
    """Whether the method uses environment steps before the evaluation episodes."""

    @property
    def takes_budget(self) -> bool:
        """Whether the method searches with its current settings."""
        return self.searches

    @property
    def label(self) -> str:
        """The name and the non-default settings, in command-line syntax."""
        fields, values = type(self).model_fields, self.model_dump(mode="json").items()
        overrides = (f"{name}={value}" for name, value in values if value != fields[name].default)
        return f"{self.name}:{','.join(overrides)}".rstrip(":")

    def validate_policy(self, policy: Policy, access: Access) -> None:
        """Raise `FeintError` if the method cannot attack `policy` at this access level."""

    def validate_limits(self, perturbation_model: PerturbationModel) -> None:
        """Raise `FeintError` if the query limit or the episode length is too small for the method."""

    def is_batch_invariant(self, perturbation_model: PerturbationModel) -> bool:
        """Return whether each attacked episode is identical in any batch, so that workers may shard them."""
        return False

    def search(self, context: SearchContext) -> LearnedArrays:
        """Train or tune the attack within the step budget of `context`, and return the arrays to store."""
        return {}

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        """Create the attack.

        Args:
            perturbation_model: The threat model, applied to the policy and the environment.
            learned: The result of `search`.

        Returns:
            A function from a batch of observations to their perturbations.
        """
        raise NotImplementedError

    def to_description(self) -> dict[str, Any]:
        """Return the name and all settings as JSON values."""
        return {"name": self.name, **self.model_dump(mode="json")}

    def resolve_access(self, policy: Policy, threat: Threat) -> Access:
        """Return the access level that the method will have to `policy`.

        Raises:
            FeintError: The method does not support the threat model or the policy.
        """
        if get_attack_surface(threat) not in self.changes:
            raise FeintError(
                f"{self.name} attacks {self.changes[0]}, but the threat model perturbs "
                f"{get_attack_surface(threat)}; choose another method or threat model"
            )
        required = "actions" if self.needs == "scores" and not policy.is_discrete else self.needs
        allowed = threat.access if isinstance(threat, ObservationThreat) else None
        if allowed and ACCESS_LEVELS.index(required) > ACCESS_LEVELS.index(allowed):
            raise FeintError(
                f"{self.name} needs access to {required}, but the threat model has access={allowed}; "
                f"set access={required}, or use auto"
            )
        if required != "actions" and policy.is_discrete and not policy.gives_scores:
            raise FeintError(
                f"{self.name} needs a score for each action, but the policy returns only the action index; "
                "return Q-values or logits, or use auto"
            )
        has_scores = policy.gives_scores if policy.is_discrete else policy.loaded.critic is not None
        access: Access = "scores" if has_scores and allowed != "actions" else "actions"
        if required == "weights":
            access, _ = "weights", policy.white_box  # raises if the policy is not differentiable
        self.validate_policy(policy, access)
        return access
