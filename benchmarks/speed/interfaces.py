"""Time the same attack through each model adapter and the CLI, and time complete CLI commands."""

import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import feint
from benchmarks.cache import get_or_measure
from benchmarks.papers.tables import Row, print_table
from benchmarks.speed.models import (
    CIFAR,
    TUNING_IMAGE_COUNT,
    LogitFunction,
    get_model_path,
    load_logit_function,
    load_torch_module,
)
from benchmarks.speed.profiling import (
    CACHE_NAMESPACE,
    ONNX_INFERENCE,
    Profile,
    get_subprocess_profile,
    profile_call,
)
from benchmarks.victims import load_victim_inputs
from feint.core.arrays import Array

INPUT_COUNT = 100
BUDGET = 500
"""Queries per input."""
EPS = 1 / 255
"""Linf radius, as a fraction of the input range."""
HELP_REPEAT_COUNT = 11
INTERFACES = ("callable", "ONNX", "torch", "ONNX, stored", "ONNX, command line")


def print_interface_costs(assets: Path) -> None:
    """Print the CPU time and peak memory of each interface, and the CPU time of each command."""
    with TemporaryDirectory() as directory:
        data_path = Path(directory) / "images.npy"
        np.save(
            data_path,
            load_victim_inputs(assets, CIFAR, INPUT_COUNT, is_quantized=True, skip=TUNING_IMAGE_COUNT).images,
        )
        header = ["Interface", "CPU time, s", "Time in the model", "Peak MB"]
        print_table(
            f"`square` on {INPUT_COUNT} 8-bit images of 32 px", header, _iterate_rows(assets, data_path)
        )
        command_seconds = get_or_measure(
            CACHE_NAMESPACE, "commands", partial(_time_commands, assets, data_path)
        )
        print_table("Complete commands", ["Command", "CPU time, s"], command_seconds.items())


def print_help_latency(assets: Path) -> None:
    """Print the median wall time of `feint --help`."""

    def time_help() -> float:
        start_time = time.perf_counter()
        _time_command("--help")
        return time.perf_counter() - start_time

    seconds = get_or_measure(
        CACHE_NAMESPACE, "help", lambda: median(time_help() for _ in range(HELP_REPEAT_COUNT))
    )
    print_table("Help latency", ["Command", "Wall time, s"], [("`feint --help`", seconds)])


def _iterate_rows(assets: Path, data_path: Path) -> Iterator[Row]:
    for interface in INTERFACES:
        cache_key = f"interface {interface}"
        profile = get_subprocess_profile(cache_key, _profile_interface, assets, data_path, interface)
        yield interface, profile.cpu_seconds, f"{profile.instrumented_fraction:.0%}", profile.peak_megabytes


def _profile_interface(assets: Path, data_path: Path, interface: str) -> Profile:
    model: Any = get_model_path(assets, CIFAR)
    patch_targets = ONNX_INFERENCE
    if interface == "callable":
        model = partial(_compute_logits_from_uint8, load_logit_function(assets, CIFAR))
    elif interface == "torch":
        model = load_torch_module(assets, CIFAR)
        patch_targets = {"model": (model, "forward")}
    with TemporaryDirectory() as output_directory, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        if interface == "ONNX, command line":
            from feint.cli.main import main

            profile = profile_call(partial(main, _build_arguments(model, data_path, output_directory)))
            if profile.result:
                raise RuntimeError(f"`feint classifier` exited with status {profile.result}, expected 0")
            return profile
        out = output_directory if interface == "ONNX, stored" else None
        options = {"budget": BUDGET, "method": "square", "out": out, "white_box": False}
        evaluate = partial(feint.evaluate, model, data_path, None, feint.Threat(eps=EPS), **options)
        return profile_call(lambda: evaluate().robust_accuracy, patch_targets)


def _compute_logits_from_uint8(compute_logits: LogitFunction, batch: Array) -> Array:
    return compute_logits(batch.transpose(0, 3, 1, 2).astype(np.float32, order="C") / 255)


def _build_arguments(model_path: Path, data_path: Path, output_directory: str) -> list[str]:
    options = ["--method", "square", "--eps", str(EPS), "--budget", str(BUDGET), "--out", output_directory]
    return ["classifier", str(model_path), str(data_path), *options, "--no-white-box"]


def _time_commands(assets: Path, data_path: Path) -> dict[str, float]:
    build_arguments = partial(_build_arguments, get_model_path(assets, CIFAR), data_path)
    with TemporaryDirectory() as single_query_directory, TemporaryDirectory() as run_directory:
        single_query_arguments = [*build_arguments(single_query_directory), "--limit", "1", "--budget", "1"]
        commands = {
            "`feint classifier`, one query": single_query_arguments,
            "`feint classifier`": build_arguments(run_directory),
            "`feint resume` of that finished run": ["resume", run_directory],
            "`feint report`": ["report", run_directory],
        }
        return {label: _time_command(*arguments) for label, arguments in commands.items()}


def _time_command(*arguments: str) -> float:
    """Run `feint` in a subprocess, and return its user and system CPU seconds."""
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "feint", *arguments], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds
