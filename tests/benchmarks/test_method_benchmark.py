"""`feint.benchmark`: its table, file formats, resumption and query limit."""

import csv
import json
import shlex
import statistics
from dataclasses import replace

import numpy as np
import pytest

import feint
from feint.classifiers.metrics import SeedStatistic
from feint.cli.main import main
from feint.reports.latex import escape_latex
from tests.classifiers.victims import LinearClassifier
from tests.reports.factories import CLASSIFIER, build_page

MODEL = LinearClassifier()
INPUTS = MODEL.inputs(12, np.uint8)
DATA = feint.Data(INPUTS, MODEL.labels(INPUTS), limit=6)
CALL = {"threat": feint.Threat(eps=6 / 255), "methods": ["auto", "square"], "seeds": 2, "budget": 60}


@pytest.fixture(scope="module")
def benchmark():
    return feint.benchmark(MODEL, DATA, **CALL, checkpoints=[10])


def get_rows(benchmark):
    return {row["method"]: row for row in json.loads(benchmark.to_json())["rows"]}


def test_table_has_statistics_of_independent_runs(benchmark):
    runs = [
        feint.evaluate(MODEL, DATA, threat=CALL["threat"], method="square", seed=seed, budget=60)
        for seed in (0, 1)
    ]
    queries = [
        [record.queries_to_success for record in run.records if record.status == "fooled"] for run in runs
    ]
    expected = {
        "success_rate_at_10": [sum(count <= 10 for count in counts) / 6 for counts in queries],
        "success_rate_at_60": [run.success_rate for run in runs],
        "mean_success_queries": list(map(statistics.mean, queries)),
        "median_success_queries": list(map(statistics.median, queries)),
        "median_success_distance": [6 / 255] * 2,
    }
    row = get_rows(benchmark)["square"]
    assert queries[0] != queries[1]
    for key, values in expected.items():
        assert (row[key], row[f"{key}_std"]) == pytest.approx(
            (statistics.mean(values), statistics.stdev(values))
        )


def test_runs_share_subset_and_skip_white_box_reference(benchmark):
    runs = [run for runs in benchmark.runs.values() for run in runs.values()]
    assert len({tuple(record.index for record in run.records) for run in runs}) == 1 and len(runs) == 4
    assert not any(run.white_box_reference.is_enabled for run in runs)


def test_minimum_norm_table_has_distances_and_both_curves():
    call = CALL | {"threat": feint.Threat(access="label", norm="l2"), "methods": ["hopskipjump"]}
    benchmark = feint.benchmark(MODEL, DATA, **call, success_eps=0.5)
    row, runs = get_rows(benchmark)["hopskipjump"], benchmark.runs["hopskipjump"].values()
    assert row["median_distance_at_60"] == pytest.approx(
        np.mean([run.metrics.median_distance for run in runs])
    )
    assert row["success_rate_at_60"] == pytest.approx(
        np.mean([1 - run.robust_accuracy_at(0.5) for run in runs])
    )
    success, distance = (chart.series[0] for chart in build_page(benchmark).charts)
    assert (success.y[-1], distance.y[-1]) == (row["success_rate_at_60"], row["median_distance_at_60"])
    pooled = np.median([record.distance for run in runs for record in run.records])
    assert replace(benchmark, given_success_eps=None).success_eps == pooled


def test_statistic_is_undefined_if_any_seed_has_no_value():
    assert (SeedStatistic((3, np.inf)).mean, SeedStatistic((3,)).std) == (None, None)
    benchmark = feint.benchmark(MODEL, DATA, **CALL | {"budget": 1, "seeds": [4]})
    assert get_rows(benchmark)["auto"]["mean_success_queries"] is None and "– marks" in str(benchmark)


def test_report_follows_extension_and_escapes_names(benchmark, tmp_path):
    renamed = replace(benchmark, runs={"=a|b_&%\n\\x": benchmark.runs["auto"]})
    markdown, latex, text = (
        renamed.report(tmp_path / f"table.{suffix}").read_text(encoding="utf-8")
        for suffix in ("md", "tex", "csv")
    )
    rate = f"{100 * get_rows(benchmark)['auto']['success_rate_at_10']:.1f}"
    assert rf"| \=a\|b\_\&% \\x | {rate} ± " in markdown
    assert rf"=a\textbar{{}}b\_\&\% \textbackslash{{}}x & {rate} $\pm$ " in latex
    assert next(csv.DictReader(text.splitlines(keepends=True)))["method"] == "'=a|b_&%\n\\x"
    assert escape_latex("[*^^5c~#$") == r"{[}{*}\textasciicircum{}\textasciicircum{}5c\textasciitilde{}\#\$"


def test_repeated_call_queries_only_new_runs(tmp_path):
    model = LinearClassifier()
    first = feint.benchmark(model, DATA, **CALL | {"seeds": 1}, out=tmp_path)
    model.batches.clear()
    extended = feint.benchmark(model, DATA, **CALL, out=tmp_path)
    new_query_count = sum(runs[1].metrics.query_count for runs in extended.runs.values())
    assert new_query_count <= len(model.rows) < new_query_count + first.runs["square"][0].metrics.query_count
    assert get_rows(feint.load_run(tmp_path)) == get_rows(extended)
    with pytest.raises(feint.FeintError, match="different threat"):
        feint.benchmark(model, DATA, **CALL | {"threat": feint.Threat(eps=0.1), "seeds": 5}, out=tmp_path)
    assert feint.load_run(tmp_path).complete


def test_runs_on_other_inputs_are_never_tabulated_together(tmp_path):
    feint.benchmark(MODEL, DATA, **CALL | {"methods": "square", "budget": 5}, out=tmp_path)
    with pytest.raises(feint.FeintError, match="different data set"):
        feint.benchmark(MODEL, replace(DATA, limit=3), **CALL | {"budget": 5}, out=tmp_path)
    assert not feint.load_run(tmp_path).metrics


def test_max_queries_limits_all_runs_together(tmp_path):
    model, call = LinearClassifier(), CALL | {"threat": feint.Threat(eps=1 / 255), "budget": 10}
    partial = feint.benchmark(feint.Model(model, max_queries=100), DATA, **call, out=tmp_path)
    assert 60 < len(model.rows) <= 100 and not partial.complete and not get_rows(partial)
    assert "unfinished, with 1 of 4 runs done" in build_page(partial).verdict
    assert feint.benchmark(feint.Model(model, max_queries=999), DATA, **call, out=tmp_path).complete


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"methods": ["auto", "sqare"]}, "no method 'sqare'"),
        ({"methods": ["auto", "sparse-rs"]}, "does not fit"),
        ({"seeds": 0}, "seeds is 0"),
        ({"seeds": []}, "seeds is empty"),
        ({"checkpoints": [61]}, "exceeds the budget"),
        ({"success_eps": 0.1}, "for minimum-norm attacks"),
    ],
)
def test_invalid_argument_is_rejected_before_any_query(change, expected_text):
    model = LinearClassifier()
    with pytest.raises(feint.FeintError, match=expected_text):
        feint.benchmark(model, DATA, **CALL | change)
    assert not model.batches


def test_command_stores_benchmark_that_resume_extends(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("feint.reports.render_report", lambda result: "")  # charts take longer than the runs
    options = shlex.split(
        "--limit 2 --eps 1/255 --budget 10 --seeds 4,7 --method square --method nes:sigma=0.5"
    )
    directory, table = str(tmp_path / "benchmark"), tmp_path / "table.tex"
    assert main(["benchmark", *CLASSIFIER[1:], *options, "--out", directory, "--report", str(table)]) == 0
    assert "nes:sigma=0.5 & " in table.read_text(encoding="utf-8")
    capsys.readouterr()
    assert main(["resume", directory, "--budget", "20", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["complete"], result["budget"], result["seeds"]) == (True, 20, [4, 7])
    assert [row["method"] for row in result["results"]] == ["square", "nes:sigma=0.5"]
