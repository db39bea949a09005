"""The CSV reader for feature tables and label files. It also reads Excel, Parquet and JSON as strings."""

import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from feint.classifiers.data.base import IMAGE_SUFFIXES, is_image_name
from feint.classifiers.data.json_tables import parse_records
from feint.core.errors import FeintError, import_extra

CSV_SUFFIXES = (".csv", ".tsv")
PANDAS_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".parquet")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *PANDAS_SUFFIXES, *JSON_SUFFIXES, ".txt")
DELIMITERS = "\t;|,"
"""In order of precedence on a tie. The comma is last because it may be a decimal separator."""
SAMPLE_ROW_COUNT = 200
"""Number of rows from which the delimiter, the header and the column types are inferred."""
MAX_TEXT_FILE_BYTES = 2**28
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-"}
"""Case-folded cells that denote a missing value."""

_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+\-−]?(?=[{decimal}]?\d)(\d*|[1-9]\d{{0,2}}([{thousands}\s'’]\d{{3}})+)"  # noqa: RUF001
        rf"([{decimal}]\d*)?([eE][+-]?\d+)?"
    )
    for decimal, thousands in ((".", ","), (",", "."))
}
"""The number format for each decimal separator."""
_NUMBER_WITH_UNIT_PATTERN = re.compile(r"[-+(]?[$€£¥]?\s*-?\d[\d.,\s]*[%$€£¥)]?")
_UNIT_PATTERN = re.compile(
    r"[(\[].*[)\]]|[%$€£¥]|°.*|[ckm]m|[km]g|m?s|\w{1,3}/\w{1,3}|years|days|EUR|USD|GBP"
)
"""Matches enough units to distinguish a row of units from the header above it."""
_FILE_LABEL_LINE_PATTERN = re.compile(
    rf"([^{DELIMITERS}]+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})) +([^ {DELIMITERS}].*)", re.IGNORECASE
)


class Row(NamedTuple):
    line_number: int
    cells: list[str]


class TableFile:
    """A delimited text file, an Excel workbook's first sheet, or a Parquet or JSON file, parsed into strings.

    Attributes:
        rows: The non-empty rows, with whitespace stripped from each cell.
        sample_rows: The first `SAMPLE_ROW_COUNT` of them.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.delimiter = path, ","
        if path.suffix.lower() in PANDAS_SUFFIXES:
            rows = self._read_frame_rows()
        elif path.suffix.lower() in JSON_SUFFIXES:
            rows = self._read_json_rows()
        else:
            rows = self._read_text_rows()
        stripped_rows = (Row(line_number, [cell.strip() for cell in cells]) for line_number, cells in rows)
        self.rows = [row for row in stripped_rows if any(row.cells)]
        self.sample_rows = self.rows[:SAMPLE_ROW_COUNT]

    def create_error(self, line_number: int, message: str) -> FeintError:
        return FeintError(f"{self.path}, line {line_number}: {message}")

    def _read_frame_rows(self) -> Iterator[tuple[int, list[str]]]:
        frame, header_rows = read_frame(self.path), []
        if self.path.suffix.lower() == ".parquet":
            frame = frame.reset_index() if any(frame.index.names) else frame
            header_rows.append(list(map(str, frame.columns)))
            for name in frame.columns[frame.dtypes == "object"]:
                frame[name] = frame[name].map(_format_cell, na_action="ignore")
        return enumerate(header_rows + frame.astype("string").fillna("").to_numpy().tolist(), 1)

    def _read_json_rows(self) -> Iterator[tuple[int, list[str]]]:
        """The header has the line number 0."""
        records = parse_records(self.path, read_text(self.path))
        header = list(dict.fromkeys(key for record in records for key in record))
        rows = [[_format_cell(record.get(key)) for key in header] for record in records]
        return enumerate([header, *rows])

    def _read_text_rows(self) -> Iterator[tuple[int, list[str]]]:
        text = read_text(self.path)
        sample_lines = list(islice(io.StringIO(text), SAMPLE_ROW_COUNT))
        scores = {delimiter: _score_delimiter(sample_lines, delimiter) for delimiter in DELIMITERS}
        self.delimiter = max(scores, key=scores.__getitem__)
        value_count, split_line_count = scores[self.delimiter]
        lines = [line.strip() for line in sample_lines if line.strip()]
        file_label_line_count = sum(bool(_FILE_LABEL_LINE_PATTERN.fullmatch(line)) for line in lines)
        if file_label_line_count > len(lines) / 2 or (
            self.path.suffix.lower() == ".txt" and not value_count and split_line_count <= len(lines) / 2
        ):
            return enumerate(map(_split_on_space, text.splitlines()), 1)
        return self._parse_csv(text)

    def _parse_csv(self, text: str) -> Iterator[tuple[int, list[str]]]:
        # Strict parsing rejects the padding that hand-aligned files have after a closing quote.
        text = re.sub(rf'" +(?=[{self.delimiter}\n]|\Z)', '"', text)
        reader = csv.reader(io.StringIO(text), delimiter=self.delimiter, skipinitialspace=True, strict=True)
        line_number, hint = 1, "close or remove the quote that starts on this line"
        try:
            for cells in reader:
                if reader.line_num > line_number and _has_embedded_rows(cells, self.delimiter):
                    message = f"a quoted cell extends to line {reader.line_num}; {hint}"
                    raise self.create_error(line_number, message)
                yield line_number, cells
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise self.create_error(line_number, f"invalid CSV ({error}); {hint}") from None


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte-order mark."""
    try:
        if path.stat().st_size > MAX_TEXT_FILE_BYTES:
            raise FeintError(f"{path} exceeds {MAX_TEXT_FILE_BYTES >> 20} MiB; pass a sample of its rows")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise FeintError(f"{path} is not UTF-8 text; save it as UTF-8 (in Excel: 'CSV UTF-8')") from None
    except OSError as error:
        raise FeintError(f"cannot read {path} ({error.strerror}); check the path") from None


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of a text file, with whitespace stripped."""
    return list(filter(None, map(str.strip, read_text(path).splitlines())))


def read_frame(path: Path) -> Any:
    """Return a Parquet file as a pandas data frame, or a workbook's first sheet as one of strings."""
    pandas = import_extra("pandas", extra="tables", needed_for=f"reading {path}")
    is_parquet = path.suffix.lower() == ".parquet"
    import_extra("pyarrow" if is_parquet else "openpyxl", extra="tables", needed_for=f"reading {path}")
    try:
        if is_parquet:
            return pandas.read_parquet(path)
        return pandas.read_excel(path, header=None, dtype=str, keep_default_na=False)
    except Exception as error:  # each pandas engine has its own exception types
        raise FeintError(f"cannot read {path} ({error}); save it again as .xlsx, Parquet or CSV") from error


def select_header(rows: list[Row]) -> Row:
    """Return the header among the rows above the data: the last of those with the most distinct names.

    A title, a row of units, or a data row with missing values has fewer.
    """
    return max(reversed(rows), key=lambda row: len(set(filter(_is_plausible_column_name, row.cells))))


def parse_number(cell: str, decimal_separator: str) -> float | None:
    """Return the value of a number or a boolean, NaN for a missing value, or None for other text."""
    if not _NUMBER_PATTERNS[decimal_separator].fullmatch(cell):
        return math.nan if is_missing(cell) else {"true": 1.0, "false": 0.0}.get(cell.casefold())
    return float(re.sub(rf"[^\d{decimal_separator}eE+-]", "", cell.replace("−", "-")).replace(",", "."))


def find_decimal_separators(cell: str) -> str:
    """Return the decimal separators with which `cell` is a valid number: both for `1,234`."""
    return "".join(separator for separator, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell))


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER_PATTERNS.values())


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING_VALUES


def has_unit(cell: str) -> bool:
    """Return whether `cell` is a number with a unit symbol, such as `12%` or `$5`."""
    return not is_number(cell) and _NUMBER_WITH_UNIT_PATTERN.fullmatch(cell) is not None


def count_nonempty_cells(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _format_cell(value: Any) -> str:
    """Return a JSON or Parquet value as text: an embedded image as its path, and an array as a list."""
    if isinstance(value, dict) and "path" in value:
        value = value["path"]
    if value is None or isinstance(value, bytes):
        return ""
    return str(value.tolist() if hasattr(value, "tolist") else value)


def _is_plausible_column_name(cell: str) -> bool:
    return not (is_number(cell) or is_missing(cell) or _UNIT_PATTERN.fullmatch(cell))


def _score_delimiter(lines: list[str], delimiter: str) -> tuple[int, int]:
    """Return how many numbers and file names `delimiter` isolates, and how many lines it splits."""
    truncated_lines = (line[: csv.field_size_limit()] for line in lines)
    rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in truncated_lines]
    rows = [[cell.strip() for cell in cells] for cells in rows if len(cells) > 1]
    return sum(is_number(cell) or is_image_name(cell) for cells in rows for cell in cells), len(rows)


def _split_on_space(line: str) -> list[str]:
    """Split a `FILE LABEL` line in two. Both parts may contain spaces if the file name has an extension."""
    match = _FILE_LABEL_LINE_PATTERN.fullmatch(line.strip())
    return list(match.groups()) if match else line.split(maxsplit=1)


def _has_embedded_rows(cells: list[str], delimiter: str) -> bool:
    """Return whether a multi-line record consists of full rows, which two stray quotes have joined."""
    lines = delimiter.join(cells).split("\n")
    return len(cells) > 1 and all(line.count(delimiter) >= len(cells) - 1 for line in lines if line)
