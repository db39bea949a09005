"""Numeric codes in a CSV file reach a pipeline that was fitted on strings as those strings."""

import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import feint

FEATURES = pd.DataFrame({"income": [0.1, 0.1, 0.9, 0.9] * 3, "zip": ["10001", "94105"] * 6})
LABELS = [0, 1] * 6
THREAT = feint.Threat(eps=0.1)
META_ESTIMATORS = {
    "none": lambda pipeline: pipeline,
    "grid search": lambda pipeline: GridSearchCV(pipeline, {}, cv=2),
    "calibration": lambda pipeline: CalibratedClassifierCV(pipeline, cv=2),
}


def create_pipeline():
    encoder = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore"))
    return make_pipeline(
        make_column_transformer((encoder, ["zip"]), remainder="passthrough"), LogisticRegression()
    )


@pytest.fixture
def csv_path(tmp_path):
    FEATURES.assign(label=LABELS).to_csv(path := tmp_path / "table.csv", index=False)
    return path


@pytest.mark.parametrize("meta_estimator", META_ESTIMATORS)
def test_code_column_must_be_frozen_and_is_sent_as_strings(csv_path, meta_estimator):
    estimator = META_ESTIMATORS[meta_estimator](create_pipeline()).fit(FEATURES, LABELS)
    with pytest.raises(feint.FeintError, match=r"zip was read as numbers.*'10001'.*--frozen zip"):
        feint.evaluate(estimator, csv_path, None, THREAT, budget=1)
    run = feint.evaluate(estimator, feint.Data(csv_path, frozen=["zip"]), None, THREAT, budget=1)
    assert [record.predicted for record in run.records] == LABELS


def test_encoder_fitted_on_numbers_receives_numbers(csv_path):
    pipeline = create_pipeline().fit(FEATURES.astype({"zip": int}), LABELS)
    assert feint.evaluate(pipeline, csv_path, None, THREAT, budget=1).clean_accuracy == 1
