"""`Data`: the public description of a data source and its loading options."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feint.classifiers.data.class_names import read_class_names
from feint.classifiers.data.csv_reader import TABLE_SUFFIXES
from feint.classifiers.input_space import Layout
from feint.core.errors import FeintError

FeatureKey = str | int
"""A table's column, by name or by its index among the features."""
PREDICTED_LABELS = "predicted"
"""The value of `labels` that selects the model's predictions."""
_LABEL_FILE_PATTERN = re.compile(
    rf"(.+(?:{'|'.join(map(re.escape, (*TABLE_SUFFIXES, '.npy')))}))(?::(.+))?", re.IGNORECASE
)
"""Matches `FILE` or `FILE:COLUMN`."""


@dataclass(frozen=True, eq=False)
class Data:
    """A data source with its loading options. Pass it to `evaluate` as `inputs` or `starts`."""

    source: Any
    """An array, tensor, data frame, torch data set or list of images, or the path of an image directory or
    of a `.npz`, `.npy`, CSV, `.xlsx` or Parquet file."""
    labels: Any = None
    """One class per input, a column name, a label file (`FILE` or `FILE:COLUMN`), or `"predicted"` for the
    model's predictions. Overrides the labels in the source."""
    _: KW_ONLY
    bounds: tuple[Any, Any] | Mapping[Any, tuple[float, float]] | None = None
    """The range of float inputs. Defaults to (0, 1). A table also accepts `(lows, highs)` or
    `{feature: (low, high)}`, and defaults to each feature's range in the data."""
    layout: Layout | None = None
    """`"chw"` or `"hwc"`, if the shape is ambiguous."""
    class_names: Sequence[str] | Path | None = None
    """The model's classes in order, or a class list file. Defaults to the model's own list, or else to the
    sorted label names."""
    limit: int | None = None
    """The number of inputs to evaluate: a random subset that does not depend on the attack seed."""
    size: int | tuple[int, int] | None = None
    """The height and width to which image files are resized. Defaults to the model's input size."""
    channels: int | None = None
    """1 decodes image files as grayscale, 3 as RGB. Defaults to the model's, or to 1 if all are grayscale."""
    frozen: Sequence[FeatureKey] | None = None
    """The features of a table that the attacker cannot perturb."""
    integer: Sequence[FeatureKey] | None = None
    """The features that must remain integers. Defaults to the integer columns."""

    def __post_init__(self) -> None:
        # A run stores these settings as JSON, and may be resumed from another working directory.
        if isinstance(self.labels, os.PathLike):
            if not _LABEL_FILE_PATTERN.fullmatch(text := os.fspath(self.labels)):
                raise FeintError(f"labels is {text}; pass a CSV, JSON, .txt, .xlsx, Parquet or .npy file")
            object.__setattr__(self, "labels", text)
        if label_file := self.label_file:
            object.__setattr__(self, "labels", ":".join(str(part) for part in label_file if part))
        names = self.class_names
        if isinstance(names, os.PathLike) or (isinstance(names, str) and Path(names).expanduser().is_file()):
            object.__setattr__(self, "class_names", read_class_names(Path(names).expanduser()))

    @property
    def path(self) -> Path | None:
        """The absolute path, if `source` is a path."""
        is_path = isinstance(self.source, str | os.PathLike)
        return Path(self.source).expanduser().absolute() if is_path else None

    @property
    def label_file(self) -> tuple[Path, str | None] | None:
        """The absolute path and the optional column name, if `labels` names a file."""
        match = _LABEL_FILE_PATTERN.fullmatch(self.labels) if isinstance(self.labels, str) else None
        return (Path(match[1]).expanduser().absolute(), match[2]) if match else None

    @property
    def file_paths(self) -> list[Path]:
        """The absolute paths of the source and the label file, where those are files or directories."""
        return list(filter(None, [self.path, self.label_file[0] if self.label_file else None]))

    @property
    def label_column(self) -> str | None:
        """The column name, if `labels` names a column of the source."""
        is_column = isinstance(self.labels, str) and self.labels != PREDICTED_LABELS and not self.label_file
        return self.labels if is_column else None

    @property
    def has_feature_settings(self) -> bool:
        """Whether a setting that applies only to tabular data is set."""
        bounds = self.bounds if isinstance(self.bounds, Iterable) else ()
        has_feature_bounds = isinstance(bounds, Mapping) or any(np.ndim(bound) for bound in bounds)
        return has_feature_bounds or self.frozen is not None or self.integer is not None
