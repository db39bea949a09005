"""`sweep` and `sweep_agent`: evaluate at each eps in ascending order."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feint.classifiers.threat_model import Threat
from feint.core.arrays import round_eps_to_level
from feint.core.errors import FeintError
from feint.core.run_directory import create_temporary_directory
from feint.core.settings import Settings
from feint.core.storage import PathLike, read_store, remove_resume_notes, write_store
from feint.sweeps.results import EPS_VALUES_KEY, SWEEP_KIND, Sweep, get_run_directory
from feint.sweeps.warm_start import synchronize_query_count, warm_start_run

if TYPE_CHECKING:
    from feint.agents.threat_model import Threat as AgentThreat


def sweep(
    model: Any,
    inputs: Any,
    labels: Any = None,
    threat: Threat | None = None,
    *,
    eps: Iterable[float],
    out: PathLike | None = None,
    **settings: Any,
) -> Sweep:
    """Evaluate a classifier at several eps values. An input is attacked only until it is fooled.

    Args:
        model: As for `evaluate`, like `inputs` and `labels`.
        threat: The threat model, whose eps is replaced.
        eps: The radii, in the unit of `Threat.eps`.
        out: The sweep's directory, with a subdirectory per eps.
        settings: Other arguments of `evaluate`. `budget` applies to each eps, `max_queries` to all together.
    """
    from feint.classifiers.eps_validation import resolve_threat
    from feint.classifiers.evaluate import evaluate, has_8_bit_inputs

    threats = _create_threats(threat, eps)
    if isinstance(threat, Threat) and list(threats) != _read_stored_eps_values(out):
        resolved = _create_threats(threat, [resolve_threat(given, True).eps for given in threats.values()])
        if resolved != threats and has_8_bit_inputs(model, inputs, labels):
            threats = resolved
    return run_sweep(
        "classifier",
        list(threats),
        out,
        lambda radius, directory: evaluate(model, inputs, labels, threats[radius], out=directory, **settings),
    )


def sweep_agent(
    policy: Any,
    env: Any,
    threat: "AgentThreat",
    *,
    eps: Iterable[float],
    out: PathLike | None = None,
    **settings: Any,
) -> Sweep:
    """Evaluate an agent at several eps values, on the same clean episodes.

    Args:
        policy: As for `evaluate_agent`, like `env`.
        threat: The threat model, whose eps is replaced.
        eps: The radii, in the unit of the threat model's eps.
        out: The sweep's directory, with a subdirectory per eps.
        settings: Other arguments of `evaluate_agent`. `budget` applies to each eps.
    """
    from feint.agents.engine.context import open_context
    from feint.agents.engine.perturbation import resolve_eps
    from feint.agents.evaluate import evaluate_agent
    from feint.agents.threat_model import ObservationThreat

    threats = _create_threats(threat, eps)
    if isinstance(threat, ObservationThreat) and any(round_eps_to_level(value) != value for value in threats):
        with open_context(policy, env) as context:
            eps = [resolve_eps(given, context.policy.layout).eps or 0.0 for given in threats.values()]
        threats = _create_threats(threat, eps)
    return run_sweep(
        "agent",
        list(threats),
        out,
        lambda radius, directory: evaluate_agent(policy, env, threats[radius], out=directory, **settings),
    )


def run_sweep(
    subject: str, eps_values: list[float], out: PathLike | None, evaluate_at: Callable[[float, Path], Any]
) -> Sweep:
    """Evaluate at each eps in turn, and stop at a run that stays unfinished, as at `max_queries`.

    Args:
        subject: `"classifier"` or `"agent"`.
        eps_values: The radii, in ascending order.
        out: The sweep's directory, or None for a temporary one.
        evaluate_at: Creates or resumes the run at the given eps in the given directory, and returns it.
    """
    sweep_directory = create_temporary_directory() if out is None else Path(out).expanduser()
    directories = [get_run_directory(sweep_directory, eps) for eps in eps_values]
    try:
        with write_store(
            sweep_directory, SWEEP_KIND, {"subject": subject, EPS_VALUES_KEY: eps_values}
        ) as store:
            for index, (eps, directory) in enumerate(zip(eps_values, directories, strict=True)):
                logging.getLogger("feint").info(f"Radius {index + 1} of {len(eps_values)}: eps {eps:.4g}.")
                if index:
                    warm_start_run(directories[index - 1], directory, eps)
                synchronize_query_count(directories, directory)
                run = evaluate_at(eps, directory)
                store.put("begun", {})  # a store with entries refuses other eps values
                if not run.complete:
                    break
            return Sweep.from_store(store)
    except BaseException as error:
        if out is None:  # the temporary directory is deleted when the process exits
            remove_resume_notes(error)
        raise


def _read_stored_eps_values(out: PathLike | None) -> list[float] | None:
    """Return the eps values of the sweep in `out`, which resuming keeps, or None if it has not started."""
    if out is not None:
        with suppress(FeintError), read_store(out) as store:
            return store.identity.get(EPS_VALUES_KEY) if store.has_results else None
    return None


def _create_threats(threat: Any, eps: Iterable[Any]) -> dict[float, Any]:
    """Return `threat` at each distinct eps in ascending order, all validated before the first query."""
    if not isinstance(threat, Settings) or "eps" not in type(threat).model_fields:
        raise FeintError(f"threat is {threat!r}; give a threat model such as feint.Threat(norm='linf')")
    eps_values = list(eps) if isinstance(eps, Iterable) and not isinstance(eps, str) else []
    if not eps_values or any(value is None for value in eps_values):
        raise FeintError(f"eps is {eps!r}; give a list of radii, such as [2 / 255, 4 / 255]")
    threats: list[Any] = [type(threat)(**dict(threat) | {"eps": value}) for value in eps_values]
    threats.sort(key=lambda variant: variant.eps)
    by_directory = {get_run_directory(Path(), variant.eps): variant for variant in threats}
    return {variant.eps: variant for variant in by_directory.values()}
