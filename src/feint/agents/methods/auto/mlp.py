"""A ReLU multilayer perceptron in NumPy, so that `auto` does not depend on torch."""

from itertools import pairwise

import numpy as np

from feint.core.arrays import Array

MAX_BATCH_SIZE = 1024
"""Number of rows per forward pass, which bounds the activations' memory."""
INITIALIZATION_GAIN = 1.5
"""Variance of the initial hidden weights, times the fan-in."""


class Mlp:
    """A network whose parameters are one flat float32 array. The last row of each layer is its bias.

    Args:
        layer_sizes: Sizes of the input, the hidden layers and the output.
        weights: Flat parameters, which are copied. Zero by default.
    """

    def __init__(self, layer_sizes: list[int], weights: Array | None = None) -> None:
        self._shapes = [(input_size + 1, output_size) for input_size, output_size in pairwise(layer_sizes)]
        self._offsets = np.cumsum([rows * columns for rows, columns in self._shapes])
        self.weights = (
            np.zeros(self._offsets[-1], np.float32) if weights is None else weights.astype(np.float32)
        )
        self._layers = self._split_layers(self.weights)

    def __call__(self, inputs: Array) -> Array:
        """Map inputs, shape (batch, input_size), to outputs, shape (batch, output_size)."""
        starts = range(0, len(inputs), MAX_BATCH_SIZE)
        return np.concatenate(
            [self.compute_activations(inputs[start : start + MAX_BATCH_SIZE])[-1] for start in starts]
        )

    def initialize_weights(self, rng: np.random.Generator) -> None:
        """Sample the hidden layers. The output layer stays zero."""
        for layer in self._layers[:-1]:
            layer[:] = rng.standard_normal(layer.shape) * np.sqrt(INITIALIZATION_GAIN / len(layer))

    def compute_activations(self, inputs: Array) -> list[Array]:
        """Return `inputs` and each layer's activations. The last element is the output."""
        activations = [inputs]
        for layer in self._layers:
            values = activations[-1] @ layer[:-1]
            values += layer[-1]
            activations.append(values if layer is self._layers[-1] else np.maximum(values, 0, out=values))
        return activations

    def compute_gradient(self, activations: list[Array], output_gradient: Array) -> Array:
        """Backpropagate a loss.

        Args:
            activations: The result of `compute_activations`.
            output_gradient: Gradient of the loss with respect to the output, shape (batch, output_size).

        Returns:
            The gradient with respect to `weights`.
        """
        gradient = np.empty_like(self.weights)
        for depth, layer_gradient in reversed(list(enumerate(self._split_layers(gradient)))):
            np.matmul(activations[depth].T, output_gradient, out=layer_gradient[:-1])
            layer_gradient[-1] = output_gradient.sum(0)
            if depth:
                output_gradient = (output_gradient @ self._layers[depth][:-1].T) * (activations[depth] > 0)
        return gradient

    def _split_layers(self, flat: Array) -> list[Array]:
        """Return one view of `flat` per layer."""
        parts = np.split(flat, self._offsets[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]
