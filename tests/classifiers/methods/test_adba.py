import numpy as np
import pytest

from feint.classifiers.methods.adba import _iterate_block_splits
from tests.classifiers.methods.helpers import HyperplaneClassifier, run_decision_based_attack


def test_adba_finds_exact_linf_margin():
    model = HyperplaneClassifier((1, 5, 8), norm="linf", distance=0.03)
    record = run_decision_based_attack(model, "adba", "linf", budget=1000)
    assert record.distance == pytest.approx(0.03, rel=2e-3)


def test_adba_finds_minimum_number_of_quantization_levels():
    model = HyperplaneClassifier((8, 8), np.uint8, norm="linf", distance=4.7 / 255)
    assert run_decision_based_attack(model, "adba", "linf", budget=1000).distance == pytest.approx(5 / 255)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 40, 64, 784, 3072])
def test_sweep_flips_every_coordinate_individually(size):
    splits = _iterate_block_splits(size)
    halves = [half for start, middle, stop in splits for half in ((start, middle), (middle, stop))]
    assert sorted(start for start, stop in halves if stop - start == 1) == list(range(size))
