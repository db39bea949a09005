"""`Agent` settings, and the dispatch from a policy source to the loader of its format."""

import os
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import field_validator

from feint.agents.policies.base import LoadedPolicy, Network
from feint.agents.policies.function import FunctionNetwork
from feint.agents.policies.normalization import NormalizedNetwork, describe_normalization, read_normalization
from feint.agents.policies.onnx import OnnxNetwork, load_onnx_policy
from feint.core.errors import FeintError, import_extra
from feint.core.settings import Settings


class Agent(Settings):
    """A policy with settings. `Agent("ppo.zip")` is the same as the path alone."""

    source: Any
    """A Stable-Baselines3 zip or object, an ONNX file, a torch module or export, or a function."""
    critic: Any = None
    """For continuous actions: Q(observations, actions) as an ONNX file, a torch module or a function."""
    value: Any = None
    """V(observations) as an ONNX file or a torch module. Only the `critic` method uses it."""
    normalization: Any = None
    """A VecNormalize, its file, or False for none. By default a Stable-Baselines3 agent's own is used."""
    output: str | None = None
    """For ONNX: the output that holds actions or scores. By default the first."""
    initial_state: Any = None
    """For a recurrent module or function: one episode's first state, as an array or a tuple of arrays.
    It is then called as `policy(observations, *state)` on batches, and returns `(output, *state)`."""
    action_masks: bool | None = None
    """Whether the agent chooses among the legal actions only. False ignores the environment's masks."""
    rescale_actions: bool | None = None
    """Whether outputs are mapped from [-1, 1] to the action space. By default, those of a final tanh."""
    trust_code: bool = False
    """Allow unpickling the classes in a zip, and importing the wrappers that its config names."""

    def __init__(self, source: Any, **settings: Any) -> None:
        super().__init__(source=source, **settings)

    @field_validator("source", "critic", "value", "normalization")
    @classmethod
    def _resolve_path(cls, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike):
            return value
        path = Path(value).expanduser().absolute()
        for candidate in (path, Path(f"{path}.zip")):  # `model.save` adds the suffix
            if candidate.is_file():
                return candidate
        if path.is_dir():
            raise ValueError(f"{value} is a directory; give the path of the file in it")
        raise ValueError(f"there is no file at {value}; check the path")

    @property
    def is_onnx(self) -> bool:
        """Whether `source` is an ONNX file."""
        return (
            isinstance(self.source, Path) and not _is_zip(self.source) and not _is_program_file(self.source)
        )

    @property
    def onnx_files(self) -> dict[str, Path]:
        """The ONNX files among `source`, `critic` and `value`, by field name."""
        files = {"source": self.is_onnx and self.source, "critic": self.critic, "value": self.value}
        return {name: path for name, path in files.items() if isinstance(path, Path)}

    def to_json_fields(self) -> dict[str, Any] | None:
        """Return the settings as JSON data, or None if any of them is a Python object."""
        values = {name: str(value) if isinstance(value, Path) else value for name, value in self}
        return values if all(isinstance(value, str | bool | None) for value in values.values()) else None


def as_agent(policy: Any) -> Agent:
    """Wrap a policy source in `Agent` settings."""
    return policy if isinstance(policy, Agent) else Agent(policy)


def load_policy(agent: Agent, keys: list[str] | None = None) -> LoadedPolicy:
    """Load an agent's networks.

    Args:
        agent: The source and its settings.
        keys: The keys of Dict observations, which ONNX inputs are matched to by name.
    """
    source = agent.source
    is_zip = isinstance(source, Path) and _is_zip(source)
    is_sb3 = is_zip or _is_from_package("stable_baselines3", source)
    for setting, is_applicable, formats in (
        ("rescale_actions", not is_sb3, "ONNX files, torch modules and functions"),
        ("output", agent.is_onnx, "ONNX files"),
        ("initial_state", not is_sb3 and not agent.is_onnx, "torch modules and functions"),
    ):
        if getattr(agent, setting) is not None and not is_applicable:
            raise FeintError(f"{setting} applies only to {formats}; omit it")
    if is_sb3:
        import_extra("stable_baselines3", extra="sb3", needed_for="a Stable-Baselines3 agent")
        from feint.agents.policies.sb3 import policy as sb3_policy

        loaded = (
            sb3_policy.load_from_zip(source, agent.normalization, trust_code=agent.trust_code)
            if is_zip
            else sb3_policy.load_from_object(source, agent.normalization)
        )
    elif agent.is_onnx:
        loaded = load_onnx_policy(source, agent.output, keys)
    else:
        state, name = agent.initial_state, getattr(source, "__name__", type(source).__name__)
        if state is None and _is_from_package("torch", source):
            from feint.agents.policies.pytorch import create_recurrent_agent

            if (recurrent_agent := create_recurrent_agent(source)) is not None:
                source, state = recurrent_agent, recurrent_agent.initial_state
        state_arrays = () if state is None else state if isinstance(state, tuple) else (state,)
        if _is_program_file(source):
            name, source = source.name, _read_program(source, trust_code=agent.trust_code)
        network = _create_network(source, len(state_arrays), is_policy=True)
        loaded = LoadedPolicy(
            name, network, initial_state=tuple(np.asarray(array)[None] for array in state_arrays)
        )
    loaded = replace(
        loaded, action_masks=agent.action_masks, rescale_actions=False if is_sb3 else agent.rescale_actions
    )
    if isinstance(agent.value, Path):
        loaded = replace(loaded, value=OnnxNetwork(agent.value, None, keys=keys, is_critic=False))
    elif agent.value is not None:
        loaded = replace(loaded, value=_create_network(agent.value, 0))
    if isinstance(agent.critic, Path):
        loaded = replace(loaded, critic=OnnxNetwork(agent.critic, None, keys=keys, is_critic=True))
    elif agent.critic is not None:
        loaded = replace(loaded, critic=_create_network(agent.critic, 0))
    return loaded if is_sb3 else _add_normalization(loaded, agent.normalization)


def _add_normalization(loaded: LoadedPolicy, source: Any) -> LoadedPolicy:
    normalization = read_normalization(source) if source else None
    if normalization is None:
        return loaded
    return replace(
        loaded,
        network=NormalizedNetwork(loaded.network, normalization),
        critic=loaded.critic and NormalizedNetwork(loaded.critic, normalization),
        value=loaded.value and NormalizedNetwork(loaded.value, normalization),
        observation_std=normalization.std,
        notes=(*loaded.notes, describe_normalization(source)),
    )


def _is_program_file(source: Any) -> bool:
    return isinstance(source, Path) and source.suffix.lower() == ".pt2"


def _read_program(path: Path, *, trust_code: bool) -> Any:
    if not trust_code:
        raise FeintError(
            f"loading {path.name} can run pickled code; if you trust the file, allow that with the "
            "trust_code option"
        )
    import_extra("torch", extra="torch", needed_for="a torch.export file")
    from feint.core.torch_utils import read_program

    return read_program(path)


def _is_zip(path: Path) -> bool:
    if path.suffix.lower() in (".pt", ".pth", ".pkl", ".ckpt", ".safetensors"):
        raise FeintError(
            f"{path.name} has an unsupported file format; export the policy to ONNX, "
            "or load it in Python and pass the module"
        )
    return path.suffix.lower() == ".zip" or (zipfile.is_zipfile(path) and not _is_program_file(path))


def _is_from_package(package: str, value: Any) -> bool:
    """Whether a value's class descends from one of a package's, without importing that package."""
    return any(base.__module__.partition(".")[0] == package for base in type(value).__mro__)


def _create_network(source: Any, state_count: int, *, is_policy: bool = False) -> Network:
    if _is_from_package("torch", source) and hasattr(source, "parameters"):
        from feint.agents.policies.pytorch import TorchNetwork, remove_sampling

        if hasattr(source, "range_constraints"):  # an ExportedProgram or its module
            from feint.agents.policies.pytorch import ExportedModule

            module = ExportedModule(
                source.module() if hasattr(source, "graph_signature") else source, state_count
            )
            return TorchNetwork(module, state_count, module.dtype)
        return TorchNetwork(remove_sampling(source) if is_policy and not state_count else source, state_count)
    if not callable(source):
        raise FeintError(
            f"the policy is a {type(source).__name__}; give a Stable-Baselines3 zip or object, an ONNX file, "
            "a torch module, or a function from a batch of observations to actions"
        )
    return FunctionNetwork(source, state_count)
