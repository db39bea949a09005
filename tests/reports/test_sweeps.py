"""Sweeps over several eps values."""

import json
from dataclasses import replace

import numpy as np
import pytest

import feint
from feint.agents import Environment
from feint.classifiers.engine.resume import CLEAN_REPLAY_COUNT
from feint.cli.main import main
from feint.demo.agent import POLICY
from feint.reports import build_rows, render_report
from tests.agents.toys import ImageEnv
from tests.reports.factories import (
    AGENT,
    CLASSIFIER,
    classify_by_brightness,
    create_uniform_images,
    extract_text,
)

MARGINS = [0.01, 0.07, 0.15, 0.4, -0.1]


class RecordingModel:
    def __init__(self):
        self.rows = []

    def __call__(self, batch):
        self.rows += list(batch.copy())
        return classify_by_brightness(batch)


def run_sweep(model=classify_by_brightness, eps=(0.2, 0.05, 0.1), **settings):
    return feint.sweep(model, *create_uniform_images(MARGINS), feint.Threat(), eps=eps, budget=60, **settings)


def test_sweep_reuses_success_at_larger_eps_without_queries():
    result = run_sweep(model := RecordingModel())
    assert {eps: run.robust_accuracy for eps, run in result.runs.items()} == {0.05: 0.6, 0.1: 0.4, 0.2: 0.2}
    first, last = result.runs[0.05].records[0], result.runs[0.2].records[0]
    assert np.array_equal(first.adversarial, last.adversarial) and first.distance == last.distance <= 0.05
    query_count = int(dict(result.summary().rows)["Total cost"].split()[0])
    assert (
        0 <= len(model.rows) - query_count <= 2 * CLEAN_REPLAY_COUNT
    )  # a callable is identified again at each eps
    assert last.queries == first.queries and last.inherited and not first.inherited
    assert not feint.gate(result, 0.3) and feint.gate(result, 0.3, eps=0.1, fixed_budget=True)


def test_sweep_shares_query_limit_and_resumes(tmp_path):
    model = RecordingModel()
    for _ in range(2):
        stopped = run_sweep(feint.Model(model, max_queries=260), out=tmp_path)
        assert len(model.rows) <= 260 and not stopped.complete and stopped.runs[0.05].complete
    assert "unfinished" in extract_text(render_report(feint.load_run(tmp_path))) and not feint.gate(
        stopped, 0, eps=0.05
    )
    assert stopped.runs[0.1].sample is None  # it inherited the easiest inputs
    assert build_rows(run_sweep(model, out=tmp_path)) == build_rows(run_sweep())


def test_sweep_interrupt_names_only_sweep_directory(tmp_path):
    def interrupt_at_second_eps(batch):
        if np.ptp(batch.reshape(len(batch), -1), axis=1).max() > 0.15:  # beyond the first radius
            raise KeyboardInterrupt
        return classify_by_brightness(batch)

    with pytest.raises(KeyboardInterrupt) as caught:
        run_sweep(interrupt_at_second_eps, out=tmp_path, method="square")
    (note,) = caught.value.__notes__
    assert f"feint resume {tmp_path}`" in note and list(feint.load_run(tmp_path).finished) == [0.05]


def test_sweep_error_at_first_eps_keeps_records_and_names_directory(tmp_path):
    def fail_on_perturbation(batch):
        if np.ptp(batch.reshape(len(batch), -1), axis=1).any():
            raise feint.FeintError("the server is down")
        return classify_by_brightness(batch)

    with pytest.raises(feint.FeintError) as caught:
        run_sweep(fail_on_perturbation, out=tmp_path / "sweep")
    (note,) = caught.value.__notes__
    assert f"--out {tmp_path / 'sweep'}`" in note and feint.load_run(tmp_path / "sweep").first.records
    with pytest.raises(feint.FeintError) as caught:
        run_sweep(fail_on_perturbation)
    assert not caught.value.__notes__


def test_sweep_resumed_with_larger_budget_equals_direct_sweep(tmp_path):
    arguments = [*CLASSIFIER, "--eps", "8/255,16/255", "--limit", "8"]
    assert main([*arguments, "--budget", "20", "--out", str(tmp_path / "short")]) == 0
    assert main(["resume", str(tmp_path / "short"), "--budget", "120"]) == 0
    assert main([*arguments, "--budget", "120", "--out", str(tmp_path / "long")]) == 0
    assert build_rows(feint.load_run(tmp_path / "short")) == build_rows(feint.load_run(tmp_path / "long"))


def test_agent_sweep_counts_attack_from_smaller_eps(no_clips):
    env, threat = Environment("CartPole-v1", max_steps=40), feint.ObservationThreat(scale=1)
    result = feint.sweep_agent(POLICY, env, threat, eps=[0, 1], episodes=2, budget=300)
    harmless, harmful = result.runs.values()
    assert harmless.clean == harmful.clean  # including `seconds`, so they were rolled out once
    first = harmless.strongest_method.model_copy(update={"outcome": harmful.strongest_method.outcome})
    second = harmful.strongest_method.model_copy(update={"outcome": harmless.clean})
    runs = {
        0: replace(harmless, results=[first]),
        1: replace(harmful, results=[second], control=harmless.clean),
    }
    swapped = replace(result, runs=runs)
    small, large = json.loads(swapped.summary().to_json())["results"]
    assert small["mean"] == large["mean"] < 40 and large["found_at"] == 0
    assert not feint.gate(swapped, 0.99) and "Larger eps" in extract_text(render_report(swapped))
    comparison = feint.compare(swapped, result)
    assert (comparison.eps, comparison.entries[0].attacked) == (1, large["mean"])
    assert "strongest attack was at eps 0," in extract_text(render_report(comparison))


def test_agent_sweep_resumes_with_larger_budget(tmp_path, no_clips):
    assert (
        main([*AGENT, "--eps", "1%,90%", "--threat", "actions", "--max-steps", "25", "--out", str(tmp_path)])
        == 0
    )
    assert main(["resume", str(tmp_path), "--budget", "400", "--fail-under", "99%"]) == 3
    assert [run.budget for run in feint.load_run(tmp_path).runs.values()] == [400, 400]


@pytest.mark.parametrize(
    ("eps", "expected_text"), [([], "list of radii"), (0.1, "list of radii"), ([0.1, 8], "8/255")]
)
def test_sweep_rejects_invalid_eps_before_any_query(eps, expected_text):
    with pytest.raises(feint.FeintError, match=expected_text):
        run_sweep(model := RecordingModel(), eps)
    assert not model.rows


def test_sweep_rejects_other_eps_values_in_same_directory(tmp_path):
    run_sweep(eps=[0.05, 0.1], out=tmp_path)
    with pytest.raises(feint.FeintError, match="different list of radii"):
        run_sweep(eps=[0.05, 0.2], out=tmp_path)


def test_agent_sweep_resolves_truncated_eps_on_8_bit_observations():
    def score_first_pixels(frames):
        return frames[:, 0, 0, :3].astype(float)

    eps_values = [0.0039, 0.0078, 2 / 255]
    threat = feint.ObservationThreat()
    sweep = feint.sweep_agent(
        score_first_pixels, ImageEnv, threat, eps=eps_values, method="random", episodes=1
    )
    assert sweep.eps == [run.threat.eps for run in sweep.finished.values()] == [1 / 255, 2 / 255]
    for result in (sweep, sweep.last):
        assert feint.compare(result, result, eps=0.0078).eps == 2 / 255
        assert feint.gate(result, 0, eps=0.0078) == feint.gate(result, 0)
