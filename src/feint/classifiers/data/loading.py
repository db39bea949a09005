"""Dispatch a data source to its loader, and load Python objects: arrays, data sets and data loaders."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from feint.classifiers.data.arrays import MAX_IN_MEMORY_BYTES, as_array, read_array_file, wrap_memory_map
from feint.classifiers.data.base import InputSpec, LoadedData
from feint.classifiers.data.config import Data
from feint.classifiers.data.csv_reader import TABLE_SUFFIXES, TableFile, read_frame
from feint.classifiers.data.directories import load_directory, load_listed_images
from feint.classifiers.data.images import ImageSequence, load_images
from feint.classifiers.data.label_files import (
    ImageIndex,
    has_image_names,
    has_image_references,
    read_ordered_labels,
)
from feint.classifiers.data.table_files import read_table_file
from feint.classifiers.data.tabular import get_frame_columns, load_feature_array, load_table
from feint.classifiers.input_space import InputSpace, infer_input_space
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import Array
from feint.core.errors import FeintError

ITEM_INPUT_KEYS = ("image", "img", "pixel_values", "images", "input", "inputs", "x")
ITEM_LABEL_KEYS = ("label", "labels", "target", "y")
DETERMINISM_CHECK_COUNT = 8
"""Number of data set items that are read twice to detect random augmentation."""
ITEM_OVERHEAD_BYTES = 1000
"""Estimated memory use of one collected item, in addition to its array."""


def load_data(
    data: Data, input_spec: InputSpec, reference_space: InputSpace | None
) -> tuple[LoadedData, InputSpace]:
    """Load a data source, and reject the settings that do not apply to it.

    Args:
        data: The source and its loading options.
        input_spec: The model's defaults for those options.
        reference_space: A space that tabular data must adopt, or None to infer one.

    Returns:
        The inputs with their unencoded labels, and their space.
    """
    if data.label_file and not _has_labels_by_image(data.path, data.label_file[0]):
        return _load_with_ordered_labels(data, *data.label_file, input_spec, reference_space)
    table_space = reference_space if isinstance(reference_space, TableSpace) else None
    loaded = _load_source(data, input_spec, table_space)
    if len(loaded.inputs) == 0:
        raise FeintError("there are no inputs; pass at least one")
    if (
        loaded.space is None
        and (example := loaded.inputs[0]).ndim == 1
        and (
            table_space or data.has_feature_settings or (input_spec.is_tabular and example.dtype != np.uint8)
        )
    ):
        table = load_feature_array(np.asarray(loaded.inputs), data, input_spec, table_space)
        loaded = replace(table, labels=loaded.labels)
    if not isinstance(loaded.space, TableSpace) and data.has_feature_settings:
        raise FeintError("per-feature bounds, frozen and integer are for tables, with one row per input")
    if not isinstance(loaded.inputs, ImageSequence) and (data.size is not None or data.channels is not None):
        raise FeintError("size and channels are for image files; pass arrays in the model's input shape")
    if data.label_column is not None and not loaded.has_columns:
        raise FeintError(
            f"labels is {data.labels!r}, but the inputs have no columns; pass one class per input, "
            "or the path of a CSV, .txt, .xlsx, Parquet or .npy file with the labels"
        )
    return loaded, loaded.space or infer_input_space(example.shape, example.dtype, data.layout, data.bounds)


def _has_labels_by_image(source_path: Path | None, label_path: Path) -> bool:
    """Return whether the source is an image directory, and the label file has a column for the images."""
    if not (source_path and source_path.is_dir()) or label_path.suffix.lower() == ".npy":
        return False
    table = TableFile(label_path)
    if label_path.suffix.lower() == ".txt":  # a line may be one class name with spaces or commas
        return has_image_references(table, ImageIndex(source_path))
    return any(len(row.cells) > 1 for row in table.sample_rows)


def _load_with_ordered_labels(
    data: Data, path: Path, column_name: str | None, input_spec: InputSpec, reference_space: InputSpace | None
) -> tuple[LoadedData, InputSpace]:
    labels = read_ordered_labels(path, column_name)
    loaded, space = load_data(replace(data, labels=labels.values), input_spec, reference_space)
    has_images = isinstance(loaded.inputs, ImageSequence)
    if has_images and path.suffix.lower() != ".npy" and has_image_names(TableFile(path)):
        raise FeintError(f"{path} names image files; pass their directory as the inputs")
    if len(labels.values) != len(loaded.inputs):
        raise FeintError(
            f"{path} has {len(labels.values):,} labels for {len(loaded.inputs):,} inputs; write one per input"
            + (", on the workbook's first sheet" if path.suffix.lower() == ".xlsx" else "")
        )
    notes = [*loaded.notes, f"The labels are the rows of {path.name}, in input order."]
    return replace(loaded, labels=labels.values, class_names=labels.class_names, notes=notes), space


def _load_source(data: Data, input_spec: InputSpec, table_space: TableSpace | None) -> LoadedData:
    if hasattr(data.source, "columns"):
        return load_table(get_frame_columns(data.source), data, input_spec, table_space)
    if (path := data.path) is None:
        return _load_object(data, input_spec)
    if path.is_dir():
        return load_directory(path, data, input_spec)
    if not path.is_file():
        raise FeintError(f"there is no data at {data.source}; check the path")
    suffix = path.suffix.lower()
    if suffix in (".npz", ".npy"):
        return LoadedData(*read_array_file(path))
    if suffix not in TABLE_SUFFIXES:
        raise FeintError(
            f"cannot use {data.source} as data; pass a .npz, .npy, CSV, .xlsx or Parquet file, or a directory"
        )
    if input_spec.size or (not input_spec.is_tabular and has_image_names(TableFile(path))):
        return load_listed_images(TableFile(path), ImageIndex(path.parent), data, input_spec)
    if suffix == ".parquet":
        return load_table(get_frame_columns(read_frame(path)), data, input_spec, table_space)
    feature_names = table_space.feature_names if table_space else input_spec.feature_names or ()
    columns, notes = read_table_file(
        path, feature_names, _list_numeric_columns(data, input_spec, table_space)
    )
    loaded = load_table(columns, data, input_spec, table_space)
    return replace(loaded, notes=notes + loaded.notes)


def _list_numeric_columns(data: Data, input_spec: InputSpec, space: TableSpace | None) -> list[str] | None:
    """Return the columns that are known to be numeric, or None if the model takes only numbers."""
    if space:
        return [name for index, name in enumerate(space.feature_names) if index not in space.categories]
    if input_spec.feature_count and not input_spec.feature_names:
        return None
    integer_keys = [data.integer] if isinstance(data.integer, str | int) else data.integer
    bounded_keys = data.bounds if isinstance(data.bounds, Mapping) else ()
    return [str(key) for key in (*(() if integer_keys is None else integer_keys), *bounded_keys)]


class _DatasetInputs:
    """The inputs of a map-style data set, without labels: arrays, or images or their paths."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.stack([self[index] for index in range(len(self))])

    def __getitem__(self, index: int) -> Any:
        value, _ = _split_item(self._dataset[index])
        return value if _is_image_source(value) else as_array(value)


def _load_object(data: Data, input_spec: InputSpec) -> LoadedData:
    source = _convert_to_sequence(data.source)
    if _is_array_like(source):
        try:
            return LoadedData(wrap_memory_map(np.atleast_1d(as_array(source))))
        except ValueError:
            raise FeintError("the inputs differ in shape; convert them to one shape") from None
    inputs = _DatasetInputs(source)
    for index in range(min(len(inputs), DETERMINISM_CHECK_COUNT)):
        if not np.array_equal(inputs[index], inputs[index], equal_nan=not _is_image_source(inputs[index])):
            raise FeintError(
                f"the data set returns a different input {index} each time; turn off its random augmentation"
            )
    labels = None
    if data.labels is None and _split_item(source[0])[1] is not None:
        labels = [as_array(_split_item(source[index])[1]).tolist() for index in range(len(inputs))]
    loaded = load_images(inputs, data, input_spec) if _is_image_source(inputs[0]) else LoadedData(inputs)
    return replace(loaded, labels=labels)


def _is_image_source(value: Any) -> bool:
    return isinstance(value, Image.Image | str | os.PathLike)


def _is_array_like(source: Any) -> bool:
    """Return whether `source` is an array or nested lists of numbers, and not a sequence of items."""
    if hasattr(source, "__array__") or not len(source):
        return True
    if not isinstance(source, list | tuple):
        return False
    item = source[0]
    is_pair = isinstance(item, tuple) and bool(item) and not np.isscalar(item[0]) and np.ndim(item[-1]) == 0
    return not (is_pair or _is_image_source(item) or isinstance(item, Mapping) or hasattr(item, "detach"))


def _split_item(item: Any) -> tuple[Any, Any]:
    """Return the input and the label (or None) of one item or batch."""
    if isinstance(item, Mapping):
        input_key = next((key for key in ITEM_INPUT_KEYS if key in item), None)
        if input_key is None:
            raise FeintError(
                f"the data set's items have the keys {list(item)}; name them 'image' and 'label'"
            )
        return item[input_key], next((item[key] for key in ITEM_LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list) and not isinstance(item[0], int | float):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _convert_to_sequence(source: Any) -> Any:
    """Return an indexable form of `source`. An iterable-only source is read into memory."""
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(source, torch_data.DataLoader):
        samplers = source.sampler, getattr(source.batch_sampler, "sampler", source.sampler)
        default_samplers = torch_data.SequentialSampler, torch_data.RandomSampler
        if source.collate_fn is torch_data.default_collate and all(
            isinstance(sampler, default_samplers) and len(sampler) == len(source.dataset)
            for sampler in samplers
        ):
            return source.dataset  # in the data set's order, so that a run with shuffle=True can resume
        return _collect_items(source if source.batch_sampler is None else _iterate_batch_items(source))
    if hasattr(source, "__array__"):
        return source
    if not isinstance(source, Mapping):
        is_iterable_only = torch_data and isinstance(source, torch_data.IterableDataset)
        if hasattr(source, "__len__") and hasattr(source, "__getitem__") and not is_iterable_only:
            return source
        if isinstance(source, Iterable):
            return _collect_items(source)
    raise FeintError(
        f"the inputs are a {type(source).__name__}; pass an array, a data set, a data frame or a path"
    )


def _iterate_batch_items(batches: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for inputs, labels in map(_split_item, batches):
        yield from zip(inputs, [None] * len(inputs) if labels is None else labels, strict=True)


def _collect_items(iterable: Iterable[Any]) -> list[dict[str, Any]]:
    items, byte_count = [], 0
    for value, label in map(_split_item, iterable):
        items.append({"input": value, "label": label})
        byte_count += as_array(value).nbytes + ITEM_OVERHEAD_BYTES
        if byte_count > MAX_IN_MEMORY_BYTES:
            raise FeintError(
                f"the iterable of inputs exceeds {MAX_IN_MEMORY_BYTES >> 30} GiB; pass a map-style data set"
            )
    return items
