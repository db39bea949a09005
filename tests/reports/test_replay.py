"""Cross-replay in comparisons, and `feint replay`."""

import json
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest

import feint
from feint.cli.main import main
from feint.demo.classifier import MODEL
from feint.reports import render_report
from tests.classifiers.models.remote.mock_server import MockServer, respond_as_mlflow
from tests.classifiers.victims import LinearClassifier, load_fashion_images
from tests.reports.factories import (
    build_page,
    classify_by_brightness,
    create_classifier_run,
    create_uniform_images,
    extract_text,
)

MARGINS = [0.08] * 6 + [0.3] * 2


def classify_with_reversed_margin(batch):
    """Keep every label, but make the margin grow towards the decision boundary."""
    scores = classify_by_brightness(batch)
    return np.sign(scores) * (1 - np.abs(scores))


def fail_on_perturbed_inputs(batch):
    return np.where(
        np.ptp(batch) > 0 or abs(batch.mean() - 0.5) < 0.05, np.nan, classify_by_brightness(batch)
    )


def get_warnings(result):
    return {warning.code: warning for warning in result.summary().warnings}


@pytest.fixture(scope="module")
def runs():
    inputs, labels = create_uniform_images(MARGINS)
    inputs = inputs.repeat(4, axis=2).repeat(4, axis=3)
    call = {"threat": feint.Threat(eps=0.1), "budget": 300, "method": "square"}
    return {
        "plain": feint.evaluate(classify_by_brightness, inputs, labels, **call),
        "defended": feint.evaluate(classify_with_reversed_margin, inputs, labels, **call),
    }


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with a strong run of one ONNX model, and a run without a search of a variant."""
    directory = tmp_path_factory.mktemp("replay")
    images, labels = load_fashion_images(6)
    np.savez(directory / "data.npz", images=images, labels=labels)
    for name, settings, budget in (("strong", {}, 300), ("weak", {"mean": 0, "std": 1.001}, 1)):
        model = feint.Model(shutil.copy(MODEL, directory / f"{name}.onnx"), **settings)
        call = {"threat": feint.Threat(eps=0.3), "budget": budget, "white_box": False}
        feint.evaluate(model, directory / "data.npz", out=directory / name, **call)
    return directory


def test_comparison_exposes_defense_that_only_blinds_search(runs):
    unreplayed = feint.compare(runs)
    assert [entry.attacked for entry in unreplayed.entries] == [0.25, 1]
    assert get_warnings(unreplayed)["replay-skipped"].source == "defended"
    comparison = feint.compare(runs, models={"defended": classify_with_reversed_margin})
    assert [(entry.attacked, entry.difference) for entry in comparison.entries] == [(0.25, None), (0.25, 0)]
    assert comparison.replays["plain", "defended"].counts == {"fooled": 6}
    assert "not significantly different" in build_page(comparison).verdict
    warning = get_warnings(comparison)["search-blinded"]
    assert "25.0%, and not this run's 100.0%" in warning.message and warning.source == "defended"
    assert str(warning) in str(comparison) and str(warning) in extract_text(render_report(comparison))
    (exported,) = json.loads(comparison.to_json())["replays"]
    assert (exported["search_robust_accuracy"], exported["counts"]["fooled"]) == (1, 6)


def test_comparison_counts_replay_errors_as_not_robust(runs):
    comparison = feint.compare(runs, models=[None, fail_on_perturbed_inputs])
    assert comparison.entries[1].attacked == 0.25 and "replay-errors" in get_warnings(comparison)


def test_comparison_keeps_difference_of_more_robust_model():
    def classify_with_shifted_boundary(batch):
        return classify_by_brightness(batch + 0.08)

    models = [classify_with_shifted_boundary, classify_by_brightness]
    comparison = feint.compare(
        [create_classifier_run([0.15] * 2, model=model) for model in models], models=models
    )
    assert comparison.entries[1].difference == 0.5 and get_warnings(comparison)["replay"].severity == "info"


def test_comparison_of_minimum_norm_runs_replays_examples_within_eps():
    strong, weak = (create_classifier_run([0.05, 0.2], None, budget=budget) for budget in (200, 1))
    models = [None, lambda batch: classify_by_brightness(batch)]
    comparison = feint.compare({"strong": strong, "weak": weak}, eps=0.1, models=models)
    assert weak.robust_accuracy_at(0.1) == 1 and comparison.entries[1].attacked == 0.5


def test_comparison_converts_examples_to_layout_of_other_run():
    images, labels = create_uniform_images([0.05])
    threat, last = feint.Threat(eps=0.1), feint.Data(images.transpose(0, 2, 3, 1), labels, layout="hwc")

    def classify_channels_last(batch):
        assert batch.shape[1:] == (4, 4, 1)
        return classify_by_brightness(batch)

    runs = (
        create_classifier_run([0.05]),
        feint.evaluate(classify_channels_last, last, threat=threat, budget=1),
    )
    assert feint.compare(runs, models=[None, classify_channels_last]).entries[1].attacked == 0


def test_comparison_loads_unchanged_local_model(directory, capsys):
    arguments = ["compare", str(directory / "strong"), str(directory / "weak"), "--json"]
    results = []
    for options in ([], ["--no-replay"]):
        assert main([*arguments, *options]) == 0
        results.append([entry["attacked"] for entry in json.loads(capsys.readouterr().out)["runs"]])
    assert results == [[0, 0], [0, feint.load_run(directory / "weak").clean_accuracy]]


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"source": "model.onnx"}, "not a local file"),
        ({"source": "/missing/model.onnx"}, "no longer exists"),
        ({"trust_code": True}, "can execute code"),
        ({"std": 2}, "other weights or settings"),
    ],
)
def test_comparison_skips_model_that_is_not_safe_or_unchanged(directory, change, expected_text):
    weak = feint.load_run(directory / "weak")
    weak = replace(weak, call=weak.call | {"model": weak.call["model"] | change})
    comparison = feint.compare(directory / "strong", weak)
    assert not comparison.replays and expected_text in get_warnings(comparison)["replay-skipped"].message


def test_comparison_sends_no_query_to_stored_endpoint(directory):
    with MockServer(respond_as_mlflow, {}) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        weak = feint.load_run(directory / "weak")
        source = feint.Served(f"{server.url}/invocations").to_stored_settings()
        weak = replace(weak, call=weak.call | {"model": {"source": source}})
        warnings = get_warnings(feint.compare(directory / "strong", weak))
        server.shutdown()
    assert not server.requests and "not a local file" in warnings["replay-skipped"].message


def test_replay_queries_endpoint_that_is_passed():
    model = LinearClassifier()
    inputs = model.inputs(2)
    run = feint.evaluate(model, inputs, model.labels(inputs), feint.Threat(eps=0.1), budget=100)
    with MockServer(respond_as_mlflow, {}) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        replay = feint.replay(
            run, feint.Model(feint.Served(f"{server.url}/invocations", rate=None), random=False)
        )
        server.shutdown()
    assert (replay.transfer_rate, replay.queries, len(server.queries)) == (1, 4, 4)


def test_comparison_rejects_wrong_models(directory):
    runs = {"strong": directory / "strong", "weak": directory / "weak"}
    with pytest.raises(feint.FeintError, match="than the model that weak evaluated"):
        feint.compare(runs, models={"weak": MODEL})
    with pytest.raises(feint.FeintError, match="names: strong, weak"):
        feint.compare(runs, models={"other": MODEL})


def test_comparison_states_different_budget_and_access():
    threat = feint.Threat(access="label", eps=0.1)
    label_run = feint.evaluate(classify_by_brightness, *create_uniform_images([0.3]), threat, budget=70)
    comparison = feint.compare({"a": create_classifier_run([0.3]), "b": label_run})
    warnings = get_warnings(comparison)
    assert "60 in a, 70 in b" in warnings["different-budget"].message
    assert "(all scores) in a, decision-based (only the label) in b" in warnings["different-access"].message
    assert dict(build_page(comparison).threat_rows)["Queries per input"] == "60 in a, 70 in b"
    assert "Each robust accuracy is an upper bound" in warnings["comparison-bound"].message


def test_replay_command_sets_exit_status(directory, capsys):
    arguments = ["replay", str(directory / "strong"), str(MODEL)]
    assert main([*arguments, "--json", "--out", str(directory / "replay.html")]) == 0
    assert json.loads(capsys.readouterr().out)["transfer_rate"] == 1
    assert "Transfer rate 100.0%" in extract_text((directory / "replay.html").read_text(encoding="utf-8"))
    assert main([*arguments, "--fail-under", "50%"]) == 3
    assert "Failed: the accuracy on the examples is 0.0%, below 50%." in capsys.readouterr().err
    assert (main([*arguments, "--fail-under", "0"]), main([*arguments, "--fail-under", "50"])) == (0, 1)
