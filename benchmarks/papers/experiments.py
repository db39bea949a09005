"""Run and cache one experiment of the study: one attack on the first test images of one victim."""

import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

import feint
from benchmarks.cache import get_or_measure
from benchmarks.victims import load_victim_inputs
from feint.core.arrays import Array
from feint.optim.norms import Norm, compute_norm

MNIST = "mnist-cnn-natural"
CIFAR = "cifar10-lenet-natural"
IMAGENET = "imagenet-mobilenetv3-small"
DATASET_NAMES = {MNIST: "MNIST", CIFAR: "CIFAR-10", IMAGENET: "ImageNet"}
NORMS: tuple[Norm, ...] = ("l0", "l1", "l2", "linf")
SCORE_BASED_MIN_L2 = feint.Threat(norm="l2")
DECISION_BASED_MIN_L2 = feint.Threat(access="label", norm="l2")
CACHE_NAMESPACE = "papers"
"""Part of every cache key. The field names of the two result classes are the cache's JSON keys."""


@dataclass(frozen=True)
class InputResult:
    """The result of attacking one input."""

    queries: int
    trace: list[tuple[int, float]]
    """(query count, distance) for each adversarial point that improved on the earlier ones."""
    sizes: dict[str, float] | None
    """The best perturbation's size in each norm, or None if the attack failed."""

    @property
    def first_success_queries(self) -> float:
        return self.get_queries_to_reach(math.inf)

    def get_queries_to_reach(self, max_distance: float) -> float:
        return next((queries for queries, distance in self.trace if distance <= max_distance), math.inf)

    def get_distance_after(self, max_queries: float) -> float:
        return min((distance for queries, distance in self.trace if queries <= max_queries), default=math.inf)


@dataclass(frozen=True)
class ExperimentResult:
    """The results of one attack on all inputs."""

    outcomes: list[InputResult]
    seconds: float
    """CPU time, including the model's."""

    @property
    def successes(self) -> list[InputResult]:
        return [outcome for outcome in self.outcomes if outcome.sizes]

    def format_success_count(self) -> str:
        return f"{len(self.successes)}/{len(self.outcomes)}"

    def compute_mean_norm(self, norm: Norm) -> float:
        return compute_mean([outcome.sizes[norm] for outcome in self.outcomes if outcome.sizes])

    def compute_median_distance(self, max_queries: float) -> float:
        """Return the median distance after `max_queries`. An input without a success counts as infinite."""
        return compute_median([outcome.get_distance_after(max_queries) for outcome in self.outcomes])

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ExperimentResult":
        return cls([InputResult(**outcome) for outcome in stored["outcomes"]], stored["seconds"])


@dataclass(frozen=True)
class TargetedInputs:
    """Float images, channels last, each with a target class and a starting point of that class."""

    model_path: Path
    images: Array
    labels: Array
    targets: Array
    starting_points: Array


def load_targeted_inputs(assets: Path, victim: str, input_count: int) -> TargetedInputs:
    """Load test images. Image i targets class (label + 1 + i % 9) % 10, or on ImageNet the next label."""
    if victim == IMAGENET:
        data = load_victim_inputs(assets, victim, input_count + 1)
        images, labels = data.images[:input_count], data.labels[:input_count]
        return TargetedInputs(data.model, images, labels, data.labels[1:], data.images[1:])
    data, pool = (
        load_victim_inputs(assets, victim, input_count),
        load_victim_inputs(assets, victim, 200, skip=100),
    )
    targets = (data.labels + 1 + np.arange(input_count) % 9) % 10
    starting_points = pool.images[(pool.labels == targets[:, None]).argmax(axis=1)]
    return TargetedInputs(data.model, data.images, data.labels, targets, starting_points)


def run_attack(
    assets: Path,
    victim: str,
    method: str,
    threat: feint.Threat,
    input_count: int,
    budget: int,
    targeted: bool,
) -> feint.Run:
    """Evaluate `method` on the victim's first `input_count` images, without the cache."""
    inputs = load_targeted_inputs(assets, victim, input_count)
    model: Any = inputs.model_path
    target_classes, indices = np.unique(inputs.targets, return_index=True)
    starts = feint.Data(inputs.starting_points[indices], target_classes)
    if method in ("cw", "pgd"):
        from benchmarks.papers.onnx_to_torch import convert_onnx_to_torch

        model = convert_onnx_to_torch(inputs.model_path)
    elif method.startswith("transfer"):  # the substitute is trained on training images, never on test images
        with np.load(inputs.model_path.with_name(f"{victim.split('-')[0]}-train.npz")) as training_set:
            starts = feint.Data(training_set["images"][:2000] / np.float32(255))
    options: dict[str, Any] = {"method": method, "budget": budget, "starts": starts}
    targets = inputs.targets if targeted else None
    model = feint.Model(model, random=False)  # the papers assume deterministic models
    return feint.evaluate(
        model, inputs.images, inputs.labels, threat, targets=targets, white_box=False, **options
    )


def run_experiment(
    assets: Path,
    victim: str,
    method: str,
    threat: feint.Threat,
    *,
    input_count: int,
    budget: int,
    targeted: bool = True,
) -> ExperimentResult:
    """Return the cached summary of `run_attack`, computing it if necessary."""

    def compute_result() -> dict[str, Any]:
        images, start_time = load_targeted_inputs(assets, victim, input_count).images, time.process_time()
        records = run_attack(assets, victim, method, threat, input_count, budget, targeted).records
        seconds = time.process_time() - start_time
        if failures := {record.failure for record in records if record.failure}:
            raise RuntimeError(f"method {method} failed on victim {victim}: {failures}")
        return asdict(ExperimentResult(list(map(_summarize_record, records, images)), seconds))

    goal = "targeted" if targeted else "untargeted"
    threat_key = f"{threat.access} {threat.k} {threat.norm} {threat.eps}"
    cache_key = f"{victim} {method} {threat_key} {goal} n={input_count} {budget}"
    return ExperimentResult.from_json(get_or_measure(CACHE_NAMESPACE, cache_key, compute_result))


def _summarize_record(record: feint.Record, image: Array) -> InputResult:
    if record.adversarial is None:
        return InputResult(record.queries, list(record.trace), None)
    perturbation = (record.adversarial - image).transpose(2, 0, 1)
    sizes: dict[str, float] = {norm: compute_norm(perturbation, norm) for norm in NORMS}
    return InputResult(record.queries, list(record.trace), sizes)


def compute_mean(values: list[float]) -> float:
    """Return the mean, or infinity for an empty list."""
    return float(np.mean(values)) if values else math.inf


def compute_median(values: list[float]) -> float:
    return float(np.median(values))
