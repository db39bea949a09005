"""Loading policies from Stable-Baselines3, RL Zoo directories, ONNX files, modules and functions."""

import base64
import codecs
import json
import pickle
import sys
import types
import zipfile

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
from sb3_contrib import QRDQN, TQC, RecurrentPPO
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from feint import ActionThreat, FeintError, ObservationThreat, evaluate_agent
from feint.agents import Agent, Attacked, Environment
from feint.agents.engine.context import open_context
from feint.core.onnx_runtime import open_onnx
from tests.agents.policies.helpers import (
    STEPS,
    THREAT,
    CodeExecutionPayload,
    compute_sb3_return,
    create_model,
    evaluate_briefly,
    export_onnx,
)
from tests.agents.toys import CARTPOLE, ImageEnv, LinearRewardEnv, apply_linear_policy, create_image_module


def replace_zip_entries(path, **entries):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    pickled = {key: {":serialized:": base64.b64encode(value).decode()} for key, value in entries.items()}
    files["data"] = json.dumps(json.loads(files["data"]) | pickled)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


@pytest.fixture
def normalized_model(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    model = create_model(PPO, env, n_steps=32, batch_size=32, n_epochs=1).learn(32)
    model.policy.action_net.weight.data *= 100
    model.save(tmp_path / "agent.zip")
    env.save(tmp_path / "vecnormalize.pkl")
    env.training = env.norm_reward = False
    return model


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, A2C, PPO, RecurrentPPO, DDPG, TD3, SAC, TQC])
def test_sb3_objects_and_zips_match_sb3_returns(algorithm, tmp_path):
    env = "CartPole-v1" if algorithm in (DQN, QRDQN, A2C) else "Pendulum-v1"
    model = create_model(algorithm, env, "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy")
    model.save(tmp_path / "agent")
    for policy in (model, tmp_path / "agent"):
        run = evaluate_briefly(policy, env, ["obs-fgsm-wb", "obs-fd-bb:delta=0.01"])
        assert run.clean_returns[0] == compute_sb3_return(model)
        assert run.results[0].outcome.returns == pytest.approx(run.results[1].outcome.returns, rel=1e-2)


def test_normalization_is_loaded_frozen_and_sets_scale(normalized_model, tmp_path):
    statistics = normalized_model.get_env().obs_rms
    count = statistics.count
    for policy in (normalized_model, tmp_path / "agent.zip"):
        run = evaluate_briefly(policy)
        assert run.clean_returns[0] == compute_sb3_return(normalized_model)
        assert "the agent's stored standard deviations" in str(run)
    assert statistics.count == count
    assert evaluate_briefly(Agent(tmp_path / "agent.zip", normalization=False)).clean_returns[
        0
    ] != compute_sb3_return(normalized_model)


def test_missing_statistics_warn_or_raise(normalized_model, tmp_path):
    (tmp_path / "vecnormalize.pkl").unlink()
    with pytest.warns(UserWarning, match="no statistics were found"):
        assert "no statistics were found" in str(evaluate_briefly(tmp_path / "agent.zip"))
    (tmp_path / "config.yml").write_text("normalize: true\n")
    with pytest.raises(FeintError, match="trained with VecNormalize"):
        evaluate_briefly(tmp_path / "agent.zip")


def test_checkpoint_uses_its_own_statistics(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    create_model(A2C, env).learn(10, CheckpointCallback(5, tmp_path, save_vecnormalize=True))
    assert "rl_model_vecnormalize_5_steps.pkl" in str(evaluate_briefly(tmp_path / "rl_model_5_steps.zip"))


def test_onnx_file_without_declared_shapes_loads(tmp_path):
    model = onnx.load(CARTPOLE)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, tmp_path / "bare.onnx")
    runs = [evaluate_briefly(policy, "CartPole-v1") for policy in (CARTPOLE, tmp_path / "bare.onnx")]
    assert runs[0].strongest_method.outcome.changed == runs[1].strongest_method.outcome.changed
    assert runs[1].clean_returns == STEPS


def test_legacy_gym_zip_loads_without_gym_or_schedules(tmp_path, monkeypatch):
    model = create_model(PPO, "Pendulum-v1")
    model.save(tmp_path / "agent.zip")
    with monkeypatch.context() as patch:
        old = types.ModuleType("oldgym")
        old.Box = type("Box", (), {"__module__": "oldgym"})
        patch.setitem(sys.modules, "oldgym", old)
        box, space = old.Box(), model.observation_space
        vars(box).update(low=space.low, high=space.high, dtype=space.dtype, shape=space.shape)
        replace_zip_entries(
            tmp_path / "agent.zip", observation_space=pickle.dumps(box), lr_schedule=b"another Python's code"
        )
    assert evaluate_briefly(tmp_path / "agent.zip").clean_returns[0] == compute_sb3_return(model)


def test_incompatible_zip_error_names_both_versions(tmp_path):
    create_model(PPO, "Pendulum-v1").save(tmp_path / "agent.zip")
    replace_zip_entries(tmp_path / "agent.zip", policy_kwargs=pickle.dumps({"retired_setting": 1}))
    with pytest.raises(FeintError, match=r"saved by Stable-Baselines3 2.*, with version 2"):
        evaluate_briefly(tmp_path / "agent.zip")


def test_loading_executes_no_pickled_or_yaml_code(normalized_model, tmp_path):
    marker, path = tmp_path / "ran", tmp_path / "agent.zip"
    (tmp_path / "config.yml").write_text(
        f"normalize: \"open('{marker}', 'w')\"\nseed: !!python/object/apply:os.mkdir ['{marker}']\n"
    )
    replace_zip_entries(path, lr_schedule=pickle.dumps(CodeExecutionPayload(marker)))
    assert evaluate_briefly(path).clean_returns[0] == compute_sb3_return(normalized_model)
    (tmp_path / "vecnormalize.pkl").write_bytes(pickle.dumps(CodeExecutionPayload(marker)))
    with pytest.raises(FeintError, match="cannot read VecNormalize"):
        evaluate_briefly(path)
    replace_zip_entries(path, policy_class=pickle.dumps(CodeExecutionPayload(marker)))
    with pytest.raises(FeintError, match="trust_code"):
        evaluate_briefly(path)
    assert not marker.exists()


def test_custom_class_loads_with_trust_code(tmp_path):
    class SoftsignActivation(torch.nn.Module):
        def forward(self, x):
            return x / (1 + x.abs())

    model = create_model(PPO, "Pendulum-v1", policy_kwargs={"activation_fn": SoftsignActivation})
    model.save(tmp_path / "agent.zip")
    with pytest.raises(FeintError, match="trust_code"):
        evaluate_briefly(tmp_path / "agent.zip")
    assert evaluate_briefly(Agent(tmp_path / "agent.zip", trust_code=True)).clean_returns[
        0
    ] == compute_sb3_return(model)


ZOO_CONFIG = """!!python/object/apply:collections.OrderedDict
- - - env_wrapper
    - sb3_contrib.common.wrappers.TimeFeatureWrapper
  - - frame_stack
    - 2
  - - policy
    - MlpPolicy
"""


@pytest.mark.parametrize(
    "config",
    [
        ZOO_CONFIG.encode(),
        codecs.BOM_UTF8 + ZOO_CONFIG.replace("\n", "\r\n").encode(),
        ZOO_CONFIG.encode("utf-16"),
    ],
)
def test_zoo_wrappers_are_applied(config, tmp_path):
    model = create_model(
        SAC, VecFrameStack(DummyVecEnv([lambda: TimeFeatureWrapper(gym.make("Pendulum-v1"))]), 2)
    )
    model.save(tmp_path / "Pendulum-v1.zip")
    (tmp_path / "Pendulum-v1").mkdir()
    (tmp_path / "Pendulum-v1" / "config.yml").write_bytes(config)
    assert evaluate_briefly(tmp_path / "Pendulum-v1.zip").clean_returns[0] == compute_sb3_return(model)


ZOO_ARGUMENTS = {
    "args.yml": "!!python/object/apply:collections.OrderedDict\n- - [env_kwargs, {g: 3}]\n",
    "env_kwargs.yml": "{g: 3, render_mode: human}",
    "config.yml": "env_kwargs: {g: 3}",
}


@pytest.mark.parametrize("name", ZOO_ARGUMENTS)
def test_zoo_env_arguments_apply_unless_overridden(name, tmp_path):
    model, path = create_model(PPO, gym.make("Pendulum-v1", g=3)), tmp_path / "agent.zip"
    model.save(path)
    (tmp_path / "env_kwargs.yml").touch()
    default_return = evaluate_briefly(path).clean_returns[0]
    (tmp_path / name).write_text(ZOO_ARGUMENTS[name])
    run = evaluate_briefly(path)
    assert run.clean_returns[0] == compute_sb3_return(model) != default_return
    assert f"with g from {name}" in " ".join(str(run).split())
    assert evaluate_briefly(path, g=10).clean_returns[0] == default_return
    assert "must do the same" in " ".join(
        str(evaluate_briefly(path, lambda: gym.make("Pendulum-v1"))).split()
    )


def test_invalid_env_arguments_are_rejected(tmp_path):
    path, marker = tmp_path / "agent.zip", tmp_path / "ran"
    create_model(PPO, "Pendulum-v1").save(path)
    for arguments, message in (
        ("{wind: 1}", "with wind from args.yml"),
        ("dict(g=3)", "not a mapping"),
        (f"{{g: [!!python/object/apply:os.mkdir ['{marker}']]}}", "g to a Python object"),
        ("{g: moon.xml}", "g to a string"),
    ):
        (tmp_path / "args.yml").write_text(f"env_kwargs: {arguments}")
        with pytest.raises(FeintError, match=message):
            evaluate_briefly(path)
    evaluate_briefly(path, g=10)
    with open_context(Agent(path, trust_code=True), "Pendulum-v1") as context:
        assert context.env_pool[0].unwrapped.g == "moon.xml"
    assert not marker.exists()


def test_unknown_wrapper_is_not_imported(tmp_path):
    create_model(PPO, "Pendulum-v1").save(tmp_path / "agent.zip")
    (tmp_path / "config.yml").write_text("env_wrapper: my_lab.Wrapper\n")
    with pytest.raises(FeintError, match=r"my_lab.Wrapper, which is not in feint's allowlist"):
        evaluate_briefly(tmp_path / "agent.zip")


def create_dict_env():
    space = gym.spaces.Dict({"sensors": LinearRewardEnv.observation_space, "gear": gym.spaces.Discrete(3)})
    return gym.wrappers.TransformObservation(
        LinearRewardEnv(STEPS), lambda observation: {"sensors": observation, "gear": 1}, space
    )


def test_categorical_dict_observations_are_not_perturbed(tmp_path):
    model = create_model(SAC, create_dict_env(), "MultiInputPolicy")
    model.save(tmp_path / "agent.zip")
    assert evaluate_briefly(tmp_path / "agent.zip", create_dict_env, "obs-fgsm-wb").clean_returns[
        0
    ] == compute_sb3_return(model)
    env = Attacked(
        create_dict_env(),
        lambda observation: apply_linear_policy(observation["sensors"]),
        ObservationThreat(eps=2, scale=1),
        "obs-fd-bb",
    )
    observation = env.reset(seed=0)[0]
    assert observation["gear"] == 1
    assert np.abs(observation["sensors"] - env.unwrapped.state) == pytest.approx(2)


def test_queries_do_not_advance_recurrent_state():
    def count_steps(observations, steps):
        return steps + 1e-3 * apply_linear_policy(observations), steps + 1

    agent = Agent(count_steps, initial_state=np.zeros(1))
    run = evaluate_agent(
        agent, LinearRewardEnv, THREAT, method=["obs-fd-bb", "obs-seq-sfd-bb:k=3"], episodes=20
    )
    for outcome in (run.clean, *(result.outcome for result in run.results)):
        assert outcome.returns == pytest.approx([2 * sum(range(10))] * 20, abs=0.1)


class RecurrentModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(4, 1)

    def forward(self, observations, state):
        state = self.cell(torch.cat([observations, state], 1)).tanh()
        return 2 * state, state


@pytest.mark.parametrize("is_batched", [True, False])
def test_recurrent_onnx_file_matches_its_module(is_batched, tmp_path):
    module = RecurrentModule()
    path = export_onnx(
        module, (torch.zeros(1, 3), torch.zeros(1, 1)), tmp_path / "a.onnx", is_batched=is_batched
    )
    first, second = (
        evaluate_agent(policy, LinearRewardEnv, THREAT, method="obs-fgsm-wb", episodes=3).attacked_returns
        for policy in (path, Agent(module, initial_state=np.zeros(1, np.float32)))
    )
    assert first == pytest.approx(second, abs=1e-4)


def test_onnx_inputs_match_dict_keys_and_output_is_selectable(tmp_path):
    class TwoHeads(torch.nn.Module):
        def forward(self, sensors, gear):
            return sensors[:, :1], sensors[:, :1] + gear[:, None]

    inputs = torch.zeros(1, 3), torch.zeros(1)
    path = export_onnx(TwoHeads(), inputs, tmp_path / "a.onnx", names=["sensors", "gear"])
    second = open_onnx(path).get_outputs()[1].name
    plain, geared = (
        evaluate_briefly(Agent(path, output=name), create_dict_env, "obs-fd-bb") for name in (None, second)
    )
    assert geared.clean_returns - plain.clean_returns == pytest.approx(2 * STEPS)


def test_convolutional_onnx_gradient_matches_its_module(tmp_path):
    path = export_onnx(create_image_module(), (torch.zeros(1, 2, 36, 36),), tmp_path / "a.onnx")
    gradients = []
    for policy in (path, create_image_module()):
        with open_context(policy, ImageEnv) as context:
            gradients.append(
                context.policy.white_box.compute_gradient(
                    context.policy.example_observation, (), np.array([[1, -2, 0.5]])
                )
            )
    assert np.abs(gradients[0]).max() > 0
    assert gradients[0] == pytest.approx(gradients[1], abs=1e-6)


@pytest.mark.parametrize("shape", [(4, 84, 84), (84, 84, 4)])
def test_atari_preprocessing_is_inferred_from_input_shape(shape, tmp_path):
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4 * 84 * 84, 6))
    path = export_onnx(module, (torch.zeros(1, *shape),), tmp_path / "a.onnx")
    with open_context(path, "ALE/Pong-v5") as context:
        assert context.policy.layout.shapes == shape
        assert context.env_pool[0].unwrapped.ale.getFloat("repeat_action_probability") == 0
    with pytest.raises(FeintError, match=r"84, .*gives \(210, 160, 3\).*AtariPreprocessing and FrameStack"):
        evaluate_agent(path, lambda: gym.make("ALE/Pong-v5"), THREAT)


def test_sb3_atari_agent_gets_fire_on_reset():
    model = create_model(A2C, ImageEnv((4, 84, 84)), "MlpPolicy")
    model.policy.action_space = gym.spaces.Discrete(4)
    model.policy.action_net = torch.nn.Linear(8, 4)
    model.policy.action_net.bias.data = torch.tensor([99.0, 0, 0, 0])  # it never presses FIRE
    env = Environment("ALE/Breakout-v5", max_steps=1000)
    assert evaluate_agent(model, env, ActionThreat(eps=0), method="random", episodes=1).clean.steps < 1000


def test_attacked_wrapper_follows_model_training():
    model = create_model(PPO, "CartPole-v1", n_steps=32, batch_size=32, n_epochs=1)
    env = Attacked(gym.make("CartPole-v1"), model, ObservationThreat(eps=0.01, scale=1), "obs-fgsm-wb")
    model.set_env(env)
    model.learn(64)
    with torch.no_grad():
        model.policy.action_net.bias[:] = torch.tensor([9, 0])
        before = env.reset(seed=0)[0] - env.unwrapped.state
        model.policy.action_net.weight *= -1
    assert env.reset(seed=0)[0] - env.unwrapped.state == pytest.approx(-before, abs=1e-6)
    assert np.abs(before) == pytest.approx(0.01, abs=1e-6)


def test_probabilities_are_used_as_scores():
    def compute_probabilities(observations):
        with open_context(CARTPOLE, "CartPole-v1") as context:
            return torch.tensor(context.policy(observations).scores).softmax(1).numpy()

    first, second = (
        evaluate_briefly(policy, "CartPole-v1", "obs-fd-bb").strongest_method
        for policy in (compute_probabilities, CARTPOLE)
    )
    assert first.outcome.changed == second.outcome.changed > 0


def test_zoo_config_strings_are_not_misparsed(tmp_path):
    create_model(PPO, "Pendulum-v1").save(tmp_path / "agent.zip")
    (tmp_path / "config.yml").write_text("normalize: 'False'\n")
    evaluate_briefly(tmp_path / "agent.zip")
    wrapper = "gymnasium.wrappers.RescaleAction: {min_action: '-1', max_action: '1'}"
    (tmp_path / "config.yml").write_text(f"env_wrapper:\n- {wrapper}\n")
    with pytest.raises(FeintError, match="'min_action': '-1'"):
        evaluate_briefly(tmp_path / "agent.zip")


def test_critic_method_lowers_ppo_state_value():
    model = create_model(PPO, "Pendulum-v1")
    env = Attacked("Pendulum-v1", model, ObservationThreat(eps=0.01, scale=1), "critic")
    observation, true_observation = env.reset(seed=0)[0], gym.make("Pendulum-v1").reset(seed=0)[0]
    attacked, clean = model.policy.predict_values(torch.tensor(np.stack([observation, true_observation])))
    assert attacked < clean
