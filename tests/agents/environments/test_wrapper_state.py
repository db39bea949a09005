"""User-defined wrappers that keep running statistics."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd

from feint import ObservationThreat, evaluate_agent
from tests.agents.toys import LinearRewardEnv, apply_linear_policy


class RunningNormalization(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.statistics, self.log = RunningMeanStd(shape=(3,)), []

    def observation(self, observation):
        self.statistics.update(observation[None])
        self.log.append(observation)
        return ((observation - self.statistics.mean) / np.sqrt(self.statistics.var + 1e-8)).astype(np.float32)


class NormalizeObservation(RunningNormalization):
    """Has the name of Gymnasium's wrapper, but not its attributes."""


def evaluate_zero_eps(env):
    return evaluate_agent(
        apply_linear_policy, env, ObservationThreat(eps=0, scale=1), method="random", episodes=3
    )


@pytest.mark.parametrize("wrapper_class", [RunningNormalization, NormalizeObservation])
def test_zero_eps_reproduces_clean_episodes(wrapper_class):
    run = evaluate_zero_eps(lambda: wrapper_class(LinearRewardEnv()))
    assert run.strongest_method.outcome.rewards == run.control.rewards == run.clean.rewards
    assert any(wrapper_class.__name__ in note for note in run.notes)


def test_instance_matches_factory_and_keeps_its_statistics_and_log():
    env = RunningNormalization(LinearRewardEnv())
    statistics, log = env.statistics, env.log
    expected = evaluate_zero_eps(lambda: RunningNormalization(LinearRewardEnv())).clean_returns
    assert evaluate_zero_eps(env).attacked_returns == pytest.approx(expected, abs=1e-3)
    assert env.statistics is statistics
    assert statistics.count < 1
    assert len(log) >= 3 * 3 * 11
