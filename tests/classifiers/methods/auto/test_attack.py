"""The `auto` attack on models whose minimum adversarial distance is known."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import linprog

import feint
from feint.classifiers.methods.auto.lp_ball import LpBall
from tests.classifiers.victims import LinearClassifier, compute_fashion_logits, load_fashion_images


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("shape", [(3, 5, 5), (20,)])
@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("access", ["scores", "label"])
def test_minimum_distance_approaches_linear_margin_from_above(access, norm, shape, classes):
    model = LinearClassifier(shape, classes)
    inputs = model.inputs(2)
    run = feint.evaluate(
        model, inputs, model.labels(inputs), feint.Threat(access=access, norm=norm), budget=2500
    )
    for record, x in zip(run.records, inputs, strict=True):
        # Labels do not show which class is nearest, so a decision-based search may converge to another.
        reached_margin = model.margin(x, norm, record.fooled_as if access == "label" else None)
        assert (
            model.margin(x, norm) * (1 - 1e-9)
            <= record.distance
            < {"l2": 1.05, "linf": 1.1}[norm] * reached_margin
        )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("norm", "radius"), [("linf", 0.2), ("l1", 1.5)])
def test_maximize_linear_matches_linear_program(norm, radius, seed):
    rng = np.random.default_rng(seed)
    x, gradient = rng.random((2, 3, 4), np.float32), rng.standard_normal((2, 3, 4), np.float32)
    task = SimpleNamespace(
        x=x, perturbation_bounds=(-x, 1 - x), threat=feint.Threat(norm=norm), quantization_step=0
    )
    (perturbation,) = LpBall(task, rng).maximize_linear(gradient[None], radius, 1e4)
    upper_bounds = np.where(gradient > 0, 1 - x, x).ravel()
    constraints = (
        {"A_ub": np.eye(24), "b_ub": [radius] * 24}
        if norm == "linf"
        else {"A_ub": np.ones((1, 24)), "b_ub": [radius]}
    )
    solution = linprog(
        -np.abs(gradient).ravel(), bounds=[(0, bound) for bound in upper_bounds], **constraints
    )
    assert np.vdot(perturbation, gradient) == pytest.approx(-solution.fun, rel=1e-3)


def test_auto_needs_fewer_queries_than_square_on_real_network():
    images, labels = load_fashion_images(30)
    threat = feint.Threat(norm="l2", eps=0.5)
    auto = feint.evaluate(compute_fashion_logits, images, labels, threat, budget=200)
    square = feint.evaluate(compute_fashion_logits, images, labels, threat, budget=400, method="square")
    assert auto.counts["fooled"] >= square.counts["fooled"] > 0


def test_restart_escapes_misleading_gradient():
    """The second-ranked class is unreachable, but a class with a much lower clean score is reachable."""
    model = LinearClassifier((1, 6, 6), classes=2)
    inputs = np.full((3, 1, 6, 6), 0.5, np.float32) + np.float32([0, 1e-3, 2e-3])[:, None, None, None]
    max_logit_change = 0.1 * np.abs(model.weights[:, 1]).sum()

    def compute_decoy_logits(batch):
        first, second = model.logits(batch).T
        return np.stack(
            [0 * first, 0.01 * np.tanh(first) - 0.02, 50 * (second - 0.85 * max_logit_change)], axis=1
        )

    assert feint.evaluate(compute_decoy_logits, inputs, None, feint.Threat(eps=0.1), budget=1500).counts == {
        "fooled": 3
    }


def test_initially_untracked_competitor_is_found():
    model = LinearClassifier((1, 6, 6), classes=60)
    model.weights[:, :59] *= 1e-3
    bias = np.append(-np.linspace(0, 0.5, 59) - 0.2 * (np.arange(59) > 0), -0.6)
    inputs = np.full((1, 1, 6, 6), 0.5, np.float32)
    run = feint.evaluate(
        lambda batch: model.logits(batch) + bias, inputs, None, feint.Threat(eps=0.05), budget=600
    )
    assert run.records[0].fooled_as == 59


@pytest.mark.parametrize("value", [0, 255])
@pytest.mark.parametrize("access", ["scores", "label"])
@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0"])
def test_attack_succeeds_on_constant_image(norm, access, value):
    run = feint.evaluate(
        compute_fashion_logits,
        np.full((1, 28, 28), value, np.uint8),
        None,
        feint.Threat(access=access, norm=norm),
        budget=200,
    )
    assert (run.records[0].status, run.records[0].failure) == ("fooled", None)


@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1e12, 1e25])
def test_attack_is_insensitive_to_logit_scale(scale):
    model = LinearClassifier((1, 8, 8))
    inputs = model.inputs(1)
    margin = model.margin(inputs[0], "l2")

    def compute_logits(batch):
        return scale * model.logits(batch)

    for eps in (1.15 * margin, None):
        threat = feint.Threat(norm="l2", eps=eps)
        runs = [
            feint.evaluate(compute_logits, inputs, None, threat, budget=200, seed=seed) for seed in range(3)
        ]
        assert [run.counts for run in runs] == [{"fooled": 1}] * 3
        # At any scale, single seeds range from about 1.07 to 1.2 times the margin.
        assert np.median([run.records[0].distance for run in runs]) < 1.2 * margin


@pytest.mark.parametrize("access", ["scores", "label"])
def test_uniform_sampling_finds_isolated_region_in_one_dimension(access):
    def compute_logits(batch):
        margin = np.where(np.abs(batch[:, 0] - 0.463) < 0.002, 1, batch[:, 0] - 0.7)
        return np.stack([0 * margin, margin], axis=1)

    run = feint.evaluate(
        compute_logits, np.float32([[0.5]]), None, feint.Threat(access=access, eps=0.1), budget=500
    )
    assert run.counts == {"fooled": 1}


def test_starting_point_keeps_frequencies_outside_truncated_basis():
    checkerboard = np.indices((200, 200)).sum(axis=0) % 2 * 2 - 1.0

    def compute_logits(batch):
        margin = (
            np.einsum("nhw,hw->n", batch, checkerboard) / checkerboard.size
            + 0.2 * (batch.mean(axis=(1, 2)) - 0.5)
            - 0.02
        )
        return np.stack([0 * margin, margin], axis=1)

    x, start = np.full((1, 200, 200), 0.5, np.float32), (0.5 + 0.3 * checkerboard[None]).astype(np.float32)
    threat = feint.Threat(access="label", norm="l2")
    (record,) = feint.evaluate(compute_logits, x, None, threat, budget=150, targets=[1], starts=start).records
    assert record.failure is None and record.distance < 0.02 * 200 * 1.06


@pytest.mark.parametrize("eps", [False, True])
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(("norm", "radius"), [("linf", 0.1), ("l2", 0.6), ("l1", 3), ("l0", 8)])
@pytest.mark.parametrize("access", [{}, {"access": "top-k", "k": 2}, {"access": "label"}], ids=str)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 5, 7), np.uint8), ((30,), np.float32)])
def test_attack_succeeds_under_every_threat_model(shape, dtype, access, norm, radius, targeted, eps):
    model = LinearClassifier(shape, classes=3)
    pool = model.inputs(12, dtype)
    threat = feint.Threat(norm=norm, eps=radius if eps else None, **access)
    data = feint.Data(pool, model.labels(pool), limit=1)
    (record,) = feint.evaluate(
        model, data, threat=threat, budget=400 if eps else 120, targets="next" if targeted else None
    ).records
    assert (record.status, record.failure) == ("fooled", None)
    assert record.distance <= radius * (1 + (not eps))


def test_targeted_score_based_attack_needs_no_starting_point():
    model = LinearClassifier((1, 8, 8), classes=3)
    inputs = model.inputs(1)
    target = (model.labels(inputs) + 1) % 3
    run = feint.evaluate(
        model, inputs, model.labels(inputs), feint.Threat(norm="l2"), budget=200, targets=target
    )
    assert run.records[0].fooled_as == target[0]


@pytest.mark.parametrize("threat", [feint.Threat(eps=1e-4), feint.Threat(access="label", norm="l2")])
def test_memory_does_not_grow_with_budget(threat):
    model = LinearClassifier((3, 16, 16))
    inputs, peaks = model.inputs(1), []
    for budget in (50, 700, 2800):  # the first run fills the caches
        tracemalloc.start()
        feint.evaluate(model.logits, inputs, None, threat, budget=budget)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (
        peaks[2] - peaks[1] < 2100 * inputs.nbytes / 5
    )  # only the query cache grows, by a few bytes per query


@pytest.mark.parametrize("targets", [None, [1]])
def test_robust_input_is_held_after_score_based_search(targets):
    model = LinearClassifier((1, 8, 8))
    run = feint.evaluate(
        lambda batch: model.logits(batch) + np.array([1000, 0, 0, 0]),
        model.inputs(1),
        None,
        feint.Threat(eps=0.01),
        budget=2000,
        targets=targets,
    )
    assert run.counts == {"held": 1}
