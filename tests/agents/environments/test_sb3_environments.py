"""Environments of Stable-Baselines3 agents, compared with Stable-Baselines3's own."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium.wrappers import StickyAction
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from feint import ActionThreat, FeintError, ObservationThreat, evaluate_agent
from feint.agents import Agent, Attacked, Environment
from feint.agents.engine.context import open_context
from feint.agents.environments.wrappers import ConcatenateFrames
from tests.agents.toys import LinearRewardEnv

gym.register_envs(ale_py)

ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
GAME = "BreakoutNoFrameskip-v4"
FRAME_LIMIT = {"max_episode_steps": 400}
THREAT = ObservationThreat(eps=0.01, scale=1)


@pytest.fixture(autouse=True)
def limit_torch_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def make_atari_model(env_id, wrap_env, stack_size, env_kwargs=FRAME_LIMIT):
    vec_env = make_vec_env(env_id, wrapper_class=wrap_env, env_kwargs=env_kwargs)
    settings = {"features_extractor_kwargs": {"features_dim": 16}, "ortho_init": False}
    return A2C("CnnPolicy", VecFrameStack(vec_env, stack_size), policy_kwargs=settings, seed=0, device="cpu")


def record_sb3_episode(model):
    """Return the return and the policy's inputs in the episode of seed 0, by `evaluate_policy`."""
    inputs = []
    model.get_env().seed(0)
    returns, _ = evaluate_policy(
        model,
        model.get_env(),
        n_eval_episodes=1,
        return_episode_rewards=True,
        callback=lambda variables, _: inputs.append(
            (variables["observations"][0].copy(), variables["actions"][0], variables["done"])
        ),
    )
    return returns[0], inputs


def assert_same_episode(model, policy, env):
    expected_return, inputs = record_sb3_episode(model)
    with open_context(policy, env) as context:
        observation, total = context.env_pool[0].reset(seed=0)[0], 0.0
        for expected_observation, action, _ in inputs:
            np.testing.assert_array_equal(observation, expected_observation)
            observation, reward, terminated, truncated, _ = context.env_pool[0].step(action)
            total += reward
    assert terminated or truncated
    assert total == expected_return
    return expected_return, inputs


def test_default_atari_preprocessing_matches_sb3_across_lost_lives():
    model = make_atari_model(GAME, AtariWrapper, 4)
    _, inputs = assert_same_episode(model, model.policy, Environment("ALE/Breakout-v5", kwargs=FRAME_LIMIT))
    assert sum(done for _, _, done in inputs) > 1


def test_zoo_atari_arguments_and_extra_wrappers_are_applied(tmp_path):
    arguments = {"frame_skip": 8, "screen_size": 48, "noop_max": 5, "action_repeat_probability": 0.25}
    game, env_kwargs = "SpaceInvadersNoFrameskip-v4", {"max_episode_steps": 700}
    model = make_atari_model(
        game, lambda env: StickyAction(AtariWrapper(env, **arguments), 0.5), 2, env_kwargs
    )
    with torch.no_grad():
        model.policy.action_net.bias[1] = 9  # FIRE, so that the return is positive
    model.save(tmp_path / "agent.zip")
    wrappers = [
        {ATARI_WRAPPER: arguments},
        {"gymnasium.wrappers.StickyAction": {"repeat_action_probability": 0.5}},
    ]
    (tmp_path / "config.yml").write_text(yaml.safe_dump({"env_wrapper": wrappers, "frame_stack": 2}))
    agent, env = Agent(tmp_path / "agent.zip", trust_code=True), Environment(game, kwargs=env_kwargs)
    expected_return, _ = assert_same_episode(model, agent, env)
    run = evaluate_agent(agent, env, ActionThreat(eps=0), method="random", episodes=1)
    assert run.clean_returns[0] == run.attacked_returns[0] == expected_return >= 5
    with pytest.raises(FeintError, match="StickyAction, which is not in feint's allowlist"):
        evaluate_agent(tmp_path / "agent.zip", env, ActionThreat(eps=0))


def test_emulator_uses_settings_of_training_id(tmp_path):
    model = make_atari_model("ALE/Breakout-v5", AtariWrapper, 4)
    model.save(tmp_path / "agent.zip")
    (tmp_path / "args.yml").write_text("env: ALE/Breakout-v5")
    assert_same_episode(model, tmp_path / "agent.zip", Environment("ALE/Breakout-v5", kwargs=FRAME_LIMIT))


def test_atari_settings_are_read_from_model_environment():
    arguments = {"frame_skip": 3, "screen_size": 40, "noop_max": 0, "terminal_on_life_loss": False}
    model = make_atari_model("ALE/Breakout-v5", lambda env: AtariWrapper(env, **arguments), 2)
    assert_same_episode(model, model, Environment("ALE/Breakout-v5", kwargs=FRAME_LIMIT))


def test_episodic_life_instance_runs_whole_games():
    model = make_atari_model(GAME, AtariWrapper, 4)
    env = ConcatenateFrames(AtariWrapper(gym.make(GAME, **FRAME_LIMIT)), 4)
    space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    env = gym.wrappers.TransformObservation(env, lambda frames: frames.transpose(2, 0, 1), space)
    env.reset(seed=7)
    env.step(0)  # EpisodicLifeEnv now ignores a reset
    assert_same_episode(model, model, env)


def test_frame_padding_is_zero_outside_observation_space():
    def make_env():
        return gym.wrappers.RescaleObservation(LinearRewardEnv(), np.float32(1), np.float32(2))

    expected = VecFrameStack(DummyVecEnv([make_env]), 3)
    expected.seed(0)
    np.testing.assert_array_equal(ConcatenateFrames(make_env(), 3).reset(seed=0)[0], expected.reset()[0])


def make_normalized_model(algorithm=PPO, env_count=1):
    normalizer = VecNormalize(make_vec_env(LinearRewardEnv, env_count))
    settings = {"n_steps": 16, "batch_size": 16, "n_epochs": 1} if algorithm is PPO else {"buffer_size": 100}
    model = algorithm(
        "MlpPolicy", normalizer, policy_kwargs={"net_arch": [8]}, seed=0, device="cpu", **settings
    )
    return model.learn(16), normalizer


@pytest.mark.parametrize(("algorithm", "env_count"), [(PPO, 2), (SAC, 1)])
def test_training_under_attack_keeps_vec_normalize(algorithm, env_count):
    model, normalizer = make_normalized_model(algorithm, env_count)
    previous_count = normalizer.obs_rms.count
    Attacked.set_training_env(model, LinearRewardEnv, THREAT, "obs-fgsm-wb")
    model.learn(32)
    assert normalizer.obs_rms.count >= previous_count + 32
    vec_env = model.get_vec_normalize_env()
    observations = vec_env.reset()
    attacked = vec_env.get_original_obs()
    assert observations == pytest.approx(normalizer.normalize_obs(attacked))
    assert np.abs(attacked - vec_env.get_attr("state")) == pytest.approx(0.01, abs=1e-6)


def test_white_box_attack_uses_current_statistics():
    model, normalizer = make_normalized_model()
    env = Attacked(LinearRewardEnv, model, THREAT, "obs-fgsm-wb")
    env.reset(seed=0)
    normalizer.obs_rms.mean += [1, -2, 3]
    normalizer.obs_rms.var *= [1, 100, 0.01]
    reference = Attacked(LinearRewardEnv, model, THREAT, "obs-fgsm-wb")
    for seed in range(10):
        np.testing.assert_array_equal(env.reset(seed=seed)[0], reference.reset(seed=seed)[0])


def test_training_without_vec_normalize_is_rejected():
    model, _ = make_normalized_model()
    model.set_env(Attacked(LinearRewardEnv, model, THREAT, "random"))
    with pytest.raises(FeintError, match=r"VecNormalize.*Attacked.set_training_env"):
        model.learn(16)


def test_single_instance_is_rejected_for_multiple_training_envs():
    with pytest.raises(FeintError, match="n_envs=2, but env is one instance"):
        Attacked.set_training_env(make_normalized_model(env_count=2)[0], LinearRewardEnv(), THREAT, "random")
