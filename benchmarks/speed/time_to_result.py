"""Measure the CPU time that other libraries need to match feint's result, on the same images and runtime."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np

import feint
from benchmarks.cache import get_or_measure
from benchmarks.papers.tables import Row, print_table
from benchmarks.speed.library_attacks import (
    Improvement,
    InstrumentedModel,
    StopAttack,
    run_art_attack,
    run_art_square,
    run_autoattack_square,
    run_foolbox_attack,
)
from benchmarks.speed.models import (
    CIFAR,
    IMAGENET_VICTIMS,
    MNIST,
    MOBILENET,
    RESNET_18,
    RESNET_20,
    LogitFunction,
    get_inference_times,
    load_held_out_images,
    load_logit_function,
)
from benchmarks.speed.profiling import CACHE_NAMESPACE, WARM_UP_BUDGET, profile_call
from feint.core.arrays import Array

BISECTION_STEP_COUNT = 8
"""Number of bisection steps that move a library's starting point to the decision boundary."""
EPS_TOLERANCE = 1e-6
"""Amount by which a Linf distance may exceed eps through float32 rounding."""
SMALL_BATCH_SIZE = 9
"""The alternative batch size for Foolbox's HopSkipJump."""


@dataclass(frozen=True)
class LibraryAttack:
    """One configuration of another library's attack."""

    library_name: str
    run_attack: Callable[[InstrumentedModel, Array], None]
    batch_size: int
    """Number of images that are attacked per call."""


@dataclass(frozen=True)
class ComparisonCase:
    """One comparison of feint with the other libraries.

    With `eps`, the attacks are score-based and must reach the same success count in Linf. Without it, they
    are decision-based and must reach the same median L2 distance.
    """

    victim: str
    input_count: int
    budget: int
    eps: float | None = None
    method: str = "auto"

    @property
    def threat(self) -> feint.Threat:
        return feint.Threat(eps=self.eps) if self.eps else feint.Threat(access="label", norm="l2")

    @property
    def is_imagenet(self) -> bool:
        return self.victim in IMAGENET_VICTIMS

    @property
    def timeout_factor(self) -> float:
        """A library's timeout, as a multiple of feint's CPU time."""
        return 2.5 if self.is_imagenet else 4

    @property
    def library_attacks(self) -> list[LibraryAttack]:
        """The configurations to time. The slow ImageNet victims get one per library."""
        if self.eps:
            p_init_values = (0.05,) if self.is_imagenet else (0.05, 0.3)
            return [
                LibraryAttack(name, partial(run_square, eps=self.eps, p_init=p_init), self.input_count)
                for name, run_square in (("AutoAttack", run_autoattack_square), ("ART", run_art_square))
                for p_init in p_init_values
            ]
        is_boundary = self.method == "boundary"
        foolbox_name, art_name = ("Boundary", "BoundaryAttack") if is_boundary else ("HopSkipJump",) * 2
        foolbox_configs = [("torch", 1 if self.is_imagenet else self.input_count)]
        if not self.is_imagenet and self.input_count > SMALL_BATCH_SIZE:
            foolbox_configs.append(
                ("numpy", self.input_count) if is_boundary else ("torch", SMALL_BATCH_SIZE)
            )
        return [
            *(
                LibraryAttack(
                    "Foolbox", partial(run_foolbox_attack, attack=foolbox_name, backend=backend), batch_size
                )
                for backend, batch_size in foolbox_configs
            ),
            LibraryAttack("ART", partial(run_art_attack, attack=art_name), 1),
        ]


class SuccessCriterion(NamedTuple):
    """The result to match: `success_count` inputs with an adversarial example within `radius`."""

    radius: float
    success_count: int


class ComparisonResult(NamedTuple):
    feint_seconds: float
    radius: float
    success_count: int
    fastest_library: str
    """Empty if every library timed out."""
    library_seconds: float
    """CPU time of the fastest library, or the timeout."""


AUTO_CASES = [
    ComparisonCase(MNIST, 64, 250, eps=38 / 255),
    ComparisonCase(CIFAR, 64, 250, eps=8 / 255),
    ComparisonCase(RESNET_20, 32, 125, eps=4 / 255),
    ComparisonCase(MOBILENET, 40, 125, eps=4 / 255),
    ComparisonCase(RESNET_18, 24, 125, eps=4 / 255),
    ComparisonCase(MNIST, 27, 250),
    ComparisonCase(CIFAR, 27, 250),
    ComparisonCase(RESNET_20, 9, 250),
    ComparisonCase(MOBILENET, 9, 250),
    ComparisonCase(RESNET_18, 3, 250),
]
SAME_ALGORITHM_CASES = [
    ComparisonCase(victim, 27, 2000, method=method)
    for method in ("hopskipjump", "boundary")
    for victim in (MNIST, CIFAR)
]
TABLE_HEADER = [
    "Method",
    "Victim",
    "Threat model",
    "Inputs × budget",
    "Result",
    "feint, s",
    "Fastest library",
    "Speedup",
]


def print_auto_comparison(assets: Path) -> None:
    """Print the speedup of `auto` over the libraries' Square and HopSkipJump."""
    rows = (_build_row(assets, case) for case in AUTO_CASES)
    print_table("`auto`: speedup over the fastest library, to the same result", TABLE_HEADER, rows)


def print_same_algorithm_comparison(assets: Path) -> None:
    """Print the speedup of `hopskipjump` and `boundary` over the libraries' implementations."""
    rows = (_build_row(assets, case) for case in SAME_ALGORITHM_CASES)
    print_table("Same algorithm: speedup over the fastest library, to the same distance", TABLE_HEADER, rows)


def _build_row(assets: Path, case: ComparisonCase) -> Row:
    result = ComparisonResult(
        *get_or_measure(CACHE_NAMESPACE, repr(case), partial(_run_comparison, assets, case))
    )
    speedup = f"{result.library_seconds / result.feint_seconds:.1f}"
    return (
        f"`{case.method}`",
        case.victim,
        f"score-based, Linf {case.eps * 255:g}/255" if case.eps else "decision-based, L2",
        f"{case.input_count} × {case.budget:,}",
        f"{result.success_count} fooled" if case.eps else result.radius,
        result.feint_seconds,
        result.fastest_library,
        speedup if result.fastest_library else f"> {speedup}",
    )


def _run_comparison(assets: Path, case: ComparisonCase) -> ComparisonResult:
    compute_logits = _load_batched_model(assets, case.victim)
    images = load_held_out_images(assets, case.victim, case.input_count)
    labels = compute_logits(images).argmax(axis=1)
    evaluate = partial(feint.evaluate, compute_logits, threat=case.threat, method=case.method)
    evaluate(images[:1], budget=WARM_UP_BUDGET)
    budget = case.budget
    if case.eps:  # stop feint at its last success, as the libraries are stopped
        records = evaluate(images, labels, budget=budget).records
        budget = max(record.queries for record in records if record.status == "fooled")
    profile_feint = partial(profile_call, partial(evaluate, images, labels, budget=budget), {})
    profile = profile_feint()
    feint_seconds = profile.cpu_seconds
    distances = [record.distance or math.inf for record in profile.result.records]
    radius = case.eps + EPS_TOLERANCE if case.eps else median_low(distances)
    criterion = SuccessCriterion(radius, sum(distance <= radius for distance in distances))

    for module_name in ("foolbox", "art.attacks.evasion", "pyautoattack.square"):  # imports are not timed
        import_module(module_name)
    starting_points = images if case.eps else _find_starting_points(compute_logits, images, labels)
    create_model = partial(InstrumentedModel, compute_logits, norm_order=math.inf if case.eps else 2)
    fastest_library, library_seconds = "", case.timeout_factor * feint_seconds
    for attack in case.library_attacks:
        seconds = _time_library_attack(
            attack, create_model, images, labels, starting_points, criterion, timeout=library_seconds
        )
        if seconds < library_seconds:
            fastest_library, library_seconds = attack.library_name, seconds
    if not case.is_imagenet:  # time feint before and after the libraries: a shared machine's speed drifts
        feint_seconds = (feint_seconds + profile_feint().cpu_seconds) / 2
    return ComparisonResult(feint_seconds, *criterion, fastest_library, library_seconds)


def _time_library_attack(
    attack: LibraryAttack,
    create_model: Callable[..., InstrumentedModel],
    images: Array,
    labels: Array,
    starting_points: Array,
    criterion: SuccessCriterion,
    timeout: float,
) -> float:
    """Return the CPU seconds that `attack` needs to meet `criterion`, or infinity if it is aborted.

    Every image is charged the same time: the shortest in which enough images reach the radius.
    `timeout` is in CPU seconds for all images together.
    """
    np.random.seed(0)  # noqa: NPY002 - the libraries draw from the global generators
    import_module("torch").manual_seed(0)
    image_count, success_count = len(images), criterion.success_count
    image_timeout = timeout / image_count
    success_times: list[float] = []
    for offset in range(0, image_count, attack.batch_size):
        rows = slice(offset, offset + attack.batch_size)
        should_stop = partial(_is_finished, criterion=criterion, image_timeout=image_timeout)
        model = create_model(images[rows], labels[rows], should_stop)
        with suppress(StopAttack):
            attack.run_attack(model, starting_points[rows])
        success_times += [
            _get_time_to_radius(improvements, criterion.radius) / len(model.images)
            for improvements in model.improvements
        ]
        success_times.sort()
        image_timeout = min([image_timeout, *success_times[success_count - 1 : success_count]])
        if sum(seconds > image_timeout for seconds in success_times) > image_count - success_count:
            return math.inf
    return success_times[success_count - 1] * image_count


def _is_finished(model: InstrumentedModel, criterion: SuccessCriterion, image_timeout: float) -> bool:
    image_count = len(model.images)
    if model.cpu_seconds > image_timeout * image_count:
        return True
    return (model.min_distances <= criterion.radius).sum() >= min(criterion.success_count, image_count)


def _get_time_to_radius(improvements: list[Improvement], radius: float) -> float:
    return next((entry.cpu_seconds for entry in improvements if entry.distance <= radius), math.inf)


def _load_batched_model(assets: Path, victim: str) -> LogitFunction:
    """Load a victim that splits its input into batches of the size with the highest throughput."""
    compute_logits, inference_times = load_logit_function(assets, victim), get_inference_times(assets, victim)
    batch_size = min(inference_times, key=inference_times.__getitem__)
    return lambda images: np.concatenate(
        [compute_logits(images[offset : offset + batch_size]) for offset in range(0, len(images), batch_size)]
    )


def _find_starting_points(compute_logits: LogitFunction, images: Array, labels: Array) -> Array:
    """Bisect from noise, or an image of another class, to the boundary. The libraries are not charged."""
    noise = np.random.default_rng(0).random(images.shape, dtype=np.float32)
    other_class_images = images[(labels != labels[:, None]).argmax(axis=1)]

    def is_adversarial(candidates: Array) -> Array:
        return (compute_logits(candidates).argmax(axis=1) != labels)[:, None, None, None]

    benign, adversarial = images, np.where(is_adversarial(noise), noise, other_class_images)
    for _ in range(BISECTION_STEP_COUNT):
        midpoints = (benign + adversarial) / 2
        mask = is_adversarial(midpoints)
        benign, adversarial = np.where(mask, benign, midpoints), np.where(mask, midpoints, adversarial)
    return adversarial
