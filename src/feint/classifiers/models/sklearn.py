"""Load scikit-learn style estimators, which have `predict_proba`, `decision_function` or `predict`."""

import hashlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from feint.classifiers.data.base import InputSpec
from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.base import LoadedModel, ModelAdapter, choose_batch_size
from feint.classifiers.models.code_columns import convert_codes, find_code_columns
from feint.classifiers.models.config import Model
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import Array
from feint.core.errors import FeintError, import_extra

PREDICTION_METHODS = ("predict_proba", "decision_function", "predict")
"""In order of preference."""
TABULAR_BATCH_SIZE = 512
"""The default rows per call on tabular data, where the call overhead dominates the cost per row."""


def is_estimator(source: Any) -> bool:
    return not callable(source) and any(hasattr(source, method) for method in PREDICTION_METHODS)


def load_pickled_estimator(model: Model, path: Path) -> LoadedModel:
    """Unpickle an estimator. This executes code, so the caller checks `trust_code`."""
    joblib = import_extra("joblib", extra="tables", needed_for="a pickled model")
    try:
        estimator = joblib.load(path)
    except Exception as error:  # Unpickling can raise any exception.
        if isinstance(error, ModuleNotFoundError) and error.name in ("sklearn", "pandas"):
            import_extra(error.name, extra="tables", needed_for=path.name)
        raise FeintError(
            f"cannot unpickle {path} ({type(error).__name__}: {error}); install the packages that saved it"
        ) from error
    if not is_estimator(estimator):
        raise FeintError(f"{path} contains a {type(estimator).__name__}; save only the fitted estimator")
    with path.open("rb") as file:
        identity = {"file": hashlib.file_digest(file, "sha256").hexdigest()}
    return replace(load_estimator(replace(model, source=estimator), identity), name=path.name)


def load_estimator(model: Model, identity: dict[str, str] | None = None) -> LoadedModel:
    """Load the estimator in `model.source`. `identity` is added to the adapter's identity."""
    estimator, name = model.source, type(model.source).__name__
    model.reject_settings("a scikit-learn style model", "mean", "std", "layout", "device")
    available_methods = [method for method in PREDICTION_METHODS if hasattr(estimator, method)]
    if (method := model.output or available_methods[0]) not in available_methods:
        raise FeintError(f"output is {method!r}, but {name} only has {' or '.join(available_methods)}")
    packages = ("scikit-learn",) * hasattr(estimator, "__sklearn_tags__")
    if packages and not hasattr(estimator, "classes_"):
        raise FeintError(f"{name} has no classes_; pass a fitted classifier")
    classes = np.asarray(getattr(estimator, "classes_", ()))
    input_spec = _get_input_spec(estimator, classes)
    class_indices = {value: index for index, value in enumerate(classes.tolist())}

    def open_adapter(space: InputSpace) -> AbstractContextManager[ModelAdapter]:
        code_columns = find_code_columns(estimator, space) if isinstance(space, TableSpace) else {}

        def predict_batch(rows: Array) -> Array:
            if code_columns and isinstance(space, TableSpace):
                inputs = convert_codes(space.to_frame(rows), code_columns)
            else:
                inputs = _to_estimator_input(rows, space, input_spec)
            output = np.asarray(getattr(estimator, method)(inputs))
            if method == "decision_function" and output.ndim == 1:  # The margin of the second class.
                return np.stack([-output / 2, output / 2], axis=1)
            if method == "predict" and class_indices and output.size == len(output):
                return np.array([class_indices[value] for value in output.ravel().tolist()])
            return output

        batch_size = choose_batch_size(model, space)
        if model.batch_size is None and isinstance(space, TableSpace):
            batch_size = TABULAR_BATCH_SIZE
        adapter_identity = {"output": method, **(identity or {})}
        return nullcontext(ModelAdapter(predict_batch, True, batch_size, adapter_identity, packages))

    return LoadedModel(
        name,
        open_adapter,
        input_spec,
        multi_label=bool(getattr(estimator, "multilabel_", False)),
        output_scale="logit" if method == "decision_function" else None,
    )


def _get_input_spec(estimator: Any, classes: Array) -> InputSpec:
    if classes.ndim != 1:
        raise FeintError("the model has several outputs; pass a function that returns the scores of one")
    feature_names = getattr(estimator, "feature_names_in_", None)
    class_values = classes.tolist() if classes.dtype.kind in "iuf" else []
    class_names = [str(value).removesuffix(".0") for value in class_values] or list(
        map(str, classes.tolist())
    )
    return InputSpec(
        class_names=class_names or None,
        class_values=class_values or None,
        is_tabular=True,
        feature_names=None if feature_names is None else list(map(str, feature_names)),
        feature_count=getattr(estimator, "n_features_in_", None),
    )


def _to_estimator_input(rows: Array, space: InputSpace, input_spec: InputSpec) -> Any:
    """Return a data frame if the estimator was fitted on one, or may have been. Otherwise an array."""
    if isinstance(space, TableSpace) and (
        input_spec.feature_names
        or space.categories
        or (space.uses_data_frames and input_spec.feature_count is None)
    ):
        return space.to_frame(rows)
    return rows.reshape(len(rows), -1) if input_spec.feature_count else rows
