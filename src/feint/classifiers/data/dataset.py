"""`Dataset`: validated inputs with their class indices, content digests and subset sampling."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from feint.classifiers.data.base import InputSpec
from feint.classifiers.data.class_names import IMAGENET_CLASS_COUNT, get_imagenet_ids, split_wordnet_ids
from feint.classifiers.data.config import Data
from feint.classifiers.data.labels import encode_labels, infer_class_names, validate_class_names
from feint.classifiers.data.loading import load_data
from feint.classifiers.input_space import InputSpace, clip_rounding_error
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.random import create_rng
from feint.core.settings import validate_integer

RANGE_SAMPLE_COUNT = 200
"""Number of inputs from which an out-of-bounds error computes the value range that it reports."""
SUBSET_STREAM = "limit"
"""Name of the random stream that selects a subset. Changing it changes every subset."""


class Dataset:
    """Raw inputs by index, with optional labels and file names.

    Args:
        data: The source and its loading options.
        input_spec: The model's defaults for those options.
        reference_space: A space that tabular data must adopt, as starting points adopt that of the inputs.

    Attributes:
        labels: Class indices, shape (N,), or None if the model's predictions serve as labels.
        class_entries: The class names, with any leading WordNet id.
        has_only_imagenet_ids: Whether the labels are ImageNet ids and no class list is known. Only the
            model's class count then decides between ImageNet's indices and indices among the labels.
    """

    def __init__(self, data: Data, input_spec: InputSpec, reference_space: InputSpace | None = None) -> None:
        loaded, self.space = load_data(data, input_spec, reference_space)
        self._inputs, self.file_names, self.notes = loaded.inputs, loaded.file_names, loaded.notes
        labels = loaded.labels if data.labels is None or data.label_column or data.label_file else data.labels
        labels = None if isinstance(labels, str) else labels  # "predicted"
        if data.class_names is None:
            listed_names, self.class_values = list(input_spec.class_names or ()), input_spec.class_values
        else:
            listed_names, self.class_values = validate_class_names(data.class_names), None
        one_hot_names = loaded.class_names if labels is None or labels is loaded.labels else None
        self.class_entries = listed_names or one_hot_names or infer_class_names(labels) or []
        names, self.wordnet_indices = split_wordnet_ids(self.class_entries)
        self.class_names = names or None
        self.has_only_imagenet_ids = (
            not listed_names
            and len(self.wordnet_indices) == len(names) > 0
            and set(self.wordnet_indices) <= set(get_imagenet_ids(IMAGENET_CLASS_COUNT))
        )
        self.labels = None if labels is None else self.encode_classes(labels, "labels")
        self._digests: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._inputs)

    def encode_classes(self, classes: Any, parameter_name: str) -> Array:
        """Convert one class per input to the model's class indices. Errors name `parameter_name`."""
        return encode_labels(
            classes, len(self), self.class_names, parameter_name, self.class_values, self.wordnet_indices
        )

    def get_raw_input(self, index: int) -> Array:
        """Return an input in the user's shape, dtype and range, after validating all three."""
        raw, space = self._inputs[index], self.space
        if (raw.shape, raw.dtype) != (space.shape, space.dtype):
            raise FeintError(
                f"{self.describe_input(index)} is {raw.dtype} of shape {raw.shape}, but "
                f"{self.describe_input(0)} is {space.dtype} of shape {space.shape}; "
                "convert all inputs to the model's dtype and shape"
            )
        if space.is_quantized or isinstance(space, TableSpace) or self._is_within_bounds(raw):
            return raw
        raw = clip_rounding_error(raw, space.low, space.high)
        if not self._is_within_bounds(raw):
            raise self._create_bounds_error(index)
        return raw

    def get_unit_input(self, index: int) -> Array:
        """Return an input as attacks see it: float32, shape (C, H, W), in [0, 1]."""
        return self.space.to_unit(self.get_raw_input(index)[None])[0]

    def describe_input(self, index: int) -> str:
        return self.file_names[index] if self.file_names else f"input {index}"

    def compute_digest(self, index: int) -> str:
        """Return a hash of an input's content, which depends on neither its index nor its layout."""
        if index not in self._digests:
            # A table's unit inputs omit the frozen features.
            get_input = self.get_raw_input if isinstance(self.space, TableSpace) else self.get_unit_input
            self._digests[index] = xxh3_128_hexdigest(get_input(index).data)
        return self._digests[index]

    def compute_fingerprint(self, indices: Iterable[int]) -> str:
        """Return a hash of these inputs, their order and their labels. This reads and validates them."""
        entries = [
            (index, self.compute_digest(index), None if self.labels is None else int(self.labels[index]))
            for index in indices
        ]
        return xxh3_128_hexdigest(repr(entries).encode())

    def sample_indices(self, limit: int | None, seed: int) -> list[int]:
        """Return `limit` random indices, sorted; all if it is None. Subsets for the same seed are nested."""
        if limit is None:
            return list(range(len(self)))
        return sorted(self.permute_indices(seed)[: validate_integer("limit", limit, minimum=1)].tolist())

    def permute_indices(self, seed: int) -> Array:
        """Return all indices, in the order in which `sample_indices` draws them."""
        return create_rng(seed, SUBSET_STREAM).permutation(len(self))

    def _is_within_bounds(self, raw: Array) -> bool:
        return bool(self.space.low <= raw.min() and raw.max() <= self.space.high)

    def _create_bounds_error(self, index: int) -> FeintError:
        if not np.isfinite(self._inputs[index]).all():
            return FeintError(f"{self.describe_input(index)} contains NaN or infinity; remove or repair it")
        inputs = map(self._inputs.__getitem__, [index, *range(min(len(self), RANGE_SAMPLE_COUNT))])
        extrema = [(raw.min(), raw.max()) for raw in inputs]
        return FeintError(
            f"the inputs range from {np.nanmin(extrema):.4g} to {np.nanmax(extrema):.4g}, outside the bounds "
            f"{self.space.low:g} to {self.space.high:g}; pass raw inputs and normalize inside the model "
            "(mean and std), or set their range (feint.Data(inputs, bounds=...), or --bounds). Eps is then "
            "a fraction of that range, and images with a negative lower bound reach the model unscaled"
        )
