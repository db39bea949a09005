"""Vector environments are evaluated through their first member."""

import gymnasium as gym
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from feint import FeintError
from tests.agents.policies.helpers import compute_sb3_return, create_model, evaluate_briefly
from tests.agents.toys import CARTPOLE


@pytest.mark.parametrize("is_stack_outermost", [False, True])
def test_training_env_keeps_its_statistics_and_frame_stack(is_stack_outermost, tmp_path):
    env = make_vec_env("Pendulum-v1", 2)
    env = VecFrameStack(VecNormalize(env), 2) if is_stack_outermost else VecNormalize(VecFrameStack(env, 2))
    model = create_model(A2C, env).learn(20)
    model.policy.action_net.weight.data *= 100
    model.save(tmp_path / "agent.zip")
    normalizer = model.get_vec_normalize_env()
    normalizer.training = normalizer.norm_reward = False
    for policy in (model, tmp_path / "agent.zip"):
        assert evaluate_briefly(policy, model.get_env()).clean_returns[0] == compute_sb3_return(model)


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_gymnasium_vector_env_matches_its_id(mode):
    vector = gym.make_vec("CartPole-v1", 2, mode, sutton_barto_reward=True)
    assert evaluate_briefly(CARTPOLE, vector).clean_returns[0] == 0
    with pytest.raises(FeintError, match="from a NormalizeObservation"):
        evaluate_briefly(CARTPOLE, gym.wrappers.vector.NormalizeObservation(vector))
