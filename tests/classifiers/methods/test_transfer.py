import numpy as np
import pytest
import torch

import feint
from feint import Threat
from tests.classifiers.methods.helpers import FAST_TRANSFER
from tests.classifiers.victims import LinearClassifier


@pytest.mark.parametrize(("shape", "dtype"), [((12,), np.float32), ((8, 10, 1), np.uint8)])
@pytest.mark.parametrize("threat", [Threat(access="label", eps=0.1), Threat(access="label", norm="l2")])
def test_transfer_succeeds_and_counts_setup_queries(shape, dtype, threat):
    model, rng_state = LinearClassifier(shape, classes=2), torch.get_rng_state()
    pool = model.inputs(200, dtype)
    method = f"{FAST_TRANSFER},queries=500"
    run = feint.evaluate(model, pool[:4], None, threat, method=method, budget=30, starts=pool)
    assert run.success_rate == 1 and not run.white_box
    assert run.setup_queries == 400
    assert len(model.rows) == run.setup_queries + sum(record.queries for record in run.records)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_single_class_substitute_is_reported_as_error():
    x, threat = np.full((1, 3, 40, 40), 0.5, np.float32), Threat(access="label", eps=0.1)
    run = feint.evaluate(lambda batch: np.zeros(len(batch), int), x, None, threat, method=FAST_TRANSFER)
    assert run.records[0].status == "error" and "substitute" in run.records[0].reason
