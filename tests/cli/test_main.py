"""The command-line interface, in process and as a subprocess."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import version

import numpy as np
import pytest

import feint
from feint.cli.main import main
from feint.core.storage import read_store, write_store
from feint.demo.classifier import IMAGES, MODEL
from tests.classifiers.victims import get_reproducible_fields
from tests.reports.factories import AGENT, CLASSIFIER


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_json_command(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_each_run_is_stored_in_a_new_directory(capsys, tmp_path):
    arguments = [*CLASSIFIER, "--eps", "8/255", "--limit", "10", "--budget", "50"]
    first, second = run_json_command(capsys, *arguments), run_json_command(capsys, *arguments)
    assert first == second and (first["n"], first["threat"]["eps"]) == (10, 8 / 255)
    run_directories = list((tmp_path / "runs").iterdir())
    assert len(run_directories) == 2
    assert feint.load_run(run_directories[0]).robust_accuracy == first["robust_accuracy"]
    assert len(list(run_directories[0].glob("adversarial/*.png"))) == first["counts"]["fooled"] > 0


def test_resume_with_a_larger_budget_matches_a_longer_run(capsys):
    arguments = [*CLASSIFIER, "--eps=8/255", "--limit=10", "--method=square:p=0.3", "--targets=next"]
    run_json_command(capsys, *arguments, "--budget", "20", "--out", "short")
    assert run_json_command(capsys, "resume", "short", "--budget", "200") == run_json_command(
        capsys, *arguments, "--budget", "200"
    )


def test_empty_class_list_is_rejected(capsys, tmp_path):
    (tmp_path / "names.txt").write_text("\n")
    assert main([*CLASSIFIER, "--class-names", "names.txt"]) == 1 and "is empty" in capsys.readouterr().err


def test_targets_are_read_from_a_file(capsys, tmp_path):
    targets = (np.load(IMAGES)["labels"] + 3) % 10
    np.savetxt("targets.txt", targets, fmt="%d")
    run_json_command(
        capsys, *CLASSIFIER, "--targets", "targets.txt", "--limit", "4", "--budget", "3", "--out", "run"
    )
    assert all(record.target == targets[record.index] for record in feint.load_run("run").records)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*CLASSIFIER, "--eps", "8"], "write 8/255"),
        ([*CLASSIFIER, "--eps", "lots"], "'lots' is not a number"),
        ([*CLASSIFIER, "--method", "squre"], "there is no method 'squre'"),
        ([*CLASSIFIER, "--budget", "0"], "budget is 0"),
        ([*CLASSIFIER, "--mean", "0.5,0.5,0.5"], "one per channel (1)"),
        ([*CLASSIFIER, "--esp", "0.1"], "--esp"),
        (["classifier", "lost.onnx", str(IMAGES)], "no model file"),
        (["classifier", str(MODEL), "lost"], "no data at lost"),
        ([*CLASSIFIER, "--eps", "0,05"], "decimal comma"),
        ([*CLASSIFIER, "--eps", "4/255,8"], "write 8/255"),
        ([*CLASSIFIER, "--eps", "0.1", "--fail-under", "60"], "write 0.6 or 60%"),
        ([*CLASSIFIER, "--fail-under", "60%"], "needs a radius"),
        (["resume", "."], "holds no run"),
        (["report", "."], "holds no run"),
        (["compare", "."], "at least two"),
        (["export", "."], "nothing to write"),
        (["methods", "squre"], "no method 'squre'"),
    ],
)
def test_errors_print_one_line_and_exit_nonzero(arguments, message, capsys, tmp_path):
    assert main(arguments) != 0
    output = capsys.readouterr()
    assert not output.out and output.err.count("\n") == 1 and message in output.err
    assert not list(tmp_path.iterdir())


def raise_error(batch):
    raise RuntimeError("broken")


FAILING_COMMAND = ["classifier", "tests.cli.test_main:raise_error", str(IMAGES), "--limit", "2"]


@pytest.mark.parametrize("eps", ["0.1", "0.1,0.2"])
@pytest.mark.parametrize(
    "arguments",
    [
        ["classifier", "lost.onnx", str(IMAGES)],
        [*CLASSIFIER, "--limit", "2", "--max-queries", "9"],
        FAILING_COMMAND,
        [*FAILING_COMMAND, "--out", "new/run"],
    ],
)
def test_failed_command_without_results_leaves_no_directory(arguments, eps, capsys, tmp_path):
    assert main([*arguments, "--eps", eps]) == 1
    assert not list(tmp_path.iterdir()) and "stored" not in capsys.readouterr().err


def test_failed_clean_rollout_leaves_no_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("feint.agents.evaluate.roll_out_clean", lambda *_: 1 / 0)
    assert main([*AGENT, "--eps", "0.1"]) == 1
    assert not list(tmp_path.iterdir())


def test_failed_command_removes_only_files_that_it_created(tmp_path):
    (tmp_path / "existing").mkdir()
    (tmp_path / "existing/.gitkeep").touch()
    with write_store("started", "classifier", {}):
        pass
    before = sorted(tmp_path.rglob("*"))
    assert main([*FAILING_COMMAND, "--out", "existing"]) == main([*FAILING_COMMAND, "--out", "started"]) == 1
    assert sorted(tmp_path.rglob("*")) == before


def test_failed_command_keeps_the_query_count_under_max_queries():
    assert main([*FAILING_COMMAND, "--budget", "5", "--max-queries", "50", "--out", "run"]) == 1
    with read_store("run") as store:
        assert store["traffic"]["queries"] == 2


def test_failed_gate_exits_with_status_3_and_valid_json(capsys, tmp_path):
    arguments = [*CLASSIFIER, "--eps", "8/255", "--limit", "10", "--budget", "50", "--out", "run", "--json"]
    assert main([*arguments, "--fail-under", "100%"]) == 3
    output = capsys.readouterr()
    robust_accuracy = json.loads(output.out)["robust_accuracy"]
    assert "Failed: robust accuracy" in output.err and (tmp_path / "run/report.html").is_file()
    gate_options = ["--fail-under", str(robust_accuracy), "--fixed-budget"]
    assert main(["report", "run", *gate_options, "--out", "page.html"]) == 0
    assert (tmp_path / "page.html").read_bytes() == (tmp_path / "run/report.html").read_bytes()


def test_report_failure_warns_and_keeps_the_result(capsys, monkeypatch):
    monkeypatch.setattr("feint.reports.render_report", lambda run: 1 / 0)
    assert main([*CLASSIFIER, "--eps", "0.1", "--limit", "2", "--budget", "5", "--out", "run", "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["n"] == 2 and "Try `feint report run`" in output.err


def test_compare_and_export_write_their_files(capsys, tmp_path):
    for name in ("auto", "square"):
        run_json_command(
            capsys, *CLASSIFIER, "--eps=0.1", "--limit=4", "--budget=9", "--method", name, "--out", name
        )
    comparison = run_json_command(capsys, "compare", "auto", "square", "--out", "both.html")
    assert [run["name"] for run in comparison["runs"]] == ["auto", "square"] and (
        tmp_path / "both.html"
    ).exists()
    assert main(["export", "auto", "--csv", "out/a.csv", "--json", "out/a.json", "--plots", "out"]) == 0
    assert {path.name for path in tmp_path.glob("out/[!.]*")} == {"a.csv", "a.json", "success-by-queries.png"}


def test_version_option_prints_the_package_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"feint {version('feint')}\n"


def test_help_does_not_import_numpy():
    script = "import sys; from feint.cli.main import main; main(['--help']); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_methods_lists_attacks_and_settings(capsys):
    assert main(["methods"]) == main(["methods", "square"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("auto", "square", "obs-fd-bb", "horizon"))


def test_demo_runs_without_torch(tmp_path):
    script = (
        "import sys; from feint.cli.main import main; main(['demo', '--json']); "
        "assert 'torch' not in sys.modules"
    )
    results = json.loads(
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    )
    assert results["classifier"]["clean_accuracy"] > 0.85 > 0.6 > results["classifier"]["robust_accuracy"]
    assert results["classifier"]["counts"]["error"] == 0
    assert results["agent"]["kind"] == "agent" and len(list(tmp_path.glob("runs/*/*/report.html"))) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_interrupted_process_resumes_to_the_uninterrupted_result(signal_name, capsys):
    arguments = [*CLASSIFIER, "--eps", "4/255", "--limit", "40", "--budget", "300", "--batch-size", "4"]
    arguments.append("--no-white-box")
    process = subprocess.Popen(
        [sys.executable, "-m", "feint", *arguments, "--out", "run"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    )
    record_count = 0
    while record_count < 5 and process.poll() is None:
        time.sleep(0.02)
        with suppress(feint.FeintError):
            record_count = len(feint.load_run("run").records)
    process.send_signal(getattr(signal, signal_name))
    _, message = process.communicate()
    assert signal_name == "SIGKILL" or (process.returncode == 130 and b"feint resume run" in message)
    assert not feint.load_run("run").complete

    assert run_json_command(capsys, "resume", "run") == run_json_command(
        capsys, *arguments, "--out", "uninterrupted"
    )
    resumed, uninterrupted = (
        list(map(get_reproducible_fields, feint.load_run(name).records)) for name in ("run", "uninterrupted")
    )
    assert resumed == uninterrupted


def test_examples_are_saved_in_a_run_directory_under_home(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    run_json_command(capsys, *CLASSIFIER, "--eps", "0.3", "--limit", "3", "--budget", "30", "--out=~/run")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert list(tmp_path.glob("home/run/adversarial/*.png"))
