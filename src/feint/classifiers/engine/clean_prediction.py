"""Query and validate the model's prediction for a clean input."""

from dataclasses import dataclass

import numpy as np

from feint.classifiers.engine.access_filter import ABSTAINED, INVALID, filter_output
from feint.classifiers.engine.config import RunConfig
from feint.classifiers.engine.query_cache import QueryCache, Querying
from feint.classifiers.methods.base import FIRST_UNLISTED_CLASS, NO_CLASS
from feint.classifiers.sample import Sample
from feint.classifiers.scores import are_probabilities, detect_rounding_step, get_top_classes
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array
from feint.core.errors import FeintError

MAX_CLEAN_ATTEMPTS = 3
"""Invalid outputs for the clean input after which the input ends as an error."""
CLASS_NAMES_ADVICE = (
    "list all of its classes in order (feint.Data(inputs, class_names=...), or --class-names)"
)


@dataclass(frozen=True, slots=True)
class CleanPrediction:
    """The model's output for a clean input, which determines how its later outputs are interpreted."""

    output: Array
    """The model's output, with one row."""
    response: Array
    """`output` after the access filter, shape (1,)."""
    predicted_class: int
    """The top class, or `NO_CLASS` if the model abstained."""
    label: int | None
    """The sample's label. Without one, the predicted class, unless the model abstained."""
    reference_class: int
    is_probability: bool
    rounding_step: float
    truncated_threat: Threat | None
    """The threat model with a smaller `k`, if the clean output ranks fewer classes than `k`.

    A server may list only likely classes, and a competing class that comes and goes makes the margin jump.
    """


def query_clean_input(
    x: Array, sample: Sample, config: RunConfig, cache: QueryCache
) -> Querying[CleanPrediction | None]:
    """Query the clean input `x`, or replay its stored output. The generator is sent unfiltered outputs.

    Returns:
        The prediction, or None if every attempt gave an invalid output.
    """
    budget, output = cache.budget, sample.clean_output
    # The queries of an earlier pass include the stored clean output, which is charged below.
    budget.spent = sample.spent_queries - (sample.spent_queries > 0 and output is not None)
    for _ in range(MAX_CLEAN_ATTEMPTS):
        if not budget.charge_queries(1):
            break
        if output is None:
            cache.is_unbatched = sample.is_clean_unbatched
            output = (yield x[None]).copy()
            cache.is_unbatched = False
        prediction = _interpret_output(output, sample, config)
        if prediction.response["state"][0] != INVALID:
            cache.set_clean_response(x, prediction.response)
            cache.abstention_count = int(prediction.predicted_class == NO_CLASS)
            return prediction
        cache.invalid_count += 1
        output = None
    return None


def _interpret_output(output: Array, sample: Sample, config: RunConfig) -> CleanPrediction:
    validate_classes(output, sample, config)
    threat, top_class = config.threat, int(get_top_classes(output)[0])
    label = top_class if sample.label is None else sample.label
    reference_class = label if sample.target is None else sample.target
    is_probability = are_probabilities(output[0])
    response = filter_output(
        output,
        np.array([reference_class]),
        np.array([is_probability]),
        threat,
        config.is_targeted,
        config.abstain_class,
    )
    has_abstained = response["state"][0] == ABSTAINED
    truncated_threat = None
    if threat.access == "top-k" and not (is_ranked := response["ranking"][0] > NO_CLASS).all():
        truncated_threat = threat.model_copy(update={"k": max(int(is_ranked.sum()), 1)})
    return CleanPrediction(
        output=output,
        response=response,
        predicted_class=NO_CLASS if has_abstained else top_class,
        label=sample.label if has_abstained else label,
        reference_class=reference_class,
        is_probability=is_probability,
        rounding_step=0 if threat.access == "label" else detect_rounding_step(output[0]),
        truncated_threat=truncated_threat,
    )


def validate_classes(output: Array, sample: Sample, config: RunConfig) -> None:
    """Raise `FeintError` if a clean `output` conflicts with the labels, class names or surrogates."""
    if output.ndim == 2 and not output.dtype.names:
        _validate_class_count(output.shape[1], config)
    elif FIRST_UNLISTED_CLASS <= get_top_classes(output)[0] != config.abstain_class:
        if config.surrogates:
            raise FeintError(
                f"the model returns class names, and surrogates class indices; {CLASS_NAMES_ADVICE}"
            )
        if not config.class_names and (sample.label, sample.target) != (None, None):
            raise FeintError(
                f"the model returns class names, and the labels are integers; {CLASS_NAMES_ADVICE}"
            )


def _validate_class_count(class_count: int, config: RunConfig) -> None:
    if (names := config.class_names) and len(names) != class_count:
        raise FeintError(
            f"there are {len(names)} class names, but the model has {class_count} classes; "
            f"{CLASS_NAMES_ADVICE}"
        )
    for surrogate in config.surrogates:
        if surrogate.class_count != class_count:
            raise FeintError(
                f"a surrogate has {surrogate.class_count} classes and the model {class_count}; "
                "pass surrogates with the model's classes, in its order"
            )
    if (config.abstain_class or 0) >= class_count:
        raise FeintError(f"abstain is none of the model's {class_count} classes; pass its zero-based index")
    highest_class, input_description = config.highest_class
    if highest_class >= class_count:
        raise FeintError(
            f"{input_description} has the label or target {highest_class}, but the model has {class_count} "
            "classes; use zero-based class indices, in the model's order"
        )
