"""Find table columns that were read as numbers, but that an estimator was fitted on as strings.

An encoder may ignore unknown categories, so the number 10001 in place of "10001" would change the
predictions without an error.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feint.classifiers.table_space import TableSpace
from feint.core.errors import FeintError


def find_code_columns(estimator: Any, space: TableSpace) -> dict[str, dict[float, str]]:
    """Return, by column name, the fitted string for each numeric code.

    Raises:
        FeintError: If such a column is not frozen, because a perturbed code has no meaning.
    """
    code_columns = {}
    for name, categories in _iterate_encoded_columns(estimator, space.feature_names):
        strings = [category for category in categories if isinstance(category, str)]
        if not strings or name not in space.feature_names:
            continue
        index = space.feature_names.index(name)
        if any(isinstance(value, str) for value in space.categories.get(index, ())):
            continue
        if not space.frozen_mask[index]:
            raise FeintError(
                f"the column {name} was read as numbers, but the model was fitted on strings such as "
                f"{str(strings[0])!r}; list it in frozen (--frozen {name}) to send its values as strings"
            )
        code_columns[name] = {
            float(text): str(text) for text in strings if text.replace(".", "", 1).isdecimal()
        }
    return code_columns


def convert_codes(frame: Any, code_columns: dict[str, dict[float, str]]) -> Any:
    """Replace the numbers in the code columns of `frame` with strings, in place. NaN stays missing."""
    for name, strings in code_columns.items():
        frame[name] = frame[name].map(
            lambda code, known=strings: known.get(code, str(code).removesuffix(".0")), na_action="ignore"
        )
    return frame


def _iterate_encoded_columns(estimator: Any, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield the name and fitted categories of each column that reaches an encoder inside `estimator`."""
    attributes = getattr(estimator, "__dict__", {})
    names = list(attributes.get("feature_names_in_", names))
    if "categories_" in attributes:
        yield from zip(names, estimator.categories_, strict=False)
    elif "transformers_" in attributes:  # A ColumnTransformer.
        for step_name, transformer, _ in estimator.transformers_:
            indices = estimator._transformer_to_input_indices[step_name]
            yield from _iterate_encoded_columns(transformer, [names[i] for i in indices if i < len(names)])
    elif "steps" in attributes:  # A Pipeline.
        for _, step in estimator.steps:
            yield from _iterate_encoded_columns(step, names)
            if step not in (None, "passthrough") and not (names := _get_output_names(step, names)):
                break
    else:  # Meta-estimators keep their fitted estimators in attributes, or in lists of them.
        for value in attributes.values():
            for child in value if isinstance(value, list) else [value]:
                if hasattr(child, "n_features_in_") or hasattr(child, "calibrators"):
                    yield from _iterate_encoded_columns(child, names)


def _get_output_names(step: Any, names: list[str]) -> list[str]:
    """Return a step's output columns without their prefixes. Empty for a step that may convert types."""
    try:
        output_names = step.get_feature_names_out(getattr(step, "feature_names_in_", names))
    except (AttributeError, ValueError, TypeError):
        return []
    return [
        name if name in names else name.partition("__")[2] for name in np.asarray(output_names, str).tolist()
    ]
