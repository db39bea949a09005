"""Load tabular data: select the feature and label columns, encode them, and infer the feature constraints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feint.classifiers.class_names import NameIndex, fold_case, normalize_name
from feint.classifiers.data.base import InputSpec, LoadedData, format_name_list
from feint.classifiers.data.config import Data, FeatureKey
from feint.classifiers.data.labels import LABEL_COLUMN_NAMES
from feint.classifiers.input_space import clip_rounding_error
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import Array
from feint.core.errors import FeintError

Columns = Mapping[str, Any]
"""Arrays or data frame series, by column name."""
Categories = Mapping[int, list[Any]]
"""The values of each categorical feature, by feature index."""

AMBIGUOUS_LABEL_COLUMN_NAMES = ("class", "category", "y")
"""Label column names that are also common feature names."""
PRESERVED_DTYPES = ("category", "bool")
"""The pandas dtypes that the model gets back, since pipelines and boosted trees dispatch on them."""


def get_frame_columns(frame: Any) -> Columns:
    """Return the columns of a pandas or Polars data frame."""
    if len(set(map(str, frame.columns))) < len(frame.columns):
        raise FeintError("two columns of the data frame have the same name; rename one")
    return {str(name): frame[name] for name in frame.columns}


def load_table(
    columns: Columns, data: Data, input_spec: InputSpec, reference_space: TableSpace | None
) -> LoadedData:
    """Split named columns into features and labels.

    Args:
        columns: All columns of the source.
        data: The label column and the feature constraints, if the user set them.
        input_spec: The model's feature names or feature count, if it declares them.
        reference_space: A space that the rows must adopt, as starting points adopt that of the inputs.
    """
    names, label_name = list(columns), None
    if data.label_column is not None:
        label_name = names.pop(_find_column(data.label_column, names, "labels"))
    if feature_names := reference_space.feature_names if reference_space else input_spec.feature_names:
        column_by_feature = _match_features(names, list(feature_names))
        extra_names = [name for name in names if name not in column_by_feature.values()]
        label_name = label_name or _find_extra_label_column(columns, extra_names, data, input_spec)
    else:
        label_name = label_name or _infer_label_column(columns, data, input_spec)
        column_by_feature, extra_names = {name: name for name in names if name != label_name}, []
    features = {feature: columns[name] for feature, name in column_by_feature.items()}
    loaded = _load_features(features, data, input_spec, reference_space)
    if label_name is not None and data.labels is None:
        loaded.notes.append(f"The labels are the column {label_name}.")
    elif label_name is not None and data.label_column is None:
        loaded.notes.append(f"The column {label_name} was dropped, because it appears to contain labels.")
    if unused_names := [name for name in extra_names if name != label_name]:
        loaded.notes.append(f"Dropped as not features of the model: {format_name_list(unused_names)}.")
    labels = None if label_name is None else np.asarray(columns[label_name])
    return replace(loaded, labels=labels, has_columns=True)


def load_feature_array(
    rows: Array, data: Data, input_spec: InputSpec, reference_space: TableSpace | None
) -> LoadedData:
    """Load an array of shape (N, features) as a table. Floats within [0, 1] default to those bounds."""
    if data.bounds is None and rows.dtype.kind == "f" and ((rows >= 0) & (rows <= 1)).all():
        data = replace(data, bounds=(0, 1))
    names = reference_space.feature_names if reference_space else input_spec.feature_names
    if names is None or len(names) != rows.shape[1]:
        names = [str(index) for index in range(rows.shape[1])]
    return _load_features(dict(zip(names, rows.T, strict=True)), data, input_spec, reference_space)


# Column selection


def _find_column(key: FeatureKey, names: Sequence[str], parameter_name: str) -> int:
    """Return the index of the column that `key` selects by name or by index."""
    index = int(key) if str(key).removeprefix("-").isdecimal() else None
    if isinstance(key, str) and (index is None or key in names):
        if len(matches := NameIndex(names).find_indices(key)) == 1:
            return matches[0]
    elif index is not None and -len(names) <= index < len(names):
        return index % len(names)
    raise FeintError(
        f"{parameter_name} names {key!r}, but the columns are {format_name_list(names, 12)}; correct it"
    )


def _match_features(column_names: list[str], feature_names: list[str]) -> dict[str, str]:
    """Return the column name of each feature. Numbered columns are matched in order."""
    name_index = NameIndex(column_names)
    matches = {feature: name_index.find_indices(feature) for feature in feature_names}
    if not (missing_names := [feature for feature, indices in matches.items() if len(indices) != 1]):
        return {feature: column_names[indices[0]] for feature, indices in matches.items()}
    feature_count = len(feature_names)
    if all(map(str.isdigit, column_names[:feature_count])) and len(column_names) - feature_count in (0, 1):
        return dict(zip(feature_names, column_names, strict=False))
    raise FeintError(
        f"the model takes {format_name_list(missing_names)}, but the table's columns are "
        f"{format_name_list(column_names, 8)}; use the column names that the model was fitted with"
    )


def _infer_label_column(columns: Columns, data: Data, input_spec: InputSpec) -> str | None:
    """Return the label column for a model without feature names.

    If the table has one column more than the model has features, it is the last or the first by default.
    """
    names = list(columns)
    label_name = _find_label_column_by_name(columns, names)
    if input_spec.feature_count == len(names) - 1:
        candidates = [name for name in (names[-1], names[0]) if _has_few_values(columns[name], input_spec)]
        is_ambiguous = label_name and normalize_name(label_name) in AMBIGUOUS_LABEL_COLUMN_NAMES
        if label_name and is_ambiguous and candidates and label_name not in candidates:
            raise _create_ambiguity_error([label_name, *candidates])
        return label_name or next(iter(candidates), names[-1])
    has_label_array = not (data.labels is None or isinstance(data.labels, str))
    return None if has_label_array or input_spec.feature_count else label_name


def _find_extra_label_column(
    columns: Columns, extra_names: list[str], data: Data, input_spec: InputSpec
) -> str | None:
    """Return the label column among those that are not features: by name, or else by cardinality."""
    if label_name := _find_label_column_by_name(columns, extra_names):
        return label_name
    candidates = [name for name in extra_names if _has_few_values(columns[name], input_spec)]
    if len(candidates) > 1 and data.labels is None:
        raise _create_ambiguity_error(candidates)
    return candidates[0] if candidates else None


def _find_label_column_by_name(columns: Columns, names: list[str]) -> str | None:
    name_by_key = {normalize_name(name): name for name in names}
    if "y" in name_by_key and _is_coordinate(np.asarray(columns[name_by_key["y"]]), columns):
        del name_by_key["y"]
    return next((name_by_key[key] for key in LABEL_COLUMN_NAMES if key in name_by_key), None)


def _is_coordinate(y: Array, columns: Columns) -> bool:
    has_fractions = y.dtype.kind == "f" and bool((np.nan_to_num(y) % 1).any())
    has_other_axis = not {"x", "z"}.isdisjoint(map(normalize_name, columns))
    return has_fractions or (y.dtype.kind in "iuf" and has_other_axis)


def _has_few_values(column: Any, input_spec: InputSpec) -> bool:
    """Return whether `column` has at most as many distinct values as the model has classes."""
    return len({fold_case(str(cell)) for cell in column}) <= len(input_spec.class_names or ())


def _create_ambiguity_error(names: list[str]) -> FeintError:
    return FeintError(
        f"any of {format_name_list(names)} may contain the labels; "
        "select the label column (feint.Data(inputs, labels=NAME), or --labels)"
    )


# Feature encoding


def _load_features(
    features: Columns, data: Data, input_spec: InputSpec, space: TableSpace | None
) -> LoadedData:
    """Encode `features` as rows: clipped to `space`, or with an inferred space if it is None."""
    expected_count = len(space.feature_names) if space else input_spec.feature_count
    if expected_count not in (None, len(features)):
        raise FeintError(
            f"the model takes {expected_count} features, but the table has {len(features)} "
            f"({format_name_list(list(features), 8)}); pass only its features, in its order, and the labels"
        )
    if not any(map(len, features.values())):
        raise FeintError("the table is empty; pass one row per input and one column per feature")
    dtypes = {
        name: column.dtype for name, column in features.items() if str(column.dtype) in PRESERVED_DTYPES
    }
    features = {name: np.asarray(column) for name, column in features.items()}
    rows, categories = _encode_features(features, space.categories if space else {}, dtypes)
    if data.path:
        _reject_mixed_case(list(features), categories)
    if space:
        rows = np.where(space.integer_mask, np.rint(rows), rows).clip(space.low, space.high)
        return LoadedData(np.where(np.isnan(rows), space.low, rows).astype(space.dtype), space=space)
    dtype_kinds = np.array([column.dtype.kind for column in features.values()])
    space, notes = _infer_table_space(rows, tuple(features), dtype_kinds, categories, data)
    return LoadedData(rows, space=replace(space, dtypes=dtypes), notes=notes)


def _encode_features(
    features: Columns, known_categories: Categories, dtypes: Mapping[str, Any]
) -> tuple[Array, Categories]:
    """Return float rows of shape (N, features), with categorical features as codes, and their categories."""
    dtype = np.float32 if all(column.dtype == np.float32 for column in features.values()) else np.float64
    encoded_columns, categories = [], {}
    for index, (name, column) in enumerate(features.items()):
        if column.dtype.kind in "mM":
            raise FeintError(
                f"the column {name} contains dates or times; convert them to numbers, or drop it"
            )
        is_text = column.dtype.kind in "OSUT" and any(isinstance(cell, str) for cell in column)
        if index in known_categories or is_text or str(dtypes.get(name)) == "category":
            value_by_text = dict(sorted({str(cell): cell for cell in column.tolist()}.items()))
            categories[index] = known_categories.get(index) or list(value_by_text.values())
            codes = {str(value): code for code, value in enumerate(categories[index])}
            column = np.array([codes.get(str(cell), 0) for cell in column.tolist()])
        try:
            encoded_columns.append(column.astype(dtype))
        except (TypeError, ValueError):
            raise FeintError(f"the column {name} contains values that are neither numbers nor text") from None
    return np.stack(encoded_columns, axis=1), categories


def _reject_mixed_case(names: list[str], categories: Categories) -> None:
    """Reject categories that differ only in case, since the model may know only one of the spellings."""
    for index, values in categories.items():
        value_by_key: dict[str, Any] = {}
        for value in values:
            if (other := value_by_key.setdefault(fold_case(str(value)), value)) is not value:
                raise FeintError(
                    f"the column {names[index]} contains both {other!r} and {value!r}; use the spelling of "
                    "the training data, or pass a data frame if they are distinct categories"
                )


# Feature constraints


def _infer_table_space(
    rows: Array, names: tuple[str, ...], dtype_kinds: Array, categories: Categories, data: Data
) -> tuple[TableSpace, list[str]]:
    """Determine each feature's bounds, and whether it is frozen or an integer.

    Args:
        rows: Shape (N, features). Values within rounding error outside their bounds are clipped in place.
        names: The feature names.
        dtype_kinds: The `dtype.kind` of each source column, shape (features,).
        categories: The categorical features, which are frozen.
        data: The constraints that the user set.

    Returns:
        The space, and notes on the constraints that were inferred.
    """

    def reject_values(is_invalid: Array, hint: str) -> None:
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0].tolist()
            value = "missing" if np.isnan(rows[row, column]) else f"{rows[row, column]:g}"
            raise FeintError(f"the feature {names[column]} of input {row} (zero-based) is {value}; {hint}")

    is_categorical = np.isin(np.arange(len(names)), list(categories))
    is_frozen = _create_feature_mask(data.frozen, names, "frozen") | is_categorical
    if data.integer is None:
        is_integer = np.isin(dtype_kinds, ["i", "u"])
    else:
        is_integer = _create_feature_mask(data.integer, names, "integer")
    is_integer = (is_integer | (dtype_kinds == "b")) & ~is_categorical
    reject_values(~np.isfinite(rows) & ~is_frozen, "impute it, remove the row, or freeze the feature")
    reject_values(is_integer & (rows != np.rint(rows)), "that is not an integer, so remove it from integer")

    low, high, has_explicit_bounds = _resolve_bounds(data.bounds, names, rows)
    is_free = ~is_frozen
    rows[:, is_free] = clip_rounding_error(rows[:, is_free], low[is_free], high[is_free])
    reject_values(((rows < low) | (rows > high)) & is_free, "that is outside its bounds, so widen them")
    low, high = np.where(is_integer, np.ceil(low), low), np.where(is_integer, np.floor(high), high)
    is_constant = (low == high) & is_free
    if (is_frozen := is_frozen | is_constant).all():
        raise FeintError(
            "every feature is frozen, constant or categorical; unfreeze some, or set their bounds"
        )

    assumptions = {
        "Bounds were inferred from the data for": ~has_explicit_bounds & ~is_frozen,
        "Frozen because they are constant": is_constant & ~has_explicit_bounds,
        "Frozen because they are text or categorical": is_categorical,
        "Constrained to integers, as in the data": is_integer & ~is_frozen & (data.integer is None),
    }
    notes = [
        f"{assumption}: {format_name_list([names[index] for index in np.flatnonzero(mask)], 6)}."
        for assumption, mask in assumptions.items()
        if mask.any()
    ]
    uses_frames = hasattr(data.source, "columns") or bool(categories)
    space = TableSpace(
        rows.shape[1:], rows.dtype, "flat", low, high, names, is_frozen, is_integer, categories, uses_frames
    )
    return space, notes


def _create_feature_mask(selection: Any, names: Sequence[str], parameter_name: str) -> Array:
    """Return a boolean mask of shape (features,) from None, one key, several keys, or a mask."""
    keys = [] if selection is None else [selection] if isinstance(selection, str | int) else list(selection)
    if keys and all(isinstance(key, bool | np.bool_) for key in keys):
        if len(keys) != len(names):
            raise FeintError(
                f"{parameter_name} has {len(keys)} flags; pass one for each of {len(names)} features"
            )
        return np.array(keys)
    return np.isin(np.arange(len(names)), [_find_column(key, names, parameter_name) for key in keys])


def _resolve_bounds(bounds: Any, names: Sequence[str], rows: Array) -> tuple[Array, Array, Array]:
    """Return each feature's lower and upper bound, and whether `bounds` sets them instead of `rows`."""
    finite_rows = np.where(np.isfinite(rows), rows, 0).astype(np.float64)
    low, high, is_explicit = finite_rows.min(axis=0), finite_rows.max(axis=0), np.zeros(len(names), bool)
    assignments: list[tuple[Any, Any]] = [] if bounds is None else [(slice(None), bounds)]
    if isinstance(bounds, Mapping):
        assignments = [(_find_column(key, names, "bounds"), interval) for key, interval in bounds.items()]
    for selector, interval in assignments:
        try:
            low[selector], high[selector] = interval
        except (TypeError, ValueError):
            raise FeintError(
                f"bounds contains {interval!r:.80}; pass (low, high), (lows, highs) with {len(names)} "
                "numbers each, or {feature: (low, high)}"
            ) from None
        is_explicit[selector] = True
    if (is_invalid := ~(np.isfinite(low) & np.isfinite(high) & (low <= high))).any():
        index = int(is_invalid.argmax())
        raise FeintError(
            f"the bounds of {names[index]} are {low[index]:g} to {high[index]:g}; "
            "pass finite numbers, the lower bound first"
        )
    low, high = (bound.astype(rows.dtype).astype(np.float64) for bound in (low, high))
    return low, high, is_explicit
