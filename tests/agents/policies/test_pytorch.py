"""Torch policies with distribution outputs, sampling methods, low precision and `torch.export`."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch.distributions import Categorical, Normal

from feint import FeintError, ObservationThreat, evaluate_agent
from feint.agents import Agent
from feint.agents.engine.context import open_context
from tests.agents.policies.helpers import create_model, evaluate_briefly, export_onnx
from tests.agents.toys import WEIGHTS, ImageEnv, LinearRewardEnv, create_image_module, create_linear_module


class Head(torch.nn.Module):
    def __init__(self, transform, body=None):
        super().__init__()
        self.body, self.transform = body or create_linear_module(), transform

    def forward(self, observations):
        return self.transform(self.body(observations))


class GaussianAgent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.actor_mean = create_linear_module()

    def get_action_and_value(self, observations, action=None):
        distribution = Normal(self.actor_mean(observations), 1.0)
        action = distribution.sample()
        return action, distribution.log_prob(action), distribution.entropy(), None


class SquashedAgent(Head):
    def get_action(self, observations):
        mean = self(observations)
        return 3 * Normal(mean, 1.0).rsample().tanh(), None, 3 * mean.tanh()


class CategoricalAgent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = create_image_module()

    def get_action_and_value(self, observations):
        return Categorical(logits=self.network(observations / 255)).sample(), None


class ExploringAgent(Head):
    def get_action(self, observation, epsilon):
        raise NotImplementedError


def compute_returns(policy, env=LinearRewardEnv):
    run = evaluate_agent(policy, env, ObservationThreat(eps=0.1), method="mad:steps=2", episodes=3)
    return np.array([run.clean_returns, run.attacked_returns])


@pytest.mark.parametrize(
    "policy",
    [
        Head(lambda mean: torch.cat([mean, mean - 5], 1)),
        Head(lambda mean: (mean, mean - 5)),
        Head(lambda mean: {"value": -mean, "action": mean}),
        Head(lambda mean: Normal(mean, 1.0)),
        GaussianAgent(),
        ExploringAgent(torch.nn.Identity()),
    ],
)
def test_mean_action_is_executed_and_differentiated(policy):
    assert compute_returns(policy) == pytest.approx(compute_returns(create_linear_module()), abs=1e-4)


def test_sampling_method_keeps_its_squashing_and_input_scaling():
    expected = compute_returns(Head(lambda mean: 3 * mean.tanh()))
    assert compute_returns(SquashedAgent(torch.nn.Identity())) == pytest.approx(expected, abs=1e-4)
    scaled = create_image_module()
    scaled[0].weight.data /= 255
    assert compute_returns(CategoricalAgent(), ImageEnv) == pytest.approx(compute_returns(scaled, ImageEnv))


def test_bfloat16_module_matches_float32():
    module = create_linear_module().bfloat16()
    assert compute_returns(module)[0] == pytest.approx(compute_returns(create_linear_module())[0], abs=0.1)
    with open_context(module, LinearRewardEnv) as context:
        gradient = context.policy.white_box.compute_gradient(
            context.policy.example_observation, (), np.ones((1, 1))
        )
    assert gradient.tolist() == WEIGHTS.T.tolist()


@pytest.mark.parametrize("dynamic_shapes", [None, [{0: torch.export.Dim("batch", min=2, max=4)}]])
def test_exported_program_matches_its_module(dynamic_shapes, tmp_path):
    program = torch.export.export(create_linear_module(), (torch.zeros(2, 3),), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, path := tmp_path / "policy.pt2")
    expected = compute_returns(create_linear_module())
    for policy in (program, program.module(), Agent(path, trust_code=True)):
        assert compute_returns(policy) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(FeintError, match="trust_code"):
        compute_returns(path)


def test_normalization_applies_to_an_onnx_file(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    model = create_model(PPO, env, n_steps=32, batch_size=32, n_epochs=1).learn(32)
    model.policy.action_net.weight.data *= 100
    env.save(statistics := tmp_path / "statistics.pkl")
    actor = torch.nn.Sequential(model.policy.mlp_extractor.policy_net, model.policy.action_net)
    path = export_onnx(actor, (torch.zeros(1, 3),), tmp_path / "actor.onnx")
    expected, run = (
        evaluate_briefly(policy, method="mad") for policy in (model, Agent(path, normalization=statistics))
    )
    assert run.clean_returns == pytest.approx(expected.clean_returns, rel=1e-5)
    assert run.attacked_returns == pytest.approx(expected.attacked_returns, rel=1e-5)
    assert run.scale == pytest.approx(expected.scale)
    assert evaluate_briefly(path).clean_returns != pytest.approx(expected.clean_returns, rel=1e-5)
