"""Measure how surrogates, an untrained surrogate and a learned prior change the query count of `auto`."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForImageClassification

import feint
from benchmarks.efficiency.cases import (
    AUTO_BUDGET,
    AUTO_CHECKPOINTS,
    CIFAR_ADV,
    LENET,
    MOBILENET,
    RESNET,
    BenchmarkCase,
    find_case,
)
from benchmarks.efficiency.compare import SEED_COUNT
from benchmarks.efficiency.curves import (
    QUERY_GRID,
    format_curve,
    format_query_ratio,
    get_curve_value,
    measure_baseline_envelope,
    measure_curve,
    print_row,
)
from benchmarks.papers.onnx_to_torch import convert_onnx_to_torch
from benchmarks.victims import IMAGENET_MEAN, IMAGENET_STD, create_argument_parser
from feint.core.arrays import Array

SURROGATE_CHECKPOINTS = (2, 16, 62, 125, 250)
"""The query counts at which `auto` is compared with `gfcs`."""
CASE_NAMES = [
    "cifar10-lenet-natural, scores, L2 0.25",
    "cifar10-lenet-natural, scores, Linf 2/255",
    "cifar10-cnn-adv, label, L2",
]
LEARNING_QUERIES = 2000
"""The setting `learn` of `auto`."""


def print_gfcs_comparison(assets: Path) -> None:
    """Print the inputs fooled by `auto` alone, and by `gfcs` and `auto` with the same surrogates."""
    resnet = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    cifar_models = {
        name: convert_onnx_to_torch(assets / "classifiers" / f"{name}.onnx") for name in (LENET, CIFAR_ADV)
    }
    configurations = [
        (MOBILENET, 3.0, 20, {"resnet-18": feint.Model(resnet, mean=IMAGENET_MEAN, std=IMAGENET_STD)}),
        (RESNET, 1.0, 50, cifar_models),
        (CIFAR_ADV, 1.0, 100, {LENET: cifar_models[LENET]}),
    ]
    print_row("Victim and threat model", "n", "Surrogates", "`auto` alone", "`gfcs`", "`auto`", header=True)
    for victim, eps, input_count, surrogates in configurations:
        case = BenchmarkCase(victim, feint.Threat(norm="l2", eps=eps), input_count, ())
        surrogate_options = {"variant": " with surrogates", "surrogates": list(surrogates.values())}
        curves = [
            measure_curve(assets, case, method, SURROGATE_CHECKPOINTS[-1], **options)
            for method, options in (("auto", {}), ("gfcs", surrogate_options), ("auto", surrogate_options))
        ]
        cells = (format_curve(curve, SURROGATE_CHECKPOINTS) for curve in curves)
        print_row(case, input_count, ", ".join(surrogates), *cells)


def compute_query_overhead(case: BenchmarkCase, reference: Array, curve: Array) -> float:
    """Return the fraction by which `curve` needs more queries, summed over the results that both reach."""
    if case.threat.eps is None:
        reference, curve = -reference, -curve
        levels = np.minimum([get_curve_value(reference, count) for count in AUTO_CHECKPOINTS], curve[-1])
    else:
        levels = np.arange(int(min(reference[-1], curve[-1]))) + 1
    query_count = QUERY_GRID[np.searchsorted(curve, levels)].sum()
    return query_count / QUERY_GRID[np.searchsorted(reference, levels)].sum() - 1


def print_prior_comparison(assets: Path) -> None:
    """Print the query overhead of an untrained surrogate, and the results with a learned prior."""
    torch.manual_seed(0)
    untrained = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    )
    surrogate_options = {"variant": " with an untrained surrogate", "surrogates": untrained}
    pool = np.load(assets / "classifiers" / "cifar10-test.npz")["images"] / np.float32(255)
    print_row(
        "Victim and threat model",
        "Overhead of an untrained surrogate",
        f"`learn={LEARNING_QUERIES}`",
        "Ratio without",
        "Ratio with",
        header=True,
    )
    for case in map(find_case, CASE_NAMES):
        baseline = measure_baseline_envelope(assets, case)
        default_curves, surrogate_curves = (
            [measure_curve(assets, case, "auto", AUTO_BUDGET, seed, **options) for seed in range(SEED_COUNT)]
            for options in ({}, surrogate_options)
        )
        overhead = compute_query_overhead(
            case, np.mean(default_curves, axis=0), np.mean(surrogate_curves, axis=0)
        )
        learned_curve = measure_curve(
            assets, case, f"auto:learn={LEARNING_QUERIES}", AUTO_BUDGET, starts=pool
        )
        print_row(
            case,
            f"{overhead:+.0%}",
            format_curve(learned_curve, AUTO_CHECKPOINTS),
            format_query_ratio(case, default_curves[0], baseline),
            format_query_ratio(case, learned_curve, baseline),
        )


def main() -> None:
    assets = create_argument_parser(__doc__).parse_args().assets
    print_gfcs_comparison(assets)
    print_prior_comparison(assets)


if __name__ == "__main__":
    main()
