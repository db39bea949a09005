"""Runs in every stored format load completely, produce a report and resume."""

import shutil
from pathlib import Path

import pytest

import feint
from tests.stored_runs import factories

STORED_RUN_PATHS = sorted(Path(factories.__file__).parent.glob("format-*/*"))


@pytest.fixture(params=STORED_RUN_PATHS, ids=lambda path: f"{path.parent.name} {path.name}")
def directory(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


def test_stored_run_loads_and_reports(directory):
    run = feint.load_run(directory)
    assert run.complete and "95%" in run.report(directory / "report.html").read_text(encoding="utf-8")
    if directory.name == "agent":
        assert (run.clean_returns.tolist(), run.attacked_returns.tolist()) == ([30, 30], [18, 20])
        return
    if directory.name == "sweep":
        inherited_count, run = run.first.counts["fooled"], run.runs[8 / 255]
        assert run.warm_started and sum(record.inherited for record in run.records) == inherited_count
    assert run.counts == {"fooled": 4, "held": 2}
    for record in (record for record in run.records if record.status == "fooled"):
        assert factories.model(record.adversarial[None]).argmax() == record.fooled_as != record.label


def test_stored_run_resumes_with_larger_budget(directory):
    before = feint.load_run(directory).summary().metrics
    run = factories.RUN_FACTORIES[directory.name](directory, budget=400)
    assert run.complete and run.summary().metrics != before
    assert feint.load_run(directory).summary() == run.summary()
