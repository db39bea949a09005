"""Open a model for the input space and the classes of a run that evaluated another model."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feint.classifiers.class_names import NameIndex
from feint.classifiers.data.base import InputSpec
from feint.classifiers.data.class_names import split_wordnet_ids
from feint.classifiers.data.config import Data
from feint.classifiers.data.dataset import Dataset
from feint.classifiers.engine.config import RunConfig
from feint.classifiers.engine.named_outputs import ClassVocabulary
from feint.classifiers.input_space import InputSpace
from feint.classifiers.methods.base import FIRST_UNLISTED_CLASS
from feint.classifiers.models.base import LoadedModel, ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.models.heads import Head
from feint.classifiers.models.loading import create_head, load_model, open_with_head
from feint.classifiers.results import Run
from feint.classifiers.table_space import TableSpace
from feint.classifiers.threat_model import Threat
from feint.core.errors import FeintError


@dataclass(frozen=True)
class ReplayModel:
    """A model that is open for a run's inputs."""

    settings: Model
    name: str
    adapter: ModelAdapter
    config: RunConfig
    """The oracle's settings. They have label access, which every model provides."""
    class_map: Mapping[int, int]
    """The model's index of each of the run's classes. A class without an entry has the same index."""
    notes: list[str]

    def has_identity_of(self, run: Run) -> bool:
        """Return whether the hashes and settings match those of the model that `run` evaluated."""
        return _normalize_json(self.adapter.identity) == run.identity["model"]


@contextmanager
def open_replay_model(
    model: Any, run: Run, inputs: Any = None, *, is_own_run: bool = False
) -> Iterator[ReplayModel]:
    """Load `model`, and open it for the inputs and classes of `run`. This sends no queries.

    Args:
        model: As for `evaluate`.
        run: Supplies the input space, the class names, and the label sets of a multi-label head.
        inputs: The run's table, from which the column types are read. It is ignored for images.
        is_own_run: Whether `run` evaluated `model`, so that its classes are in the model's order.
    """
    model = model if isinstance(model, Model) else Model(model)
    loaded_model = load_model(model)
    space, head = (
        _restore_space(run, inputs, loaded_model.input_spec),
        _restore_head(run, model, loaded_model),
    )
    class_names, class_map = _get_listed_names(run), {}
    if loaded_model.input_spec.class_names and not (head.is_multi_label or is_own_run):
        model_names, _ = split_wordnet_ids(list(loaded_model.input_spec.class_names))
        if class_map := _map_classes(run, model_names):
            class_names = model_names
        class_names = class_names or model_names
    abstain = model.abstain
    config = RunConfig(
        Threat(access="label"),
        space,
        methods=(),
        budget=1,
        seed=0,
        is_targeted=run.targeted,
        iterate_starting_points=lambda *_: iter(()),
        class_names=class_names or None,
        abstain_class=None if abstain is None else ClassVocabulary(class_names).get_class_index(abstain),
        is_stochastic=model.random,
    )
    notes = loaded_model.get_notes(space)
    if any(source != target for source, target in class_map.items()):
        notes = [*notes, "The model has another class order than the run, so classes were matched by name."]
    with open_with_head(loaded_model, space, head) as adapter:
        yield ReplayModel(model, loaded_model.name, adapter, config, class_map, notes)


def _restore_space(run: Run, inputs: Any, input_spec: InputSpec) -> InputSpace:
    form = run.form
    shape, dtype, (low, high) = tuple(form["shape"]), np.dtype(form["dtype"]), form["bounds"]
    if "features" not in form:
        return InputSpace(shape, dtype, form["layout"], low, high)
    if inputs is None and run.call and (data := Data(**run.call["inputs"])).path and data.path.exists():
        inputs = data
    if inputs is not None:
        space = Dataset(inputs if isinstance(inputs, Data) else Data(inputs), input_spec).space
        actual_form = _normalize_json(space.stored_format)
        for key in ("features", "categories", "dtype"):
            if actual_form.get(key) != form[key]:
                raise FeintError(
                    f"the table, as this model reads it, differs from the run's in its {key}; "
                    "pass the run's data as inputs, with its settings"
                )
        return space
    if form["categories"]:
        raise FeintError("the run's table has categorical columns, whose types are not stored; pass inputs")
    feature_indices = np.arange(shape[0])
    return TableSpace(
        shape,
        dtype,
        form["layout"],
        np.array(low),
        np.array(high),
        feature_names=tuple(form["features"]),
        frozen_mask=np.isin(feature_indices, form["frozen"]),
        integer_mask=np.isin(feature_indices, form["integer"]),
        categories={},
        uses_data_frames=False,
    )


def _restore_head(run: Run, model: Model, loaded_model: LoadedModel) -> Head:
    """Return the model's own threshold and scale, with the label sets that are the run's classes."""
    stored = run.identity["model"].get("head", {})
    label_sets = stored.get("label_sets")
    head = replace(
        create_head(model, loaded_model),
        label_index=stored.get("label_index"),
        label_sets=None if label_sets is None else tuple(map(tuple, label_sets)),
        label_count=stored.get("label_count"),
    )
    is_multi_label = model.multi_label
    if is_multi_label is None and (loaded_model.multi_label or model.attacked_label is not None):
        is_multi_label = True
    if is_multi_label not in (None, head.is_multi_label):
        raise FeintError(
            "of the run's model and this one, only one is multi-label; set multi_label as the run did"
        )
    return head


def _get_listed_names(run: Run) -> list[str]:
    """Return the run's class list. Names that the model returned without one encode their own indices."""
    vocabulary, names = ClassVocabulary(None), run.class_names
    if all(vocabulary.get_class_index(name) == index for index, name in names.items()):
        return []
    return [names[index] for index in range(len(names)) if index in names]


def _map_classes(run: Run, model_names: Sequence[str]) -> dict[int, int]:
    """Match the run's classes with `model_names`. The result is empty if they share no name."""
    name_index, class_map = NameIndex(model_names), {}
    for index, name in run.class_names.items():
        if matches := name_index.find_indices(name):
            class_map[index] = index if index in matches else matches[0]
    used_classes = {value for record in run.metrics.fooled_records for value in (record.label, record.target)}
    for index in run.class_names.keys() - class_map.keys():
        if index in used_classes and (class_map or index >= FIRST_UNLISTED_CLASS):
            raise FeintError(
                f"the run has the class {run.class_names[index]!r}, which the model's class names lack; "
                "replay on a model with the run's classes"
            )
    return class_map


def _normalize_json(value: Any) -> Any:
    return json.loads(json.dumps(value))
