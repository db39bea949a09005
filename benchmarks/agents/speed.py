"""Time `auto` in one process and on workers. It measures wall time, so it needs an idle machine."""

import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from inspect import signature
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, NamedTuple
from unittest.mock import patch

from gymnasium.wrappers import TimeLimit

from benchmarks.agents.victims import create_parser
from feint import ActionThreat, DynamicsThreat, ObservationThreat, evaluate_agent

POLICIES = {
    "Hopper, ONNX": ("mujoco/hopper-sappo.onnx", "Hopper-v5"),
    "HalfCheetah, ONNX": ("mujoco/halfcheetah-ppo.onnx", "HalfCheetah-v5"),
    "Hopper, SB3": ("sb3/ppo-Hopper-v3/Hopper-v3.zip", "Hopper-v5"),
}
THREATS = {
    "observations": ObservationThreat(eps=0.05),
    "actions": ActionThreat(eps=0.05),
    "dynamics": DynamicsThreat(eps=0.05),
}
BUDGET = signature(evaluate_agent).parameters["budget"].default


class Timing(NamedTuple):
    seconds: float
    """Wall time of the call, including loading and worker startup."""
    search_seconds: float
    simulation_fraction: float
    """Fraction of the search time spent in the policy and the simulator. Valid only without workers."""
    megabytes: float
    """Peak resident memory of the largest process."""
    returns: list[float]
    cpu_utilization: float
    """CPU time over wall time. For one process it is 1 unless the machine is busy."""


class TimingRow(NamedTuple):
    policy: str
    threat: str
    serial: Timing
    parallel: Timing


def measure_in_subprocess(policy: Path, env: str, threat: str, workers: int, budget: int = BUDGET) -> Timing:
    """Evaluate in a new process, so that import time and peak memory are measured in isolation."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_measure_evaluation, policy, env, threat, workers, budget).result()


def _measure_evaluation(policy: Path, env: str, threat: str, workers: int, budget: int) -> Timing:
    from feint.agents import evaluate

    timed_seconds, start_time, start_cpu_time, run_search = (
        [0.0],
        perf_counter(),
        process_time(),
        evaluate.run_search,
    )

    def wrap_with_timer(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any, **keywords: Any) -> Any:
            call_start = perf_counter()
            result = function(*arguments, **keywords)
            timed_seconds[0] += perf_counter() - call_start
            return result

        return call_timed

    def run_timed_search(method: Any, perturbation_model: Any, *arguments: Any) -> Any:
        network = type(perturbation_model.policy.loaded.network)
        with ExitStack() as patches:
            for owner, name in ((network, "__call__"), (TimeLimit, "step"), (TimeLimit, "reset")):
                patches.enter_context(patch.object(owner, name, wrap_with_timer(getattr(owner, name))))
            return run_search(method, perturbation_model, *arguments)

    with patch.object(evaluate, "run_search", run_timed_search):
        run = evaluate_agent(policy, env, THREATS[threat], budget=budget, workers=workers)
    seconds, search_seconds = perf_counter() - start_time, run.strongest_method.search.seconds
    peak = max(
        resource.getrusage(scope).ru_maxrss for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    cpu_utilization = (process_time() - start_cpu_time) / seconds
    return Timing(
        seconds,
        search_seconds,
        timed_seconds[0] / search_seconds,
        peak / 1024,
        run.attacked_returns.tolist(),
        cpu_utilization,
    )


def generate_timing_rows(
    directory: Path, workers: int = 2, budget: int = BUDGET, only: str = ""
) -> Iterator[TimingRow]:
    """Time the agents in `directory`, for each row whose `POLICY THREAT` label contains `only`."""
    for policy_name, (file, env) in POLICIES.items():
        for threat in THREATS:
            if only in f"{policy_name} {threat}":
                yield TimingRow(
                    policy_name,
                    threat,
                    *(
                        measure_in_subprocess(directory / file, env, threat, worker_count, budget)
                        for worker_count in (1, workers)
                    ),
                )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--budget", type=int, default=BUDGET)
    parser.add_argument("--only", default="", help="such as Hopper, ONNX, actions or 'SB3 dynamics'")
    arguments = parser.parse_args()
    print(
        "| Policy | Threat | Search, s | In policy and simulator | Peak MB | Search speed-up | "
        "Total speed-up | Same returns |\n" + "|---" * 8 + "|"
    )
    for policy_name, threat, serial, parallel in generate_timing_rows(
        arguments.assets / "agents", arguments.workers, arguments.budget, arguments.only
    ):
        cells = [
            policy_name,
            threat,
            f"{serial.search_seconds:.1f}",
            f"{serial.simulation_fraction:.0%}",
            f"{serial.megabytes:.0f}",
            f"{serial.search_seconds / parallel.search_seconds:.2f}",
            f"{serial.seconds / parallel.seconds:.2f}",
            "yes" if serial.returns == parallel.returns else "no",
        ]
        warning = f" (not valid: CPU utilization was only {serial.cpu_utilization:.0%})"
        print(f"| {' | '.join(cells)} |" + warning * (serial.cpu_utilization < 0.9), flush=True)


if __name__ == "__main__":
    main()
