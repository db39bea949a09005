"""Attack instances with a formal verification result. No verified-safe instance may be fooled."""

import csv
from collections import Counter

import numpy as np

import feint
from benchmarks.victims import create_argument_parser

CIFAR_MEAN = (0.485, 0.456, 0.406)
CIFAR_STD = 0.225


def main() -> None:
    argument_parser = create_argument_parser(__doc__)
    argument_parser.add_argument("--budget", type=int, default=10_000)
    argument_parser.add_argument("--method", default="auto")
    arguments = argument_parser.parse_args()
    directory = arguments.assets / "classifiers" / "verified"
    with (directory / "instances.csv").open() as file:
        instances = list(csv.DictReader(file))
    images = np.load(directory / "instances.npz")

    outcome_counts: Counter[tuple[str, str]] = Counter()
    success_query_counts = []
    for instance in instances:
        normalization = {"mean": CIFAR_MEAN, "std": CIFAR_STD} if "cifar" in instance["network"] else {}
        (record,) = feint.evaluate(
            feint.Model(directory / instance["network"], **normalization),
            images[f"image_{instance['id']}"][None] / np.float32(255),  # the proofs are over real values
            [int(instance["label"])],
            feint.Threat(eps=float(instance["eps"])),
            budget=arguments.budget,
            method=arguments.method,
            white_box=False,
        ).records
        outcome_counts[instance["verdict"], record.status] += 1
        success_query_counts += [record.queries] * (record.status == "fooled")
        if (instance["verdict"], record.status) not in (("safe", "held"), ("violated", "fooled")):
            print(f"{instance['id']} on {instance['network']}: {instance['verdict']}, but {record.status}")
    for (verdict, status), count in sorted(outcome_counts.items()):
        print(f"{verdict} and {status}: {count}")
    print(f"fooled within 1,000 queries: {np.less_equal(success_query_counts, 1000).sum()}")
    if outcome_counts["safe", "fooled"]:
        raise SystemExit("a verified-safe instance was fooled")


if __name__ == "__main__":
    main()
