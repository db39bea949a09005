"""The `Auto` method: dispatches to the search for the attack surface, and replays the selected strategy.

`budget_allocation` searches attacks on vector observations and on actions, `image_observations` attacks on
images, and `bayesian_optimization` attacks on dynamics.
"""

from typing import ClassVar

import numpy as np

from feint.agents.engine.oracle import Attack
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.search_context import SearchContext
from feint.agents.methods.auto.bayesian_optimization import search_dynamics
from feint.agents.methods.auto.budget_allocation import tune_and_select_strategy
from feint.agents.methods.auto.image_observations import create_image_families, search_image_attack
from feint.agents.methods.auto.strategies import MAX_VALUE_NETWORK_INPUTS, create_strategies
from feint.agents.methods.dynamics import create_constant_attack
from feint.agents.methods.gradients import MAX_JACOBIAN_COORDINATES
from feint.agents.methods.method import DYNAMICS_KEY, STRATEGY_KEY, LearnedArrays, Method
from feint.agents.threat_model import THREATS, DynamicsThreat, ObservationThreat


class Auto(Method):
    """Tunes the black-box attacks that fit the threat model, and selects the strongest. The default."""

    name: ClassVar[str] = "auto"
    changes: ClassVar[tuple[str, ...]] = tuple(THREATS)
    searches: ClassVar[bool] = True

    def search(self, context: SearchContext) -> LearnedArrays:
        perturbation_model = context.perturbation_model
        if isinstance(perturbation_model.threat, DynamicsThreat):
            return {DYNAMICS_KEY: search_dynamics(context)}
        if _is_high_dimensional(perturbation_model):
            family, parameters = search_image_attack(context)
        else:
            family, parameters = tune_and_select_strategy(context, create_strategies(perturbation_model))
        return {STRATEGY_KEY: np.array(family.name), "parameters": parameters}

    def is_batch_invariant(self, perturbation_model: PerturbationModel) -> bool:
        return not _is_high_dimensional(perturbation_model)

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        if DYNAMICS_KEY in learned:
            return create_constant_attack(learned[DYNAMICS_KEY][None])
        families = (
            create_image_families(perturbation_model)
            if _is_high_dimensional(perturbation_model)
            else create_strategies(perturbation_model).families
        )
        family = next(family for family in families if family.name == learned[STRATEGY_KEY].item())
        return family.create_attack(learned["parameters"][None])


def _is_high_dimensional(perturbation_model: PerturbationModel) -> bool:
    """Return whether observations are image-sized and the query limit allows estimating their Jacobian."""
    if not isinstance(
        perturbation_model.threat, ObservationThreat
    ) or perturbation_model.queries_per_step in (0, 1):
        return False
    max_size = MAX_JACOBIAN_COORDINATES if perturbation_model.layout.image_shape else MAX_VALUE_NETWORK_INPUTS
    return len(perturbation_model.perturbable_indices) > max_size
