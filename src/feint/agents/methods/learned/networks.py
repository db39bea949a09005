"""Torch networks of the learned attacks: architectures, layers on flat observations, and weight storage.

The attribute names of submodules and buffers are the stored weights' names, so they must not change.
"""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.methods.method import LearnedArrays
from feint.agents.policies.base import LoadedPolicy, Policy
from feint.agents.policies.pytorch import TorchNetwork
from feint.agents.spaces import ObservationLayout
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.settings import Settings

MIN_CONVOLUTION_SIZE = 36
"""Smallest image side, in pixels, for which the default network is convolutional."""
HIDDEN_WIDTH = 96
"""Default width of a fully connected hidden layer."""
MAX_STANDARDIZED_INPUT = 10
"""Network inputs are clipped to this many standard deviations."""


class Architecture(Settings):
    """The hidden layers of a feed-forward network."""

    convolutions: tuple[tuple[int, int, int, int], ...] = ()
    """Output channels, kernel size, stride and padding of each convolution."""
    widths: tuple[int, ...] = (HIDDEN_WIDTH, HIDDEN_WIDTH)
    """Width of each fully connected layer."""
    activation: Literal["relu", "tanh"] = "relu"


def is_large_image(layout: ObservationLayout) -> bool:
    """Return whether observations are images that are large enough for the default convolutions."""
    return layout.image_shape is not None and sorted(layout.image_shape)[-2] >= MIN_CONVOLUTION_SIZE


def get_default_architecture(layout: ObservationLayout) -> Architecture:
    """Return a CNN for large images, and an MLP otherwise."""
    if is_large_image(layout):
        return Architecture(convolutions=((16, 6, 4, 0), (24, 3, 2, 0), (24, 3, 1, 0)), widths=(192,))
    return Architecture()


class _LayerTracer(TorchFunctionMode):
    """Records the convolutions, linear layers and function names of a forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions: list[tuple[int, int, int, int]] = []
        self.widths: list[int] = []
        self.function_names: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.function_names.add(func.__name__)
        if func is functional.conv2d and len(args) > 4 and not isinstance(args[4], str):
            stride, padding = (int(torch.tensor(size).max()) for size in args[3:5])
            self.convolutions.append((len(args[1]), args[1].shape[-1], stride, padding))
        elif func is functional.linear:
            self.widths.append(len(args[1]))
        return func(*args, **kwargs or {})


def infer_architecture(policy: Policy) -> Architecture:
    """Trace one forward pass of `policy`, and return its hidden layers.

    Raises:
        FeintError: The policy is not a feed-forward torch network on one input.
    """
    try:
        network = policy.loaded.network.as_torch()
    except FeintError as error:
        raise FeintError(
            f"architecture=same cannot trace this policy ({error}); use architecture=other"
        ) from None
    with torch.no_grad(), _LayerTracer() as tracer:
        network(
            policy.layout.split_rows(torch.tensor(policy.example_observation).float()),
            *map(torch.tensor, policy.select_inputs(policy.create_initial_state(1), 1)),
        )
    # Drop the output heads: actions, standard deviations and values.
    while tracer.widths and tracer.widths[-1] in (1, policy.action_size):
        tracer.widths.pop()
    if policy.loaded.initial_state or (tracer.convolutions and not policy.layout.image_shape):
        raise FeintError(
            "architecture=same supports only feed-forward networks with one input; use architecture=other"
        )
    uses_tanh = "tanh" in tracer.function_names and "relu" not in tracer.function_names
    return Architecture(
        convolutions=tuple(tracer.convolutions),
        widths=tuple(tracer.widths),
        activation="tanh" if uses_tanh else "relu",
    )


def select_architecture(policy: Policy, mode: Literal["same", "other"]) -> Architecture:
    """Return the architecture of `policy`, or for "other" one that differs from it."""
    if mode == "same":
        return infer_architecture(policy)
    default = get_default_architecture(policy.layout)
    with suppress(FeintError):  # the policy may not be traceable
        victim = infer_architecture(policy)
        if (victim.convolutions, victim.widths) == (default.convolutions, default.widths):
            return default.model_copy(update={"widths": (128, 64, 64)})
    return default


class Standardizer(nn.Module):
    """Flattens observations, and standardizes them with the statistics of the clean episodes."""

    centre: Tensor
    spread: Tensor

    def __init__(self, perturbation_model: PerturbationModel) -> None:
        super().__init__()
        self.register_buffer("centre", to_tensor(perturbation_model.calibration.observation_mean))
        self.register_buffer("spread", to_tensor(perturbation_model.observation_std))

    def forward(self, observations: Tensor) -> Tensor:
        standardized = (observations.flatten(1) - self.centre) / self.spread
        return standardized.clamp(-MAX_STANDARDIZED_INPUT, MAX_STANDARDIZED_INPUT)


class ImageReshaper(nn.Module):
    """Reshapes flat observations to (batch, channel, height, width)."""

    def __init__(self, layout: ObservationLayout) -> None:
        super().__init__()
        self._part = layout.parts[0]

    def forward(self, observations: Tensor) -> Tensor:
        images, axis = observations.reshape(-1, *self._part.shape), self._part.channel_axis
        return images[:, None] if axis is None else images.movedim(axis + 1, 1)

    def flatten_images(self, images: Tensor) -> Tensor:
        """Invert `forward`."""
        return images.movedim(1, (self._part.channel_axis or 0) + 1).flatten(1)


class Backbone(nn.Sequential):
    """Maps flat observations to features, shape (batch, feature_count)."""

    def __init__(self, perturbation_model: PerturbationModel, architecture: Architecture) -> None:
        super().__init__(Standardizer(perturbation_model))
        activation = nn.Tanh if architecture.activation == "tanh" else nn.ReLU
        example = torch.zeros(1, perturbation_model.layout.size)
        if architecture.convolutions:
            self.append(ImageReshaper(perturbation_model.layout))
            for channels, kernel, stride, padding in architecture.convolutions:
                self.extend(
                    [nn.Conv2d(self(example).shape[1], channels, kernel, stride, padding), activation()]
                )
            self.append(nn.Flatten())
        for width in architecture.widths:
            self.extend([nn.Linear(self(example).shape[1], width), activation()])
        self.feature_count = self(example).shape[1]


class Network(nn.Module):
    """A backbone and a head, with outputs of shape (batch, output_size).

    Args:
        perturbation_model: Provides the observations' layout and statistics.
        architecture: Hidden layers of the backbone.
        output_size: Number of outputs.
        extra_input_size: Size of an additional input to the head, such as the action of a Q-function.
    """

    def __init__(
        self,
        perturbation_model: PerturbationModel,
        architecture: Architecture,
        output_size: int,
        extra_input_size: int = 0,
    ) -> None:
        super().__init__()
        self.body = Backbone(perturbation_model, architecture)
        input_size = self.body.feature_count + extra_input_size
        self.head: nn.Module = (
            nn.Sequential(
                nn.Linear(input_size, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, output_size)
            )
            if extra_input_size
            else nn.Linear(input_size, output_size)
        )

    def forward(self, observations: Tensor, *extra_inputs: Tensor) -> Tensor:
        return self.head(torch.cat([self.body(observations), *extra_inputs], 1))


class _FlattenObservations(nn.Module):
    """Adapts a network on flat observations to the environment's observation structure."""

    def __init__(self, network: nn.Module, layout: ObservationLayout) -> None:
        super().__init__()
        self.network, self._layout = network, layout

    def forward(self, observations: Any) -> Tensor:
        parts = [part.select_from(observations) for part in self._layout.parts]
        return self.network(torch.cat([part.reshape(len(part), -1) for part in parts], 1))


@contextmanager
def seed_global_rngs(rng: np.random.Generator) -> Iterator[int]:
    """Seed torch from `rng` and yield the seed. Restore all global RNGs, which SB3 also seeds, on exit."""
    seed, numpy_state, python_state = int(rng.integers(2**31)), np.random.get_state(), random.getstate()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield seed
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


def to_tensor(array: Any) -> Tensor:
    """Copy `array` to a float32 tensor."""
    return torch.tensor(np.asarray(array)).float()


def run_inference(network: nn.Module, *inputs: Array) -> Array:
    """Apply `network` to NumPy arrays, without gradients."""
    with torch.no_grad():
        return network(*map(to_tensor, inputs)).numpy()


def export_weights(network: nn.Module, architecture: Architecture | None = None) -> LearnedArrays:
    """Return the state dict, and optionally the architecture, as arrays to store."""
    weights = {f"weights/{name}": value.numpy().copy() for name, value in network.state_dict().items()}
    return weights | ({"architecture": np.array(architecture.model_dump_json())} if architecture else {})


def load_weights[Module: nn.Module](network: Module, learned: LearnedArrays) -> Module:
    """Load the output of `export_weights` into `network`, and return it frozen."""
    weights = {name.partition("/")[2]: torch.tensor(learned[name]) for name in learned if "/" in name}
    network.load_state_dict(weights)
    return network.requires_grad_(False)


def load_surrogate_policy(perturbation_model: PerturbationModel, learned: LearnedArrays) -> Policy:
    """Load a distilled or PPO-trained surrogate as a policy with the victim's spaces."""
    victim, architecture = (
        perturbation_model.policy,
        Architecture(**json.loads(learned["architecture"].item())),
    )
    with torch.random.fork_rng(devices=[]):
        network = load_weights(Network(perturbation_model, architecture, victim.action_size), learned)
    loaded = LoadedPolicy(
        "surrogate", TorchNetwork(_FlattenObservations(network, victim.layout), 0), has_joint_scores=True
    )
    return Policy(loaded, victim.layout, victim.action_space, victim.example_observation)
