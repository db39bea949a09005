"""A preprocessing or class-order mismatch raises an error; a weak model or a small sample does not."""

import numpy as np
import pytest

import feint

RNG = np.random.default_rng(0)
LABELS = np.arange(60) % 6


def evaluate_predictions(predictions, labels, class_count=6):
    """Return a run in which input n gets the class `predictions[n]`, or NaN for -1."""
    scores = np.vstack([np.eye(class_count), np.full(class_count, np.nan)])[predictions]
    inputs = np.arange(len(predictions), dtype=np.float32)[:, None] / 1000
    return feint.evaluate(
        lambda batch: scores[np.rint(batch[:, 0] * 1000).astype(int)],
        inputs,
        labels,
        feint.Threat(eps=0),
        budget=1,
    )


@pytest.mark.parametrize(
    ("predictions", "labels", "cause"),
    [
        (
            np.array([2, 4, 5, 0, 1, 3])[LABELS],
            LABELS,
            "class order seems to differ, .* labeled 0 .* class 2",
        ),
        (1 - LABELS % 2, LABELS % 2, "class order seems to differ"),
        (LABELS % 5, LABELS % 5 + 1, "one below the label"),
        (LABELS * 0 + 3, LABELS, "predicts class 3 for 60 of them: check the normalization .* the layout"),
        (RNG.integers(0, 6, 300), np.arange(300) % 6, "normalization .* class order"),
    ],
)
def test_chance_accuracy_raises_with_likely_cause(predictions, labels, cause):
    with pytest.raises(feint.FeintError, match=rf"no more than chance.*{cause}"):
        evaluate_predictions(predictions, labels)
    assert evaluate_predictions(predictions, "predicted").clean_accuracy == 1


def test_class_permutation_with_fixed_points_raises():
    with pytest.raises(
        feint.FeintError, match=r"20 of 60 clean inputs correctly, so .* class order seems to differ"
    ):
        evaluate_predictions(np.array([3, 1, 0, 4, 2, 5])[LABELS], LABELS)


@pytest.mark.parametrize(
    ("predictions", "labels", "accuracy"),
    [
        ((LABELS[:8] + 1) % 6, LABELS[:8], 0),
        (np.where(np.arange(60) < 21, LABELS, RNG.permutation(LABELS)), LABELS, 0.35),
        (np.zeros(500, int), (np.arange(500) < 25).astype(int), 0.95),
        (np.full(60, -1), LABELS, 0),
    ],
    ids=["small sample", "weak model", "rare class", "only errors"],
)
def test_low_accuracy_without_mismatch_is_reported(predictions, labels, accuracy):
    assert evaluate_predictions(predictions, labels).clean_accuracy >= accuracy


@pytest.mark.parametrize(
    ("predictions", "labels", "warning"),
    [
        ((LABELS[:4] + 1) % 6, LABELS[:4], "wrong on most clean inputs"),
        ((LABELS + (np.arange(60) >= 32)) % 2, LABELS % 2, "not clearly above chance"),
    ],
)
def test_inconclusive_mismatch_gives_warning(predictions, labels, warning):
    assert warning in str(evaluate_predictions(predictions, labels).summary())
