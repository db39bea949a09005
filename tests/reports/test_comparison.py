"""Paired comparisons of runs and sweeps."""

from dataclasses import replace

import pytest
from scipy import stats

import feint
from feint.core.statistics import compute_paired_proportion_interval
from feint.reports import render_report
from tests.reports.factories import (
    build_page,
    classify_by_brightness,
    create_agent_run,
    create_classifier_run,
    create_uniform_images,
    extract_text,
)

MARGINS = [0.15] * 12 + [0.4] * 3


def classify_with_shifted_boundary(batch):
    """Move the boundary to 0.42, so that eps 0.1 fools the dark inputs with a margin of 0.15."""
    return classify_by_brightness(batch + 0.08)


def test_comparison_pairs_classifiers_by_input():
    comparison = feint.compare(
        {
            "plain": create_classifier_run(MARGINS),
            "shifted": create_classifier_run(MARGINS, model=classify_with_shifted_boundary),
        }
    )
    first, second = comparison.entries
    assert (first.attacked, first.difference, second.difference) == (1, None, -6 / 15)
    assert second.difference_interval == compute_paired_proportion_interval(0, 6, 15)
    assert "Against plain, the robust accuracy is lower with shifted: -40.0 points" in extract_text(
        render_report(comparison)
    )


def test_comparison_of_equal_runs_has_nonempty_interval():
    comparison = feint.compare(create_classifier_run([0.3]), create_classifier_run([0.3], method="square"))
    assert list(comparison.runs) == ["auto", "square"] and "not significantly different" in extract_text(
        render_report(comparison)
    )
    assert comparison.entries[1].difference_interval[1] > 0.5


def test_comparison_of_minimum_norm_runs_uses_given_eps():
    runs = [
        create_classifier_run(MARGINS[-5:], None, model, budget=200)
        for model in (classify_by_brightness, classify_with_shifted_boundary)
    ]
    runs.append(runs[1])
    comparison = feint.compare(*runs, eps=0.12)
    assert [entry.attacked for entry in comparison.entries] == [run.robust_accuracy_at(0.12) for run in runs]
    assert "with run 2, run 3" in extract_text(render_report(comparison))


def test_comparison_pairs_agents_by_episode():
    threat = feint.ObservationThreat(eps=0.4, scale=1)
    noise, auto = create_agent_run(threat, method="random"), create_agent_run(threat, budget=300)
    comparison = feint.compare(noise, auto)
    expected = stats.ttest_rel(auto.attacked_returns, noise.attacked_returns).confidence_interval()
    assert comparison.entries[1].difference_interval == pytest.approx(expected)
    assert "Each attacked episode" in extract_text(render_report(comparison))
    with pytest.raises(feint.FeintError, match=r"differ in their seed \(0 and 1\)"):
        feint.compare(noise, create_agent_run(threat, method="random", seed=1))
    with pytest.raises(feint.FeintError, match="the other an agent's"):
        feint.compare(noise, create_classifier_run([0.3]))


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"margins": [0.3, 0.2]}, "inputs or labels"),
        ({"eps": 0.2}, r"eps \(0.1 and 0.2\)"),
        ({"targets": "next"}, "targets"),
        ({"model": feint.Model(classify_by_brightness, max_queries=60)}, "unfinished"),
    ],
)
def test_comparison_rejects_unpaired_runs_and_names_difference(change, expected_text):
    with pytest.raises(feint.FeintError, match=expected_text):
        feint.compare(
            create_classifier_run([0.3, 0.3]), create_classifier_run(**{"margins": [0.3, 0.3]} | change)
        )


def test_comparison_distinguishes_models_with_equal_file_names():
    first = create_classifier_run([0.3])
    second = replace(first, methods=[{"name": "square"}], identity=first.identity | {"model": {"file": "b"}})
    comparison = feint.compare(first, second)
    assert list(comparison.runs) != ["auto", "square"] and "Model" not in dict(
        build_page(comparison).threat_rows
    )


def test_comparison_of_single_episodes_has_no_interval():
    run = create_agent_run(feint.ActionThreat(eps=0), method="random", episodes=1, steps=2)
    worse = replace(run, control=run.control.model_copy(update={"returns": [1.0]}))
    assert (
        "lower with run 2: -1, with no confidence interval" in build_page(feint.compare(run, worse)).verdict
    )
    white_box_run = replace(run, results=[run.strongest_method.model_copy(update={"access": "weights"})])
    assert "weights in run 2" in str(feint.compare(run, white_box_run))


def test_comparison_notes_extra_budget_of_warm_started_run():
    sweep = feint.sweep(
        classify_by_brightness, *create_uniform_images([0.3]), feint.Threat(), eps=[0.05, 0.1], budget=60
    )
    comparison = feint.compare({"alone": create_classifier_run([0.3]), "swept": sweep.last})
    assert "swept: The run is part of a sweep" in str(comparison)
    assert "With 60 queries per input at each eps" in build_page(sweep).verdict


def test_comparison_of_sweeps_uses_shared_eps():
    plain, moved = (
        feint.sweep(model, *create_uniform_images(MARGINS[-5:]), feint.Threat(), eps=eps, budget=60)
        for model, eps in (
            (classify_by_brightness, [0.05, 0.1, 0.2]),
            (classify_with_shifted_boundary, [0.05, 0.1]),
        )
    )
    largest = feint.compare(plain, moved)
    assert (largest.eps, largest.entries[1].difference) == (0.1, -0.2)
    assert "at eps 0.1. For another radius, give eps (--eps): 0.05." in extract_text(render_report(largest))
    assert feint.compare(plain, moved, eps=0.05).entries[1].difference == 0
    assert feint.compare(moved.first, plain).eps == 0.05
    with pytest.raises(feint.FeintError, match=r"share no eps \(run 1 has 0.05, 0.1; run 2 has 0.2\)"):
        feint.compare(moved, plain.last)
