"""Abstentions on a minority of the queries also blind a search."""

import zlib

import numpy as np
import pytest

import feint


@pytest.mark.parametrize(("abstention_percentage", "expected_outcome"), [(5, "passed"), (40, "inconclusive")])
def test_gate_outcome_depends_on_abstention_fraction(abstention_percentage, expected_outcome):
    def classify(batch):  # class 2 is the abstention, on a pseudorandom subset of the perturbed inputs
        rows = batch.reshape(len(batch), -1)
        is_refused = [
            np.ptp(row) > 0 and zlib.crc32(row.tobytes()) % 100 < abstention_percentage for row in rows
        ]
        logit = (rows - 0.5) @ np.linspace(0, 1, rows.shape[1])
        return np.column_stack([logit, -logit, np.where(is_refused, 1e3, -1e3)])

    images = np.stack([np.full((1, 8, 8), level, np.float32) for level in (0.8, 0.2)])
    model = feint.Model(classify, abstain=2)
    run = feint.evaluate(model, images, [0, 1], feint.Threat(eps=0.1), budget=300)
    result = feint.gate(run, 0.5, fixed_budget=True)
    assert (result.outcome, result.value) == (expected_outcome, 1)
