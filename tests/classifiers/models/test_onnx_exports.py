"""ONNX files from sklearn-onnx and ONNX Runtime's quantizer give the scores of their source models."""

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import InferenceSession
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static
from skl2onnx import to_onnx
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import feint
from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.loading import open_model

ROWS = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
PIXELS = np.random.default_rng(0).integers(0, 256, (16, 4, 4, 3), np.uint8)
THREAT = feint.Threat(eps=0.2)


def save_model(model, directory):
    onnx.save_model(model, path := directory / "model.onnx")
    return path


@pytest.mark.parametrize("classes", [[0, 1, 2], [7, -1, 3], ["pear", "apple", "plum"]])
def test_zipmap_keys_are_the_classes(tmp_path, classes):
    estimator = LogisticRegression().fit(ROWS, np.array(classes)[ROWS.argmax(axis=1)])
    labels = estimator.predict(ROWS)
    rows, labels = ROWS[labels != classes[1]], labels[labels != classes[1]]
    run = feint.evaluate(save_model(to_onnx(estimator, ROWS), tmp_path), rows, labels, THREAT, budget=30)
    fooled = [record for record in run.records if record.status == "fooled"]
    assert run.clean_accuracy == 1 and fooled
    predictions = estimator.predict(np.array([record.adversarial for record in fooled]))
    assert predictions.tolist() == [estimator.classes_[record.fooled_as] for record in fooled]


def test_columns_are_matched_to_inputs_by_name(tmp_path):
    frame = pd.DataFrame(
        {"net income": ROWS[:, 0], "children": np.arange(30) % 4, "city": np.where(ROWS[:, 1] > 0, "a", "b")}
    )
    columns = ColumnTransformer(
        [
            ("income", StandardScaler(), [0]),
            ("children", StandardScaler(), [1]),
            ("city", OneHotEncoder(), [2]),
        ]
    )
    pipeline = make_pipeline(columns, LogisticRegression())
    pipeline.fit(frame, np.where(ROWS[:, 0] + ROWS[:, 1] > 0, "yes", "no"))
    path = save_model(to_onnx(pipeline, frame.astype({"city": object})), tmp_path)
    table = frame.assign(label=pipeline.predict(frame)).iloc[:, ::-1]
    run, reference = (feint.evaluate(source, table, None, THREAT, budget=60) for source in (path, pipeline))
    assert run.clean_accuracy == 1 and run.counts["fooled"] and run.counts["held"]
    assert [record.status for record in run.records] == [record.status for record in reference.records]


def test_sequence_of_binary_outputs_is_multi_label(tmp_path):
    estimator = MultiOutputClassifier(LogisticRegression()).fit(ROWS, (ROWS > 0).astype(int))
    path = save_model(to_onnx(estimator, ROWS, options={"zipmap": False}), tmp_path)
    data = feint.Data(ROWS, estimator.predict(ROWS), bounds=(-4, 4))
    assert feint.evaluate(path, data, None, THREAT, budget=1).clean_accuracy == 1


class CalibrationReader(CalibrationDataReader):
    def __init__(self, batch):
        self.batches = iter([{"images": batch}])

    def get_next(self):
        return next(self.batches, None)


def quantize_linear_model(directory, batch, activation_type, quant_format):
    """Return a quantized model with float inputs and outputs, and the same with integer ones."""
    weights = np.random.default_rng(1).normal(size=(3, 3, 4, 4)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("Conv", ["images", "weights"], ["logits"])],
        "model",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [None, 3, 4, 4])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [None, 3, 1, 1])],
        [numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    float_path, integer_path = directory / "float_io.onnx", directory / "integer_io.onnx"
    quantize_static(
        save_model(model, directory),
        float_path,
        CalibrationReader(batch),
        quant_format,
        activation_type=activation_type,
        reduce_range=True,  # 8-bit weights saturate the integer kernels of some CPUs
    )
    nodes = onnx.load(float_path).graph.node
    quantized_input = next(node.output[0] for node in nodes if node.input[0] == "images")
    quantized_output = next(node.input[0] for node in nodes if node.output[0] == "logits")
    onnx.utils.extract_model(float_path, integer_path, [quantized_input], [quantized_output])
    return float_path, integer_path


@pytest.mark.parametrize(
    ("activation_type", "quant_format"),
    [
        (QuantType.QInt8, QuantFormat.QDQ),
        (QuantType.QUInt8, QuantFormat.QDQ),
        (QuantType.QUInt8, QuantFormat.QOperator),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"mean": 0.45, "std": 0.22}])
def test_integer_inputs_and_outputs_equal_the_float_ones(tmp_path, activation_type, quant_format, settings):
    space = InputSpace(PIXELS.shape[1:], PIXELS.dtype, "hwc", 0, 255)
    unit_inputs = space.to_unit(PIXELS)
    batch = (unit_inputs - settings.get("mean", 0)) / settings.get("std", 1)
    float_path, integer_path = quantize_linear_model(tmp_path, batch, activation_type, quant_format)
    (expected,) = InferenceSession(float_path).run(None, {"images": batch})
    with open_model(feint.Model(integer_path, **settings), space) as adapter:
        assert adapter.predict(unit_inputs) == pytest.approx(expected, abs=float(np.ptp(expected)) / 250)
    if settings and activation_type == QuantType.QInt8:
        with pytest.raises(feint.FeintError, match=r"represents -2.* set the mean and std"):
            feint.evaluate(integer_path, PIXELS, None, THREAT)
