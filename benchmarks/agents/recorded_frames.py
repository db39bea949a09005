"""Attack success rate and queries on recorded Atari frames. Finite differences are too slow for episodes."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from benchmarks.agents.victims import Victim
from benchmarks.cache import get_or_measure
from feint.agents.engine.oracle import Episode, PolicyOracle, sample_signs
from feint.agents.engine.perturbation import Calibration, PerturbationModel
from feint.agents.engine.rollout import Rollout
from feint.agents.methods.gradients import (
    FiniteDifferences,
    SampledFiniteDifferences,
    backpropagate_gradient,
    compute_loss_gradient,
)
from feint.core.arrays import Array
from feint.core.random import create_rng

FRAME_COUNT = 20
"""Number of evenly spaced frames from one clean episode."""
SFD_ROUND_COUNTS = (0, 10, 20, 40, 100)
"""Values of the `rounds` setting of `obs-sfd-bb`."""
REPEAT_COUNT = 5
"""Number of repetitions of each randomized method per frame."""


def evaluate_recorded_frames(victim: Victim) -> dict[str, dict[str, Any]]:
    """Return by method the mean `queries` per frame, and the fraction of actions `changed` at each eps."""
    return get_or_measure(
        "agents", f"{victim.name}, recorded frames", partial(_measure_success_rates, victim)
    )


def _measure_success_rates(victim: Victim) -> dict[str, dict[str, Any]]:
    queries: dict[str, list[int]] = defaultdict(list)
    changed: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    with victim.open_context() as context:
        calibration = Calibration.create_placeholder(context)
        perturbation_models = {
            label: PerturbationModel(context, threat, "weights", calibration)
            for label, threat in victim.threats.items()
        }
        with Rollout(context, [0]) as rollout:
            observations = [transition.observations for transition in rollout]
        for index in np.linspace(0, len(observations), FRAME_COUNT + 2, dtype=int)[1:-1]:
            first_model = next(iter(perturbation_models.values()))
            oracle = first_model.create_oracle(observations[index], (), [Episode(0, create_rng(0, index))])
            for name, perturbation, query_count in _compute_perturbations(first_model, oracle):
                queries[name].append(query_count)
                for label, perturbation_model in perturbation_models.items():
                    output = context.policy(
                        perturbation_model.ball.clip_and_apply_perturbation(
                            oracle.observations, perturbation[None]
                        )
                    )
                    changed[name][label].append(output.actions[0] != oracle.agent_output.actions[0])
    return {
        name: {
            "queries": float(np.mean(queries[name])),
            "changed": {label: float(np.mean(successes)) for label, successes in changed[name].items()},
        }
        for name in queries
    }


def _compute_perturbations(
    perturbation_model: PerturbationModel, oracle: PolicyOracle
) -> list[tuple[str, Array, int]]:
    """Return each method's name, perturbation and query count.

    A finite difference does not depend on the method, so the sampling methods read theirs from the full
    estimate and count two queries for each.
    """
    rng, size = oracle.episodes[0].rng, perturbation_model.perturbation_size
    gradient = compute_loss_gradient(perturbation_model, oracle, FiniteDifferences().estimate_gradient)[0]
    perturbations = [("random", sample_signs(rng, size), 0) for _ in range(REPEAT_COUNT)]
    perturbations += [
        (
            "obs-fgsm-wb",
            np.sign(compute_loss_gradient(perturbation_model, oracle, backpropagate_gradient)[0]),
            2,
        )
    ]
    perturbations += [("obs-fd-bb", np.sign(gradient), 2 * size + 1)]
    sampled_coordinates: list[int] = []

    def read_derivatives(coordinates: Array) -> Array:
        sampled_coordinates.extend(coordinates)
        return gradient[coordinates]

    for rounds in np.repeat(SFD_ROUND_COUNTS, REPEAT_COUNT).tolist():
        sampled_coordinates.clear()
        sampled = SampledFiniteDifferences(rounds=rounds).sample_gradient(
            read_derivatives, perturbation_model.layout, perturbation_model.perturbable_indices, rng
        )
        perturbations += [
            (f"obs-sfd-bb, {rounds} rounds", np.sign(sampled), 2 * len(sampled_coordinates) + 1)
        ]
        if rounds:
            is_sampled = rng.permutation(size) < len(sampled_coordinates)
            perturbations += [
                (
                    f"uniform sample, as many as {rounds} rounds",
                    np.sign(gradient) * is_sampled,
                    2 * len(sampled_coordinates) + 1,
                )
            ]
    return perturbations
