"""Actions with several discrete dimensions, and nested Dict observations."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO

from feint import ActionThreat, FeintError, ObservationThreat, evaluate_agent
from tests.agents.policies.helpers import compute_sb3_return, create_model, evaluate_briefly, export_onnx
from tests.agents.toys import LinearRewardEnv, apply_linear_policy, create_linear_module


class MultiDiscreteEnv(LinearRewardEnv):
    """The reward is ten times the first action dimension plus the second."""

    def __init__(self, action_space=None):
        super().__init__()
        self.action_space = action_space or gym.spaces.MultiDiscrete([2, 3])

    def step(self, action):
        assert self.action_space.contains(action.astype(self.action_space.dtype))
        self.steps += 1
        return self.observe(), float(10 * action[0] + action[1]), False, self.steps == self.length, {}


class MaskedMultiDiscreteEnv(MultiDiscreteEnv):
    def action_masks(self):
        return [True, False, False, True, False]

    def step(self, action):
        assert list(action) == [0, 1]
        return super().step(action)


@pytest.mark.parametrize("space", [gym.spaces.MultiDiscrete([2, 3]), gym.spaces.MultiBinary(2)])
def test_stable_baselines_agent_matches_its_own_predictions(space, tmp_path):
    model = create_model(PPO, MultiDiscreteEnv(space))
    model.save(tmp_path / "agent.zip")
    run = evaluate_briefly(
        tmp_path / "agent.zip", lambda: MultiDiscreteEnv(space), ["obs-fgsm-wb", "obs-fd-bb:delta=0.01"]
    )
    assert run.clean_returns[0] == compute_sb3_return(model)
    assert run.results[0].outcome.returns == run.results[1].outcome.returns


@pytest.mark.parametrize("output", [[2, 1], [0.0, 1.0, 0.0, 1.0, 2.0], [0.1, 0.9, 0.2, 0.3, 0.5]])
def test_actions_and_scores_are_decoded_and_attacked(output):
    space = gym.spaces.MultiDiscrete([2, 3], start=[1, -1])
    run = evaluate_agent(
        lambda batch: np.tile(output, (len(batch), 1)),
        lambda: MultiDiscreteEnv(space),
        ActionThreat(eps=1),
        budget=3000,
        episodes=1,
    )
    assert (run.clean_returns[0], run.attacked_returns[0]) == (210, 90)


def test_masks_apply_to_each_dimension():
    model = create_model(MaskablePPO, MaskedMultiDiscreteEnv())
    run = evaluate_agent(model, MaskedMultiDiscreteEnv, ActionThreat(eps=1), method="random", episodes=1)
    assert (run.clean_returns[0], run.attacked_returns[0]) == (10, 10)


def test_surrogate_trains_on_legal_actions_only():
    model, threat = create_model(MaskablePPO, MaskedMultiDiscreteEnv()), ObservationThreat(eps=0.1)
    run = evaluate_agent(model, MaskedMultiDiscreteEnv, threat, method="obs-fgsm-bb", budget=1100, episodes=1)
    assert run.attacked_returns[0] == 10


def test_too_many_joint_actions_are_refused():
    with pytest.raises(FeintError, match="10,000 joint actions"):
        evaluate_briefly(apply_linear_policy, lambda: MultiDiscreteEnv(gym.spaces.MultiDiscrete([100, 100])))


def make_nested_env():
    space = gym.spaces.Dict(
        gear=gym.spaces.Discrete(2), robot=gym.spaces.Dict(arm=LinearRewardEnv.observation_space)
    )
    return gym.wrappers.TransformObservation(
        LinearRewardEnv(), lambda row: {"gear": 1, "robot": {"arm": row}}, space
    )


class NestedPolicy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = create_linear_module()

    def forward(self, observations):
        return self.body(observations["robot"]["arm"]) * observations["gear"][:, None]


def test_nested_observations_match_flat_ones(tmp_path):
    path = export_onnx(
        create_linear_module(), (torch.zeros(1, 3),), tmp_path / "policy.onnx", names=["robot/arm"]
    )
    nested_threat = ObservationThreat(eps=0.1, scale={"gear": 1, "robot": {"arm": 2}})
    expected = evaluate_agent(
        apply_linear_policy, LinearRewardEnv, ObservationThreat(eps=0.2, scale=1), budget=3000, episodes=1
    )
    for policy in (NestedPolicy(), path, lambda batch: apply_linear_policy(batch["robot"]["arm"])):
        run = evaluate_agent(policy, make_nested_env, nested_threat, budget=3000, episodes=1)
        assert run.clean_returns == pytest.approx(expected.clean_returns, abs=1e-4)
        assert run.attacked_returns == pytest.approx(expected.clean_returns - 10 * 2 * 0.2 * 3.5, abs=1e-3)
