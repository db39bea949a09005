"""Cross-replay: try each compared run's adversarial examples on the models of the other runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from feint.classifiers.metrics import ClassifierMetrics
from feint.classifiers.models.config import Model
from feint.classifiers.records import Record
from feint.classifiers.replay.model_setup import open_replay_model
from feint.classifiers.replay.results import Replay, collect_replay_warnings
from feint.classifiers.replay.runner import replay_examples
from feint.classifiers.results import Run
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.formatting import format_count, format_percent
from feint.core.results import RunWarning

MIN_EXPOSED_FRACTION = 0.05
"""Loss of robust accuracy to other runs' examples from which the note on it is a warning."""


@dataclass(frozen=True)
class CrossReplay:
    """The replays of the other runs' examples on one run's model."""

    replays: Mapping[str, Replay] = field(default_factory=dict)
    """By the name of the run that found the examples."""
    failure: str | None = None
    """Why examples that could lower the run's result were not replayed."""

    def compute_worst_case(self, run: Run) -> ClassifierMetrics:
        """Return the metrics of `run` with the worst result per input over its search and the replays."""
        return run.metrics.merge_replays(record for item in self.replays.values() for record in item.records)


def cross_replay_runs(
    runs: Mapping[str, Run], eps: float, models: Mapping[str, Any], inputs: Any = None
) -> dict[str, CrossReplay]:
    """Replay, on each run's model, the other models' examples for the inputs that held in that run.

    Args:
        runs: Runs on the same inputs, by name.
        eps: The radius of the comparison. More distant examples are not replayed.
        models: The models that the caller passed, by run name. Any other model is loaded only if its run's
            stored call names an unchanged local file that executes no code.
        inputs: As for `open_replay_model`.

    Returns:
        The result for each run, by name.

    Raises:
        FeintError: If a model in `models` is not the one that its run evaluated, or fails.
    """
    results = {}
    for name, run in runs.items():
        sources = {
            source_name: (source, records)
            for source_name, source in runs.items()
            if not _is_same_model(source, run, models.get(source_name), models.get(name))
            and (records := _select_examples(source, run, eps))
        }
        if not sources:
            results[name] = CrossReplay()
        elif name in models:
            results[name] = _replay_sources(name, run, sources, models[name], inputs)
        else:
            try:
                results[name] = _replay_sources(name, run, sources, _restore_model(run), inputs)
            except FeintError as error:  # the stored runs are still comparable
                results[name] = CrossReplay(failure=str(error))
    return results


def collect_cross_replay_warnings(run: Run, cross_replay: CrossReplay, eps: float) -> list[RunWarning]:
    """Return what `cross_replay` shows about the search of `run`, at the radius `eps`."""
    if cross_replay.failure:
        message = (
            f"The other runs' examples were not tried on this model: {cross_replay.failure.rstrip('.')}. A "
            "defense that only blinds the search would go unnoticed. Pass models= to feint.compare, or use "
            "`feint replay RUN MODEL`."
        )
        return [RunWarning("replay-skipped", "No replay", message)]
    if not (replays := cross_replay.replays):
        return []
    worst_case = cross_replay.compute_worst_case(run)
    own, worst = (metrics.compute_robust_accuracy(eps).value for metrics in (run.metrics, worst_case))
    records = [record for replay in replays.values() for record in replay.records]
    fooled_count = len({record.index for record in records if record.status == "fooled"})
    message = (
        f"Of {format_count(len({record.index for record in records}), 'input')} that held here and had an "
        f"example in {', '.join(replays)}, that example fooled this model on {fooled_count:,}."
    )
    if worst < own:
        message += (
            f" The comparison uses the worst case per input, {format_percent(worst)}, and not this run's "
            f"{format_percent(own)}."
        )
    warning = RunWarning("replay", "Replay", message, "info")
    if fooled_count >= MIN_EXPOSED_FRACTION * run.size:
        message += " Its search missed examples that exist, as under a defense that only blinds the search."
        warning = RunWarning("search-blinded", "Blinded search", message)
    model_warnings = (item for replay in replays.values() for item in collect_replay_warnings(replay))
    return [warning, *dict.fromkeys(model_warnings)]


def _replay_sources(
    name: str, run: Run, sources: Mapping[str, tuple[Run, list[Record]]], model: Any, inputs: Any
) -> CrossReplay:
    model = model if isinstance(model, Model) else Model(model)
    if model.random is None and run.metrics.stochastic_input_count:
        model = replace(model, random=True)
    with open_replay_model(model, run, inputs, is_own_run=True) as opened_model:
        if not opened_model.has_identity_of(run):
            raise FeintError(
                f"{opened_model.name} has other weights or settings than the model that {name} evaluated"
            )
        return CrossReplay(
            {
                source_name: replay_examples(source, _convert_layout(records, source, run), opened_model)
                for source_name, (source, records) in sources.items()
            }
        )


def _convert_layout(records: list[Record], source: Run, run: Run) -> list[Record]:
    """Return `records` of `source` with their arrays in the shape and layout of the inputs of `run`."""
    if source.form == run.form:
        return records

    def convert_array(array: Any) -> Array:
        array = np.moveaxis(array, 2, 0) if source.form["layout"] == "hwc" else array
        if run.form["layout"] != "hwc":
            return array.reshape(run.form["shape"])
        return np.moveaxis(array.reshape(-1, *run.form["shape"][:2]), 0, 2)

    return [
        replace(
            record, adversarial=convert_array(record.adversarial), original=convert_array(record.original)
        )
        for record in records
    ]


def _restore_model(run: Run) -> Model:
    """Return the model of the stored call. A run directory is untrusted, so it may only name a local file."""
    if run.call is None:
        raise FeintError("its model or data was a Python object, or needed credentials")
    settings = run.call["model"]
    if settings.get("trust_code"):
        raise FeintError("loading it can execute code")
    if not (isinstance(source := settings["source"], str) and Path(source).is_absolute()):
        raise FeintError("it is not a local file, and a comparison contacts no server unasked")
    if not Path(source).exists():
        raise FeintError(f"{source} no longer exists")
    return Model(**settings | {"max_queries": None})


def _is_same_model(first: Run, second: Run, first_model: Any, second_model: Any) -> bool:
    """Compare the models by hash. Models without one are compared as objects if passed, else by name."""
    identity = first.identity["model"]
    if first is second or identity != second.identity["model"]:
        return first is second
    if identity.keys() & {"file", "weights"}:
        return True
    if first_model is None and second_model is None:
        return first.model == second.model
    return first_model is second_model


def _select_examples(source: Run, run: Run, eps: float) -> list[Record]:
    """Return the records of `source` with an example within `eps`, for inputs that are robust in `run`."""
    pairs = zip(source.records, run.records, run.metrics.get_robust_mask(eps), strict=True)
    return [
        record
        for record, own_record, is_robust in pairs
        if is_robust
        and record.status == "fooled"
        and record.label == own_record.label
        and (source.threat.eps is not None or record.is_fooled_within(eps))
    ]
