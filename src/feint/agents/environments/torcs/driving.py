"""`TorcsEnv`, a Gymnasium environment that rewards the distance driven without leaving the road."""

import math
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from feint.agents.environments.torcs.simulator import RAY_COUNT, PhysicsParameters, SensorReading, Simulator
from feint.core.arrays import Array
from feint.core.errors import FeintError

SENSORS = {
    "edge": (0, math.inf),
    "position": (-math.inf, math.inf),
    "heading": (-math.pi, math.pi),
    "speed": (-math.inf, math.inf),
    "side speed": (-math.inf, math.inf),
    "yaw rate": (-math.inf, math.inf),
    "wheel spin": (-math.inf, math.inf),
    "engine speed": (0, math.inf),
    **{f"range {ray}": (0, 200) for ray in range(RAY_COUNT)},
}
"""The observation's coordinates in order, with their bounds."""

OFF_ROAD = tuple(0.0 if name == "edge" else None for name in SENSORS)
"""The `goal` of a dynamics attack that sends the car off either side of the road."""

CONTROLS = [(steering, pedal) for pedal in (-0.5, 0.2, 1.0) for steering in (-0.4, -0.1, 0.0, 0.1, 0.4)]
"""The steering and the pedal of each discrete action."""


class TorcsEnv(gym.Env[Array, Any]):
    """One car in TORCS, at ten steps per second. The reward is the progress along the road, in meters.

    `friction`, `roughness` and `mass` are also attributes, which each `reset` reads.

    Args:
        track: Name of the track.
        continuous: Use actions of (steering, pedal) in [-1, 1] instead of indices into `CONTROLS`.
        friction: Friction coefficient of the road. By default the track's.
        roughness: Bump height in meters. By default the track's.
        mass: Mass of the car in kilograms. By default the car's.
        timeout: Maximum response time of the simulator, in seconds.
        render_mode: Must be None.
    """

    def __init__(
        self,
        track: str = "g-track-1",
        *,
        continuous: bool = False,
        friction: float | None = None,
        roughness: float | None = None,
        mass: float | None = None,
        timeout: float = 30,
        render_mode: None = None,
    ) -> None:
        if render_mode is not None:  # on a TypeError, Stable-Baselines3 tries again without a mode
            raise TypeError(f"render_mode is {render_mode!r}, but TorcsEnv does not render; omit it")
        low, high = np.array(list(SENSORS.values()), np.float32).T
        self.observation_space = spaces.Box(low, high)
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(len(CONTROLS))
        self._track, self._timeout = track, _validate_range("timeout", timeout, 0.001, 1e6)
        self.simulator = Simulator(track, self._timeout)
        nominal = self.simulator.nominal
        self.friction = nominal.friction if friction is None else friction
        self.roughness = nominal.roughness if roughness is None else roughness
        self.mass = nominal.mass if mass is None else mass
        self._last_reading: SensorReading | None = None
        self._distance_driven = 0.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Start at a random point of the lap, or at the options `distance` (m) and `position` (-1 to 1)."""
        super().reset(seed=seed)
        if not self.simulator.process.is_open:
            self.simulator = Simulator(self._track, self._timeout)
        lap_length = self.simulator.lap_length
        start = {
            "distance": self.np_random.uniform(0, lap_length),
            "position": self.np_random.uniform(-0.5, 0.5),
        }
        if unknown := (options or {}).keys() - start.keys():
            raise FeintError(f"reset has no option {unknown.pop()!r}; give distance or position")
        start |= options or {}
        physics = PhysicsParameters(
            _validate_range("friction", self.friction, 0.001, 10),
            _validate_range("roughness", self.roughness, -1, 1),
            _validate_range("mass", self.mass, 100, 5000),
        )
        self._last_reading = self.simulator.start_episode(
            _validate_range("distance", start["distance"], 0, lap_length),
            _validate_range("position", start["position"], -1, 1),
            physics,
        )
        self._distance_driven = 0.0
        return self._build_observation(self._last_reading)

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if self._last_reading is None or not self.simulator.process.is_open:
            raise gym.error.ResetNeeded("no episode is running; call reset first")
        reading = self.simulator.apply_controls(*self._decode_action(action))
        progress = math.remainder(reading.distance - self._last_reading.distance, self.simulator.lap_length)
        self._last_reading, self._distance_driven = reading, self._distance_driven + progress
        observation, info = self._build_observation(reading)
        return observation, progress, info["off_road"] or info["hit_barrier"], False, info

    def close(self) -> None:
        self.simulator.process.close()

    def _decode_action(self, action: Any) -> tuple[float, float]:
        if isinstance(self.action_space, spaces.Discrete):
            if np.ndim(action) == 0 and action in range(len(CONTROLS)):
                return CONTROLS[int(action)]
        elif np.shape(action) == (2,) and np.isfinite(action).all():
            return tuple(np.clip(action, -1, 1))
        raise FeintError(f"the action is {action!r}, but must be in {self.action_space}")

    def _build_observation(self, reading: SensorReading) -> tuple[Array, dict[str, Any]]:
        info = {
            "laps": self._distance_driven / self.simulator.lap_length,
            "off_road": reading.sensors[0] == OFF_ROAD[0],
            "hit_barrier": reading.hit_barrier,
        }
        return np.array(reading.sensors, np.float32), info


def _validate_range(name: str, value: Any, low: float, high: float) -> float:
    if not (isinstance(value, Real) and low <= float(value) <= high):
        raise FeintError(f"{name} is {value!r}, but must be a number from {low:g} to {high:g}")
    return float(value)
