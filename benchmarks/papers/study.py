"""Reproduce the experiments of the ZO-ADMM and NES papers, and print their tables.

    pip install '.[bench]' foolbox==3.3.4 adversarial-robustness-toolbox==1.20.1
    OMP_NUM_THREADS=1 python -m benchmarks.papers.study --assets DIR --figures docs/images

Finished experiments are cached, so the study can be interrupted and resumed.
"""

from pathlib import Path

from benchmarks.papers import figures, imagenet, libraries, nes, small_images
from benchmarks.victims import create_argument_parser

REPORTS = {
    "small-images": small_images.print_report,
    "libraries": libraries.print_report,
    "imagenet": imagenet.print_report,
    "nes": nes.print_report,
}


def main() -> None:
    argument_parser = create_argument_parser(__doc__)
    argument_parser.add_argument("--parts", nargs="*", choices=REPORTS, default=list(REPORTS))
    argument_parser.add_argument("--figures", type=Path, help="output directory for the figures")
    arguments = argument_parser.parse_args()
    for part in arguments.parts:
        REPORTS[part](arguments.assets)
    if arguments.figures:
        figures.save_figures(arguments.assets, arguments.figures)


if __name__ == "__main__":
    main()
