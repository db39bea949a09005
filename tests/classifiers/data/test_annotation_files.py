"""Annotations next to unlabeled images are read or rejected, and never silently replaced by predictions."""

import gzip
import json

import pytest
from PIL import Image

import feint
from feint.classifiers.data.base import InputSpec
from feint.classifiers.data.dataset import Dataset

LABELS = {"b.png": 0, "a.png": 2, "c.png": 1}
RECORDS = [{"file_name": name, "label": label, "size": [2, 2]} for name, label in LABELS.items()]


@pytest.fixture
def image_directory(tmp_path):
    for name in LABELS:
        Image.new("L", (2, 2)).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("metadata.jsonl", "\n".join(map(json.dumps, RECORDS))),
        ("annotations.json", json.dumps(RECORDS)),
        ("val.json", json.dumps(LABELS)),
    ],
)
def test_json_label_file_supplies_the_labels(image_directory, file_name, text, is_explicit):
    (path := image_directory / file_name).write_text(text)
    dataset = Dataset(feint.Data(image_directory, path if is_explicit else None), InputSpec())
    assert dict(zip(dataset.file_names, dataset.labels.tolist(), strict=True)) == LABELS


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("labels.csv.gz", gzip.compress(b"a.png,2\n", mtime=0)),
        ("val.csv.gz", gzip.compress(b"a.png,2\n", mtime=0)),
        ("instances_val.json", json.dumps({"images": RECORDS, "annotations": []}).encode()),
        ("metadata.jsonl", b'{"file_name": "a.png", "label": 2}\n{"file_na'),
        ("b.xml", b"<annotation><filename>b.png</filename></annotation>"),
        ("val.yaml", b"a.png: 2\n"),
        ("ground_truth.mat", b"\xff"),
    ],
)
def test_unreadable_annotations_are_rejected(image_directory, file_name, content):
    (image_directory / file_name).write_bytes(content)
    with pytest.raises(feint.FeintError, match=f"{file_name} appears to contain labels"):
        Dataset(feint.Data(image_directory), InputSpec())
    assert Dataset(feint.Data(image_directory, "predicted"), InputSpec()).labels is None


def test_unrelated_json_file_is_skipped(image_directory):
    (image_directory / "config.json").write_text('{"license": "MIT", "version": 2}')
    dataset = Dataset(feint.Data(image_directory), InputSpec())
    assert dataset.labels is None and dataset.notes == ["Skipped as not supported images: config.json."]
