"""Resolve a model's head against the data, and express multi-label ground truth as classes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feint.classifiers.class_names import NameIndex
from feint.classifiers.data.arrays import as_array
from feint.classifiers.data.config import Data
from feint.classifiers.data.labels import encode_labels
from feint.classifiers.data.loading import load_data
from feint.classifiers.evaluation_set import EvaluationSet
from feint.classifiers.models.base import LoadedModel
from feint.classifiers.models.config import Model
from feint.classifiers.models.heads import Head, HeadDecoder, LabelSet
from feint.classifiers.models.loading import create_head
from feint.core.arrays import Array
from feint.core.errors import FeintError

EMPTY_SET_NAME = "no label"
OTHER_SETS_NAME = "another label set"


def resolve_head(
    model: Model,
    loaded_model: LoadedModel,
    data: Data,
    create_evaluation_set: Callable[[Data], EvaluationSet],
) -> tuple[Head, EvaluationSet]:
    """Determine whether the model is single-label or multi-label.

    Args:
        model: The settings `multi_label`, `threshold`, `attacked_label` and `output_scale`.
        loaded_model: Supplies the defaults that the model declares.
        data: The inputs and labels. Multi-hot labels have shape (inputs, labels).
        create_evaluation_set: Builds the evaluation set from `data`, or from a relabeled copy.

    Returns:
        The head, and an evaluation set whose labels and class names are that head's classes.
    """
    head = create_head(model, loaded_model)
    is_multi_label = model.multi_label
    if is_multi_label is None:
        has_label_sets = _is_multi_hot(data.labels) and (as_array(data.labels).sum(axis=1) != 1).any()
        is_multi_label = loaded_model.multi_label or model.attacked_label is not None or bool(has_label_sets)
    if not is_multi_label:
        evaluation_set = create_evaluation_set(data)
        evaluation_set.dataset.notes.extend(loaded_model.get_notes(evaluation_set.dataset.space))
        is_undetermined = model.multi_label is None and evaluation_set.dataset.labels is None
        return replace(head, may_be_multi_label=is_undetermined), evaluation_set

    model.reject_settings("a multi-label model", "abstain")
    if data.label_column is not None:
        raise FeintError(
            f"labels is the column {data.label_column!r}, but a multi-label model needs one 0/1 column per "
            "label; pass labels as an array of shape (inputs, labels), or 'predicted'"
        )
    is_in_file = data.labels is None or data.label_file is not None
    labels, column_names = data.labels, list(map(str, getattr(data.labels, "columns", ())))
    if is_in_file:
        loaded = load_data(data, loaded_model.input_spec, None)[0]
        labels, column_names = loaded.labels, loaded.class_names or []
    multi_hot = as_array(labels) if _is_multi_hot(labels) else None
    evaluation_set = create_evaluation_set(data if multi_hot is None else replace(data, labels="predicted"))
    names = evaluation_set.dataset.class_names
    if multi_hot is not None and column_names:
        multi_hot, names = _align_columns(multi_hot, column_names, names)
    head = replace(head, label_count=len(names or ()) or None if multi_hot is None else multi_hot.shape[1])
    true_sets: list[LabelSet] | None = None
    if multi_hot is not None:
        true_sets = _list_label_sets(multi_hot)
    elif evaluation_set.dataset.labels is not None:
        true_sets = [(label,) for label in evaluation_set.dataset.labels.tolist()]

    def get_label_name(index: int) -> str:
        return names[index] if names and index < len(names) else f"label {index}"

    if model.attacked_label is not None:
        index = _find_label_index(model.attacked_label, names)
        head, class_names = (
            replace(head, label_index=index),
            [f"not {get_label_name(index)}", get_label_name(index)],
        )
        classes = [int(index in label_set) for label_set in true_sets or ()]
        notes = [f"The model is multi-label: success is a changed decision for {get_label_name(index)}."]
    else:
        label_sets = sorted(set(true_sets or _predict_label_sets(model, loaded_model, head, evaluation_set)))
        head = replace(head, label_sets=tuple(label_sets))
        class_names = [
            " + ".join(map(get_label_name, label_set)) or EMPTY_SET_NAME for label_set in label_sets
        ]
        class_names.append(OTHER_SETS_NAME)
        class_by_set = {label_set: index for index, label_set in enumerate(label_sets)}
        classes = [class_by_set[label_set] for label_set in true_sets or ()]
        notes = ["The model is multi-label: each label set is a class, and success is any change of the set."]
        if true_sets is None:
            notes.append(
                f"Reading the clean label sets took {len(evaluation_set.indices):,} further queries."
            )

    evaluation_set = create_evaluation_set(
        replace(data, labels=classes or "predicted", class_names=class_names)
    )
    evaluation_set.dataset.notes.extend(notes + loaded_model.get_notes(evaluation_set.dataset.space))
    return head, evaluation_set


def _is_multi_hot(labels: Any) -> bool:
    if labels is None or isinstance(labels, str):
        return False
    values = as_array(labels)
    return values.ndim == 2 and values.shape[1] > 1 and bool(np.isin(values, (0, 1)).all())


def _align_columns(
    multi_hot: Array, column_names: list[str], class_names: list[str] | None
) -> tuple[Array, list[str] | None]:
    """Return `multi_hot`, shape (inputs, columns), with its columns in the model's order, and their names.

    Columns are matched to `class_names` by name, and numbers are label indices. If no name matches, as for a
    model with placeholder names, the columns keep their order.
    """
    name_index = NameIndex(class_names or ())
    matches = [name_index.find_indices(name) for name in column_names]
    if not any(matches) and not all(map(str.isdecimal, column_names)):
        return multi_hot, class_names or column_names
    indices = encode_labels(column_names, len(column_names), class_names, "the header of labels")
    aligned = np.zeros((len(multi_hot), max(len(class_names or ()), indices.max() + 1)), int)
    aligned[:, indices] = multi_hot
    return aligned, class_names


def _list_label_sets(multi_hot: Array) -> list[LabelSet]:
    return [tuple(np.flatnonzero(row).tolist()) for row in multi_hot]


def _find_label_index(label: int | str, names: Sequence[str] | None) -> int:
    matches = NameIndex(names or ()).find_indices(label) if isinstance(label, str) else []
    if len(matches) == 1:
        return matches[0]
    if not str(label).isdecimal():
        raise FeintError(f"attacked_label is {label!r}; pass one of the class names, or an index from 0")
    return int(label)


def _predict_label_sets(
    model: Model, loaded_model: LoadedModel, head: Head, evaluation_set: EvaluationSet
) -> list[LabelSet]:
    """Query each clean input once. The classes must be known before the engine starts."""
    if model.max_queries is not None:
        raise FeintError(
            "max_queries cannot cover the queries that read a multi-label model's clean label sets; "
            "pass labels or attacked_label, or remove max_queries"
        )
    dataset, decoder, label_sets = evaluation_set.dataset, HeadDecoder(replace(head, label_sets=())), []
    with loaded_model.open_adapter(dataset.space) as adapter:
        read_input = dataset.get_raw_input if adapter.takes_raw else dataset.get_unit_input
        for start in range(0, len(evaluation_set.indices), adapter.batch_size):
            batch = np.stack(
                [read_input(index) for index in evaluation_set.indices[start : start + adapter.batch_size]]
            )
            margins = decoder.compute_margins(adapter.predict(batch), len(batch))
            assert margins is not None
            if np.isnan(margins).any():
                raise FeintError("the model returned NaN or infinity for a clean input; check the model")
            label_sets += _list_label_sets(margins > 0)
    return label_sets
