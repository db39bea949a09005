"""The reported MuJoCo friction, compared with the contacts that the simulator generates."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest

from feint import FeintError
from feint.agents.environments.dynamics import Dynamics
from feint.agents.environments.friction import find_contact_friction
from feint.agents.environments.parameters import select_parameters

MODEL_XML = """<mujoco><worldbody>
<geom name="floor" type="plane" size="1 1 1" friction="0.7" {floor}/>
<geom type="sphere" size="0.1" pos="0 0 1" friction="5" contype="0" conaffinity="0"/>
<body name="ball" pos="0 0 0.09"><freejoint/><geom name="ball" size="0.1" friction="1.9" {ball}/></body>
</worldbody><contact>{contact}</contact></mujoco>"""
PAIR = '<pair geom1="floor" geom2="ball" friction="0.3 0.3"/>'


def measure_max_friction(env):
    env.reset(seed=0)
    coefficients = []
    for _ in range(30):
        env.step(np.zeros(env.action_space.shape))
        coefficients += [contact.friction[0] for contact in env.unwrapped.data.contact if contact.dim > 1]
    return max(coefficients)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("env_id", "expected"),
    [("Walker2d-v4", 1.9), ("Walker2d-v5", 1.9), ("Hopper-v5", 2.0), ("Ant-v5", 1.0), ("Humanoid-v5", 1.0)],
)
def test_reported_friction_matches_simulated_contacts(env_id, expected):
    env, perturbation = gym.make(env_id), np.array([-1.0])
    dynamics = Dynamics(env, select_parameters(env.unwrapped, ("friction",)), 0.5)
    (change,) = dynamics.describe_changes(perturbation)
    with dynamics.clip_and_apply_perturbation(env, perturbation):
        assert change["to"] == measure_max_friction(env) == expected / 2
    assert change["from"] == measure_max_friction(env) == expected


@pytest.mark.parametrize("env_id", ["Swimmer-v5", "Reacher-v5", "Pusher-v5", "InvertedPendulum-v5"])
def test_model_without_frictional_contacts_has_no_friction_parameter(env_id):
    with pytest.raises(FeintError, match="no known parameter matching 'friction'"):
        select_parameters(gym.make(env_id).unwrapped, ("friction",))


@pytest.mark.parametrize(
    ("floor", "ball", "contact", "expected"),
    [
        ("", "", "", [1.9]),
        ('priority="1"', "", "", [0.7]),
        ('condim="1"', "", "", [1.9]),
        ('condim="1" priority="1"', "", "", []),
        ("", 'contype="2" conaffinity="2"', "", []),
        ("", "", '<exclude body1="world" body2="ball"/>', []),
        ("", "", PAIR, [0.3]),
    ],
)
def test_contact_rules_match_simulator(floor, ball, contact, expected):
    model = mujoco.MjModel.from_xml_string(MODEL_XML.format(floor=floor, ball=ball, contact=contact))
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    get_friction = find_contact_friction(model)
    assert [
        active_contact.friction[0] for active_contact in data.contact if active_contact.dim > 1
    ] == expected
    assert (get_friction(model).tolist() if get_friction else []) == expected


def test_explicit_pair_friction_is_scaled():
    class MujocoEnv:
        model = mujoco.MjModel.from_xml_string(MODEL_XML.format(floor="", ball="", contact=PAIR))

    (friction,) = select_parameters(MujocoEnv(), ("friction",))
    friction.set_value(MujocoEnv, 2 * friction.get_value(MujocoEnv))
    assert MujocoEnv.model.pair_friction[0, :2].tolist() == [0.6, 0.6]
