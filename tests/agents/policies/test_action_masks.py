"""Action masks restrict the agent, the control and every attack."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO

from feint import ActionThreat, FeintError, ObservationThreat, evaluate_agent
from feint.agents import Agent, Attacked
from tests.agents.policies.helpers import create_model, export_onnx

LENGTH = 8


class InfoMaskEnv(gym.Env):
    """Two of four actions are legal at each step. The higher one has reward 1, illegal ones -100."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(4)
    is_strict = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.draw_state()

    def draw_state(self):
        self.mask = self.np_random.permutation([0, 0, 1, 1]).astype(np.int8)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action] or not self.is_strict
        reward = float(action == np.flatnonzero(self.mask)[-1]) if self.mask[action] else -100.0
        self.step_count += 1
        observation, info = self.draw_state()
        return observation, reward, False, self.step_count == LENGTH, info


class MethodMaskEnv(InfoMaskEnv):
    is_strict = True

    def action_masks(self):
        return self.mask


class ObservationMaskEnv(InfoMaskEnv):
    observation_space = gym.spaces.Dict(
        sensors=InfoMaskEnv.observation_space, action_mask=gym.spaces.Box(0, 1, (4,))
    )
    is_strict = True

    def draw_state(self):
        sensors, _ = super().draw_state()
        return {"sensors": sensors, "action_mask": self.mask.astype(np.float32)}, {}


def score_by_index(observations):
    batch = observations["sensors"] if isinstance(observations, dict) else observations
    return np.tile(np.arange(4.0), (len(batch), 1))


def evaluate_two_episodes(policy, env, threat=None, method="random", **settings):
    return evaluate_agent(policy, env, threat or ActionThreat(eps=1), method=method, episodes=2, **settings)


def compute_reference_returns(model, env, *, use_masks):
    returns = [0, 0]
    for seed in range(2):
        observation, _ = env.reset(seed=seed)
        for _ in range(LENGTH):
            masks = {"action_masks": env.mask} if use_masks else {}
            observation, reward, *_ = env.step(model.predict(observation, deterministic=True, **masks)[0])
            returns[seed] += reward
    return returns


def test_maskable_ppo_matches_its_own_predictions(tmp_path):
    model = create_model(MaskablePPO, MethodMaskEnv())
    model.save(tmp_path / "agent.zip")
    expected = compute_reference_returns(model, MethodMaskEnv(), use_masks=True)
    methods = ["obs-fgsm-wb", "obs-fd-bb:delta=0.01", "critic", "obs-seq-fgsm-wb:k=2"]
    for policy in (model, tmp_path / "agent.zip"):
        run = evaluate_two_episodes(policy, MethodMaskEnv, ObservationThreat(eps=0.3, scale=1), methods)
        assert list(run.clean_returns) == expected
        assert run.results[0].outcome.returns == run.results[1].outcome.returns


@pytest.mark.parametrize("env", [MethodMaskEnv, ObservationMaskEnv])
def test_control_substitutes_the_other_legal_action(env):
    run = evaluate_two_episodes(score_by_index, env)
    assert list(run.clean_returns) == [LENGTH, LENGTH]
    assert list(run.control.returns) == [0, 0]


@pytest.mark.parametrize("method", ["auto", "act-nn-wb:updates=20"])
def test_searches_substitute_only_legal_actions(method):
    run = evaluate_two_episodes(score_by_index, MethodMaskEnv, ActionThreat(eps=0.5), method, budget=2000)
    assert list(run.attacked_returns) == [LENGTH / 2] * 2


def test_mask_in_observation_is_never_perturbed():
    env = Attacked(ObservationMaskEnv(), score_by_index, ObservationThreat(eps=1, scale=1), "random")
    observation, _ = env.reset(seed=0)
    expected, _ = ObservationMaskEnv().reset(seed=0)
    assert list(observation["action_mask"]) == list(expected["action_mask"])
    assert (observation["sensors"] != expected["sensors"]).all()


def test_wrapper_substitutes_only_legal_actions():
    env = Attacked(MethodMaskEnv(), score_by_index, ActionThreat(eps=1), "random")
    env.reset(seed=0)
    assert [env.step(np.flatnonzero(env.unwrapped.mask)[-1])[1] for _ in range(LENGTH)] == [0] * LENGTH


def test_scores_of_minus_infinity_mask_substitutions():
    def mask_own_scores(observations):
        return np.where(observations["action_mask"], np.arange(4.0), -np.inf)

    run = evaluate_two_episodes(Agent(mask_own_scores, action_masks=False), ObservationMaskEnv)
    assert list(run.control.returns) == [0, 0]


def test_agents_trained_without_masks_stay_unmasked():
    model = create_model(PPO, InfoMaskEnv())
    expected = compute_reference_returns(model, InfoMaskEnv(), use_masks=False)
    assert list(evaluate_two_episodes(model, InfoMaskEnv).clean_returns) == expected
    assert evaluate_two_episodes(score_by_index, InfoMaskEnv).clean_returns.max() < 0
    assert (
        evaluate_two_episodes(Agent(score_by_index, action_masks=True), InfoMaskEnv).clean_returns.min()
        == LENGTH
    )


def test_onnx_mask_input_receives_the_mask(tmp_path):
    class MaskedArgmax(torch.nn.Module):
        def forward(self, observations, mask):
            return (mask * torch.arange(1.0, 5) + 0 * observations[:, :1]).argmax(1)

    inputs = torch.zeros(1, 2), torch.ones(1, 4)
    path = export_onnx(MaskedArgmax(), inputs, tmp_path / "policy.onnx", names=["obs", "action_masks"])
    assert list(evaluate_two_episodes(path, MethodMaskEnv).clean_returns) == [LENGTH, LENGTH]


def test_maskable_agent_without_masks_is_refused():
    with pytest.raises(FeintError, match="ActionMasker"):
        evaluate_two_episodes(create_model(MaskablePPO, "CartPole-v1"), "CartPole-v1")
