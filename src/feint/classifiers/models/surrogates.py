"""Open the user's surrogate models, whose gradients guide transfer-based attacks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from feint.classifiers.input_space import InputSpace
from feint.classifiers.methods.base import ScoreWeighting, Surrogate
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.models.heads import MIN_DIVISOR
from feint.classifiers.models.loading import create_head, load_model, open_with_head
from feint.classifiers.scores import are_probabilities
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import Array
from feint.core.errors import FeintError


class TorchSurrogate:
    """A differentiable model. Its output for the raw input `example` gives its class count and scale."""

    def __init__(self, adapter: ModelAdapter, space: InputSpace, example: Array) -> None:
        self.adapter, self._space = adapter, space
        try:
            (output,), _ = self._run_backward_pass(example, space.to_unit(example[None]), np.zeros_like)
        except FeintError:
            raise
        except (RuntimeError, ValueError, AssertionError) as error:
            raise FeintError(
                f"a surrogate cannot take the inputs ({error}); resize them inside the surrogate"
            ) from error
        self.class_count: int = output.size
        self._returns_probabilities = are_probabilities(output)

    def bind_input(self, raw: Array) -> Surrogate:
        """Return the gradient function for one raw input, which supplies the frozen features."""
        return partial(self._compute_gradient, raw)

    def _compute_gradient(
        self, raw_input: Array, candidates: Array, compute_weights: ScoreWeighting
    ) -> Array:
        def compute_probability_weights(probabilities: Array) -> Array:
            probabilities = np.maximum(probabilities, MIN_DIVISOR)
            return compute_weights(np.log(probabilities)) / probabilities

        weighting = compute_probability_weights if self._returns_probabilities else compute_weights
        _, gradient = self._run_backward_pass(raw_input, candidates, weighting)
        return np.nan_to_num(gradient, posinf=0, neginf=0)

    def _run_backward_pass(
        self, raw_input: Array, candidates: Array, compute_weights: ScoreWeighting
    ) -> tuple[Array, Array]:
        assert self.adapter.differentiate is not None
        space, batch = self._space, candidates.clip(0, 1)
        if self.adapter.takes_raw:  # `to_raw` rounds integer features, which would stall gradient ascent.
            free_indices = space.free_indices if isinstance(space, TableSpace) else slice(None)
            fractions = np.zeros((len(candidates), len(raw_input)))
            fractions[:, free_indices] = batch.reshape(len(candidates), -1)
            batch = np.tile(raw_input, (len(candidates), 1))
            batch[:, free_indices] = (space.low + fractions * (space.high - space.low))[:, free_indices]
        return self.adapter.differentiate(batch.astype(np.float32), compute_weights)


@contextmanager
def open_surrogates(
    sources: Sequence[Any], space: InputSpace, example: Array
) -> Iterator[list[TorchSurrogate]]:
    """Open each of `sources`, which must have gradients, and run it once on the raw input `example`."""
    surrogates = []
    with ExitStack() as stack:
        for source in sources:
            model = source if isinstance(source, Model) else Model(source)
            loaded_model = load_model(model)
            adapter = stack.enter_context(
                open_with_head(loaded_model, space, create_head(model, loaded_model))
            )
            if adapter.differentiate is None:
                raise FeintError(
                    f"the surrogate {loaded_model.name} provides no gradients; "
                    "pass torch modules, torch.export programs or Hugging Face models"
                )
            surrogates.append(TorchSurrogate(adapter, space, example))
        yield surrogates
