"""The scores and classes of converted estimators and of modules, compared with the source's predictions."""

import numpy as np
import onnx
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

import feint

ROWS = np.random.default_rng(0).normal(3, 2, (30, 3)).astype(np.float32)
CLASSES = np.digitize(ROWS[:, 0], [2, 4])
UNIT_ROWS = np.random.default_rng(1).random((12, 3), np.float32)
THREAT = feint.Threat(eps=0.01)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("estimator", "labels", "options"),
    [
        (LogisticRegression(), np.where(CLASSES > 0, 1, -1), {"zipmap": False}),
        (LogisticRegression(), CLASSES, {"zipmap": "columns"}),
        (KNeighborsClassifier(), CLASSES + 1, {"zipmap": False}),
        (SVC(), np.where(CLASSES > 0, "yes", "no"), None),
        (RandomForestClassifier(3, random_state=0), (ROWS > 3).astype(int), {"zipmap": False}),
    ],
)
def test_estimator_without_zipmap_keeps_its_predictions(tmp_path, estimator, labels, options):
    path = tmp_path / "model.onnx"
    onnx.save(to_onnx(estimator.fit(ROWS, labels), ROWS[:1], options=options), path)
    assert feint.evaluate(path, ROWS, estimator.predict(ROWS), THREAT, budget=1).clean_accuracy == 1


def test_onnx_output_named_logits_is_selected(tmp_path):
    helper, path = onnx.helper, tmp_path / "model.onnx"
    inputs, *outputs = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, 3])
        for name in ("rows", "embedding", "logits")
    )
    nodes = [helper.make_node("Abs", ["rows"], ["embedding"]), helper.make_node("Neg", ["rows"], ["logits"])]
    graph = helper.make_graph(nodes, "model", [inputs], outputs)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    assert feint.evaluate(path, UNIT_ROWS, UNIT_ROWS.argmin(1), THREAT, budget=1).clean_accuracy == 1


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize("forward", [lambda x: x[:, :1].squeeze(), lambda x: (x[:, 0],)])
def test_binary_head_may_be_squeezed_or_in_a_tuple(forward):
    model = feint.Model(FunctionModule(forward), batch_size=11)  # the last batch has one row
    assert feint.evaluate(model, UNIT_ROWS, UNIT_ROWS[:, 0] > 0.5, THREAT, budget=1).clean_accuracy == 1


def test_factory_with_a_required_parameter_is_explained():
    def build_model(checkpoint_path):
        return torch.nn.Identity()

    with pytest.raises(
        feint.FeintError, match="build_model returned a model for a batch, so it is a factory"
    ):
        feint.evaluate(build_model, UNIT_ROWS, threat=THREAT, budget=1)


def test_features_beside_a_binary_head_are_not_taken_for_scores():
    module = FunctionModule(lambda x: (x[:, 0], x * 2))
    with pytest.raises(feint.FeintError, match="select the one with the scores"):
        feint.evaluate(module, UNIT_ROWS, threat=THREAT, budget=1)
    run = feint.evaluate(feint.Model(module, output="0"), UNIT_ROWS, UNIT_ROWS[:, 0] > 0.5, THREAT, budget=1)
    assert run.clean_accuracy == 1
