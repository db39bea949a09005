"""Input noise weakens the search, so it cannot pass the gate by itself."""

import numpy as np
import pytest

import feint


@pytest.mark.parametrize(("noise_std", "expected_outcome"), [(1e-3, "passed"), (0.05, "inconclusive")])
def test_gate_is_inconclusive_only_if_noise_changes_labels(noise_std, expected_outcome):
    rng = np.random.default_rng(0)

    def classify(batch):
        logit = batch.reshape(len(batch), -1).mean(axis=1) - 0.5 + rng.normal(0, noise_std, len(batch))
        return np.column_stack([logit, -logit])

    # At eps 0.1, the worst case of the last input is 0.04 from the decision boundary.
    images = np.stack([np.full((1, 4, 4), level, np.float32) for level in (0.9, 0.9, 0.9, 0.64)])
    model = feint.Model(classify, random=True)
    run = feint.evaluate(model, images, [0] * 4, feint.Threat(eps=0.1), budget=400)
    assert feint.gate(run, 0.5).outcome == expected_outcome
    assert feint.gate(run, 0.5, fixed_budget=True).outcome == "passed"
    assert ("labels are stochastic" in feint.gate(run, 0.5).reason) == (expected_outcome == "inconclusive")
