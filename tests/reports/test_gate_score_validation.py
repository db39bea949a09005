"""A named score-based method cannot pass the gate alone, and a gate states a lower white-box figure."""

from dataclasses import replace

import numpy as np
import pytest

import feint
from feint.classifiers.white_box.records import WhiteBoxRecord, WhiteBoxReference

BUDGET = 300
IMAGE_SHAPE = (1, 16, 16)
WEIGHTS = np.random.default_rng(0).normal(size=np.prod(IMAGE_SHAPE))


def create_linear_run(margin, is_reversed=False, method="square"):
    """Attack a linear model at eps 0.1, on two inputs at the Linf distance `margin` from its boundary."""

    def classify(batch):
        logit = margin + (batch.reshape(len(batch), -1) - 0.5) @ WEIGHTS / np.abs(WEIGHTS).sum()
        if is_reversed:  # the same class, with a margin that grows towards the decision boundary
            logit = np.sign(logit) / (1 + np.abs(logit))
        return np.column_stack([logit, -logit])

    images, threat = np.full((2, *IMAGE_SHAPE), 0.5, np.float32), feint.Threat(eps=0.1)
    return feint.evaluate(classify, images, [0, 0], threat, budget=BUDGET, method=method, white_box=False)


def attach_white_box_statuses(run, statuses):
    records = {
        index: WhiteBoxRecord(index=index, status=status, stage_count=1)
        for index, status in enumerate(statuses)
    }
    return replace(run, white_box_reference=WhiteBoxReference(records, failure=None, stage_count=1))


@pytest.fixture(scope="module")
def square_run():
    return create_linear_run(0.3)


def test_reversed_margin_is_inconclusive_under_square_and_fails_under_auto():
    square_run, auto_run = (create_linear_run(0.02, True, method) for method in ("square", "auto"))
    assert (square_run.robust_accuracy, auto_run.robust_accuracy) == (1, 0)
    result = feint.gate(square_run, 0.5, fixed_budget=True)
    assert (result.outcome, result.suggested_budget) == ("inconclusive", None)
    assert "unvalidated-scores" in [warning.code for warning in result.warnings]


def test_square_passes_for_inputs_that_held_against_apgd(square_run):
    run = attach_white_box_statuses(square_run, ["held", "fooled"])
    assert [feint.gate(run, threshold).outcome for threshold in (0.5, 0.6)] == ["passed", "inconclusive"]


def test_gate_reason_states_lower_white_box_figure(square_run):
    run = attach_white_box_statuses(square_run, ["held", "fooled"])
    assert "The white-box figure is 50.0%." in feint.gate(run, 0.5).reason
    assert "white-box" not in feint.gate(attach_white_box_statuses(square_run, ["held"] * 2), 0.5).reason
