"""Sampling agents and exported policies, compared with the source module's deterministic actions."""

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.distributions import Bernoulli, Beta, Categorical

import feint
from feint.agents import Agent, Environment
from feint.agents.policies.loading import load_policy

OBSERVATIONS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
WEIGHTS = np.array([[0.5], [-1], [0.25]], np.float32)


class SamplingAgent(torch.nn.Module):
    def __init__(self, sample):
        super().__init__()
        self._sample = sample

    def get_action(self, observations):
        return self._sample(observations), None


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (lambda x: x + torch.randn_like(x), OBSERVATIONS),
        (lambda x: x + torch.randn(x.shape), OBSERVATIONS),
        (lambda x: Bernoulli(logits=x).sample(), OBSERVATIONS > 0),
        (lambda x: Beta(x.exp(), torch.ones_like(x)).sample(), 1 / (1 + np.exp(-OBSERVATIONS))),
    ],
)
def test_sampling_method_acts_deterministically(sample, expected):
    (actions,) = load_policy(Agent(SamplingAgent(sample))).network(OBSERVATIONS)
    np.testing.assert_allclose(actions, expected, rtol=1e-5)


class LstmAgent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 2, num_layers=2, bias=False)

    def get_action_and_value(self, x, lstm_state, done, action=None):
        keep = (1 - done).view(1, -1, 1)
        logits, lstm_state = self.lstm(x[None], (keep * lstm_state[0], keep * lstm_state[1]))
        return Categorical(logits=100 * logits[0]).sample(), logits[0], lstm_state


def test_lstm_state_is_carried_through_each_episode():
    torch.manual_seed(0)
    agent, env, expected_returns = LstmAgent(), gymnasium.make("CartPole-v1", max_episode_steps=60), []
    for seed in range(3):
        observation, state, is_done = env.reset(seed=seed)[0], (torch.zeros(2, 1, 2),) * 2, False
        expected_returns.append(0)
        while not is_done:
            _, logits, state = agent.get_action_and_value(
                torch.tensor(observation)[None], state, torch.zeros(1)
            )
            observation, reward, terminated, truncated, _ = env.step(logits.argmax().item())
            expected_returns[-1] += reward
            is_done = terminated or truncated

    threat = feint.ObservationThreat(eps=0.01, scale=1)
    run = feint.evaluate_agent(
        agent, Environment("CartPole-v1", max_steps=60), threat, method="obs-fgsm-wb", episodes=3
    )
    assert list(run.clean_returns) == expected_returns


def test_program_is_called_with_its_keywords_and_constants():
    class Actor(torch.nn.Module):
        def forward(self, obs, deterministic=False):
            return obs * 2 if deterministic else torch.randn_like(obs)

    program = torch.export.export(Actor(), (), {"obs": torch.zeros(1, 3), "deterministic": True})
    np.testing.assert_array_equal(load_policy(Agent(program)).network(OBSERVATIONS)[0], OBSERVATIONS * 2)


@pytest.mark.parametrize(("input_shape", "output_names"), [([3], ["mean"]), ([None, 3], ["value", "mean"])])
def test_onnx_policy_without_batch_axis_or_with_value_first(tmp_path, input_shape, output_names):
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["obs", "weights"], ["mean"]),
            helper.make_node("Neg", ["mean"], ["value"]),
        ],
        "policy",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names],
        [numpy_helper.from_array(WEIGHTS, "weights")],
    )
    path = tmp_path / "policy.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    policy = load_policy(Agent(path))
    assert policy.requirements.shapes == (3,)
    np.testing.assert_allclose(policy.network(OBSERVATIONS)[0], OBSERVATIONS @ WEIGHTS, rtol=1e-5)
