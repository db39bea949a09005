"""`TorcsEnv` against the real simulator."""

import json
import os
import signal
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import feint
from feint.agents import Environment
from feint.agents.environments.torcs import ENV_ID, OFF_ROAD, SENSORS, TorcsEnv
from feint.agents.environments.torcs.process import SimulatorError
from feint.agents.environments.torcs.simulator import is_built
from feint.cli.main import main
from feint.core.errors import FeintError

if not is_built():
    pytest.skip("needs TORCS: run .ci/torcs, or torcs/build first", allow_module_level=True)

DRIVER = str(files("feint.demo") / "driver.onnx")
EDGE, POSITION, HEADING, SPEED, SIDE_SPEED = range(5)
RIGHT, AHEAD, LEFT = (list(SENSORS).index(f"range {ray}") for ray in (0, 9, 18))
LAP_LENGTH = 2057.56  # of g-track-1, in meters
TRACK_WIDTH = 15
STRAIGHT = {"distance": 10, "position": 0}


@pytest.fixture
def env():
    with closing(TorcsEnv(continuous=True)) as env:
        yield env


def follow_center_line(sensors):
    return [
        -1.5 * sensors[HEADING] - 0.3 * sensors[POSITION],
        np.clip(0.3 * (20 - sensors[SPEED]), -0.5, 0.5),
    ]


def roll_out_episode(env, steps, policy=follow_center_line, **start):
    """Return the observations, the return and the last info."""
    observations, total = [env.reset(**start)[0]], 0
    for _ in range(steps):
        sensors, reward, terminated, _, info = env.step(policy(observations[-1]))
        observations, total = [*observations, sensors], total + reward
        if terminated:
            break
    return np.array(observations), total, info


def list_child_pids():
    return set(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("continuous", [False, True])
def test_env_passes_gymnasium_checks(continuous):
    with gym.make(ENV_ID, continuous=continuous) as env:
        check_env(env.unwrapped)


def test_episode_depends_only_on_its_seed(env):
    first = roll_out_episode(env, 100, seed=1)[0]
    nominal = env.friction, env.roughness, env.mass
    env.friction, env.roughness, env.mass = 0.5, 0.05, 2000
    assert roll_out_episode(env, 100, lambda _: [0.3, 1], seed=2)[2]["laps"] < 0.1
    env.friction, env.roughness, env.mass = nominal
    assert np.array_equal(first, roll_out_episode(env, 100, seed=1)[0])
    assert not np.array_equal(first[0], env.reset(seed=2)[0])


def test_return_is_distance_driven_across_start_line(env):
    observations, total, info = roll_out_episode(env, 300, options={"distance": LAP_LENGTH - 100})
    assert total == pytest.approx(0.1 * observations[:, SPEED].sum(), rel=0.02)
    assert total > 400
    assert info["laps"] == pytest.approx(total / LAP_LENGTH, rel=1e-4)


def test_sensors_match_geometry_of_straight(env):
    sensors = env.reset(options=STRAIGHT | {"position": 0.6})[0]
    expected = [0.2 * TRACK_WIDTH, 0.6, 0, 0, 0.8 * TRACK_WIDTH, 0.2 * TRACK_WIDTH]
    assert sensors[[EDGE, POSITION, HEADING, SPEED, RIGHT, LEFT]] == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("track", ["g-track-1", "e-track-1"])
def test_side_ranges_match_simulator_position(track):
    with closing(TorcsEnv(track)) as env:
        for seed in range(100):
            sensors = env.reset(seed=seed)[0]
            assert min(sensors[[LEFT, RIGHT]]) == pytest.approx(sensors[EDGE], abs=0.05)
            assert sensors[LEFT] + sensors[RIGHT] == pytest.approx(TRACK_WIDTH, abs=0.05)


def test_front_range_predicts_road_exit(env):
    observations, _, info = roll_out_episode(
        env, 300, lambda _: [0, 0.3], options={"distance": 380, "position": 0}
    )
    assert info["off_road"]
    assert observations[-1, EDGE] == 0
    assert observations[0, AHEAD] == pytest.approx(0.1 * observations[:, SPEED].sum(), abs=3)


def test_parameters_have_their_physical_effect(env):
    def measure_speed(pedal, **changes):
        with closing(TorcsEnv(continuous=True, **changes)) as changed:
            return roll_out_episode(changed, 30, lambda _: [0, pedal], options=STRAIGHT)[0][-1, SPEED]

    assert measure_speed(0.3, mass=2 * env.mass) < 0.65 * measure_speed(0.3)
    assert 0 < measure_speed(1, friction=0.1) < 3 * 9.81 * 0.1 * 1.6  # three seconds at the tyres' best grip
    assert measure_speed(1) > 15


@pytest.mark.parametrize("track", ["g-track-1", "g-track-2"])  # the second has no bumps of its own
def test_roughness_increases_lateral_vibration(track):
    def measure_vibration(roughness):
        with closing(TorcsEnv(track, continuous=True, roughness=roughness)) as env:
            observations = roll_out_episode(
                env, 50, lambda _: [0, 0.3], options=STRAIGHT | {"position": 0.03}
            )[0]
        return np.diff(observations[20:, SIDE_SPEED], 2).std()

    assert measure_vibration(0.03) > 3 * measure_vibration(0)


def test_invalid_values_are_rejected(env):
    with pytest.raises(gym.error.ResetNeeded):
        env.step([0, 0])
    for options in ({"position": 2}, {"distance": -1}, {"speed": 1}):
        with pytest.raises(FeintError, match=next(iter(options))):
            env.reset(options=options)
    env.reset()
    for action in ([0, np.nan], 1):
        with pytest.raises(FeintError, match="must be in Box"):
            env.step(action)
    env.mass = 0
    with pytest.raises(FeintError, match="mass is 0"):
        env.reset()


@pytest.mark.parametrize(
    ("signal_number", "message"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "did not respond")]
)
def test_reset_restarts_simulator_after_crash_or_timeout(env, signal_number, message):
    before, process = roll_out_episode(env, 5, seed=0)[0], env.simulator.process
    process.timeout = 0.3
    os.kill(process.pid, signal_number)
    with pytest.raises(SimulatorError, match=message):
        roll_out_episode(env, 5)
    assert str(process.pid) not in list_child_pids()
    assert np.array_equal(before, roll_out_episode(env, 5, seed=0)[0])


def test_crash_aborts_evaluation_and_leaves_no_process():
    before, calls = list_child_pids(), []

    def act_then_kill_simulator(sensors):
        calls.append(len(sensors))
        if calls.count(3) == 5:
            os.kill(int(min(list_child_pids() - before)), signal.SIGKILL)
        return np.full(len(sensors), 7)

    with pytest.raises(SimulatorError):
        feint.evaluate_agent(
            act_then_kill_simulator, ENV_ID, feint.ActionThreat(eps=0.1), episodes=3, method="random"
        )
    assert list_child_pids() == before


def test_friction_attack_sends_driver_off_road():
    threat = feint.DynamicsThreat(eps=0.3, goal=OFF_ROAD, scale=1)
    env = Environment(ENV_ID, max_steps=600)
    run = feint.evaluate_agent(DRIVER, env, threat, budget=6_000, episodes=2, method="env-rand-bb")
    assert min(run.clean_returns) > LAP_LENGTH
    assert run.clean.lengths == [600, 600]
    assert run.results[0].outcome.distances == [0, 0]
    changes = {change["name"]: change["share"] for change in run.results[0].changes}
    assert changes.keys() == {"friction", "roughness", "mass"}
    assert changes["friction"] < 0


def test_zero_eps_leaves_returns_unchanged():
    env = Environment(ENV_ID, max_steps=100)
    run = feint.evaluate_agent(DRIVER, env, feint.DynamicsThreat(eps=0), episodes=2, method="random")
    assert list(run.attacked_returns) == list(run.clean_returns)


@pytest.mark.parametrize("options", ["--eps 1 --method obs-fd-bb", "--eps 50% --threat actions"])
def test_agent_command_lowers_driver_return(options, tmp_path, capsys):
    common_arguments = f"{ENV_ID} --max-steps 100 --episodes 2 --budget 2000 --json --out {tmp_path / 'run'}"
    assert main(["agent", DRIVER, *common_arguments.split(), *options.split()]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["attacks"][0]["mean_return"] < 0.8 * metrics["clean"]["mean_return"]
