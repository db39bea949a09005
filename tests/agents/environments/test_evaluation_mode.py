"""Evaluation in environments whose wrappers keep state between episodes or rescale rewards."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TransformObservation, TransformReward

from feint import ObservationThreat, evaluate_agent
from feint.agents import Attacked
from feint.agents.engine import evaluation
from feint.agents.evaluate import _open_worker_context, open_parallel_context

ZERO_THREAT = ObservationThreat(eps=0, scale=1)
MEAN, VARIANCE = np.float32([0.1, -0.2, 0.5]), np.float32([0.5, 0.4, 9])


@pytest.fixture(autouse=True)
def shorten_warmup(monkeypatch):
    monkeypatch.setattr(evaluation, "WARMUP_STEPS", 200)


def compute_torque(observations):
    return -observations[:, 2:]


def make_pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=20)


def make_cleanrl_env():
    env = TransformObservation(NormalizeObservation(make_pendulum()), lambda x: np.clip(x, -10, 10), None)
    return TransformReward(NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def make_fitted_env():
    env = make_cleanrl_env()
    statistics = env.get_wrapper_attr("obs_rms")
    statistics.mean, statistics.var = MEAN.copy(), VARIANCE.copy()
    return env


def compute_return(env, seed, mean=0, variance=1):
    observation, total, truncated = env.reset(seed=seed)[0], 0.0, False
    while not truncated:
        action = compute_torque((observation[None] - mean) / np.sqrt(variance))[0]
        observation, reward, _, truncated, _ = env.step(action)
        total += reward
    return total


def evaluate_returns(env, threat=ZERO_THREAT, **settings):
    return evaluate_agent(compute_torque, env, threat, method="random", episodes=3, **settings)


@pytest.mark.parametrize("make_env", [make_cleanrl_env, make_fitted_env])
@pytest.mark.parametrize("is_instance", [False, True])
def test_zero_eps_reproduces_clean_episodes(make_env, is_instance):
    run = evaluate_returns(make_env() if is_instance else make_env)
    assert run.strongest_method.outcome.rewards == run.control.rewards == run.clean.rewards
    summary = " ".join(str(run.summary()).split())
    assert "NormalizeObservation" in summary
    assert ("warm-up" in summary) == (make_env is make_cleanrl_env)


def test_fitted_statistics_are_frozen_and_returns_are_raw():
    expected = [compute_return(make_pendulum(), seed, MEAN, VARIANCE) for seed in range(3)]
    assert evaluate_returns(make_fitted_env).clean_returns == pytest.approx(expected, rel=1e-5)


def test_estimated_statistics_are_equal_across_envs_and_workers():
    with (
        open_parallel_context(compute_torque, make_cleanrl_env, None, 1) as context,
        _open_worker_context(compute_torque, make_cleanrl_env, None) as worker_context,
    ):
        first, *others = (
            env.get_wrapper_attr("obs_rms")
            for env in (context.env_pool[0], context.env_pool[2], worker_context.env_pool[1])
        )
    assert first.count > 200
    assert all((other.mean == first.mean).all() and (other.var == first.var).all() for other in others)


def test_reward_shaping_counts_toward_return():
    shaped = evaluate_returns(lambda: TransformReward(make_pendulum(), lambda reward: 2 * reward))
    assert shaped.clean_returns == pytest.approx(2 * evaluate_returns(make_pendulum).clean_returns)


def test_instance_is_unchanged_after_evaluation():
    env = make_cleanrl_env()
    description = str(env)
    evaluate_returns(env)
    assert str(env) == description
    assert env.get_wrapper_attr("obs_rms").count < 1
    assert env.env.env.env.update_running_mean


def test_attacked_keeps_training_behavior_of_wrappers():
    env = Attacked(make_cleanrl_env, compute_torque, ZERO_THREAT, "random")
    assert env.get_wrapper_attr("obs_rms").count < 1
    assert compute_return(env, 0) != pytest.approx(compute_return(make_pendulum(), 0), rel=0.1)
    assert env.get_wrapper_attr("obs_rms").count == pytest.approx(21, abs=0.01)


def test_replay_reproduces_stored_return(tmp_path):
    def make_env():
        env = make_cleanrl_env()
        env.unwrapped.metadata = {}  # no render modes, so no clips
        return env

    run = evaluate_returns(make_env, ObservationThreat(eps=0.3, scale=1), out=tmp_path)
    replay = Attacked.from_run(make_env, compute_torque, tmp_path)
    assert compute_return(replay, 1) == pytest.approx(run.attacked_returns[1])
