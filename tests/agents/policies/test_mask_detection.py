"""An observation key named `mask` is an action mask only for an agent that is known to use masks."""

import gymnasium as gym
import numpy as np
import pytest

from feint import ObservationThreat, evaluate_agent
from feint.agents import Agent, Attacked
from tests.agents.toys import ImageEnv

MASK = np.float32([1, 0, 0])


def create_segmentation_env():
    space = gym.spaces.Dict(mask=gym.spaces.Box(0, 1, (3,)))
    return gym.wrappers.TransformObservation(ImageEnv(), lambda _: {"mask": MASK}, space)


def score_by_index(observations):
    return np.tile(np.arange(3.0), (len(observations["mask"]), 1))


@pytest.mark.parametrize(("action_masks", "expected_return"), [(None, 12), (True, 0)])
def test_key_named_mask_restricts_actions_only_on_request(action_masks, expected_return):
    agent, threat = Agent(score_by_index, action_masks=action_masks), ObservationThreat(eps=0)
    space = gym.spaces.Dict(mask=gym.spaces.Box(0, 1, (3,)), position=gym.spaces.Box(0, 255, (1,)))

    def create_env():
        return gym.wrappers.TransformObservation(
            create_segmentation_env(), lambda observation: observation | {"position": np.float32([1])}, space
        )

    run = evaluate_agent(agent, create_env, threat, method="random", episodes=1)
    assert run.clean_returns[0] == expected_return


def test_key_named_mask_is_perturbed_as_sensor_data():
    env = Attacked(create_segmentation_env, score_by_index, ObservationThreat(eps=0.25, scale=1), "random")
    assert max(np.abs(env.reset(seed=seed)[0]["mask"] - MASK).max() for seed in range(5)) == 0.25
