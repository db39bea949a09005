"""Read label files, whose rows either reference images by file name or id, or follow the input order."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from feint.classifiers.class_names import fold_case, normalize_name
from feint.classifiers.data.arrays import read_array_file
from feint.classifiers.data.base import format_name_list, is_image_name
from feint.classifiers.data.class_names import WORDNET_ID_PATTERN
from feint.classifiers.data.csv_reader import (
    JSON_SUFFIXES,
    SAMPLE_ROW_COUNT,
    Row,
    TableFile,
    count_nonempty_cells,
    is_number,
    parse_number,
    read_lines,
    select_header,
)
from feint.classifiers.data.labels import LABEL_COLUMN_NAMES
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.run_directory import DATABASE_NAME

SYSTEM_FILE_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_ABSOLUTE_PATH_PATTERN = re.compile(r"/|\w+:/")
"""Matches the start of a POSIX path, a Windows path with forward slashes, or a URL."""
_NUMBER_LIST_PATTERN = re.compile(r"-?[\d.]+( +-?[\d.]+)+")
_IMAGE_COLUMN_PATTERN = re.compile(r"image|img|file|path|^id$", re.IGNORECASE)


@dataclass(frozen=True)
class ParsedLabels:
    values: list[Any] | Array
    """One label per row, as written; or 0/1 rows, if indicator columns do not mark exactly one class."""
    class_names: list[str] | None = None
    """The names of one-hot columns, in the file's order."""


class ImageIndex:
    """Resolves the names in a label file. The directory is listed only when a name is not an exact path."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def find_images(self, name: str, *, ignores_padding: bool = True) -> list[str]:
        """Return the relative paths of the images whose path ends in `name`, with or without extension.

        The match is case-insensitive. A path that is relative to the directory takes precedence. An absolute
        path or URL from another location must end in the directory's name and the relative path. With
        `ignores_padding`, a numeric id may lack its leading zeros, which spreadsheets remove.
        """
        name = name.replace("\\", "/")
        if is_image_name(name) and (self.directory / name).is_file():
            return [name]
        key = fold_case(name).removeprefix("./")
        if ignores_padding and key.isdecimal() and key not in self._paths_by_base_name:
            return self._paths_by_number.get(key.lstrip("0"), [])
        candidates = self._paths_by_base_name.get(key.rpartition("/")[2], [])
        paths = [path for path, alias in candidates if alias == key] or [
            path for path, alias in candidates if f"{self._prefix}/{alias}".endswith(f"/{key}")
        ]
        if paths or not _ABSOLUTE_PATH_PATTERN.match(key):
            return paths
        directory_name = self._prefix.rpartition("/")[2]
        return [path for path, alias in candidates if key.endswith(f"/{directory_name}/{alias}")]

    @cached_property
    def _paths_by_number(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = defaultdict(list)
        for base_name, entries in self._paths_by_base_name.items():
            if base_name.isdecimal():
                paths[base_name.lstrip("0")].extend(path for path, _ in entries)
        return paths

    @cached_property
    def _prefix(self) -> str:
        return fold_case(self.directory.absolute().as_posix())

    @cached_property
    def _paths_by_base_name(self) -> dict[str, list[tuple[str, str]]]:
        paths = defaultdict(list)
        for path in filter(is_image_name, sorted(list_files(self.directory))):
            for alias in (fold_case(path), fold_case(path).rpartition(".")[0]):
                paths[alias.rpartition("/")[2]].append((path, alias))
        return paths


def list_files(directory: Path) -> Iterator[str]:
    """Yield relative paths, without hidden files, stored runs, or symbolic links to a parent directory."""

    def raise_error(error: OSError) -> None:
        raise FeintError(
            f"cannot read the directory {error.filename} ({error.strerror}); check its permissions"
        )

    def is_visible(name: str) -> bool:
        return not name.startswith((".", "~$")) and name.lower() not in SYSTEM_FILE_NAMES

    for root, subdirectories, file_names in os.walk(directory, onerror=raise_error, followlinks=True):
        parent, resolved_parent = Path(root), Path(root).resolve()
        subdirectories[:] = [
            name
            for name in filter(is_visible, subdirectories)
            if not (parent / name / DATABASE_NAME).exists()
            and not resolved_parent.is_relative_to((parent / name).resolve())
        ]
        prefix = "".join(f"{part}/" for part in parent.relative_to(directory).parts)
        yield from (prefix + name for name in file_names if is_visible(name))


def has_image_names(table: TableFile) -> bool:
    """Return whether a row with several cells contains an image's file name, with its extension."""
    return any(is_image_name(cell) for cells in _sample_multi_cell_rows(table) for cell in cells)


def has_image_references(table: TableFile, image_index: ImageIndex) -> bool:
    """Return whether `table` references images by file name, or those in `image_index` by id."""
    cells = (cell for cells in _sample_multi_cell_rows(table) for cell in cells)
    return has_image_names(table) or any(
        image_index.find_images(cell, ignores_padding=False) for cell in cells
    )


def read_image_labels(
    table: TableFile, image_index: ImageIndex, column_name: str | None
) -> tuple[list[str], ParsedLabels]:
    """Return the images that `table` lists, as paths relative to `image_index.directory`, and their labels.

    Args:
        table: Rows with an image's file name or id, and a label or one-hot columns.
        image_index: The images that the rows may reference.
        column_name: The label column, or None to infer it.
    """
    image_column = _find_image_column(table, image_index)

    def is_entry(row: Row) -> bool:
        name = _get_cell(row.cells, image_column)
        return is_image_name(name) or (
            count_nonempty_cells(row.cells) > 1 and bool(image_index.find_images(name))
        )

    rows = [row for row in table.rows if not row.cells[0].startswith("#") or is_entry(row)]
    start = next(index for index, row in enumerate(rows) if is_entry(row))
    # An id without an image is not a header: its row has numbers, or repeats a label.
    while start and _is_data_row(rows[start - 1].cells, [row.cells for row in rows[start:]], image_column):
        start -= 1
    preceding_rows = [row for row in table.sample_rows if row.line_number < rows[start].line_number]
    header_candidates = rows[:start] or preceding_rows[-1:]  # the header may be a comment
    header = select_header(header_candidates).cells if header_candidates else []
    rows = [row for row in rows[start:] if row.cells != header]
    labels = _extract_labels(table, header, rows, image_column, column_name)

    label_by_image: dict[str, Any] = {}
    for (line_number, cells), label in zip(rows, labels.values, strict=True):
        if not (name := _get_cell(cells, image_column)) or not label:
            message = f"expected an image's file name and a label, found {cells}"
        elif not (paths := image_index.find_images(name)):
            message = f"there is no file {name!r} in {image_index.directory}; correct or remove the line"
        elif len(paths) > 1:
            message = f"{name!r} matches {format_name_list(paths)}; write the path with its extension"
        elif str(label_by_image.setdefault(paths[0], label)).casefold() != str(label).casefold():
            message = f"{paths[0]} is labeled both {label_by_image[paths[0]]} and {label}"
        else:
            continue
        raise table.create_error(line_number, message)
    return list(label_by_image), ParsedLabels(list(label_by_image.values()), labels.class_names)


def read_ordered_labels(path: Path, column_name: str | None) -> ParsedLabels:
    """Read one label per input, in input order, from a `.npy` file, lines of text, or a table's column."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return ParsedLabels(read_array_file(path)[0][:])
    table = TableFile(path)
    if not (rows := table.rows):
        raise FeintError(f"the label file {path} is empty; write one class per line")
    if suffix == ".txt" and column_name is None and not has_image_names(table):
        return _parse_label_cells(read_lines(path))
    first_cells, second_cells = rows[0].cells, rows[:2][-1].cells
    has_header = (
        column_name is not None
        or suffix in (".parquet", *JSON_SUFFIXES)
        or not first_cells[0]  # the index column that pandas writes
        or _find_column(first_cells, LABEL_COLUMN_NAMES) is not None
        or (any(map(is_number, second_cells)) and not any(map(is_number, first_cells)))
    )
    return _extract_labels(table, first_cells if has_header else [], rows[has_header:], None, column_name)


def _find_image_column(table: TableFile, image_index: ImageIndex) -> int:
    """Return the column that references images: by existing file name, else id, else missing file name."""
    rows = _sample_multi_cell_rows(table)
    columns = [_get_column(rows, index) for index in range(max(map(len, rows), default=0))]
    file_names = [list(filter(is_image_name, cells)) for cells in columns]
    for index, names in enumerate(file_names):
        if any(map(image_index.find_images, names)):
            return index
    # Numeric ids match labels and row numbers too, so the header and then the number of matches decide.
    scores = {}
    for index, cells in enumerate(columns):
        match_count = len(set(filter(image_index.find_images, cells)))
        has_image_header = bool(_IMAGE_COLUMN_PATTERN.search(cells[0]))
        is_label_column = _find_column(cells[:1], LABEL_COLUMN_NAMES) is not None or (
            any(file_names) and all(map(is_number, cells[1:])) and not has_image_header
        )
        if match_count and not is_label_column:
            scores[index] = (has_image_header and not image_index.find_images(cells[0]), match_count)
    candidates = [index for index, score in scores.items() if score == max(scores.values())]
    if any(columns[index][1:] != columns[candidates[0]][1:] for index in candidates):
        raise FeintError(f"cannot infer which column of {table.path} names the images; rename it to 'image'")
    if not (candidates := candidates or [index for index, names in enumerate(file_names) if names]):
        raise FeintError(
            f"{table.path} names no image of {image_index.directory} with a label; "
            "write lines such as 'cat1.png,3'"
        )
    return candidates[0]


def _is_data_row(cells: list[str], rows_below: list[list[str]], image_column: int) -> bool:
    """Return whether a row whose id matches no image is data, and not the header."""
    name, next_name = _get_column([cells, rows_below[0]], image_column)
    has_digit = any(map(str.isdigit, name))
    if count_nonempty_cells(cells) < 2 or cells in rows_below or is_image_name(next_name):
        return False
    if not has_digit and _IMAGE_COLUMN_PATTERN.search(name):
        return False
    other_cells = {index: cell for index, cell in enumerate(cells) if cell and index != image_column}
    if has_digit and len(cells) == len(rows_below[0]) and all(map(is_number, other_cells.values())):
        return True
    return all(cell in _get_column(rows_below, index) for index, cell in other_cells.items())


def _extract_labels(
    table: TableFile, header: list[str], rows: list[Row], image_column: int | None, column_name: str | None
) -> ParsedLabels:
    """Return the column `column_name`, or else the inferred label column or one-hot columns."""
    cell_rows = [row.cells for row in rows]
    if column_name is not None:
        if (label_column := _find_column(header, (column_name,))) is None:
            raise FeintError(f"{table.path} has no column {column_name!r}; its columns are {header}")
        return _parse_label_cells(_get_column(cell_rows, label_column))
    columns = {
        index: cells
        for index in range(max(map(len, cell_rows), default=0))
        if index != image_column and any(cells := _get_column(cell_rows, index))
        if not is_image_name(cells[0])
    }
    may_be_index = len(columns) > 1 or len(set(columns.get(0, ()))) == len(rows)
    if may_be_index and header and not header[0]:  # the index column that pandas writes
        columns.pop(0, None)
    if len(columns) == 1:
        return _parse_label_cells(*columns.values())
    if (label_column := _find_column(header, LABEL_COLUMN_NAMES)) is not None:
        return _parse_label_cells(_get_column(cell_rows, label_column))
    indicator_columns = {
        index: cells
        for index, cells in columns.items()
        if all(_parse_indicator(cell) in (0, 1) for cell in set(cells))
    }
    if len(indicator_columns) > 1:
        return _decode_indicators(header, indicator_columns)
    wordnet_columns = [
        cells for cells in columns.values() if all(map(WORDNET_ID_PATTERN.match, cells[:SAMPLE_ROW_COUNT]))
    ]
    if len(wordnet_columns) == 1:
        return ParsedLabels(wordnet_columns[0])
    raise FeintError(
        f"cannot infer which column of {table.path} contains the labels; rename it to 'label', or select it "
        f"(feint.Data(inputs, labels='{table.path}:NAME'), or --labels)"
    )


def _parse_label_cells(cells: list[str]) -> ParsedLabels:
    """Return a column's labels. Its cells may all be lists: 0/1 vectors, or the classes that are present."""
    list_by_cell = {}
    for cell in dict.fromkeys(cells):
        if (items := _parse_list(cell)) is None:
            return ParsedLabels(cells)
        list_by_cell[cell] = items
    lengths = set(map(len, list_by_cell.values()))
    values = {item for items in list_by_cell.values() for item in items}
    if len(lengths) == 1 and min(lengths) > 1 and values <= {0, 1}:
        return ParsedLabels([list(map(int, list_by_cell[cell])) for cell in cells])
    if lengths == {1}:
        return ParsedLabels([str(list_by_cell[cell][0]) for cell in cells])
    classes = sorted(values, key=lambda value: (isinstance(value, str), value))
    row_by_cell = {cell: [int(value in items) for value in classes] for cell, items in list_by_cell.items()}
    return ParsedLabels([row_by_cell[cell] for cell in cells], list(map(str, classes)))


def _parse_list(cell: str) -> list[Any] | None:
    """Parse `[0, 2]`, `["cat", "dog"]`, `[0. 1.]` or `0 1 0`. Return None for any other text."""
    if _NUMBER_LIST_PATTERN.fullmatch(text := cell.strip("[] ")):
        cell = f"[{','.join(text.split())}]"
    try:
        items = ast.literal_eval(cell) if cell.startswith("[") else None
    except (SyntaxError, TypeError, ValueError, RecursionError):
        return None
    is_flat_list = isinstance(items, list) and all(isinstance(item, str | int | float) for item in items)
    return items if is_flat_list else None


def _decode_indicators(header: list[str], columns: dict[int, list[str]]) -> ParsedLabels:
    names = [_get_cell(header, column) or str(class_index) for class_index, column in enumerate(columns)]
    prefix = names[0].partition("_")[0] + "_"
    if _find_column([prefix], LABEL_COLUMN_NAMES) is not None and all(
        name.startswith(prefix) for name in names
    ):
        names = [name.removeprefix(prefix) for name in names]  # as `pandas.get_dummies` names its columns
    true_cells = {cell for cells in columns.values() for cell in set(cells) if _parse_indicator(cell) == 1}
    rows = [[int(cell in true_cells) for cell in cells] for cells in zip(*columns.values(), strict=True)]
    is_one_hot = all(sum(row) == 1 for row in rows)
    return ParsedLabels([names[row.index(1)] for row in rows] if is_one_hot else rows, names)


def _parse_indicator(cell: str) -> float | None:
    return parse_number(cell.replace(",", "."), ".") if cell else 0


def _find_column(header: list[str], names: tuple[str, ...]) -> int | None:
    """Return the index in `header` of the first of `names` that it has, ignoring case and separators."""
    header_keys, keys = ([normalize_name(text).replace(" ", "") for text in row] for row in (header, names))
    return next((header_keys.index(key) for key in keys if key in header_keys), None)


def _sample_multi_cell_rows(table: TableFile) -> list[list[str]]:
    return [row.cells for row in table.sample_rows if count_nonempty_cells(row.cells) > 1]


def _get_column(rows: list[list[str]], index: int) -> list[str]:
    return [_get_cell(cells, index) for cells in rows]


def _get_cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""
