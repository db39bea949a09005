"""The client of the TORCS module's binary protocol (`torcs/protocol.h` in the repository)."""

import math
import os
from pathlib import Path
from struct import Struct
from typing import NamedTuple

from feint.agents.environments.torcs.process import ChildProcess, SimulatorError
from feint.core.errors import FeintError

PROTOCOL_VERSION = 1
RAY_COUNT = 19
"""Number of range finders."""
BUILD_INSTRUCTION = "run `torcs/build` in your clone of feint"

_START_COMMAND = 0
_DRIVE_COMMAND = 1
_HANDSHAKE = Struct("5f")
_REQUEST = Struct("6f")
_READING = Struct(f"{10 + RAY_COUNT}f")


class PhysicsParameters(NamedTuple):
    friction: float
    roughness: float
    mass: float


class SensorReading(NamedTuple):
    distance: float
    """Meters from the start line, along the center line."""
    hit_barrier: bool
    sensors: tuple[float, ...]


def get_module_directory() -> Path:
    """Return the directory in which `torcs/build` installs the module."""
    return Path(os.environ.get("FEINT_TORCS") or "~/.local/share/feint/torcs").expanduser().absolute()


def is_built() -> bool:
    """Return whether the module is installed."""
    return (get_module_directory() / "run").is_file()


def list_tracks() -> list[str]:
    """List the names of the installed tracks."""
    return sorted(race.stem for race in get_module_directory().glob("races/*.xml"))


class Simulator:
    """One TORCS process, with one car on one track."""

    def __init__(self, track: str, timeout: float) -> None:
        directory = get_module_directory()
        if not is_built():
            raise FeintError(
                f"driving needs TORCS and feint's module for it, which is not in {directory}; "
                f"on Debian, {BUILD_INSTRUCTION}"
            )
        if track not in list_tracks():
            raise FeintError(f"track is {track!r}; choose one of {', '.join(list_tracks())}")
        self.process = ChildProcess([directory / "run", directory / "races" / f"{track}.xml"], timeout)
        handshake = self.process.send_request(b"")
        if len(handshake) != _HANDSHAKE.size or _HANDSHAKE.unpack(handshake)[0] != PROTOCOL_VERSION:
            self.process.close()
            raise FeintError(
                f"the TORCS module in {directory} is from another version of feint; {BUILD_INSTRUCTION} again"
            )
        _, self.lap_length, *nominal = _HANDSHAKE.unpack(handshake)
        self.nominal = PhysicsParameters(*nominal)

    def start_episode(self, distance: float, position: float, physics: PhysicsParameters) -> SensorReading:
        """Place the car at rest, `distance` meters along the lap and at the lateral `position` (-1 to 1)."""
        return self._send_command(_START_COMMAND, distance % self.lap_length, position, *physics)

    def apply_controls(self, steering: float, pedal: float) -> SensorReading:
        """Apply the controls, each in [-1, 1], for one step."""
        return self._send_command(_DRIVE_COMMAND, steering, pedal, 0, 0, 0)

    def _send_command(self, *request: float) -> SensorReading:
        response = self.process.send_request(_REQUEST.pack(*request))
        if len(response) != _READING.size or not math.isfinite(sum(values := _READING.unpack(response))):
            self.process.close()
            raise SimulatorError(
                "the TORCS simulation diverged and was killed; keep friction, roughness and mass closer to "
                "their nominal values"
            )
        return SensorReading(values[0], bool(values[1]), values[2:])
