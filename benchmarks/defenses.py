"""Count the inputs that `auto`, Square and the label-only search fool under deterministic defenses."""

from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

import feint
from benchmarks.cache import get_or_measure
from benchmarks.defended_models import OTHER_DEFENSES, SCORE_DEFENSES
from benchmarks.efficiency.curves import print_row
from benchmarks.victims import create_argument_parser, load_victim_inputs
from feint.core.arrays import Array
from feint.core.onnx_runtime import open_onnx
from feint.optim.norms import Norm

BUDGET = 1000
"""Queries per input."""
EPS_TOLERANCE = 1 + 1e-6
"""The factor on eps that allows for rounding errors."""
LABEL_PRESERVING_DEFENSES = {*SCORE_DEFENSES, "One-hot", "Two decimals"}
"""The defenses under which the label-only search runs exactly as on the undefended model."""

type Attack = Literal["auto", "square", "label"]


class Case(NamedTuple):
    """A column of the table. A minimum-norm attack is not given `eps`, and succeeds if it gets within it."""

    victim: str
    norm: Norm
    eps: float
    goal: Literal["untargeted", "targeted", "minimum-norm"] = "untargeted"
    k: int | None = None
    input_count: int = 40

    def __str__(self) -> str:
        radius = f"{self.eps * 255:.0f}/255" if self.norm == "linf" else self.eps
        access = f", top-{self.k}" if self.k else ""
        return f"{self.victim}, {self.norm.capitalize()} {radius}, {self.goal}{access}"


CASES = [
    Case("cifar10-lenet-natural", "linf", 4 / 255),
    Case("cifar10-lenet-natural", "l2", 1.0, "targeted"),
    Case("cifar10-lenet-natural", "linf", 4 / 255, "minimum-norm", k=3, input_count=20),
]


def measure_attack(assets: Path, case: Case, defense_name: str, attack: Attack) -> dict[str, int]:
    """Return the counts of inputs that are fooled or misclassified, of flagged inputs, and of queries."""
    data = load_victim_inputs(assets, case.victim, case.input_count, is_quantized=True)
    session, defense = open_onnx(data.model), deepcopy((SCORE_DEFENSES | OTHER_DEFENSES)[defense_name])

    def compute_logits(images: Array) -> Array:
        return session.run(None, {"input": images.transpose(0, 3, 1, 2) / np.float32(255)})[0]

    eps, is_targeted = None if case.goal == "minimum-norm" else case.eps, case.goal == "targeted"
    threat = feint.Threat(access="top-k" if case.k else "scores", k=case.k, norm=case.norm, eps=eps)
    run = feint.evaluate(
        partial(defense, compute_logits),
        data.images,
        data.labels,
        feint.Threat(access="label", norm=case.norm, eps=eps) if attack == "label" else threat,
        method="square" if attack == "square" else "auto",
        budget=BUDGET,
        targets=data.targets if is_targeted else None,
        starts=feint.Data(data.starts, data.targets) if is_targeted else None,
        white_box=False,
    )
    distances = [record.distance for record in run.records if record.distance is not None]
    return {
        "successes": run.counts["misclassified"]
        + sum(distance <= case.eps * EPS_TOLERANCE for distance in distances),
        "misleading": run.metrics.misleading_score_count,
        "queries": run.metrics.query_count,
    }


def format_cell(assets: Path, case: Case, defense_name: str) -> str:
    """Return the successes of `auto`, Square and the label-only search. Square runs in untargeted cases."""

    def count_successes(name: str, attack: Attack) -> int:
        measure = partial(measure_attack, assets, case, name, attack)
        return int(get_or_measure("defenses", f"{case}, {name}, {attack}", measure)["successes"])

    if case.goal != "untargeted" and defense_name not in SCORE_DEFENSES:
        return ""
    square_count = count_successes(defense_name, "square") if case.goal == "untargeted" else "-"
    label_count = count_successes(
        "None" if defense_name in LABEL_PRESERVING_DEFENSES else defense_name, "label"
    )
    return f"{count_successes(defense_name, 'auto')} / {square_count} / {label_count}"


def main() -> None:
    assets = create_argument_parser(__doc__).parse_args().assets
    print_row("Defense", *map(str, CASES), header=True)
    for defense_name in SCORE_DEFENSES | OTHER_DEFENSES:
        print_row(defense_name, *(format_cell(assets, case, defense_name) for case in CASES))


if __name__ == "__main__":
    main()
