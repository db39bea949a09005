"""Each model receives the tensor that its own preprocessing would produce."""

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
from onnx import TensorProto, helper
from PIL import Image
from torchvision import transforms

import feint
from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.loading import load_model, open_model
from feint.cli.options.model import ModelOptions

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 21, 26, 3), np.uint8)
SPACE = InputSpace(PIXELS.shape[1:], PIXELS.dtype, "hwc", 0, 255)
CHANNEL_MEANS = PIXELS.mean(axis=(1, 2)) / 255


def predict_batch(model, inputs=PIXELS, space=SPACE):
    with open_model(model, space) as adapter:
        return np.asarray(adapter.predict(inputs if adapter.takes_raw else space.to_unit(inputs)))


def apply_reference(module, transform):
    with torch.no_grad():
        return module.eval()(torch.stack([transform(Image.fromarray(image)) for image in PIXELS])).numpy()


def save_channel_mean_model(path, metadata):
    graph = helper.make_graph(
        [helper.make_node("ReduceMean", ["images"], ["means"], axes=[2, 3], keepdims=0)],
        "model",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [None, 3, 21, 26])],
        [helper.make_tensor_value_info("means", TensorProto.FLOAT, [None, 3])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("metadata", "settings", "expected"),
    [
        ({"Image.BitmapPixelFormat": "Bgr8"}, {}, CHANNEL_MEANS[:, ::-1]),
        ({"Image.BitmapPixelFormat": "Bgr8"}, {"channel_order": "rgb"}, CHANNEL_MEANS),
        ({}, {"channel_order": "bgr", "mean": (1, 2, 3)}, CHANNEL_MEANS[:, ::-1] - (1, 2, 3)),
        ({"Image.NominalPixelRange": "NominalRange_0_255"}, {}, CHANNEL_MEANS * 255),
        ({"image.nominalpixelrange": "Normalized_1_1"}, {}, CHANNEL_MEANS * 2 - 1),
    ],
)
def test_onnx_channel_order_and_pixel_range(tmp_path, metadata, settings, expected):
    model = feint.Model(save_channel_mean_model(tmp_path / "model.onnx", metadata), **settings)
    assert predict_batch(model) == pytest.approx(expected, rel=1e-5, abs=1e-5)


def test_callable_receives_bgr_in_the_input_layout():
    model = feint.Model(lambda batch: batch.mean(axis=(1, 2)) / 255, channel_order="bgr")
    assert predict_batch(model) == pytest.approx(CHANNEL_MEANS[:, ::-1])


@pytest.mark.parametrize(
    "text", ["{1: 'b', 0: 'a', 2: 'c'}", '{"0": "a", "1": "b", "2": "c"}', '["a", "b", "c"]']
)
def test_onnx_class_names_come_from_metadata(tmp_path, text):
    path = save_channel_mean_model(tmp_path / "model.onnx", {"names": text})
    assert load_model(feint.Model(path)).input_spec.class_names == ["a", "b", "c"]


def test_normalized_inputs_reach_the_model_unscaled(tmp_path):
    inputs = ((PIXELS / 255 - 0.45) / 0.22).astype(np.float32)
    space = InputSpace(inputs.shape[1:], inputs.dtype, "hwc", -2.2, 2.7)
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    for source in (module, save_channel_mean_model(tmp_path / "model.onnx", {})):
        assert predict_batch(feint.Model(source), inputs, space) == pytest.approx(
            inputs.mean(axis=(1, 2)), abs=1e-5
        )


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timm_module_uses_its_pretrained_cfg(crop_mode):
    config = {"input_size": (3, 16, 16), "crop_pct": 0.84, "crop_mode": crop_mode, "mean": (0.2, 0.5, 0.7)}
    module = torch.nn.Flatten()
    module.pretrained_cfg = timm.get_pretrained_cfg("resnet18").to_dict() | config
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    assert predict_batch(feint.Model(module)) == pytest.approx(apply_reference(module, transform), abs=0.03)
    assert predict_batch(feint.Model(module, mean=0, std=1)).shape == (3, PIXELS[0].size)


@pytest.mark.parametrize("is_standard", [True, False])
def test_transform_runs_inside_the_model(is_standard):
    steps = [transforms.Resize(15), transforms.CenterCrop(12), transforms.ToTensor()]
    transform = transforms.Compose(
        [*steps, transforms.Normalize((0.4,) * 3, (0.3,) * 3) if is_standard else torch.sqrt]
    )
    model = feint.Model(torch.nn.Flatten(), transform=transform)
    assert predict_batch(model) == pytest.approx(apply_reference(model.source, transform), abs=0.02)
    with open_model(model, SPACE) as adapter:
        assert (adapter.differentiate is not None) == is_standard


def test_torchvision_model_by_name_uses_its_weights_preset(tmp_path, monkeypatch):
    weights, module = torchvision.models.SqueezeNet1_1_Weights.DEFAULT, torchvision.models.squeezenet1_1()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cache_directory := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(module.state_dict(), cache_directory / weights.url.rpartition("/")[2])
    model = feint.Model("torchvision/squeezenet1_1")
    assert predict_batch(model) == pytest.approx(apply_reference(module, weights.transforms()), abs=2e-3)
    assert load_model(model).input_spec.class_names[1] == "goldfish"


class ContainerModule(torch.nn.Module):
    def __init__(self, pack_output):
        super().__init__()
        self.pack_output = pack_output

    def forward(self, batch):
        return self.pack_output(batch.mean(dim=(2, 3)), batch)


@pytest.mark.parametrize(
    ("pack_output", "output"),
    [
        (lambda scores, features: (features, scores), None),
        (lambda scores, features: [scores, None], None),
        (lambda scores, features: {"out": scores, "features": features}, None),
        (lambda scores, features: {"embedding": features.flatten(1), "logits": scores}, None),
        (lambda scores, features: (features.flatten(1), scores), "1"),
    ],
)
def test_scores_are_selected_from_tuples_and_dicts(pack_output, output):
    assert predict_batch(feint.Model(ContainerModule(pack_output), output=output)) == pytest.approx(
        CHANNEL_MEANS
    )


def test_ambiguous_tuple_names_the_output_option():
    with pytest.raises(feint.FeintError, match=r"outputs are \['0', '1'\].*--output"):
        predict_batch(feint.Model(ContainerModule(lambda scores, features: (scores, features.flatten(1)))))


def test_function_without_required_parameters_is_called_as_a_factory(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "def predict_batch(batch): ...\ndef build(pretrained=True): return predict_batch\n"
    (tmp_path / "factory_module.py").write_text(source)
    for attribute in ("build", "predict_batch"):
        assert ModelOptions().create_model(f"factory_module:{attribute}").source.__name__ == "predict_batch"


@pytest.mark.parametrize(
    ("name", "settings", "input_size", "expected_size", "expected_note"),
    [
        ("test_resnet", {}, 32, 32, "not resized"),
        ("test_resnet", {}, 100, 160, "resized and cropped to 160×160"),
        ("test_vit", {"img_size": 32}, 32, 32, "not resized"),
        ("test_vit", {}, 32, 160, "resized and cropped to 160×160"),
    ],
)
def test_timm_resizing_depends_on_the_input_size_and_is_reported(
    name, settings, input_size, expected_size, expected_note
):
    module, batches = timm.create_model(name, pretrained=False, **settings), []
    module.register_forward_pre_hook(lambda _, arguments: batches.append(arguments[0]))
    images = np.full((1, input_size, input_size, 3), 51, np.uint8)
    run = feint.evaluate(module, images, None, feint.Threat(eps=4 / 255), budget=1)
    assert batches[0].numpy() == pytest.approx(np.full((1, 3, expected_size, expected_size), -0.6), abs=1e-5)
    assert any(expected_note in note and "mean [0.5, 0.5, 0.5]" in note for note in run.notes)
