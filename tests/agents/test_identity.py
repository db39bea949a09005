"""Resuming runs that were stored before wrappers had an evaluation mode."""

import pytest
from gymnasium.wrappers import NormalizeReward

from feint import FeintError, ObservationThreat, evaluate_agent, load_run
from feint.agents import evaluate
from feint.agents.environments import evaluation_mode
from tests.agents.toys import LinearRewardEnv, apply_linear_policy


def evaluate_into(directory, create_env):
    threat = ObservationThreat(eps=0, scale=1)
    return evaluate_agent(apply_linear_policy, create_env, threat, method="random", episodes=2, out=directory)


def store_legacy_run(directory, create_env):
    """Store a run as version 0.3.0 did: with scaled rewards, and without the marker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "check_evaluation_mode", lambda *_: None)
        patch.setattr(evaluation_mode, "list_wrappers", lambda *_: [])
        return evaluate_into(directory, create_env)


def create_scaled_env():
    return NormalizeReward(LinearRewardEnv())


def test_legacy_run_with_scaled_rewards_is_rejected_and_unchanged(tmp_path):
    legacy_run = store_legacy_run(tmp_path, create_scaled_env)
    with pytest.raises(FeintError, match="earlier version"):
        evaluate_into(tmp_path, create_scaled_env)
    assert str(load_run(tmp_path)) == str(legacy_run)


def test_legacy_run_without_such_wrappers_resumes(tmp_path):
    legacy_run = store_legacy_run(tmp_path, LinearRewardEnv)
    assert evaluate_into(tmp_path, LinearRewardEnv).clean == legacy_run.clean


def test_current_run_with_scaled_rewards_resumes(tmp_path):
    first_run = evaluate_into(tmp_path, create_scaled_env)
    assert evaluate_into(tmp_path, create_scaled_env).clean == first_run.clean
