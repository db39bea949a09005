"""The substitute model of transfer-based attacks: a small CNN trained on query results. Requires torch."""

import numpy as np
import torch
from torch import nn

from feint.classifiers.methods.base import FIRST_UNLISTED_CLASS, ScoreWeighting
from feint.classifiers.methods.common.sampling import CoarseGrid
from feint.core.arrays import Array
from feint.core.torch_utils import compute_input_gradient

BATCH_SIZE = 64
"""The number of examples per training step."""
LEARNING_RATE = 2e-3
"""Adam's learning rate."""
HIDDEN_UNITS = 100
"""The width of the first dense layer."""
UNSEEN_CLASS_LOGIT = -1e3
"""The logit reported for classes that are absent from the training set."""


class Substitute:
    """A network that is trained, on construction, to imitate the model on downsampled inputs.

    Args:
        grid: The resolution of the network's inputs.
        inputs: Training inputs at that resolution, shape (n, C, h, w).
        labels: Predicted classes, shape (n,), or (n, k) with `probabilities`.
        step_count: Number of Adam steps.
        rng: Seeds the initialization and the minibatches. Torch's global generator is left unchanged.
        probabilities: Soft targets for `labels`, shape (n, k).

    Attributes:
        classes: The sorted distinct `labels`, one per output of the network.
    """

    def __init__(
        self,
        grid: CoarseGrid,
        inputs: Array,
        labels: Array,
        step_count: int,
        rng: np.random.Generator,
        probabilities: Array | None = None,
    ) -> None:
        self._grid = grid
        self.classes, columns = np.unique(labels, return_inverse=True)
        output_count = max(len(self.classes), 2)
        targets: Array = columns
        if probabilities is not None:
            targets = np.zeros((len(inputs), output_count), np.float32)
            np.put_along_axis(targets, columns.reshape(labels.shape), probabilities, axis=1)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(int(rng.integers(1 << 62)))
            self._network = _build_network(grid.shape, output_count)
            input_tensor, target_tensor = torch.from_numpy(inputs - 0.5), torch.from_numpy(targets)
            optimizer = torch.optim.Adam(self._network.parameters(), lr=LEARNING_RATE)
            for rows in torch.randint(len(inputs), (step_count, min(BATCH_SIZE, len(inputs)))):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(self._network(input_tensor[rows]), target_tensor[rows])
                torch.autograd.backward(loss)
                optimizer.step()

    def compute_margins(self, inputs: Array, labels: Array) -> tuple[Array, Array]:
        """Compute the logit margin of each label over its strongest competing class.

        Args:
            inputs: Downsampled inputs, shape (n, C, h, w).
            labels: One of `classes` per input, shape (n,).

        Returns:
            The margins, shape (n,), and their gradients, shape (n, C, h, w).
        """
        rows, columns = np.arange(len(inputs)), np.searchsorted(self.classes, labels)

        def compute_weights(scores: Array) -> Array:
            weights = np.zeros_like(scores)
            weights[rows, columns] = 1
            weights[rows, np.where(weights, -np.inf, scores).argmax(axis=1)] = -1
            return weights

        scores, gradients = compute_input_gradient(self._network, inputs - 0.5, compute_weights)
        return np.vecdot(scores, compute_weights(scores)), gradients

    def compute_point_margin(self, point: Array, label: int) -> tuple[float, Array]:
        """Return the margin and its gradient for one full-resolution point, shape (C, H, W)."""
        margins, gradients = self.compute_margins(self._grid.average_pixels(point[None]), np.array([label]))
        return float(margins[0]), self._grid.upsample(gradients[0]) / self._grid.cell_area

    def compute_surrogate_gradient(self, points: Array, weighting: ScoreWeighting, classes: int) -> Array:
        """Compute gradients as a `Surrogate` does, with the logits padded to at least `classes` columns."""

        def compute_known_class_weights(scores: Array) -> Array:
            is_listed = self.classes < FIRST_UNLISTED_CLASS
            listed_count = max(classes, self.classes[is_listed].max(initial=0) + 1)
            columns = np.where(is_listed, self.classes, listed_count + np.arange(len(is_listed)))
            column_count = listed_count + len(is_listed) * (not is_listed.all())
            padded_scores = np.full((len(scores), column_count), UNSEEN_CLASS_LOGIT)
            padded_scores[:, columns] = scores
            return weighting(padded_scores)[:, columns]

        inputs = self._grid.average_pixels(points)
        return self._grid.upsample(
            compute_input_gradient(self._network, inputs - 0.5, compute_known_class_weights)[1]
        )


def _build_network(shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Build two strided convolutions and two dense layers. Inputs under 8 px get only the dense layers."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    if min(height, width) >= 8:
        for out_channels in (16, 32):
            layers += [nn.Conv2d(channels, out_channels, 4, stride=2, padding=1), nn.ReLU()]
            channels, height, width = out_channels, height // 2, width // 2
    layers += [nn.Flatten(), nn.Linear(channels * height * width, HIDDEN_UNITS), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(HIDDEN_UNITS, class_count)).float()
