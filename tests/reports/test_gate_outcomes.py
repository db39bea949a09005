"""The gate passes only a search that ran, was not blinded and has a safe trend."""

from dataclasses import replace

import numpy as np
import pytest

import feint
from feint.agents.records import TracePoint
from feint.classifiers.white_box.records import WhiteBoxRecord, WhiteBoxReference
from tests.reports.factories import (
    classify_by_brightness,
    create_agent_run,
    create_classifier_run,
    create_uniform_images,
)

BUDGET = 200
ROBUST, FRAGILE = 0.3, 0.01
"""Margins above and below the eps of 0.1."""


def create_run(margins, budget=BUDGET, **settings):
    return create_classifier_run(margins, budget=budget, white_box=False, **settings)


@pytest.fixture(scope="module")
def run():
    """Six inputs are robust, and four are fooled at once."""
    return create_run([ROBUST] * 6 + [FRAGILE] * 4)


def replace_traces(run, traces_by_index):
    records = [replace(item, trace=traces_by_index.get(item.index, item.trace)) for item in run.records]
    return replace(run, records=records)


def test_converged_search_passes_at_its_own_value(run):
    assert feint.gate(run, 0.6).outcome == "passed" and feint.gate(run, 0.6)
    assert feint.gate(run, 0.61).outcome == "failed" and not feint.gate(run, 0.61)


@pytest.mark.parametrize("access", ["scores", "label"])
def test_robust_model_passes_without_any_success(access):
    data = create_uniform_images([ROBUST] * 2)
    threat = feint.Threat(access=access, eps=0.1)
    assert feint.gate(feint.evaluate(classify_by_brightness, *data, threat, budget=500, white_box=False), 1)


@pytest.mark.parametrize(("budget", "fixed_outcome"), [(1, "inconclusive"), (4, "passed")])
def test_short_search_is_inconclusive_unless_the_budget_is_fixed(budget, fixed_outcome):
    run = create_run([ROBUST] * 2, budget)
    result = feint.gate(run, 0.5)
    assert (result.outcome, result.suggested_budget, bool(result)) == ("inconclusive", BUDGET, False)
    assert "--budget 200" in str(result) and "not-converged" in [item.code for item in result.warnings]
    assert feint.gate(run, 0.5, fixed_budget=True).outcome == fixed_outcome


@pytest.mark.parametrize(
    ("traces_by_index", "lower_estimate"),
    [
        ({6: ((150, 0.1),)}, 0.4),  # one success in the last doubling
        ({6: ((70, 0.1),)}, 0.5),  # one in the doubling before
        ({0: ((2, 0.4), (190, 0.2))}, 0.5),  # a distance that halves
    ],
)
def test_trend_is_extrapolated_over_two_doublings(run, traces_by_index, lower_estimate):
    run = replace_traces(run, traces_by_index)
    result = feint.gate(run, lower_estimate + 0.01)
    assert (result.outcome, result.value, result.suggested_budget) == ("inconclusive", 0.6, 4 * BUDGET)
    assert f"may be as low as {lower_estimate:.1%}" in str(result)
    assert feint.gate(run, lower_estimate) and feint.gate(run, 0.6, fixed_budget=True)


def test_initial_line_search_is_no_trend(run):
    assert feint.gate(replace_traces(run, {0: ((99, 0.9), (110, 0.2)), 1: ((190, 0.9), (199, 0.2))}), 0.6)


def test_short_stochastic_search_passes_once_resumed_with_the_suggested_budget(tmp_path):
    rng = np.random.default_rng(0)
    model = feint.Model(lambda batch: classify_by_brightness(batch + rng.normal(0, 0.05, batch.shape)))
    run = create_run([ROBUST] * 3, 30, model=model, out=tmp_path)
    assert min(record.queries for record in run.records) < 30  # a reserved repeat was not used
    run = create_run([ROBUST] * 3, feint.gate(run, 0.9).suggested_budget, model=model, out=tmp_path)
    assert min(record.queries for record in run.records) > 150 and feint.gate(run, 0.9)


def test_minimum_norm_trend_depends_on_the_radius():
    run = create_run([ROBUST], eps=None)
    run = replace(run, records=[replace(run.records[0], distance=0.3, trace=((2, 0.6), (190, 0.3)))])
    outcomes = [feint.gate(run, 1, eps=eps).outcome for eps in (0.05, 0.1, 0.3)]
    assert outcomes == ["passed", "inconclusive", "failed"]


def test_sweep_is_inconclusive_at_a_small_budget():
    data = create_uniform_images([ROBUST] * 2)
    sweep = feint.sweep(classify_by_brightness, *data, feint.Threat(), eps=[0.05, 0.1], budget=4)
    assert feint.gate(sweep, 1).outcome == "inconclusive" and feint.gate(sweep, 1, fixed_budget=True)


def test_tied_scores_blind_a_named_method_but_not_auto():
    def classify(batch):
        return np.eye(2)[classify_by_brightness(batch).argmax(1)]

    result = feint.gate(create_run([ROBUST] * 2, model=classify, method="square"), 0.5, fixed_budget=True)
    assert (result.outcome, result.suggested_budget) == ("inconclusive", None) and "tied" in result.reason
    assert feint.gate(create_run([ROBUST] * 2, 500, model=classify), 0.5)


def test_mass_abstention_is_inconclusive():
    def classify(batch):  # class 2 for every perturbed input
        is_perturbed = np.ptp(batch.reshape(len(batch), -1), axis=1) > 0
        return np.column_stack([classify_by_brightness(batch), np.where(is_perturbed, 9, -9)])

    run = create_run([ROBUST] * 2, model=feint.Model(classify, abstain=2), method="square")
    result = feint.gate(run, 0.5, fixed_budget=True)
    assert (result.outcome, result.value) == ("inconclusive", 1) and "abstained on many" in result.reason


def test_predicted_labels_are_inconclusive(run):
    run = replace(run, labelled=False)
    assert [feint.gate(run, value).outcome for value in (0.1, 0.7)] == ["inconclusive", "failed"]


def test_named_method_that_stops_early_is_inconclusive(run):
    records = [replace(record, queries=5) for record in run.records]
    assert feint.gate(replace(run, records=records), 0.6)  # auto has exhausted the candidates
    result = feint.gate(replace(run, records=records, methods=[{"name": "nes"}]), 0.6)
    assert (result.outcome, result.suggested_budget) == ("inconclusive", None)


def test_unfinished_run_is_inconclusive(run):
    assert feint.gate(replace(run, records=run.records[:5]), 0).outcome == "inconclusive"


def add_reference(run, fooled_indices, stage_count=2):
    records = {
        index: WhiteBoxRecord(
            index=index, status="fooled" if index in fooled_indices else "held", stage_count=stage_count
        )
        for index in range(run.size)
    }
    return replace(run, white_box_reference=WhiteBoxReference(records, failure=None, stage_count=2))


def test_white_box_gate_judges_the_other_figure(run):
    run = add_reference(run, range(3, 10))
    assert feint.gate(run, fail_under_white_box=0.3).passed
    result = feint.gate(run, 0.6, fail_under_white_box=0.31)
    assert [check.outcome for check in result.checks] == ["passed", "failed"]
    assert (result.outcome, result.value) == ("failed", 0.3) and str(result).startswith("Failed: white-box")


def test_white_box_gate_is_inconclusive_without_a_sound_reference(run):
    for unsound_run, expected_text in (
        (run, "turned off"),
        (add_reference(run, []), "masked"),
        (add_reference(run, range(6, 10), stage_count=1), "--white-box-seconds"),
        (add_reference(create_run([ROBUST] * 2, 4), []), "--budget 200"),
    ):
        result = feint.gate(unsound_run, fail_under_white_box=0.1)
        assert result.outcome == "inconclusive" and expected_text in result.reason
    assert feint.gate(run, fail_under_white_box=0.7).outcome == "failed"


@pytest.fixture(scope="module")
def agent_run():
    """A return of 5, which no attack lowers. The minimum budget is 500."""
    return create_agent_run(feint.ActionThreat(eps=0), steps=5, episodes=2, budget=500)


def test_agent_gate_needs_a_search(agent_run):
    assert feint.gate(agent_run, 1)
    for settings, suggested_budget, fixed_outcome in (
        ({"budget": 0}, 500, "inconclusive"),
        ({"budget": 20}, 500, "passed"),
        ({"method": "random"}, None, "inconclusive"),
    ):
        run = create_agent_run(agent_run.threat, steps=5, episodes=2, **settings)
        result = feint.gate(run, 0.5)
        assert (result.outcome, result.suggested_budget) == ("inconclusive", suggested_budget)
        assert feint.gate(run, 0.5, fixed_budget=True).outcome == fixed_outcome


def test_agent_trend_is_extrapolated_over_two_doublings(agent_run):
    trace = [TracePoint(steps=100, queries=0, cost=5), TracePoint(steps=500, queries=0, cost=4.5)]
    search = agent_run.results[0].search.model_copy(update={"steps": 500, "trace": trace})
    run = replace(agent_run, results=[agent_run.results[0].model_copy(update={"search": search})])
    assert feint.gate(run, 0.8) and feint.gate(run, 0.81).suggested_budget == 2000


def test_regression_gate_judges_the_difference(run):
    records = [replace(run.records[0], status="fooled", distance=0.1, trace=((2, 0.1),)), *run.records[1:]]
    comparison = feint.compare({"old": run, "new": replace(run, records=records)})
    assert feint.gate(comparison, -0.1).value == pytest.approx(-0.1) and feint.gate(comparison, -0.1)
    assert feint.gate(comparison, -0.09).outcome == "failed"


def test_regression_gate_is_inconclusive_for_a_weaker_search(run):
    rising_run = replace_traces(run, {6: ((150, 0.1),)})
    assert feint.gate(feint.compare(rising_run, rising_run), 0)
    longer_run = replace(run, budget=300, records=[replace(item, budget=300) for item in run.records])
    for baseline, candidate in (
        (run, rising_run),
        (longer_run, run),
        (run, replace(run, methods=[{"name": "square"}])),
    ):
        assert feint.gate(feint.compare(baseline, candidate), -0.05).outcome == "inconclusive"


def test_agent_regression_is_a_fraction_of_the_baseline_clean_return(agent_run):
    outcome = agent_run.results[0].outcome.model_copy(update={"returns": [4, 4]})
    worse_run = replace(agent_run, results=[agent_run.results[0].model_copy(update={"outcome": outcome})])
    comparison = feint.compare(agent_run, worse_run)
    assert feint.gate(comparison, -0.2) and feint.gate(comparison, -0.19).outcome == "failed"
