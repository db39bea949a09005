"""Policies that are torch modules: plain, exported with `torch.export`, or sampling as in CleanRL."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from feint.agents.policies.function import map_batches, split_output_and_state
from feint.core.arrays import MIN_PROBABILITY, Array
from feint.core.torch_utils import get_batch_size_limits

_RANGE_PRESERVING_NODES = ("Clamp", "Clone", "Reshape", "Squeeze", "ToCopy", "Unsqueeze", "View")


def select_tensors(result: Any, state_count: int) -> tuple[torch.Tensor, ...]:
    """Return a module's output and next state. A distribution gives its logits, or else its mode."""
    output, *state = split_output_and_state(
        tuple(result) if isinstance(result, list) else result, state_count
    )
    if isinstance(output, torch.distributions.Distribution):
        output = output.logits if isinstance(output, torch.distributions.Categorical) else output.mode
    return (output, *state)


class TorchNetwork:
    """A `Network` that runs a module on raw observations, pixels included, cast to a float type.

    Args:
        module: The module, which is put in evaluation mode.
        state_count: Number of recurrent state arrays that it returns.
        dtype: The dtype of its inputs. By default that of its parameters.
    """

    def __init__(self, module: torch.nn.Module, state_count: int, dtype: torch.dtype | None = None) -> None:
        self._module, self._state_count = module.eval(), state_count
        weight = next(module.parameters(), torch.empty(0))
        self._device, self._dtype = weight.device, dtype or weight.dtype

    def _run_module(self, observations: Any, *extra_inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        def move_tensor(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._device, self._dtype)

        if self._module.training:  # it may be in training between calls, inside a wrapper
            self._module.eval()
        result = self._module(map_batches(move_tensor, observations), *map(move_tensor, extra_inputs))
        # NumPy has no bfloat16.
        tensors = select_tensors(result, self._state_count)
        return tuple(tensor.float() if tensor.dtype == torch.bfloat16 else tensor for tensor in tensors)

    def __call__(self, observations: Any, *extra_inputs: Array) -> tuple[Array, ...]:
        with torch.no_grad():
            results = self._run_module(
                map_batches(torch.tensor, observations), *map(torch.tensor, extra_inputs)
            )
        return tuple(result.detach().cpu().numpy() for result in results)

    def has_tanh_output(self, observations: Any, *extra_inputs: Array) -> bool:
        inputs = map_batches(lambda batch: torch.tensor(batch).double().requires_grad_(), observations)
        try:
            with torch.enable_grad():
                node = self._run_module(inputs, *map(torch.tensor, extra_inputs))[0].grad_fn
        except RuntimeError:  # the module does not support autograd
            return False
        while node is not None and node.name().startswith(_RANGE_PRESERVING_NODES):
            node = node.next_functions[0][0]
        return node is not None and node.name().startswith("Tanh")

    def as_torch(self) -> Callable[..., Any]:
        return lambda *inputs: self._run_module(*inputs)[0].cpu()


class ExportedModule(torch.nn.Module):
    """Calls the module of an `ExportedProgram` with the dtypes and batch sizes that it was exported for."""

    def __init__(self, module: Any, state_count: int) -> None:
        super().__init__()
        # Not a submodule, because an exported module rejects `eval`.
        self._call_module, self._state_count = module.__call__, state_count
        values = [node.meta["val"] for node in module.graph.nodes if node.op == "placeholder"]
        self._examples = [value for value in values if isinstance(value, torch.Tensor)]
        self._arguments, self._keywords = module._in_spec.unflatten(values)
        """The example call. Its constants, such as `deterministic=True`, must be passed again."""
        self._min_size, self._max_size = get_batch_size_limits(module, self._examples[0].shape[0])
        self.dtype = next(
            (example.dtype for example in self._examples if example.is_floating_point()), torch.float32
        )

    def forward(self, observations: Any, *extra_inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        sizes: list[int] = []
        map_batches(lambda batch: sizes.append(len(batch)), observations)
        chunks = [
            self._run_rows(rows, observations, *extra_inputs)
            for rows in torch.split(torch.arange(sizes[0]), min(self._max_size, sizes[0]))
        ]
        return tuple(torch.cat(column) for column in zip(*chunks, strict=True))

    def _run_rows(self, rows: torch.Tensor, *inputs: Any) -> list[torch.Tensor]:
        padded_rows = rows[torch.arange(max(len(rows), self._min_size)) % len(rows)]
        batches = [
            map_batches(lambda batch: batch[padded_rows].to(self._examples[0].device), tree)
            for tree in inputs
        ]
        if len(batches) == len(self._examples) and not isinstance(batches[0], dict):
            batches = [
                batch.to(example.dtype) for batch, example in zip(batches, self._examples, strict=True)
            ]
        remaining_batches = iter(batches)

        def fill_argument(example: Any) -> Any:
            return next(remaining_batches, None) if isinstance(example, torch.Tensor | dict) else example

        output = self._call_module(
            *map(fill_argument, self._arguments),
            **{name: fill_argument(example) for name, example in self._keywords.items()},
        )
        return [result[: len(rows)] for result in select_tensors(output, self._state_count)]


_SAMPLING_METHODS = ("get_action_and_value", "get_action")
_CENTRAL_VALUES: dict[Any, Any] = {
    torch.normal: lambda mean, *_, **__: mean,
    torch.Tensor.normal_: lambda tensor, *_, **__: tensor.zero_(),
    torch.randn: lambda *size, generator=None, **options: torch.zeros(*size, **options),
    torch.randn_like: torch.zeros_like,
    torch.bernoulli: lambda probabilities: probabilities.round(),
    torch._sample_dirichlet: lambda concentration: concentration / concentration.sum(-1, keepdim=True),
}
"""For each sampling function, its deterministic replacement: the mode, or a beta distribution's mean."""


class _ModeSampling(TorchFunctionMode):
    """Replaces each sample by the most probable class or by `_CENTRAL_VALUES`, in the current thread."""

    def __init__(self) -> None:
        super().__init__()
        self.has_sampled = False
        self.log_probabilities: list[torch.Tensor] = []
        self._is_grad_enabled = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled:  # `Distribution.sample` would detach the mode
            return func(self._is_grad_enabled)
        if func not in (*_CENTRAL_VALUES, torch.multinomial, torch.Tensor.multinomial):
            return func(*args, **kwargs or {})
        self.has_sampled = True
        if func in _CENTRAL_VALUES:
            return _CENTRAL_VALUES[func](*args, **kwargs or {})
        self.log_probabilities.append(args[0].float().clamp(min=MIN_PROBABILITY).log())
        return args[0].argmax(-1, keepdim=True)


class DeterministicAgent(torch.nn.Module):
    """Returns log-probabilities or the mean action of an agent's sampling method.

    That method may scale inputs or squash actions where `forward` does not, so `forward` is used only if
    the first call shows that the method does not sample from a batch of observations.
    """

    def __init__(self, agent: torch.nn.Module, method: Callable[[Any], Any]) -> None:
        super().__init__()
        self.agent, self._method = agent, method
        self._has_forward = type(agent).forward is not torch.nn.Module.forward
        self._uses_method: bool | None = None if self._has_forward else True

    def forward(self, observations: Any) -> Any:
        if self.agent.training:
            self.agent.eval()
        if self._uses_method is None:
            try:
                self._uses_method = self._call_method(observations)[1]
            except Exception:  # the method has another signature or takes other types
                self._uses_method = False
        return self._call_method(observations)[0] if self._uses_method else self.agent(observations)

    def _call_method(self, observations: Any) -> tuple[Any, bool]:
        """Return the output, and whether the method sampled."""
        with _ModeSampling() as mode:
            result = self._method(observations)
        return torch.cat(mode.log_probabilities, 1) if mode.log_probabilities else result, mode.has_sampled


class RecurrentAgent(torch.nn.Module):
    """Calls `get_action_and_value(observations, lstm_state, done)` deterministically, as in CleanRL.

    It takes and returns the hidden and cell states in the shape (batch, layers, hidden size).
    """

    def __init__(self, agent: Any, lstm: torch.nn.LSTM) -> None:
        super().__init__()
        self.agent = agent
        self.initial_state = (np.zeros((lstm.num_layers, lstm.hidden_size), np.float32),) * 2

    def forward(self, observations: torch.Tensor, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.agent.training:
            self.agent.eval()
        lstm_state = tuple(tensor.transpose(0, 1).contiguous() for tensor in state)
        done = observations.new_zeros(len(observations))  # each episode starts from `initial_state`
        with _ModeSampling() as mode:
            action, *_, next_state = self.agent.get_action_and_value(observations, lstm_state, done)
        output = torch.cat(mode.log_probabilities, 1) if mode.log_probabilities else action
        return output, *(tensor.transpose(0, 1) for tensor in next_state)


def create_recurrent_agent(module: Any) -> RecurrentAgent | None:
    """Return None unless `module` has one LSTM, whose state `get_action_and_value` takes before `done`."""
    if not hasattr(module, "get_action_and_value"):
        return None
    lstms = [child for child in module.modules() if isinstance(child, torch.nn.LSTM)]
    takes_state = list(inspect.signature(module.get_action_and_value).parameters)[2:3] == ["done"]
    return RecurrentAgent(module, lstms[0]) if takes_state and len(lstms) == 1 else None


def remove_sampling(module: torch.nn.Module) -> torch.nn.Module:
    """Wrap `module` in a `DeterministicAgent` if it has a sampling method."""
    name = next((name for name in _SAMPLING_METHODS if hasattr(module, name)), None)
    return module if name is None else DeterministicAgent(module, getattr(module, name))
