"""Run identity: checks that a resumed run has the same policy and environment, and the stored call."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from feint.agents.engine.context import EvaluationContext
from feint.agents.engine.rollout import Rollout
from feint.agents.methods import METHODS
from feint.agents.methods.method import IN_MEMORY, Method
from feint.agents.threat_model import DynamicsThreat, Threat
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.onnx_runtime import compute_onnx_digest
from feint.core.storage import Store

FINGERPRINT_STEPS = 8
"""Number of initial steps that fingerprint a policy and its environment."""
RELATIVE_TOLERANCE = 1e-3
"""Relative difference between fingerprints that is attributed to rounding on another machine."""
ABSOLUTE_TOLERANCE = 1e-4
"""The same as an absolute difference."""
EVALUATION_MODE_KEY = "evaluation mode"
"""Store key that marks runs whose wrappers were in evaluation mode."""
FINGERPRINT_KEY = "opening"
"""Store key of the fingerprint. It is part of the file format, as are the names of its arrays."""


def describe_sources(context: EvaluationContext) -> dict[str, Any]:
    """Return names and hashes. Environment arguments may hold credentials, so only their hash is stored."""
    spec = context.env_pool[0].spec
    file_digests = {
        name: xxh3_64_hexdigest(value.read_bytes())
        for name, value in context.agent
        if isinstance(value, Path)
    }
    arguments = json.dumps(context.env_pool.kwargs, sort_keys=True, default=_encode_argument)
    return {
        "policy": {"name": context.policy.loaded.name, **file_digests},
        "environment": {
            "name": spec.id if spec else type(context.env_pool[0].unwrapped).__name__,
            "arguments": xxh3_64_hexdigest(arguments.encode()),
            "max_steps": context.max_steps,
        },
    }


def _encode_argument(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else type(value).__name__


def check_weights(store: Store, context: EvaluationContext) -> None:
    """Raise `FeintError` if an ONNX file's external weights changed. Runs without digests adopt them."""
    digests = {name: compute_onnx_digest(path) for name, path in context.agent.onnx_files.items()}
    if (previous := store.get("weights")) is None:
        store.put("weights", digests)
    elif changed := [
        context.agent.onnx_files[name].name for name in digests if digests[name] != previous.get(name)
    ]:
        raise FeintError(
            f"the weights of {changed[0]} differ from the stored run's; "
            "restore them to resume, or give a new output directory"
        )


def check_evaluation_mode(store: Store, context: EvaluationContext) -> None:
    """Raise `FeintError` if the stored episodes ran with wrappers in training mode, as in version 0.3.0."""
    if store.get(EVALUATION_MODE_KEY) is not None:
        return
    mode = context.env_pool.get_evaluation_mode()
    # A run has no fingerprint if its episodes were not reproducible, as happens with a stateful wrapper.
    had_stateful_wrapper = bool(mode.wrapper_states) and not store.get_arrays(FINGERPRINT_KEY)
    if store.get("clean") is not None and (mode.disables_training_wrappers or had_stateful_wrapper):
        raise FeintError(
            "the stored run is from an earlier version, which evaluated normalizing and reward-scaling "
            "wrappers in training mode, so its returns are not valid; give a new output directory"
        )
    store.put(EVALUATION_MODE_KEY, {})


def check_behavior(store: Store, context: EvaluationContext) -> list[str]:
    """Raise `FeintError` if the fingerprint differs from the stored run's.

    Returns:
        A note if episodes are stochastic, in which case no comparison is possible.
    """
    fingerprint = _record_fingerprint(context)
    if not _is_same_fingerprint(fingerprint, _record_fingerprint(context)):
        return [
            "The same seed does not reproduce an episode, so the policy samples its actions or the "
            "environment ignores its seed. Sampling noise then counts as changed actions and misleads "
            "query-based attacks: make the policy deterministic."
        ]
    if not (previous := store.get_arrays(FINGERPRINT_KEY)):
        store.put(FINGERPRINT_KEY, {}, fingerprint)
    elif not _is_same_fingerprint(previous, fingerprint):
        raise FeintError(
            "the policy or the environment behaves differently than the stored run's did; "
            "use the same ones, or give a new output directory"
        )
    return []


def _record_fingerprint(context: EvaluationContext) -> dict[str, Array]:
    """Record the first steps of the episode with seed 0."""
    with Rollout(context, [0]) as rollout:
        steps = list(islice(rollout, FINGERPRINT_STEPS))
    return {
        "observations": np.concatenate([step.observations for step in steps]),
        "answers": np.concatenate(
            [
                step.executed_actions if step.policy_output.scores is None else step.policy_output.scores
                for step in steps
            ]
        ),
        "rewards": np.array([step.rewards for step in steps], float),
    }


def _is_same_fingerprint(first: dict[str, Array], second: dict[str, Array]) -> bool:
    """Return whether two fingerprints are equal up to rounding."""
    return all(
        first[name].shape == values.shape
        and np.allclose(first[name], values, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE)
        for name, values in second.items()
    )


def describe_call(context: EvaluationContext, threat: Threat, methods: list[Method]) -> dict[str, Any] | None:
    """Return the policy and environment as JSON, or None if the call holds objects or strings."""
    agent, env = context.agent.to_json_fields(), context.env_pool.settings
    parameters = threat.parameters if isinstance(threat, DynamicsThreat) else None
    is_repeatable = (
        agent is not None
        and isinstance(env.source, str)
        and all(isinstance(value, int | float | None) for value in env.kwargs.values())
        and all(isinstance(parameter, str) or parameter.read is None for parameter in parameters or ())
        and all(METHODS.get(method.name) is type(method) for method in methods)
        and all(IN_MEMORY not in method.to_description().values() for method in methods)
    )
    return {"policy": agent, "env": env.model_dump()} if is_repeatable else None
