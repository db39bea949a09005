"""Call the model: convert points to its input form, and parse and validate its output."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feint.classifiers.engine.config import ModelEvidence, RunConfig
from feint.classifiers.engine.named_outputs import ClassVocabulary, has_class_names
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array
from feint.core.errors import FeintError


class ModelOracle:
    """The engine's access to the model. Only `query_batch` may run on another thread.

    Args:
        adapter: The open model.
        config: The run's settings.
        charge_queries: Called with the row count of each batch before it is sent.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        config: RunConfig,
        charge_queries: Callable[[int], None] = lambda row_count: None,
    ) -> None:
        self.adapter, self._charge_queries = adapter, charge_queries
        self._space, self._threat, self._output_shape = config.space, config.threat, config.output_shape
        self.vocabulary = ClassVocabulary(config.class_names)
        self.evidence = ModelEvidence(is_stochastic=bool(config.is_stochastic))

    def query_raw_inputs(self, raw_inputs: Sequence[Array]) -> Array:
        """Return the model's output for `raw_inputs`, sent as one batch."""
        return self.query_batch(
            self.create_batch([(raw, self._space.to_unit(raw[None])) for raw in raw_inputs])
        )

    def create_batch(self, groups: Sequence[tuple[Array, Array]]) -> Array:
        """Concatenate points in the model's input form, and charge them to the run's query limit.

        Args:
            groups: Pairs of a raw clean input and points around it, shape (n, C, H, W).
        """
        space, takes_raw = self._space, self.adapter.takes_raw
        if space.is_lossless:
            batch = np.concatenate([points for _, points in groups])
            batch = space.to_raw(batch) if takes_raw else batch
        else:
            batch = np.concatenate([space.to_raw(points, origin) for origin, points in groups])
            batch = batch if takes_raw else space.to_unit(batch)
        self._charge_queries(len(batch))
        return batch

    def query_batch(self, batch: Array) -> Array:
        """Return the model's parsed output for a batch from `create_batch`."""
        return self.parse_output(self.adapter.predict(batch), len(batch))

    def parse_output(self, output: Any, row_count: int) -> Array:
        """Return labels, shape (n,), float64 scores, shape (n, classes), or top-k entries, shape (n, k)."""
        if not has_class_names(output):
            return self._validate_shape(_parse_numeric_output(output, row_count, self._threat))
        if len(output) != row_count:
            raise FeintError(
                f"the model returned {len(output)} outputs for {row_count} inputs; return one each"
            )
        return self._validate_shape(self.vocabulary.parse_output(output, self._threat))

    def _validate_shape(self, output: Array) -> Array:
        """Return `output`, or raise `FeintError` if its rows have another shape than earlier ones."""
        shape, expected_shape = output.shape[1:], self._output_shape
        if shape == expected_shape:
            return output
        if output.dtype.kind == "f" and np.isnan(output).all():  # null outputs have no class count
            return np.full((len(output), *expected_shape), np.nan) if expected_shape else output
        if expected_shape is not None:
            raise FeintError(
                f"the model returned the shape {output.shape} for {len(output)} inputs, but its earlier "
                f"outputs imply {(len(output), *expected_shape)}; the output was discarded. "
                "Make the model return the same classes in every call"
            )
        self._output_shape = shape
        return output


def _parse_numeric_output(output: Any, row_count: int, threat: Threat) -> Array:
    output = getattr(output, "logits", output)
    if hasattr(output, "detach"):  # a torch tensor, possibly on another device or in a dtype that NumPy lacks
        output = output.detach().cpu()
        output = (output.double() if output.is_floating_point() else output).numpy()
    try:
        values = np.asarray(output)
        are_labels = values.dtype.kind in "iub" and values.size == row_count
        values = values.astype(np.int64 if are_labels else np.float64)  # null becomes NaN
    except (TypeError, ValueError):
        raise FeintError(
            f"the model returned a {type(output).__name__} that is not an array of numbers; "
            "return one row of scores per input"
        ) from None
    if values.shape[:1] != (row_count,) or values.size != row_count * max(values.shape[1:], default=1):
        raise FeintError(
            f"the model returned the shape {values.shape} for {row_count} inputs; "
            "return one row of scores each"
        )
    if are_labels:
        if threat.access != "label" or (threat.k or 1) > 1:
            raise FeintError("the model returns one label per input; use access 'label', without k")
        return values.reshape(row_count)
    if values.size <= row_count:
        raise FeintError(
            "the model returns one float per input, which could be a probability, a logit or a label; "
            "return one column per class (for a sigmoid p: 1 - p and p), or integer labels"
        )
    return values.reshape(row_count, -1)
