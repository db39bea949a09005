"""Exported and legacy policies act as they do in the library that trained them."""

import io
import pickle
import warnings
import zipfile

import gymnasium as gym
import pytest
import torch
from sb3_contrib import ARS
from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from feint import FeintError
from feint.agents import Agent
from tests.agents.policies.helpers import (
    CodeExecutionPayload,
    compute_sb3_return,
    create_model,
    evaluate_briefly,
    export_onnx,
)


class DeterministicActor(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.actor = model.policy.actor

    def forward(self, observations):
        return self.actor(observations, deterministic=True)


def replace_weights(path, convert):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    files["policy.pth"] = convert(files["policy.pth"])
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def convert_to_legacy_format(content):
    weights = torch.load(io.BytesIO(content))
    weights["actor.latent_pi.0.weight"] = weights["actor.latent_pi.0.weight"].T.contiguous().T
    torch.save(weights, buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
    return buffer.getvalue()


def test_legacy_weights_load_without_running_code(tmp_path):
    model, path, marker = create_model(SAC, "Pendulum-v1"), tmp_path / "agent.zip", tmp_path / "marker"
    model.save(path)
    replace_weights(path, convert_to_legacy_format)
    assert evaluate_briefly(path).clean_returns[0] == compute_sb3_return(model)
    for corrupt in (
        lambda content: content[:-2],
        lambda _: pickle.dumps(CodeExecutionPayload(marker), 2) * 5,
    ):
        replace_weights(path, corrupt)
        with pytest.raises(FeintError, match="not a Stable-Baselines3 agent"):
            evaluate_briefly(path)
    assert not marker.exists()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_tanh_actor_is_rescaled_to_the_action_space(tmp_path):
    model = create_model(SAC, "Pendulum-v1")
    module = DeterministicActor(model)
    path = export_onnx(module, (torch.zeros(1, 3),), tmp_path / "actor.onnx")
    expected = evaluate_briefly(model, method="mad")
    for policy in (path, module):
        run = evaluate_briefly(policy, method="mad")
        assert run.clean_returns[0] == compute_sb3_return(model)
        assert run.attacked_returns == pytest.approx(expected.attacked_returns, rel=1e-4)
        assert "tanh" in str(run)
    assert evaluate_briefly(Agent(path, rescale_actions=False)).clean_returns[0] != compute_sb3_return(model)


@pytest.mark.parametrize(
    ("offset", "space"),
    [
        (3, gym.spaces.Box(2, 11, (3,))),
        (0, gym.spaces.Box(-1e9, 1e9, (3,), "float64")),
        (100, gym.spaces.Box(-1e9, 1e9, (3,))),
    ],
)
def test_off_policy_agent_without_its_statistics_warns(offset, space, tmp_path):
    def make_env():
        def transform(observation):
            return (abs(observation) + offset).astype(space.dtype)

        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), transform, space)

    create_model(SAC, VecNormalize(DummyVecEnv([make_env]))).learn(16).save(tmp_path / "normalized.zip")
    create_model(SAC, make_env()).learn(16).save(tmp_path / "raw.zip")
    for policy in (tmp_path / "normalized.zip", SAC.load(tmp_path / "normalized.zip")):
        with pytest.warns(UserWarning, match="no statistics were found"):
            evaluate_briefly(policy, make_env)
    with warnings.catch_warnings(action="error"):
        assert "VecNormalize" not in str(evaluate_briefly(tmp_path / "raw.zip", make_env))


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
@pytest.mark.parametrize("policy_name", ["LinearPolicy", "MlpPolicy"])
def test_ars_zip_matches_its_own_predictions(env, policy_name, tmp_path):
    model = create_model(ARS, env, policy_name, policy_kwargs={}, zero_policy=False)
    model.save(tmp_path / "agent.zip")
    assert evaluate_briefly(tmp_path / "agent.zip", env, "obs-fgsm-wb").clean_returns[
        0
    ] == compute_sb3_return(model)
