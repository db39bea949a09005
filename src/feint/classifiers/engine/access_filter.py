"""Reduce the model's output to what the threat model exposes: all scores, the top k, or labels.

The result is an array of *responses*: one structured row per query, with the fields that `QueryResult` reads.
"""

from functools import cache
from typing import Any

import numpy as np

from feint.classifiers.methods.base import NO_CLASS
from feint.classifiers.scores import compute_log_scores, get_top_classes
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array

MAX_RANKED_CLASSES = 32
"""Classes in a response under score access, including the reference class. It keeps stored responses small.
The margin and the cross-entropy still cover every class."""
INVALID = 0
"""State of a response whose output was NaN, infinite or null."""
CLASSIFIED = 1
"""State of a response that has a predicted class."""
ABSTAINED = 2
"""State of a valid response without a predicted class."""
STATE_OFFSET = 1
"""Byte offset of the state within a response."""


def filter_output(
    output: Array,
    reference_classes: Array,
    is_probability: Array,
    threat: Threat,
    is_targeted: bool,
    abstain_class: int | None = None,
) -> Array:
    """Convert a model output to responses.

    Args:
        output: Labels, shape (n,), scores, shape (n, classes), or top-k entries, shape (n, k).
        reference_classes: Each row's target class, or its true class if untargeted, shape (n,).
        is_probability: Whether each row holds probabilities, shape (n,).
        threat: The threat model, which determines the visible fields.
        is_targeted: Whether success means predicting the reference class.
        abstain_class: The class with which the model abstains.

    Returns:
        Read-only responses, shape (n,).
    """
    if output.ndim == 1:
        responses = np.empty(len(output), _create_response_dtype(1, np.dtype(np.int64), has_scores=False))
        responses["ranking"][:, 0], is_valid = output, output >= NO_CLASS
    else:
        classes = output["class"] if output.dtype.names else None
        scores, is_valid = compute_log_scores(output if classes is None else output["score"], is_probability)
        if abstain_class is not None and threat.access != "label":
            scores, classes = _demote_abstain_class(abstain_class, scores, classes, threat)
        responses = _rank_classes(scores, classes, reference_classes, threat, is_targeted)
    top_classes = get_top_classes(output)
    is_classified = is_valid & (top_classes != NO_CLASS)
    if abstain_class is not None:
        is_classified &= top_classes != abstain_class
    responses["state"] = (
        CLASSIFIED if is_classified.all() else np.where(is_classified, CLASSIFIED, is_valid * ABSTAINED)
    )
    meets_goal = top_classes == reference_classes if is_targeted else top_classes != reference_classes
    responses["fooled"] = meets_goal & is_classified
    responses.flags.writeable = False
    return responses


def truncate_responses(responses: Array, reference_class: int, threat: Threat, is_targeted: bool) -> Array:
    """Return top-k `responses` with only their first `threat.k` classes."""
    reference_classes = np.full(len(responses), reference_class)
    scores = responses["scores"][:, : threat.k]
    truncated = _rank_classes(scores, responses["ranking"], reference_classes, threat, is_targeted)
    truncated["fooled"], truncated["state"] = responses["fooled"], responses["state"]
    truncated.flags.writeable = False
    return truncated


def _demote_abstain_class(
    abstain_class: int, scores: Array, classes: Array | None, threat: Threat
) -> tuple[Array, Array | None]:
    """Rank the abstain class last among the visible ones, since predicting it is never a success."""
    if threat.access == "top-k" and classes is None:
        classes = np.argsort(-scores, kind="stable")[:, : threat.k]
        scores = np.take_along_axis(scores, classes, axis=1)
    is_abstain_class = (np.arange(scores.shape[1]) if classes is None else classes) == abstain_class
    return np.where(is_abstain_class, scores.min(axis=1, keepdims=True) - 1, scores), classes


def _rank_classes(
    scores: Array, classes: Array | None, reference_classes: Array, threat: Threat, is_targeted: bool
) -> Array:
    """Create responses without `fooled` and `state`. `classes` has each score's class in a top-k list."""
    rows, class_count = np.arange(len(scores)), scores.shape[1]
    visible_count = min(class_count, MAX_RANKED_CLASSES if threat.access == "scores" else threat.k or 1)
    class_dtype = np.min_scalar_type(class_count) if classes is None else classes.dtype
    responses = np.empty(
        len(scores), _create_response_dtype(visible_count, class_dtype, threat.access != "label")
    )
    if visible_count == 1:
        ranking = scores.argmax(axis=1)[:, None]
    else:  # a stable sort breaks ties as argmax does
        ranking = np.argsort(-scores, kind="stable")[:, :visible_count]
    if threat.access == "scores" and visible_count < class_count:
        lacks_reference = (ranking != reference_classes[:, None]).all(axis=1)
        ranking[lacks_reference, -1] = reference_classes[lacks_reference]
    responses["ranking"] = ranking if classes is None else classes[rows[:, None], ranking]
    if threat.access == "label":
        return responses

    responses["scores"] = ranked_scores = scores[rows[:, None], ranking]
    is_reference = responses["ranking"] == reference_classes[:, None]
    reference_score = np.where(is_reference, ranked_scores, -np.inf).max(axis=1)
    second_score = ranked_scores[:, 1] if visible_count > 1 else 0
    competing_score = np.where(is_reference[:, 0], second_score, ranked_scores[:, 0])
    responses["margin"] = (
        competing_score - reference_score if is_targeted else reference_score - competing_score
    )
    if threat.access == "scores":
        relative_odds = np.exp(scores - ranked_scores[:, :1])
        relative_odds[rows, ranking[:, 0]] = 0
        responses["cross_entropy"] = (
            ranked_scores[:, 0] - reference_score + np.log1p(relative_odds.sum(axis=1))
        )
    else:
        responses["cross_entropy"] = -reference_score
    return responses


@cache
def _create_response_dtype(visible_count: int, class_dtype: np.dtype[Any], has_scores: bool) -> np.dtype[Any]:
    """The byte layout is part of the stored run format."""
    label_fields = [("fooled", bool), ("state", np.uint8), ("ranking", class_dtype, (visible_count,))]
    score_fields = [
        ("scores", np.float32, (visible_count,)),
        ("margin", np.float64),
        ("cross_entropy", np.float64),
    ]
    return np.dtype(label_fields + score_fields if has_scores else label_fields)
