"""Label files, class lists and WordNet ids, in the formats that published data sets use."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import feint
from feint.classifiers.data.base import InputSpec
from feint.classifiers.data.class_names import get_imagenet_ids, read_class_names
from feint.classifiers.data.dataset import Dataset
from feint.cli.main import main
from feint.demo.classifier import MODEL
from feint.runs import resume_run
from tests.classifiers.victims import load_fashion_images

LABELS = {"img_a.png": 2, "img_b.png": 0, "img_c.png": 1}


def save_images(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(directory / name)
    return directory


def read_labels(source, labels=None, input_spec=None, **settings):
    dataset = Dataset(feint.Data(source, labels, **settings), input_spec or InputSpec())
    return dict(zip(dataset.file_names, dataset.labels.tolist(), strict=True))


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize(
    ("file_name", "header", "line"),
    [
        ("val.txt", "", "{id}.png {label}"),
        ("val.txt", "file label", "{id}  {label}"),
        ("val.txt", "", "{label} images/{id}.png"),
        ("val.csv", "", "{id}.png {label}"),
        ("val.csv", "", "{id},{label}"),
        ("val.csv", "ImageId,URL,TrueLabel,TargetClass", "{id},https://example.invalid/{id}_o.jpg,{label},1"),
        ("val.csv", "URL,file,label", "https://example.invalid/1{id}.jpg,{id}.png,{label}"),
        ("val.csv", "filename, pear, apple, plum", "{id}.png, {one_hot}"),
        ("val.csv", "", "{id},{one_hot}"),
        ("val.csv", "Test set\nfilename,pear,apple,plum\n-,-,-,-", "{id}.png,{one_hot}"),
        ("val.csv", "0,1", "{id}.png,{label}"),
    ],
)
def test_label_file_formats_are_parsed(tmp_path, file_name, header, line, is_explicit):
    directory = save_images(tmp_path / "images", LABELS)
    rows = [
        line.format(id=name[:-4], label=label, one_hot=", ".join(map(str, np.eye(3)[label])))
        for name, label in reversed(LABELS.items())
    ]
    path = (tmp_path if is_explicit else directory) / file_name
    path.write_text("\n".join([header, *rows]))
    assert read_labels(directory, path if is_explicit else None) == LABELS


def test_file_name_and_label_may_contain_spaces(tmp_path):
    save_images(tmp_path, ["my cat.png", "b.png"])
    (tmp_path / "val.txt").write_text("my cat.png tabby, tabby cat\nb.png golden retriever\n")
    input_spec = InputSpec(class_names=["tabby", "golden retriever"])
    assert read_labels(tmp_path, input_spec=input_spec) == {"my cat.png": 0, "b.png": 1}


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_numeric_ids_are_distinguished_from_row_numbers_and_labels(tmp_path, suffix):
    save_images(tmp_path / "train", ["0.png", "1.png", "2.png"])
    frame = pd.DataFrame({"id": [2, 0, 1], "label": [0, 1, 2], "fold": [5, 5, 6]})
    path = tmp_path / f"train.{suffix}"
    {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}[suffix](path)
    assert read_labels(tmp_path) == {"train/2.png": 0, "train/0.png": 1, "train/1.png": 2}
    assert read_labels(tmp_path / "train", f"{path}:fold") == {"2.png": 5, "0.png": 5, "1.png": 6}


def test_one_hot_columns_follow_the_models_class_names(tmp_path):
    save_images(tmp_path, ["a.png", "b.png"])
    (tmp_path / "_classes.csv").write_text("file,cat,dog\na.png,1,0\nb.png,0,1\n")
    assert read_labels(tmp_path, class_names=["dog", "cat"]) == {"a.png": 1, "b.png": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\nimg_9,7\nimg_a,1\n", "line 2: there is no file 'img_9'"),
        ("lost,cat\nimg_a,cat\n", "line 1: there is no file 'lost'"),
        ("img_a,1\ntwin,0\n", "line 2: 'twin' matches twin.jpg, twin.png"),
        ("other/img_a.png,1\n", "there is no file 'other/img_a.png'"),
        ("x,1\ny,0\nz,1\n", "names no image"),
        ("10,11\n11,10\n", "which column .* names the images"),
        ("file,cat,dog\nimg_a,1,0\ntwin.png,1,1\n", "marks 2 classes for input 1"),
        ("1\n0\n", "has 2 labels for 5 inputs"),
    ],
)
def test_ambiguous_label_file_is_rejected(tmp_path, text, message):
    directory = save_images(tmp_path / "images", ["img_a.png", "twin.png", "twin.jpg", "10.png", "11.png"])
    (tmp_path / "given.csv").write_text(text)
    with pytest.raises(feint.FeintError, match=message):
        read_labels(directory, tmp_path / "given.csv")


@pytest.mark.parametrize("is_explicit", [False, True])
def test_indicator_columns_label_a_multi_label_model(tmp_path, is_explicit):
    directory = save_images(tmp_path / "images", ["a.png", "b.png"])
    path = (tmp_path if is_explicit else directory) / "_classes.csv"
    path.write_text("file,cat,dog\nb.png,1,1\na.png,0,1\n")
    model = feint.Model(lambda batch: np.tile([0.7, 0.8], (len(batch), 1)), multi_label=True)
    run = feint.evaluate(model, directory, path if is_explicit else None, feint.Threat(eps=0.1), budget=1)
    assert {record.name: record.status for record in run.records} == {
        "a.png": "misclassified",
        "b.png": "held",
    }


def test_unreadable_labels_file_is_not_ignored(tmp_path):
    save_images(tmp_path, LABELS)
    (tmp_path / "labels.json").write_text(json.dumps(list(LABELS.values())))
    with pytest.raises(feint.FeintError, match=r"labels\.json appears to contain labels"):
        read_labels(tmp_path)
    assert Dataset(feint.Data(tmp_path, "predicted"), InputSpec()).labels is None


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("y.txt", "1\n0\n"),
        ("y.txt", "tabby, tabby cat\nsea lion\n"),
        ("y.csv", "1\n0\n"),
        ("y.csv", "digit\n1\n0\n"),
        ("y.csv", ",0\n0,1\n1,0\n"),
        ("y.csv", "id,label\n7,1\n8,0\n"),
        ("y.csv", "cat,dog\n0,1\n1,0\n"),
    ],
)
def test_ordered_label_files_are_parsed(tmp_path, file_name, text):
    (tmp_path / file_name).write_text(text)
    data = feint.Data(np.zeros((2, 2, 2), np.uint8), tmp_path / file_name)
    assert Dataset(data, InputSpec()).labels.tolist() == [1, 0]


def test_run_with_a_label_file_resumes_from_another_directory(tmp_path, monkeypatch):
    images, labels = load_fashion_images(3)
    (tmp_path / "images").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image.reshape(28, 28)).save(tmp_path / "images" / f"{index}.png")
    (tmp_path / "val.txt").write_text("".join(f"{index}.png {label}\n" for index, label in enumerate(labels)))
    monkeypatch.chdir(tmp_path)
    options = ["--labels=val.txt", "--eps=0.1", "--budget=2", "--out=run"]
    assert main(["classifier", str(MODEL), "images", *options]) == 0
    monkeypatch.chdir(tmp_path / "images")
    assert [record.label for record in resume_run(tmp_path / "run", budget=3).records] == labels.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "tench\ngoldfish\n",
        "0 tench\n1 goldfish\n",
        "1: goldfish\n0: tench\n",
        '["tench", "goldfish"]',
        "{0: 'tench',\n 1: 'goldfish'}",
        "n01440764 tench\nn01443537 goldfish\n",
        '{"1": ["n01443537", "goldfish"], "0": ["n01440764", "tench"]}',
    ],
)
def test_class_list_formats_are_parsed(tmp_path, text):
    (tmp_path / "classes.txt").write_text(text)
    labels = ["n01443537" if "n014" in text else "goldfish", "tench"]
    dataset = Dataset(feint.Data(np.zeros((2, 2)), labels, class_names=tmp_path / "classes.txt"), InputSpec())
    assert (dataset.class_names, dataset.labels.tolist()) == (["tench", "goldfish"], [1, 0])


def test_class_list_with_a_missing_index_is_rejected(tmp_path):
    (tmp_path / "classes.json").write_text('{"0": "cat", "2": "dog"}')
    with pytest.raises(feint.FeintError, match="cannot read the class list"):
        read_class_names(tmp_path / "classes.json")


@pytest.mark.parametrize(("class_count", "expected"), [(1000, [0, 281]), (1001, [1, 282]), (2, [0, 1])])
def test_wordnet_ids_follow_the_models_class_count(tmp_path, class_count, expected):
    directory = save_images(tmp_path / "images", ["n01440764/a.png", "n02123045/a.png"])
    batch_sizes = []

    def predict_scores(batch):
        batch_sizes.append(len(batch))
        return np.tile(np.arange(class_count, dtype=float), (len(batch), 1))

    run = feint.evaluate(
        predict_scores, directory, None, feint.Threat(eps=0.1), budget=1, out=tmp_path / "run"
    )
    assert sum(batch_sizes) == run.setup_queries + sum(record.queries for record in run.records)
    resumed = feint.evaluate(
        predict_scores, directory, None, feint.Threat(eps=0.1), budget=2, out=tmp_path / "run"
    )
    assert [record.label for record in resumed.records] == expected


def test_wordnet_ids_match_a_model_that_lists_1000_names(tmp_path):
    save_images(tmp_path, ["a.png", "b.png"])
    (tmp_path / "solution.csv").write_text(
        "ImageId,PredictionString\na,n15075141 85 1 499 272\nb,n01443537 1 2 3 4\n"
    )
    input_spec = InputSpec(class_names=[f"class {index}" for index in range(1000)])
    assert read_labels(tmp_path, input_spec=input_spec) == {"a.png": 999, "b.png": 1}
    assert get_imagenet_ids(1000) == sorted(set(get_imagenet_ids(1000)))


@pytest.mark.parametrize("settings", [{}, {"bounds": (0, 1), "frozen": []}])
def test_rounding_error_outside_the_bounds_is_clipped(settings):
    inputs = np.array([[-2.98e-8, 0.5, 1 + 1.2e-7]], np.float32)
    assert Dataset(feint.Data(inputs, **settings), InputSpec()).get_raw_input(0).tolist() == [0, 0.5, 1]
    assert inputs[0, 0] < 0
    with pytest.raises(feint.FeintError, match="outside"):
        Dataset(feint.Data(inputs - np.float32(1e-3), **settings), InputSpec()).get_raw_input(0)
