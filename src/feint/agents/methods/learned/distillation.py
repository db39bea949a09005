"""Training for `obs-imi-bb`: policy distillation into a student network. It does not need SB3."""

from torch.nn import functional

from feint.agents.engine.search_context import SearchContext
from feint.agents.methods.learned.config import DistillationConfig
from feint.agents.methods.learned.networks import (
    Network,
    export_weights,
    seed_global_rngs,
    select_architecture,
    to_tensor,
)
from feint.agents.methods.learned.training import MAX_BUFFER_BYTES, NetworkTrainer, ReplayBuffer
from feint.agents.methods.method import LearnedArrays
from feint.agents.methods.noise import Noise
from feint.core.progress import show_progress


def distill_policy(config: DistillationConfig, context: SearchContext) -> LearnedArrays:
    """Fit a student to the agent's outputs under random noise, which covers states off the clean trajectory.

    Returns:
        The student's weights and architecture.
    """
    perturbation_model, policy = context.perturbation_model, context.perturbation_model.policy
    step_count = min(context.remaining_steps, MAX_BUFFER_BYTES // policy.example_observation.nbytes)
    buffer = ReplayBuffer(step_count)
    for transition in context.sample_steps(Noise().attack(perturbation_model, {}), step_count):
        oracle = context.create_oracle(transition.perturbed_observations, transition.recurrent_state)
        buffer.add_rows(oracle.observations, oracle.extract_output(transition.policy_output))
        context.charge_steps(0, queries=len(oracle))
    architecture = select_architecture(policy, config.architecture)
    with seed_global_rngs(context.rng), show_progress("Training the student", config.updates) as advance:
        student = NetworkTrainer(
            Network(perturbation_model, architecture, policy.action_size), config.learning_rate
        )
        for _ in range(config.updates):
            observations, teacher_output = map(to_tensor, buffer.sample_rows(context.rng, config.batch))
            output = student.network(observations)
            student.update_network(
                functional.cross_entropy(output, (teacher_output / config.temperature).softmax(1))
                if policy.is_discrete
                else functional.mse_loss(output, teacher_output)
            )
            advance(1)
    return export_weights(student.network, architecture)
