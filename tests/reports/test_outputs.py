"""The terminal, JSON, HTML, comparison and gate agree on metrics and warnings."""

import json
import re
from dataclasses import asdict, replace

import numpy as np
import pytest

import feint
from feint.reports import render_report
from tests.reports.factories import (
    build_page,
    classify_by_brightness,
    create_agent_run,
    create_classifier_run,
    create_uniform_images,
    extract_text,
    fail_near_bright_inputs,
)


def render_all_outputs(result, **gate_settings):
    return (
        f"{result.summary()} {extract_text(render_report(result))} {feint.gate(result, 0, **gate_settings)}"
    )


@pytest.mark.parametrize(("eps", "gate_eps"), [(0.1, None), (None, 0.1), ([0.05, 0.1], None)])
def test_outputs_name_targeted_accuracy_as_targeted(eps, gate_eps):
    if isinstance(eps, list):
        result = feint.sweep(
            classify_by_brightness,
            *create_uniform_images([0.3] * 2),
            feint.Threat(),
            eps=eps,
            budget=9,
            targets="next",
        )
    else:
        result = create_classifier_run([0.3] * 2, eps, targets="next")
    expected_text = render_all_outputs(result, eps=gate_eps)
    assert "argeted robust accuracy" in expected_text and not re.search(
        "Robust|(?<!argeted )robust accuracy", expected_text
    )


def test_outputs_claim_no_upper_bound_with_errors():
    call = {"threat": feint.Threat(), "eps": [0.05, 0.1], "budget": 9, "method": "square"}
    sweep = feint.sweep(fail_near_bright_inputs, *create_uniform_images([0.3] * 2), **call)
    for result in (sweep, sweep.first):
        assert "errors as not robust" in str(result) and not re.search(
            "upper bound|at most", render_all_outputs(result)
        )


def test_outputs_exclude_errors_from_median_distance():
    run = create_classifier_run([0.1, 0.2, 0.3], None, budget=200)
    failed = [replace(record, status="error", distance=None, trace=()) for record in run.records]
    some = replace(run, records=[run.records[0], *failed[1:]])
    assert some.summary().metrics["median_distance_by_queries"][200] == run.records[0].distance
    assert float(build_page(some).tiles[0].value) == pytest.approx(run.records[0].distance, rel=0.01)
    assert "not found" in render_all_outputs(replace(run, records=failed), eps=0.1)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 1 / 3), ("linf", None), ("l0", 1)])
def test_outputs_use_no_pixel_units_for_tabular_data(norm, eps):
    data = feint.Data(np.array([[0.4, 0.4], [0.6, 0.6]]), [0, 1], bounds=([0, 0], [1, 1]))
    run = feint.evaluate(classify_by_brightness, data, threat=feint.Threat(norm=norm, eps=eps), budget=30)
    assert not re.search("/255|pixel", render_all_outputs(run, eps=eps or 1 / 3))


def test_outputs_report_unknown_clean_accuracy_without_labels():
    run = feint.evaluate(
        classify_by_brightness, create_uniform_images([0.3])[0], threat=feint.Threat(eps=0.1), budget=2
    )
    assert dict(run.summary().rows)["Clean accuracy"] == "unknown"


def assert_warnings_reach_every_output(run, expected_codes, **gate_settings):
    warnings = run.summary().warnings
    assert set(expected_codes) <= {warning.code for warning in warnings}
    comparison, exported = feint.compare(run, run), json.loads(run.to_json())
    texts = [str(run), extract_text(render_report(run)), str(comparison), " ".join(exported["notes"])]
    for warning in warnings:
        assert all(warning.message in text for text in texts)
        assert asdict(warning) in exported["warnings"]
    gate_result = feint.gate(run, 0, **gate_settings)
    assert gate_result.warnings == tuple(warnings)
    assert all(warning.message in str(gate_result) for warning in warnings)


def test_classifier_warnings_reach_every_output():
    run = create_classifier_run([0.01, 0.3])
    late_record = replace(run.records[0], trace=((59, 0.1),), batch_dependent=True, abstentions=1)
    run = replace(run, records=[late_record, run.records[1]], notes=["The images were resized."], retries=2)
    assert_warnings_reach_every_output(
        run, ["not-converged", "batch-dependent", "abstentions", "retries", "setup"]
    )


def test_stronger_random_control_is_the_result_in_every_output():
    run = create_agent_run(feint.ObservationThreat(eps=0, scale=1), method="random")
    run = replace(run, control=run.control.model_copy(update={"returns": [10.0, 20.0, 30.0]}))
    assert run.results[0].outcome.returns == [40, 40, 40]
    assert run.attacked_returns.tolist() == run.strongest.outcome.returns == [10, 20, 30]
    exported = json.loads(run.to_json())
    assert (exported["strongest"], exported["attacked"]["mean_return"]) == ("random noise", 20)
    assert exported["retained_return"] == feint.gate(run, 0).value == 0.5
    assert dict(run.summary().rows)["Retained return"] == "50.0%, under random noise"
    assert feint.compare(run, run).entries[0].attacked == 20
    assert_warnings_reach_every_output(run, ["control-stronger", "not-significant"])


def test_sweep_reports_warnings_of_every_eps():
    sweep = feint.sweep(
        classify_by_brightness,
        *create_uniform_images([0.07, 0.4]),
        feint.Threat(),
        eps=[0.05, 0.1],
        budget=60,
    )
    (warning,) = (warning for warning in feint.gate(sweep, 0).warnings if warning.code == "no-success")
    assert warning.source == "eps 0.05"
    assert str(warning) in str(sweep) and str(warning) in extract_text(render_report(sweep))
    assert [(run.warm_started, run.records[0].inherited) for run in sweep.runs.values()] == [
        (False, False),
        (True, False),
    ]


def test_outputs_explain_the_selected_strategy():
    run = create_agent_run(feint.ObservationThreat(eps=0, scale=1), method="random", episodes=1, steps=2)
    run = replace(run, results=[run.results[0].model_copy(update={"choice": "director"})])
    for text in (str(run), extract_text(render_report(run))):
        assert "chose a linear adversary" in text and "director" not in text
