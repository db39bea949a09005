"""White-box access: gradients of a policy's output and state value, by backpropagation."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from feint.agents.policies.outputs import OutputDecoder, compute_masked_score
from feint.agents.spaces import ObservationLayout
from feint.core.arrays import MIN_PROBABILITY, Array
from feint.core.errors import FeintError

OUTPUT_TOLERANCE = 1e-2
"""Relative and absolute difference that is allowed between the differentiable and the queried output."""


class WhiteBoxPolicy:
    """A policy's scores or continuous actions as a differentiable function of flat observations.

    Args:
        layout: Restores the structure of observations.
        decoder: Decodes the network's output.
        network: The policy network as a function of tensors.
        get_value_network: Returns the state-value network as a function of tensors.
    """

    def __init__(
        self,
        layout: ObservationLayout,
        decoder: OutputDecoder,
        network: Callable[..., torch.Tensor],
        get_value_network: Callable[[], Callable[..., torch.Tensor]],
    ) -> None:
        self._layout, self._decoder, self._network = layout, decoder, network
        self._get_value_network = get_value_network

    def __call__(self, points: torch.Tensor, recurrent_state: tuple[Array, ...]) -> torch.Tensor:
        """Map `points` of shape (batch, layout.size) to outputs of shape (batch, action_size)."""
        decoder = self._decoder
        inputs = map(torch.tensor, decoder.select_inputs(recurrent_state, len(points)))
        output = self._network(self._layout.split_rows(points), *inputs).reshape(len(points), -1)
        if decoder.discrete_actions is None:
            return decoder.convert_actions(output, torch.tensor)
        if decoder.has_probabilities:
            output = output.clamp(min=MIN_PROBABILITY).log()
        scores = decoder.join_scores(output)
        if (is_legal := decoder.find_legal_actions(scores.detach().numpy(), recurrent_state)) is None:
            return scores
        mask = torch.tensor(is_legal)
        worst_score = scores.where(mask, torch.inf).amin(1, keepdim=True)
        return scores.where(mask, compute_masked_score(worst_score))

    def validate_output(
        self, points: Array, recurrent_state: tuple[Array, ...], expected: Array | None
    ) -> None:
        """Raise `FeintError` unless the output at `points` has a gradient and equals the queried one."""
        output = self(torch.tensor(points).float().requires_grad_(), recurrent_state)
        if expected is None or not output.requires_grad:
            raise FeintError(
                "the policy's output has no gradient; return scores or continuous actions "
                "without detaching them, or use a black-box method"
            )
        if not np.allclose(output.detach(), expected, rtol=OUTPUT_TOLERANCE, atol=OUTPUT_TOLERANCE):
            raise FeintError(
                "the policy's output changes when it is differentiated, so its gradients are unreliable; "
                "make it deterministic, or use a black-box method"
            )

    def compute_gradient(self, points: Array, recurrent_state: tuple[Array, ...], direction: Array) -> Array:
        """Compute a vector-Jacobian product, without modifying any parameter's `grad`.

        Args:
            points: Flat observations, shape (batch, layout.size).
            recurrent_state: The policy's state for each point.
            direction: Weights of the outputs, shape (batch, action_size).

        Returns:
            The gradient of `direction · output`, with the shape of `points`.
        """
        inputs = torch.tensor(points, dtype=torch.float32, requires_grad=True)
        with torch.enable_grad():
            output = self(inputs, recurrent_state)
        (gradient,) = torch.autograd.grad(output, inputs, torch.tensor(direction, dtype=output.dtype))
        return gradient.numpy()

    def compute_value_gradient(self, points: Array) -> Array:
        """Return the gradient of the state value, with the shape (batch, layout.size) of `points`."""
        inputs = torch.tensor(points, dtype=torch.float32, requires_grad=True)
        with torch.enable_grad():
            total = self._value_network(self._layout.split_rows(inputs)).sum()
        return torch.autograd.grad(total, inputs)[0].numpy()

    @cached_property
    def _value_network(self) -> Callable[..., torch.Tensor]:
        return self._get_value_network()
