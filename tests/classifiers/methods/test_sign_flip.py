import numpy as np

from tests.classifiers.methods.helpers import HyperplaneClassifier, run_decision_based_attack


def test_sign_flip_converges_on_smooth_weights_with_odd_image_size():
    model = HyperplaneClassifier((3, 7, 9), np.uint8)
    model.weights = np.repeat([1.0, -1.0, 1.0], 63)
    model.margin = 189 * 9.9 / 255
    assert 10 / 255 <= run_decision_based_attack(model, "sign-flip", "linf", budget=1500).distance < 20 / 255
