"""`feint benchmark`: run several classifier attacks with several seeds, and tabulate the results."""

from pathlib import Path
from typing import Annotated

import typer

from feint.cli.options.common import (
    JsonOption,
    OutputDirectoryOption,
    WorkerOptions,
    parse_number,
    parse_number_list,
)
from feint.cli.options.data import DATA_HELP, DataOptions
from feint.cli.options.gate import GateOptions, ReportPathsOption
from feint.cli.options.model import MODEL_HELP, ModelOptions, name_model_directory
from feint.cli.options.served import ServedOptions
from feint.cli.options.threat import ThreatOptions, create_threat_option
from feint.cli.output import report_result, resolve_run_directory


def run_benchmark_command(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    data: Annotated[Path, typer.Argument(help=DATA_HELP)],
    method: Annotated[
        list[str],
        typer.Option(help="An attack from `feint methods`, as name or name:setting=value. Repeatable."),
    ],
    eps: Annotated[
        float | None,
        create_threat_option(
            "Maximum perturbation norm, such as 8/255.",
            parser=parse_number,
            metavar="NUMBER",
            show_default="minimum-norm attack",
        ),
    ] = None,
    seeds: Annotated[str, typer.Option(help="The number of seeds, or a list such as 1,2,3.")] = "3",
    budget: Annotated[int, typer.Option(help="Maximum queries per input in each run.")] = 1000,
    checkpoints: Annotated[
        str | None,
        typer.Option(help="The table's query counts, such as 100,500.", show_default="3 round ones"),
    ] = None,
    success_eps: Annotated[
        float | None,
        typer.Option(
            help="Without --eps: the distance that counts as a success.",
            parser=parse_number,
            metavar="NUMBER",
            show_default="the median of all runs",
        ),
    ] = None,
    output_directory: OutputDirectoryOption = None,
    plots: Annotated[Path | None, typer.Option(help="Directory for the curves, as PDF files.")] = None,
    as_json: JsonOption = False,
    report_paths: ReportPathsOption = None,
    *,
    threat_options: ThreatOptions,
    model_options: ModelOptions,
    served_options: ServedOptions,
    data_options: DataOptions,
    worker_options: WorkerOptions,
) -> None:
    """Run each attack with each seed on the same inputs, for a table of success rates and query counts."""
    import feint
    from feint.core.formatting import format_count
    from feint.reports import save_plots

    directory = resolve_run_directory(output_directory, f"{name_model_directory(model)}-benchmark")
    seed_values = parse_number_list(seeds)
    result = feint.benchmark(
        model_options.create_model(served_options.resolve_source(model)),
        data_options.create_data(data),
        threat=threat_options.create_threat(eps),
        methods=method,
        seeds=seed_values[0] if len(seed_values) == 1 and "," not in seeds else seed_values,
        budget=budget,
        checkpoints=parse_number_list(checkpoints),
        success_eps=success_eps,
        out=directory,
        workers=worker_options.resolve_workers(),
        **threat_options.create_goal_arguments(),
    )
    report_result(result, directory, as_json, GateOptions(), report_paths)
    if plots is not None:
        typer.echo(
            f"Wrote {format_count(len(save_plots(result, plots, 'pdf')), 'plot')} to {plots}", err=True
        )
