"""Measure wall time with workers, a Dask cluster, threads and concurrent requests, on an idle machine."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

import feint
from benchmarks import served
from benchmarks.cache import get_or_measure
from benchmarks.papers.tables import Row, print_table
from benchmarks.speed.models import MNIST, MOBILENET, RESNET_20, get_model_path, load_held_out_images
from benchmarks.speed.overhead import THREATS
from benchmarks.speed.profiling import (
    CACHE_NAMESPACE,
    WARM_UP_BUDGET,
    Profile,
    get_profile,
    profile_call,
    run_in_subprocess,
)
from feint.core.arrays import Array
from feint.core.parallel import THREAD_LIMITS

WORKER_CASE = (MNIST, 256, 600)
"""(victim, input count, queries per input) for decision-based `auto` in L2."""
THREAD_CASES = [(MNIST, 64, 300), (RESNET_20, 16, 300), (MOBILENET, 4, 250)]
"""Cases in the format of `WORKER_CASE`."""
THREAD_ENVIRONMENTS = {"One thread": dict.fromkeys(THREAD_LIMITS, "1"), "Default threads": {}}
REQUEST_CASES = [("image", 1, 16), ("binary", 16, 1), ("binary", 16, 16)]
"""(request format, batch size, concurrency)."""


def print_worker_speedup(assets: Path) -> None:
    """Print the speedup of two local workers and of a two-worker Dask cluster over one process."""
    measure = partial(_profile_in_subprocess, assets, *WORKER_CASE)

    def measure_on_cluster() -> Profile:
        from distributed import LocalCluster

        addresses: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with LocalCluster(n_workers=2, threads_per_worker=1, **addresses) as cluster:
            return measure(workers=cluster.scheduler_address)

    serial = get_profile("workers=1", measure)
    profiles = {
        "One process": serial,
        "`workers=2`": get_profile("workers=2", partial(measure, workers=2)),
        "Dask cluster, two workers": get_profile("cluster", measure_on_cluster),
    }
    rows = [
        (
            label,
            profile.wall_seconds,
            serial.wall_seconds / profile.wall_seconds,
            "yes" if profile.result == serial.result else "no",
        )
        for label, profile in profiles.items()
    ]
    print_table("Workers", ["Executor", "Wall time, s", "Speedup", "Identical records"], rows)


def print_thread_times(assets: Path) -> None:
    """Print the wall time of one process with one thread and with the default thread count."""
    base_environment = {name: value for name, value in os.environ.items() if name not in THREAD_LIMITS}

    def iterate_rows() -> Iterator[Row]:
        for victim, input_count, budget in THREAD_CASES:
            measure = partial(_profile_in_subprocess, assets, victim, input_count, budget)
            profiles = [
                get_profile(f"{victim}, {label}", partial(measure, environment=base_environment | limits))
                for label, limits in THREAD_ENVIRONMENTS.items()
            ]
            yield victim, f"{input_count} × {budget}", *(profile.wall_seconds for profile in profiles)

    print_table(
        "Wall time by thread count, s", ["Victim", "Inputs × budget", *THREAD_ENVIRONMENTS], iterate_rows()
    )


def print_server_throughput(assets: Path) -> None:
    """Print the queries per second against a local server with a fixed latency."""

    def measure_rates() -> list[float]:
        with served.start_delayed_server() as url:
            served.measure_throughput(url, *REQUEST_CASES[0], budget=1)  # warm-up: triggers lazy imports
            return [served.measure_throughput(url, *case, budget=served.BUDGET) for case in REQUEST_CASES]

    rates = get_or_measure(CACHE_NAMESPACE, "served", measure_rates)
    rows: list[Row] = []
    for (request_format, batch_size, concurrency), rate in zip(REQUEST_CASES, rates, strict=True):
        efficiency = rate * served.LATENCY / (batch_size * concurrency)
        rows.append((request_format, str(batch_size), str(concurrency), rate, f"{efficiency:.0%}"))
    header = ["Format", "Batch size", "Concurrency", "Queries per second", "Fraction of the maximum"]
    print_table(f"Throughput at a server latency of {served.LATENCY * 1000:g} ms", header, rows)


def print_agent_speedup(assets: Path) -> None:
    """Print the speedup of observation attacks on agents with two workers."""

    def measure_rows() -> list[Row]:
        from benchmarks.agents import speed

        return [
            (
                timing.policy,
                f"{timing.serial.simulation_fraction:.0%}",
                timing.serial.megabytes,
                timing.serial.search_seconds / timing.parallel.search_seconds,
                timing.serial.seconds / timing.parallel.seconds,
            )
            for timing in speed.generate_timing_rows(assets / "agents", only="observations")
        ]

    header = ["Policy", "Time in policy and simulator", "Peak MB", "Search speedup", "Total speedup"]
    print_table("Agents with two workers", header, get_or_measure(CACHE_NAMESPACE, "agents", measure_rows))


def _profile_in_subprocess(
    assets: Path,
    victim: str,
    input_count: int,
    budget: int,
    workers: int | str = 1,
    environment: Mapping[str, str] = os.environ,
) -> Profile:
    images = load_held_out_images(assets, victim, input_count)
    measure = partial(_profile_evaluation, get_model_path(assets, victim), images, budget, workers)
    return run_in_subprocess(measure, environment)


def _profile_evaluation(model_path: Path, images: Array, budget: int, workers: int | str) -> Profile:
    """Profile `evaluate`, including worker startup. The result is a digest of the records."""
    evaluate = partial(feint.evaluate, model_path, threat=THREATS["decision-based, L2"])
    evaluate(images[:1], budget=WARM_UP_BUDGET)

    def compute_records_digest() -> str:
        records = evaluate(images, budget=budget, workers=workers).records
        return xxh3_64_hexdigest(repr([(record, record.trace) for record in records]).encode())

    return profile_call(compute_records_digest)
