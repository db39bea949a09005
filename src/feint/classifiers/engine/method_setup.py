"""Run the setup of methods such as substitute training, whose queries serve all inputs together."""

from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from feint.classifiers.engine.access_filter import filter_output
from feint.classifiers.engine.config import RunConfig
from feint.classifiers.engine.oracle import ModelOracle
from feint.classifiers.evaluation_set import EvaluationSet
from feint.classifiers.input_space import clip_and_quantize
from feint.classifiers.methods.base import Method, QueryResult, SetupTask
from feint.classifiers.scores import are_probabilities
from feint.classifiers.storage import get_or_query_setup
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.random import create_rng
from feint.core.storage import Store

SETUP_STREAM = "setup"
"""Key of the random stream of a method's setup."""


def run_method_setup(
    method: Method, config: RunConfig, evaluation_set: EvaluationSet, oracle: ModelOracle, store: Store
) -> Any:
    """Drive `method.prepare` within its `setup_budget`, and return its result.

    Each batch's output is stored, so a resume sends no setup query again.
    """
    task = SetupTask(config.threat, config.space, evaluation_set.starting_points.iterate_inputs)
    search = method.prepare(task, create_rng(config.seed, SETUP_STREAM, method.seed_key))
    origin = evaluation_set.dataset.get_raw_input(evaluation_set.indices[0])

    def query_points(points: Array) -> Array:
        return oracle.query_batch(oracle.create_batch([(origin, points)]))

    result, query_count, batch_size = None, 0, oracle.adapter.batch_size
    while True:
        try:
            points = clip_and_quantize(search.send(result), config.space.is_quantized)  # type: ignore[arg-type]
        except StopIteration as stop:
            return stop.value
        if (query_count := query_count + len(points)) > method.setup_budget:
            raise FeintError(f"{method.name} exceeded its setup_budget of {method.setup_budget} queries")
        output = np.concatenate(
            [
                get_or_query_setup(store, xxh3_128_hexdigest(batch.tobytes()), partial(query_points, batch))
                for batch in np.split(points, range(batch_size, len(points), batch_size))
            ]
        )
        is_probability = np.array([are_probabilities(row) for row in output])
        responses = filter_output(output, np.zeros(len(points), int), is_probability, config.threat, False)
        result = QueryResult(points, responses)
