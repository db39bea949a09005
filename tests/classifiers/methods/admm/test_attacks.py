import numpy as np
import pytest

import feint
from feint import Threat
from tests.classifiers.methods.helpers import select_most_robust_input
from tests.classifiers.victims import LinearClassifier, compute_fashion_logits, load_fashion_images


def attack_linear_model(method, threat, budget):
    """Return a binary linear model, the attacked input, its record and the perturbation."""
    model = LinearClassifier((1, 8, 8), classes=2)
    pool = model.inputs(20)
    x = select_most_robust_input(model, pool)
    run = feint.evaluate(model, x[None], None, threat, method=method, budget=budget, starts=pool)
    (record,) = run.records
    assert (record.status, record.failure) == ("fooled", None)
    return model, x, record, record.adversarial - x


@pytest.mark.parametrize(
    ("method", "access", "budget", "max_ratio"),
    [
        ("zo-admm", "scores", 3000, 1.1),
        ("zo-admm:rho=50,gamma=1,alpha=50,nu=0.5", "scores", 5000, 1.2),
        ("zo-admm", "label", 4000, 1.1),
        ("zo-admm:samples=1", "label", 4000, 1.1),
        ("zo-admm:mu=0.1,nu=0.1,rho=10,gamma=0.1,alpha=10", "label", 20_000, 1.5),
        ("bo-zo-admm", "scores", 3000, 1.1),
        ("bo-admm", "scores", 150, 2),
        ("bo-admm:ard=true", "scores", 150, 2),
    ],
)
def test_minimum_l2_distance_approaches_exact_margin(method, access, budget, max_ratio):
    model, x, record, _ = attack_linear_model(method, Threat(access=access, norm="l2"), budget)
    assert 1 - 1e-5 < record.distance / model.margin(x, "l2") < max_ratio


def test_l0_distance_is_within_one_pixel_of_optimum():
    model, x, record, _ = attack_linear_model("zo-admm", Threat(norm="l0"), 3000)
    logits = model.logits(x[None])[0]
    gradient = model.weights[:, logits.argmin()] - model.weights[:, logits.argmax()]
    margin_decreases = np.sort(np.maximum(gradient * (1 - x.ravel()), -gradient * x.ravel()))[::-1]
    assert record.distance <= np.searchsorted(np.cumsum(margin_decreases), np.ptp(logits)) + 2


def test_l1_attack_has_lower_l1_norm_than_l0_attack_on_color_images():
    model = LinearClassifier((3, 16, 16), classes=2)
    x = select_most_robust_input(model, model.inputs(20))
    l1_norms = {}
    for norm in ("l0", "l1"):
        run = feint.evaluate(model, x[None], None, Threat(norm=norm), method="zo-admm", budget=3000)
        l1_norms[norm] = np.abs(run.records[0].adversarial - x).sum()
    assert l1_norms["l1"] < l1_norms["l0"]


def test_explicit_mu_smooths_all_probes_with_same_noise():
    method = "zo-admm:mu=0.1,directions=5,samples=3"
    model, *_ = attack_linear_model(method, Threat(access="label", norm="l2"), 100)
    copies = next(batch for batch in model.batches if len(batch) == 15).reshape(5, 3, -1)
    noise = copies - copies.mean(axis=1, keepdims=True)
    assert 0.05 < np.linalg.norm(noise, axis=2).mean() < 0.1
    assert np.median(np.abs(noise - noise[0])[1:]) < 1e-6


def test_decision_based_l0_perturbation_is_sparse():
    _, _, record, _ = attack_linear_model("zo-admm", Threat(access="label", norm="l0"), 4000)
    assert record.distance <= 10


def test_elastic_net_sparsity_is_between_l1_and_l2():
    def compute_l1_to_l2_ratio(distortion):
        *_, perturbation = attack_linear_model(
            f"zo-admm:distortion={distortion},beta=10", Threat(norm="l1"), 5000
        )
        return np.abs(perturbation).sum() / np.linalg.norm(perturbation)

    assert compute_l1_to_l2_ratio("l1") < compute_l1_to_l2_ratio("elastic-net") < compute_l1_to_l2_ratio("l2")


def test_each_distortion_minimizes_its_norm_on_neural_network():
    images, labels = load_fashion_images(3)
    mean_norms = np.zeros((3, 3))  # rows: the minimized norm; columns: the measured norm
    for row, norm in enumerate(("l0", "l1", "l2")):
        run = feint.evaluate(
            compute_fashion_logits, images, labels, Threat(norm=norm), method="zo-admm", budget=4000
        )
        perturbations = np.array([record.adversarial for record in run.records]) / 255 - images / 255
        for order in range(3):
            mean_norms[row, order] = np.linalg.norm(perturbations.reshape(3, -1), order, axis=1).mean()
    assert mean_norms[:, 0].argmin() == 0 and mean_norms[0, 0] < 30
    assert mean_norms[1, 1] < mean_norms[2, 1]
    assert mean_norms[:, 2].argmin() == 2


@pytest.mark.parametrize("method", ["zo-admm", "bo-zo-admm", "zoo", "autozoom"])
@pytest.mark.parametrize("kappa", [0, 3])
def test_iterates_converge_to_margin_kappa(method, kappa):
    model, _, record, _ = attack_linear_model(f"{method}:kappa={kappa}", Threat(norm="l2"), 4000)
    logits = model.logits(model.rows[-1000:])
    assert np.median(logits[:, 1 - record.label] - logits[:, record.label]) == pytest.approx(kappa, abs=0.5)


@pytest.mark.parametrize(("method", "norm"), [("zo-admm", "l0"), ("zo-admm", "l1"), ("bo-zo-admm", "l2")])
def test_linf_setting_bounds_every_query(method, norm):
    model, x, _, _ = attack_linear_model(f"{method}:linf=0.1", Threat(norm=norm), 1000)
    assert 0.099 < np.abs(model.rows - x).max() <= 0.1


def test_bayesian_phase_reduces_queries_to_first_success():
    def count_queries_to_first_success(method):
        _, _, record, _ = attack_linear_model(method, Threat(norm="l2"), 1000)
        return record.trace[0][0]

    assert count_queries_to_first_success("bo-zo-admm") < count_queries_to_first_success("zo-admm") / 3
