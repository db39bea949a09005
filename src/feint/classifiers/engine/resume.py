"""Resume a stored run: check the new call against it, and store and load the call for `feint resume`."""

from collections.abc import Mapping, Set
from typing import Any

from feint.classifiers.data.arrays import as_array
from feint.classifiers.data.config import Data
from feint.classifiers.engine.budget import QueryLimiter
from feint.classifiers.engine.config import RunConfig
from feint.classifiers.engine.model_identity import ModelIdentityTest
from feint.classifiers.engine.oracle import ModelOracle
from feint.classifiers.engine.revision import discard_unconfirmed_outputs, reopen_held_records
from feint.classifiers.evaluation_set import EvaluationSet
from feint.classifiers.methods import METHODS
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.models.fingerprint import compute_fingerprint
from feint.classifiers.models.remote_config import Served
from feint.classifiers.storage import get_returned_names
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.storage import Store

CLEAN_REPLAY_COUNT = 4
"""Maximum number of clean inputs that a resume replays to identify the model."""
NEW_RUN_ADVICE = "or pass a new output directory for a new run"
REPEAT_CALL_ADVICE = "to resume it, repeat the call or command with the same out"


def check_resumable(
    store: Store, evaluation_set: EvaluationSet, config: RunConfig, model: Model, adapter: ModelAdapter
) -> None:
    """Raise `FeintError` if the stored run has a larger budget, another `abstain` or another model."""
    fingerprint = compute_fingerprint(model.source)
    if (plan := store.get("plan")) is None or not store.has_results:
        store.put("weights", fingerprint or {})
        return
    if config.budget < plan["budget"]:
        raise FeintError(
            f"the stored run has a budget of {plan['budget']}, more than {config.budget}; "
            f"keep or raise it, {NEW_RUN_ADVICE}"
        )
    if plan.get("abstain", config.abstain_class) != config.abstain_class:
        raise FeintError(
            "the stored run has a different abstain, which changes what counts as a success; "
            f"restore it to resume, {NEW_RUN_ADVICE}"
        )
    if not adapter.identity.get("file"):  # a file's hash is part of the run's identity
        _check_same_model(store, evaluation_set, config, model, adapter, fingerprint)


def _check_same_model(
    store: Store,
    evaluation_set: EvaluationSet,
    config: RunConfig,
    model: Model,
    adapter: ModelAdapter,
    fingerprint: dict[str, str] | None,
) -> None:
    stored_fingerprint = store.get("weights")
    is_comparable = bool(
        fingerprint and stored_fingerprint and stored_fingerprint["version"] == fingerprint["version"]
    )
    is_refitted = is_comparable and stored_fingerprint != fingerprint
    has_same_weights = "weights" in adapter.identity or (is_comparable and not is_refitted)
    limiter = QueryLimiter(store, model, adapter)
    oracle = ModelOracle(adapter, config, limiter.charge_queries)
    oracle.vocabulary.register_names(get_returned_names(store).values())
    test = ModelIdentityTest(store, evaluation_set, oracle, CLEAN_REPLAY_COUNT, is_thorough=is_refitted)
    if is_refitted and not test.has_exact_scores:  # only exact scores can show that a refit is equivalent
        raise FeintError(
            f"the estimator has different parameters than before; use the same model, {NEW_RUN_ADVICE}"
        )
    if limiter.remaining < test.replay_count:
        if has_same_weights:
            return
        raise FeintError(
            f"max_queries leaves {limiter.remaining:,} queries, but {test.replay_count} are needed to check "
            "that the model is unchanged; raise max_queries (--max-queries), or read the run with load_run"
        )
    if (index := test.find_changed_input()) is None:
        # Only a plan from 0.3.0 lacks subset_seed. That release stored no candidates of held inputs.
        if not (test.is_conclusive or has_same_weights or "subset_seed" in store["plan"]):
            reopen_held_records(store)
    elif not (test.has_changed_shape and discard_unconfirmed_outputs(store)):
        raise FeintError(
            f"the model answers {evaluation_set.dataset.describe_input(index)} differently than the stored "
            f"run's did; use the same model, {NEW_RUN_ADVICE}"
        )


def serialize_call(model: Model, data: Data, starts: Data | None, targets: Array | None) -> Any:
    """Return the arguments of `evaluate` as JSON, or None if a source is a Python object or has a secret."""
    arguments: dict[str, Model | Data] = {"model": model, "inputs": data}
    arguments |= {"starts": starts} if starts else {}
    call = {}
    for name, argument in arguments.items():
        if (source := _serialize_source(argument)) is None:
            return None
        settings = {key: _convert_to_json(value) for key, value in vars(argument).items() if key != "source"}
        call[name] = settings | {"source": source}
    return call | {"targets": _convert_to_json(targets)}


def load_stored_call(store: Store) -> dict[str, Any]:
    """Return the keyword arguments with which `evaluate` resumes the run in `store`."""
    plan, identity = store.get("plan"), store.identity
    if not plan or not plan["call"] or any(method["name"] not in METHODS for method in identity["method"]):
        raise FeintError(
            "this run's model, data or method is a Python object, not a file, or holds a secret; "
            f"{REPEAT_CALL_ADVICE}"
        )
    call = plan["call"]
    # A run directory is untrusted input, so it must not cause code to be executed.
    if call["model"].get("trust_code"):
        raise FeintError(
            "the stored call has trust_code=True, and resume never executes code named by a run "
            f"directory; {REPEAT_CALL_ADVICE}"
        )
    source = call["model"]["source"]
    return {
        "model": Model(
            **call["model"] | {"source": Served(**source) if isinstance(source, dict) else source}
        ),
        "inputs": Data(**call["inputs"]),
        "starts": Data(**call["starts"]) if "starts" in call else None,
        "targets": call["targets"],
        "threat": Threat(**identity["threat"]),
        "method": [METHODS[settings.pop("name")](**settings) for settings in identity["method"]],
        "seed": identity["seed"],
        "budget": plan["budget"],
    }


def _serialize_source(argument: Model | Data) -> Any:
    if isinstance(argument.source, Served):
        return argument.source.to_stored_settings()
    return str(argument.path) if argument.path else getattr(argument, "hub_name", None)


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Set):
        return [_convert_to_json(item) for item in value]
    array = as_array(value)
    return (array.astype(str) if array.dtype.kind == "S" else array).tolist()
