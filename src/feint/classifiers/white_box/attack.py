"""Run one stage of APGD on a batch of a run's inputs. Importing this needs the `torch` extra."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from feint.classifiers.engine.config import RunConfig
from feint.classifiers.methods.apgd.config import APGDConfig, BallNorm
from feint.classifiers.methods.apgd.optimizer import APGDResult, run_apgd
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.records import CONFIRMATION_REPEATS, CONFIRMATION_THRESHOLD, Record
from feint.classifiers.scores import are_probabilities
from feint.classifiers.table_space import TableSpace
from feint.classifiers.white_box.confirmation import ExampleChecker, Measurement, get_reference_class
from feint.classifiers.white_box.records import WhiteBoxRecord, WhiteBoxStatus
from feint.classifiers.white_box.schedule import create_schedule
from feint.core.arrays import LEVELS, Array
from feint.core.errors import FeintError
from feint.core.random import create_rng

DRAW_COUNT = 8
"""Draws of a stochastic model over which each gradient is averaged."""
SELECTION_REPEATS = 10
"""Repeats with which a stochastic model's new example is compared with the best one so far."""
ESTIMATION_REPEATS = 20
"""Further repeats that estimate the expected accuracy at the selected example."""
MAX_CONVERSION_ERROR = 0.1
"""Largest difference between the outputs of a converted network and the model, relative to their largest
magnitude. Integer arithmetic in quantized models rounds differently from its float equivalent."""
MAX_ROUNDING_ERROR = 1e-4
"""Largest relative difference between two outputs of a deterministic model for one input."""
RANDOM_STREAM = "white-box"
"""Key of the random stream of the starting points."""


class WhiteBoxAttack:
    """APGD on a run's model, with every example checked on the real model.

    APGD's variables are unit inputs, shape (C, H, W). For a table they are whole rows, shape (features,),
    in which frozen features keep their raw values.

    Args:
        adapter: The open model, which has a `load_network`.
        config: The run's settings.
        get_raw_input: Maps an index in the data set to that clean input.
        probe_index: An input on which the network is compared with the model.
        is_stochastic: Whether the search has found the model to be stochastic.

    Raises:
        FeintError: If the model cannot be differentiated.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        config: RunConfig,
        get_raw_input: Callable[[int], Array],
        probe_index: int,
        is_stochastic: bool,
    ) -> None:
        assert adapter.load_network is not None and config.threat.eps
        self._network, self._checker = adapter.load_network(), ExampleChecker(adapter, config)
        self._space, self._seed = config.space, config.seed
        self._get_raw_input, self._is_stochastic = get_raw_input, is_stochastic
        space = config.space
        self._is_free = ~space.frozen_mask if isinstance(space, TableSpace) else np.array(True)
        self._offset = np.where(self._is_free, space.low, 0.0)
        self._scale = np.where(self._is_free, space.high - space.low, 1.0)
        self._takes_raw = adapter.takes_raw
        self._row_count, self._attack_seconds = 0, 0.0
        output = self._probe_network(get_raw_input(probe_index), config.is_stochastic is None)
        full_run = APGDConfig(
            norm=cast(BallNorm, config.threat.norm),
            eps=config.threat.eps,
            targeted=config.is_targeted,
            quantization_step=1 / LEVELS if space.is_quantized else None,
            outputs_probabilities=are_probabilities(output),
            abstain_class=config.abstain_class,
            batch_size=adapter.batch_size,
        )
        if self._is_stochastic:  # no finite margin ends a run, so that it minimizes the expected margin
            full_run = replace(full_run, draw_count=DRAW_COUNT, min_relative_margin=math.inf)
        self.schedule = create_schedule(full_run, len(output))

    def estimate_seconds(self, stage_index: int, input_count: int) -> float:
        """Return the time of one full run on `input_count` inputs at the speed so far, or 0 if unknown."""
        stage = self.schedule[stage_index]
        row_count = input_count * stage.iteration_count * stage.draw_count
        return row_count * self._attack_seconds / max(self._row_count, 1)

    def run_stage(
        self,
        stage_index: int,
        records: Sequence[Record],
        earlier_results: Mapping[int, WhiteBoxRecord],
        deadline: float = math.inf,
    ) -> Iterator[WhiteBoxRecord]:
        """Attack a batch, and yield the new result of each input that did not time out.

        Args:
            stage_index: The stage of `schedule`.
            records: The black-box records of the inputs.
            earlier_results: The results of the earlier stages, by input index.
            deadline: The `time.monotonic()` value after which no further step starts.
        """
        raw_inputs = np.stack([self._get_raw_input(record.index) for record in records])
        confirmed: dict[int, Measurement] = {}

        def confirm_examples(rows: Tensor, points: Tensor) -> Tensor:
            for row, point in zip(rows.tolist(), points, strict=True):
                example = self._create_example(point, raw_inputs[row])
                measurement = self._checker.measure_example(example, raw_inputs[row], records[row])
                if measurement.success_rate:
                    confirmed[row] = measurement
            return torch.tensor([row in confirmed for row in rows.tolist()])

        outcome = self._run_optimizer(stage_index, records, raw_inputs, deadline, confirm_examples)
        for row, record in enumerate(records):
            if outcome.is_timed_out[row]:
                continue
            result = earlier_results.get(record.index) or WhiteBoxRecord(
                index=record.index, status="held", stage_count=0
            )
            if self._is_stochastic:
                example = self._create_example(outcome.examples[row], raw_inputs[row])
                result = self._keep_better_example(result, example, raw_inputs[row], record)
            elif row in confirmed:
                result = _attach_example(result, confirmed[row], "fooled")
            if result.status == "held" and outcome.has_invalid_gradient[row]:
                result = replace(result, status="invalid_gradient")
            elif result.status == "held" and outcome.is_unconfirmed[row]:
                result = replace(result, status="unconfirmed")
            yield replace(result, stage_count=stage_index + 1)

    def _run_optimizer(
        self,
        stage_index: int,
        records: Sequence[Record],
        raw_inputs: Array,
        deadline: float,
        confirm_examples: Callable[[Tensor, Tensor], Tensor],
    ) -> APGDResult:
        start_time = time.monotonic()
        seed = create_rng(self._seed, RANDOM_STREAM, stage_index, records[0].index).integers(2**63)
        with torch.inference_mode(False):  # the caller's inference mode would disable autograd
            inputs, is_free = self._create_variables(raw_inputs), torch.tensor(self._is_free)
            outcome = run_apgd(
                self._compute_scores,
                inputs.to(self._network.device),
                torch.tensor([get_reference_class(record) for record in records]),
                self.schedule[stage_index],
                generator=torch.Generator(self._network.device).manual_seed(int(seed)),
                lower=torch.where(is_free, 0.0, inputs),
                upper=torch.where(is_free, 1.0, inputs),
                deadline=deadline,
                is_confirmed=confirm_examples,
            )
        self._attack_seconds += time.monotonic() - start_time
        return outcome

    def _keep_better_example(
        self, result: WhiteBoxRecord, example: Array, raw_input: Array, record: Record
    ) -> WhiteBoxRecord:
        """Select between `example` and that of `result`. Separate repeats keep the estimate unbiased."""
        if (best_example := result.adversarial) is not None:
            new_rate, best_rate = (
                self._checker.measure_example(each, raw_input, record, SELECTION_REPEATS).success_rate
                for each in (example, best_example)
            )
            if new_rate <= best_rate:
                return result
        estimate = self._checker.measure_example(example, raw_input, record, ESTIMATION_REPEATS)
        is_fooled = estimate.success_rate >= CONFIRMATION_THRESHOLD / CONFIRMATION_REPEATS
        result = _attach_example(result, estimate, "fooled" if is_fooled else "held")
        return replace(result, expected_accuracy=1 - estimate.success_rate)

    def _probe_network(self, raw_input: Array, may_be_stochastic: bool) -> Array:
        """Return the model's scores for `raw_input`, shape (classes,), and check a converted network's."""
        expected, repeated = (self._checker.oracle.query_raw_inputs([raw_input])[0] for _ in range(2))
        if expected.dtype.kind != "f":
            raise FeintError("the model returns labels, which have no gradients")
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if may_be_stochastic:  # labels can hide the randomness from the search
            self._is_stochastic |= not np.allclose(repeated, expected, 0, MAX_ROUNDING_ERROR * scale)
        if self._network.is_converted and not self._is_stochastic:
            variables = self._create_variables(raw_input[None]).to(self._network.device)
            actual = self._compute_scores(variables)[0].detach().cpu().double().numpy()
            if actual.shape != expected.shape or not np.allclose(
                actual, expected, 0, MAX_CONVERSION_ERROR * scale
            ):
                raise FeintError(
                    "the model's conversion to torch does not reproduce its output; pass the torch module"
                )
        return expected

    def _compute_scores(self, variables: Tensor) -> Tensor:
        self._row_count += len(variables)
        if self._takes_raw:
            variables = variables.flatten(1) * variables.new_tensor(self._scale)
            variables = variables + variables.new_tensor(self._offset)
        scores: Tensor = self._network.forward(variables)
        return scores

    def _create_variables(self, raw_inputs: Array) -> Tensor:
        if isinstance(self._space, TableSpace):
            return torch.tensor((raw_inputs - self._offset) / self._scale, dtype=torch.float32)
        return torch.from_numpy(self._space.to_unit(raw_inputs).clip(0, 1))

    def _create_example(self, variables: Tensor, raw_input: Array) -> Array:
        point = variables.numpy()
        if isinstance(self._space, TableSpace):
            point = point[self._space.free_indices].reshape(self._space.unit_shape)
        return self._checker.create_example(point, raw_input)


def _attach_example(
    result: WhiteBoxRecord, measurement: Measurement, status: WhiteBoxStatus
) -> WhiteBoxRecord:
    return replace(
        result,
        status=status,
        adversarial=measurement.example,
        distance=measurement.distance,
        fooled_as=measurement.fooled_as,
    )
