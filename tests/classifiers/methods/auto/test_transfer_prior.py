"""Surrogates, gfcs and the prior that auto learns across inputs."""

import numpy as np
import pytest
import torch

import feint
from feint.classifiers.methods.base import create_goal_weighting
from tests.classifiers.victims import (
    LinearClassifier,
    compute_fashion_logits,
    get_reproducible_fields,
    load_fashion_images,
)

SHAPE = (3, 16, 16)


def create_surrogate(model, noise=0.0, probabilities=False):
    """Return the linear model as a torch module, with Gaussian noise of scale `noise` on its weights."""
    weights = model.weights + noise * np.random.default_rng(1).standard_normal(model.weights.shape)
    layer = torch.nn.Linear(*weights.shape)
    layer.load_state_dict(
        {"weight": torch.tensor(weights.T), "bias": torch.tensor(-0.5 * weights.sum(axis=0))}
    )
    return torch.nn.Sequential(torch.nn.Flatten(), layer, *[torch.nn.Softmax(dim=1)] * probabilities)


def compute_distance_ratio(model, inputs, run, norm):
    """Return the mean ratio of the distance found to the exact margin."""
    return np.mean([r.distance / model.margin(x, norm) for r, x in zip(run.records, inputs, strict=True)])


@pytest.mark.parametrize("method", ["auto", "gfcs"])
@pytest.mark.parametrize("probabilities", [False, True])
def test_exact_surrogate_reaches_margin_in_few_queries(method, probabilities):
    model = LinearClassifier(SHAPE, classes=2)
    inputs = model.inputs(1)
    threat = feint.Threat(norm="l2", eps=1.02 * model.margin(inputs[0], "l2"))
    surrogate = create_surrogate(model, probabilities=probabilities)
    (record,) = feint.evaluate(
        model, inputs, model.labels(inputs), threat, method=method, surrogates=surrogate
    ).records
    assert record.status == "fooled"
    assert record.queries == len(model.rows) and record.queries_to_success <= {"auto": 2, "gfcs": 8}[method]


@pytest.mark.parametrize("access", ["scores", "label"])
@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_noisy_surrogate_reduces_distance_and_random_one_costs_little(norm, access):
    model = LinearClassifier(SHAPE, classes=2)
    inputs, threat = model.inputs(6), feint.Threat(access=access, norm=norm)
    baseline_ratio, noisy_ratio, random_ratio = (
        compute_distance_ratio(
            model,
            inputs,
            feint.evaluate(model, inputs, model.labels(inputs), threat, budget=250, surrogates=surrogate),
            norm,
        )
        for surrogate in (None, create_surrogate(model, noise=1), create_surrogate(model, noise=1000))
    )
    assert 1 <= noisy_ratio < 0.7 * baseline_ratio
    assert random_ratio < 1.15 * baseline_ratio


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("eps", [None, 6])
@pytest.mark.parametrize("norm", ["l1", "l0"])
@pytest.mark.parametrize("access", [{"access": "top-k", "k": 1}, {"access": "label"}, {}])
def test_surrogates_support_every_threat_model(access, norm, eps, targeted):
    model = LinearClassifier((3, 5, 7), classes=2)
    inputs = model.inputs(6, np.uint8)
    run = feint.evaluate(
        model,
        feint.Data(inputs, model.labels(inputs), limit=2),
        threat=feint.Threat(norm=norm, eps=eps, **access),
        budget=60,
        targets="next" if targeted else None,
        surrogates=[create_surrogate(model, noise=0.5), create_surrogate(model, noise=1)],
    )
    assert [(record.status, record.failure) for record in run.records] == [("fooled", None)] * 2


def test_attack_succeeds_with_zero_gradient_surrogate():
    model = LinearClassifier(SHAPE, classes=2)
    constant_surrogate = create_surrogate(model)
    constant_surrogate[1].weight.data.zero_()
    for threat in (feint.Threat(eps=0.05), feint.Threat(access="label")):
        run = feint.evaluate(model, model.inputs(2), None, threat, budget=300, surrogates=constant_surrogate)
        assert [(record.status, record.failure) for record in run.records] == [("fooled", None)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gfcs"}, "gfcs needs torch modules"),
        (
            {"method": "square", "surrogates": create_surrogate(LinearClassifier(SHAPE))},
            "would ignore the surrogates",
        ),
        ({"surrogates": np.tanh}, "tanh provides no gradients"),
        (
            {"surrogates": create_surrogate(LinearClassifier(SHAPE, classes=3))},
            "a surrogate has 3 classes and the model 4",
        ),
        ({"surrogates": create_surrogate(LinearClassifier((3, 8, 8)))}, "cannot take the inputs"),
    ],
)
def test_incompatible_surrogates_are_rejected(options, message):
    model = LinearClassifier(SHAPE)
    with pytest.raises(feint.FeintError, match=message):
        feint.evaluate(model, model.inputs(1), None, feint.Threat(norm="l2", eps=1), **options)


def test_surrogate_that_raises_on_input_size_is_rejected():
    class SizeCheckingModule(torch.nn.Module):
        def forward(self, batch):
            raise ValueError("expected 224 pixels")

    model = LinearClassifier(SHAPE)
    with pytest.raises(feint.FeintError, match=r"cannot take the inputs \(expected 224 pixels"):
        feint.evaluate(model, model.inputs(1), None, feint.Threat(), surrogates=SizeCheckingModule())


def test_class_count_mismatch_with_label_only_model_is_reported():
    model, surrogate = (
        LinearClassifier(SHAPE, classes=2),
        create_surrogate(LinearClassifier(SHAPE, classes=2)),
    )
    threat = feint.Threat(access="label", norm="l2")
    run = feint.evaluate(
        lambda batch: model.labels(batch) + 5, model.inputs(1), None, threat, budget=60, surrogates=surrogate
    )
    assert "a surrogate has 2 classes" in run.records[0].failure


def test_targeted_weights_are_proportional_to_log_probability_gradient():
    scores = torch.tensor([[1.0, -2.0, 0.5]], requires_grad=True)
    (gradient,) = torch.autograd.grad(scores.log_softmax(dim=1)[0, 1], scores)
    weights = create_goal_weighting(1, targeted=True)(scores.detach().numpy())
    assert np.allclose(weights, gradient / gradient[0, 1])


@pytest.fixture
def short_training(monkeypatch):
    monkeypatch.setattr("feint.classifiers.methods.auto.transfer_prior.SUBSTITUTE_TRAINING_STEPS", 150)


def test_learned_prior_reduces_distance_and_counts_setup_queries(short_training):
    images, labels = load_fashion_images(250)
    batch_sizes = []

    def compute_logits(batch):
        batch_sizes.append(len(batch))
        return compute_fashion_logits(batch)

    arguments = feint.Data(images, labels, limit=20), None, feint.Threat(access="label", norm="l2")
    baseline_run = feint.evaluate(compute_fashion_logits, *arguments, budget=40)
    learned_run = feint.evaluate(
        compute_logits, *arguments, budget=40, method="auto:learn=200", starts=images
    )
    assert (
        learned_run.setup_queries
        == 200
        == sum(batch_sizes) - sum(record.queries for record in learned_run.records)
    )
    log_ratios = [
        np.log(a.distance / b.distance)
        for a, b in zip(baseline_run.records, learned_run.records, strict=True)
    ]
    assert np.mean(log_ratios) > 0.1


def test_learned_prior_finds_sensitive_region(short_training):
    model = LinearClassifier((1, 16, 16), classes=3)
    model.weights *= (np.arange(256) < 64)[:, None]  # only the top rows affect the logits
    priors = []

    class RecordingAuto(feint.methods.Auto):
        def search(self, task, rng):
            priors.append(task.prepared.prior)
            return super().search(task, rng)

    inputs = model.inputs(40)
    feint.evaluate(
        model,
        inputs[:1],
        model.labels(inputs[:1]),
        feint.Threat(eps=0.1),
        method=RecordingAuto(learn=800),
        starts=inputs,
    )
    row_variances = np.exp(priors[0].log_variance).reshape(16, 16).sum(axis=1)
    assert row_variances[:8].sum() > 0.9 * row_variances.sum()


@pytest.mark.parametrize("learn", [1, 5, 60])
@pytest.mark.parametrize("access", [{"access": "top-k", "k": 1}, {"access": "label", "k": 2}, {}])
def test_learning_is_order_independent_and_within_budget(short_training, access, learn):
    model = LinearClassifier((12,))
    inputs, threat = model.inputs(5), feint.Threat(norm="l2", **access)
    first, second = (
        feint.evaluate(
            model, ordered, model.labels(ordered), threat, budget=40, method=feint.methods.Auto(learn=learn)
        )
        for ordered in (inputs, inputs[::-1])
    )
    assert first.setup_queries <= learn and all(record.is_sound for record in first.records)
    assert list(map(get_reproducible_fields, first.records)) == list(
        map(get_reproducible_fields, second.records[::-1])
    )
