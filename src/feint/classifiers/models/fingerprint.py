"""Hash the content of a fitted scikit-learn estimator."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128

IGNORED_ATTRIBUTES = frozenset(
    {"n_jobs", "verbose", "random_state", "_random_seed", "refit_time_", "cv_results_"}
)
"""Attributes that can differ between estimators that predict identically."""


def compute_fingerprint(source: Any) -> dict[str, str] | None:
    """Return the hash of an estimator's parameters, or None if `source` is not from scikit-learn.

    Args:
        source: The user's model. A bound method, such as `tree.predict`, stands for its estimator.

    Returns:
        The `digest`, and the scikit-learn `version`. Digests of different versions are not comparable.
    """
    estimator = getattr(source, "__self__", source)
    if not _is_from_scikit_learn(estimator):
        return None
    digest = xxh3_128()
    for content in _iterate_content(estimator, ()):
        digest.update(content)
    return {"digest": digest.hexdigest(), "version": sys.modules["sklearn"].__version__}


def _is_from_scikit_learn(value: Any) -> bool:
    return type(value).__module__.startswith("sklearn.")


def _iterate_content(value: Any, ancestor_ids: tuple[int, ...]) -> Iterator[bytes]:
    """Yield the numbers and strings in `value`. Other libraries' objects may be mutable, and are skipped."""
    if id(value) in ancestor_ids:
        return
    children: Any = ()
    if isinstance(value, np.ndarray):
        if value.dtype.names:  # the padding between fields is uninitialized
            children = [value[name] for name in value.dtype.names]
        elif value.dtype.hasobject:
            children = value.ravel().tolist()
        else:
            yield value.tobytes()
    elif isinstance(value, str | int | float | np.generic | None):
        yield f"{value},".encode()
    elif isinstance(value, list | tuple):
        children = value
    elif isinstance(value, Mapping):
        children = [(key, value[key]) for key in sorted(value, key=str) if key not in IGNORED_ATTRIBUTES]
    elif _is_from_scikit_learn(value):
        yield type(value).__name__.encode()
        is_decision_tree = type(value).__name__ == "Tree"  # an extension type, without `__dict__`
        children = [value.__getstate__() if is_decision_tree else getattr(value, "__dict__", None)]
    for child in children:
        yield from _iterate_content(child, (*ancestor_ids, id(value)))
