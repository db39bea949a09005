"""The victims and threat models that are compared, with the results of the reference implementations.

The reference implementations ran on the same images behind an external query counter, with one seed. Each
result is the best over the attacks and settings tried: Square (score-based); HopSkipJump, CGBA, CGBA-H and
TtBA (decision-based, L2); RayS and ADBA (decision-based, Linf).
"""

from dataclasses import dataclass

from feint import Threat

CHECKPOINTS = (125, 250, 500, 1000, 2000)
"""The query counts at which baselines are reported."""
AUTO_CHECKPOINTS = CHECKPOINTS[:4]
"""The query counts at which `auto` is reported."""
AUTO_BUDGET = AUTO_CHECKPOINTS[-1]

CIFAR_ADV = "cifar10-cnn-adv"
LENET = "cifar10-lenet-natural"
RESNET = "cifar10-resnet20-natural"
MOBILENET = "imagenet-mobilenetv3-small"
MNIST = "mnist-cnn-natural"
MNIST_ADV = "mnist-cnn-adv"
TRADES = "mnist-cnn-trades"


@dataclass(frozen=True)
class BenchmarkCase:
    """One victim under one threat model. `str(case)` is its label and part of its cache keys.

    Attributes:
        baselines: feint's implementations of the published attacks, with the settings that are tried.
        reference_results: At `CHECKPOINTS`, the inputs fooled or, without an eps, the median distance.
        is_quantized: Whether the inputs are 8-bit rather than float.
    """

    victim: str
    threat: Threat
    input_count: int
    baselines: tuple[str, ...]
    reference_results: tuple[float, ...] = ()
    targeted: bool = False
    is_quantized: bool = False

    @property
    def baseline_budget(self) -> int:
        """The baselines' queries per input, which are fewer on the slow victims."""
        return 2000 if self.victim in (RESNET, MOBILENET) else 10_000

    def __str__(self) -> str:
        threat = self.threat
        eps = f"{threat.eps or 0:g}"
        if threat.norm == "linf" and threat.eps and (threat.eps * 255).is_integer():
            eps = f"{threat.eps * 255:.0f}/255"
        parts = [
            self.victim,
            f"top-{threat.k}" if threat.k else threat.access,
            threat.norm.capitalize() + ("" if threat.eps is None else f" {eps}"),
            *["targeted"] * self.targeted,
            *["8-bit"] * self.is_quantized,
        ]
        return ", ".join(parts)


def _create_score_case(
    victim: str, norm: str, eps: float, *results: float, targeted: bool = False
) -> BenchmarkCase:
    variants = () if victim in (RESNET, MOBILENET) else ("square:p=0.3", "square:p=0.8")
    input_count = 40 if victim == MOBILENET else 100
    return BenchmarkCase(
        victim, Threat(norm=norm, eps=eps), input_count, ("square", *variants), results, targeted
    )


def _create_label_case(
    victim: str, norm: str, *results: float, targeted: bool = False, is_quantized: bool = False
) -> BenchmarkCase:
    reductions = {RESNET: [1], MOBILENET: [4], LENET: [1, 2]}.get(victim, [2, 4])
    baselines = ("adba",) if norm == "linf" else tuple(f"ttba:reduction={r}" for r in reductions)
    input_count = 20 if victim == MOBILENET else 50
    return BenchmarkCase(
        victim, Threat(access="label", norm=norm), input_count, baselines, results, targeted, is_quantized
    )


SCORE_BASED_CASES = [
    _create_score_case(CIFAR_ADV, "l2", 1.0, 22, 30, 33, 38, 47),
    _create_score_case(CIFAR_ADV, "linf", 16 / 255, 71, 78, 86, 93, 97),
    _create_score_case(LENET, "l2", 0.25, 22, 27, 36, 52, 65),
    _create_score_case(LENET, "linf", 2 / 255, 29, 34, 49, 64, 78),
    _create_score_case(LENET, "linf", 8 / 255, 34, 42, 65, 86, 92, targeted=True),
    _create_score_case(RESNET, "l2", 0.5, 26, 41, 48, 73, 85),
    _create_score_case(RESNET, "linf", 4 / 255, 40, 53, 72, 90, 98),
    _create_score_case(RESNET, "linf", 8 / 255, 38, 65, 86, 96, 100, targeted=True),
    _create_score_case(MOBILENET, "l2", 2.0, 4, 5, 9, 14, 16),
    _create_score_case(MOBILENET, "linf", 2 / 255, 7, 11, 16, 24, 29),
    _create_score_case(MNIST, "l2", 2.0, 35, 41, 46, 49, 52),
    _create_score_case(MNIST, "linf", 38 / 255, 27, 31, 39, 42, 42),
]
DECISION_BASED_CASES = [
    _create_label_case(CIFAR_ADV, "l2", 5.67, 3.45, 1.8, 1.06, 0.89),
    _create_label_case(CIFAR_ADV, "l2", 7.32, 5.9, 4.1, 2.7, 1.91, is_quantized=True),
    _create_label_case(CIFAR_ADV, "l2", 8.33, 7.2, 5.12, 3.78, 3.08, targeted=True),
    _create_label_case(CIFAR_ADV, "linf", 0.039, 0.0337, 0.0282, 0.0237, 0.0192),
    _create_label_case(LENET, "l2", 1.67, 1.1, 0.565, 0.348, 0.242),
    _create_label_case(LENET, "l2", 3.33, 2.65, 2.01, 1.34, 0.866, is_quantized=True),
    _create_label_case(LENET, "l2", 7.02, 4.91, 2.65, 1.52, 0.839, targeted=True),
    _create_label_case(LENET, "linf", 0.0253, 0.0166, 0.0132, 0.0099, 0.0074),
    _create_label_case(RESNET, "l2", 1.87, 1.52, 0.855, 0.472, 0.302),
    _create_label_case(RESNET, "l2", 2.76, 2.15, 1.7, 1.38, 0.988, is_quantized=True),
    _create_label_case(RESNET, "l2", 7.1, 5.96, 2.86, 1.49, 0.739, targeted=True),
    _create_label_case(RESNET, "linf", 0.039, 0.0288, 0.0193, 0.014, 0.0099),
    _create_label_case(MOBILENET, "l2", 30.5, 20.2, 12.2, 6.13, 3.83),
    _create_label_case(MOBILENET, "l2", 36.1, 27.1, 20.9, 16.2, 12.3, is_quantized=True),
    _create_label_case(MOBILENET, "linf", 0.0628, 0.0309, 0.021, 0.0122, 0.0083),
    _create_label_case(MNIST, "l2", 4.25, 2.71, 2.4, 1.83, 1.69),
    _create_label_case(MNIST, "l2", 5.27, 3.74, 2.98, 2.45, 2.19, is_quantized=True),
    _create_label_case(MNIST, "l2", 3.82, 3.52, 3.23, 3.03, 2.72, targeted=True),
    _create_label_case(MNIST, "linf", 0.202, 0.196, 0.181, 0.172, 0.162),
]
OTHER_CASES = [
    BenchmarkCase(LENET, Threat(norm="l1", eps=3), 50, ("square", "square:p=0.3")),
    BenchmarkCase(MNIST, Threat(norm="l0", eps=8), 50, ("sparse-rs",), is_quantized=True),
    BenchmarkCase(LENET, Threat(norm="l2"), 30, ("ttba:reduction=2", "zo-admm"), is_quantized=True),
    BenchmarkCase(LENET, Threat(access="top-k", k=1, eps=2 / 255), 50, ("square", "adba", "nes")),
    BenchmarkCase(LENET, Threat(access="top-k", k=3, eps=12 / 255), 30, ("sign-flip", "nes"), targeted=True),
    BenchmarkCase(LENET, Threat(access="label"), 30, ("sign-flip", "hopskipjump"), targeted=True),
    BenchmarkCase(MNIST, Threat(access="label", norm="l1"), 30, ("zo-admm",)),
    BenchmarkCase(MNIST, Threat(access="label", norm="l0"), 30, ("zo-admm",), is_quantized=True),
]
HELD_OUT_CASES = [
    BenchmarkCase(MNIST_ADV, Threat(eps=0.3), 100, ("square:p=0.3", "square:p=0.8")),
    BenchmarkCase(MNIST_ADV, Threat(access="label", norm="l2"), 30, ("ttba:reduction=2", "ttba:reduction=4")),
    BenchmarkCase(TRADES, Threat(eps=0.3), 100, ("square:p=0.8",)),
    BenchmarkCase(TRADES, Threat(access="label"), 20, ("adba",)),
]
"""Victims that were not used to tune `auto`'s constants."""


def find_case(name: str) -> BenchmarkCase:
    """Return the case whose label is `name`."""
    return next(case for cases in CASE_GROUPS.values() for case in cases if str(case) == name)


CASE_GROUPS = {
    "Score-based": SCORE_BASED_CASES,
    "Decision-based": DECISION_BASED_CASES,
    "Other threat models": OTHER_CASES,
    "Held-out victims": HELD_OUT_CASES,
}
