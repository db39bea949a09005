"""The third-party agents that the benchmarks attack, with their environments and threat models."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from feint.agents import Agent, Environment
from feint.agents.engine.context import EvaluationContext, open_context
from feint.agents.threat_model import ObservationThreat

PAPER_EPS_VALUES = (0.005, 0.01)
"""The eps values of Xiao et al."""


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--assets", type=Path, required=True, help="the directory that contains agents/")
    return parser


def parse_agents_directory(description: str | None) -> Path:
    """Parse the command line, and return the directory that contains the agents."""
    return create_parser(description).parse_args().assets / "agents"


@dataclass(frozen=True)
class Victim:
    """An agent under attack, with its environment and evaluation settings."""

    name: str
    policy: Agent
    env: Environment
    episodes: int
    raw_eps_values: tuple[float, ...] = PAPER_EPS_VALUES
    published_eps: float | None = None
    """The eps that the agent's authors use, in units of `observation_std`."""
    observation_std: Any = None
    surrogate: Path | None = None

    @property
    def is_atari(self) -> bool:
        return self.env.source.startswith("ALE/")

    @property
    def threats(self) -> dict[str, ObservationThreat]:
        """Threat models by label, smallest first. The paper's eps is in raw units or of the pixel range."""
        threats = {
            f"{eps}": ObservationThreat(eps=eps, scale=None if self.is_atari else 1)
            for eps in self.raw_eps_values
        }
        if self.published_eps:
            threats[f"{self.published_eps} sd"] = ObservationThreat(
                eps=self.published_eps, scale=self.observation_std
            )
        return threats

    @contextmanager
    def open_context(self, horizon: int | None = None) -> Iterator[EvaluationContext]:
        with open_context(self.policy, self.env, horizon=horizon) as context:
            yield context


def load_study_victims(directory: Path) -> dict[str, Victim]:
    atari, mujoco = directory / "atari", directory / "mujoco"
    sac = directory / "sb3" / "sac-HalfCheetah-v3" / "HalfCheetah-v3.zip"
    selected_victims = [
        Victim(
            "Hopper DDPG",
            Agent(mujoco / "hopper-ddpg.onnx", critic=mujoco / "hopper-ddpg.q.onnx"),
            Environment("Hopper-v4"),
            episodes=10,
            published_eps=0.075,
            observation_std=load_file(mujoco / "hopper-ddpg.safetensors")["attack_obs_std"],
            surrogate=mujoco / "hopper-ppo.onnx",
        ),
        Victim(
            "Pong DQN",
            Agent(atari / "pong-dqn.onnx"),
            Environment("ALE/Pong-v5"),
            episodes=5,
            surrogate=atari / "pong-ppo.onnx",
        ),
        Victim(
            "HalfCheetah SAC",
            Agent(sac),
            Environment("HalfCheetah-v4"),
            episodes=10,
            surrogate=mujoco / "halfcheetah-ppo.onnx",
        ),
        Victim(
            "Enduro PPO",
            Agent(atari / "enduro-ppo.onnx"),
            Environment("ALE/Enduro-v5", max_steps=1500),
            episodes=5,
        ),
        Victim(
            "HalfCheetah PPO",
            Agent(mujoco / "halfcheetah-ppo.onnx"),
            Environment("HalfCheetah-v4"),
            episodes=10,
            raw_eps_values=(),
            published_eps=0.15,
            observation_std=load_file(mujoco / "halfcheetah-ppo.safetensors")["obs_std"],
            surrogate=sac,
        ),
    ]
    return {victim.name: victim for victim in selected_victims}


MUJOCO_TASKS = {
    "hopper": ("Hopper-v4", 0.075),
    "walker2d": ("Walker2d-v4", 0.05),
    "halfcheetah": ("HalfCheetah-v4", 0.15),
}
"""The environment, and the eps that is standard in the state-adversarial literature."""
CLASSIC_CONTROL_EPS = 0.2
"""The eps on classic control tasks, in feint's default units."""


def load_mujoco_victim(directory: Path, name: str) -> Victim:
    """Load an agent such as `hopper-sappo`, at its authors' eps. Another agent is its surrogate."""
    task, _, algorithm = name.partition("-")
    stem, (env, eps) = directory / "mujoco" / name, MUJOCO_TASKS[task]
    value_options = {"critic": f"{stem}.q.onnx"} if "ddpg" in algorithm else {"value": f"{stem}.value.onnx"}
    tensors = load_file(f"{stem}.safetensors")
    observation_std = tensors["attack_obs_std" if "ddpg" in algorithm else "obs_std"]
    surrogate = directory / "mujoco" / f"{task}-{'sappo' if algorithm == 'ppo' else 'ppo'}.onnx"
    return Victim(
        name,
        Agent(f"{stem}.onnx", **value_options),
        Environment(env),
        10,
        (),
        eps,
        observation_std,
        surrogate,
    )


def load_zoo_victim(directory: Path, name: str) -> Victim:
    """Load a Stable-Baselines3 agent such as `sac-Hopper-v3`, with eps in feint's default units."""
    training_env = name.partition("-")[2]
    task = training_env.partition("-")[0].lower()
    env, eps = MUJOCO_TASKS.get(
        task, (training_env.replace("LunarLander-v2", "LunarLander-v3"), CLASSIC_CONTROL_EPS)
    )
    has_surrogate = task in ("hopper", "halfcheetah")  # the zoo's Walker2d has an additional time feature
    surrogate = directory / "mujoco" / f"{task}-ppo.onnx" if has_surrogate else None
    policy = Agent(directory / "sb3" / name / f"{training_env}.zip")
    return Victim(
        name, policy, Environment(env), 5 if task in MUJOCO_TASKS else 10, (), eps, surrogate=surrogate
    )
