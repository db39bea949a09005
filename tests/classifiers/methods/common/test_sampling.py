import math

import numpy as np
import pytest
import torch
from scipy import stats

from feint.classifiers.methods.common import sampling
from feint.classifiers.methods.common.sampling import CoarseGrid


def test_gaussian_and_ball_samples_pass_kolmogorov_smirnov_test():
    rng = np.random.default_rng(0)
    assert stats.kstest(sampling.sample_gaussian(rng, (20_001,)), "norm").pvalue > 0.01
    radii = np.linalg.norm(sampling.sample_unit_ball(rng, (5000, 3)), axis=1)
    assert stats.kstest(radii**3, "uniform").pvalue > 0.01


def test_gaussian_blocks_have_moments_and_correlations_of_independent_samples():
    rows = sampling.sample_gaussian_blocks(np.random.default_rng(0), (200, 3000))
    assert abs(rows.mean()) < 0.01 and abs(rows.std() - 1) < 0.01 and abs((rows**4).mean() - 3) < 0.1
    correlations = np.corrcoef(rows)[np.triu_indices(200, 1)]
    assert correlations.std() * 3000**0.5 == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("prefetch", [False, True])
def test_gaussian_samples_are_independent_of_chunking(prefetch):
    shape = (3, 10, 10)
    sample_count = 3 * sampling.LOOKUP_CHUNK_SIZE // math.prod(shape)
    expected = sampling.sample_gaussian(np.random.default_rng(0), (sample_count, *shape))
    samples = sampling.iterate_gaussians(np.random.default_rng(0), shape, prefetch=prefetch)
    assert np.array_equal(expected, [next(samples) for _ in range(sample_count)])


def test_grid_upsampling_matches_torch_and_downsampling_is_its_transpose():
    rng, grid = np.random.default_rng(0), CoarseGrid((3, 21, 30), side=7)
    cells, pixels = rng.random(grid.shape), rng.random((3, 21, 30))
    expected = torch.nn.functional.interpolate(torch.tensor(cells[None]), (21, 30), mode="bilinear")[0]
    np.testing.assert_allclose(grid.upsample(cells), expected, atol=1e-6)
    inner_product = np.vdot(grid.upsample(cells), pixels)
    assert inner_product == pytest.approx(np.vdot(cells, grid.downsample_gradient(pixels)))


def test_grid_does_not_reduce_feature_vectors():
    assert not CoarseGrid((1, 1, 500), side=7).is_coarse
