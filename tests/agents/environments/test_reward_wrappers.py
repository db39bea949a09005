"""Which reward wrappers count toward the return."""

import numpy as np
import pytest
from gymnasium.wrappers import NormalizeReward, RecordEpisodeStatistics, TransformReward
from stable_baselines3.common.atari_wrappers import NoopResetEnv
from stable_baselines3.common.monitor import Monitor

from feint import ActionThreat, evaluate_agent
from tests.agents.toys import ImageEnv


class NoopImageEnv(ImageEnv):
    """Every step has reward 1, and an episode has 6 steps."""

    def get_action_meanings(self):
        return ["NOOP"]

    def step(self, action):
        return super().step(1)


def compute_clean_return(create_env):
    def select_first_action(frames):
        return np.zeros(len(frames), int)

    return evaluate_agent(
        select_first_action, create_env, ActionThreat(eps=0), method="random", episodes=1
    ).clean_returns[0]


def add_bonus(env):
    return TransformReward(env, lambda reward: reward + 100)


@pytest.mark.parametrize("recorder_class", [RecordEpisodeStatistics, Monitor])
def test_reward_transform_above_episode_statistics_counts(recorder_class):
    assert compute_clean_return(lambda: add_bonus(recorder_class(NoopImageEnv()))) == 606


def test_reward_transform_above_noop_reset_counts_with_reset_reward():
    assert compute_clean_return(lambda: add_bonus(NoopResetEnv(NoopImageEnv(), noop_max=1))) == 1 + 505


def test_only_reward_scaling_is_bypassed():
    assert compute_clean_return(lambda: NormalizeReward(add_bonus(Monitor(NoopImageEnv())))) == 606
