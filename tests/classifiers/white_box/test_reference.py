"""The white-box reference on linear classifiers, whose robust accuracy is known exactly."""

import json
import math
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from typer.testing import CliRunner

import feint
from feint.classifiers.white_box import reference
from feint.cli.main import app
from feint.core.errors import FeintError
from tests.classifiers.victims import LinearClassifier

SHAPE = (3, 4, 4)
INPUT_COUNT = 8
VICTIM = LinearClassifier(SHAPE, classes=3)
INPUTS = VICTIM.inputs(INPUT_COUNT, np.uint8)
FLOAT_INPUTS = INPUTS / np.float32(255)
LABELS = VICTIM.labels(INPUTS)
NORM_ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}


class LinearModule(torch.nn.Module):
    """`VICTIM` between the functions `preprocess` and `postprocess`. It counts its calls."""

    def __init__(self, preprocess=lambda batch: batch, postprocess=lambda logits: logits):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor(VICTIM.weights, dtype=torch.float32))
        self.preprocess, self.postprocess, self.call_count = preprocess, postprocess, 0

    def forward(self, batch):
        self.call_count += 1
        return self.postprocess((self.preprocess(batch).flatten(1) - 0.5) @ self.weights)


def compute_margins(norm):
    return np.array([VICTIM.margin(x, norm) for x in FLOAT_INPUTS])


def create_threat(norm="linf", vulnerable_count=4, **options):
    """Return a threat model within which exactly `vulnerable_count` inputs have an adversarial example."""
    eps = np.sort(compute_margins(norm))[vulnerable_count - 1 : vulnerable_count + 1].mean()
    return feint.Threat(norm=norm, eps=float(eps), **options)


def evaluate(model, inputs=FLOAT_INPUTS, labels=LABELS, threat=None, **options):
    """Evaluate with a budget that leaves all successes to the reference, and no time limit."""
    defaults = {"budget": 1, "white_box": True, "white_box_seconds": math.inf}
    return feint.evaluate(model, inputs, labels, threat or create_threat(), **defaults | options)


def get_warning_codes(run):
    return {warning.code for warning in run.summary().warnings if warning.severity != "passed"}


def get_fooled_indices(run):
    return {index for index, result in run.white_box_reference.records.items() if result.status == "fooled"}


def save_onnx(path, first_node, input_type=TensorProto.FLOAT, input_shape=("batch", *SHAPE), weights=None):
    """Save `VICTIM` after `first_node`, which maps the tensor `input` to `pixels`."""
    weights = VICTIM.weights if weights is None else weights
    constants = {"weights": weights, "bias": -0.5 * VICTIM.weights.sum(axis=0)}
    graph = helper.make_graph(
        [
            first_node,
            helper.make_node("Flatten", ["pixels"], ["flat"]),
            helper.make_node("Gemm", ["flat", "weights", "bias"], ["logits"]),
        ],
        "linear",
        [helper.make_tensor_value_info("input", input_type, input_shape)],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, (input_shape[0], 3))],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]), path)
    return path


@pytest.fixture
def onnx_path(tmp_path):
    return save_onnx(tmp_path / "linear.onnx", helper.make_node("Identity", ["input"], ["pixels"]))


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_reference_finds_exactly_the_vulnerable_inputs(norm):
    threat = create_threat(norm, vulnerable_count=1, access="label")
    run = evaluate(LinearModule(), threat=threat)
    assert (run.robust_accuracy, run.white_box_robust_accuracy) == (1, 7 / 8)
    assert run.metrics.query_count == INPUT_COUNT
    assert get_fooled_indices(run) == set(np.flatnonzero(compute_margins(norm) < threat.eps))
    for index in get_fooled_indices(run):
        result = run.white_box_reference.records[index]
        assert VICTIM.labels(result.adversarial[None])[0] == result.fooled_as != LABELS[index]
        perturbation = result.adversarial.astype(float) - FLOAT_INPUTS[index]
        assert np.linalg.norm(perturbation.ravel(), NORM_ORDERS[norm]) <= threat.eps
    assert not {code for code in get_warning_codes(run) if "white-box" in code or "masked" in code}


def test_targeted_reference_reaches_only_the_target():
    targets = (LABELS + 1) % 3
    run = evaluate(LinearModule(), threat=feint.Threat(eps=0.1), targets=targets)
    results = run.white_box_reference.records
    assert get_fooled_indices(run)
    assert all(results[index].fooled_as == targets[index] for index in get_fooled_indices(run))


def test_normalization_channel_order_and_softmax_are_differentiated():
    module = LinearModule(lambda batch: batch.flip(1) * 0.25 + 0.4, lambda logits: logits.softmax(1))
    model = feint.Model(module, mean=0.4, std=0.25, channel_order="bgr")
    assert evaluate(model).white_box_robust_accuracy == 0.5


def test_exported_program_is_differentiated():
    program = torch.export.export(LinearModule(), (torch.zeros(INPUT_COUNT, *SHAPE),))
    assert evaluate(program, threat=create_threat(vulnerable_count=7)).white_box_robust_accuracy == 1 / 8


def test_binary_head_uses_its_threshold():
    logits = VICTIM.logits(FLOAT_INPUTS)[:, 0] - math.log(0.7 / 0.3)
    distances = np.abs(logits) / np.abs(VICTIM.weights[:, 0]).sum()
    model = feint.Model(LinearModule(postprocess=lambda logits: logits[:, :1].sigmoid()), threshold=0.7)
    threat = feint.Threat(eps=float(np.median(distances)))
    run = evaluate(model, labels=(logits > 0).astype(int), threat=threat)
    assert get_fooled_indices(run) == set(np.flatnonzero(distances < threat.eps))


def test_abstention_is_not_a_success():
    def add_abstain_class(logits):
        """Abstain if the two largest logits are within 0.005."""
        return torch.column_stack([logits, logits.topk(2).values[:, 1] + 0.005])

    model = feint.Model(LinearModule(postprocess=add_abstain_class), abstain=3)
    run = evaluate(model)
    assert run.white_box_robust_accuracy == 0.5
    assert {result.fooled_as for result in run.white_box_reference.records.values()} <= {None, 0, 1, 2}


def test_frozen_features_are_not_perturbed():
    rows, frozen = 10 * FLOAT_INPUTS.reshape(INPUT_COUNT, -1).astype(float) + 5, list(range(0, 48, 2))
    logits, free_weights = VICTIM.logits(FLOAT_INPUTS), VICTIM.weights[1::2]
    gains = np.abs(free_weights.T[LABELS][:, None] - free_weights.T).sum(axis=2)
    gaps = logits.max(axis=1, keepdims=True) - logits
    distances = np.divide(gaps, gains, out=np.full(gaps.shape, np.inf), where=gains > 0).min(axis=1)
    threat = feint.Threat(eps=float(np.median(distances)))
    data = feint.Data(rows, bounds=(5, 15), frozen=frozen)
    run = evaluate(LinearModule(lambda batch: (batch - 5) / 10), data, threat=threat)
    assert get_fooled_indices(run) == set(np.flatnonzero(distances < threat.eps))
    for index in get_fooled_indices(run):
        assert np.array_equal(run.white_box_reference.records[index].adversarial[frozen], rows[index, frozen])


def test_uint8_onnx_model_with_a_fixed_batch_size(tmp_path):
    cast = helper.make_node("Cast", ["input"], ["pixels"], to=TensorProto.FLOAT)
    path = save_onnx(tmp_path / "uint8.onnx", cast, TensorProto.UINT8, (1, *SHAPE), VICTIM.weights / 255)
    run = evaluate(path, INPUTS, threat=feint.Threat(eps=3 / 255))
    assert get_fooled_indices(run) == set(np.flatnonzero(compute_margins("linf") < 3 / 255)) != set()
    for index in get_fooled_indices(run):
        example = run.white_box_reference.records[index].adversarial
        assert example.dtype == np.uint8
        assert np.abs(example.astype(int) - INPUTS[index]).max() <= 3


def test_unsupported_operator_is_the_reason(tmp_path):
    path = save_onnx(tmp_path / "shrink.onnx", helper.make_node("Shrink", ["input"], ["pixels"], lambd=0.0))
    run = evaluate(path)
    assert (run.robust_accuracy, run.white_box_robust_accuracy) == (1, None)
    assert "operator Shrink" in run.white_box_failure


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (VICTIM, {}, "has no gradients"),
        (LinearModule(), {"threat": feint.Threat(norm="l0", eps=1)}, "L0"),
        (LinearModule(), {"white_box": False, "white_box_seconds": None}, "turned off"),
        (LinearModule(), {"white_box_seconds": 1e-9}, "left 8 of the inputs untested"),
        (LinearModule(postprocess=torch.Tensor.detach), {}, "no input gradient"),
        (LinearModule(lambda batch: torch.from_numpy(batch.numpy())), {}, "raised RuntimeError"),
        (LinearModule(lambda batch: (batch * 255).round() / 255), {}, "zero or not finite"),
    ],
)
def test_reference_that_cannot_run_has_no_figure_and_a_reason(model, options, reason):
    run = evaluate(model, **options)
    assert (run.robust_accuracy, run.white_box_robust_accuracy) == (1, None)
    assert reason in run.white_box_failure
    assert reason in str(run)


def test_example_that_does_not_reproduce_is_not_robust():
    def ignore_single_rows(batch):
        """Replace a batch of one row with its clean input."""
        clean = torch.from_numpy(FLOAT_INPUTS)
        origins = clean[torch.cdist(batch.detach().flatten(1), clean.flatten(1)).argmin(1)]
        return origins + (batch - origins) * (len(batch) > 1)

    run = evaluate(LinearModule(ignore_single_rows))
    assert get_fooled_indices(run) == set()
    assert run.white_box_metrics.count_status("unconfirmed") >= 1
    assert run.white_box_robust_accuracy == 0.5
    assert "white-box-unconfirmed" in get_warning_codes(run)


@pytest.mark.parametrize("is_masked", [False, True])
def test_masked_gradients_are_reported(is_masked):
    def negate_gradient(batch):
        return 2 * batch.detach() - batch if is_masked else batch

    run = evaluate(LinearModule(negate_gradient), budget=200)
    assert run.white_box_robust_accuracy == pytest.approx(0.5, abs=0.13 * is_masked)
    assert ("masked-gradients" in get_warning_codes(run)) == is_masked


def test_stochastic_model_has_the_expected_accuracy(monkeypatch):
    monkeypatch.setattr("feint.classifiers.white_box.attack.DRAW_COUNT", 1)
    torch.manual_seed(0)

    def response_wrongly_at_random(logits):
        """Swap the classes in 30% of the calls with a perturbed input."""
        clean_logits = torch.tensor(VICTIM.logits(FLOAT_INPUTS), dtype=torch.float32)
        is_perturbed = (logits.detach()[:, None] - clean_logits).abs().amax(2).amin(1) > 1e-4
        is_wrong = is_perturbed & (torch.rand(len(logits)) < 0.3)
        return logits - 100 * is_wrong[:, None] * (logits == logits.amax(1, keepdim=True))

    model = feint.Model(LinearModule(postprocess=response_wrongly_at_random), random=True)
    run = evaluate(model, threat=feint.Threat(eps=float(compute_margins("linf").min()) / 2), budget=20)
    accuracies = [run.white_box_reference.records[index].expected_accuracy for index in range(INPUT_COUNT)]
    assert np.mean(accuracies) == pytest.approx(0.7, abs=0.1)
    worst_cases = np.minimum(accuracies, [record.robust_probability for record in run.records])
    assert run.white_box_robust_accuracy == pytest.approx(worst_cases.mean())


def test_noise_that_labels_hide_from_the_search_is_averaged(monkeypatch):
    monkeypatch.setattr("feint.classifiers.white_box.attack.DRAW_COUNT", 2)
    torch.manual_seed(0)
    module = LinearModule(lambda batch: batch + 1e-3 * torch.randn_like(batch))
    run = evaluate(module, threat=create_threat(access="label"))
    accuracies = [run.white_box_reference.records[index].expected_accuracy for index in range(INPUT_COUNT)]
    assert np.allclose(accuracies, compute_margins("linf") > run.threat.eps, atol=0.3)


def test_resume_continues_the_reference_and_repeats_no_stage(tmp_path, monkeypatch):
    module = LinearModule()
    assert evaluate(module, out=tmp_path, white_box_seconds=1e-9).white_box_robust_accuracy is None
    with monkeypatch.context() as patch:
        patch.setattr(
            "feint.classifiers.white_box.attack.WhiteBoxAttack.estimate_seconds", lambda *_: math.inf
        )
        shortened = evaluate(module, out=tmp_path)
    assert "completed 1 of its 4 stages" in str(shortened)
    run = evaluate(module, out=tmp_path)
    assert "white-box-shortened" not in get_warning_codes(run)
    module.call_count = 0
    assert evaluate(module, out=tmp_path).white_box_robust_accuracy == 0.5
    assert module.call_count <= 8  # the check that the model is unchanged
    stored = feint.load_run(tmp_path)
    assert get_fooled_indices(stored) == get_fooled_indices(run)
    extended = evaluate(module, out=tmp_path, budget=200)
    assert extended.robust_accuracy < 1
    assert extended.white_box_robust_accuracy == 0.5


def test_default_time_limit_is_that_of_the_search(monkeypatch):
    limits = []
    monkeypatch.setattr(reference, "MIN_DEFAULT_SECONDS", 0.0)
    monkeypatch.setattr(reference, "_run_stages", lambda *arguments: limits.append(arguments[-1]))
    run = evaluate(LinearModule(), white_box_seconds=None)
    assert limits == [run.white_box_reference.search_seconds]


def test_sweep_keeps_examples_from_smaller_eps():
    eps_values = [0.0, *(create_threat(vulnerable_count=count).eps for count in (2, 4))]
    options = {"budget": 1, "white_box": True, "white_box_seconds": math.inf}
    sweep = feint.sweep(LinearModule(), FLOAT_INPUTS, LABELS, feint.Threat(), eps=eps_values, **options)
    results = sweep.summary().to_dict()["results"]
    assert [result["white_box_robust_accuracy"] for result in results] == [1, 0.75, 0.5]
    for index in get_fooled_indices(sweep.runs[eps_values[1]]):
        assert sweep.last.white_box_reference.records[index].distance <= eps_values[1]


def test_outputs_show_both_figures(tmp_path):
    run, without_reference = evaluate(LinearModule()), evaluate(VICTIM)
    assert str(run).splitlines()[2].startswith("White-box robust accuracy  50.0%  (4 of 8")
    assert json.loads(run.summary().to_json())["white_box_robust_accuracy"] == 0.5
    assert "White-box robust accuracy</span><b>50.0%" in run.report(tmp_path).read_text()
    assert [row["white_box_status"] for row in json.loads(run.to_json())["rows"]].count("fooled") == 4
    comparison = str(feint.compare({"module": run, "function": without_reference}))
    assert "robust accuracy 100.0%, white-box 50.0%" in comparison
    assert "robust accuracy 100.0%, white-box not measured" in comparison


def test_command_line_keeps_the_choice_on_resume(tmp_path, onnx_path):
    def get_figure(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        return json.loads(result.stdout)["white_box_robust_accuracy"]

    np.savez(data_path := tmp_path / "data.npz", images=FLOAT_INPUTS, labels=LABELS)
    options = ["--eps", create_threat().eps, "--budget", 1, "--out", tmp_path / "run"]
    assert get_figure("classifier", onnx_path, data_path, *options, "--no-white-box") is None
    assert get_figure("resume", tmp_path / "run") is None
    assert get_figure("resume", tmp_path / "run", "--white-box-seconds", 600) == 0.5


def test_reference_is_on_by_default_and_needs_torch(tmp_path, onnx_path):
    script = (
        "import sys; sys.modules['torch'] = None; import numpy, feint;"
        f"run = feint.evaluate({str(onnx_path)!r}, numpy.zeros((1, 3, 4, 4), 'uint8'), None, "
        "feint.Threat(eps=1 / 255), budget=1); print(run.white_box_failure)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.startswith("torch is not installed")


@pytest.mark.parametrize(
    "options", [{"white_box": "no"}, {"white_box_seconds": 0}, {"white_box": False, "white_box_seconds": 5}]
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(FeintError, match="white_box"):
        evaluate(VICTIM, **options)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_named_method_fools_the_vulnerable_inputs_of_an_onnx_model(norm, onnx_path):
    options = {"method": "apgd", "budget": 60, "white_box": False, "white_box_seconds": None}
    run = evaluate(onnx_path, threat=create_threat(norm, vulnerable_count=1), **options)
    assert run.white_box
    assert run.robust_accuracy == 7 / 8
