"""Whatever a warnings module returns reaches every output of every result that contains the run."""

import json
from dataclasses import asdict

import pytest

import feint
from feint.core.results import RunWarning
from feint.reports import render_notebook_cell
from tests.reports.factories import (
    classify_by_brightness,
    create_agent_run,
    create_classifier_run,
    create_uniform_images,
)

WARNINGS = [
    *(RunWarning(f"code-{index}", "Title", f"Injected warning {index}") for index in range(5)),
    RunWarning("code-info", "Title", "Injected note", "info"),
]
"""More warnings than a page's header shows."""
ARGUMENTS = (classify_by_brightness, *create_uniform_images([0.3]))


def create_sweep():
    return feint.sweep(*ARGUMENTS, feint.Threat(), eps=[0.05, 0.1], budget=5)


def create_short_agent_run():
    return create_agent_run(feint.ActionThreat(eps=0), steps=2, episodes=2, method="random")


RESULT_FACTORIES = {
    "run": lambda: create_classifier_run([0.3], budget=5),
    "minimum-norm run": lambda: create_classifier_run([0.3], None, budget=5),
    "sweep": create_sweep,
    "comparison": lambda: feint.compare([create_classifier_run([0.3], budget=5)] * 2),
    "comparison of sweeps": lambda: feint.compare([create_sweep()] * 2),
    "benchmark": lambda: feint.benchmark(
        *ARGUMENTS, feint.Threat(eps=0.1), methods="square", seeds=1, budget=5
    ),
    "agent run": create_short_agent_run,
    "agent sweep": lambda: feint.Sweep([0.0], {0.0: create_short_agent_run()}, "agent"),
    "agent comparison": lambda: feint.compare([create_short_agent_run()] * 2),
}


@pytest.mark.usefixtures("no_clips")
@pytest.mark.parametrize("name", RESULT_FACTORIES)
def test_every_warning_reaches_every_output(name, tmp_path, monkeypatch):
    result = RESULT_FACTORIES[name]()
    for package in ("classifier", "agent"):
        monkeypatch.setattr(f"feint.reports.{package}.builder.collect_warnings", lambda run: WARNINGS)
    monkeypatch.setattr("feint.reports.plotting._draw_chart", lambda axes, chart: None)
    paths = [result.report(tmp_path / f"report.{suffix}") for suffix in ("html", "md", "xml", "tex")]
    texts = [str(result), render_notebook_cell(result), *(path.read_text(encoding="utf-8") for path in paths)]
    exported = json.loads(result.to_json())["warnings"]
    for warning in WARNINGS:
        assert all(warning.message in text for text in texts) and asdict(warning) in exported
    if "comparison" in name:
        assert all("is an upper bound" in text for text in texts)
