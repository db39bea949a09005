"""The ONNX-to-torch converter, compared with ONNX Runtime and with the exported module's gradient."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import feint
from feint.core.onnx_runtime import open_onnx
from feint.core.onnx_to_torch import TorchNetwork, UnsupportedOperatorError

SHAPE = (2, 4, 7, 6)
INT64_MIN = -(2**63)


def sample_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def save_graph(path, nodes, weights, *, opset=17, shape=SHAPE):
    """Save a graph from the float input `x` to the float output `y`."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "test", [x], [y], initializers)
    opsets = [helper.make_opsetid(domain, opset) for domain in {node.domain for node in nodes}]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def run_onnx_runtime(path, batch):
    session = open_onnx(path)
    return session.run(None, {session.get_inputs()[0].name: batch})[0]


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.detach(), expected, rtol=1e-4, atol=1e-5)


def compute_gradient(network, batch):
    inputs = torch.tensor(batch, requires_grad=True)
    return torch.autograd.grad(network(inputs)[:, 0].sum(), inputs)[0]


KERNEL, CHANNELS = sample_normal(4, 2, 2, 3), np.float32([0.5, 1, 2, 3])
POOL = {"kernel_shape": [3, 2], "strides": [2, 2]}
SCALES = np.float32([1, 1, 0.6, 1.5])
# Operator, opset, inputs after `x` (None is an omitted one), attributes.
OPERATOR_CASES = [
    ("AveragePool", 9, [], {**POOL, "pads": [1, 0, 2, 1]}),
    ("AveragePool", 19, [], {**POOL, "pads": [1, 1, 0, 0], "ceil_mode": 1, "count_include_pad": 1}),
    ("AveragePool", 17, [], {**POOL, "auto_pad": "SAME_UPPER"}),
    ("BatchNormalization", 9, [CHANNELS, -CHANNELS, CHANNELS - 1, CHANNELS], {"epsilon": 0.1}),
    ("Clip", 9, [], {"min": -0.5}),
    ("Clip", 13, [None, np.float32(0.5)], {}),
    ("Conv", 11, [KERNEL], {"group": 2, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ("Conv", 11, [KERNEL, CHANNELS], {"group": 2, "pads": [0, 1, 2, 0], "dilations": [2, 1]}),
    ("DepthToSpace", 13, [], {"blocksize": 2}),
    ("Flatten", 13, [], {"axis": -1}),
    ("Gather", 13, [[[0, -1], [2, 2]]], {"axis": -2}),
    ("Gelu", 20, [], {"approximate": "tanh"}),
    ("GroupNormalization", 21, [CHANNELS, -CHANNELS], {"num_groups": 2}),
    ("HardSigmoid", 9, [], {}),
    ("InstanceNormalization", 17, [CHANNELS, -CHANNELS], {}),
    ("LayerNormalization", 17, [sample_normal(7, 6)], {"axis": 2}),
    ("LogSoftmax", 11, [], {"axis": 2}),
    ("LRN", 13, [], {"size": 3, "alpha": 0.5}),
    ("MaxPool", 12, [], {**POOL, "pads": [1, 1, 0, 0], "ceil_mode": 1}),
    ("MaxPool", 12, [], {**POOL, "dilations": [2, 1]}),
    ("Pad", 9, [], {"pads": [0, 1, 0, 2, 0, 0, 1, 0], "value": 3.0}),
    ("Pad", 13, [[0, 0, 2, 1, 0, 0, 1, 3]], {"mode": "reflect"}),
    ("Pad", 18, [[1, 2], None, [-1]], {"mode": "edge"}),
    ("PRelu", 16, [CHANNELS.reshape(4, 1, 1)], {}),
    ("ReduceL2", 13, [], {"axes": [1], "keepdims": 0}),
    ("ReduceMax", 13, [], {"axes": [-1, 1]}),
    ("ReduceMean", 18, [[2, 3]], {"keepdims": 0}),
    ("ReduceSum", 13, [], {"noop_with_empty_axes": 1}),
    ("Reshape", 13, [[0, -1, 0]], {}),
    ("Resize", 10, [SCALES], {}),
    ("Resize", 13, [None, SCALES], {}),
    ("Resize", 13, [None, SCALES], {"mode": "linear"}),
    ("Resize", 13, [None, None, [2, 4, 9, 4]], {"mode": "cubic"}),
    ("Resize", 13, [None, None, [2, 4, 9, 4]], {"coordinate_transformation_mode": "align_corners"}),
    ("Resize", 18, [None, None, [3, 4]], {"mode": "linear", "antialias": 1, "axes": [2, 3]}),
    ("Slice", 9, [], {"starts": [1], "ends": [100], "axes": [2]}),
    ("Slice", 13, [[-2, 0], [INT64_MIN, -1], [2, -1], [-2, 3]], {}),
    ("Softmax", 11, [], {}),
    ("Softmax", 13, [], {}),
    ("Tile", 13, [[1, 2, 1, 3]], {}),
    ("Unsqueeze", 13, [[-1, -2, 1]], {}),
    ("Upsample", 9, [np.float32([1, 1, 2, 2])], {"mode": "linear"}),
]


@pytest.mark.parametrize(("operator", "opset", "inputs", "attributes"), OPERATOR_CASES)
def test_operator_matches_onnx_runtime(operator, opset, inputs, attributes, tmp_path):
    names = ["" if value is None else f"input.{index}" for index, value in enumerate(inputs)]
    weights = {name: value for name, value in zip(names, inputs, strict=True) if name}
    node = helper.make_node(operator, ["x", *names], ["y"], **attributes)
    path = save_graph(tmp_path / "model.onnx", [node], weights, opset=opset, shape=("N", *SHAPE[1:]))
    batch = sample_normal(*SHAPE)
    assert_close(TorchNetwork(path)(torch.tensor(batch)), run_onnx_runtime(path, batch))


def test_integer_division_truncates_and_split_may_be_uneven(tmp_path):
    nodes = [
        helper.make_node("Split", ["x"], ["first", "second"], axis=2, num_outputs=2),
        helper.make_node("Cast", ["second"], ["integers"], to=TensorProto.INT64),
        helper.make_node("Div", ["integers", "divisor"], ["quotients"]),
        helper.make_node("Cast", ["quotients"], ["y"], to=TensorProto.FLOAT),
    ]
    path = save_graph(tmp_path / "model.onnx", nodes, {"divisor": 3}, opset=18)
    batch = 10 * sample_normal(*SHAPE)
    assert_close(TorchNetwork(path)(torch.tensor(batch)), run_onnx_runtime(path, batch))


@pytest.mark.parametrize("zero_point", [np.uint8([0, 9, 128, 250]), np.int8([-128, 0, 5, 100])])
def test_quantization_has_a_straight_through_gradient_except_where_saturated(zero_point, tmp_path):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero_point"], ["levels"]),
        helper.make_node("DequantizeLinear", ["levels", "scale", "zero_point"], ["y"]),
    ]
    path = save_graph(tmp_path / "model.onnx", nodes, {"scale": CHANNELS / 100, "zero_point": zero_point})
    inputs = torch.tensor(sample_normal(*SHAPE), requires_grad=True)
    outputs = TorchNetwork(path)(inputs)
    assert_close(outputs, run_onnx_runtime(path, sample_normal(*SHAPE)))
    is_saturated = (outputs - inputs).abs() > torch.tensor(CHANNELS / 200).reshape(4, 1, 1)
    assert 0 < is_saturated.sum() < is_saturated.numel()
    assert_close(torch.autograd.grad(outputs.sum(), inputs)[0], (~is_saturated).float())


def test_clip_has_a_gradient_at_its_bounds(tmp_path):
    node = helper.make_node("Clip", ["x"], ["y"], min=0.0, max=1.0)
    network = TorchNetwork(save_graph(tmp_path / "model.onnx", [node], {}, opset=9, shape=("N", 1)))
    assert compute_gradient(network, np.float32([[-1], [0], [1], [2]])).flatten().tolist() == [0, 1, 1, 0]


def test_dynamic_quantization_matches_onnx_runtime(tmp_path):
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["levels", "scale", "zero_point"]),
        helper.make_node("MatMulInteger", ["levels", "weight", "zero_point"], ["integers"]),
        helper.make_node("Cast", ["integers"], ["products"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["products", "scale"], ["y"]),
    ]
    weight = np.arange(-9, 9, dtype=np.int8).reshape(6, 3)
    path = save_graph(tmp_path / "model.onnx", nodes, {"weight": weight}, shape=("N", 6))
    network, batch = TorchNetwork(path), sample_normal(5, 6)
    assert_close(network(torch.tensor(batch)), run_onnx_runtime(path, batch))
    assert_close(compute_gradient(network, batch), np.tile(weight[:, 0], (5, 1)))


class ConvolutionalNetwork(nn.Module):
    """One block each in the styles of ResNet, DenseNet, MobileNet or EfficientNet, and ConvNeXt."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU6(), nn.MaxPool2d(3, 2, 1))
        self.residual = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1))
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SiLU(), nn.AvgPool2d(2))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Hardswish())

    def forward(self, x):
        x = self.stem(x)
        x = self.depthwise(torch.cat([x, x + self.residual(x)], dim=1))
        x = self.head((x * self.gate(x)).permute(0, 2, 3, 1))
        return x.mean((1, 2)).view(x.shape[0], -1)


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.class_token = nn.Conv2d(3, 8, 4, stride=4), nn.Parameter(torch.randn(1, 1, 8))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)

    def forward(self, x):
        tokens = self.embedding(x).flatten(2).transpose(1, 2)
        return self.encoder(torch.cat([self.class_token.expand(x.shape[0], -1, -1), tokens], dim=1))[:, 0]


@pytest.mark.parametrize(("opset", "batch_size"), [(14, None), (17, 1), (20, 2)])
@pytest.mark.parametrize("architecture", [ConvolutionalNetwork, VisionTransformer])
def test_exported_network_has_the_outputs_and_gradient_of_its_module(
    architecture, opset, batch_size, tmp_path
):
    torch.manual_seed(0)
    module, batch, path = architecture().eval(), sample_normal(5, 3, 8, 8), tmp_path / "model.onnx"
    example = batch[: batch_size or 2]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (torch.tensor(example),),
            path,
            input_names=["x"],
            dynamic_axes=None if batch_size else {"x": {0: "N"}},
            opset_version=opset,
            dynamo=False,
        )
    network = TorchNetwork(path)
    assert_close(network(torch.tensor(example)), run_onnx_runtime(path, example))
    assert_close(network(torch.tensor(batch)), module(torch.tensor(batch)).detach())
    assert_close(compute_gradient(network, batch), compute_gradient(module, batch))


def test_demo_classifier_matches_onnx_runtime():
    path, batch = Path(feint.__file__).parent / "demo" / "fashion-mnist.onnx", sample_normal(3, 1, 28, 28)
    assert_close(TorchNetwork(path)(torch.tensor(batch)), run_onnx_runtime(path, batch))


def test_noise_is_drawn_for_each_row_and_call(tmp_path):
    nodes = [
        helper.make_node("RandomNormalLike", ["template"], ["noise"], scale=2.0),
        helper.make_node("Add", ["x", "noise"], ["y"]),
    ]
    path = save_graph(tmp_path / "model.onnx", nodes, {"template": sample_normal(1, 1)}, shape=(1, 1))
    torch.manual_seed(0)
    network, batch = TorchNetwork(path), torch.zeros(2000, 1)
    assert float((network(batch) - network(batch)).std()) == pytest.approx(2 * 2**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("node", "operator", "message"),
    [
        (helper.make_node("Det", ["x"], ["y"]), "Det", "operator Det,"),
        (helper.make_node("Relu", ["x"], ["y"], domain="vendor"), "vendor.Relu", "operator vendor.Relu,"),
        (helper.make_node("Softmax", ["x"], ["y"], temperature=2.0), "Softmax", "temperature"),
        (helper.make_node("MaxPool", ["x"], ["z", "y"], **POOL), "MaxPool", "more than one output"),
        (helper.make_node("AveragePool", ["x"], ["y"], dilations=[2, 2], **POOL), "AveragePool", "dilations"),
        (helper.make_node("Cast", ["x"], ["y"], to=TensorProto.STRING), "Cast", "data type STRING"),
    ],
)
def test_unsupported_operator_is_named(node, operator, message, tmp_path):
    path = save_graph(tmp_path / "model.onnx", [node], {})
    with pytest.raises(UnsupportedOperatorError, match=message) as caught:
        TorchNetwork(path)(torch.zeros(SHAPE))
    assert pickle.loads(pickle.dumps(caught.value)).operator == operator


def test_unsupported_operator_of_another_output_is_ignored(tmp_path):
    nodes = [helper.make_node("Det", ["x"], ["unused"]), helper.make_node("Neg", ["x"], ["y"])]
    path = save_graph(tmp_path / "model.onnx", nodes, {})
    assert_close(TorchNetwork(path)(torch.ones(SHAPE)), -np.ones(SHAPE))
