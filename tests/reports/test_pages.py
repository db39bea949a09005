"""The content of HTML reports."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

import feint
from feint.classifiers.storage import get_record_key
from feint.cli.main import main
from feint.core.formatting import format_percent
from feint.core.storage import read_store, write_store
from feint.reports import build_rows, render_report
from feint.reports.html import Command, Gallery
from tests.reports.factories import (
    AGENT,
    CLASSIFIER,
    build_page,
    classify_by_brightness,
    create_agent_run,
    create_classifier_run,
    extract_text,
)


def find_block(run, block_type):
    return next(block for block in build_page(run).blocks if isinstance(block, block_type))


def test_verdict_curve_and_gallery_match_records():
    run = create_classifier_run([0.01, 0.3, 0.05, 0.3, -0.2], names=["dark", "light"])
    page = build_page(run)
    assert page.verdict.endswith("by up to 0.1 cuts accuracy from 80.0% to 40.0%.")
    assert page.tiles[0].detail == "2 of 5; 95% confidence interval 5.3% to 85.3%"
    assert page.charts[0].series[0].y[-1] == run.success_rate == 0.5
    shown = [
        (example.name, example.true_class, example.adversarial_class)
        for example in find_block(run, Gallery).examples
    ]
    assert shown == [("input 0", "dark", "light"), ("input 2", "dark", "light")]


@pytest.mark.parametrize(
    ("margins", "settings", "expected_text"),
    [
        ([0.3, 0.3], {}, "fooled the model on no input"),
        ([0.01, 0.01], {}, "from 100.0% to 0.0%"),
        ([0.01], {}, "0 of 1; 95% confidence interval 0.0% to 97.5%"),
        ([0.3], {"eps": 0}, "fooled the model on no input"),
        ([-0.1], {}, "nothing to attack"),
        ([-0.1], {"eps": None}, "nothing to attack"),
        ([0.1], {"eps": None, "budget": 200}, "half of the attacked inputs within"),
        ([0.1, 0.2], {"eps": None, "budget": 1}, "on 0 of 2 inputs"),
        ([0.01, 0.3], {"targets": "next"}, "reaches the target class on 50.0%"),
        ([0.3], {"model": lambda x: np.full((len(x), 2), np.nan)}, "1 input ended in an error"),
    ],
)
def test_page_describes_edge_case_runs(margins, settings, expected_text):
    assert expected_text in extract_text(render_report(create_classifier_run(margins, **settings)))


def test_verdict_claims_no_accuracy_without_labels():
    page = build_page(replace(create_classifier_run([0.01, 0.3]), labelled=False))
    assert page.verdict.endswith("changes the model's prediction on 50.0% of the inputs.")


def test_page_excludes_errors_from_bound_and_median():
    def add_error_record(run):
        first, second = run.records
        second = replace(second, status="error", distance=None, trace=(), reason="no answer")
        return replace(run, records=[first, second, replace(first, index=2)], size=3)

    assert (
        build_page(add_error_record(create_classifier_run([0.3, 0.3]))).tiles[0].label
        == "Robust accuracy, errors as not robust"
    )
    text = extract_text(render_report(add_error_record(create_classifier_run([0.1, 0.1], None, budget=200))))
    assert "1 with errors are excluded" in text and "not found" not in text


def test_percent_near_0_or_100_is_not_rounded_to_it():
    assert [format_percent(fraction) for fraction in (1e-6, 1 - 1e-6, 1)] == ["0.01%", "99.99%", "100.0%"]


def test_accuracy_curve_equals_robust_accuracy_at():
    run = create_classifier_run(np.linspace(-0.02, 0.3, 9), eps=None)
    (series,) = build_page(run).charts[0].series
    assert list(series.y) == [run.robust_accuracy_at(levels / 255) for levels in series.x]


def test_page_warns_of_late_successes_stochastic_outputs_and_ties():
    run = create_classifier_run([0.01, 0.3], budget=200)
    early, held = (replace(record, flat=False) for record in run.records)
    assert not build_page(replace(run, records=[early, held])).header_warnings
    late = replace(early, trace=((199, 0.1),), random=True, flat=True)
    page = build_page(replace(run, records=[late, held], retries=2))
    assert [warning.title for warning in page.header_warnings] == [
        "Budget",
        "Stochastic model",
        "Tied scores",
    ]
    assert "Retried 2 requests" in extract_text(render_report(replace(run, retries=2)))


def test_page_has_no_tiles_without_valid_metrics():
    stopped = create_classifier_run([0.3] * 6, model=feint.Model(classify_by_brightness, max_queries=130))
    sound = create_classifier_run([0.3] * 40, budget=2)
    wrong = [replace(r, predicted=1 - r.label, status="misclassified") for r in sound.records]
    for run, expected_text in (
        (replace(stopped, capped=False), "unfinished"),
        (replace(sound, records=wrong), "class order"),
    ):
        assert not build_page(run).tiles and expected_text in extract_text(render_report(run))
        assert not feint.gate(run, 0) and expected_text in str(feint.gate(run, 0))
    assert "for 2 of its 6 inputs" in build_page(stopped).verdict and not feint.gate(stopped, 0)


def test_gallery_lists_changed_features_of_tabular_example():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"age": [20.0, 49.0, 80.0], "debt": [1.0, 2.0, 3.0]})
    data = feint.Data(frame, [0, 0, 1], frozen=["debt"])

    def classify_by_age(rows):
        return np.outer(np.asarray(rows)[:, 0] - 50, [-1, 1])

    run = feint.evaluate(classify_by_age, data, threat=feint.Threat(eps=0.1), budget=30)
    assert "each feature that is not frozen" in build_page(run).verdict
    (example,) = find_block(run, Gallery).examples
    ((name, before, after),) = example.changes.rows
    assert (name, before) == ("age", "49") and 50 < float(after) <= 55


def test_gallery_shows_only_example_if_original_is_not_stored(tmp_path):
    create_classifier_run([0.01], out=tmp_path / "new")
    with read_store(tmp_path / "new") as new, write_store(tmp_path / "old", new.kind, new.identity) as old:
        old.put("plan", {k: v for k, v in new["plan"].items() if k not in ("model", "notes", "max_queries")})
        old.put(
            get_record_key(0),
            new[get_record_key(0)],
            {"adversarial": new.get_array(get_record_key(0), "adversarial")},
        )
    (example,) = find_block(feint.load_run(tmp_path / "old"), Gallery).examples
    assert [image.caption for image in example.images] == ["adversarial"]


def test_page_size_is_bounded_for_10000_inputs():
    run = create_classifier_run([0.1], eps=None)
    records = [
        replace(
            run.records[0],
            index=n,
            label=n % 1000,
            predicted=n % 1000,
            distance=distance,
            trace=((5, distance),),
        )
        for n, distance in enumerate(np.linspace(0.01, 0.5, 10_000).tolist())
    ]
    page = render_report(replace(run, records=records, size=len(records)))
    assert len(page) < 200_000 and "of 1,000 classes" in page


@pytest.mark.parametrize(
    ("threat", "settings", "expected_text"),
    [
        (
            feint.ObservationThreat(eps=0, scale=1),
            {"episodes": 1},
            "One episode gives no confidence interval",
        ),
        (feint.ObservationThreat(eps=1, scale=1), {}, "ended early, at step"),
        (feint.DynamicsThreat(eps=0.1, parameters="mass"), {"method": "random"}, "may change mass by"),
        (feint.ActionThreat(eps=0.9), {}, "replace the action on 90% of the steps"),
        (feint.DynamicsThreat(eps=0.5, goal=[0.1, None, None, None], horizon=9), {}, "mass/pole"),
    ],
)
def test_agent_page_describes_each_threat_model(threat, settings, expected_text):
    assert expected_text in extract_text(render_report(create_agent_run(threat, **settings)))


def test_minimum_eps_is_validated_on_held_out_episodes_and_comparable():
    run = create_agent_run(feint.ObservationThreat(scale=1), budget=1500, steps=30)
    assert "Return against eps" in extract_text(render_report(run))
    result, eps = run.strongest_method, run.least_eps
    trials = [trial.model_copy(update={"eps": 2 * trial.eps}) for trial in result.search.radii]
    changes = {
        "eps": 2 * eps,
        "search": result.search.model_copy(update={"radii": trials}),
        "outcome": run.clean,
    }
    robust_run = replace(run, results=[result.model_copy(update=changes)], control=run.clean)
    assert "Minimum eps" in [warning.title for warning in build_page(robust_run).header_warnings]
    comparison = feint.compare({"plain": run, "tough": robust_run})
    assert (comparison.entries[1].difference, comparison.entries[1].difference_interval) == (eps, None)
    assert "the minimum eps is higher with tough" in extract_text(render_report(comparison))


def test_agent_page_shows_small_loss_and_truncated_clip():
    run = create_agent_run(feint.ActionThreat(eps=0), method="random", episodes=1)
    clips = {"clean": np.zeros((11, 4, 4, 3), np.uint8), "attacked": np.zeros((6, 4, 4, 3), np.uint8)}
    run = replace(
        run, control=run.control.model_copy(update={"returns": [39.99]}), clips=clips, clip_stride=2
    )
    text = extract_text(render_report(run))
    assert "from 40 to 39.99" in text and "cut after about 20 of its 40 steps" in text
    assert "cut after" not in extract_text(render_report(replace(run, clip_stride=4)))


def test_agent_page_and_gate_use_control_if_stronger():
    run = create_agent_run(feint.ObservationThreat(eps=0, scale=1), method="random")
    run = replace(run, control=run.control.model_copy(update={"returns": [10.0, 20.0, 30.0]}))
    assert build_page(run).verdict.endswith("from 40 to 20, which is not statistically significant.")
    assert feint.gate(run, 0.5).value == 0.5
    unfinished = replace(run, results=[])
    assert "unfinished" in extract_text(render_report(unfinished)) and not feint.gate(unfinished, 0)


@pytest.mark.parametrize(
    ("base", "options"),
    [
        (CLASSIFIER, "--eps 0.1 --limit 3 --budget 9 --seed 2 --targets next --method square:p=0.3 --std 1"),
        (CLASSIFIER, "--norm l2 --access label --limit 2 --budget 9 --deterministic --batch-size 2"),
        (CLASSIFIER, '--eps 8/255,0.1 --limit 2 --budget 9 --class-names "a b,$c,\';d,e,f,g,h,i,j,k"'),
        (AGENT, "--eps 0.1 --scale 1,2,0,1 --method random --env-arg sutton_barto_reward=true --no-atari"),
        (AGENT, "--eps 10% --method env-rand-bb --parameters mass,force --goal _,_,0.2,_ --horizon 5"),
    ],
)
def test_reproduction_command_recreates_run(base, options, tmp_path, no_clips):
    assert main([*base, *shlex.split(options), "--out", str(tmp_path / "first")]) == 0
    first = feint.load_run(tmp_path / "first")
    command = find_block(first, Command)
    assert main([*shlex.split(command.text)[1:], "--out", str(tmp_path / "second")]) == 0
    second = feint.load_run(tmp_path / "second")
    assert build_rows(first) == build_rows(second)
    assert find_block(second, Command) == command and not command.caption


def test_reproduction_command_has_served_and_tabular_options():
    run = create_classifier_run([0.3])
    served = feint.Served("http://localhost/v2/models/m", shape=(1, 4), binary=False, rate=None)
    inputs = {"source": "my rows.csv", "labels": "kind", "bounds": {"age": [18, 90]}, "class_names": ["a,b"]}
    call = {
        "model": {"source": served.to_stored_settings(), "layout": "chw"},
        "inputs": inputs,
        "targets": None,
    }
    command = find_block(replace(run, call=call), Command)
    assert command.text.startswith("feint classifier http://localhost/v2/models/m 'my rows.csv' ")
    for options in ("--input-shape 1,4 --no-binary", "--rate 0", "--labels kind --bounds age=18:90", "chw"):
        assert options in command.text
    assert command.text.endswith("--class-names CLASS_NAMES") and "CLASS_NAMES" in command.caption
