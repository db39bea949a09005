"""Exports of rows, adversarial examples and plots."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest

import feint
from feint.cli.main import main
from feint.demo.classifier import IMAGES, MODEL
from tests.reports.factories import (
    MARKUP,
    classify_by_brightness,
    create_agent_run,
    create_classifier_run,
    create_uniform_images,
)


def test_csv_escapes_formulas_and_json_does_not(tmp_path):
    run = create_classifier_run([0.01, 0.3], names=[MARKUP, '@a,"b"\nç'])
    run = replace(run, records=[replace(record, name="\t-1+2.png") for record in run.records])
    with run.to_csv(tmp_path / "new" / "rows.csv").open(encoding="utf-8", newline="") as file:
        fooled, held = csv.DictReader(file)
    assert (fooled["label_name"], held["label_name"]) == (f"'{MARKUP}", '\'@a,"b"\nç')
    assert (held["name"], held["distance"], held["status"]) == ("'\t-1+2.png", "", "held")
    exported = json.loads(run.to_json())
    assert exported["robust_accuracy"] == 0.5 and exported["rows"][0]["label_name"] == MARKUP


def test_frame_preserves_large_class_indices_and_negative_returns(tmp_path):
    pytest.importorskip("pandas")
    run = create_classifier_run([0.01, 0.3])
    frame = replace(run, records=[replace(run.records[0], fooled_as=2**60 + 1), run.records[1]]).to_frame()
    assert frame["fooled_as"][0] == 2**60 + 1 and frame["distance"].isna().tolist() == [False, True]
    agent = create_agent_run(feint.ActionThreat(eps=0.1), method="random")
    agent = replace(agent, clean=agent.clean.model_copy(update={"returns": [-1.0, -2.0, -3.0]}))
    assert agent.to_frame().groupby("played")["return"].mean()["clean"] == -2
    assert ",-1.0," in agent.to_csv(tmp_path / "rows.csv").read_text()


@pytest.mark.parametrize("name", ["examples", "examples.npz"])
def test_saved_examples_load_as_labeled_adversarial_dataset(name, tmp_path):
    threat = feint.Threat(eps=0.1)
    run = feint.evaluate(MODEL, feint.Data(IMAGES, limit=6), threat=threat, budget=60, out=tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), "--adversarial", str(tmp_path / name)]) == 0
    reloaded_run = feint.evaluate(MODEL, tmp_path / name, threat=threat, budget=1)
    expected = [(r.label, r.fooled_as) for r in run.records if r.status == "fooled"]
    assert [(r.label, r.predicted) for r in reloaded_run.records] == expected != []


def test_saved_examples_use_class_names_that_the_model_returns(tmp_path):
    def predict_class_names(batch):
        return ["light" if scores[1] > 0 else "dark" for scores in classify_by_brightness(batch)]

    images, _ = create_uniform_images([0.01, 0.01])
    run = feint.evaluate(predict_class_names, images, threat=feint.Threat(access="label", eps=0.1), budget=60)
    run.save_adversarial(tmp_path)
    assert (tmp_path / "labels.csv").read_text().split()[1:] == ["00000.npy,dark", "00001.npy,light"]
    assert np.load(*run.save_adversarial(tmp_path / "all.npz"))["labels"].tolist() == ["dark", "light"]


def test_saved_tabular_examples_keep_column_names_and_categories(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"=age": [20.0, 49.0, 80.0], "job": ["clerk", "nurse", "pilot"]})

    def classify_by_age(rows):
        return np.outer(rows["=age"] - 50, [-1, 1])

    run = feint.evaluate(classify_by_age, frame, [0, 0, 1], feint.Threat(eps=0.1), budget=30)
    run.save_adversarial(tmp_path)
    age = run.records[1].adversarial[0]
    assert (tmp_path / "rows.csv").read_text().split() == ["'=age,job,label", f"{age},nurse,0"]


def test_empty_archive_keeps_input_shape(tmp_path):
    (file,) = create_classifier_run([0.3]).save_adversarial(tmp_path / "none.npz")
    assert np.load(file)["images"].shape == (0, 1, 4, 4)


def test_plot_legend_renders_names_literally():
    runs = {
        MARKUP: create_classifier_run([0.01, 0.02], None),
        "_b": create_classifier_run([0.01, 0.02], None, seed=1),
    }
    figures = feint.compare(runs).plots()
    assert list(figures) == ["accuracy-by-eps", "success-by-queries"]
    figures["accuracy-by-eps"].savefig(io.BytesIO())  # fails if the name is read as a formula
    assert [text.get_text() for text in figures["accuracy-by-eps"].legends[0].texts] == list(runs)


def test_plot_omits_overlapping_eps_ticks():
    sweep = feint.sweep(
        classify_by_brightness, *create_uniform_images([0.3]), feint.Threat(), eps=[0.001, 0.1], budget=5
    )
    (axes,) = sweep.plots()["accuracy-by-eps"].axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0.001", "0.1"]


def test_export_cannot_overwrite_run_database(tmp_path):
    run = create_classifier_run([0.3], out=tmp_path)
    with pytest.raises(feint.FeintError, match="stored run's own file"):
        run.to_csv(tmp_path / "run.sqlite")
    with pytest.raises(feint.FeintError, match="cannot write"):
        run.report(tmp_path / "run.sqlite" / "page.html")
