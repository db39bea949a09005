"""A resume accepts an equivalent model, and never reports another model's results."""

import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier

import feint
from feint.core.storage import write_store
from tests.classifiers.victims import LinearClassifier, get_run_fields

LABELS = np.arange(8) % 2
ROWS = np.c_[0.1 + 0.8 * LABELS, 0.49 + 0.02 * LABELS] + np.random.default_rng(0).uniform(0, 0.001, (8, 2))


def evaluate_threshold_model(column, output_directory, **settings):
    """Both columns classify `ROWS` correctly, but only column 0 does so robustly."""
    model = feint.Model(lambda batch: (batch[:, column] > 0.5).astype(int), **settings)
    threat = feint.Threat(access="label", eps=0.05)
    return feint.evaluate(model, ROWS, LABELS, threat, budget=40, out=output_directory)


def test_stochastic_label_only_model_is_identified_by_last_candidates(tmp_path):
    for _ in range(2):
        assert evaluate_threshold_model(0, tmp_path, random=True).counts == {"held": 8}
    with pytest.raises(feint.FeintError, match="differently"):
        evaluate_threshold_model(1, tmp_path, random=True)


def test_resume_without_queries_for_identity_test_is_rejected(tmp_path):
    evaluate_threshold_model(0, tmp_path, max_queries=320)
    with pytest.raises(feint.FeintError, match="max_queries leaves 0 queries"):
        evaluate_threshold_model(1, tmp_path, max_queries=320)
    assert evaluate_threshold_model(0, tmp_path, max_queries=340).counts == {"held": 8}


@pytest.mark.parametrize(("column", "expected_status"), [(0, "held"), (1, "fooled")])
def test_held_inputs_of_unidentifiable_old_run_are_attacked_again(column, expected_status, tmp_path):
    identity = evaluate_threshold_model(0, tmp_path).identity
    with write_store(tmp_path, "classifier", identity) as store:  # remove what 0.3.0 did not store
        store.put("plan", {key: value for key, value in store["plan"].items() if key != "subset_seed"})
        for key in (f"record/{index}" for index in range(8)):
            fields, arrays = store[key], store.get_arrays(key)
            store.remove(key)
            store.put(key, fields, {name: arrays[name] for name in ("clean_output", "journal")})
    assert evaluate_threshold_model(column, tmp_path).counts == {expected_status: 8}


@pytest.mark.parametrize(
    "estimator", [GradientBoostingClassifier(n_estimators=3), HistGradientBoostingClassifier(max_iter=3)]
)
def test_refitted_estimator_resumes_only_with_identical_outputs(estimator, tmp_path):
    rows = np.random.default_rng(0).random((80, 3))
    labels = (rows[:, 0] > 0.5).astype(int)

    def evaluate_refit(**parameters):
        model = estimator.set_params(**parameters).fit(rows, labels)
        return feint.evaluate(model, rows[:5], labels[:5], feint.Threat(eps=0.1), budget=20, out=tmp_path)

    assert get_run_fields(evaluate_refit(random_state=0)) == get_run_fields(evaluate_refit(random_state=1))
    with pytest.raises(feint.FeintError, match="differently"):
        evaluate_refit(learning_rate=0.2)


def test_resume_tests_for_batch_dependence_before_rejecting(tmp_path):
    inputs = LinearClassifier().inputs(16)

    def evaluate_model(seed):
        model = LinearClassifier(seed=seed)

        def predict(batch):  # only batches with many distinct rows shift the scores
            return model.logits(batch) + 0.05 * (len(np.unique(batch, axis=0)) > 8)

        return feint.evaluate(predict, inputs, None, feint.Threat(eps=1e-4), budget=1, out=tmp_path)

    assert get_run_fields(evaluate_model(0)) == get_run_fields(evaluate_model(0))
    with pytest.raises(feint.FeintError, match="differently"):
        evaluate_model(1)


@pytest.mark.parametrize("max_queries", [None, 10_000])
def test_malformed_first_output_does_not_block_resume(max_queries, tmp_path):
    model = LinearClassifier()
    inputs = model.inputs(16)
    inputs = inputs[model.labels(inputs) < 2]

    def evaluate_model(predict, **options):
        source = feint.Model(predict, max_queries=max_queries)
        return feint.evaluate(
            source, inputs, model.labels(inputs), feint.Threat(eps=0.01), budget=20, **options
        )

    def predict_malformed_first(batch):
        logits = model(batch)
        return logits if len(model.batches) > 1 else np.tile([1.0, 0.5], (len(batch), 1))

    with pytest.raises(feint.FeintError, match="shape"):
        evaluate_model(predict_malformed_first, out=tmp_path)
    assert get_run_fields(evaluate_model(model, out=tmp_path)) == get_run_fields(evaluate_model(model))
