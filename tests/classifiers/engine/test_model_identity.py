"""A stored run resumes only with the same model, also if two models agree on every clean input."""

import pickle

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import feint
from feint.classifiers.models.fingerprint import compute_fingerprint

LABELS = np.arange(8) % 2
ROWS = np.c_[0.1 + 0.8 * LABELS, 0.49 + 0.02 * LABELS] + np.random.default_rng(0).uniform(0, 0.001, (8, 2))


def evaluate_on_rows(model, output_directory):
    threat = feint.Threat(access="label", eps=0.05)
    return feint.evaluate(model, ROWS, LABELS, threat, budget=40, out=output_directory)


@pytest.mark.parametrize(("column", "expected_status"), [(0, "held"), (1, "fooled")])
def test_label_only_callable_is_identified_by_stored_queries(column, expected_status, tmp_path):
    for _ in range(2):
        run = evaluate_on_rows(lambda batch: (batch[:, column] > 0.5).astype(int), tmp_path)
        assert run.counts == {expected_status: 8}
    with pytest.raises(feint.FeintError, match="differently"):
        evaluate_on_rows(lambda batch: (batch[:, 1 - column] > 0.5).astype(int), tmp_path)


def test_refitted_tree_is_rejected_unless_identical(tmp_path):
    def fit_tree(column):
        return DecisionTreeClassifier().fit(ROWS * (np.arange(2) == column), LABELS)

    for _ in range(2):
        assert evaluate_on_rows(fit_tree(0), tmp_path).counts == {"held": 8}
    with pytest.raises(feint.FeintError, match="different parameters"):
        evaluate_on_rows(fit_tree(1), tmp_path)


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(3, random_state=0),
        HistGradientBoostingClassifier(max_iter=2, min_samples_leaf=1),
        KNeighborsClassifier(3),
        make_pipeline(StandardScaler(), LogisticRegression()),
    ],
)
def test_fingerprint_is_stable_under_pickling_and_depends_on_training_data(estimator):
    expected = compute_fingerprint(estimator.fit(ROWS, LABELS))
    estimator.predict(ROWS)
    assert compute_fingerprint(pickle.loads(pickle.dumps(estimator)).predict) == expected
    assert compute_fingerprint(estimator.fit(ROWS, 1 - LABELS)) != expected
