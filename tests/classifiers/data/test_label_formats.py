"""Label files and class lists as pandas, Keras, Hugging Face and spreadsheets write them."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import feint
from feint.classifiers.data.base import InputSpec
from feint.classifiers.data.class_names import read_class_names
from feint.classifiers.data.dataset import Dataset

CLASS_NAMES = ["dog", "cat", "sea lion"]
FILE_NAMES = ["001.png", "002.png", "003.png", "004.png"]
LABELS = [2, 0, 1, 0]
FRAME = pd.DataFrame({"file": FILE_NAMES, "label": [CLASS_NAMES[label] for label in LABELS]})
ONE_HOT = np.eye(3, dtype=int)[LABELS].tolist()
MULTI_HOT = np.array([[1, 1, 0], [1, 0, 0], [0, 0, 1], [1, 0, 1]], np.uint8)


@pytest.fixture
def image_directory(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for name, row in zip(FILE_NAMES, MULTI_HOT, strict=True):
        Image.new("RGB", (4, 4), tuple(row * 255)).save(directory / name)
    return directory


def read_labels(image_directory, path):
    return Dataset(feint.Data(image_directory, path, class_names=CLASS_NAMES), InputSpec()).labels.tolist()


LABEL_FILES = {
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "table")},
    "lines.json": FRAME.to_json(orient="records", lines=True),
    "lines.ndjson": FRAME.to_json(orient="records", lines=True),
    "list.json": json.dumps(LABELS),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "pairs.json": json.dumps({"labels": FRAME.to_numpy().tolist()}),
    "by_class.json": json.dumps(FRAME.groupby("label")["file"].agg(list).to_dict()),
    "vectors.json": FRAME.assign(label=ONE_HOT).to_json(orient="records"),
    "vectors.txt": "001.png 0 0 1\n002.png 1 0 0\n003.png 0 1 0\n004.png 1 0 0\n",
    "dummies.csv": pd.get_dummies(FRAME, columns=["label"]).to_csv(index=False),
    "urls.csv": FRAME.assign(file="s3://bucket/images/" + FRAME["file"]).to_csv(index=False),
    "unpadded_ids.csv": FRAME.assign(file=[1, 2, 3, 4]).to_csv(index=False),
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_label_file_is_read(tmp_path, image_directory, name):
    (tmp_path / name).write_text(LABEL_FILES[name])
    assert read_labels(image_directory, tmp_path / name) == LABELS


def test_parquet_file_may_embed_images_and_vectors(tmp_path, image_directory):
    images = [{"bytes": b"\x89PNG", "path": name} for name in FILE_NAMES]
    pd.DataFrame({"image": images, "raw": b"\x89", "label": ONE_HOT}).to_parquet(tmp_path / "a.parquet")
    assert read_labels(image_directory, tmp_path / "a.parquet") == LABELS


def test_absolute_paths_of_another_directory_are_rejected(tmp_path, image_directory):
    FRAME.assign(file="/data/train/" + FRAME["file"]).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(feint.FeintError, match="there is no file"):
        read_labels(image_directory, tmp_path / "a.csv")


def test_index_column_is_not_taken_for_missing_labels(tmp_path, image_directory):
    FRAME[["file"]].to_csv(tmp_path / "a.csv")
    with pytest.raises(feint.FeintError, match="which column"):
        read_labels(image_directory, tmp_path / "a.csv")


def test_numbered_class_list_is_not_taken_for_unpadded_ids(image_directory):
    (image_directory / "classes.txt").write_text("1 dog\n2 cat\n")
    assert Dataset(feint.Data(image_directory), InputSpec()).labels is None


@pytest.mark.parametrize("source", ["columns", "lists", "frame"])
def test_multi_label_columns_are_matched_by_name(tmp_path, image_directory, source):
    labels = frame = pd.DataFrame(MULTI_HOT, columns=CLASS_NAMES)[sorted(CLASS_NAMES)]
    if source == "lists":
        frame = pd.DataFrame({"labels": [np.array(CLASS_NAMES)[row > 0].tolist() for row in MULTI_HOT]})
    if source != "frame":
        frame.assign(file=FILE_NAMES).to_json(labels := tmp_path / "a.json", orient="records")
    model = feint.Model(lambda batch: batch.mean(axis=(1, 2)) / 255, multi_label=True)
    data = feint.Data(image_directory, labels, class_names=CLASS_NAMES)
    assert feint.evaluate(model, data, threat=feint.Threat(eps=0.01), budget=1).clean_accuracy == 1


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".csv", "id,name\n1,cat\n0,dog\n"),
        (".csv", 'label\n"dog"\n"cat"\n'),
        (".csv", 'Classes of v2,,\n"count","id","name"\n"70","1","cat"\n"30","0","dog"\n,,\n'),
        (".csv", "cat,1\ndog,0\n"),
        (".txt", "dog, cat\n"),
        (".txt", "# classes\ndog\ncat\n"),
        (".json", '{"cat": 1, "dog": 0}'),
        (".json", '{"use_cache": true, "id2label": {"0": "dog", "1": "cat"}}'),
        (".json", '[{"id": 1, "name": "cat"}, {"id": 0, "name": "dog"}]'),
    ],
)
def test_class_list_is_read(tmp_path, suffix, text):
    (path := tmp_path / f"classes{suffix}").write_text(text)
    assert read_class_names(path) == ["dog", "cat"]
