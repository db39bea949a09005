"""Tabular data: bounds, frozen and integer features, label columns and scikit-learn models."""

import json
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import feint
from feint.classifiers.data.dataset import Dataset
from feint.classifiers.models.tensor_spec import infer_input_spec
from feint.cli.main import main
from feint.runs import resume_run

LOW, HIGH = np.array([18, 0, -5.0, 0, 1e3, 0]), np.array([90, 1, 5.0, 8, 9e4, 3])
INTEGER, FROZEN = [0, 1, 3], [5]
WEIGHTS = np.array([1.0, 0.2, -0.7, 0.9, 0.5, 1.5])


class LinearTableModel:
    """A linear model on the features above. It records every batch."""

    def __init__(self):
        self.batches = []
        self.rows = np.random.default_rng(0).uniform(0.3, 0.7, (4, 6)) * (HIGH - LOW) + LOW
        self.rows[:, INTEGER] = np.rint(self.rows[:, INTEGER])

    def compute_score(self, rows):
        return ((rows - LOW) / (HIGH - LOW) - 0.5) @ WEIGHTS

    def __call__(self, rows):
        self.batches.append(rows.copy())
        return np.stack([-self.compute_score(rows), self.compute_score(rows)], axis=1)

    def create_data(self, rows=slice(None), integer=INTEGER):
        return feint.Data(self.rows[rows], bounds=(LOW, HIGH), integer=integer, frozen=FROZEN)

    def compute_linf_margin(self, row):
        radii = np.linspace(0, 1, 20_001)[:, None]
        offsets = radii * (HIGH - LOW)
        offsets[:, INTEGER], offsets[:, FROZEN] = np.floor(offsets[:, INTEGER] + 1e-9), 0
        perturbed = (row - np.sign(self.compute_score(row) * WEIGHTS) * offsets).clip(LOW, HIGH)
        return radii[np.argmax(self.compute_score(perturbed) * self.compute_score(row) < 0), 0]


@pytest.mark.parametrize(
    ("method", "access", "norm", "eps"),
    [
        ("auto", "scores", "linf", 0.15),
        ("auto", "scores", "l2", 0.2),
        ("auto", "scores", "l1", 0.3),
        ("auto", "scores", "l0", 1),
        ("auto", "label", "l2", None),
        ("square", "scores", "linf", 0.15),
        ("square", "scores", "l1", 0.3),
        ("sparse-rs", "scores", "l0", 1),
        ("hopskipjump", "label", "l2", None),
    ],
)
def test_every_query_respects_bounds_frozen_and_integer_features(method, access, norm, eps):
    model = LinearTableModel()
    threat = feint.Threat(access=access, norm=norm, eps=eps)
    run = feint.evaluate(model, model.create_data(), None, threat, budget=30, method=method)
    queries = np.concatenate(model.batches)
    assert (queries >= LOW).all() and (queries <= HIGH).all() and (queries[:, INTEGER] % 1 == 0).all()
    assert np.isin(queries[:, FROZEN], model.rows[:, FROZEN]).all()
    assert run.counts["fooled"] and not run.counts["error"]
    for row, record in zip(model.rows, run.records, strict=True):
        if record.status == "fooled":
            order = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}[norm]
            distance = np.linalg.norm((record.adversarial - row) / (HIGH - LOW), order)
            assert distance == pytest.approx(record.distance) and distance <= (eps or np.inf) + 1e-12


@pytest.mark.parametrize("access", ["scores", "label"])
def test_auto_reaches_the_linf_margin_with_integer_features(access):
    model = LinearTableModel()
    run = feint.evaluate(model, model.create_data(), None, feint.Threat(access=access), budget=200)
    ratios = [record.distance / model.compute_linf_margin(model.rows[record.index]) for record in run.records]
    assert min(ratios) > 0.995 and np.median(ratios) < 1.05


def test_auto_reaches_the_l2_margin_of_the_free_features():
    model = LinearTableModel()
    run = feint.evaluate(model, model.create_data(integer=[]), None, feint.Threat(norm="l2"), budget=150)
    margins = np.abs(model.compute_score(model.rows)) / np.linalg.norm(np.delete(WEIGHTS, FROZEN))
    assert [record.distance for record in run.records] == pytest.approx(margins, rel=0.03)


@pytest.fixture(scope="module")
def loans():
    """A table with a column of text, and a pipeline that picks columns by name."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 80, 60),
            "income": rng.uniform(0, 9e3, 60).round(2),
            "town": rng.choice(["Ayr", "Ely"], 60),
        }
    )
    outcome = np.where(table.income / 100 > table.age, "repaid", "default")
    columns = make_column_transformer((StandardScaler(), ["age", "income"]), (OneHotEncoder(), ["town"]))
    return make_pipeline(columns, LogisticRegression()).fit(table, outcome), table.assign(outcome=outcome)


def test_pipeline_receives_a_data_frame_with_its_fitted_columns(loans):
    pipeline, table = loans
    shuffled = table[["outcome", "town", "income", "age"]].rename(columns=str.upper).assign(id=range(60))
    run = feint.evaluate(pipeline, feint.Data(shuffled, limit=6), None, feint.Threat(eps=0.6), budget=15)
    assert run.form["features"] == ["age", "income", "town"] and run.class_names == {
        0: "default",
        1: "repaid",
    }
    assert (run.form["integer"], run.form["frozen"], run.labelled, run.success_rate) == ([0], [2], True, 1)
    for record in run.attacked:
        age, income, town = record.adversarial
        row = table.iloc[[record.index]].assign(age=age, income=income)
        assert run.form["categories"]["town"][int(town)] == row.town.item()
        assert pipeline.predict(row) != row.outcome.item()


@pytest.mark.parametrize("classes", [[-1, 1], [1, 2], [0, 1], [False, True], ["b", "a"]])
@pytest.mark.parametrize(
    ("model_class", "output"),
    [(LogisticRegression, None), (RidgeClassifier, None), (RidgeClassifier, "predict")],
)
def test_labels_are_encoded_with_the_model_class_values(classes, model_class, output):
    rows = np.array([[-3.0, 1], [-2, 2], [2, 1], [3, 2]])
    labels = np.repeat(classes, 2)
    model = feint.Model(model_class().fit(rows, labels), output=output)
    threat = feint.Threat(access="label" if output else "scores", eps=0.9)
    run = feint.evaluate(model, rows, labels, threat, budget=15)
    assert (run.clean_accuracy, run.success_rate) == (1, 1)


def test_starting_points_inherit_columns_and_bounds(loans):
    pipeline, table = loans
    inputs, starts = (table[table.outcome == outcome] for outcome in ("default", "repaid"))
    data, threat = feint.Data(inputs, limit=2, bounds={"income": (0, 9e3)}), feint.Threat(access="label")
    targets = ["repaid"] * len(inputs)
    run = feint.evaluate(
        pipeline, data, None, threat, budget=10, targets=targets, starts=starts.iloc[:, ::-1]
    )
    assert run.success_rate == 1


def test_cli_unpickles_only_with_trust_code_and_resume_never_does(loans, tmp_path, capsys):
    pipeline, table = loans
    joblib.dump(pipeline, tmp_path / "model.joblib")
    table.to_csv(tmp_path / "loans.csv", sep=";", decimal=",")
    command = ["classifier", *(str(tmp_path / name) for name in ("model.joblib", "loans.csv"))]
    command += ["--eps=0.5", "--budget=9", "--limit=3", "--frozen=age", "--bounds=income=0:1e4"]
    command += ["--json", f"--out={tmp_path / 'run'}"]
    assert main(command) == 1 and "--trust-code" in capsys.readouterr().err
    assert main([*command, "--trust-code"]) == 0
    form = json.loads(capsys.readouterr().out)["inputs"]
    assert (form["frozen"], form["bounds"][1][1]) == ([0, 2], 1e4)
    with pytest.raises(feint.FeintError, match=r"trust_code"):
        resume_run(tmp_path / "run")


def test_categories_that_differ_only_in_case_are_rejected(loans, tmp_path):
    pipeline, table = loans
    table.assign(town=["AYR", *table.town[1:]]).to_csv(tmp_path / "loans.csv")
    with pytest.raises(feint.FeintError, match="town contains both 'AYR' and 'Ayr'"):
        feint.evaluate(pipeline, tmp_path / "loans.csv", None, feint.Threat())


@pytest.mark.parametrize(
    ("line", "labels"), [("{x},{y},{label}", None), ("{label},{x},{y}", "0"), ("{label},{y},{x}", None)]
)
def test_label_column_is_found_without_a_header(tmp_path, line, labels):
    rows, classes = np.array([[-3.0, 1], [-2, 2], [2, 1], [3, 2]]), [4, 4, 9, 9]
    lines = [line.format(x=x, y=y, label=label) for (x, y), label in zip(rows, classes, strict=True)]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    model = RidgeClassifier().fit(rows[:, ::-1] if "{y},{x}" in line else rows, classes)
    run = feint.evaluate(model, tmp_path / "rows.csv", labels, feint.Threat(), budget=1)
    assert run.labelled and run.clean_accuracy == 1


def test_changed_frozen_feature_prevents_resume(tmp_path):
    model = LinearTableModel()
    arguments = {"threat": feint.Threat(eps=0.1), "budget": 2, "out": tmp_path}
    feint.evaluate(model, model.create_data(), **arguments)
    model.rows[0, FROZEN] += 0.1
    with pytest.raises(feint.FeintError, match="different data set"):
        feint.evaluate(model, model.create_data(), **arguments)


@pytest.mark.parametrize(
    ("overrides", "settings", "message"),
    [
        ({}, {"frozen": ["agee"]}, "frozen names 'agee', but the columns are age, income, town"),
        ({}, {"frozen": ["age", 1]}, "every feature is frozen"),
        ({}, {"integer": ["income"]}, "income of input 0 .* not an integer"),
        ({}, {"bounds": {"age": (30, 40)}}, "age of input 0 .* outside its bounds"),
        ({}, {"bounds": {"age": (90, 0)}}, "the bounds of age are 90 to 0"),
        ({}, {"bounds": ([0, 0], [1, 1])}, "with 3 numbers each"),
        ({}, {"size": 8}, "for image files"),
        ({"income": np.nan}, {}, "income of input 0 .* is missing"),
        ({"outcome": "late"}, {}, "'late' is not among the class names"),
        ({"spare": 1}, {}, "any of outcome, spare may contain the labels"),
    ],
)
def test_invalid_table_or_setting_is_rejected(loans, overrides, settings, message):
    pipeline, table = loans
    with pytest.raises(feint.FeintError, match=message):
        feint.evaluate(
            pipeline, feint.Data(table.assign(**overrides), **settings), None, feint.Threat(), budget=1
        )


def test_categories_are_frozen_and_columns_keep_their_dtypes():
    table = pd.DataFrame({"x": [0.0, 1, 2], "zip": pd.Categorical([10, 75, 20]), "owns": [True, False, True]})

    def predict_scores(frame):
        assert frame.dtypes.equals(table.dtypes) and frame.zip.isin([10, 20, 75]).all()
        return np.stack([frame.x, 5 - frame.x], axis=1)

    run = feint.evaluate(predict_scores, feint.Data(table, integer=[]), None, feint.Threat(eps=0.2), budget=5)
    assert (run.form["frozen"], run.form["integer"]) == ([1], [2]) and run.counts["held"] == 3


def test_eps_below_every_integer_step_is_rejected():
    model = LinearTableModel()
    data = feint.Data(model.rows, bounds=(LOW, HIGH), integer=INTEGER, frozen=[2, 4, 5])
    with pytest.raises(feint.FeintError, match=r"nothing could change; raise it to 0\.013889"):
        feint.evaluate(model, data, None, feint.Threat(eps=0.01))
    feint.evaluate(model, data, None, feint.Threat(eps=1 / 72), budget=2)


def test_pickle_with_missing_dependency_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "model.pkl").write_bytes(b"csklearn\nbase\n.")
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(feint.FeintError, match=r"pip install .*\[tables\]"):
        feint.evaluate(feint.Model(tmp_path / "model.pkl", trust_code=True), LOW[None], None, feint.Threat())


POINTS = pd.DataFrame({"x": [-3, -2, 2, 3], "y": [1, 0, 1, 0], "z": [5, 7, 6, 8], "side": [0, 0, 1, 1]})


@pytest.mark.parametrize(
    "table", [POINTS, POINTS.rename(columns={"x": "a", "z": "b"}).assign(y=[0.1, 0.7, 0.2, 0.5])]
)
def test_coordinate_column_y_is_not_the_label_column(table):
    features, threat = table.iloc[:, :3], feint.Threat(eps=0.5)
    array_model = LogisticRegression().fit(features.to_numpy(), table.side)
    two_feature_model = LogisticRegression().fit(features.drop(columns="y"), table.side)
    for model in (array_model, two_feature_model)[: 1 if table is POINTS else 2]:
        run = feint.evaluate(model, table, None, threat, budget=1)
        assert run.clean_accuracy == 1 and "The labels are the column side." in run.notes
    run = feint.evaluate(
        lambda rows: array_model.predict_proba(rows.to_numpy()), features, None, threat, budget=1
    )
    assert run.form["features"] == list(features) and not run.labelled


def test_non_coordinate_column_y_is_the_label_column():
    table = POINTS.set_axis(["x1", "x2", "x3", "y"], axis=1)
    run = feint.evaluate(lambda rows: np.c_[-rows.x1, rows.x1], table, None, feint.Threat(), budget=1)
    assert run.labelled and run.clean_accuracy == 1


def test_ambiguous_class_column_is_rejected():
    model = LogisticRegression().fit(POINTS.to_numpy()[:, :3], POINTS.side)
    with pytest.raises(feint.FeintError, match="any of class, side may contain the labels"):
        feint.evaluate(model, POINTS.rename(columns={"y": "class"}), None, feint.Threat())


def test_declared_feature_count_selects_the_last_column_as_labels():
    data = Dataset(feint.Data(POINTS), infer_input_spec(["batch", 3], None))
    assert data.space.feature_names == ("x", "y", "z") and data.labels.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("method", ["auto", "gfcs"])
def test_surrogate_receives_the_frozen_features_of_each_input(method):
    import torch

    class SignedMeanModel(torch.nn.Module):
        """The frozen first feature sets the sign of the gradient of the others."""

        def forward(self, rows):
            score = rows[:, 0] * rows[:, 1:].mean(dim=1)
            return torch.stack([-score, score], dim=1)

    rows = np.full((2, 41), 0.1, np.float32)
    rows[:, 0] = -1, 1
    data, threat = feint.Data(rows, bounds=(-1, 1), frozen=[0]), feint.Threat(norm="l2", eps=0.35)
    surrogate, frozen_values = SignedMeanModel(), set()
    surrogate.register_forward_pre_hook(lambda _, batch: frozen_values.update(batch[0][:, 0].tolist()))
    run = feint.evaluate(
        SignedMeanModel(), data, [0, 1], threat, budget=20, method=method, surrogates=surrogate
    )
    assert run.success_rate == 1 and frozen_values == {-1, 1}
