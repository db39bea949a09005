"""`feint agent`: evaluate an RL agent from the command line."""

from ast import literal_eval
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from feint.cli.options.common import (
    JsonOption,
    MethodOption,
    OutputDirectoryOption,
    SeedOption,
    WorkerOptions,
    create_option,
    drop_unset_options,
    parse_eps_list,
    parse_name_list,
    parse_number,
    parse_number_list,
)
from feint.cli.options.gate import GateOptions, ReportPathsOption
from feint.cli.output import report_result, resolve_run_directory
from feint.core.errors import FeintError

if TYPE_CHECKING:
    from feint.agents.threat_model import Threat

_create_threat_option = partial(create_option, "Threat model")
_create_policy_option = partial(create_option, "Policy")
_create_env_option = partial(create_option, "Environment")


def run_agent_command(
    policy: Annotated[Path, typer.Argument(help="A Stable-Baselines3 zip, an ONNX file or a .pt2 file.")],
    env: Annotated[str, typer.Argument(help="A Gymnasium id, or module:Name-v0 for a custom environment.")],
    eps: Annotated[
        str | None,
        _create_threat_option(
            "Perturbation bound, such as 0.05, 1/255 or 10%: in units of --scale for observations, a "
            "fraction of the range (or of the steps) for actions, and of each parameter for dynamics. "
            "Several values, as in 0.02,0.05, run a sweep.",
            metavar="NUMBERS",
            show_default="the minimum that causes --loss",
        ),
    ] = None,
    loss: Annotated[
        float | None,
        _create_threat_option(
            "Without --eps: the target drop, as a fraction of the return.",
            parser=parse_number,
            metavar="NUMBER",
            show_default="50%",
        ),
    ] = None,
    threat: Annotated[
        Literal["observations", "actions", "dynamics"] | None,
        _create_threat_option("What the attacker perturbs.", show_default="the method's, or observations"),
    ] = None,
    scale: Annotated[
        str | None,
        _create_threat_option(
            "The unit of each coordinate: a number (1 for raw units), a list like 1,0.5,2, or a .npy file.",
            show_default="the pixel range, the agent's normalization or the clean standard deviation",
        ),
    ] = None,
    access: Annotated[
        Literal["actions", "scores", "weights"] | None,
        _create_threat_option("An observation attack's maximum access to the policy."),
    ] = None,
    queries_per_step: Annotated[
        int | None, _create_threat_option("An observation attack's maximum policy queries per step.")
    ] = None,
    parameters: Annotated[
        list[str] | None,
        _create_threat_option("Dynamics parameters to perturb, such as mass,friction.", show_default="all"),
    ] = None,
    goal: Annotated[
        str | None,
        _create_threat_option(
            "Target observation of a dynamics attack, written like --scale; _ is any value."
        ),
    ] = None,
    horizon: Annotated[int | None, _create_threat_option("The step at which --goal is measured.")] = None,
    method: MethodOption = None,
    budget: Annotated[int, typer.Option(help="Maximum environment steps for the search.")] = 200_000,
    episodes: Annotated[int, typer.Option(help="Number of evaluation episodes.")] = 10,
    seed: SeedOption = 0,
    output_directory: OutputDirectoryOption = None,
    as_json: JsonOption = False,
    report_paths: ReportPathsOption = None,
    critic: Annotated[Path | None, _create_policy_option("An ONNX file of Q(observation, action).")] = None,
    value: Annotated[
        Path | None, _create_policy_option("An ONNX file of V(observation), for --method critic.")
    ] = None,
    normalization: Annotated[
        str | None,
        _create_policy_option("A VecNormalize file, or none.", show_default="found next to the zip"),
    ] = None,
    output: Annotated[
        str | None, _create_policy_option("The ONNX output with the actions.", show_default="first")
    ] = None,
    action_masks: Annotated[
        bool | None,
        _create_policy_option("Restrict the agent to the legal actions.", show_default="detected"),
    ] = None,
    rescale_actions: Annotated[
        bool | None,
        _create_policy_option(
            "Map outputs from [-1, 1] to the action space.", show_default="if it ends in tanh"
        ),
    ] = None,
    trust_code: Annotated[
        bool,
        _create_policy_option("Load .pt2 files, and a zip's custom classes and wrappers.", "--trust-code"),
    ] = False,
    env_arg: Annotated[
        list[str] | None, _create_env_option("name=value for gymnasium.make. Repeatable.")
    ] = None,
    atari: Annotated[
        bool | None,
        _create_env_option("Apply Atari preprocessing.", show_default="by the policy's input shape"),
    ] = None,
    max_steps: Annotated[int | None, _create_env_option("Truncate episodes after this many steps.")] = None,
    *,
    gate_options: GateOptions,
    worker_options: WorkerOptions,
) -> None:
    """Attack an RL agent, and report the drop in its return."""
    from feint.agents import Agent, Environment
    from feint.agents.evaluate import evaluate_agent
    from feint.agents.methods import select_methods
    from feint.sweeps.runner import sweep_agent

    methods, eps_values = select_methods(method or "auto"), parse_eps_list(eps)
    threat_settings = drop_unset_options(
        eps=min(eps_values, default=None),
        loss=loss,
        scale=_parse_vector("--scale", scale),
        access=access,
        queries_per_step=queries_per_step,
        parameters=parameters and tuple(parse_name_list(",".join(parameters))),
        goal=_parse_vector("--goal", goal),
        horizon=horizon,
    )
    implied_surfaces = (attack.changes[0] for attack in methods if len(attack.changes) == 1)
    threat_model = _create_threat(threat or next(implied_surfaces, "observations"), threat_settings)
    gate_options.validate_threat(threat_model)
    run_directory = resolve_run_directory(output_directory, policy.stem)
    evaluate: Any = partial(sweep_agent, eps=eps_values) if len(eps_values) > 1 else evaluate_agent
    result = evaluate(
        Agent(
            policy,
            critic=critic,
            value=value,
            normalization=False if normalization and normalization.lower() == "none" else normalization,
            output=output,
            action_masks=action_masks,
            rescale_actions=rescale_actions,
            trust_code=trust_code,
        ),
        Environment(env, kwargs=dict(map(_parse_env_arg, env_arg or [])), atari=atari, max_steps=max_steps),
        threat_model,
        budget=budget,
        episodes=episodes,
        seed=seed,
        method=methods,
        out=run_directory,
        workers=worker_options.resolve_workers(),
    )
    report_result(result, run_directory, as_json, gate_options, report_paths)


def _create_threat(surface: str, settings: dict[str, Any]) -> "Threat":
    from feint.agents.threat_model import THREATS

    for name in settings.keys() - THREATS[surface].model_fields:
        surfaces = [key for key, threat_class in THREATS.items() if name in threat_class.model_fields]
        raise FeintError(
            f"--{name.replace('_', '-')} does not apply to {surface}; give --threat {' or '.join(surfaces)}"
        )
    return THREATS[surface](**settings)


def _parse_vector(flag: str, text: str | None) -> Any:
    """Parse one number, a list of numbers in which `_` stands for None, or the path of a `.npy` file."""
    import numpy as np

    if text is None:
        return None
    if text.lower().endswith(".npy"):
        try:
            return np.load(Path(text).expanduser())
        except (OSError, ValueError, EOFError) as error:
            raise FeintError(f"cannot read {flag} from {text} ({error}); write it with numpy.save") from None
    values = [value for segment in text.split("_") for value in (None, *parse_number_list(segment))][1:]
    return values[0] if len(values) == 1 and values[0] is not None else values


def _parse_env_arg(text: str) -> tuple[str, Any]:
    """Parse `name=value`. The value is a Python literal if it is a valid one, and otherwise a string."""
    name, separator, value = (part.strip() for part in text.partition("="))
    if not separator:
        raise FeintError("an --env-arg has no =; write it as name=value")
    try:
        return name, literal_eval(value.capitalize() if value.lower() in ("true", "false") else value)
    except (ValueError, SyntaxError):
        return name, value
