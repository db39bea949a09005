"""Rebuild the policy in a Stable-Baselines3 zip of any version, without executing its pickles."""

import base64
import io
import json
import pickle
import pkgutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import __version__ as installed_version
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from feint.agents.policies.normalization import was_trained_normalized
from feint.agents.policies.safe_unpickle import (
    PickleStub,
    decode_array,
    decode_mapping,
    decode_space,
    unpickle_safely,
)
from feint.core.errors import FeintError

_STORAGE_DTYPES = {
    "torch.DoubleStorage": "<f8",
    "torch.FloatStorage": "<f4",
    "torch.HalfStorage": "<f2",
    "torch.LongStorage": "<i8",
    "torch.IntStorage": "<i4",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "?",
}
_HEADER_PICKLE_COUNT = 3
"""The magic number, the format version and the system information."""
_LENGTH_BYTES = 8
"""The size of the element count that precedes each storage."""


def read_legacy_state_dict(content: bytes, description: str) -> dict[str, torch.Tensor]:
    """Read a state dict from before PyTorch 1.6, which `torch.load` reads only by executing code.

    Args:
        content: The whole `.pth` file: pickled metadata, followed by raw storages.
        description: Names the file in error messages.
    """
    stream = io.BytesIO(content)
    *_, state_dict, storage_keys = (
        unpickle_safely(stream, description) for _ in range(_HEADER_PICKLE_COUNT + 2)
    )
    # Tensor arguments begin (storage id, offset, shape, strides); an id begins ("storage", type, key).
    tensors = {name: tensor.arguments for name, tensor in decode_mapping(state_dict).items()}
    dtypes = {
        storage[2]: np.dtype(_STORAGE_DTYPES[storage[1].qualified_name]) for storage, *_ in tensors.values()
    }
    storages: dict[Any, torch.Tensor] = {}
    for key in storage_keys:
        count = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        values = np.frombuffer(content, dtypes[key], count, stream.tell())
        stream.seek(values.nbytes, io.SEEK_CUR)
        storages[key] = torch.tensor(values)
    return {
        name: storages[storage[2]].as_strided(shape, strides, offset)
        for name, (storage, offset, shape, strides, *_) in tensors.items()
    }


_TRUSTED_MODULE_PREFIXES = ("stable_baselines3.", "sb3_contrib.", "torch.nn.modules.activation.")
MAX_CAUSE_LENGTH = 300
"""Number of characters of an underlying error that a message includes."""
_TRAINING_ONLY_KWARGS = ("device", "optimizer_class", "optimizer_kwargs", "sde_net_arch")
_MALFORMED_ZIP_ERRORS = (
    zipfile.BadZipFile,
    pickle.UnpicklingError,
    AttributeError,
    LookupError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)


def read_checkpoint(path: Path, *, trust_code: bool) -> tuple[BasePolicy, bool]:
    """Return the policy, and whether the zip shows that it was trained under VecNormalize."""
    try:
        with zipfile.ZipFile(path) as archive:
            data = json.loads(archive.read("data"))
            weights = _read_weights(archive.read("policy.pth"), f"the weights in {path}")
            version_file = "_stable_baselines3_version"
            saved_version = (
                archive.read(version_file).decode() if version_file in archive.namelist() else "before 0.11"
            )
    except _MALFORMED_ZIP_ERRORS as error:
        raise FeintError(
            f"{path} is not a Stable-Baselines3 agent ({str(error).splitlines()[0]}); "
            "give the zip that `model.save` wrote"
        ) from error
    try:
        policy = _build_policy(path, data, weights, trust_code)
    except FeintError:
        raise
    except Exception as error:
        raise FeintError(
            f"cannot rebuild {path}, saved by Stable-Baselines3 {saved_version}, with version "
            f"{installed_version} ({' '.join(str(error).split())[:MAX_CAUSE_LENGTH]}); "
            "export it to ONNX from the version that saved it"
        ) from error
    last, original = (_read_observations(data.get(key)) for key in ("_last_obs", "_last_original_obs"))
    is_off_policy = "buffer_size" in data
    return policy, was_trained_normalized(
        policy.observation_space, last, original, is_off_policy=is_off_policy
    )


def _read_weights(content: bytes, description: str) -> dict[str, Any]:
    if content.startswith(pickle.PROTO):
        return read_legacy_state_dict(content, description)
    return torch.load(io.BytesIO(content), "cpu", weights_only=True)


def _read_observations(entry: Any) -> Any:
    """Return a stored batch of observations, a dict of batches, or None if there is no readable one."""
    try:
        value = unpickle_safely(base64.b64decode(entry[":serialized:"]), "the last observation")
        if isinstance(value, dict) or value.items:
            return {key: decode_array(batch) for key, batch in decode_mapping(value).items()}
        return decode_array(value)
    except (FeintError, *_MALFORMED_ZIP_ERRORS):  # the policy does not need it
        return None


def _build_policy(path: Path, data: dict[str, Any], weights: dict[str, Any], trust_code: bool) -> BasePolicy:
    def read_entry(key: str, *, unpickle: bool = False) -> Any:
        value = data.get(key) or {}
        if ":serialized:" not in value:
            return value
        pickled = base64.b64decode(value[":serialized:"])
        return pickle.loads(pickled) if unpickle else unpickle_safely(pickled, f"the {key} in {path}")

    policy_class = _resolve_classes(path, "policy class", read_entry("policy_class", unpickle=trust_code))
    settings = {
        key: _resolve_classes(path, key, value)
        for key, value in read_entry("policy_kwargs", unpickle=trust_code).items()
        if key not in _TRAINING_ONLY_KWARGS
    }
    is_ars = policy_class.__module__.startswith("sb3_contrib.ars.")
    if is_ars and "action_net.weight" in weights:  # a linear policy from before version 1.8
        weights = {key.replace("action_net.", "action_net.0."): value for key, value in weights.items()}
    if issubclass(policy_class, ActorCriticPolicy):
        settings |= {"use_sde": data.get("use_sde", False), "ortho_init": False}
        layers = settings.get("net_arch")
        if isinstance(layers, list) and len(layers) == 1 and isinstance(layers[0], dict):
            settings["net_arch"] = layers[0]  # the form before version 1.8
        # Before version 1.7 the shared extractor was saved under one name only.
        shared = {key: value for key, value in weights.items() if key.startswith("features_extractor.")}
        weights = {
            f"{prefix}_{key}": value for prefix in ("pi", "vf") for key, value in shared.items()
        } | weights
    with torch.random.fork_rng(devices=[]):
        spaces = decode_space(read_entry("observation_space")), decode_space(read_entry("action_space"))
        learning_rate_schedule = () if is_ars else (lambda _: 0.0,)
        policy = policy_class(*spaces, *learning_rate_schedule, **settings)
    policy.load_state_dict(weights)
    return policy


def _resolve_classes(path: Path, field_name: str, value: Any) -> Any:
    """Replace stubs of torch modules from trusted packages by those classes, and reject other code."""
    if isinstance(value, dict):
        return {key: _resolve_classes(path, field_name, member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_resolve_classes(path, field_name, member) for member in value)
    if isinstance(value, type) and issubclass(value, PickleStub):
        resolved_class = (
            pkgutil.resolve_name(value.qualified_name)
            if value.qualified_name.startswith(_TRUSTED_MODULE_PREFIXES)
            else None
        )
        if isinstance(resolved_class, type) and issubclass(resolved_class, torch.nn.Module):
            return resolved_class
    elif not isinstance(value, PickleStub):
        return value
    raise FeintError(
        f"the {field_name} in {path} is pickled custom code; if you trust the file, allow that with "
        "the trust_code option, or load it yourself and pass the object"
    )
