"""Disable one component of `auto` at a time, and print how many times more queries it then needs."""

from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.efficiency.cases import AUTO_BUDGET, find_case
from benchmarks.efficiency.curves import compute_query_ratio, measure_curve, print_row
from benchmarks.victims import create_argument_parser
from feint.optim.gradient_prior import get_shared_prior

CASE_NAMES = [
    "cifar10-lenet-natural, scores, L2 0.25",
    "cifar10-lenet-natural, label, L2",
]
NEGLIGIBLE_SCALE = 1e-3
"""Disables a term without making it exactly zero."""
PRIOR_MODULE = "feint.optim.gradient_prior"
AUTO_PACKAGE = "feint.classifiers.methods.auto"


class Ablation(NamedTuple):
    """A component's label, the cache key of its results, and the constants that disable it."""

    label: str
    cache_key: str
    constants: dict[str, float]


ABLATIONS = [
    Ablation(
        "Windows: each cosine spans the image",
        "Windows: one wave spans the image",
        {"feint.optim.cosine_basis.WINDOW_COUNT_FACTOR": 0.25},
    ),
    Ablation(
        "The prior on frequency, position and color",
        "The prior on band, centre and colour",
        {
            f"{PRIOR_MODULE}.CUTOFF_FREQUENCY": 100,
            f"{PRIOR_MODULE}.CENTER_BIAS_EXPONENT": 0,
            f"{PRIOR_MODULE}.CHROMA_VARIANCE_RATIO": 1,
        },
    ),
    Ablation(
        "Learned log-variance coefficients",
        "Learned gains",
        {
            f"{PRIOR_MODULE}.{feature}_FEATURE_SCALE": NEGLIGIBLE_SCALE
            for feature in ("TILT", "FREQUENCY", "POSITION", "CHROMA")
        },
    ),
    Ablation(
        "Probes (score-based), corrections in probes (decision-based)",
        "Atoms with scores, corrections in probes",
        {
            f"{AUTO_PACKAGE}.score_based.MAX_PROBE_FRACTION": 0,
            f"{AUTO_PACKAGE}.boundary_posterior.CORRECTION_PROBE_LENGTH": NEGLIGIBLE_SCALE,
        },
    ),
]


def main() -> None:
    assets = create_argument_parser(__doc__).parse_args().assets
    cases = list(map(find_case, CASE_NAMES))
    full_curves = {case: measure_curve(assets, case, "auto", AUTO_BUDGET) for case in cases}
    print_row("Without", *cases, header=True)
    for label, cache_key, constants in ABLATIONS:
        with ExitStack() as stack:
            for name, value in constants.items():
                stack.enter_context(patch(name, value))
            get_shared_prior.cache_clear()
            variant = f" without {cache_key}"
            curves = {
                case: measure_curve(assets, case, "auto", AUTO_BUDGET, variant=variant) for case in cases
            }
        # The full attack reaches every result of the ablated one, so compute that ratio and invert it.
        ratios = (1 / compute_query_ratio(case, curves[case], full_curves[case])[0] for case in cases)
        print_row(label, *(f"{ratio:.1f}" for ratio in ratios))


if __name__ == "__main__":
    main()
