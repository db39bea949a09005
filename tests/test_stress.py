"""Seeded property tests of the engine, and runs that meet kills, concurrent writers or a full disk."""

import os
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import feint
from feint.classifiers.methods import METHODS, list_compatible_methods
from feint.demo.classifier import IMAGES, MODEL
from feint.runs import resume_run
from tests.classifiers.victims import get_reproducible_fields

INPUT_FORMS = [
    ((5,), None),
    ((40,), None),
    ((6, 9), None),
    ((3, 7, 5), "chw"),
    ((5, 8, 3), "hwc"),
    ((1, 6, 6), "chw"),
]
RANGES = [(np.uint8, None), (np.float32, (0, 1)), (np.float32, (-1, 1)), (np.float64, (10, 500))]
RADII = {"linf": [0.02, 0.1], "l2": [0.1, 0.6], "l1": [0.3, 2.0], "l0": [1, 3]}
ACCESS_LEVELS = [("scores", None), ("top-k", 1), ("top-k", 2), ("label", None), ("label", 2)]


def get_results(run):
    return [get_reproducible_fields(record) for record in run.records]


def compute_norm(perturbation, layout, norm):
    if norm == "l0":
        return np.count_nonzero(
            perturbation if layout is None else perturbation.any(axis=0 if layout == "chw" else 2)
        )
    return np.linalg.norm(perturbation.ravel(), {"linf": np.inf, "l2": 2, "l1": 1}[norm])


def is_query_only(name):
    method = METHODS[name]()
    return not (method.gradient_loss or method.setup_budget or method.surrogates == "needed")


@settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.data())
def test_budget_bounds_and_reproducibility_hold_for_any_call(tmp_path_factory, data):
    def draw_option(options):
        return data.draw(st.sampled_from(options))

    (shape, layout), (dtype, bounds), (access, k), norm = map(
        draw_option, (INPUT_FORMS, RANGES, ACCESS_LEVELS, list(RADII))
    )
    threat = feint.Threat(access=access, k=k, norm=norm, eps=draw_option([None, *RADII[norm]]))
    targeted, budget, seed = (
        draw_option([False, True]),
        data.draw(st.integers(1, 70)),
        data.draw(st.integers(0, 99)),
    )
    method = draw_option([name for name in list_compatible_methods(threat, targeted) if is_query_only(name)])

    rng, (low, high), batches = np.random.default_rng(seed), bounds or (0, 255), []
    weights = rng.standard_normal((int(np.prod(shape)), 3))
    inputs = (low + (high - low) * rng.uniform(-0.1, 1.1, (5, *shape)).clip(0, 1)).astype(dtype)

    def compute_scores(batch):
        unit = (batch.reshape(len(batch), -1).astype(float) - low) / (high - low)
        return np.einsum("nd,dk->nk", unit - 0.5, weights)

    def predict_and_record(batch):
        batches.append(batch.copy())
        return compute_scores(batch)

    labels = compute_scores(inputs).argmax(axis=1)
    targets = (labels + 1) % 3

    def run_evaluation(order, batch_size, budget, **options):
        return feint.evaluate(
            feint.Model(predict_and_record, batch_size=batch_size),
            feint.Data(inputs[order], labels[order], bounds=bounds, layout=layout),
            threat=threat,
            targets=targets[order] if targeted else None,
            budget=budget,
            method=method,
            seed=seed,
            **options,
        )

    run = run_evaluation(np.arange(5), 64, budget)
    rows = np.concatenate(batches)
    assert len(rows) == sum(record.queries for record in run.records)
    assert rows.dtype == dtype and low <= rows.min() and rows.max() <= high
    for record, x in zip(run.records, inputs, strict=True):
        assert record.queries <= budget and " failed" not in (record.failure or "")
        if record.status == "fooled":
            predicted_class = compute_scores(record.adversarial[None]).argmax()
            assert predicted_class == record.target if targeted else predicted_class != record.label
            assert (rows == record.adversarial).reshape(len(rows), -1).all(axis=1).any()
            distance = compute_norm((record.adversarial.astype(float) - x) / (high - low), layout, norm)
            assert distance == pytest.approx(record.distance) and distance <= (threat.eps or np.inf) + 1e-9

    order, out = rng.permutation(5), tmp_path_factory.mktemp("run")
    run_evaluation(order, draw_option([1, 3]), data.draw(st.integers(1, budget)), out=out)
    for before, after in zip(
        np.array(run.records)[order], run_evaluation(order, 7, budget, out=out).records, strict=True
    ):
        # A success on the last query of the smaller budget had no room for its repeat.
        assert (
            get_reproducible_fields(before)[2:] == get_reproducible_fields(after)[2:]
            and before.status == after.status
        )


BUDGET, INPUT_COUNT = 60, 150
THREAT = feint.Threat(norm="l2", eps=0.5)


@pytest.fixture(scope="module")
def expected_results():
    model, data = feint.Model(MODEL, batch_size=1), feint.Data(IMAGES, limit=INPUT_COUNT)
    return get_results(feint.evaluate(model, data, None, THREAT, budget=BUDGET, method="square"))


def start_run(out, **options):
    settings = (
        f"--norm l2 --eps 0.5 --method square --budget {BUDGET} --limit {INPUT_COUNT} --batch-size 1".split()
    )
    command = [sys.executable, "-m", "feint", "classifier", MODEL, IMAGES, *settings, "--out", out]
    command.append("--no-white-box")
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


def load_results(out):
    try:
        return get_results(feint.load_run(out))
    except feint.FeintError:  # it has not begun
        return []


def wait_for_records(process, out, count):
    while len(load_results(out)) < count and process.poll() is None:
        time.sleep(0.01)


def suspend_between_commits(process, out):
    """Suspend the writer so that it cannot finish. Inside a commit, it would block all readers."""
    while True:
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        with (
            suppress(sqlite3.OperationalError),
            closing(sqlite3.connect(out / "run.sqlite", timeout=0)) as reader,
        ):
            reader.execute("SELECT 1 FROM entries").fetchall()
            return
        process.send_signal(signal.SIGCONT)
        time.sleep(0.002)


def test_kill_at_a_random_time_loses_no_finished_record(expected_results, tmp_path):
    rng = np.random.default_rng(0)
    for count in (1, 40, 80):
        with start_run(tmp_path) as process:
            wait_for_records(process, tmp_path, count)
            time.sleep(0.02 * rng.random())
            before = load_results(tmp_path)
            process.kill()
        assert load_results(tmp_path)[: len(before)] == before == expected_results[: len(before)]
    assert get_results(resume_run(tmp_path)) == expected_results


def test_second_writer_is_rejected_while_readers_succeed(expected_results, tmp_path):
    with start_run(tmp_path) as process:
        wait_for_records(process, tmp_path, 1)
        suspend_between_commits(process, tmp_path)
        try:
            with pytest.raises(feint.FeintError, match="another process is writing"):
                resume_run(tmp_path)
        finally:
            process.send_signal(signal.SIGCONT)
        assert process.wait() == 0
    assert load_results(tmp_path) == expected_results


def test_full_disk_stops_the_run_with_results_intact(expected_results, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    with start_run(tmp_path, preexec_fn=limit_file_size) as process:
        assert "free disk space" in process.communicate()[1]
    stored_results = load_results(tmp_path)
    assert 0 < len(stored_results) < INPUT_COUNT and stored_results == expected_results[: len(stored_results)]
    assert get_results(resume_run(tmp_path)) == expected_results
