"""The evaluation set of one run: its inputs, their target classes and the pool of starting points."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from feint.classifiers.data.base import InputSpec
from feint.classifiers.data.config import Data
from feint.classifiers.data.dataset import Dataset
from feint.classifiers.data.labels import get_next_classes
from feint.classifiers.sample import Sample
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.optim.norms import compute_norm

SUBSET_SEED = 0
"""Seed of the subset that a limit selects. It is constant so that runs with different attack seeds pair."""
MAX_FALLBACK_COUNT = 10_000
"""Maximum number of inputs outside the subset that may serve as starting points."""
STARTING_POINT_CHUNK_SIZE = 64
"""Number of starting points that are loaded and sorted by distance at a time."""
MAX_CACHED_ELEMENTS = 2**24
"""Total size of the decoded starting points in the cache. Most attacks request the same first chunk."""
MIN_CACHE_ENTRY_ELEMENTS = 1000
"""Minimum size that a cache entry is charged, which covers its overhead."""


class EvaluationSet:
    """Loads and validates every evaluated input before the first query.

    Args:
        data: The inputs and their labels.
        targets: One target class per input, `"next"`, or None for an untargeted attack.
        starts: The starting points. Defaults to the inputs.
        subset_seed: Seed of the subsets that `data.limit` and `starts.limit` select.
        input_spec: The model's defaults for loading data.

    Attributes:
        indices: The indices in `dataset` of the evaluated inputs.
        identity: What a stored run must match to be resumed. Its keys are part of the file format.
    """

    def __init__(
        self, data: Data, targets: Any, starts: Data | None, subset_seed: int, input_spec: InputSpec
    ) -> None:
        self.dataset = dataset = Dataset(data, input_spec)
        self.indices = dataset.sample_indices(data.limit, subset_seed)
        self.targets = None if targets is None else self._encode_targets(targets)
        if starts is not None:
            start_dataset = self._load_starts(starts, data, input_spec)
            pool = StartingPointPool(start_dataset, start_dataset.sample_indices(starts.limit, subset_seed))
        elif targets is not None:  # the subset may contain no input of a target class
            pool = StartingPointPool(dataset, range(len(dataset)))
        else:
            other_indices = dataset.permute_indices(subset_seed)[len(self.indices) :]
            pool = StartingPointPool(dataset, self.indices, other_indices[:MAX_FALLBACK_COUNT].tolist())
        self.starting_points = pool
        self.identity = {
            "input form": dataset.space.stored_format,
            "data set": dataset.compute_fingerprint(self.indices),
            "choice of targets": None if self.targets is None else xxh3_128_hexdigest(self.targets.tobytes()),
            "pool of starts": pool.dataset.compute_fingerprint(pool.indices),
        }

    def get_sample(self, index: int) -> Sample:
        dataset = self.dataset
        return Sample(
            index=index,
            name=dataset.file_names[index] if dataset.file_names else None,
            raw=dataset.get_raw_input(index),
            digest=dataset.compute_digest(index),
            label=None if dataset.labels is None else int(dataset.labels[index]),
            target=None if self.targets is None else int(self.targets[index]),
        )

    def find_highest_class(self) -> tuple[int, str]:
        """Return the highest label or target in the whole data set, and a description of its input."""
        class_arrays = [classes for classes in (self.dataset.labels, self.targets) if classes is not None]
        maxima = np.max(class_arrays, axis=0) if class_arrays else np.zeros(1)
        return int(maxima.max()), self.dataset.describe_input(int(maxima.argmax()))

    def _encode_targets(self, targets: Any) -> Array:
        labels = self.dataset.labels
        if not isinstance(targets, str):
            classes = self.dataset.encode_classes(targets, "targets")
        elif targets == "next" and labels is not None:
            classes = get_next_classes(labels)
        else:
            raise FeintError(f"targets is {targets!r}; pass one class per input, or 'next' with labeled data")
        if labels is not None:
            conflicts = np.intersect1d(np.flatnonzero(classes == labels), self.indices)
            if conflicts.size:
                raise FeintError(
                    f"the target of {self.dataset.describe_input(conflicts[0])} is its own label, "
                    f"{labels[conflicts[0]]}; choose another class, or remove the input"
                )
        return classes

    def _load_starts(self, starts: Data, data: Data, input_spec: InputSpec) -> Dataset:
        """Load the starting points. They inherit the inputs' classes, size, channels and unset options."""
        space = self.dataset.space
        defaults: dict[str, Any] = {"bounds": data.bounds, "layout": data.layout}
        input_spec = replace(
            input_spec, class_names=self.dataset.class_entries or None, class_values=self.dataset.class_values
        )
        if space.layout == "flat":
            defaults["labels"] = data.label_column
        else:
            channels, height, width = space.unit_shape
            input_spec = replace(input_spec, size=(height, width), channels=channels, resizes_inputs=False)
        inherited = {name: value for name, value in defaults.items() if getattr(starts, name) is None}
        dataset = Dataset(replace(starts, **inherited), input_spec, reference_space=space)
        if dataset.space.unit_shape != space.unit_shape:
            raise FeintError(
                f"the starts have the shape {dataset.space.shape} and the inputs {space.shape}; "
                "convert them to the same shape"
            )
        return dataset


class StartingPointPool:
    """Candidate starting points for attacks, in an order that depends on their content, not their index.

    Args:
        dataset: The data set that contains them.
        indices: Their indices in `dataset`.
        fallback_indices: Supply one more chunk, which is loaded only after `indices` are exhausted.
    """

    def __init__(
        self, dataset: Dataset, indices: Iterable[int], fallback_indices: Sequence[int] = ()
    ) -> None:
        self.dataset = dataset
        self.indices = sorted(indices, key=dataset.compute_digest)
        self._fallback_indices = fallback_indices

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("dataset", "indices", "_fallback_indices")}

    def iterate_inputs(self) -> Iterator[Array]:
        return map(self.dataset.get_unit_input, self.indices)

    def iterate_starting_points(self, x: Array, label: int, target: int | None) -> Iterator[Array]:
        """Yield the unit inputs whose label, if known, meets the attack's goal; nearest first in each chunk.

        Args:
            x: The clean unit input, shape (C, H, W).
            label: Its class.
            target: The target class, or None for any class other than `label`.
        """
        labels = self.dataset.labels

        def is_eligible(index: int) -> bool:
            return labels is None or bool(
                labels[index] != label if target is None else labels[index] == target
            )

        indices = self.indices if target is None or labels is None else self._indices_by_class.get(target, [])
        eligible_indices = filter(is_eligible, indices)
        while chunk := list(islice(eligible_indices, STARTING_POINT_CHUNK_SIZE)):
            yield from self._sort_by_distance(chunk, x)
        fallback_chunk = islice(filter(is_eligible, self._fallback_indices), STARTING_POINT_CHUNK_SIZE)
        yield from self._sort_by_distance(fallback_chunk, x)

    def _sort_by_distance(self, indices: Iterable[int], x: Array) -> Iterator[Array]:
        distances = {}
        for index in indices:
            with suppress(FeintError):  # an invalid fallback input is not evaluated, so it is skipped
                distances[index] = compute_norm(self._cached_loader(index) - x, "l2")
        return (self._cached_loader(index).copy() for index in sorted(distances, key=distances.__getitem__))

    @cached_property
    def _cached_loader(self) -> Callable[[int], Array]:
        entry_size = max(math.prod(self.dataset.space.unit_shape), MIN_CACHE_ENTRY_ELEMENTS)
        return lru_cache(MAX_CACHED_ELEMENTS // entry_size)(self.dataset.get_unit_input)

    @cached_property
    def _indices_by_class(self) -> dict[int, list[int]]:
        assert self.dataset.labels is not None
        indices_by_class: dict[int, list[int]] = {}
        for index in self.indices:
            indices_by_class.setdefault(int(self.dataset.labels[index]), []).append(index)
        return indices_by_class
