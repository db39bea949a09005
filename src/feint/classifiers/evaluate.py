"""Evaluate a classifier: validate the arguments, open the data, model and store, and run the engine."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from feint.classifiers.data.class_names import IMAGENET_CLASS_COUNT, get_imagenet_ids
from feint.classifiers.data.config import Data
from feint.classifiers.data.dataset import Dataset
from feint.classifiers.diagnostics import diagnose_input_mismatch
from feint.classifiers.engine.config import RunConfig
from feint.classifiers.engine.named_outputs import ClassVocabulary
from feint.classifiers.engine.oracle import ModelOracle
from feint.classifiers.engine.resume import check_resumable, serialize_call
from feint.classifiers.engine.runner import attack_pending_inputs
from feint.classifiers.eps_validation import resolve_threat, validate_eps
from feint.classifiers.evaluation_set import SUBSET_SEED, EvaluationSet
from feint.classifiers.head_setup import resolve_head
from feint.classifiers.methods import list_compatible_methods, select_methods
from feint.classifiers.methods.base import Method
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.models.loading import ResolvedModel, load_model, open_with_head
from feint.classifiers.models.surrogates import open_surrogates
from feint.classifiers.results import Run
from feint.classifiers.storage import KIND
from feint.classifiers.threat_model import Threat
from feint.classifiers.white_box.records import read_reference
from feint.classifiers.white_box.reference import run_reference, time_search, validate_options
from feint.core.arrays import LEVELS
from feint.core.errors import FeintError
from feint.core.parallel import Workers
from feint.core.settings import validate_integer
from feint.core.storage import PathLike, read_store, write_store


def evaluate(
    model: Any,
    inputs: Any,
    labels: Any = None,
    threat: Threat | None = None,
    *,
    budget: int = 1000,
    seed: int = 0,
    method: str | Method | Sequence[str | Method] = "auto",
    targets: Any = None,
    starts: Any = None,
    surrogates: Any = None,
    out: PathLike | None = None,
    workers: Workers = 1,
    white_box: bool = True,
    white_box_seconds: float | None = None,
) -> Run:
    """Search for an adversarial example of each input, within the threat model and the query budget.

    Args:
        model: A model file, a Hugging Face name or directory, a URL, a torch module, a scikit-learn style
            estimator, a callable on a batch, or a `Model`.
        inputs: An array, tensor, dataset or data frame, the path of a `.npz` file, CSV file or image
            directory, or a `Data`.
        labels: One class per input, or the name of a table's column. Defaults to the labels in the data,
            else to the model's own predictions, which `"predicted"` selects explicitly.
        threat: The threat model: the attacker's access (score-based or decision-based), norm and eps.
        budget: Maximum number of queries per input, including the clean query.
        seed: Seed of every random choice of the attack. It does not change the subset that a `limit` selects.
        method: A method name, a configured method, or a list of them that shares the budget.
        targets: One target class per input, or `"next"`, for a targeted attack.
        starts: The starting points of targeted attacks. Defaults to the other inputs.
        surrogates: Torch or Hugging Face models with the model's classes, whose gradients guide the attack.
        out: Output directory, which stores each record as its attack finishes. Repeating the call resumes
            the run, and a larger `budget` extends it.
        workers: A number of local processes, or a Dask cluster as an address or a client.
        white_box: Whether to attack the inputs that held with APGD afterwards, outside the budget, for
            `Run.white_box_robust_accuracy`. It needs torch and a differentiable model.
        white_box_seconds: The time limit of that attack. Defaults to the search's time, and at least 10.

    Returns:
        The run, with one record per input.

    Raises:
        FeintError: If an argument is invalid, or does not match the run stored in `out`.
    """
    if not isinstance(threat, Threat):
        raise FeintError(
            f"threat is {threat!r}; pass a threat model such as feint.Threat(norm='linf', eps=8 / 255)"
        )
    budget, seed = validate_integer("budget", budget, minimum=1), validate_integer("seed", seed, minimum=0)
    validate_options(white_box, white_box_seconds)
    surrogates = (
        surrogates if isinstance(surrogates, list | tuple) else [surrogates] * (surrogates is not None)
    )
    methods = select_methods(method, threat, targets is not None, bool(surrogates))
    model, data = _wrap_sources(model, inputs, labels)
    starts = starts if starts is None or isinstance(starts, Data) else Data(starts)

    loaded_model = load_model(model)
    stored_identity, stored_plan = _read_stored_settings(out)
    # A stored run keeps its subset and its radius. Without subset_seed, it was sampled with its seed.
    subset_seed = stored_plan.get("subset_seed", seed) if stored_plan else SUBSET_SEED
    head, evaluation_set = resolve_head(
        model,
        loaded_model,
        data,
        lambda source: EvaluationSet(source, targets, starts, subset_seed, loaded_model.input_spec),
    )
    space = evaluation_set.dataset.space
    given_eps = threat.eps
    if stored_identity.get("threat") != threat.model_dump():
        threat = resolve_threat(threat, space.is_quantized)
    radius_notes = validate_eps(threat, space)
    if threat.eps and threat.eps != given_eps:
        radius_notes.append(f"eps {given_eps:g} was read as {threat.eps * LEVELS:.0f}/255.")
    example_input = evaluation_set.dataset.get_raw_input(evaluation_set.indices[0])
    with (
        open_with_head(loaded_model, space, head) as adapter,
        open_surrogates(surrogates, space, example_input) as loaded_surrogates,
    ):

        def create_config(evaluation_set: EvaluationSet) -> RunConfig:
            vocabulary = ClassVocabulary(evaluation_set.dataset.class_names)
            return RunConfig(
                threat,
                space,
                methods,
                budget,
                seed,
                is_targeted=evaluation_set.targets is not None,
                iterate_starting_points=evaluation_set.starting_points.iterate_starting_points,
                class_names=evaluation_set.dataset.class_names,
                highest_class=evaluation_set.find_highest_class(),
                surrogates=loaded_surrogates,
                abstain_class=None if model.abstain is None else vocabulary.get_class_index(model.abstain),
                is_stochastic=model.random,
            )

        config = create_config(evaluation_set)
        _check_gradient_access(config, adapter)
        if needs_class_count := evaluation_set.dataset.has_only_imagenet_ids:
            class_count = len(stored_plan.get("class_names") or ()) or _query_class_count(
                evaluation_set, config, adapter
            )
            if class_count != len(evaluation_set.dataset.class_entries) and (
                imagenet_ids := get_imagenet_ids(class_count)
            ):
                evaluation_set = EvaluationSet(
                    data,
                    targets,
                    starts,
                    subset_seed,
                    replace(loaded_model.input_spec, class_names=imagenet_ids),
                )
                evaluation_set.dataset.notes.extend(loaded_model.get_notes(space))
                config = create_config(evaluation_set)
        identity = {
            "threat": threat.model_dump(),
            "method": [{"name": method.name, **method.model_dump(mode="json")} for method in methods],
            "seed": seed,
            **evaluation_set.identity,
            "model": adapter.identity,
            "list of surrogates": [surrogate.adapter.identity for surrogate in loaded_surrogates],
        }
        with write_store(out, KIND, identity) as store:
            if needs_class_count and not stored_plan:
                store.put("setup/class count", {"queries": 1})
            check_resumable(store, evaluation_set, config, model, adapter)
            plan = {
                "budget": budget,
                "max_queries": model.max_queries,
                "indices": evaluation_set.indices,
                "subset_seed": subset_seed,
                "labelled": evaluation_set.dataset.labels is not None,
                "white_box": config.is_white_box,
                "abstain": config.abstain_class,
                "class_names": evaluation_set.dataset.class_names,
                "model": loaded_model.name,
                "notes": radius_notes + evaluation_set.dataset.notes,
                "versions": (store.get("plan") or {}).get("versions", {}),  # those of the last search
                "input_paths": [str(path) for item in (data, starts) if item for path in item.file_paths],
                "call": None
                if loaded_surrogates
                else serialize_call(model, data, starts, evaluation_set.targets),
            }
            store.put("plan", plan)
            with time_search(store, white_box):
                attack_pending_inputs(
                    store, evaluation_set, config, ResolvedModel(**vars(model), head=head), adapter, workers
                )
            run = Run.from_store(store)
            mismatch = diagnose_input_mismatch(run)
            if white_box and run.complete and not mismatch:
                get_input = evaluation_set.dataset.get_raw_input
                run_reference(store, run.records, get_input, config, adapter, white_box_seconds)
                run = replace(run, white_box_reference=read_reference(store))
    if mismatch:
        raise FeintError(mismatch)
    return run


def has_8_bit_inputs(model: Any, inputs: Any, labels: Any) -> bool:
    """Return whether `evaluate` searches on the 8-bit grid for these arguments. It sends no query."""
    model, data = _wrap_sources(model, inputs, labels)
    return Dataset(data, load_model(model).input_spec).space.is_quantized


def _wrap_sources(model: Any, inputs: Any, labels: Any) -> tuple[Model, Data]:
    data = inputs if isinstance(inputs, Data) else Data(inputs)
    data = data if labels is None else replace(data, labels=labels)
    return model if isinstance(model, Model) else Model(model), data


def _read_stored_settings(out: PathLike | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the identity and the plan of the run in `out`. Both are empty if there is nothing to resume."""
    if out is not None:
        with suppress(FeintError), read_store(out) as store:  # write_store reports an unusable directory
            if store.has_results:
                return store.identity, store.get("plan") or {}
    return {}, {}


def _query_class_count(evaluation_set: EvaluationSet, config: RunConfig, adapter: ModelAdapter) -> int:
    """Return the model's number of classes, at the cost of one query.

    A model that returns only labels is taken to have ImageNet's classes if its label is out of range.
    """
    dataset = evaluation_set.dataset
    label_count = len(dataset.class_entries)
    (output,) = ModelOracle(adapter, config).query_raw_inputs(
        [dataset.get_raw_input(evaluation_set.indices[0])]
    )
    if output.dtype.kind == "f":
        return len(output)
    return (
        IMAGENET_CLASS_COUNT
        if output.ndim == 0 and label_count <= output < IMAGENET_CLASS_COUNT
        else label_count
    )


def _check_gradient_access(config: RunConfig, adapter: ModelAdapter) -> None:
    if (name := next((method.name for method in config.methods if method.gradient_loss), None)) is None:
        return
    if adapter.load_network is None:
        raise FeintError(
            f"{name} is a white-box method and needs the model as a torch module or an ONNX file, but "
            f"{adapter.no_gradient_reason}. "
            f"Methods that fit: {', '.join(list_compatible_methods(config.threat, config.is_targeted))}"
        )
    adapter.load_network()  # reports an unsupported ONNX operator before the first query
