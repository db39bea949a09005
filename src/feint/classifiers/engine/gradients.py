"""Compute the loss gradients that white-box methods receive with their responses."""

import numpy as np
from scipy.special import softmax

from feint.classifiers.models.base import GradientFunction
from feint.classifiers.scores import compute_log_scores
from feint.core.arrays import MIN_PROBABILITY, Array


def compute_loss_gradients(
    differentiate: GradientFunction,
    batch: Array,
    reference_classes: Array,
    is_probability: Array,
    uses_margin: Array,
    is_targeted: bool,
) -> tuple[Array, Array]:
    """Run the model forward and backward on `batch`.

    Args:
        differentiate: The model adapter's vector-Jacobian product.
        batch: The model's input, with n rows.
        reference_classes: Each row's target class, or its true class if untargeted, shape (n,).
        is_probability: Whether each row's output holds probabilities, shape (n,).
        uses_margin: Whether each row's loss is the margin, not the cross-entropy, shape (n,).
        is_targeted: Whether success means predicting the reference class.

    Returns:
        The model's output, and the finite gradient of each row's loss, shape (n, C, H, W).
    """

    def differentiate_loss(output: Array) -> Array:
        output = output.reshape(len(batch), -1)
        scores, is_valid = compute_log_scores(output, is_probability)
        classes = np.arange(scores.shape[1])
        is_reference = classes == reference_classes[:, None]
        is_competing = classes == np.where(is_reference, -np.inf, scores).argmax(axis=1)[:, None]
        margin_gradient = (is_competing * 1.0 - is_reference) * (1 if is_targeted else -1)
        entropy_gradient = softmax(scores, axis=1) * ~is_reference
        # The reference class gets minus the sum of the others: p - 1 rounds to 0 on a confident model.
        entropy_gradient -= is_reference * entropy_gradient.sum(axis=1, keepdims=True)
        gradient = np.where(uses_margin[:, None], margin_gradient, entropy_gradient) * is_valid[:, None]
        return gradient / np.where(is_probability[:, None], np.fmax(output, MIN_PROBABILITY), 1)

    output, gradients = differentiate(batch, differentiate_loss)
    return output, np.nan_to_num(gradients, posinf=0, neginf=0)
