"""Read class list files, and map ImageNet's WordNet ids to class indices."""

import ast
import csv
import json
import re
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

from feint.classifiers.data.csv_reader import (
    CSV_SUFFIXES,
    PANDAS_SUFFIXES,
    TableFile,
    is_number,
    read_lines,
    read_text,
)
from feint.core.errors import FeintError

IMAGENET_CLASS_COUNT = 1000
WORDNET_ID_PATTERN = re.compile(r"n\d{8}\b")
_NAME_WITH_ID_PATTERN = re.compile(rf"({WORDNET_ID_PATTERN.pattern})[\s,:]+(.+)")
_NUMBERED_LINE_PATTERNS = (
    re.compile(r"(?P<index>\d+)(\.0)?[\s,:;]+(?P<name>.+)", re.DOTALL),
    re.compile(r"(?P<name>.+?)\s*[\t,:;]\s*(?P<index>\d+)"),
)
_COMMENT_PATTERN = re.compile(r"#\s.*")
_NAME_COLUMN_PATTERN = re.compile(
    r"((class|label|category|display)[ _]?)?names?|label|labels|class|classes|category", re.IGNORECASE
)
_QUOTED_NAME_PATTERN = re.compile(r"""(["'])(.+)\1,?""")
MAX_TITLE_ROW_COUNT = 3
"""The number of rows that may precede a table's header."""
NAME_KEYS = ("name", "label", "class")
INDEX_KEYS = ("id", "index")


def read_class_names(path: Path) -> list[str]:
    """Read a model's classes in order.

    Args:
        path: A file with one name per line, optionally numbered and below a header; one line of
            comma-separated names; a table with a column of names; or a literal that
            `parse_class_literal` accepts.
    """
    suffix = path.suffix.lower()
    is_table = suffix in (*CSV_SUFFIXES, *PANDAS_SUFFIXES)
    if not is_table and ((text := read_text(path).strip()).startswith(("{", "[")) or suffix == ".json"):
        if names := parse_class_literal(text):
            return names
        raise FeintError(
            f'cannot read the class list {path}; write ["cat", "dog"], {{"0": "cat", "1": "dog"}}, '
            "or one class per line"
        )
    lines = _read_table_lines(path) if is_table else read_lines(path)
    lines = [line for line in lines if not _COMMENT_PATTERN.fullmatch(line)]
    if not lines:
        raise FeintError(f"the class list {path} is empty; write one class per line")
    if len(lines) == 1:
        names = next(csv.reader(lines, skipinitialspace=True))
    else:
        names = _parse_numbered_lines(lines) or _parse_numbered_lines(lines[1:], min_count=2)
    return [match[2] if (match := _QUOTED_NAME_PATTERN.fullmatch(name)) else name for name in names or lines]


def _read_table_lines(path: Path) -> list[str]:
    """Return a line per row: below a header, only its index or WordNet id and its name."""
    rows = [row.cells for row in TableFile(path).rows]
    for row_index, header in enumerate(rows[: MAX_TITLE_ROW_COUNT + 1]):
        if row_index and len(header) == 1:  # in a single column, "label" may be a class
            break
        body = rows[row_index + 1 :]
        if any(map(is_number, header)) or not any(map(_NAME_COLUMN_PATTERN.fullmatch, header)):
            continue
        columns = list(zip(header, zip_longest(*body, fillvalue=""), strict=False))
        id_columns = [cells for _, cells in columns if all(map(WORDNET_ID_PATTERN.fullmatch, cells))]
        id_columns = [cells for _, cells in columns if _is_index_column(cells)][:1] + id_columns[:1]
        name_columns = [
            cells
            for name, cells in columns
            if _NAME_COLUMN_PATTERN.fullmatch(name) and cells not in id_columns
        ]
        rows = list(map(list, zip(*id_columns, *name_columns[:1], strict=True))) if name_columns else body
        break
    return [", ".join(filter(None, cells)) for cells in rows if any(cells)]


def _is_index_column(cells: Sequence[str]) -> bool:
    indices = {int(text): text for cell in cells if (text := cell.removesuffix(".0")).isdecimal()}
    return len(indices) == len(cells) and _sort_values_by_index(indices) is not None


def _parse_numbered_lines(lines: list[str], min_count: int = 1) -> list[str] | None:
    """Return the names by index, or None unless at least `min_count` lines all have consecutive indices."""
    for pattern in _NUMBERED_LINE_PATTERNS:
        names = {int(match["index"]): match["name"] for match in map(pattern.fullmatch, lines) if match}
        if len(names) == len(lines) >= min_count and (sorted_names := _sort_values_by_index(names)):
            return sorted_names
    return None


def parse_class_literal(text: str) -> list[str] | None:
    """Return the class names in a JSON or Python literal, or None if it is no class list.

    It may be a list of names or of records with a name and an id, a mapping from each index to a name or to
    `[WordNet id, name]`, a mapping from each name to its index, or a Hugging Face `config.json`.
    """
    try:
        try:
            entries = json.loads(text)
        except ValueError:
            entries = ast.literal_eval(text)
        if isinstance(entries, list | tuple) and all(isinstance(entry, dict) for entry in entries):
            entries = {
                _get_first_value(entry, INDEX_KEYS, index): _get_first_value(entry, NAME_KEYS, None)
                for index, entry in enumerate(entries)
            }
        if isinstance(entries, dict):
            entries = entries.get("id2label", entries)
            is_by_name = all(isinstance(value, int) for value in entries.values())
            pairs = zip(entries.values(), entries, strict=True) if is_by_name else entries.items()
            names = {int(index): name for index, name in pairs}
            entries = _sort_values_by_index(names) if len(names) == len(entries) else None
        if isinstance(entries, list | tuple):
            return [entry if isinstance(entry, str) else " ".join(entry) for entry in entries] or None
    except (AttributeError, SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
        pass
    return None


def _get_first_value(record: dict[str, Any], keys: Sequence[str], default: Any) -> Any:
    return next((record[key] for key in keys if key in record), default)


def _sort_values_by_index(entries: dict[int, Any]) -> list[Any] | None:
    """Return the values by key, or None unless the keys count up from 0 or 1."""
    indices = sorted(entries)
    is_consecutive = indices in (list(range(len(indices))), list(range(1, len(indices) + 1)))
    return [entries[index] for index in indices] if is_consecutive else None


def get_imagenet_ids(class_count: int) -> list[str]:
    """Return the WordNet ids of an ImageNet-1k model's outputs, or [] if `class_count` rules one out.

    With 1,001 outputs, the first is a background class.
    """
    background_count = class_count - IMAGENET_CLASS_COUNT
    return ["background"] * background_count + _read_imagenet_ids() if background_count in (0, 1) else []


@cache
def _read_imagenet_ids() -> list[str]:
    return Path(__file__).with_name("imagenet_wordnet_ids.txt").read_text(encoding="ascii").split()


def split_wordnet_ids(entries: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """Return the class names without a leading WordNet id, and the class index of each id.

    A list of ImageNet's length that has no ids is assumed to be in ImageNet's order.
    """
    ids = {match[0]: index for index, match in enumerate(map(WORDNET_ID_PATTERN.match, entries)) if match}
    ids = ids or {wordnet_id: index for index, wordnet_id in enumerate(get_imagenet_ids(len(entries)))}
    matches = map(_NAME_WITH_ID_PATTERN.fullmatch, entries)
    return [match[2] if match else entry for entry, match in zip(entries, matches, strict=True)], ids


def strip_to_wordnet_id(label: str) -> str:
    """Return `n01440764` for a label such as `n01440764 tench`, and any other label unchanged."""
    return match[0] if (match := WORDNET_ID_PATTERN.match(label)) else label
