"""Convert JSON and JSON Lines documents to table records."""

import json
import re
from pathlib import Path
from typing import Any

from feint.classifiers.data.base import is_image_name
from feint.core.errors import FeintError

WRAPPER_KEYS = ("labels", "annotations", "data")
"""The keys under which an object may contain its only list of records."""
_WHITESPACE_PATTERN = re.compile(r"\s*")

Record = dict[str, Any]


def parse_records(path: Path, text: str) -> list[Record]:
    """Return one record per row of `text`, the content of `path`: one JSON document, or one per line."""
    documents = _parse_documents(path, text)
    is_single_document = len(documents) == 1 and (
        path.suffix.lower() == ".json" or isinstance(documents[0], list)
    )
    value = documents[0] if is_single_document else documents
    items = _list_items(value) if isinstance(value, dict) else value
    records: list[Any] = list(map(_convert_item, items)) if isinstance(items, list) else [None]
    if not all(isinstance(record, dict) for record in records):
        raise FeintError(
            f'{path} is not a table; write records such as {{"file_name": "cat1.png", "label": 3}}, '
            'or one object such as {"cat1.png": 3}'
        )
    return records


def _parse_documents(path: Path, text: str) -> list[Any]:
    decoder, documents, offset = json.JSONDecoder(), [], 0
    try:
        while (match := _WHITESPACE_PATTERN.match(text, offset)) and match.end() < len(text):
            document, offset = decoder.raw_decode(text, match.end())
            documents.append(document)
    except (ValueError, RecursionError) as error:
        raise FeintError(f"{path} is not valid JSON ({error}); correct it") from None
    return documents


def _list_items(document: dict[str, Any]) -> list[Any] | None:
    """Return the rows of a table that is stored as one object, or None if it is no table."""
    values = list(document.values())
    if all(isinstance(value, str | int | float) for value in values) or any(map(is_image_name, document)):
        return [
            {"image": name} | (value if isinstance(value, dict) else {"label": value})
            for name, value in document.items()
        ]
    if document.keys() - {"index"} == {"columns", "data"}:  # pandas' orient="split"
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"]]
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if len(lists) == 1 and (key := next(iter(lists))) in WRAPPER_KEYS:
        return lists[key]
    if len(lists) == len(document) and not any(isinstance(item, dict) for row in values for item in row):
        if all(is_image_name(str(item)) for names in values for item in names):  # the images of each class
            return [{"image": name, "label": label} for label, names in lists.items() for name in names]
        if len(set(map(len, values))) == 1 and not all(map(str.isdecimal, document)):
            return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if all(isinstance(value, dict) for value in values):
        if all(map(str.isdecimal, document)):  # pandas' orient="index"
            return [{"id": key} | record for key, record in document.items()]
        if all(key.isdecimal() for column in values for key in column):  # pandas' default
            return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
    return None


def _convert_item(item: Any) -> Any:
    """Return the record for a label or an `[image, label]` pair, and any other item unchanged."""
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):
        return {"image": item[0], "label": item[1]}
    is_label = isinstance(item, str | int | float | list) and not is_image_name(str(item))
    return {"label": item} if is_label else item
