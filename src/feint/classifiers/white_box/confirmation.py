"""Check the white-box attack's examples on the real model, outside the query budget."""

from typing import NamedTuple

import numpy as np

from feint.classifiers.engine.access_filter import CLASSIFIED, filter_output
from feint.classifiers.engine.best_example import compute_success_radius
from feint.classifiers.engine.config import RunConfig
from feint.classifiers.engine.oracle import ModelOracle
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.records import Record
from feint.classifiers.scores import are_probabilities, get_top_classes
from feint.core.arrays import Array
from feint.optim.norms import compute_norm


class Measurement(NamedTuple):
    """The model's response to one example."""

    example: Array
    """The example in the input's shape and dtype."""
    distance: float
    success_rate: float
    """The fraction of the classified repeats that met the attack goal."""
    fooled_as: int | None
    """The most frequent class among those repeats."""


class ExampleChecker:
    """Sends examples to the model as the engine does, and judges the outputs by the same rules."""

    def __init__(self, adapter: ModelAdapter, config: RunConfig) -> None:
        self.oracle, self._config = ModelOracle(adapter, config), config
        self._radius = compute_success_radius(config.threat, config.space)

    def create_example(self, point: Array, raw_input: Array) -> Array:
        """Return the valid input nearest to `point`, shape (C, H, W), in the raw form of `raw_input`."""
        space, threat = self._config.space, self._config.threat
        x = space.to_unit(raw_input[None])[0]
        if not space.is_quantized:  # APGD's projection ignores the rounding errors of the raw form
            if threat.norm == "linf":
                half_width = space.get_linf_radius(threat.eps or 0.0)
                point = x + (point - x).clip(-half_width, half_width)
            else:
                point = x + space.project_perturbation(point - x, threat.norm, threat.eps or 0.0)
        example: Array = space.to_raw(space.clip_and_quantize(point, x)[None], raw_input)[0]
        return example

    def measure_example(
        self, example: Array, raw_input: Array, record: Record, repeat_count: int = 1
    ) -> Measurement:
        """Send `example` to the model `repeat_count` times, at batch size 1.

        Args:
            example: A perturbed `raw_input`. Outside the eps-ball it never counts as a success.
            raw_input: The clean input.
            record: The input's black-box record, with its label and target.
            repeat_count: The number of calls.
        """
        config = self._config
        distance = compute_norm(config.space.compute_perturbation(example, raw_input), config.threat.norm)
        output = np.concatenate([self.oracle.query_raw_inputs([example]) for _ in range(repeat_count)])
        responses = filter_output(
            output,
            np.full(repeat_count, get_reference_class(record)),
            np.full(repeat_count, are_probabilities(output[0])),
            config.threat,
            config.is_targeted,
            config.abstain_class,
        )
        classes = get_top_classes(output)[responses["fooled"] & (distance <= self._radius)].tolist()
        fooled_as = max(classes, key=classes.count, default=None)
        classified_count = int(np.count_nonzero(responses["state"] == CLASSIFIED))
        return Measurement(example, distance, len(classes) / max(classified_count, 1), fooled_as)


def get_reference_class(record: Record) -> int:
    """Return the target class of an attacked input, or its label if the attack is untargeted."""
    reference_class = record.label if record.target is None else record.target
    assert reference_class is not None
    return reference_class
