"""The CI gate on robust accuracy and retained return."""

from dataclasses import replace

import numpy as np
import pytest

import feint
from feint.reports import render_report
from tests.reports.factories import (
    build_page,
    classify_by_brightness,
    create_agent_run,
    create_classifier_run,
    extract_text,
    fail_near_bright_inputs,
)


def test_gate_names_targeted_accuracy_and_warnings():
    run = create_classifier_run([0.3, 0.3], targets="next")
    page = build_page(run)
    assert page.tiles[0].label.startswith("Targeted") and page.header_warnings[0].code == "targeted"
    assert "accuracy" not in page.verdict
    text = str(feint.gate(run, 1, fixed_budget=True))
    assert text.startswith("Passed: targeted robust accuracy") and "\n- Targeted attack: Only" in text


def test_gate_counts_unsound_minimum_norm_search_as_not_robust():
    run = create_classifier_run([0.3, 0.3], None)
    run = replace(run, records=[replace(run.records[0], invalid_answers=1), run.records[1]])
    assert "is 50.0%, below 100%. 1 input with errors" in str(feint.gate(run, 1, eps=0.1))


def test_gate_accepts_eps_rounded_to_four_digits():
    assert feint.gate(create_classifier_run([0.3], 1 / 7, budget=5), 1, eps=0.1429, fixed_budget=True)


def test_gate_counts_errors_as_not_robust():
    assert feint.gate(create_classifier_run([0.3, 0.3]), 1, fixed_budget=True)
    run = create_classifier_run([0.3, 0.3], model=fail_near_bright_inputs, method="square")
    assert (
        feint.gate(run, 0.5).value == 0.5
        and feint.gate(run, 0.51).outcome == "failed"
        and "1 input with errors" in str(feint.gate(run, 1))
    )


def test_gate_does_not_round_failing_value_to_threshold():
    assert "66.67%, below 66.7%" in str(feint.gate(create_classifier_run([0.3, 0.3, 0.01]), 0.667))


@pytest.mark.parametrize(
    ("clean", "attacked", "retained"), [(-100, -130, 0.7), (100, -50, -0.5), (0, -1, None)]
)
def test_gate_computes_retained_return_for_any_sign(clean, attacked, retained):
    run = create_agent_run(feint.ActionThreat(eps=0), method="random", episodes=1, steps=2)
    before, after = (run.clean.model_copy(update={"returns": [value]}) for value in (clean, attacked))
    run = replace(
        run,
        clean=before,
        control=before,
        results=[run.strongest_method.model_copy(update={"outcome": after})],
    )
    verdict = feint.gate(run, 0.6)
    assert verdict.value == pytest.approx(retained) and (verdict.outcome == "failed") == (retained != 0.7)
    assert f"from {clean} to {attacked}" in extract_text(render_report(run))


@pytest.mark.parametrize(
    ("run_eps", "threshold", "eps", "expected_text"),
    [
        (0.1, 60, None, "60%"),
        (0.1, np.nan, None, "60%"),
        (None, 0.5, None, "radius"),
        (0.1, 0.5, 0.2, "nothing"),
    ],
)
def test_gate_rejects_invalid_threshold_or_eps(run_eps, threshold, eps, expected_text):
    with pytest.raises(feint.FeintError, match=expected_text):
        feint.gate(create_classifier_run([0.3], run_eps), threshold, eps=eps)


def test_gate_and_comparison_resolve_truncated_eps_on_8_bit_inputs():
    def classify(batch):  # the level 126 is exactly 2 levels from the other class
        return classify_by_brightness(batch / 255)

    data = feint.Data(np.full((2, 2, 2), 126, np.uint8), [0, 0])
    minimum_norm_run = feint.evaluate(classify, data, threat=feint.Threat(), budget=200)
    assert [record.distance for record in minimum_norm_run.records] == pytest.approx([2 / 255] * 2)
    fixed_eps_run = feint.evaluate(classify, data, threat=feint.Threat(eps=0.0078), budget=40)
    sweep = feint.sweep(classify, data, threat=feint.Threat(), eps=[0.0078, 0.0156], budget=40)
    for result in (minimum_norm_run, fixed_eps_run, sweep):
        gate_result = feint.gate(result, 0.9, eps=0.0078)
        assert gate_result.value == 0 and "at eps 2/255" in str(gate_result)
        comparison = feint.compare(result, result, eps=0.0078)
        assert (comparison.eps, comparison.entries[0].attacked) == (2 / 255, 0)
    assert feint.gate(minimum_norm_run, 0.9, eps=0.007).value == 1
