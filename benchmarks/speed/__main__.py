"""Measure feint's overhead, scaling and parallel speedup, and compare its CPU time with other libraries."""

import os

from benchmarks.speed import interfaces, overhead, parallel, scaling, time_to_result
from benchmarks.victims import create_argument_parser

CPU_TIME_BENCHMARKS = {
    "auto": time_to_result.print_auto_comparison,
    "same-algorithm": time_to_result.print_same_algorithm_comparison,
    "methods": overhead.print_method_overhead,
    "interfaces": interfaces.print_interface_costs,
    "scaling": scaling.print_time_scaling,
    "memory": scaling.print_memory_scaling,
    "caller": scaling.print_main_process_cost,
}
WALL_TIME_BENCHMARKS = {
    "workers": parallel.print_worker_speedup,
    "threads": parallel.print_thread_times,
    "help": interfaces.print_help_latency,
    "served": parallel.print_server_throughput,
    "agents": parallel.print_agent_speedup,
}
BENCHMARKS = CPU_TIME_BENCHMARKS | WALL_TIME_BENCHMARKS


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=BENCHMARKS,
        default=list(BENCHMARKS),
        help=f"the benchmarks to run; these need an idle machine: {', '.join(WALL_TIME_BENCHMARKS)}",
    )
    arguments = parser.parse_args()
    if os.environ.get("OMP_NUM_THREADS") != "1":
        parser.error("CPU times are comparable only on one thread; set OMP_NUM_THREADS=1")
    for name in arguments.only:
        BENCHMARKS[name](arguments.assets)


if __name__ == "__main__":
    main()
