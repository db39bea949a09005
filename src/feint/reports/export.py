"""Write text, CSV and adversarial example files."""

import csv
import io
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from feint.classifiers.records import Record
from feint.classifiers.results import Run
from feint.core.output_files import ContentWriter, write_file, write_files
from feint.core.storage import PathLike
from feint.reports.input_files import check_not_inputs

FORMULA_PREFIXES = ("=", "+", "-", "@")
"""A spreadsheet evaluates a cell that starts with one of these."""
MAX_PNG_CHANNELS = 4


def write_text(text: str, path: PathLike) -> Path:
    return write_file(path, _create_text_writer(text))


def create_csv_writer(rows: list[dict[str, Any]]) -> ContentWriter:
    writer = csv.writer(buffer := io.StringIO())
    if rows:
        writer.writerow(map(_escape_formula, rows[0]))
        writer.writerows(map(_escape_formula, row.values()) for row in rows)
    return _create_text_writer(buffer.getvalue())


def write_examples(run: Run, path: Path) -> list[Path]:
    """Write the adversarial examples to a directory or a `.npz` file, as `Run.save_adversarial` describes."""
    records = run.metrics.fooled_records
    if path.suffix == ".npz":
        check_not_inputs(run, [path])
        return [_write_archive(run, path)]
    if not records:
        return []
    shape, layout = tuple(run.form["shape"]), run.form["layout"]
    channel_count = 1 if len(shape) < 3 else shape[0] if layout == "chw" else shape[2]
    is_png = run.is_quantized and len(shape) > 1 and channel_count <= MAX_PNG_CHANNELS
    suffix, write_example = ("png", partial(_write_png, layout)) if is_png else ("npy", _write_npy)
    writers: dict[Path, ContentWriter] = {
        path / f"{_format_stem(record)}.{suffix}": partial(write_example, record) for record in records
    }
    label_rows = [
        {"file": file.name, "label": label} for file, label in zip(writers, _get_labels(run), strict=True)
    ]
    writers[path / "labels.csv"] = create_csv_writer(label_rows)
    if run.form.get("features"):
        writers[path / "rows.csv"] = create_csv_writer(_build_table_rows(run))
    check_not_inputs(run, writers)
    return write_files(writers)[: len(records)]


def _create_text_writer(text: str) -> ContentWriter:
    # The text may contain a file name that is not valid UTF-8.
    return lambda stream: stream.write(text.encode(errors="replace"))


def _escape_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell


def _get_labels(run: Run) -> list[Any]:
    """Return the examples' class indices, or names if the indices have no meaning outside this run."""
    labels, names = [record.label for record in run.metrics.fooled_records], run.class_names
    has_unlisted_class = any(label in names and (label or 0) >= len(names) for label in labels)
    return list(map(run.get_class_name, labels)) if has_unlisted_class else labels


def _build_table_rows(run: Run) -> list[dict[str, Any]]:
    """Return the examples under the table's column names, with categorical codes decoded."""
    features, categories, rows = run.form["features"], run.form["categories"], []
    label_column = "true label" if "label" in features else "label"
    for record, label in zip(run.metrics.fooled_records, _get_labels(run), strict=True):
        row = dict(zip(features, np.asarray(record.adversarial).tolist(), strict=True))
        decoded = {name: values[int(row[name])] for name, values in categories.items()}
        rows.append(row | decoded | {label_column: label})
    return rows


def _write_archive(run: Run, path: Path) -> Path:
    records = run.metrics.fooled_records
    images = np.empty((len(records), *run.form["shape"]), run.form["dtype"])
    for row, record in enumerate(records):
        images[row] = record.adversarial
    labels = np.array(_get_labels(run), None if records else np.int64)
    indices = np.array([record.index for record in records], np.int64)
    return write_file(path, lambda stream: np.savez(stream, images=images, labels=labels, indices=indices))


def _format_stem(record: Record) -> str:
    return f"{record.index:05d}" + (f"-{Path(record.name).stem}" if record.name else "")


def _write_png(layout: str, record: Record, stream: BinaryIO) -> None:
    array = np.asarray(record.adversarial)
    image = np.atleast_3d(array.transpose(1, 2, 0) if layout == "chw" else array)
    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(stream, "PNG")


def _write_npy(record: Record, stream: BinaryIO) -> None:
    np.save(stream, np.asarray(record.adversarial))
