"""Read an environment's wrappers and arguments from RL Baselines3 Zoo files, without evaluating them."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from feint.agents.environments.atari import SB3Preprocessing
from feint.agents.environments.evaluation_mode import RewardRecorder
from feint.agents.environments.factory import Env, EnvArgument
from feint.agents.environments.wrappers import list_wrappers
from feint.core.errors import FeintError

# Allowlist of wrappers that only transform observations or actions: class name to module.
_ALLOWED_WRAPPERS = {
    "AtariWrapper": "stable_baselines3.common.atari_wrappers",
    "TimeFeatureWrapper": "sb3_contrib.common.wrappers",
} | dict.fromkeys(
    (
        "ClipAction",
        "FilterObservation",
        "FlattenObservation",
        "FrameStackObservation",
        "GrayscaleObservation",
        "RescaleAction",
        "ResizeObservation",
        "TimeAwareObservation",
        "TimeLimit",
    ),
    "gymnasium.wrappers",
)
_TRUSTED_MODULE_PREFIXES = (
    "gym.",
    "gymnasium.",
    "rl_zoo3.",
    "sb3_contrib.",
    "stable_baselines3.",
    "utils.wrappers.",
)


@dataclass(frozen=True)
class ZooConfig:
    """The environment settings of a training run. `is_normalized` is None if the files do not record it."""

    wrappers: tuple[Callable[[Env], Env], ...] = ()
    is_normalized: bool | None = None
    frame_stack: int = 1
    arguments: dict[str, EnvArgument] = field(default_factory=dict)
    atari: SB3Preprocessing | None = field(default_factory=SB3Preprocessing)


class _ObjectPlaceholder:
    """Placeholder for a Python object that is not constructed."""

    def __bool__(self) -> bool:
        return False


class _ZooYamlLoader(yaml.SafeLoader):
    """Reads the zoo's OrderedDict as a dict, and builds no other Python object but a tuple."""


def _construct_python_tag(loader: _ZooYamlLoader, tag: str, node: Any) -> Any:
    if tag == "object/apply:collections.OrderedDict":
        return dict(*loader.construct_sequence(node, deep=True))
    return tuple(loader.construct_sequence(node, deep=True)) if tag == "tuple" else _ObjectPlaceholder()


_ZooYamlLoader.add_multi_constructor("tag:yaml.org,2002:python/", _construct_python_tag)


def read_zoo_config(find_file: Callable[[str], Path | None], *, trust_code: bool) -> ZooConfig:
    """Read `config.yml`, `env_kwargs.yml` and `args.yml`.

    Args:
        find_file: Maps a file name to the agent's file of that name, or None.
        trust_code: Allow string arguments, and wrappers outside the allowlist.
    """
    arguments: dict[str, EnvArgument] = {}
    for file in filter(None, map(find_file, ("config.yml", "env_kwargs.yml", "args.yml"))):
        arguments |= _read_env_arguments(file, trust_code)
    path = find_file("config.yml")
    config = _read_config(path, trust_code) if path else ZooConfig()
    args_path = find_file("args.yml")
    if config.atari and args_path and isinstance(env_id := _read_yaml(args_path).get("env"), str):
        config = replace(config, atari=replace(config.atari, training_id=env_id))
    return replace(config, arguments=arguments)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(path.read_bytes(), _ZooYamlLoader)
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise _build_read_error(path, error) from error
    if not isinstance(settings, dict) and (settings is not None or path.stem == "config"):
        raise _build_read_error(path, "it holds no settings")
    return settings or {}


def _build_read_error(path: Path, cause: object) -> FeintError:
    return FeintError(f"cannot read {path}: {' '.join(str(cause).split())}; fix or remove it")


def _read_env_arguments(path: Path, trust_code: bool) -> dict[str, EnvArgument]:
    """Read `env_kwargs`, which training saves in `args.yml` and a Hub upload in `env_kwargs.yml`."""
    env_kwargs = _read_yaml(path) if path.stem == "env_kwargs" else _read_yaml(path).get("env_kwargs")
    if not isinstance(env_kwargs, dict | None):
        raise _build_read_error(path, "its env_kwargs are not a mapping")
    return {
        str(name): EnvArgument(value, path, _get_rejection_reason(value, trust_code))
        for name, value in (env_kwargs or {}).items()
        if name != "render_mode"
    }


def _get_rejection_reason(value: Any, trust_code: bool) -> str | None:
    """Return why `value` is rejected, or None. A string can name a file, a program or a URL to open."""
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return next(filter(None, (_get_rejection_reason(part, trust_code) for part in parts)), None)
    if isinstance(value, str):
        return None if trust_code else "a string, which is applied only with the trust_code option"
    return None if isinstance(value, int | float | None) else "a Python object, which is never constructed"


def _read_config(path: Path, trust_code: bool) -> ZooConfig:
    config = _read_yaml(path)
    try:
        frame_stack = int(config.get("frame_stack") or 1)
    except (TypeError, ValueError) as error:
        raise _build_read_error(path, error) from error
    wrapper_config = config.get("env_wrapper") or []
    entries = [
        _parse_wrapper_entry(path, entry)
        for entry in (wrapper_config if isinstance(wrapper_config, list) else [wrapper_config])
    ]
    atari_arguments = next((arguments for name, arguments in entries if name.endswith(".AtariWrapper")), None)
    # The zoo's Monitor is below the config's wrappers, so its returns exclude their reward shaping.
    wrappers: list[Callable[[Env], Env]] = [RewardRecorder] if entries else []
    wrappers += [partial(_apply_wrapper, path, name, arguments, trust_code) for name, arguments in entries]
    if config.get("vec_env_wrapper"):
        wrappers.append(
            partial(_reject_wrapper, path, f"the vec_env_wrapper {config['vec_env_wrapper']}", "")
        )
    # A file without `policy` is not an RL Zoo config, and does not determine normalization.
    is_enabled = bool(config.get("normalize")) and str(config["normalize"]).lower() != "false"
    is_normalized = is_enabled if "policy" in config or "normalize" in config else None
    atari = SB3Preprocessing(atari_arguments, is_applied_by_config=atari_arguments is not None)
    return ZooConfig(tuple(wrappers), is_normalized, frame_stack, atari=atari)


def _parse_wrapper_entry(path: Path, entry: Any) -> tuple[str, dict[str, Any]]:
    name, arguments = (
        next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, {})
    )
    if not isinstance(name, str) or not isinstance(arguments, dict | None):
        raise FeintError(f"{path} has the env_wrapper {entry!r}; write a name, or one name with its settings")
    return name, arguments or {}


def _apply_wrapper(path: Path, name: str, arguments: dict[str, Any], trust_code: bool, env: Env) -> Env:
    class_name = name.rpartition(".")[2]
    if class_name == "AtariWrapper" and list_wrappers(env, class_name):
        return env  # the user's function applied it
    if class_name in _ALLOWED_WRAPPERS and name.startswith(_TRUSTED_MODULE_PREFIXES):
        name = f"{_ALLOWED_WRAPPERS[class_name]}.{class_name}"
    elif not trust_code:
        _reject_wrapper(path, f"the wrapper {name}", ", or allow its import with the trust_code option", env)
    try:
        return pkgutil.resolve_name(name)(env, **arguments)
    except (ImportError, AttributeError, AssertionError, TypeError, ValueError) as error:
        raise FeintError(f"cannot apply {name} with {arguments}, as {path} specifies: {error}") from error


def _reject_wrapper(path: Path, description: str, alternative_fix: str, _: Env) -> Env:
    raise FeintError(
        f"{path} names {description}, which is not in feint's allowlist; "
        f"give env as a function that applies it{alternative_fix}"
    )
