"""`feint replay`: send a stored run's adversarial examples to another classifier."""

from pathlib import Path
from typing import Annotated

import typer

from feint.cli.options.common import JsonOption, parse_number
from feint.cli.options.gate import OutputPathsOption
from feint.cli.options.model import MODEL_HELP, ModelOptions
from feint.cli.options.served import ServedOptions
from feint.cli.output import finish_command, print_summary
from feint.core.errors import FeintError


def run_replay_command(
    run: Annotated[Path, typer.Argument(help="The directory of a classifier's run or sweep.")],
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    fail_under: Annotated[
        float | None,
        typer.Option(
            help="Exit with status 3 if the accuracy on the examples is below this, such as 90%.",
            parser=parse_number,
            metavar="FRACTION",
        ),
    ] = None,
    eps: Annotated[
        float | None,
        typer.Option(
            help="Replay only the examples within this radius.", parser=parse_number, metavar="NUMBER"
        ),
    ] = None,
    out: OutputPathsOption = None,
    as_json: JsonOption = False,
    *,
    model_options: ModelOptions,
    served_options: ServedOptions,
) -> None:
    """Send a run's adversarial examples to another model, to test transfer or as a regression test."""
    import feint

    if fail_under is not None and not 0 <= fail_under <= 1:
        raise FeintError(f"--fail-under is {fail_under:g}, but must be a fraction; write 0.9 or 90%")
    replay = feint.replay(run, model_options.create_model(served_options.resolve_source(model)), eps=eps)
    gate_result = None if fail_under is None else feint.gate(replay, fail_under)
    print_summary(replay, as_json, gate_result)
    finish_command(replay, gate_result, out)
