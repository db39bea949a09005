"""Loading arrays, array files, label files and class subdirectories."""

import numpy as np
import pytest
from PIL import Image

import feint
from feint.classifiers.data.arrays import read_array_file
from feint.classifiers.data.labels import encode_labels, infer_class_names
from tests.classifiers.victims import LinearClassifier, get_reproducible_fields

THREAT = feint.Threat(eps=0.02)


def get_attack_results(model, inputs, labels=None, **options):
    run = feint.evaluate(model, inputs, labels, THREAT, budget=30, method="square", **options)
    return sorted((record.label, get_reproducible_fields(record)[:3]) for record in run.records)


@pytest.fixture
def image_directory(tmp_path):
    """A model, 12 images that cover its 3 classes, their labels, and their directory."""
    model = LinearClassifier((6, 5, 3), classes=3)
    images = model.inputs(12, np.uint8)
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    return model, images, model.labels(images), tmp_path


@pytest.mark.parametrize("shape", [(21, 28), (1, 14, 56), (21, 28, 3), (3, 14, 56), (21, 28, 1), (40,)])
@pytest.mark.parametrize(("method", "access"), [("square", "scores"), ("auto", "scores"), ("auto", "label")])
def test_adversarial_examples_keep_the_input_shape(shape, method, access):
    model = LinearClassifier(shape)
    run = feint.evaluate(model, model.inputs(2), None, feint.Threat(access=access, eps=0.1), method=method)
    assert [record.adversarial.shape for record in run.records] == [shape] * 2


def test_ambiguous_layout_is_rejected_unless_set():
    model = LinearClassifier((3, 8, 3))
    with pytest.raises(feint.FeintError, match="set layout to 'chw' or 'hwc'"):
        get_attack_results(model, model.inputs(2))
    assert len(get_attack_results(model, feint.Data(model.inputs(2), layout="hwc"))) == 2


def test_normalized_inputs_are_rejected_unless_bounds_are_set():
    model = LinearClassifier()
    inputs = model.inputs(4)
    normalized = inputs.astype(float) * 4 - 2
    with pytest.raises(
        feint.FeintError, match=r"range from -0\.59\d+ to 0\.59\d+, outside the bounds 0 to 1"
    ):
        get_attack_results(model, normalized)
    scaled_results = get_attack_results(
        lambda batch: model((batch + 2) / 4), feint.Data(normalized, bounds=(-2, 2))
    )
    assert [fields[:2] for _, fields in scaled_results] == [
        fields[:2] for _, fields in get_attack_results(model, inputs)
    ]


def test_npz_file_matches_in_memory_arrays(image_directory):
    model, images, labels, path = image_directory
    np.savez(path / "data.npz", images=images, labels=labels)
    assert get_attack_results(model, path / "data.npz") == get_attack_results(model, images, labels)


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [("X", "Y"), ("x_test", "y_test"), ("test_images", "test_labels"), ("X_val", "y_val")],
)
def test_npz_inputs_and_labels_come_from_the_same_split(tmp_path, inputs, labels):
    other_arrays = {"data": [0], "x_train": [0], "y_train": [0]}
    np.savez(tmp_path / "data.npz", **other_arrays, **{inputs: [1], labels: [2]})
    assert [array.tolist() for array in read_array_file(tmp_path / "data.npz")] == [[1], [2]]


def test_npz_object_arrays_are_not_unpickled(tmp_path):
    np.savez(tmp_path / "data.npz", images=np.array([{}]), labels=[0])
    with pytest.raises(feint.FeintError, match="without Python objects"):
        get_attack_results(LinearClassifier(), tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("file,label\n", "{file},{label}\n"),
        ("", "{file},{label}\n"),
        ("\ufeffLabel;File\r\n", "{label};{file}\r\n"),
        ("My test set\n\nid,image,class\n", '7, "{file}", {label}.0\n\n'),
    ],
)
def test_labels_csv_dialects_are_parsed(image_directory, header, line):
    model, images, labels, path = image_directory
    lines = [line.format(file=f"{index}.png", label=label) for index, label in enumerate(labels)]
    (path / "labels.csv").write_bytes((header + "".join(lines)).encode())
    assert get_attack_results(model, path) == get_attack_results(model, images, labels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.png,1\nlost.png,2\n", "line 2: there is no file 'lost.png'"),
        ("0.png,1\n1.png,\n", "line 2: expected"),
        ("0.png,1\n0.png,2\n", "labeled both 1 and 2"),
        ("0.png,1\n1.png,3\n", "the model has 3 classes"),
        ("0.png,1\n1.png,cat\n", "mix numbers"),
    ],
)
def test_invalid_labels_csv_is_rejected(image_directory, text, message):
    model, _, _, path = image_directory
    (path / "labels.csv").write_text(text)
    with pytest.raises(feint.FeintError, match=message):
        get_attack_results(model, path)


def move_into_class_directories(path, labels, names):
    for index, label in enumerate(labels):
        (path / names[label]).mkdir(exist_ok=True)
        (path / f"{index}.png").rename(path / names[label] / f"{index}.png")


@pytest.mark.parametrize(
    ("names", "has_class_names"),
    [(["ant", "bee", "cat"], False), (["0", "1", "2"], False), (["z", "a", "m"], True)],
)
def test_class_subdirectories_supply_labels(image_directory, names, has_class_names):
    model, images, labels, path = image_directory
    move_into_class_directories(path, labels, names)
    assert get_attack_results(
        model, feint.Data(path, class_names=names if has_class_names else None)
    ) == get_attack_results(model, images, labels)


def test_class_subdirectories_for_a_subset_of_classes_are_rejected(image_directory):
    model, _, labels, path = image_directory
    move_into_class_directories(path, labels, ["bee", "bee", "cat"])
    with pytest.raises(feint.FeintError, match="2 class names, but the model has 3 classes"):
        get_attack_results(model, path)


def test_target_names_are_encoded_like_label_names(image_directory):
    model, images, labels, _ = image_directory
    names = np.array(["ant", "bee", "cat"])
    targets = np.where(labels == 2, "bee", "cat")
    run = feint.evaluate(model, images, names[labels], THREAT, budget=5, targets=targets)
    assert names[[record.target for record in run.records]].tolist() == targets.tolist()


def test_unlabeled_inputs_use_predictions_as_labels(image_directory):
    model, images, labels, path = image_directory
    assert get_attack_results(model, path) == get_attack_results(model, images, labels)
    assert "own predictions served as labels" in str(
        feint.evaluate(model, path, None, THREAT, budget=5).summary()
    )


def test_limit_selects_nested_subsets_independent_of_the_seed():
    model = LinearClassifier()
    inputs = model.inputs(50)

    def get_subset(limit, seed):
        run = feint.evaluate(model, feint.Data(inputs, limit=limit), None, THREAT, budget=1, seed=seed)
        return {record.index for record in run.records}

    assert get_subset(5, 0) == get_subset(5, 0) < get_subset(10, 0)
    assert get_subset(5, 0) == get_subset(5, 1)
    assert len(get_subset(99, 0)) == 50


def test_labels_in_scientific_notation_are_numeric():
    labels = ["9.000e+00", "2.0", "+1"]
    assert infer_class_names(labels) is None
    assert encode_labels(labels, 3, None).tolist() == [9, 2, 1]


def test_out_of_range_label_is_rejected_after_the_first_query():
    model = LinearClassifier()
    inputs = model.inputs(200)
    labels = model.labels(inputs)
    labels[199] = 4
    with pytest.raises(feint.FeintError, match="input 199 has the label or target 4, but the model has 4"):
        get_attack_results(model, inputs, labels)
    assert len(model.batches) == 1


def test_nested_run_directory_is_not_loaded_as_data(image_directory):
    model, _, labels, path = image_directory
    move_into_class_directories(path, labels, ["0", "1", "2"])
    out = path / "runs" / "first"
    run = feint.evaluate(model, path, None, feint.Threat(eps=0.2), budget=30, out=out)
    assert run.save_adversarial(out / "adversarial")
    assert feint.evaluate(model, path, None, feint.Threat(eps=0.2), budget=30, out=out).size == 12


def test_chw_layout_is_rejected_for_image_files(image_directory):
    model, _, _, path = image_directory
    with pytest.raises(feint.FeintError, match="image files have their own"):
        get_attack_results(model, feint.Data(path, layout="chw"))


def test_duplicate_class_name_is_rejected_as_a_label():
    names = ["crane", "goose", "crane"]  # as in ImageNet, which has the bird and the machine
    assert encode_labels(["goose"], 1, names).tolist() == [1]
    with pytest.raises(feint.FeintError, match="'crane' names the classes 0 and 2"):
        encode_labels(["goose", "crane"], 2, names)


@pytest.mark.parametrize("names", [{0: "ant", 1: "bee"}, {"bee": 1, "ant": 0}, {"ant", "bee"}, [0, 1], "ab"])
def test_class_names_must_be_a_list_of_strings(names):
    model = LinearClassifier(classes=2)
    with pytest.raises(feint.FeintError, match="pass a list of strings"):
        get_attack_results(model, feint.Data(model.inputs(2), class_names=names), ["ant", "bee"])
