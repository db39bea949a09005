"""`feint classifier`: evaluate a classifier from the command line."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from feint.cli.options.common import (
    JsonOption,
    MethodOption,
    OutputDirectoryOption,
    SeedOption,
    WorkerOptions,
    parse_eps_list,
)
from feint.cli.options.data import DATA_HELP, DataOptions
from feint.cli.options.gate import GateOptions, ReportPathsOption
from feint.cli.options.model import MODEL_HELP, ModelOptions, name_model_directory
from feint.cli.options.served import ServedOptions
from feint.cli.options.threat import ThreatOptions, create_threat_option
from feint.cli.options.white_box import WhiteBoxOptions
from feint.cli.output import report_result, resolve_run_directory
from feint.core.errors import FeintError


def run_classifier_command(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    data: Annotated[Path, typer.Argument(help=DATA_HELP)],
    eps: Annotated[
        str | None,
        create_threat_option(
            "Maximum perturbation norm, such as 8/255 or 0.5, as a fraction of the input range; for l0, in "
            "pixels. Several values, as in 2/255,4/255, run a sweep.",
            metavar="NUMBERS",
            show_default="minimum-norm attack",
        ),
    ] = None,
    method: MethodOption = None,
    budget: Annotated[int, typer.Option(help="Maximum queries per input.")] = 1000,
    seed: SeedOption = 0,
    output_directory: OutputDirectoryOption = None,
    as_json: JsonOption = False,
    report_paths: ReportPathsOption = None,
    *,
    threat_options: ThreatOptions,
    model_options: ModelOptions,
    served_options: ServedOptions,
    data_options: DataOptions,
    white_box_options: WhiteBoxOptions,
    gate_options: GateOptions,
    worker_options: WorkerOptions,
) -> None:
    """Attack a classifier, and report its robust accuracy and the attack success rate."""
    import feint

    eps_values = parse_eps_list(eps)
    threat = threat_options.create_threat(min(eps_values, default=None))
    gate_options.validate_threat(threat)
    if gate_options.fail_under_white_box is not None and white_box_options.white_box is False:
        raise FeintError("--fail-under-white-box needs the white-box reference; omit --no-white-box")
    run_directory = resolve_run_directory(output_directory, name_model_directory(model))
    evaluate: Any = partial(feint.sweep, eps=eps_values) if len(eps_values) > 1 else feint.evaluate
    result = evaluate(
        model_options.create_model(served_options.resolve_source(model)),
        data_options.create_data(data),
        threat=threat,
        budget=budget,
        seed=seed,
        method=method or "auto",
        out=run_directory,
        workers=worker_options.resolve_workers(),
        **threat_options.create_goal_arguments(),
        **white_box_options.create_arguments(),
    )
    report_result(result, run_directory, as_json, gate_options, report_paths)
