"""The cosine basis, and the gradient posterior defined over it."""

import numpy as np
import pytest

from feint.optim.cosine_basis import CosineBasis
from feint.optim.gradient_posterior import GradientPosterior
from feint.optim.gradient_prior import GradientPrior, select_uncertain_basis_vectors


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 21, 28), (4, 5, 1), (1, 1, 1), (3, 120, 200)])
def test_cosine_basis_is_orthonormal(shape):
    basis = CosineBasis(shape, flat=False)
    coefficients = np.random.default_rng(0).standard_normal((2, basis.size), dtype=np.float32)
    pixels = basis.to_pixels(coefficients)
    assert np.allclose(basis.to_coefficients(pixels), coefficients, atol=1e-4)
    assert np.square(pixels).sum() == pytest.approx(np.square(coefficients).sum(), rel=1e-4)
    assert basis.size == np.prod(shape) or 27_000 < basis.size < 32_000


@pytest.mark.parametrize("band", [(0, 0.35), (1, 1.5)])
def test_posterior_learns_frequency_band_of_gradient(band):
    rng, prior = np.random.default_rng(0), GradientPrior(CosineBasis((1, 32, 32), flat=False))
    is_in_band = (band[0] <= prior.frequency) & (prior.frequency < band[1])
    gradient = (rng.standard_normal(1024) * np.where(is_in_band, 1, 0.03)).astype(np.float32)
    posterior = GradientPosterior(prior, score_count=1)
    for _ in range(60):
        steps = select_uncertain_basis_vectors(posterior.sample_variance(rng), 3, rng)
        posterior.update(steps, steps @ gradient[:, None], np.ones(1, np.float32), reliability=1)
    cosine = posterior.mean[0] @ gradient / np.linalg.norm(posterior.mean) / np.linalg.norm(gradient)
    assert cosine**2 > 0.5  # 180 uniformly chosen basis vectors would give 0.18
