"""Compare `boundary` and `zoo` with the Foolbox and ART implementations, under an external query counter."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cache import get_or_measure
from benchmarks.papers.experiments import (
    CACHE_NAMESPACE,
    CIFAR,
    DATASET_NAMES,
    MNIST,
    ExperimentResult,
    InputResult,
    load_targeted_inputs,
)
from benchmarks.papers.small_images import run_named_attack
from benchmarks.papers.tables import Row, print_table
from benchmarks.speed.library_attacks import (
    InstrumentedModel,
    StopAttack,
    create_art_classifier,
    run_art_attack,
    run_foolbox_attack,
)
from feint.core.arrays import Array
from feint.core.onnx_runtime import open_onnx

INPUT_COUNT = 18
BUDGETS = (2500, 5000, 10_000, 20_000)
ART_ZOO_SETTINGS = [(c, rate) for c in (0.1, 1.0, 10.0) for rate in (0.003, 0.01, 0.03)]


def print_report(assets: Path) -> None:
    header = ["Victim", "Attack", *(f"{budget:,}" for budget in BUDGETS)]
    print_table("Median L2 of feint, Foolbox and ART", header, _iterate_rows(assets))


def _iterate_rows(assets: Path) -> Iterator[Row]:
    for victim in (MNIST, CIFAR):
        run_library = partial(_run_library_attack, assets, victim)
        boundary, zoo = (
            ExperimentResult(run_named_attack(assets, victim, name).outcomes[:INPUT_COUNT], 0)
            for name in ("Boundary", "ZOO")
        )
        results_by_attack = {
            "`boundary`": [boundary],
            "Foolbox's Boundary": [
                run_library("foolbox boundary", partial(run_foolbox_attack, attack="Boundary"))
            ],
            "ART's Boundary": [run_library("art boundary", partial(run_art_attack, attack="BoundaryAttack"))],
            "`zoo`": [zoo],
            "ART's ZOO, best of nine settings": [
                run_library(f"art zoo c={c} rate={rate}", partial(_run_art_zoo, c=c, rate=rate))
                for c, rate in ART_ZOO_SETTINGS
            ],
        }
        for name, results in results_by_attack.items():
            distances = (min(result.compute_median_distance(b) for result in results) for b in BUDGETS)
            yield DATASET_NAMES[victim], name, *distances


def _run_library_attack(
    assets: Path, victim: str, cache_name: str, attack: Callable[[InstrumentedModel, Array], None]
) -> ExperimentResult:
    def compute_result() -> dict[str, Any]:
        inputs, outcomes = load_targeted_inputs(assets, victim, INPUT_COUNT), []
        start_time, session = time.process_time(), open_onnx(inputs.model_path)

        def compute_logits(batch: Array) -> Array:
            return session.run(None, {"input": batch.transpose(0, 3, 1, 2)})[0]

        np.random.seed(0)  # noqa: NPY002 - both libraries draw from the global generator
        for image, target, start in zip(inputs.images, inputs.targets, inputs.starting_points, strict=True):
            model = InstrumentedModel(
                compute_logits, image[None], target[None], _is_budget_exhausted, targeted=True
            )
            with suppress(StopAttack):
                attack(model, start[None])
            trace = [(success.queries, success.distance) for success in model.improvements[0]]
            outcomes.append(InputResult(model.queries, trace, None))
        return asdict(ExperimentResult(outcomes, time.process_time() - start_time))

    cache_key = f"{victim} {cache_name} n={INPUT_COUNT}"
    return ExperimentResult.from_json(get_or_measure(CACHE_NAMESPACE, cache_key, compute_result))


def _run_art_zoo(model: InstrumentedModel, starts: Array, c: float, rate: float) -> None:
    attack = import_module("art.attacks.evasion").ZooAttack(
        create_art_classifier(model),
        targeted=True,
        learning_rate=rate,
        initial_const=c,
        max_iter=BUDGETS[-1],
        abort_early=False,
        use_resize=False,
        use_importance=False,
        verbose=False,
    )
    attack.generate(model.images, model.one_hot_classes)


def _is_budget_exhausted(model: InstrumentedModel) -> bool:
    return model.queries >= BUDGETS[-1]
