"""Measure how CPU time and memory scale with the input count and the query budget."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

import feint
from benchmarks.papers.tables import Row, print_table
from benchmarks.speed.models import MNIST, MOBILENET, get_model_path, load_held_out_images
from benchmarks.speed.overhead import THREATS
from benchmarks.speed.profiling import (
    WARM_UP_BUDGET,
    Profile,
    get_profile,
    get_subprocess_profile,
    profile_call,
    run_in_subprocess,
)
from feint.classifiers.engine import runner
from feint.classifiers.evaluation_set import EvaluationSet
from feint.classifiers.results import Run
from feint.core.arrays import Array

SCALING_SERIES = [
    ("square", "score-based, Linf", [(input_count, 50) for input_count in (1, 10, 100, 1000, 10_000)]),
    ("auto", "decision-based, L2", [(input_count, 100) for input_count in (1, 10, 100)]),
    ("square", "score-based, Linf", [(4, budget) for budget in (100, 1000, 10_000)]),
    ("hopskipjump", "decision-based, L2", [(4, budget) for budget in (100, 1000, 10_000)]),
    ("auto", "score-based, Linf", [(2, budget) for budget in (100, 1000, 10_000)]),
    ("auto", "decision-based, L2", [(2, budget) for budget in (100, 1000, 10_000)]),
]
"""(method, threat name, run sizes). A run size is (input count, budget), and one of them grows tenfold."""
MEMORY_CASES = [
    ("hopskipjump", 300, 3),
    ("hopskipjump", 1000, 3),
    ("hopskipjump", 3000, 3),
    ("auto", 16, 200),
]
"""(method, file count, queries per input)."""
MARGINAL_COST_INPUT_COUNTS = (1000, 10_000)
"""The two run sizes whose difference gives the cost per input."""
SOURCE_IMAGE_COUNT = 30
"""Number of ImageNet images from which the JPEG files are generated."""


def print_time_scaling(assets: Path) -> None:
    """Print the growth of CPU time for each tenfold increase of the input count or the budget."""

    def iterate_rows() -> Iterator[Row]:
        for method, threat_name, run_sizes in SCALING_SERIES:
            previous = None
            for input_count, budget in run_sizes:
                cache_key = f"scaling {method}, {threat_name}, n={input_count}, budget={budget}"
                profile = get_subprocess_profile(
                    cache_key, _profile_mnist_run, assets, method, threat_name, input_count, budget
                )
                yield (
                    f"`{method}`, {threat_name}",
                    f"{input_count:,} × {budget:,}",
                    profile.cpu_seconds,
                    f"{profile.cpu_seconds / previous.cpu_seconds:.1f}" if previous else "",
                    f"{profile.instrumented_fraction:.0%}",
                    profile.peak_megabytes,
                )
                previous = profile

    header = ["Attack", "Inputs × budget", "CPU time, s", "Growth factor", "Time in the model", "Peak MB"]
    print_table("Scaling with the input count and the budget, at 28 px", header, iterate_rows())


def print_memory_scaling(assets: Path) -> None:
    """Print the peak memory of runs on image directories of increasing size."""

    def measure_case(method: str, file_count: int, budget: int) -> Profile:
        with TemporaryDirectory() as directory:
            _write_jpeg_files(assets, Path(directory), file_count)
            return run_in_subprocess(partial(_profile_directory_run, Path(directory), method, budget))

    def iterate_rows() -> Iterator[Row]:
        for method, file_count, budget in MEMORY_CASES:
            cache_key = f"directory {method}, n={file_count}, budget={budget}"
            profile = get_profile(cache_key, partial(measure_case, method, file_count, budget))
            run_size = f"{file_count:,} × {budget}"
            yield f"`{method}`", run_size, f"{profile.result:,}", profile.cpu_seconds, profile.peak_megabytes

    header = ["Method", "Files × budget", "Stored examples", "CPU time, s", "Peak MB"]
    print_table("An image directory at 224 px", header, iterate_rows())


def print_main_process_cost(assets: Path) -> None:
    """Print the marginal cost of one input to the process that dispatches inputs to the workers."""
    small, large = (
        get_subprocess_profile(f"main process n={input_count}", _profile_main_process, assets, input_count)
        for input_count in MARGINAL_COST_INPUT_COUNTS
    )
    added_input_count = MARGINAL_COST_INPUT_COUNTS[1] - MARGINAL_COST_INPUT_COUNTS[0]
    added_seconds = {
        label: seconds - small.instrumented_seconds[label]
        for label, seconds in large.instrumented_seconds.items()
    }
    added_seconds["Dispatch and other overhead"] = large.overhead_seconds - small.overhead_seconds
    added_seconds["Total"] = large.cpu_seconds - small.cpu_seconds
    rows: list[Row] = [
        *((f"{label}, µs", seconds / added_input_count * 1e6) for label, seconds in added_seconds.items()),
        ("Memory, kB", (large.peak_megabytes - small.peak_megabytes) / added_input_count * 1024),
        ("Disk, kB", (large.result - small.result) / added_input_count / 1024),
    ]
    print_table("Marginal cost in the main process, with workers", ["Cost", "Per input"], rows)


def _load_mnist_images(assets: Path, image_count: int) -> Array:
    """Return the last test images. Only the full test set includes images that were used for tuning."""
    with np.load(assets / "classifiers" / "mnist-test.npz") as arrays:
        return arrays["images"][-image_count:] / np.float32(255)


def _profile_mnist_run(assets: Path, method: str, threat_name: str, input_count: int, budget: int) -> Profile:
    model_path, images = get_model_path(assets, MNIST), _load_mnist_images(assets, input_count)
    evaluate = partial(
        feint.evaluate, model_path, threat=THREATS[threat_name], method=method, white_box=False
    )
    evaluate(images[:1], budget=WARM_UP_BUDGET)
    with TemporaryDirectory() as output_directory:
        return profile_call(lambda: evaluate(images, budget=budget, out=output_directory).clean_accuracy)


def _profile_main_process(assets: Path, input_count: int) -> Profile:
    """Profile a run with two workers, whose result is the size of its run directory in bytes.

    Every attack succeeds within a few queries, so each record contains an adversarial example.
    """
    images = np.rint(_load_mnist_images(assets, input_count) * 255).astype(np.uint8)
    patch_targets = {
        "Validation and hashing": (EvaluationSet, "__init__"),
        "Writing records": (runner, "put_record"),
        "Reading records": (Run, "from_store"),
    }

    def measure_stored_bytes(output_directory: Path) -> int:
        options: dict[str, Any] = {
            "method": "hopskipjump",
            "budget": 4,
            "workers": 2,
            "out": output_directory,
        }
        feint.evaluate(get_model_path(assets, MNIST), images, None, THREATS["decision-based, L2"], **options)
        return sum(path.stat().st_size for path in output_directory.iterdir())

    with TemporaryDirectory() as directory:
        return profile_call(partial(measure_stored_bytes, Path(directory)), patch_targets)


def _write_jpeg_files(assets: Path, directory: Path, file_count: int) -> None:
    """Write distinct JPEG files by shifting the source images vertically."""
    unit_images = load_held_out_images(assets, MOBILENET, SOURCE_IMAGE_COUNT).transpose(0, 2, 3, 1)
    images = np.rint(unit_images * 255).astype(np.uint8, order="C")
    class_directory = directory / "images"
    class_directory.mkdir()
    for file_index in range(file_count):
        shift, image_index = divmod(file_index, SOURCE_IMAGE_COUNT)
        image = Image.fromarray(np.roll(images[image_index], shift, axis=0))
        image.save(class_directory / f"{file_index}.jpg")


def _profile_directory_run(data_directory: Path, method: str, budget: int) -> Profile:
    """Profile a run on an image directory, whose result is the number of successful attacks.

    The model is linear in a subsample of the pixels, so nearly all of the time and memory is feint's.
    """
    weights = np.random.default_rng(0).standard_normal((28 * 28 * 3, 10), dtype=np.float32)

    def compute_logits(batch: Array) -> Array:
        return (batch[:, ::8, ::8] - np.float32(128)).reshape(len(batch), -1) @ weights

    def count_successes(output_directory: str) -> int:
        options: dict[str, Any] = {"method": method, "budget": budget, "out": output_directory}
        threat = THREATS["decision-based, L2"]
        run = feint.evaluate(compute_logits, data_directory, "predicted", threat, **options)
        return sum(record.status == "fooled" for record in run.records)

    with TemporaryDirectory() as directory:
        return profile_call(partial(count_successes, directory))
