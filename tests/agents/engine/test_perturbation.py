"""The perturbation bound on 8-bit observations."""

import numpy as np
import pytest

from feint import ObservationThreat, evaluate_agent, load_run
from feint.agents import Attacked
from tests.agents.toys import ImageEnv, LinearRewardEnv, apply_linear_policy


def score_first_pixels(frames):
    return frames[:, 0, 0, :3].astype(float)


@pytest.mark.parametrize("scale", [None, 255])
@pytest.mark.parametrize(
    ("eps", "expected_eps", "expected_levels"), [(0.0078, 2 / 255, 2), (0.005, 0.005, 1)]
)
def test_truncated_eps_is_applied_and_recorded_as_its_level(
    eps, expected_eps, expected_levels, scale, tmp_path
):
    threat = ObservationThreat(eps=eps, scale=scale)
    evaluate_agent(score_first_pixels, ImageEnv, threat, method="random", episodes=1, out=tmp_path)
    run = load_run(tmp_path)
    assert run.threat.eps == run.strongest_method.eps == expected_eps
    env = Attacked(ImageEnv, score_first_pixels, threat, "random")
    assert np.abs(env.reset(seed=0)[0].astype(int) - env.unwrapped.state).max() == expected_levels


def test_eps_on_float_observations_is_unchanged():
    threat = ObservationThreat(eps=0.0078)
    run = evaluate_agent(apply_linear_policy, LinearRewardEnv, threat, method="random", episodes=1)
    assert run.strongest_method.eps == 0.0078
