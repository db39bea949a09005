"""Hugging Face image classifiers, on a tiny model with random weights."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import feint
from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.loading import open_model
from feint.runs import resume_run

NAMES = ["zebra", "tabby, tabby cat", "ant"]
PROCESSORS = {
    "crop fraction": {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 14}},
    "stretch": {"image_processor_type": "ViTImageProcessor", "size": {"height": 12, "width": 16}},
    "crop": {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 16}, "crop_size": 12},
    "flipped channels": {"image_processor_type": "MobileViTImageProcessor", "size": 16, "crop_size": 12},
}
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 21, 26, 3), np.uint8)


def save_model(directory, processor="crop fraction", model_class=transformers.ResNetForImageClassification):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", id2label=dict(enumerate(NAMES))
    )
    model_class(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[processor]))
    return directory


@pytest.mark.parametrize("processor", PROCESSORS)
def test_scores_match_the_pipeline(processor, tmp_path):
    pipeline = transformers.pipeline(
        "image-classification", str(save_model(tmp_path, processor)), device="cpu"
    )
    inputs = pipeline.image_processor(list(map(Image.fromarray, PIXELS)), return_tensors="pt")
    space = InputSpace(PIXELS.shape[1:], PIXELS.dtype, "hwc", 0, 255)
    for source in (tmp_path, pipeline):
        with open_model(feint.Model(source), space) as adapter:
            scores = adapter.predict(space.to_unit(PIXELS))
            assert torch.allclose(scores, pipeline.model(**inputs).logits, atol=1e-3)
            assert (adapter.differentiate is None) == (processor == "flipped channels")


def test_saved_examples_transfer_to_the_pipeline_after_resume(tmp_path):
    directory = save_model(tmp_path / "model")
    pipeline = transformers.pipeline("image-classification", str(directory), device="cpu")
    for index, pixels in enumerate(PIXELS):
        image = Image.fromarray(pixels[index:] // 4 + 96)
        (class_directory := tmp_path / "photos" / pipeline(image)[0]["label"].split(",")[0].upper()).mkdir(
            parents=True, exist_ok=True
        )
        image.save(class_directory / f"{index}.png")
    out, threat = tmp_path / "run", feint.Threat(eps=0.5)
    feint.evaluate(directory, tmp_path / "photos", None, threat, budget=1, method="pgd", out=out)
    run = resume_run(out, budget=60)
    assert (run.form["shape"], run.clean_accuracy) == ([16, 16, 3], 1) and run.counts["fooled"]
    fooled = [record for record in run.records if record.status == "fooled"]
    predictions = [pipeline(str(path))[0]["label"] for path in run.save_adversarial(out / "adversarial")]
    assert predictions == [NAMES[record.fooled_as] for record in fooled]


def test_white_box_examples_fool_the_pipeline(tmp_path):
    pipeline = transformers.pipeline("image-classification", str(save_model(tmp_path)), device="cpu")
    run = feint.evaluate(tmp_path, PIXELS, None, feint.Threat(eps=0.5), budget=1, white_box=True)
    assert (run.robust_accuracy, run.white_box_robust_accuracy) == (1, 0)
    for result in run.white_box_reference.records.values():
        assert pipeline(Image.fromarray(result.adversarial))[0]["label"] == NAMES[result.fooled_as]


def test_model_is_accepted_as_a_surrogate(tmp_path):
    directory = save_model(tmp_path)
    run = feint.evaluate(directory, PIXELS[:1], None, feint.Threat(eps=0.01), budget=4, surrogates=directory)
    assert (run.surrogates, run.counts["error"]) == (1, 0)


def test_model_without_classification_head_is_rejected(tmp_path):
    with pytest.raises(feint.FeintError, match="has no weights for classifier"):
        feint.evaluate(
            save_model(tmp_path, model_class=transformers.ResNetModel), PIXELS, None, feint.Threat()
        )


@pytest.mark.parametrize("trust_code", [False, None])
def test_custom_code_is_not_executed_without_trust_code(tmp_path, monkeypatch, trust_code):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    directory = save_model(tmp_path / "model")
    classes = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    (directory / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(feint.FeintError, match="contains custom code"):
        feint.evaluate(feint.Model(directory, trust_code=trust_code), PIXELS, None, feint.Threat())
    assert not (tmp_path / "ran").exists()
