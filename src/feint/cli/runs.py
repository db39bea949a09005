"""Commands on stored runs: `feint resume`, `feint report`, `feint compare` and `feint export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from feint.cli.options.common import JsonOption, WorkerOptions, parse_number
from feint.cli.options.gate import (
    FixedBudgetOption,
    GateOptions,
    MinDifferenceOption,
    OutputPathsOption,
    ReportPathsOption,
)
from feint.cli.options.model import MaxQueriesOption
from feint.cli.options.white_box import WhiteBoxOptions
from feint.cli.output import finish_command, get_classifier_run, print_summary, report_result
from feint.core.errors import FeintError

RunArgument = Annotated[Path, typer.Argument(help="The directory of a run or a sweep.")]
EpsOption = Annotated[
    float | None,
    typer.Option(
        help="The radius at which to evaluate a sweep or a minimum-norm run.",
        parser=parse_number,
        metavar="NUMBER",
    ),
]


def resume_stored_run(
    run: RunArgument,
    budget: Annotated[int | None, typer.Option(help="A larger budget for the unsuccessful attacks.")] = None,
    max_queries: MaxQueriesOption = None,
    as_json: JsonOption = False,
    report_paths: ReportPathsOption = None,
    *,
    white_box_options: WhiteBoxOptions,
    gate_options: GateOptions,
    worker_options: WorkerOptions,
) -> None:
    """Finish a stored run and retry its errors, without repeating finished work."""
    from feint.runs import resume_run

    result = resume_run(
        run, budget, max_queries, worker_options.resolve_workers(), **white_box_options.create_arguments()
    )
    report_result(result, run, as_json, gate_options, report_paths)


def write_report(
    run: RunArgument,
    out: OutputPathsOption = None,
    eps: EpsOption = None,
    as_json: JsonOption = False,
    *,
    gate_options: GateOptions,
) -> None:
    """Write a stored run's report, by default to RUN/report.html. This sends no queries."""
    from feint.runs import load_run

    if eps is not None and not gate_options.has_threshold:
        raise FeintError("--eps is the radius for --fail-under; pass both or neither")
    result = load_run(run)
    gate_result = gate_options.evaluate_gate(result, eps)
    print_summary(result, as_json, gate_result)
    finish_command(result, gate_result, out or [run])


def compare_runs(
    runs: Annotated[list[Path], typer.Argument(help="Run or sweep directories. The first is the baseline.")],
    out: OutputPathsOption = None,
    eps: EpsOption = None,
    replay: Annotated[
        bool, typer.Option(help="Try each run's examples on the others' models, if those are local files.")
    ] = True,
    as_json: JsonOption = False,
    fail_under: MinDifferenceOption = None,
    fixed_budget: FixedBudgetOption = False,
) -> None:
    """Compare models or attacks on the same inputs, with a confidence interval for the difference."""
    import feint

    gate_options = GateOptions(fail_under, fixed_budget=fixed_budget)
    comparison = feint.compare(runs, eps=eps, replay=replay)
    gate_result = gate_options.evaluate_gate(comparison)
    print_summary(comparison, as_json, gate_result)
    finish_command(comparison, gate_result, out)


def export_run(
    run: RunArgument,
    out: OutputPathsOption = None,
    csv: Annotated[Path | None, typer.Option(help="CSV file with one row per input or episode.")] = None,
    json: Annotated[Path | None, typer.Option(help="JSON file with the summary and those rows.")] = None,
    adversarial: Annotated[
        Path | None, typer.Option(help="Directory or .npz file for the examples and their true labels.")
    ] = None,
    plots: Annotated[Path | None, typer.Option(help="Directory for the report's charts.")] = None,
    plot_format: Annotated[Literal["png", "svg", "pdf"], typer.Option(help="Chart file format.")] = "png",
) -> None:
    """Write a stored run's records, adversarial examples or plots to files."""
    from feint.benchmarks.results import Benchmark
    from feint.core.formatting import format_count
    from feint.reports import save_plots
    from feint.runs import load_run

    if not (out or csv or json or adversarial or plots):
        raise FeintError("there is nothing to write; pass --out, --csv, --json, --adversarial or --plots")
    result = load_run(run)
    if adversarial:
        if isinstance(result, Benchmark):
            raise FeintError(
                f"{run} is a benchmark; for --adversarial, give one of its runs, {run}/METHOD/seed-N"
            )
        if (classifier_run := get_classifier_run(result)) is None:
            raise FeintError("--adversarial is for classifiers, and this is an agent's run; omit it")
        classifier_run.save_adversarial(adversarial)
        example_count = classifier_run.counts["fooled"]
        typer.echo(f"Wrote {format_count(example_count, 'example')} to {adversarial}", err=True)
    for path in out or ():
        typer.echo(f"Wrote {result.report(path)}", err=True)
    if csv:
        typer.echo(f"Wrote {result.to_csv(csv)}", err=True)
    if json:
        result.to_json(json)
        typer.echo(f"Wrote {json}", err=True)
    if plots:
        plot_count = len(save_plots(result, plots, plot_format))
        typer.echo(f"Wrote {format_count(plot_count, 'plot')} to {plots}", err=True)
