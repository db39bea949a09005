"""The texture search of `auto`, on images too large for gradient estimation."""

import numpy as np
import pytest

import feint
from feint.classifiers.methods.auto.gratings import Grating, GratingSampler

IMAGE_SIDE = 100
GRAY_IMAGES = np.full((3, IMAGE_SIDE, IMAGE_SIDE), 0.5, np.float32)


def compute_contrast(batch):
    """Return the mean difference of rows three apart: at most 2 * eps, with no gradient at a gray image."""
    return np.abs(batch[:, 3:] - batch[:, :-3]).mean(axis=(1, 2))


def classify_by_texture(batch, threshold=0.06):
    margin = 50 * (compute_contrast(batch) - threshold) + 1e-3 * np.sin(
        7 * batch.sum(axis=(1, 2))
    )  # avoids ties
    return np.stack([0 * margin, margin], axis=1)


def classify_by_brightness(batch):
    margin = 20 * (batch.reshape(len(batch), -1).mean(axis=1) - 0.7)
    return np.stack([0 * margin, margin], axis=1)


def test_grating_is_plane_wave():
    wave = Grating(np.pi / 6, 8, np.float32([1, -1])).render_patch(9, 11, np.random.default_rng(3))
    rows, columns = np.indices((9, 11))
    phase = 2 * np.pi * ((rows * 0.5 + columns * 0.75**0.5) / 8 + np.random.default_rng(3).random())
    np.testing.assert_allclose(wave, [np.cos(phase), -np.cos(phase)], atol=1e-5)


@pytest.mark.parametrize("targets", [None, [1]])
def test_texture_search_succeeds_where_square_fails(targets):
    options = {"threat": feint.Threat(eps=0.045), "budget": 150, "targets": targets}
    auto_run, square_run = (
        feint.evaluate(classify_by_texture, GRAY_IMAGES[:1], method=m, **options) for m in ("auto", "square")
    )
    assert auto_run.counts == {"fooled": 1} and square_run.counts == {"held": 1}


@pytest.mark.parametrize("access", ["scores", "label"])
def test_minimum_distance_approaches_optimal_grating(access):
    run = feint.evaluate(classify_by_texture, GRAY_IMAGES, threat=feint.Threat(access=access), budget=300)
    distances = [record.distance for record in run.records]
    assert min(distances) >= 0.03 and np.median(distances) < 0.038


@pytest.mark.parametrize("eps", [None, 0.25])
@pytest.mark.parametrize("access", ["scores", "label"])
def test_texture_insensitive_model_is_fooled_by_fallback_search(access, eps):
    threat = feint.Threat(access=access, eps=eps)
    (record,) = feint.evaluate(classify_by_brightness, GRAY_IMAGES[:1], threat=threat, budget=1000).records
    assert record.status == "fooled" and 0.2 <= record.distance < 0.251


@pytest.mark.parametrize("eps", [False, True])
@pytest.mark.parametrize(("norm", "radius"), [("linf", 20 / 255), ("l2", 7.0)])
@pytest.mark.parametrize("access", [{}, {"access": "top-k", "k": 1}, {"access": "label"}], ids=str)
def test_8_bit_example_is_adversarial_under_every_threat_model(access, norm, radius, eps):
    def compute_logits(batch):
        return classify_by_texture(batch.mean(axis=3) / 255, threshold=0.03)

    image = np.full((1, 97, 130, 3), 128, np.uint8)
    threat = feint.Threat(norm=norm, eps=radius if eps else None, **access)
    (record,) = feint.evaluate(compute_logits, image, threat=threat, budget=200).records
    assert (record.status, record.failure) == ("fooled", None) and record.distance <= radius
    assert compute_logits(record.adversarial[None]).argmax() == 1


def test_spurious_success_on_stochastic_model_is_rejected():
    rng = np.random.default_rng(0)

    def compute_logits(batch):
        return classify_by_texture(batch) + rng.normal(0, 0.1, (len(batch), 2))

    (record,) = feint.evaluate(
        compute_logits, GRAY_IMAGES[:1], threat=feint.Threat(access="label"), budget=600
    ).records
    assert record.random and record.status == "fooled"
    assert compute_contrast(record.adversarial[None]) > 0.057


@pytest.mark.parametrize(
    "threat", [feint.Threat(eps=0.02), feint.Threat(), feint.Threat(access="label")], ids=str
)
def test_texture_search_stops_early_on_linear_model(threat, monkeypatch):
    proposals, propose_direction = [], GratingSampler.propose_direction
    monkeypatch.setattr(
        GratingSampler, "propose_direction", lambda self: proposals.append(1) or propose_direction(self)
    )
    weights = np.kron(np.random.default_rng(0).normal(1, 1, (4, 4)), np.ones((25, 25))) / IMAGE_SIDE**2

    def compute_logits(batch):
        margin = np.einsum("nhw,hw->n", batch - 0.5, weights) - 0.03
        return np.stack([0 * margin, margin], axis=1)

    feint.evaluate(compute_logits, GRAY_IMAGES[:1], threat=threat, budget=200)
    assert 0 < len(proposals) <= 15
