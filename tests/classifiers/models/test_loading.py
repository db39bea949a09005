"""Loading and identifying ONNX files and torch modules."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import feint
from feint.cli.options.model import ModelOptions
from feint.core.onnx_runtime import compute_onnx_digest
from feint.demo.classifier import MODEL
from tests.classifiers.victims import LinearClassifier, get_reproducible_fields

THREAT = feint.Threat(eps=0.02)


def save_linear_onnx_model(path, weights, shape, dtype=np.float32):
    """An ONNX model that flattens its input and multiplies it by `weights`."""
    nodes = [
        helper.make_node("Cast", ["x"], ["wide"], to=onnx.TensorProto.DOUBLE),
        helper.make_node("Flatten", ["wide"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.DOUBLE, [shape[0], weights.shape[1]])],
        [numpy_helper.from_array(weights, "weights")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


@pytest.mark.parametrize("batch_axis", ["n", 1, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
@pytest.mark.parametrize("channels_last", [False, True])
def test_onnx_dtype_layout_and_batch_size_come_from_the_file(batch_axis, dtype, channels_last, tmp_path):
    model = LinearClassifier((3, 5, 7))
    model.weights -= model.weights.mean(axis=0)  # so that mid-gray needs no bias
    inputs = model.inputs(6, np.uint8)
    weights = model.weights.reshape(3, 5, 7, -1)
    weights = (weights.transpose(1, 2, 0, 3) if channels_last else weights).reshape(105, -1)
    shape = [batch_axis, *((5, 7, 3) if channels_last else (3, 5, 7))]
    path = save_linear_onnx_model(tmp_path / "model.onnx", weights, shape, dtype)
    run, expected = (
        feint.evaluate(source, inputs, None, THREAT, budget=60, method="square") for source in (path, model)
    )
    assert list(map(get_reproducible_fields, run.records)) == list(
        map(get_reproducible_fields, expected.records)
    )


def test_normalization_does_not_change_the_meaning_of_eps(tmp_path):
    model, std = LinearClassifier((3, 5, 7)), np.array([0.2, 0.25, 0.3])
    weights = (model.weights.reshape(3, 35, -1) * std[:, None, None]).reshape(105, -1)
    path = save_linear_onnx_model(tmp_path / "model.onnx", weights, ["n", 3, 5, 7])
    inputs = model.inputs(6, np.uint8)
    run = feint.evaluate(
        feint.Model(path, mean=0.5, std=std), inputs, None, THREAT, budget=60, method="square"
    )
    expected = feint.evaluate(model, inputs, None, THREAT, budget=60, method="square")
    assert list(map(get_reproducible_fields, run.records)) == list(
        map(get_reproducible_fields, expected.records)
    )


def test_incompatible_onnx_file_is_rejected(tmp_path):
    path = save_linear_onnx_model(tmp_path / "model.onnx", np.ones((105, 2)), ["n", 3, 5, 7])
    with pytest.raises(feint.FeintError, match=r"takes rows of shape \(3, 5, 7\).*\(3, 8, 8\)"):
        feint.evaluate(path, LinearClassifier().inputs(1), None, THREAT)
    path.write_text("weights")
    with pytest.raises(feint.FeintError, match="as an ONNX model"):
        feint.evaluate(path, LinearClassifier().inputs(1), None, THREAT)


def test_torch_module_runs_in_eval_mode_and_is_restored():
    observed_calls = set()

    class Network(torch.nn.Sequential):
        def forward(self, batch):
            observed_calls.add(
                (
                    self[2].training,
                    torch.is_grad_enabled(),
                    batch.dtype,
                    batch.shape[1:],
                    bool(batch.max() <= 1),
                )
            )
            return super().forward(batch)

    layers = torch.nn.BatchNorm2d(3), torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(105, 4)
    network = Network(*layers).double()
    feint.evaluate(network, LinearClassifier((5, 7, 3)).inputs(3, np.uint8), None, THREAT, budget=20)
    assert observed_calls == {(False, False, torch.float64, (3, 5, 7), True)}
    assert network.training and network[0].num_batches_tracked == 0


@pytest.mark.parametrize("loss", ["margin", "cross_entropy"])
@pytest.mark.parametrize("head", [torch.nn.Identity(), torch.nn.Softmax(dim=1)])
@pytest.mark.parametrize("targets", [None, [2]])
def test_white_box_gradient_matches_finite_differences(loss, head, targets):
    pairs = []

    class GradientProbe(feint.methods.Method):
        name, needs, gradient_loss = "probe", "nothing", loss

        def fits(self, threat, targeted):
            return True

        def search(self, task, rng):
            step = rng.normal(0, 1e-3, task.x.shape)
            result = yield np.stack([task.x - step, task.x, task.x + step])
            values = getattr(result, loss)
            pairs.append(
                (values[2] - values[0], np.vdot(result.gradient[1], result.sent[2] - result.sent[0]))
            )

    torch.manual_seed(1)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4), head).double()
    model = feint.Model(network, mean=0.4, std=[0.2, 0.3, 0.4], batch_size=2)
    run = feint.evaluate(
        model,
        LinearClassifier().inputs(1),
        None,
        feint.Threat(eps=1e-5),
        method=GradientProbe(),
        targets=targets,
    )
    assert pairs[0][0] == pytest.approx(pairs[0][1], rel=1e-2)
    assert run.records[0].queries == 4
    assert run.records[0].white_box and "WHITE-BOX" in str(run.summary())
    with pytest.raises(feint.FeintError, match="probe is a white-box method"):
        feint.evaluate(LinearClassifier(), LinearClassifier().inputs(1), None, THREAT, method=GradientProbe())


@pytest.mark.parametrize("name", ["model.onnx.data", "w" * 130])
def test_changed_onnx_external_weights_prevent_resume(name, tmp_path):
    model, path = LinearClassifier(), tmp_path / "model.onnx"
    graph = onnx.load(save_linear_onnx_model(path, model.weights, ["n", 3, 8, 8]))
    onnx.save(graph, path, save_as_external_data=True, location=name)
    arguments = {"inputs": model.inputs(2), "threat": THREAT, "budget": 5, "out": tmp_path / "run"}
    for _ in range(2):
        feint.evaluate(path, **arguments)
    (tmp_path / name).write_bytes(LinearClassifier(seed=1).weights.tobytes())
    with pytest.raises(feint.FeintError, match="different model"):
        feint.evaluate(path, **arguments)


def test_torch_resume_tolerates_rounding_but_rejects_changed_code(tmp_path):
    class Network(torch.nn.Linear):
        shift = 0

        def forward(self, batch):
            rounding = 1 + (len(batch) > 1) / 128
            return super().forward(batch.flatten(1) - self.shift) * rounding

    torch.manual_seed(0)
    network = Network(192, 4)
    arguments = {"inputs": LinearClassifier().inputs(2), "threat": THREAT, "budget": 5, "out": tmp_path}
    for _ in range(2):
        feint.evaluate(network, **arguments)
    network.shift = 0.5
    with pytest.raises(feint.FeintError, match="differently"):
        feint.evaluate(network, **arguments)


def test_onnx_location_metadata_is_not_an_external_weights_file(tmp_path):
    model = onnx.load(MODEL)
    onnx.helper.set_model_props(model, {"location": "Leeds"})
    onnx.save(model, tmp_path / "model.onnx")
    assert compute_onnx_digest(tmp_path / "model.onnx") != compute_onnx_digest(MODEL)


def test_python_file_name_need_not_be_an_identifier(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my-net.py").write_text("net = len")
    assert ModelOptions().create_model(f"{tmp_path / 'my-net.py'}:net").source is len
