import numpy as np
import pytest
from scipy.special import softmax

import feint
from feint import Threat
from tests.classifiers.victims import LinearClassifier, compute_fashion_logits, load_fashion_images


@pytest.mark.parametrize(
    ("access", "k"), [("scores", None), ("top-k", 1), ("top-k", 3), ("label", None), ("label", 3)]
)
def test_targeted_attack_succeeds_on_8_bit_network_at_each_access_level(access, k):
    images, labels = load_fashion_images(60)
    run = feint.evaluate(
        lambda batch: softmax(compute_fashion_logits(batch), axis=1),
        images[:2],
        labels[:2],
        Threat(access=access, k=k, norm="linf", eps=0.2),
        method="nes",
        budget=20_000,
        targets=(labels[:2] + 1) % 10,
        starts=feint.Data(images, labels),
    )
    assert run.success_rate == 1


def test_probes_are_antithetic_with_standard_deviation_sigma():
    model = LinearClassifier()
    x = model.inputs(1)
    feint.evaluate(model, x, None, Threat(eps=1e-4), method="nes:sigma=0.002,pairs=10", budget=40)
    clean, probes, iterate = model.batches[:3]
    np.testing.assert_allclose(probes[:10] - clean, clean - probes[10:], atol=1e-6)
    assert np.std(probes - clean) == pytest.approx(0.002, rel=0.05)
    np.testing.assert_allclose(np.abs(iterate - clean), 1e-4 / 5, atol=1e-7)


def test_adversarial_point_outside_eps_is_not_a_success():
    model = LinearClassifier(classes=2)
    pool = model.inputs(20)
    min_distance, targets = model.margin(pool[0], "linf"), 1 - model.labels(pool[:1])
    threat = Threat(access="top-k", k=1, eps=min_distance / 2)
    run = feint.evaluate(
        model, pool[:1], None, threat, method="nes", budget=8000, targets=targets, starts=pool
    )
    (record,) = run.records
    assert (record.status, record.adversarial) == ("held", None)
    assert min_distance <= record.trace[-1][1] < 1.5 * min_distance


def test_missing_starting_point_is_reported_as_error():
    model = LinearClassifier()
    x = model.inputs(1)
    threat, targets = Threat(access="label", eps=0.1), (model.labels(x) + 1) % 4
    (record,) = feint.evaluate(model, x, None, threat, method="nes", targets=targets).records
    assert record.status == "error" and "no start" in record.reason
