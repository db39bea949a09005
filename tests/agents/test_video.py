"""Video clips of the first evaluation episode."""

import os

import numpy as np
import pytest

import feint
from feint import ActionThreat, DynamicsThreat, evaluate_agent
from feint.agents import Environment, Parameter
from tests.agents.toys import CARTPOLE, make_cartpole


def create_rendering_env(failure_mode=None):
    """An environment that renders its last reward. The class is local, so the subprocess imports no test."""
    import gymnasium as gym

    class RewardRenderingEnv(gym.Env):
        observation_space = action_space = gym.spaces.Box(0, 100, (1,), np.float32)
        metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
        gain = 2.0

        def reset(self, *, seed=None, options=None):
            self.reward = 0
            return np.full(1, 50, np.float32), {}

        def step(self, action):
            self.reward = self.gain * float(action[0]) + (
                failure_mode == "drifts" and self.render_mode is not None
            )
            return np.full(1, 50, np.float32), self.reward, False, False, {}

        def render(self):
            if failure_mode == "aborts" and "RENDERER_FIXED" not in os.environ:
                os.kill(os.getpid(), 9)
            return np.full((300, 600, 3), round(self.reward), np.uint8)

    return Environment(RewardRenderingEnv, max_steps=200)


def test_clips_show_episode_under_perturbed_dynamics(tmp_path):
    threat = DynamicsThreat(eps=0.2, parameters=Parameter(name="gain"))
    evaluate_agent(np.copy, create_rendering_env(), threat, budget=1600, episodes=1, out=tmp_path)
    run = feint.load_run(tmp_path)
    assert (
        run.clips["clean"].shape == run.clips["attacked"].shape == (1 + 200 // run.clip_stride, 120, 240, 3)
    )
    assert (run.clips["clean"][1:] == 100).all()
    assert (run.clips["attacked"][1:] == 80).all()


def test_clips_are_recorded_only_with_output_directory(tmp_path):
    pytest.importorskip("pygame")
    call = {"threat": ActionThreat(eps=1), "method": "random", "episodes": 2}
    unstored_run, run = (
        evaluate_agent(CARTPOLE, make_cartpole(100), **call, out=out) for out in (None, tmp_path)
    )
    assert unstored_run.clips == {}
    assert run.attacked_returns.tolist() == unstored_run.attacked_returns.tolist()
    clean, attacked = run.clips["clean"], run.clips["attacked"]
    assert len(attacked) == 1 + run.strongest_method.outcome.lengths[0] < len(clean) == 60
    assert (clean[0] == attacked[0]).all()
    assert (clean[len(attacked) - 1] != attacked[-1]).any()


def test_renderer_crash_adds_note_and_resume_retries(tmp_path, monkeypatch):
    call = np.copy, create_rendering_env("aborts"), ActionThreat(eps=0.1)
    run = evaluate_agent(*call, method="random", episodes=1, out=tmp_path)
    assert run.complete
    assert run.clips == {}
    assert "the renderer crashed" in str(run)
    monkeypatch.setenv("RENDERER_FIXED", "1")
    run = evaluate_agent(*call, method="random", episodes=1, out=tmp_path)
    assert list(run.clips) == ["clean", "attacked"]
    assert "no clips" not in str(run)


def test_nondeterministic_replay_produces_no_clips(tmp_path):
    run = evaluate_agent(
        np.copy, create_rendering_env("drifts"), ActionThreat(eps=0.1), method="random", out=tmp_path
    )
    assert run.clips == {}
    assert "produced a different return" in str(run)
