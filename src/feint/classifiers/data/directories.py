"""Load an image directory, with labels from its class subdirectories or from a label file."""

import re
from dataclasses import replace
from pathlib import Path

from feint.classifiers.class_names import NameIndex
from feint.classifiers.data.base import InputSpec, LoadedData, format_name_list, is_image_name
from feint.classifiers.data.config import Data
from feint.classifiers.data.csv_reader import (
    CSV_SUFFIXES,
    JSON_SUFFIXES,
    PANDAS_SUFFIXES,
    TABLE_SUFFIXES,
    TableFile,
    read_text,
)
from feint.classifiers.data.images import load_images
from feint.classifiers.data.label_files import (
    ImageIndex,
    has_image_names,
    has_image_references,
    list_files,
    read_image_labels,
)
from feint.classifiers.data.labels import validate_class_names
from feint.core.errors import FeintError

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
ANNOTATION_SUFFIXES = (*JSON_SUFFIXES, ".xml", ".yaml", ".yml")
"""Text formats that count as annotations if they mention an image, such as COCO's and Pascal VOC's."""
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_ANNOTATION_NAME_PATTERN = re.compile(r"(labels?|annotations?|(ground.?)?truth)([./]|$)", re.IGNORECASE)
"""Matches the start of a relative path that counts as annotations in any format."""
_TOKEN_SEPARATOR_PATTERN = re.compile(r"""["'<>/\\\n]|[:-] """)
"""Isolates the file names in JSON, XML and YAML."""


def load_directory(directory: Path, data: Data, input_spec: InputSpec) -> LoadedData:
    """Load the images below `directory`. A label file takes precedence over class subdirectories."""
    file_names = sorted(list_files(directory))
    image_names = list(filter(is_image_name, file_names))
    nested_names = [name for name in image_names if "/" in name]
    subdirectory_count = len({name.partition("/")[0] for name in nested_names})
    has_class_directories = len(nested_names) > len(image_names) / 2
    image_index = ImageIndex(directory)
    if data.label_file:
        label_path: Path | None = data.label_file[0]
    else:
        label_path = _find_label_file(
            image_index, file_names, data, not has_class_directories, accepts_ids=subdirectory_count == 1
        )
    if label_path:
        loaded = load_listed_images(TableFile(label_path), image_index, data, input_spec)
        if subdirectory_count > 1:
            loaded.notes.append(f"The labels are those in {label_path.name}, not the subdirectory names.")
        if (unlisted_count := len(image_names) - len(loaded.inputs)) > 0:
            loaded.notes.append(f"{label_path.name} omits {unlisted_count:,} of the directory's images.")
        return loaded
    if not image_names:
        contents = f", only {format_name_list(file_names)}" if file_names else ""
        raise FeintError(f"{directory} contains no images{contents}; check the path")
    if nested_names and not has_class_directories:
        top_level_name = next(name for name in image_names if "/" not in name)
        raise FeintError(
            f"{directory} has class subdirectories, but {top_level_name} is in none; move or remove it"
        )
    image_names = nested_names or image_names
    loaded = _load_image_files(directory, image_names, data, input_spec)
    if skipped_names := sorted({*file_names} - {*image_names}):
        location = " in a class subdirectory" if has_class_directories else ""
        loaded.notes.append(f"Skipped as not supported images{location}: {format_name_list(skipped_names)}.")
    if has_class_directories and data.labels is None:
        return replace(loaded, labels=_get_directory_labels(directory, image_names, data, input_spec))
    return loaded


def load_listed_images(
    label_file: TableFile, image_index: ImageIndex, data: Data, input_spec: InputSpec
) -> LoadedData:
    """Load the images in `image_index` that `label_file` lists, with their labels."""
    column_name = data.label_file[1] if data.label_file else data.label_column
    image_names, labels = read_image_labels(label_file, image_index, column_name)
    values = list(labels.values)
    if data.label_file or label_file.path.suffix.lower() not in CSV_SUFFIXES:
        # This file is not read when labels are passed as an array, so keep the order that applies then.
        image_names, values = map(list, zip(*sorted(zip(image_names, values, strict=True)), strict=True))
    loaded = _load_image_files(image_index.directory, image_names, data, input_spec)
    return replace(loaded, labels=values, class_names=labels.class_names, has_columns=True)


def _load_image_files(directory: Path, names: list[str], data: Data, input_spec: InputSpec) -> LoadedData:
    return replace(load_images([str(directory / name) for name in names], data, input_spec), file_names=names)


def _get_directory_labels(directory: Path, names: list[str], data: Data, input_spec: InputSpec) -> list[str]:
    """Return each image's class subdirectory, below any single wrapper directory that unzipping created."""
    paths, depth = [name.split("/") for name in names], 0
    class_index = NameIndex(
        input_spec.class_names or () if data.class_names is None else validate_class_names(data.class_names)
    )
    while True:
        labels = [parts[depth] for parts in paths]
        subdirectories = sorted(set(labels))
        if any(name.isdecimal() or class_index.find_indices(name) for name in subdirectories):
            return labels
        if len(subdirectories) > 1 and SPLIT_NAMES.issuperset(map(str.lower, subdirectories)):
            split_name = "test" if "test" in subdirectories else subdirectories[-1]
            raise FeintError(
                f"{directory} contains {format_name_list(subdirectories)}, which are splits, not classes; "
                f"pass one, such as {directory.joinpath(*paths[0][:depth], split_name)}"
            )
        depth += 1
        if len(subdirectories) > 1 or any(len(parts) == depth + 1 for parts in paths):
            return labels


def _find_label_file(
    image_index: ImageIndex, file_names: list[str], data: Data, is_required: bool, accepts_ids: bool
) -> Path | None:
    """Return the label file at the top level of an image directory, if there is one.

    Args:
        image_index: The directory's images.
        file_names: The relative paths of all its files.
        data: If it supplies the labels, only a CSV file still selects the images.
        is_required: Whether nothing else supplies labels, so that an unusable label file is an error.
        accepts_ids: Whether ids without an extension count as image names even if not `is_required`.
    """
    accepts_ids = accepts_ids or is_required

    def is_label_file(path: Path) -> bool:
        try:
            table = TableFile(path)
            return has_image_references(table, image_index) if accepts_ids else has_image_names(table)
        except FeintError:
            return False

    needs_labels = data.labels is None or data.label_column is not None
    directory = image_index.directory
    paths = [directory / name for name in file_names if "/" not in name and not is_image_name(name)]
    suffixes = CSV_SUFFIXES + PANDAS_SUFFIXES if needs_labels else CSV_SUFFIXES
    table_paths = [path for path in paths if path.suffix.lower() in suffixes]
    text_suffixes = (".txt", *JSON_SUFFIXES) if needs_labels and accepts_ids else ()
    text_paths = [path for path in paths if path.suffix.lower() in text_suffixes]
    candidates = (
        [path for path in table_paths if path.stem.lower() == "labels"]
        or list(filter(is_label_file, table_paths))
        or list(filter(is_label_file, text_paths))
        or (table_paths if is_required else [])
    )
    if len(candidates) > 1:
        raise FeintError(
            f"{directory} contains several label files "
            f"({format_name_list([path.name for path in candidates])}); "
            "select one (feint.Data(inputs, labels=FILE), or --labels)"
        )
    if candidates:
        return candidates[0]
    if is_required and needs_labels:
        _reject_unread_annotations(directory, file_names)
    return None


def _reject_unread_annotations(directory: Path, file_names: list[str]) -> None:
    """Raise an error if a file appears to contain labels, which predictions would silently replace."""
    image_names = {name.rpartition("/")[2] for name in file_names if is_image_name(name)}

    def is_annotation_file(name: str) -> bool:
        path = directory / name.lower()
        is_compressed_table = path.suffix in COMPRESSION_SUFFIXES and Path(path.stem).suffix in TABLE_SUFFIXES
        if is_compressed_table or _ANNOTATION_NAME_PATTERN.match(name):
            return True
        if path.suffix not in ANNOTATION_SUFFIXES:
            return False
        try:
            return not image_names.isdisjoint(_TOKEN_SEPARATOR_PATTERN.split(read_text(directory / name)))
        except FeintError:  # too large or not UTF-8, so labels cannot be ruled out
            return True

    for name in file_names:
        if not is_image_name(name) and is_annotation_file(name):
            raise FeintError(
                f"{directory / name} appears to contain labels, but cannot be read as a table of image names "
                "and labels. If it has one label per image, decompress it if necessary and pass it as labels "
                "(--labels); otherwise write lines such as 'cat1.png,3' to labels.csv. To use the model's "
                "predictions, pass labels='predicted', and any class list as class_names (--class-names)"
            )
