"""Types and helpers that all data loaders share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from PIL import Image

from feint.classifiers.input_space import InputSpace
from feint.core.arrays import Array

HEIC_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", *HEIC_SUFFIXES),
)


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """What a model declares about its inputs and classes: the defaults for loading data. None is unknown."""

    class_names: Sequence[str] | None = None
    class_values: Sequence[float] | None = None
    """The label value of each class, if the classes are numbers such as -1 and 1."""

    size: tuple[int, int] | None = None
    """Image height and width in pixels."""
    channels: int | None = None
    resizes_inputs: bool = False
    """Whether the model accepts other sizes and resizes them itself."""
    stretches_images: bool = False
    """Whether images are stretched to `size` instead of center-cropped."""
    resample: Image.Resampling = Image.Resampling.BICUBIC

    is_tabular: bool = False
    """Whether the model takes tabular data."""
    feature_names: Sequence[str] | None = None
    feature_count: int | None = None


class InputSequence(Protocol):
    """Raw inputs by index, which may be loaded lazily."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Array: ...


@dataclass(frozen=True)
class LoadedData:
    """The result of a loader, before labels are encoded as class indices."""

    inputs: InputSequence
    labels: Any = None
    """Numbers or names, as in the source."""
    file_names: list[str] | None = None
    has_columns: bool = False
    """Whether the source has columns, so that `labels` may be a column name."""
    class_names: list[str] | None = None
    """The classes in order, if the source lists them."""
    space: InputSpace | None = None
    """None if the space is to be inferred from the first input."""
    notes: list[str] = field(default_factory=list)
    """Messages on what the loader converted, skipped or assumed."""


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def format_name_list(names: Sequence[str], max_count: int = 4) -> str:
    """Join `names` with commas, truncated after `max_count`."""
    omitted_count = len(names) - max_count
    return ", ".join(names[:max_count]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
