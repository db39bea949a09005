"""Parse model outputs that identify classes by name, as served models' outputs do."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from feint.classifiers.class_names import NameIndex, normalize_name
from feint.classifiers.methods.base import FIRST_UNLISTED_CLASS, NO_CLASS
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array
from feint.core.errors import FeintError

INVALID_LABEL = -2
"""The label of an output that is null, NaN or infinite."""
TOP_K_DTYPE = np.dtype([("class", np.int64), ("score", np.float64)])
"""One entry of a top-k list."""
MAX_INDEX_DIGITS = 9
"""A numeral with more characters is a name, so that it cannot collide with a hashed class index."""
TIE_BREAK_FRACTION = 1e-12
"""Relative reduction of a score that ties with the first, far below any rounding step."""
NO_SCORE = object()
"""The score of a class that the model returned without one."""

type NamedEntry = tuple[Any, Any]
"""A class as the model wrote it, and its score or `NO_SCORE`."""
type Ranking = list[tuple[int, Any]]
"""Class indices with their scores or `NO_SCORE`, best first."""


def has_class_names(output: Any) -> bool:
    """Return whether a model's output lists classes, rather than being an array of numbers."""
    if isinstance(output, np.ndarray):
        return output.dtype.kind in "US" or (output.dtype.kind == "O" and has_class_names(output.tolist()))
    return isinstance(output, list | tuple) and any(map(_is_named_row, output))


def _is_named_row(row: Any) -> bool:
    if isinstance(row, list | tuple):
        return not row or _is_named_row(row[0])
    return isinstance(row, str | bytes | Mapping)


class ClassVocabulary:
    """Maps the class names that a model returns to class indices.

    The index of a name that `class_names` lacks is its hash, so it does not depend on the order of queries.
    """

    def __init__(self, class_names: Sequence[str] | None) -> None:
        self._class_names = list(class_names or ())
        self._class_count, self._name_index = len(self._class_names), NameIndex(self._class_names)
        self._index_by_name: dict[str, int] = {}
        self._returns_words = False
        self._has_duplicate_names = len({*self._class_names}) < len(self._class_names)
        self._returns_class_order = False
        self.returned_names: dict[int, str] = {}
        """The names that the model has returned, by class index."""

    def get_class_index(self, name: Any) -> int:
        """Return the index of `name`. A numeral is an index, unless the model has returned a listed word."""
        text = _decode_name(name)
        if (index := self._index_by_name.get(text)) is not None:
            return index
        digits = text.removeprefix("LABEL_")  # Hugging Face's name for an unnamed class
        is_numeral = digits.removeprefix("-").isdecimal() and len(digits) <= MAX_INDEX_DIGITS
        if not isinstance(name, Integral) and (matches := self._name_index.find_indices(text)):
            index = matches[0]
            self._returns_words |= not is_numeral
        elif is_numeral and (
            isinstance(name, Integral) or not self._returns_words or int(digits) == NO_CLASS
        ):
            return int(digits)
        else:
            name_hash = xxh3_64_intdigest(normalize_name(text).encode())
            index = FIRST_UNLISTED_CLASS + name_hash % FIRST_UNLISTED_CLASS
        self._index_by_name[text] = index
        return index

    def register_names(self, names: Iterable[str]) -> None:
        """Add the names that the model returned before a resume, or to another worker."""
        for name in names:
            self._register_name(name)

    def parse_output(self, output: Any, threat: Threat) -> Array:
        """Convert a batch of named outputs to the form that `threat` exposes.

        Returns:
            Labels, shape (n,), scores, shape (n, classes), or `TOP_K_DTYPE` entries, shape (n, k).
        """
        rows = output.tolist() if isinstance(output, np.ndarray) else output
        if self._has_duplicate_names and not self._returns_class_order:
            self._returns_class_order = any(map(self._is_unsorted_class_order, rows))
        rankings = [self._parse_ranking(row) for row in rows]
        if threat.access == "label" and (threat.k or 1) == 1:
            return np.array([_get_top_class(ranking) for ranking in rankings])
        if threat.access != "label" and any(ranking and ranking[0][1] is NO_SCORE for ranking in rankings):
            raise FeintError("the model returns class names without scores; use access 'label'")
        if threat.access == "scores":
            self._class_count = self._class_count or max(len(ranking or ()) for ranking in rankings)
            return np.array([self._create_score_row(ranking) for ranking in rankings])
        return np.array([_create_top_k_row(ranking, threat.k or 1) for ranking in rankings], TOP_K_DTYPE)

    def _register_name(self, name: str) -> int:
        """Return the index of a returned `name`, or raise `FeintError` if another class has that index."""
        index = self.get_class_index(name)
        other = self.returned_names.setdefault(index, name)
        if (
            other != name
            and self._name_index.find_indices(name)
            and normalize_name(other) != normalize_name(name)
        ):
            if self._name_index.find_indices(other):
                raise _create_collision_error(other, name)
            self.returned_names[index] = name
        return index

    def _parse_ranking(self, row: Any) -> Ranking | None:
        """Return one row's ranking, with ties in the row's order, or None if the row is invalid."""
        try:
            if (entries := _sort_entries(_parse_entries(row))) is None:
                return None
            if self._returns_class_order and self._is_in_class_order(row):
                return _sort_entries([(index, score) for index, (_, score) in enumerate(_parse_entries(row))])
            ranking = [
                (self._register_name(name) if isinstance(name, str) else self.get_class_index(name), score)
                for name, score in entries
            ]
        except FeintError:
            raise
        except (TypeError, ValueError, LookupError):
            raise FeintError(
                f"the model returned {row!r:.80} for an input; "
                "return its scores, its class, or a list of {'label': name, 'score': number}"
            ) from None
        names: dict[int, Any] = {}
        for (index, _), (name, _) in zip(ranking, entries, strict=True):
            if names.setdefault(index, name) != name:
                raise _create_collision_error(names[index], name)
        self._reject_ambiguous_top_class(entries)
        return ranking if len(names) == len(ranking) else self._separate_duplicates(ranking, names)

    def _reject_ambiguous_top_class(self, entries: list[NamedEntry]) -> None:
        name = entries[0][0] if entries else None
        if isinstance(name, str) and len(indices := self._name_index.find_indices(name)) > 1:
            raise FeintError(
                f"the model returned {name!r}, which names the classes {' and '.join(map(str, indices))}; "
                "make it return class indices or distinct names. To accept the name as one class, rename the "
                "others in class_names (--class-names) and give their inputs that class as label"
            )

    def _separate_duplicates(self, ranking: Ranking, names: Mapping[int, Any]) -> Ranking:
        """Give each repetition of a name the next listed class of that name, or drop it if there is none."""
        scores: dict[int, Any] = {}
        for index, score in ranking:
            matches = self._name_index.find_indices(_decode_name(names[index])) if index in scores else []
            scores.setdefault(next((match for match in matches if match not in scores), index), score)
        return list(scores.items())

    def _is_in_class_order(self, row: Any) -> bool:
        return [name for name, score in _parse_entries(row) if score is not NO_SCORE] == self._class_names

    def _is_unsorted_class_order(self, row: Any) -> bool:
        """Return whether `row` scores every class in the order of `class_names`, and not by score."""
        with suppress(TypeError, ValueError, LookupError):  # `_parse_ranking` reports a malformed row
            if self._is_in_class_order(row):
                return any(first < second for (_, first), (_, second) in pairwise(_parse_entries(row)))
        return False

    def _create_score_row(self, ranking: Ranking | None) -> list[float]:
        column_count = max(self._class_count, 2)
        if ranking is None:
            return [np.nan] * column_count
        scores = dict(ranking)
        if scores and scores.keys() != set(range(self._class_count)):
            raise FeintError(
                f"the model's outputs name {len(scores)} classes, which differ from those of the labels; "
                f"use access 'top-k' with k={len(scores)} (--access top-k --k {len(scores)})"
            )
        for index, score in ranking[1:]:
            if score == ranking[0][1]:
                scores[index] -= abs(score) * TIE_BREAK_FRACTION
        return [scores.get(index, 0.0) for index in range(column_count)]


def _decode_name(name: Any) -> str:
    return name.decode() if isinstance(name, bytes) else str(name)


def _create_collision_error(first_name: str, second_name: str) -> FeintError:
    return FeintError(
        f"the model's classes {first_name!r} and {second_name!r} match one class; list both as the model "
        "writes them, and name the labels alike (feint.Data(inputs, class_names=...), or --class-names)"
    )


def _parse_entries(row: Any) -> list[NamedEntry]:
    if isinstance(row, Mapping):
        return [_parse_entry(row)] if "label" in row else list(row.items())
    if not isinstance(row, list | tuple):
        return [(row, NO_SCORE)]
    is_single_pair = len(row) == 2 and isinstance(row[0], str) and isinstance(row[1], float)
    return [_parse_entry(item) for item in ([row] if is_single_pair else row)]


def _parse_entry(item: Any) -> NamedEntry:
    if isinstance(item, Mapping):
        return item["label"], item.get("score", NO_SCORE)
    return (item[0], item[1]) if isinstance(item, list | tuple) else (item, NO_SCORE)


def _sort_entries(entries: list[NamedEntry]) -> list[NamedEntry] | None:
    """Sort by descending score. Return None for null, NaN or plus infinity; minus infinity is log(0)."""
    if any(part is None for entry in entries for part in entry):
        return None
    if not entries or entries[0][1] is NO_SCORE:
        return entries
    entries = [(name, float(score)) for name, score in entries]
    is_valid = all(score < math.inf for _, score in entries)
    return sorted(entries, key=lambda entry: -entry[1]) if is_valid else None


def _get_top_class(ranking: Ranking | None) -> int:
    if ranking is None:
        return INVALID_LABEL
    return ranking[0][0] if ranking else NO_CLASS


def _create_top_k_row(ranking: Ranking | None, k: int) -> list[tuple[int, float]]:
    """Return `k` entries. A shorter ranking is padded with placeholder classes, numbered from -1 down."""
    if ranking is None:
        return [(INVALID_LABEL, np.nan)] * k
    row = [(index, -rank if score is NO_SCORE else score) for rank, (index, score) in enumerate(ranking[:k])]
    if len(row) == k:
        return row
    padding_score = _estimate_omitted_score([score for _, score in row])
    return row + [(NO_CLASS - offset, padding_score) for offset in range(k - len(row))]


def _estimate_omitted_score(scores: list[float]) -> float:
    """Return a score for a class that a ranking omits. For probabilities, it is the upper bound."""
    if not scores:
        return 0.0
    if scores[-1] >= 0 and scores[0] <= 1:
        return min(scores[-1], max(round(1 - sum(scores), 12), 0.0))
    return min(scores[-1] - 1, 0.0)
