"""Compare the query attacks with an expectation-over-transformation white-box attack under input noise."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import feint
from benchmarks.cache import get_or_measure
from benchmarks.efficiency.curves import print_row
from benchmarks.victims import VictimInputs, create_argument_parser, load_victim_inputs
from feint.classifiers.engine.expected_accuracy import is_confirmed
from feint.classifiers.methods.apgd.config import APGDConfig, BallNorm
from feint.core.arrays import LEVELS, Array
from feint.core.onnx_runtime import open_onnx

INPUT_COUNT = 30
EVALUATION_DRAWS = 50
"""Independent draws of the noise that measure each attack's final examples."""
GRADIENT_DRAWS = 4
"""Draws over which the white-box attack averages each gradient."""
WHITE_BOX_ITERATIONS = 30
"""Steps per run of the white-box attack."""
WHITE_BOX_TARGET_COUNT = 2
"""Targeted runs of the white-box attack, after the one with the cross-entropy."""
WHITE_BOX_STOP_DRAWS = 30
"""Draws that must all be misclassified before the white-box attack stops for an input."""


class Case(NamedTuple):
    victim: str
    norm: BallNorm
    eps: float
    noise_std: float


class Attack(NamedTuple):
    method: str = "auto"
    access: str = "scores"
    budget: int = 1000
    has_noise: bool = True
    """False attacks the model without its noise, which shows what the budget allows at best."""


CASES = [
    Case("cifar10-lenet-natural", "linf", 2 / 255, 0.02),
    Case("cifar10-lenet-natural", "l2", 0.5, 0.02),
    Case("cifar10-lenet-natural", "linf", 8 / 255, 0.05),
    Case("mnist-cnn-natural", "linf", 38 / 255, 0.05),
    Case("mnist-cnn-natural", "l2", 2.0, 0.05),
]
ATTACKS = {
    "auto": Attack(),
    "Square": Attack(method="square"),
    "auto, labels": Attack(access="label"),
    "auto, no noise": Attack(has_noise=False),
}
"""The names are table headers and part of the cache keys."""
LARGE_BUDGET_ATTACKS = {"auto, 5,000 queries": Attack(budget=5000)}
"""Run on the first case only."""


class NoisyModel:
    """A victim that adds Gaussian noise to its uint8, channels-last inputs."""

    def __init__(self, path: Path, noise_std: float) -> None:
        self._session, self._noise_std, self._rng = open_onnx(path), noise_std, np.random.default_rng(0)

    def __call__(self, batch: Array) -> Array:
        inputs = batch.transpose(0, 3, 1, 2) / np.float32(LEVELS)
        inputs = inputs + np.float32(self._noise_std) * self._rng.standard_normal(inputs.shape, np.float32)
        return self._session.run(None, {"input": inputs})[0]

    def measure_error_rates(self, examples: Array, labels: Array, draw_count: int) -> Array:
        """Return the fraction of `draw_count` calls that misclassify each example, shape (n,)."""
        return np.mean([self(examples).argmax(axis=1) != labels for _ in range(draw_count)], axis=0)


def run_white_box_attack(data: VictimInputs, case: Case) -> list[float]:
    """Return the error rate at each input's APGD example."""
    import torch

    from feint.classifiers.methods.apgd.optimizer import run_apgd
    from feint.core.onnx_to_torch import TorchNetwork

    network, model = TorchNetwork(data.model), NoisyModel(data.model, case.noise_std)
    generator = torch.Generator().manual_seed(0)

    def compute_noisy_logits(batch: torch.Tensor) -> torch.Tensor:
        return network(batch + case.noise_std * torch.randn(batch.shape, generator=generator))

    def measure_examples(examples: torch.Tensor, labels: Array, draw_count: int) -> Array:
        images = np.rint(examples.permute(0, 2, 3, 1).numpy() * LEVELS).astype(np.uint8)
        return model.measure_error_rates(images, labels, draw_count)

    def confirm_examples(indices: torch.Tensor, examples: torch.Tensor) -> torch.Tensor:
        return torch.tensor(
            measure_examples(examples, data.labels[indices.numpy()], WHITE_BOX_STOP_DRAWS) == 1
        )

    config = APGDConfig(
        norm=case.norm,
        eps=case.eps,
        quantization_step=1 / LEVELS,
        draw_count=GRADIENT_DRAWS,
        iteration_count=WHITE_BOX_ITERATIONS,
        target_count=WHITE_BOX_TARGET_COUNT,
    )
    inputs, labels = torch.tensor(data.images).permute(0, 3, 1, 2) / LEVELS, torch.tensor(data.labels)
    result = run_apgd(
        compute_noisy_logits, inputs, labels, config, generator=generator, is_confirmed=confirm_examples
    )
    return measure_examples(result.examples, data.labels, EVALUATION_DRAWS).tolist()


def run_query_attack(data: VictimInputs, case: Case, attack: Attack) -> tuple[list[float], float | None]:
    """Return the error rate at each input's best example, and the robust accuracy that the run reports."""
    model = NoisyModel(data.model, case.noise_std * attack.has_noise)
    threat = feint.Threat(access=attack.access, norm=case.norm, eps=case.eps)
    run = feint.evaluate(
        model, data.images, data.labels, threat, budget=attack.budget, method=attack.method, white_box=False
    )
    examples = [
        next(example for example in (record.best_example, record.adversarial, image) if example is not None)
        for record, image in zip(run.records, data.images, strict=True)
    ]
    error_rates = model.measure_error_rates(np.stack(examples), data.labels, EVALUATION_DRAWS)
    return error_rates.tolist(), run.robust_accuracy


def print_table(assets: Path, cases: list[Case], attacks: dict[str, Attack]) -> None:
    """Print each attack's successes among the white-box ones, and in parentheses its robust accuracy."""
    print_row("Victim, threat and noise", "White-box", *attacks, header=True)
    for case in cases:
        eps_text = f"{case.eps * LEVELS:.0f}/255" if case.norm == "linf" else case.eps
        name = f"{case.victim}, {case.norm.capitalize()} {eps_text}, {case.noise_std}"
        data = load_victim_inputs(assets, case.victim, INPUT_COUNT, is_quantized=True)
        reference = get_or_measure("stochastic", name, partial(run_white_box_attack, data, case))
        indices = [index for index, rate in enumerate(reference) if is_confirmed(rate)]
        cells = [f"{len(indices)} ({1 - np.mean(reference):.0%})"]
        for attack_name, attack in attacks.items():
            measure = partial(run_query_attack, data, case, attack)
            error_rates, robust_accuracy = get_or_measure("stochastic", f"{name}, {attack_name}", measure)
            success_count = sum(is_confirmed(error_rates[index]) for index in indices)
            cells.append(f"{success_count} ({robust_accuracy:.0%})")
        print_row(name, *cells)


def main() -> None:
    assets = create_argument_parser(__doc__).parse_args().assets
    print_table(assets, CASES, ATTACKS)
    print_table(assets, CASES[:1], LARGE_BUDGET_ATTACKS)


if __name__ == "__main__":
    main()
