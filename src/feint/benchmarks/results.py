"""`Benchmark`, the result of running several methods with several seeds, and its layout on disk."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from xxhash import xxh3_64_hexdigest

from feint.classifiers.metrics import MultiSeedMetrics, compute_pooled_median_distance
from feint.classifiers.results import Run
from feint.core.errors import FeintError
from feint.core.results import ExportMixin
from feint.core.run_directory import DATABASE_NAME
from feint.core.storage import Store, read_store

BENCHMARK_KIND = "benchmark"
"""The stored run type."""
SETTINGS_HASH_LENGTH = 8
"""Number of hexadecimal digits of the hash of a method's settings in its directory's name."""
RUN_IDENTITY_FIELDS = ("method", "seed", "list of surrogates")
"""The fields of `Run.identity` in which the runs of a benchmark may differ."""


@dataclass(frozen=True, repr=False, eq=False)
class Benchmark(ExportMixin):
    """Runs that differ only in their method and seed."""

    runs: dict[str, dict[int, Run]]
    """The runs that have started, by method and seed. A method is named with its non-default settings."""
    seeds: list[int]
    budget: int
    checkpoints: list[int]
    """The query counts at which the table reports progress, in ascending order."""
    given_success_eps: float | None = None
    """The `success_eps` argument."""

    @classmethod
    def from_store(cls, store: Store) -> Self:
        assert store.directory is not None
        plan = store["plan"]
        runs: dict[str, dict[int, Run]] = {name: {} for name in plan["methods"]}
        for name, settings in plan["methods"].items():
            for seed in plan["seeds"]:
                directory = get_run_directory(store.directory, settings, seed)
                if (directory / DATABASE_NAME).exists():
                    with suppress(FeintError), read_store(directory) as run_store:  # it may have no plan yet
                        runs[name][seed] = Run.from_store(run_store)
        if not any(runs.values()):
            raise FeintError("the benchmark stopped before its first query; repeat the call or command")
        return cls(runs, plan["seeds"], plan["budget"], plan["checkpoints"], plan["success_eps"])

    @property
    def first(self) -> Run:
        """The first run that has started."""
        return next(run for runs in self.runs.values() for run in runs.values())

    @cached_property
    def finished(self) -> int:
        """Number of runs that have had the whole budget, on the model and the inputs of the first."""
        expected = _get_shared_identity(self.first)
        return sum(
            run.complete and run.budget == self.budget and _get_shared_identity(run) == expected
            for runs in self.runs.values()
            for run in runs.values()
        )

    @property
    def size(self) -> int:
        """Number of runs in the whole benchmark."""
        return len(self.runs) * len(self.seeds)

    @property
    def complete(self) -> bool:
        return self.finished == self.size

    @cached_property
    def success_eps(self) -> float:
        """The distance within which an example counts as a success. It may be infinite."""
        if (eps := self.first.threat.eps) is not None:
            return eps
        if self.given_success_eps is not None:
            return self.first.resolve_eps(self.given_success_eps)
        median = compute_pooled_median_distance(
            run.metrics for runs in self.runs.values() for run in runs.values()
        )
        return math.floor(median) if self.first.threat.norm == "l0" and math.isfinite(median) else median

    @cached_property
    def metrics(self) -> dict[str, MultiSeedMetrics]:
        """Each method's metrics over the seeds. Empty until the benchmark is `complete`."""
        return {
            name: MultiSeedMetrics([run.metrics for run in runs.values()], self.success_eps)
            for name, runs in self.runs.items()
            if self.complete
        }


def get_run_directory(benchmark_directory: Path, method_settings: Mapping[str, Any], seed: int) -> Path:
    """Return the directory of one run. `method_settings` has the name and the non-default settings."""
    name = re.sub(r"[^\w-]+", "-", method_settings["name"])
    if len(method_settings) > 1:
        digest = xxh3_64_hexdigest(json.dumps(method_settings, sort_keys=True).encode())
        name += f"-{digest[:SETTINGS_HASH_LENGTH]}"
    return benchmark_directory / name / f"seed-{seed:d}"


def _get_shared_identity(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.identity.items() if key not in RUN_IDENTITY_FIELDS}
