"""Profile a function call: its CPU time, wall time, time in instrumented functions and peak memory."""

import os
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from onnxruntime import InferenceSession

from benchmarks.cache import get_or_measure

CACHE_NAMESPACE = "speed"
"""Subdirectory of the benchmark cache."""
WARM_UP_BUDGET = 5
"""Queries per input of the untimed evaluation that triggers feint's lazy imports."""

PatchTargets = Mapping[str, tuple[Any, str]]
"""The functions to instrument by label, each as (object, attribute name)."""
ONNX_INFERENCE: PatchTargets = {"model": (InferenceSession, "run")}


class Profile(NamedTuple):
    """The resource usage and return value of one call."""

    cpu_seconds: float
    """CPU time of the profiled process, without its child processes."""
    wall_seconds: float
    instrumented_seconds: dict[str, float]
    """CPU time in each instrumented function, by label."""
    peak_megabytes: float
    """Peak resident memory since the process started."""
    result: Any

    @property
    def instrumented_fraction(self) -> float:
        """Fraction of the CPU time spent in the instrumented functions."""
        return sum(self.instrumented_seconds.values()) / self.cpu_seconds

    @property
    def overhead_seconds(self) -> float:
        """CPU time outside the instrumented functions."""
        return self.cpu_seconds - sum(self.instrumented_seconds.values())


def profile_call(function: Callable[[], Any], patch_targets: PatchTargets = ONNX_INFERENCE) -> Profile:
    """Call `function` once and measure its resource usage.

    Args:
        function: The call to profile.
        patch_targets: The functions whose CPU time is accumulated separately.
    """
    instrumented_seconds = dict.fromkeys(patch_targets, 0.0)

    def wrap_with_timer(label: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any, **keywords: Any) -> Any:
            start_time = time.process_time()
            result = original(*arguments, **keywords)
            instrumented_seconds[label] += time.process_time() - start_time
            return result

        return call_timed

    with ExitStack() as patches:
        for label, (target, attribute) in patch_targets.items():
            wrapper = wrap_with_timer(label, getattr(target, attribute))
            patches.enter_context(patch.object(target, attribute, wrapper))
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        result = function()
        cpu_seconds, wall_seconds = time.process_time() - cpu_start, time.perf_counter() - wall_start
        return Profile(cpu_seconds, wall_seconds, instrumented_seconds, _read_peak_megabytes(), result)


def run_in_subprocess(measure: Callable[[], Profile], environment: Mapping[str, str] = os.environ) -> Profile:
    """Call `measure` in a spawned process, which isolates its imports, threads and memory.

    Args:
        measure: A picklable function.
        environment: All environment variables of the subprocess.
    """
    with patch.dict(os.environ, dict(environment), clear=True):
        executor = ProcessPoolExecutor(1, get_context("spawn"))
        future = executor.submit(measure)
    with executor:
        return future.result()


def get_profile(cache_key: str, measure: Callable[[], Profile]) -> Profile:
    """Return the cached profile, calling `measure` on a cache miss."""
    return Profile(*get_or_measure(CACHE_NAMESPACE, cache_key, measure))


def get_subprocess_profile(cache_key: str, measure: Callable[..., Profile], *arguments: Any) -> Profile:
    """Return the cached profile, calling `measure(*arguments)` in a subprocess on a cache miss."""
    return get_profile(cache_key, partial(run_in_subprocess, partial(measure, *arguments)))


def _read_peak_megabytes() -> float:
    """Read Linux's VmHWM, because `getrusage` would include the parent process's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
