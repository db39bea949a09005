"""How eps interacts with 8-bit levels and integer features, and what a stored run keeps on resume."""

import numpy as np
import pytest

import feint
from feint.classifiers import evaluate as evaluate_module
from feint.classifiers.input_space import resolve_eps
from feint.core.storage import read_store, write_store

IMAGES = np.full((2, 2, 2), 100, np.uint8)


def classify_by_brightness(batch):
    """Class 1 needs a pixel above 101.5, which is two levels from IMAGES."""
    margin = batch.reshape(len(batch), -1).max(axis=1) - 101.5
    return np.stack([-margin, margin], axis=1)


@pytest.mark.parametrize(
    ("eps", "norm", "is_quantized", "expected"),
    [
        (0.0078, "linf", True, 2 / 255),
        (0.0039, "linf", True, 1 / 255),
        (0.031, "linf", True, 8 / 255),
        (0.03137, "linf", True, 8 / 255),
        (0.03, "linf", True, 0.03),
        (0.0314, "linf", True, 0.0314),
        (0.0, "linf", True, 0.0),
        (0.031, "linf", False, 0.031),
        (0.031, "l2", True, 0.031),
    ],
)
def test_resolve_eps_snaps_only_linf_on_8_bit_inputs(eps, norm, is_quantized, expected):
    assert resolve_eps(eps, norm, is_quantized) == expected


def test_truncated_decimal_eps_reaches_its_level_and_resumes(tmp_path):
    for budget in (30, 40):
        threat = feint.Threat(eps=0.0078)
        run = feint.evaluate(classify_by_brightness, IMAGES, [0, 0], threat, budget=budget, out=tmp_path)
        assert run.threat.eps == 2 / 255 and "eps 0.0078 was read as 2/255." in run.notes
        assert run.robust_accuracy == run.robust_accuracy_at(0.0078) == 0


def test_robust_accuracy_at_resolves_truncated_decimal_eps():
    run = feint.evaluate(classify_by_brightness, IMAGES, [0, 0], feint.Threat(), budget=200)
    assert [run.robust_accuracy_at(eps) for eps in (0.007, 0.0078)] == [1, 0]


def test_sweep_resolves_and_merges_radii_only_for_8_bit_inputs(tmp_path):
    options = {"threat": feint.Threat(), "eps": [0.0039, 0.0078, 2 / 255], "budget": 30}
    for _ in range(2):
        sweep = feint.sweep(classify_by_brightness, IMAGES, [0, 0], out=tmp_path, **options)
        assert {eps: run.robust_accuracy for eps, run in sweep.runs.items()} == {1 / 255: 1, 2 / 255: 0}
    assert feint.sweep(classify_by_brightness, IMAGES / 255, [0, 0], **options).eps == options["eps"]


def test_stored_run_keeps_its_unresolved_eps_and_seed_dependent_subset(tmp_path, monkeypatch):
    images = np.arange(40, dtype=np.uint8).repeat(4).reshape(40, 2, 2)
    arguments = classify_by_brightness, feint.Data(images, limit=3), None, feint.Threat(eps=0.0078)
    with monkeypatch.context() as patch:  # store the run as version 0.3.0 did
        patch.setattr(evaluate_module, "SUBSET_SEED", 7)
        patch.setattr(evaluate_module, "resolve_threat", lambda threat, *_: threat)
        stored = feint.evaluate(*arguments, budget=3, seed=7, out=tmp_path)
    with read_store(tmp_path) as store:
        kind, plan = store.kind, store["plan"]
    with write_store(tmp_path, kind, stored.identity) as store:
        store.put("plan", {key: value for key, value in plan.items() if key != "subset_seed"})
    for budget in (4, 5):
        resumed = feint.evaluate(*arguments, budget=budget, seed=7, out=tmp_path)
        assert [record.index for record in resumed.records] == plan["indices"]
        assert resumed.complete and resumed.effective_eps == 1 / 255
    assert [record.index for record in feint.evaluate(*arguments, budget=1, seed=7).records] != plan[
        "indices"
    ]


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_features_with_a_step_above_eps_are_listed_in_a_note(norm):
    data = feint.Data(np.array([[1, 0.0, 0], [10, 1.0, 100]]), integer=[0, 2])

    def get_notes(eps):
        run = feint.evaluate(classify_by_brightness, data, None, feint.Threat(norm=norm, eps=eps), budget=2)
        return [note for note in run.notes if note.startswith("Not attacked")]

    assert get_notes(0.1) == [
        "Not attacked, because one integer step exceeds eps 0.1: 0 (needs eps 0.111112)."
    ]
    assert get_notes(0.111112) == get_notes(1 / 9) == []
