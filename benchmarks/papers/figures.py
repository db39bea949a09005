"""The ZO-ADMM paper's figures: distortion versus queries, and one image at increasing query counts."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

import feint
from benchmarks.papers.experiments import (
    CIFAR,
    DATASET_NAMES,
    DECISION_BASED_MIN_L2,
    MNIST,
    SCORE_BASED_MIN_L2,
    load_targeted_inputs,
    run_attack,
)
from benchmarks.papers.small_images import ATTACKS, run_named_attack

EXCLUDED_CURVES = ("C&W (white-box)", "Transfer", "ZO-ADMM, scores, paper's constants")
SNAPSHOT_BUDGETS = (2, 300, 1000, 3000, 10_000, 30_000)


def save_figures(assets: Path, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for threat in (SCORE_BASED_MIN_L2, DECISION_BASED_MIN_L2):
        figure = _plot_distortion_curves(assets, threat)
        figure.savefig(output_directory / f"paper-curves-{threat.access}.png", dpi=100)
    _plot_snapshots(assets).savefig(output_directory / "paper-strip.png", dpi=100)


def _plot_distortion_curves(assets: Path, threat: feint.Threat) -> Figure:
    figure = Figure(figsize=(4.75, 6.5), layout="constrained")
    for axes, victim in zip(figure.subplots(2), (MNIST, CIFAR), strict=True):
        for name, (_, attack_threat, budget) in ATTACKS.items():
            if attack_threat == threat and name not in EXCLUDED_CURVES:
                result, query_counts = run_named_attack(assets, victim, name), np.geomspace(20, budget, 120)
                axes.loglog(query_counts, list(map(result.compute_median_distance, query_counts)), label=name)
        white_box_l2 = run_named_attack(assets, victim, "C&W (white-box)").compute_median_distance(np.inf)
        axes.axhline(white_box_l2, color="grey", linestyle=":", label="C&W (white-box)")
        axes.set(title=f"{DATASET_NAMES[victim]}, {threat.access}", xlabel="Queries", ylabel="Median L2")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}" if victim == MNIST else NullFormatter())
        if victim == CIFAR:
            axes.legend(fontsize=8, frameon=False, loc="lower left", bbox_to_anchor=(0, 0.06))
    return figure


def _plot_snapshots(assets: Path) -> Figure:
    """A longer run begins with the queries of a shorter one, so each row shows iterates of one attack."""
    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    for row, victim in zip(figure.subplots(2, len(SNAPSHOT_BUDGETS) + 1), (MNIST, CIFAR), strict=True):
        snapshots = []
        for budget in SNAPSHOT_BUDGETS:
            (record,) = run_attack(assets, victim, "zo-admm", DECISION_BASED_MIN_L2, 1, budget, True).records
            snapshots.append((f"{budget:,} queries\nL2 {record.distance:.2f}", record.adversarial))
        snapshots.append(("Original", load_targeted_inputs(assets, victim, 1).images[0]))
        for axes, (title, image) in zip(row, snapshots, strict=True):
            axes.imshow(image, cmap="gray", vmin=0, vmax=1)
            axes.set_title(title, fontsize=9)
            axes.set_axis_off()
    return figure
