"""Measure each attack's overhead, its CPU time per query outside the model, at 28, 32 and 224 px."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import feint
from benchmarks.papers.tables import Row, print_table
from benchmarks.speed.models import (
    CIFAR,
    MNIST,
    MOBILENET,
    RESNET_18,
    RESNET_20,
    get_inference_times,
    get_model_path,
    load_held_out_images,
    load_torch_module,
)
from benchmarks.speed.profiling import ONNX_INFERENCE, WARM_UP_BUDGET, Profile, get_profile, profile_call
from benchmarks.victims import IMAGENET_MEAN, IMAGENET_STD
from feint.classifiers.methods import METHODS
from feint.core.arrays import Array

THREATS = {
    "score-based, Linf": feint.Threat(eps=0.25 / 255),
    "score-based, small Linf": feint.Threat(eps=0.01 / 255),
    "score-based, L2": feint.Threat(norm="l2", eps=0.02),
    "score-based, L0": feint.Threat(norm="l0", eps=1),
    "score-based, minimum L2": feint.Threat(norm="l2"),
    "decision-based, L2": feint.Threat(access="label", norm="l2"),
    "decision-based, Linf": feint.Threat(access="label"),
}
"""Threat models by name. Each eps is so small that most attacks use their full budget."""
METHODS_BY_THREAT = {
    "score-based, Linf": ("auto", "square", "nes", "bandits", "transfer"),
    "score-based, small Linf": ("pgd",),
    "score-based, L2": ("square", "gfcs"),
    "score-based, L0": ("sparse-rs",),
    "score-based, minimum L2": ("zo-admm", "zoo", "autozoom", "cw", "bo-admm", "bo-zo-admm"),
    "decision-based, L2": ("auto", "hopskipjump", "ttba", "boundary", "zo-admm"),
    "decision-based, Linf": ("adba", "sign-flip"),
}
RUN_SIZES = {MNIST: (64, 150), CIFAR: (64, 150), RESNET_18: (4, 100)}
"""(input count, queries per input) by victim."""
GRADIENT_METHODS = ("gfcs", "cw", "pgd")
"""The methods that need a PyTorch model or surrogate. They run with a third of the budget."""
SLOW_METHOD_INPUT_LIMITS = {"bo-admm": 2, "bo-zo-admm": 2, "transfer": 8}
"""Maximum input count of the methods that fit a Gaussian process or train a substitute model."""
SLOW_METHOD_BUDGET = 50
"""Queries per input of those methods."""
METHOD_SETTINGS = {"transfer": ":training_steps=20"}
"""The substitute model is trained once per run, so full training would dominate the time per query."""


def print_method_overhead(assets: Path) -> None:
    """Print each victim's inference time and each method's overhead per query."""
    covered_methods = {method for methods in METHODS_BY_THREAT.values() for method in methods}
    if missing_methods := METHODS.keys() - covered_methods:
        raise LookupError(f"no benchmark case for {sorted(missing_methods)}; add each to METHODS_BY_THREAT")
    print_table("Inference time", ["Victim", "µs per image, by batch size"], _iterate_inference_rows(assets))
    header = ["Method", "Threat model", "28 px", "32 px", "ResNet-18, 224 px"]
    title = "Overhead in µs per query, and the fraction of the time in the model"
    print_table(title, header, _iterate_overhead_rows(assets))


def _iterate_inference_rows(assets: Path) -> Iterator[Row]:
    for victim in (MNIST, CIFAR, RESNET_20, MOBILENET, RESNET_18):
        times = get_inference_times(assets, victim).items()
        yield victim, "; ".join(f"{batch_size}: {seconds * 1e6:,.0f}" for batch_size, seconds in times)


def _iterate_overhead_rows(assets: Path) -> Iterator[Row]:
    for threat_name, methods in METHODS_BY_THREAT.items():
        for method in methods:
            cells = []
            for victim in RUN_SIZES:
                measure = partial(_profile_method, assets, victim, method, threat_name)
                profile = get_profile(f"{method}, {threat_name}, {victim}", measure)
                microseconds = profile.overhead_seconds / profile.result * 1e6
                cells.append(f"{microseconds:,.0f} ({profile.instrumented_fraction:.0%})")
            yield f"`{method}`", threat_name, *cells


def _profile_method(assets: Path, victim: str, method: str, threat_name: str) -> Profile:
    """Profile one evaluation, whose result is the total query count.

    Backpropagation counts as time in the model. The surrogate of `gfcs` is the victim itself.
    """
    input_count, budget = RUN_SIZES[victim]
    model: Any = get_model_path(assets, victim)
    patch_targets = dict(ONNX_INFERENCE)
    uses_torch = victim == RESNET_18 or method in GRADIENT_METHODS
    if uses_torch:
        module = load_torch_module(assets, victim)
        settings: dict[str, Any] = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD} if victim == RESNET_18 else {}
        model, patch_targets = feint.Model(module, **settings), {"forward": (module, "forward")}
    if method in GRADIENT_METHODS:
        patch_targets["backward"] = (import_module("torch.autograd"), "grad")
        budget //= 3
    if method in SLOW_METHOD_INPUT_LIMITS:
        input_count, budget = min(input_count, SLOW_METHOD_INPUT_LIMITS[method]), SLOW_METHOD_BUDGET
    images = load_held_out_images(assets, victim, input_count)

    def run_attack(attacked_model: Any, inputs: Array, query_budget: int) -> int:
        run = feint.evaluate(
            attacked_model,
            inputs,
            threat=THREATS[threat_name],
            budget=query_budget,
            method=method + METHOD_SETTINGS.get(method, ""),
            surrogates=attacked_model if method == "gfcs" else None,
            white_box=False,
        )
        return run.setup_queries + sum(record.queries for record in run.records)

    warm_up_model = load_torch_module(assets, MNIST) if uses_torch else get_model_path(assets, MNIST)
    run_attack(warm_up_model, load_held_out_images(assets, MNIST, 2), WARM_UP_BUDGET)
    return profile_call(partial(run_attack, model, images, budget), patch_targets)
