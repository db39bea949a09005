"""Policies, critics and value functions in ONNX files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from feint.agents.environments.factory import EnvRequirements
from feint.agents.policies.action_masks import is_mask_name
from feint.agents.policies.base import LoadedPolicy
from feint.agents.policies.function import choose_output_name
from feint.agents.spaces import flatten_mapping
from feint.core.arrays import Array
from feint.core.errors import FeintError, import_extra
from feint.core.onnx_graph import find_producer, read_graph
from feint.core.onnx_runtime import get_input_dtype, open_onnx

_RANGE_PRESERVING_OPERATORS = ("Cast", "Clip", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class OnnxNetwork:
    """A `Network` that runs in ONNX Runtime.

    Its inputs are the observation (one per Dict key, by name), then the extra inputs in order. For a policy
    these are recurrent state, whose next values are the file's last outputs. An input that is named as an
    action mask comes last, and has no next value.

    Args:
        path: The ONNX file.
        output: Name of the output to use. By default that of `choose_output_name`.
        keys: The keys of Dict observations, or None.
        is_critic: Whether the extra input is a batch of actions.
    """

    def __init__(self, path: Path, output: str | None, *, keys: list[str] | None, is_critic: bool) -> None:
        self._path, self._session = path, open_onnx(path)
        inputs = self._session.get_inputs()
        self._observation_inputs = [node for node in inputs if node.name in keys] if keys else inputs[:1]
        extra_inputs = [node for node in inputs if node not in self._observation_inputs]
        self._state_inputs = [node for node in extra_inputs if not is_mask_name(node.name)]
        masks = [node for node in extra_inputs if is_mask_name(node.name)]
        self._extra_inputs, self.takes_mask = self._state_inputs + masks, bool(masks)
        if not self._observation_inputs:
            names = [node.name for node in inputs]
            raise FeintError(f"{path} has the inputs {names}; name them after the observation's keys, {keys}")
        if is_critic and len(self._extra_inputs) != 1:
            raise FeintError(f"the critic {path} must take observations and then one input for actions")
        outputs = [node.name for node in self._session.get_outputs()]
        if output is not None and output not in outputs:
            raise FeintError(f"{path} has no output {output!r}; choose from {', '.join(outputs)}")
        state_count = 0 if is_critic else len(self._state_inputs)
        if len(outputs) <= state_count:
            raise FeintError(
                f"{path} takes the extra inputs {[node.name for node in self._state_inputs]} but does not "
                "return their next values; export it with inputs for observations and recurrent state only"
            )
        self._outputs = [output or choose_output_name(outputs), *outputs[len(outputs) - state_count :]]
        self._dtypes = {node.name: get_input_dtype(node) for node in inputs}
        self._names = (
            [node.name for node in self._observation_inputs],
            [node.name for node in self._extra_inputs],
        )
        self._batch_axes = [_find_batch_axis(node.shape) for node in self._extra_inputs]
        batch = self._observation_inputs[0].shape[:1]
        self._fixed_batch_size = batch[0] if batch and isinstance(batch[0], int) else None
        self._is_unbatched = (
            len(inputs) == len(inputs[0].shape) == 1
            and (self._fixed_batch_size or 1) > 1
            and self._dtypes[inputs[0].name].kind == "f"
        )
        """Whether the file takes one observation vector without a batch axis."""
        self._has_single_input = not (keys or self._extra_inputs or self._fixed_batch_size)

    def get_input_shapes(self, *, is_dict: bool) -> Any:
        """Return the declared observation shape or dict of shapes, with None for dynamic axes."""
        if not all(node.shape for node in self._observation_inputs):  # the file declares none
            return None
        first_axis = 0 if self._is_unbatched else 1
        shapes = {
            node.name: tuple(
                length if isinstance(length, int) else None for length in node.shape[first_axis:]
            )
            for node in self._observation_inputs
        }
        return shapes if is_dict else shapes[self._observation_inputs[0].name]

    def has_tanh_output(self, observations: Any, *extra_inputs: Array) -> bool:
        node = find_producer(read_graph(self._path), self._outputs[0], _RANGE_PRESERVING_OPERATORS)
        return node is not None and node.op_type == "Tanh"

    def create_initial_state(self) -> tuple[Array, ...]:
        """Return a zero recurrent state, as a batch of one."""
        shapes = [
            [length if isinstance(length, int) else 1 for length in node.shape] for node in self._state_inputs
        ]
        return tuple(
            np.zeros(shape, get_input_dtype(node)).swapaxes(axis, 0)[:1]
            for node, shape, axis in zip(self._state_inputs, shapes, self._batch_axes, strict=False)
        )

    def _run_batches(
        self,
        run_graph: Callable[[dict[str, Any]], list[Any]],
        concatenate: Any,
        observations: Any,
        extra_inputs: tuple[Any, ...],
    ) -> tuple[Any, ...]:
        """Pass arrays or tensors to `run_graph`, in padded chunks if the file's batch size is fixed."""
        observation_names, extra_names = self._names
        leaves = flatten_mapping(observations)
        batches = {
            name: leaves[name if isinstance(observations, dict) else None] for name in observation_names
        }

        def run_chunk(rows: Any) -> list[Any]:
            feed = {name: batch[rows] for name, batch in batches.items()}
            if not extra_inputs:
                return run_graph(feed)
            for name, extra_input, axis in zip(extra_names, extra_inputs, self._batch_axes, strict=True):
                feed[name] = extra_input[rows].swapaxes(0, axis)
            output, *recurrent_state = run_graph(feed)
            return [
                output,
                *(
                    array.swapaxes(0, axis)
                    for array, axis in zip(recurrent_state, self._batch_axes, strict=False)
                ),
            ]

        batch_size, size = len(batches[observation_names[0]]), self._fixed_batch_size
        if size is None:
            return tuple(run_chunk(slice(None)))
        if self._is_unbatched:
            chunks = [[run_chunk(row)[0][None]] for row in range(batch_size)]
        else:
            starts = range(0, batch_size, size)
            chunks = [run_chunk(np.arange(start, start + size) % batch_size) for start in starts]
        return tuple(concatenate(column)[:batch_size] for column in zip(*chunks, strict=True))

    def _run_session(self, feed: dict[str, Array]) -> list[Array]:
        typed = {name: np.ascontiguousarray(array, self._dtypes[name]) for name, array in feed.items()}
        return self._session.run(self._outputs, typed)

    def __call__(self, observations: Any, *extra_inputs: Array) -> tuple[Array, ...]:
        if self._has_single_input:  # the usual case, and called at every step
            name = self._names[0][0]
            feed = {name: np.ascontiguousarray(observations, self._dtypes[name])}
            return tuple(self._session.run(self._outputs, feed))
        return self._run_batches(self._run_session, np.concatenate, observations, extra_inputs)

    def as_torch(self) -> Callable[..., Any]:
        torch = import_extra("torch", extra="torch", needed_for="a gradient")
        import_extra("onnx", extra="torch", needed_for="the gradient of an ONNX file")
        from feint.core.onnx_to_torch import TorchGraph

        graph = TorchGraph(self._path, self._outputs[0])
        return lambda observations, *extra_inputs: self._run_batches(
            lambda feed: [graph(feed)], torch.cat, observations, extra_inputs
        )[0]


def _find_batch_axis(shape: list[Any]) -> int:
    """Return the first dynamic axis, or else the batch axis of torch's `[layers, batch, hidden]` layout."""
    dynamic_axes = [axis for axis, length in enumerate(shape) if not isinstance(length, int)]
    return dynamic_axes[0] if dynamic_axes else int(len(shape) == 3)


def load_onnx_policy(path: Path, output: str | None, keys: list[str] | None) -> LoadedPolicy:
    """Load the policy in `path`. The arguments are as in `OnnxNetwork`."""
    network = OnnxNetwork(path, output, keys=keys, is_critic=False)
    requirements = EnvRequirements(network.get_input_shapes(is_dict=bool(keys)))
    return LoadedPolicy(
        path.name,
        network,
        requirements,
        network.create_initial_state(),
        packages=("onnxruntime",),
        takes_mask=network.takes_mask,
    )
