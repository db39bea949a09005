"""Input gradients for NumPy callers, and `torch.export` programs. Importing this needs the `torch` extra."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from feint.core.arrays import Array
from feint.core.errors import FeintError


def compute_input_gradient(
    network: Callable[[torch.Tensor], Any], points: Array, weigh: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Return the network's output and, per row, the input gradient of `sum(weigh(output) * output)`.

    Args:
        network: Maps a batch to scores, or to an object with `logits`. Its parameters get no gradients.
        points: The batch, shape (n, ...).
        weigh: Maps the output, shape (n, classes), to weights of that shape, which are held constant.

    Returns:
        The float64 output, and the float32 gradient in the shape of `points`.
    """
    batch = torch.tensor(points, requires_grad=True)
    with torch.enable_grad():
        output = network(batch)
        output = getattr(output, "logits", output)
        if not (isinstance(output, torch.Tensor) and output.requires_grad):
            raise FeintError(
                "the torch module's output has no gradient; return its scores without detaching them, "
                "or use a method that only queries"
            )
        values = output.detach().cpu().double().numpy()
        weights = torch.from_numpy(np.reshape(weigh(values), values.shape)).to(output)
        (gradient,) = torch.autograd.grad(output, batch, weights)
    return values, gradient.float().numpy()


def apply_numpy_function(
    inputs: torch.Tensor, function: Callable[[Array], Array], backpropagate: Callable[[Array, Array], Array]
) -> torch.Tensor:
    """Apply a NumPy function to a tensor, so that autograd can differentiate the result.

    Args:
        inputs: The function's argument, which it receives as float64.
        function: The forward pass.
        backpropagate: Maps the argument and the gradient of the result to the gradient of the argument.

    Returns:
        The float32 result, on the device of `inputs`.
    """
    return _NumpyFunction.apply(inputs, function, backpropagate)


class _NumpyFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, function: Any, backpropagate: Any) -> torch.Tensor:
        context.values, context.backpropagate = inputs.detach().cpu().double().numpy(), backpropagate
        return torch.tensor(function(context.values), dtype=torch.float32, device=inputs.device)

    @staticmethod
    def backward(context: Any, weights: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        gradient = context.backpropagate(context.values, weights.cpu().double().numpy())
        return weights.new_tensor(gradient).reshape(context.values.shape), None, None


def read_program(path: Path) -> ExportedProgram:
    """Load a `.pt2` file. This can execute code, so callers check `trust_code` first."""
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:  # its errors share no narrower base class
        raise FeintError(
            f"cannot read {path} as a torch.export program ({str(error)[:200]}); "
            "save it with torch.export.save, under this version of torch"
        ) from error


def get_batch_size_limits(program: ExportedProgram, size: Any) -> tuple[int, Any]:
    """Return the minimum and maximum batch size, given `size`, the integer or symbol of the batch axis."""
    if isinstance(size, int):
        return size, size
    allowed = program.range_constraints[size.node.expr]
    maximum = float(allowed.upper)
    return max(int(allowed.lower), 1), int(maximum) if math.isfinite(maximum) else maximum
