"""Finding, changing and restoring physical parameters."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv

from feint import DynamicsThreat, FeintError, evaluate_agent
from feint.agents import Attacked, Environment, Parameter
from feint.agents.environments.dynamics import Dynamics
from feint.agents.environments.parameters import list_known_parameters
from tests.agents.toys import CARTPOLE, LinearRewardEnv, make_cartpole

GAIN = Parameter(name="gain", unit="N")


def return_unit_action(observations):
    return np.ones((len(observations), 1))


def return_constant_torque(observations):
    return np.full((len(observations), 3), 0.3)


def record_trajectory(env):
    env.reset(seed=0)
    env.action_space.seed(0)
    steps = []
    while len(steps) < 60 and not (steps and steps[-1][2]):
        steps.append(env.step(env.action_space.sample()))
    return [step[0].tolist() for step in steps]


@pytest.mark.parametrize(
    "name",
    ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Hopper-v5"],
)
def test_builtin_parameters_change_physics_and_are_restored(name):
    env = gym.make(name)
    parameters, nominal = list_known_parameters(env.unwrapped), record_trajectory(env)
    dynamics = Dynamics(env, parameters, 0.5)
    assert parameters
    for perturbation, parameter in zip(-np.eye(len(parameters)), parameters, strict=True):
        with dynamics.clip_and_apply_perturbation(env, perturbation):
            assert record_trajectory(env) != nominal, parameter.name
        assert record_trajectory(env) == nominal


def test_mujoco_changes_are_reported_in_physical_units():
    env = Environment("Hopper-v5", max_steps=10)
    changes = evaluate_agent(
        return_constant_torque, env, DynamicsThreat(eps=0.1), budget=40, episodes=1
    ).strongest_method.changes
    assert {change["name"].partition("/")[0] for change in changes} == {
        "mass",
        "damping",
        "friction",
        "gravity",
    }
    (torso,) = (change for change in changes if change["name"] == "mass/torso")
    assert (torso["unit"], torso["from"]) == (
        "kg",
        gym.make("Hopper-v5").unwrapped.model.body("torso").mass[0],
    )
    assert max(abs(change["to"] / change["from"] - 1) for change in changes) <= 0.1 + 1e-12


@pytest.mark.parametrize("method", ["auto", "env-rand-bb", "env-search-bb"])
def test_searches_find_worst_value_of_declared_parameter(method):
    run = evaluate_agent(
        return_unit_action,
        LinearRewardEnv,
        DynamicsThreat(eps=0.1, parameters=GAIN),
        method=method,
        budget=800,
    )
    assert 18 <= run.attacked_returns.mean() < 18.4
    assert "gain: 2 to 1.8" in str(run.summary())


def test_goal_distance_is_minimized():
    def return_zero_torque(observations):
        return np.zeros((len(observations), 1))

    class FixedStartPendulum(PendulumEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=0)

    target = FixedStartPendulum(g=11.0)
    target.reset()
    goal = [target.step(np.zeros(1))[0] for _ in range(8)][-1]
    threat = DynamicsThreat(eps=0.2, parameters="gravity", goal=[None, None, goal[2]], horizon=8, scale=1)
    run = evaluate_agent(
        return_zero_torque, FixedStartPendulum, threat, method="env-rand-bb", budget=2000, episodes=2
    )
    assert run.strongest_method.changes[0]["to"] == pytest.approx(11, abs=0.1)
    assert run.strongest_method.outcome.mean_cost < 0.1 * run.clean.mean_cost


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_dynamics_are_restored_after_error(error):
    env = LinearRewardEnv()

    def fail_when_perturbed(observations):
        if env.gain != 2:
            raise error
        return return_unit_action(observations)

    with pytest.raises(error):
        evaluate_agent(fail_when_perturbed, env, DynamicsThreat(eps=0.1, parameters=GAIN))
    assert env.gain == 2


def test_wrapper_resamples_dynamics_at_reset_and_restores_at_close():
    env = Attacked(LinearRewardEnv(), return_unit_action, DynamicsThreat(eps=0.1, parameters=GAIN), "random")
    gains = {round(env.unwrapped.gain, 9) for seed in range(10) if env.reset(seed=seed)}
    env.close()
    assert gains == {1.8, 2.2}
    assert env.unwrapped.gain == 2


def test_perturbation_reverted_by_reset_is_rejected():
    class RevertingEnv(LinearRewardEnv):
        def reset(self, **arguments):
            self.gain = 2.0
            return super().reset(**arguments)

    with pytest.raises(FeintError, match="does not keep its new value"):
        evaluate_agent(return_unit_action, RevertingEnv, DynamicsThreat(eps=0.1, parameters=GAIN))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parameters": "mas"}, "known: mass/cart, mass/pole"),
        ({"parameters": Parameter(name="wind")}, "cannot read the parameter 'wind'"),
        ({"parameters": Parameter(name="drag", read=lambda _: 0, write=print)}, "give it a reference"),
        ({"goal": [1, 2]}, r"goal has shape \(2,\), but observations have shape \(4,\)"),
        ({"goal": [None] * 4}, "sets no coordinate"),
    ],
)
def test_invalid_threat_is_rejected_before_directory_is_created(settings, message, tmp_path):
    with pytest.raises(FeintError, match=message):
        evaluate_agent(CARTPOLE, make_cartpole(), DynamicsThreat(eps=0.1, **settings), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
