from types import SimpleNamespace

import numpy as np
import pytest

from feint.classifiers.methods.common import sampling
from feint.classifiers.methods.common.gradients import GradientEstimator, estimate_boundary_normal
from feint.classifiers.methods.common.sampling import sample_gaussian, sample_gaussian_blocks
from feint.optim.norms import normalize_l2
from tests.classifiers.methods.helpers import create_task, run_generator

SHAPE = (3, 10, 10)
DIMENSION = 300
TRUE_GRADIENT = np.random.default_rng(0).standard_normal(SHAPE)
ESTIMATOR_NAMES = ["estimate_one_sided_gradient", "estimate_nes_gradient"]


def query_losses(points):
    """An objective that returns the values sent by the test."""
    return (yield points)


def create_constant_task(shape, level=128, *, is_quantized=False):
    return create_task(np.full(shape, level / 255, np.float32), is_quantized=is_quantized)


def sample_estimates(name, direction_count, repeat_count, *, transform=lambda loss: loss, **task_options):
    task = create_constant_task(SHAPE, **task_options)
    estimate_gradient = getattr(GradientEstimator(task, np.random.default_rng(1), 1e-3), name)

    def compute_losses(points):
        return transform(np.tensordot(task.clip_and_quantize(points), TRUE_GRADIENT, axes=3))

    searches = (estimate_gradient(query_losses, task.x, direction_count) for _ in range(repeat_count))
    return [run_generator(search, compute_losses)[0] for search in searches]


def compute_cosine(gradient):
    return np.vdot(normalize_l2(gradient), normalize_l2(TRUE_GRADIENT))


def run_against_hyperplane(search, task, weights):
    """Run `search` with a decision boundary through the input. Return its result and its batch sizes."""

    def classify_points(points):
        sent = task.clip_and_quantize(points)
        return SimpleNamespace(sent=sent, fooled=np.tensordot(sent - task.x, weights, 3) > 0)

    normal, batches = run_generator(search, classify_points)
    return normal, [len(batch) for batch in batches]


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_estimate_cosine_mean_and_norm_match_theory(name, is_quantized):
    estimates = sample_estimates(name, 25, 300, is_quantized=is_quantized)
    gradients = [estimate.gradient for estimate in estimates]
    expected_cosine = (25 / (25 + DIMENSION + 1)) ** 0.5
    assert np.mean(list(map(compute_cosine, gradients))) == pytest.approx(expected_cosine, rel=0.05)
    projection = np.vdot(np.mean(gradients, axis=0), TRUE_GRADIENT) / np.vdot(TRUE_GRADIENT, TRUE_GRADIENT)
    assert projection == pytest.approx(1, abs=0.05)
    mean_norm = np.mean([estimate.true_norm for estimate in estimates])
    assert mean_norm == pytest.approx(np.linalg.norm(TRUE_GRADIENT), rel=0.07)


def test_one_sided_estimate_uses_spherical_probes_and_zo_admm_formula():
    task, nu = create_task(np.full(SHAPE, 0.5, np.float32)), 0.5
    estimator = GradientEstimator(task, np.random.default_rng(0), nu / DIMENSION**0.5)
    estimate, (probes,) = run_generator(
        estimator.estimate_one_sided_gradient(query_losses, task.x, 20, 0.0),
        lambda points: np.tensordot(points - task.x, TRUE_GRADIENT, axes=3),
    )
    directions = (probes - task.x) / nu
    np.testing.assert_allclose(np.linalg.norm(directions.reshape(20, -1), axis=1), 1, rtol=1e-5)
    loss_differences = nu * np.tensordot(directions, TRUE_GRADIENT, axes=3)
    expected = DIMENSION / (nu * 20) * np.tensordot(loss_differences, directions, 1)
    np.testing.assert_allclose(estimate.gradient, expected, atol=1e-3)


def test_clipping_at_lower_bound_does_not_bias_direction():
    estimates = sample_estimates("estimate_one_sided_gradient", 25, 300, level=0)
    assert compute_cosine(np.mean([estimate.gradient for estimate in estimates], axis=0)) > 0.95


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_probe_width_grows_until_rounded_scores_differ(name):
    clean_loss = 128 / 255 * TRUE_GRADIENT.sum()
    estimates = sample_estimates(name, 25, 40, transform=lambda loss: np.round(loss - clean_loss))
    assert not estimates[0].gradient.any()
    assert compute_cosine(sum(estimate.gradient for estimate in estimates)) > 0.3


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_estimate_is_independent_of_batch_size(name, monkeypatch):
    (expected,) = sample_estimates(name, 20, 1)
    monkeypatch.setattr(sampling, "BATCH_BYTES", 6 * DIMENSION * 4)
    np.testing.assert_allclose(sample_estimates(name, 20, 1)[0].gradient, expected.gradient, atol=1e-3)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("sample_noise", [sample_gaussian, sample_gaussian_blocks])
def test_boundary_normal_matches_hyperplane_weights(is_quantized, sample_noise):
    task, rng = create_constant_task((2, 3, 5), is_quantized=is_quantized), np.random.default_rng(0)
    weights = rng.standard_normal(task.x.shape)
    search = estimate_boundary_normal(task, task.x, lambda n: sample_noise(rng, (n, 2, 3, 5)) / 255, 2000)
    normal, batch_sizes = run_against_hyperplane(search, task, weights)
    assert batch_sizes == [2000]
    assert np.vdot(normal, weights) > 0.97 * np.linalg.norm(weights)


def test_boundary_probes_of_large_image_are_split_into_batches():
    shape, rng = (3, 224, 224), np.random.default_rng(0)
    task = create_constant_task(shape)
    search = estimate_boundary_normal(task, task.x, lambda n: sample_gaussian(rng, (n, *shape)) / 1000, 30)
    _, batch_sizes = run_against_hyperplane(search, task, task.x)
    assert sum(batch_sizes) == 30
    assert max(batch_sizes) * task.x.nbytes < 1e7
