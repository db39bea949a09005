"""Convert the output of binary and multi-label heads to class scores whose argmax is the decision."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from feint.classifiers.data.arrays import as_array
from feint.classifiers.methods.base import ScoreWeighting
from feint.classifiers.models.base import ModelAdapter, wrap_network
from feint.classifiers.models.config import OutputScale
from feint.classifiers.scores import are_probabilities
from feint.core.arrays import Array
from feint.core.errors import FeintError

LabelSet = tuple[int, ...]
"""The sorted indices of the labels that are present."""

DEFAULT_THRESHOLD = 0.5
"""The probability above which a label is present."""
MIN_DIVISOR = 1e-30
"""The lower bound on a probability or sigmoid derivative that divides a gradient."""
PROBABILITY_TOLERANCE = 1e-6
"""The rounding error by which a probability may lie outside [0, 1]."""
MIN_PROBABILITY = 1e-45
"""The smallest float32. It keeps the logit of a saturated sigmoid finite."""
MIN_MARGIN = 1e-9
"""The smallest magnitude of a logit margin, so that an output equal to its threshold gives no tie."""
SCALE_ADVICE = (
    "set output_scale to 'probability' or 'logit' (feint.Model(model, output_scale=...), or --output-scale)"
)


@dataclass(frozen=True, kw_only=True)
class Head:
    """How a model's output maps to a decision.

    With neither `label_index` nor `label_sets`, one column is a binary head and more are class scores.
    """

    threshold: float | Sequence[float] | None = None
    """The probability above which a label is present: one value, or one per label."""
    output_scale: OutputScale | None = None
    """None infers it from the first batch."""
    label_index: int | None = None
    """Multi-label: the one label that is evaluated. The classes are absent (0) and present (1)."""
    label_sets: tuple[LabelSet, ...] | None = None
    """Multi-label: each set is a class, and one more class represents all other sets."""
    label_count: int | None = None
    """Multi-label: the expected number of columns, if the labels or class names give it."""
    may_be_multi_label: bool = False
    """Whether to reject independent sigmoids, because nothing indicates that the model is single-label."""

    @property
    def is_multi_label(self) -> bool:
        return self.label_index is not None or self.label_sets is not None


def wrap_head(adapter: ModelAdapter, head: Head) -> ModelAdapter:
    """Return an adapter whose outputs and gradients are those of the head's class scores."""
    decoder, differentiate = HeadDecoder(head), adapter.differentiate

    def compute_gradients(batch: Array, compute_weights: ScoreWeighting) -> tuple[Array, Array]:
        assert differentiate is not None
        output, gradient = differentiate(
            batch, lambda raw: decoder.backpropagate_weights(raw, compute_weights)
        )
        return decoder.decode_output(output, len(batch)), gradient

    def run_network(forward: Callable[[Any], Any], batch: Any) -> Any:
        from feint.core.torch_utils import apply_numpy_function

        output = forward(batch)
        if decoder.compute_margins(output.detach(), len(batch)) is None:
            return output
        return apply_numpy_function(
            output,
            lambda values: decoder.decode_output(values, len(batch)),
            lambda values, weights: decoder.backpropagate_weights(values, lambda _: weights),
        )

    is_configured = head.is_multi_label or head.threshold is not None
    return replace(
        adapter,
        predict=lambda batch: decoder.decode_output(adapter.predict(batch), len(batch)),
        differentiate=compute_gradients if differentiate else None,
        load_network=wrap_network(adapter, run_network),
        identity=adapter.identity | ({"head": asdict(head)} if is_configured else {}),
    )


class HeadDecoder:
    """Applies a `Head`. The first batch with finite values determines the fields that are None."""

    def __init__(self, head: Head) -> None:
        self._head, self._scale = head, head.output_scale
        self._is_multi_class = False
        self._membership_matrix: Array | None = None
        threshold = np.asarray(DEFAULT_THRESHOLD if head.threshold is None else head.threshold, float)
        self._threshold_logit = _compute_logit(threshold.ravel())

    def decode_output(self, output: Any, row_count: int) -> Any:
        """Return class scores of shape (row_count, classes). Multi-class output is returned unchanged."""
        if (margins := self.compute_margins(output, row_count)) is None:
            is_object_array = isinstance(output, np.ndarray) and output.dtype.kind == "O"
            return output.tolist() if is_object_array else output  # Integer labels must not become floats.
        return self._compute_scores(margins)

    def compute_margins(self, output: Any, row_count: int) -> Array | None:
        """Return each label's logit minus its threshold's, shape (row_count, labels). None if multi-class."""
        if self._is_multi_class or (values := self._extract_columns(output, row_count)) is None:
            return None
        self._validate_scale(values[np.isfinite(values)])
        if self._is_class_pair(values):
            log_scores = values if self._scale == "logit" else np.log(values.clip(MIN_PROBABILITY))
            logits = log_scores[:, 1:] - log_scores[:, :1]
        else:
            logits = values if self._scale == "logit" else _compute_logit(values)
        if len(self._threshold_logit) not in (1, logits.shape[1]):
            raise FeintError(
                f"threshold has {len(self._threshold_logit)} values, but the model has {logits.shape[1]} "
                "labels; pass one value, or one per label"
            )
        margins = np.where(np.isfinite(values).all(axis=1, keepdims=True), logits, np.nan)
        margins -= self._threshold_logit
        return np.where(margins > 0, margins.clip(MIN_MARGIN), margins.clip(max=-MIN_MARGIN))

    def backpropagate_weights(self, output: Array, compute_weights: ScoreWeighting) -> Array:
        """Convert the weights that `compute_weights` assigns to the class scores to weights on `output`."""
        if (margins := self.compute_margins(output, len(output))) is None:
            return compute_weights(output)
        weights, gradient = compute_weights(self._compute_scores(margins)), np.zeros_like(margins)
        if self._head.label_sets is None:
            gradient[:, self._head.label_index or 0] = (weights[:, 1] - weights[:, 0]) / 2
        else:
            membership, rows = self._get_membership(margins.shape[1]), np.arange(len(margins))
            nearest_label = np.abs(margins).argmin(axis=1)
            is_listed = self._compute_scores(margins)[:, -1] < 0
            gradient = weights[:, :-1] @ membership - (margins > 0) * weights[:, :-1].sum(1, keepdims=True)
            gradient[rows, nearest_label] -= (
                is_listed * weights[:, -1] * np.sign(margins[rows, nearest_label])
            )
        values = output.reshape(len(output), -1)
        if self._is_class_pair(values):
            gradient, derivative = np.hstack([-gradient, gradient]), values
        else:
            derivative = values * (1 - values)
        return gradient if self._scale == "logit" else gradient / derivative.clip(MIN_DIVISOR)

    def _is_class_pair(self, values: Array) -> bool:
        return values.shape[1] == 2 and not self._head.is_multi_label

    def _extract_columns(self, output: Any, row_count: int) -> Array | None:
        """Return the columns to threshold as float64, or None for output that the engine reads itself."""
        head = self._head
        is_configured = head.is_multi_label or head.threshold is not None
        try:
            array = as_array(getattr(output, "logits", output))
            is_numeric = array.dtype.kind in "fOiub" if head.is_multi_label else _has_float_scores(array)
            is_row_wise = array.shape[:1] == (row_count,) and array.size > 0
            values = array.astype(float).reshape(row_count, -1) if is_numeric and is_row_wise else None
        except (TypeError, ValueError):
            values = None
        if values is None:
            if is_configured:
                raise FeintError(
                    f"threshold and multi_label need one row of scores per input, but the model returned "
                    f"{output!r:.80} for {row_count} inputs"
                )
            return None
        column_count = values.shape[1]
        if head.is_multi_label:
            max_label_index = max((max(labels, default=0) for labels in head.label_sets or ()), default=0)
            min_column_count = max(max_label_index, head.label_index or 0) + 1
            if column_count < min_column_count or head.label_count not in (None, column_count):
                raise FeintError(
                    f"the model has {column_count} labels, but the labels, class_names or attacked_label "
                    f"imply {max(min_column_count, head.label_count or 0)}; use the model's labels, "
                    "in its order"
                )
        elif is_configured and column_count > 2:
            raise FeintError(
                f"threshold applies to binary and multi-label models, but the model has {column_count} "
                "columns; remove it, or set multi_label=True (--multi-label)"
            )
        elif not is_configured and column_count > 1:
            finite_rows = values[np.isfinite(values).all(axis=1)]
            is_undetermined = head.may_be_multi_label and head.output_scale != "logit"
            if is_undetermined and _has_independent_sigmoids(finite_rows):
                raise FeintError(
                    "the model's outputs lie in [0, 1] but do not sum to 1, so it may be multi-label; set "
                    "feint.Model(model, multi_label=True) (--multi-label) to threshold each output, or "
                    "multi_label=False (--single-label) to take the largest"
                )
            # Saturated sigmoids resemble a truncated distribution, so such rows determine nothing.
            self._is_multi_class = not _are_truncated_distributions(finite_rows).all()
            return None
        return values

    def _validate_scale(self, values: Array) -> None:
        """Infer the scale from the finite `values`, and raise if later values contradict it."""
        if self._scale == "logit" or values.size == 0:
            return
        low, high = values.min(), values.max()
        if low >= -PROBABILITY_TOLERANCE and high <= 1 + PROBABILITY_TOLERANCE:
            self._scale = "probability"
        elif self._scale is None and low < 0 and (values != np.rint(values)).any():
            self._scale = "logit"
        else:
            problem = "are not probabilities" if self._scale else "could be logits, percentages or labels"
            raise FeintError(
                f"the model's outputs range from {low:.4g} to {high:.4g}, which {problem}; "
                f"{SCALE_ADVICE}, or return labels as integers"
            )

    def _compute_scores(self, margins: Array) -> Array:
        if self._head.label_sets is None:
            return margins[:, [self._head.label_index or 0]] * [-0.5, 0.5]
        # A set's score is its log-probability under independent labels, relative to the predicted set's.
        membership = self._get_membership(margins.shape[1])
        scores = margins.clip(max=0) @ membership.T - margins.clip(0) @ (1 - membership).T
        # While the predicted set is listed, the best other set differs in the label nearest its threshold.
        is_unlisted = scores.max(axis=1) < 0
        return np.column_stack([scores, np.where(is_unlisted, 0, -np.abs(margins).min(axis=1))])

    def _get_membership(self, label_count: int) -> Array:
        """Return the label sets as a 0/1 matrix of shape (sets, label_count)."""
        if self._membership_matrix is None:
            indices = np.arange(label_count)
            self._membership_matrix = np.array(
                [np.isin(indices, s) for s in self._head.label_sets or ()], float
            )
        return self._membership_matrix


def _compute_logit(probabilities: Array) -> Array:
    return np.log(probabilities.clip(MIN_PROBABILITY)) - np.log((1 - probabilities).clip(MIN_PROBABILITY))


def _has_float_scores(output: Array) -> bool:
    """Return whether `output` contains scores. An object array of strings or integers contains labels."""
    if output.dtype.kind != "O":
        return output.dtype.kind == "f"
    items = [item for item in output.flat if item is not None]
    return not items or not all(isinstance(item, str | bytes | int | np.integer) for item in items)


def _are_truncated_distributions(rows: Array) -> Array:
    """Return for each row whether it can be a distribution with all but the top k classes set to 0."""
    return (rows.min(axis=1) == 0) & (rows.sum(axis=1) <= 1 + PROBABILITY_TOLERANCE)


def _has_independent_sigmoids(rows: Array) -> bool:
    """Return whether `rows` lie in [0, 1] without being distributions over the classes."""
    if rows.size == 0 or rows.min() < 0 or rows.max() > 1:
        return False
    rows = rows[~_are_truncated_distributions(rows)]
    has_two_labels = ((rows > DEFAULT_THRESHOLD).sum(axis=1) > 1).any()
    return bool(has_two_labels) or not all(map(are_probabilities, rows))
