"""Encode labels (indices, class values, names or one-hot rows) as class indices."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from feint.classifiers.class_names import NameIndex, fold_case
from feint.classifiers.data.arrays import as_array
from feint.classifiers.data.base import format_name_list
from feint.classifiers.data.class_names import strip_to_wordnet_id
from feint.core.arrays import Array
from feint.core.errors import FeintError

LABEL_COLUMN_NAMES = (
    *("label", "labels", "true label", "class", "class id", "class name", "target", "category", "y"),
)
"""Normalized names of label columns, in order of precedence."""
MISSING_LABEL = "nan"
"""The string form of an empty cell."""


def encode_labels(
    labels: Any,
    input_count: int,
    class_names: Sequence[str] | None,
    parameter_name: str = "labels",
    class_values: Sequence[float] | None = None,
    wordnet_indices: Mapping[str, int] | None = None,
) -> Array:
    """Convert one label per input to the model's class indices.

    Args:
        labels: Numbers or names, shape (N,) or (N, 1); or one-hot rows, shape (N, classes).
        input_count: The expected N.
        class_names: The model's classes in order.
        parameter_name: The name of `labels` in error messages.
        class_values: The label value of each class. If None, numbers are class indices.
        wordnet_indices: The class index of each WordNet id.

    Returns:
        int64 array of shape (N,).
    """
    values = as_array(labels)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all():
        if (invalid_rows := np.flatnonzero(values.sum(axis=1) != 1)).size:
            row = invalid_rows[0]
            raise FeintError(
                f"{parameter_name} marks {values[row].sum():g} classes for input {row} (zero-based); "
                "mark exactly one, or declare the model multi-label (multi_label=True, or --multi-label)"
            )
        values, class_values = values.argmax(axis=1), None
    if values.shape != (input_count,):
        raise FeintError(
            f"{parameter_name} has the shape {values.shape}; pass one class for each of {input_count} inputs"
        )
    if strings := _extract_strings(values):
        values = _encode_strings(strings, None if class_values else class_names, wordnet_indices or {})
    values = values.astype(np.float64)
    if (is_missing := np.isnan(values)).any():
        raise FeintError(
            f"{parameter_name} has no class for input {is_missing.argmax()}; add one, or remove the input"
        )
    if class_values:
        return _encode_class_values(values, class_values, parameter_name)
    if (is_invalid := ~((values >= 0) & (values < 2**31) & (values == np.floor(values)))).any():
        raise FeintError(
            f"{parameter_name} contains {values[is_invalid][0]:g}; class indices are non-negative integers"
        )
    return values.astype(np.int64)


def validate_class_names(names: Any) -> list[str]:
    """Return `names` as a list. A mapping or a set is rejected, since its order may not be the model's."""
    if isinstance(names, str | Mapping | Set) or not all(isinstance(name, str) for name in names):
        raise FeintError(f"class_names is {names!r:.60}; pass a list of strings, in the model's order")
    return list(names)


def infer_class_names(labels: Any) -> list[str] | None:
    """Return the distinct label names, sorted: the assumed class order. None if the labels are numbers."""
    counts = Counter(map(strip_to_wordnet_id, _extract_strings(as_array([] if labels is None else labels))))
    del counts[MISSING_LABEL]
    if numbers := list(filter(_is_numeric_label, counts)):
        if name := next((label for label in counts if not _is_numeric_label(label)), None):
            raise FeintError(f"the labels mix numbers ({numbers[0]}) and names ({name!r}); use only one type")
        return None
    names = {fold_case(label): label for label, _ in reversed(counts.most_common())}
    # If a name occurs in several letter cases, case is not significant for the order either.
    return sorted(names.values(), key=None if len(names) == len(counts) else fold_case) or None


def get_next_classes(labels: Array) -> Array:
    """Return, for each label, the next higher class that occurs in `labels`, wrapping around."""
    classes = np.unique(labels)
    return classes[(np.searchsorted(classes, labels) + 1) % len(classes)]


def _extract_strings(values: Array) -> list[str]:
    """Return the elements as stripped strings, or [] for a numeric array."""
    if values.dtype.kind not in "OSUT":
        return []
    elements = (values.astype(str) if values.dtype.kind == "S" else values).ravel().tolist()
    return [MISSING_LABEL if element is None else str(element).strip() for element in elements]


def _encode_strings(
    labels: list[str], class_names: Sequence[str] | None, wordnet_indices: Mapping[str, int]
) -> Array:
    """Return the number or class index of each label, and NaN for a missing label."""
    distinct_labels = dict.fromkeys(labels)
    is_numeric = all(_is_numeric_label(label) or label == MISSING_LABEL for label in distinct_labels)
    if is_numeric and not {*distinct_labels} <= {name.strip() for name in class_names or ()}:
        return np.array([float(label.replace(",", ".")) for label in labels])
    name_index, matches = NameIndex(class_names or ()), {}
    for label in distinct_labels:
        class_index = wordnet_indices.get(strip_to_wordnet_id(label))
        matches[label] = name_index.find_indices(label) if class_index is None else [class_index]
    if unknown := [label for label, indices in matches.items() if not indices and label != MISSING_LABEL]:
        known_names = f" ({format_name_list(list(map(repr, class_names)))})" if class_names else ""
        raise FeintError(
            f"{unknown[0]!r} is not among the class names{known_names}; correct it, or list the model's "
            "classes in order, named like the labels (feint.Data(inputs, class_names=...), or --class-names)"
        )
    for label, indices in matches.items():
        if len(indices) > 1:
            raise FeintError(
                f"{label!r} names the classes {' and '.join(map(str, indices))}; "
                "give them distinct names, or use class indices as labels"
            )
    return np.array([matches[label][0] if matches[label] else np.nan for label in labels])


def _encode_class_values(values: Array, class_values: Sequence[float], parameter_name: str) -> Array:
    if (unknown_values := values[~np.isin(values, class_values)]).size:
        raise FeintError(
            f"{parameter_name} contains {unknown_values[0]:g}, but the model's classes are "
            f"{format_name_list([f'{value:g}' for value in class_values], 8)}; use those"
        )
    index_by_value = {value: index for index, value in enumerate(class_values)}
    return np.array([index_by_value[value] for value in values.tolist()], np.int64)


def _is_numeric_label(label: str) -> bool:
    """Also accept `3.000e+00` from `numpy.savetxt`, and `3,0` from a locale with a decimal comma."""
    return re.fullmatch(r"[+-]?\d+(\.\d*|,00?)?([eE][+-]?\d+)?", label) is not None
