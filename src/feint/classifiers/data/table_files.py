"""Parse a CSV or Excel feature table into typed columns: infer its header, column types and number format."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from feint.classifiers.class_names import normalize_name
from feint.classifiers.data.csv_reader import (
    SAMPLE_ROW_COUNT,
    TableFile,
    count_nonempty_cells,
    find_decimal_separators,
    has_unit,
    is_missing,
    is_number,
    parse_number,
    select_header,
)
from feint.classifiers.data.labels import LABEL_COLUMN_NAMES
from feint.core.arrays import Array
from feint.core.errors import FeintError

MIN_ROWS_FOR_RANGE = 5
"""Number of data rows from which a column's range is used to recognize a numeric header."""
MIN_NUMERIC_FRACTION = 0.7
"""Fraction of a column's non-missing cells that must be numbers for the column to be numeric."""
_ZERO_PADDED_PATTERN = re.compile(r"0\d+")

Column = tuple[str, ...]


def read_table_file(
    path: Path, feature_names: Sequence[str] = (), numeric_columns: Collection[str] | None = ()
) -> tuple[dict[str, Array], list[str]]:
    """Read a table of features.

    Args:
        path: A CSV file or a workbook.
        feature_names: The model's feature names, which identify the header even if they are numbers.
        numeric_columns: Columns in which zero-padded values such as `01234` are numbers. In the others
            they are codes, and stay strings. None means all columns.

    Returns:
        Integer, float or string columns by name (without a header, by index), and notes on the file.
    """
    table = TableFile(path)
    first_line_number, header = _find_header(table, feature_names)
    rows = [
        row
        for row in table.rows
        if row.line_number >= first_line_number and row.cells != header and not _is_comment(row.cells)
    ]
    notes = []
    if header and len(rows) > 1 and _is_unit_row(rows[0].cells, [row.cells for row in rows[1:]]):
        notes.append(f"Line {rows.pop(0).line_number} of {path.name} was skipped as a row of units.")
    if not rows:
        raise FeintError(f"{path} has no rows below its header; write one row per input")
    for line_number, cells in rows:
        if header and any(cells[len(header) :]):
            raise table.create_error(
                line_number,
                f"it has {len(cells)} cells and the header {len(header)}; "
                f"quote the cells that contain {table.delimiter!r}, and name every column",
            )
    all_columns = list(zip_longest(*(row.cells for row in rows), fillvalue=""))
    columns: dict[str, Column] = {}
    for name, column in zip(header or map(str, range(len(all_columns))), all_columns, strict=False):
        if name and any(column):  # an unnamed column is an index that pandas or R has added
            if name in columns:
                raise table.create_error(first_line_number, f"two columns are named {name!r}; rename one")
            columns[name] = column

    number_columns = {}
    for name, column in columns.items():
        if not _is_numeric_column(column):
            continue
        may_be_code = numeric_columns is not None and normalize_name(name) not in map(
            normalize_name, numeric_columns
        )
        if may_be_code and (code := next(filter(_ZERO_PADDED_PATTERN.fullmatch, column), None)):
            notes.append(
                f"The column {name} was read as text, because {code} has a leading zero. "
                "To read it as numbers, set its bounds or list it in integer."
            )
        else:
            number_columns[name] = column
    line_numbers = [row.line_number for row in rows]
    decimal_separator = _infer_decimal_separator(table, line_numbers, number_columns.values())
    return {
        name: _parse_numeric_column(table, line_numbers, name, column, decimal_separator)
        if name in number_columns
        else np.array([cell or math.nan for cell in column], object)
        for name, column in columns.items()
    }, notes


def _find_header(table: TableFile, feature_names: Sequence[str]) -> tuple[int, list[str] | None]:
    """Return the table's first line number, below any title, and its header (or None)."""
    rows = table.sample_rows
    cell_counts = [count_nonempty_cells(row.cells) for row in rows]
    number_counts = [sum(map(is_number, row.cells)) for row in rows]
    if not any(number_counts):
        raise FeintError(
            f"{table.path} contains no numbers, and no images with labels; "
            "pass a table of features, or lines such as 'cat1.png,3'"
        )
    typical_number_count = Counter(filter(None, number_counts)).most_common(1)[0][0]
    typical_cell_count = Counter(cell_counts).most_common(1)[0][0]
    filled_indices = [index for index, count in enumerate(cell_counts) if count > typical_cell_count / 2]
    start = next((index for index in filled_indices if number_counts[index] > typical_number_count / 2), 0)
    rows_above = [rows[index] for index in filled_indices if index < start]
    cells, *rows_below = (row.cells for row in rows[start:])
    if _has_known_names(cells, feature_names) or (not rows_above and _is_numeric_header(cells, rows_below)):
        return rows[start]
    return select_header(rows_above) if rows_above else (rows[start].line_number, None)


def _has_known_names(cells: list[str], feature_names: Sequence[str]) -> bool:
    """Return whether a row has the model's feature names, or the indices that pandas writes as a header."""
    numbers = list(filter(is_number, cells))
    if feature_names and set(feature_names) <= set(cells) and len(set(numbers)) == len(numbers):
        return True
    return len(numbers) > 2 and numbers == [str(index) for index in range(len(numbers))]


def _is_numeric_header(cells: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether a row of mostly numbers, such as wavelengths, is a header for `rows_below`."""
    if len(rows_below) < MIN_ROWS_FOR_RANGE:
        return False
    columns = list(zip(cells, zip_longest(*rows_below, fillvalue=""), strict=False))
    if any(normalize_name(cell) in LABEL_COLUMN_NAMES and cell not in column for cell, column in columns):
        return True
    outlier_flags = [_is_outlier(cell, column) for cell, column in columns if is_number(cell)]
    return len(outlier_flags) > 1 and all(outlier_flags)


def _is_outlier(cell: str, column: Column) -> bool:
    """Return whether the distance from `cell` to the range of `column` exceeds the width of that range."""
    value, *values = (
        parse_number(text, find_decimal_separators(text)[0]) or 0
        for text in filter(is_number, (cell, *column))
    )
    low, high = min(values, default=value), max(values, default=value)
    return not 2 * low - high <= value <= 2 * high - low


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(map(is_number, cells[1:]))


def _is_unit_row(cells: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether a row has no number, and no text that its column repeats, as a data row would."""
    if any(parse_number(cell, ".") in (0, 1) or is_number(cell) or has_unit(cell) for cell in cells):
        return False
    text_cells = {(index, cell) for index, cell in enumerate(cells) if not is_missing(cell)}
    return all(text_cells.isdisjoint(enumerate(row)) for row in rows_below)


def _is_numeric_column(column: Column) -> bool:
    cells = [cell for cell in column[:: len(column) // SAMPLE_ROW_COUNT + 1] if not is_missing(cell)]
    count = sum(is_number(cell) or has_unit(cell) or parse_number(cell, ".") is not None for cell in cells)
    return count >= len(cells) * MIN_NUMERIC_FRACTION


def _infer_decimal_separator(table: TableFile, line_numbers: list[int], columns: Iterable[Column]) -> str:
    """Return the decimal separator that the unambiguous numbers use. `1,234` is ambiguous."""
    examples: dict[str, tuple[int, str]] = {}
    for column in columns:
        for line_number, cell in zip(line_numbers, column, strict=True):
            if "." in cell or "," in cell:
                examples.setdefault(find_decimal_separators(cell), (line_number, cell))
    if "." in examples and "," in examples:
        (line_number, point_cell), (comma_line_number, comma_cell) = examples["."], examples[","]
        raise table.create_error(
            line_number,
            f"{point_cell} has a decimal point, but {comma_cell} on line {comma_line_number} has a decimal "
            "comma; use one decimal separator",
        )
    if "," in examples:
        return ","
    if ".," in examples and "." not in examples:
        line_number, cell = examples[".,"]
        if "," in cell or table.delimiter == ";":
            raise table.create_error(
                line_number,
                f"{cell} may have a decimal or a thousands separator; save the numbers without "
                "thousands separators, and with more or fewer than three decimals",
            )
    return "."


def _parse_numeric_column(
    table: TableFile, line_numbers: list[int], name: str, column: Column, decimal_separator: str
) -> Array:
    """Return int64 values if all are exactly representable integers, and float64 values otherwise."""
    value_by_cell = {cell: parse_number(cell, decimal_separator) for cell in dict.fromkeys(column)}
    for cell, value in value_by_cell.items():
        if value is None:
            raise table.create_error(
                line_numbers[column.index(cell)],
                f"{cell!r} in the column {name!r} is not a plain number; correct it or remove the line",
            )
    values = np.array([value_by_cell[cell] for cell in column], np.float64)
    is_integer = (values == np.rint(values)).all() and np.abs(values).max() < 2**53
    return values.astype(np.int64) if is_integer else values
