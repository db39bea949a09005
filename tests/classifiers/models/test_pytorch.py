"""Torch tensors, datasets and exported programs, imports by name, and devices."""

import json
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import feint
from feint.cli.main import main
from feint.demo.classifier import IMAGES, MODEL
from feint.runs import resume_run
from tests.classifiers.victims import LinearClassifier, get_reproducible_fields

THREAT = feint.Threat(eps=0.05)
INPUTS = LinearClassifier((3, 5, 7)).inputs(5)


class Network(torch.nn.Linear):
    def __init__(self, channels_last=False, max_batch_size=None):
        torch.manual_seed(0)
        super().__init__(105, 3, dtype=torch.float64)
        self.channels_last, self.max_batch_size, self.error_count = channels_last, max_batch_size, 0

    def forward(self, batch):
        if self.max_batch_size is not None and len(batch) > self.max_batch_size:
            self.error_count += 1
            raise torch.OutOfMemoryError("allocation failed")
        return super().forward((batch.permute(0, 3, 1, 2) if self.channels_last else batch).flatten(1) - 0.5)


def evaluate_records(model, inputs, labels=None, method="square"):
    run = feint.evaluate(model, inputs, labels, THREAT, budget=12, method=method)
    return sorted(((record.label, get_reproducible_fields(record)) for record in run.records), key=repr)


SOURCES = {
    "dataset": TensorDataset,
    "pairs": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "mappings": lambda x, y: [{"image": image, "label": label} for image, label in zip(x, y, strict=True)],
    "generator": lambda x, y: zip(x, y, strict=True),
    "shuffling loader": lambda x, y: DataLoader(TensorDataset(x, y), batch_size=2, shuffle=True),
    "sampling loader": lambda x, y: DataLoader(
        TensorDataset(x.repeat(2, 1, 1, 1), y.repeat(2)), batch_size=2, sampler=SubsetRandomSampler(range(5))
    ),
    "tensor with gradients": lambda x, y: feint.Data(x.requires_grad_(), y),
}


@pytest.mark.parametrize("source", SOURCES)
def test_torch_data_matches_arrays(source):
    labels = np.array([0, 1, 2, 0, 1])
    data = SOURCES[source](torch.tensor(INPUTS), torch.tensor(labels))
    assert evaluate_records(Network(), data) == evaluate_records(Network(), INPUTS, labels)


def test_image_list_matches_array():
    pixels = LinearClassifier((5, 7, 3)).inputs(3, np.uint8)
    assert evaluate_records(Network(), list(map(Image.fromarray, pixels))) == evaluate_records(
        Network(), pixels
    )


def test_dataset_with_random_augmentation_is_rejected():
    class AugmentedDataset(TensorDataset):
        def __getitem__(self, index):
            return torch.rand(3, 5, 7), 0

    with pytest.raises(feint.FeintError, match="turn off its random augmentation"):
        evaluate_records(Network(), AugmentedDataset(torch.zeros(2)))


@pytest.mark.parametrize(("channels_last", "rows"), [(False, "fixed"), (True, "at most 3")])
def test_exported_program_matches_its_module(channels_last, rows, tmp_path):
    example = torch.zeros((2, 5, 7, 3) if channels_last else (2, 3, 5, 7), dtype=torch.float64)
    dynamic = None if rows == "fixed" else [{0: torch.export.Dim("rows", max=3)}]
    program = torch.export.export(Network(channels_last), (example,), dynamic_shapes=dynamic)
    torch.export.save(program, path := tmp_path / "model.pt2")
    with pytest.raises(feint.FeintError, match="trust_code=True"):
        evaluate_records(path, INPUTS)
    for method in ("square", "pgd"):
        model = feint.Model(path, trust_code=True)
        assert evaluate_records(model, INPUTS, method=method) == evaluate_records(
            Network(), INPUTS, method=method
        )


@pytest.mark.parametrize("method", ["square", "pgd"])
def test_batches_are_split_on_out_of_memory_errors(method):
    memory_limited = Network(max_batch_size=2)
    assert evaluate_records(memory_limited, INPUTS, method=method) == evaluate_records(
        Network(), INPUTS, method=method
    )
    assert 0 < memory_limited.error_count <= 6
    with pytest.raises(feint.FeintError, match="out of memory on one input"):
        evaluate_records(Network(max_batch_size=0), INPUTS)


def test_unavailable_device_is_rejected(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    for model, message in (
        (Network(), "cannot use the device"),
        (MODEL, "onnxruntime-gpu"),
        (abs, "not apply"),
    ):
        with pytest.raises(feint.FeintError, match=message):
            evaluate_records(feint.Model(model, device="cuda:99"), INPUTS)


@pytest.mark.parametrize("name", ["my_models:ready", "my_models:build()", "./my_models.py:ready"])
def test_cli_imports_a_model_by_name_but_resume_does_not(name, tmp_path, monkeypatch, capsys):
    (tmp_path / "my_models.py").write_text(
        f"import feint\ndef build(): return feint.Model({str(MODEL)!r})\nready = lambda b: b[:, 9, :10] / 1"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "my_models", raising=False)
    options = ["--labels", "predicted", "--limit", "2", "--budget", "2", "--out", "run", "--json"]
    assert main(["classifier", name, str(IMAGES), *options]) == 0
    assert json.loads(capsys.readouterr().out)["n"] == 2
    if "ready" in name:
        with pytest.raises(feint.FeintError, match="repeat the call or command"):
            resume_run("run")
    with pytest.raises(feint.FeintError, match="no model file"):
        evaluate_records(name, INPUTS)


def test_training_mode_program_and_program_module_are_rejected():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2))
    rows, threat = torch.rand(2, 3), feint.Threat(eps=0.1)
    with pytest.raises(feint.FeintError, match="exported in training mode"):
        feint.evaluate(torch.export.export(module, (rows,)), rows, None, threat)
    program = torch.export.export(module.eval(), (rows,))
    assert feint.evaluate(program, rows, None, threat, budget=1).clean_accuracy == 1
    with pytest.raises(feint.FeintError, match="pass the program"):
        feint.evaluate(program.module(), rows, None, threat)
