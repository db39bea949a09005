"""A simulation of `obs-sfd-bb` that is fast enough for full Atari episodes."""

from functools import partial

import numpy as np

from feint.agents.engine.oracle import Episode, PolicyOracle
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.methods import Sfd
from feint.core.arrays import Array


class SimulatedSfd(Sfd):
    """Reads each partial derivative from the backpropagated gradient, and counts two queries for it."""

    def estimate_gradient(
        self,
        perturbation_model: PerturbationModel,
        oracle: PolicyOracle,
        points: Array,
        output_gradient: Array,
    ) -> Array:
        estimates = []
        gradients = perturbation_model.policy.white_box.compute_gradient(
            points, oracle.recurrent_state, output_gradient
        )
        for gradient, episode, remaining_queries in zip(
            gradients, oracle.episodes, oracle.get_remaining_queries(), strict=True
        ):
            read_derivatives = partial(_read_derivatives, gradient, episode)
            estimates.append(
                self.sample_gradient(
                    read_derivatives,
                    perturbation_model.layout,
                    perturbation_model.perturbable_indices,
                    episode.rng,
                    np.floor(remaining_queries / 2),
                )
            )
        return np.array(estimates)


def _read_derivatives(gradient: Array, episode: Episode, coordinates: Array) -> Array:
    episode.queries += 2 * len(coordinates)
    return gradient[coordinates]
