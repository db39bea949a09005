"""`feint demo`: evaluate the bundled classifier and agent."""

import json

import typer

from feint.cli.options.common import JsonOption, OutputDirectoryOption
from feint.cli.output import resolve_run_directory, write_output_files


def run_demo_command(output_directory: OutputDirectoryOption = None, as_json: JsonOption = False) -> None:
    """Attack a small Fashion-MNIST classifier and a CartPole agent. Needs no download."""
    from feint.demo import agent, classifier

    demo_directory, runs, summaries = resolve_run_directory(output_directory, "demo"), {}, {}
    for name, title, module in (
        ("classifier", "A Fashion-MNIST classifier", classifier),
        ("agent", "A CartPole agent", agent),
    ):
        runs[name] = module.run_demo(demo_directory / name)
        summary = runs[name].summary()
        summaries[name] = summary.to_dict()
        if not as_json:
            typer.echo(f"{title}\n\n{summary}\n")
    if as_json:
        typer.echo(json.dumps(summaries, indent=2))
    typer.echo(f"Stored in {' and '.join(str(demo_directory / name) for name in runs)}", err=True)
    for name, run in runs.items():
        write_output_files(run, demo_directory / name)
