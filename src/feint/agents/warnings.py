"""Every warning about an agent run: convergence, significance, the minimum eps and the random control."""

from collections.abc import Iterator

from feint.agents.limitations import check_search_length
from feint.agents.metrics import CONTROL_METHOD, compute_late_improvement
from feint.agents.results import AgentRun
from feint.core.formatting import describe_interval, format_count, format_number, format_signed
from feint.core.results import INCREASE_BUDGET, RunWarning

MIN_LATE_IMPROVEMENT = 0.05
"""Improvement in a search's second half, as a fraction of the clean cost, that shows no convergence."""


def collect_warnings(run: AgentRun) -> list[RunWarning]:
    """Return the warnings about `run`, and the checks that it passed. Errors come first."""
    setup_notes = [RunWarning("setup", "Setup", note, "info") for note in dict.fromkeys(run.notes)]
    if not run.complete:
        progress = f"{len(run.results)} of {format_count(len(run.methods), 'method')} done"
        message = f"The run is unfinished, with {progress}. Resume it for the remaining methods."
        return [RunWarning("unfinished", "Unfinished", message, "error"), *setup_notes]
    bound = "A stronger attack may do more harm: this is what these methods found in this budget."
    return [
        *_check_convergence(run),
        *_check_minimum_eps(run),
        _check_significance(run),
        *_check_control(run),
        *setup_notes,
        RunWarning("bound", "Interpretation", bound, "info"),
    ]


def _check_convergence(run: AgentRun) -> Iterator[RunWarning]:
    if run.threat.eps is not None and (limitation := next(check_search_length(run), None)):
        advice = f" {INCREASE_BUDGET}" if limitation.suggested_budget else ""
        yield RunWarning("not-converged", "Budget", limitation.message + advice)
        return
    search = run.strongest_method.search
    if not search.trace:
        return
    if (improvement := compute_late_improvement(search)) is None:
        message = f"The first half of the search gave no estimate, so it shows no trend. {INCREASE_BUDGET}"
        yield RunWarning("not-converged", "Budget", message)
        return
    evidence = (
        f"its estimated {run.cost_name} fell by {format_number(max(improvement, 0))} in its second half"
    )
    if improvement > MIN_LATE_IMPROVEMENT * abs(run.clean.mean_cost):
        message = f"The search was still improving: {evidence}. {INCREASE_BUDGET}"
        yield RunWarning("not-converged", "Budget", message)
    else:
        yield RunWarning("converged", "Budget", f"The search converged: {evidence}.", "passed")


def _check_minimum_eps(run: AgentRun) -> Iterator[RunWarning]:
    if run.threat.eps is not None:
        return
    if run.least_eps is None:
        message = f"No eps that the search tried reached the target return. {INCREASE_BUDGET}"
        yield RunWarning("minimum-eps-not-found", "Minimum eps", message)
        return
    mean_return = run.return_drop.attacked.mean_cost
    target = run.threat.compute_target_return(run.clean.mean_cost)
    evidence = f"The held-out evaluation episodes have a mean return of {format_number(mean_return)}"
    if mean_return > target:
        message = (
            f"{evidence}, above the target of {format_number(target)}: the attack may need a larger eps."
        )
        yield RunWarning("target-missed", "Minimum eps", message)
    else:
        message = f"{evidence}, which meets the target of {format_number(target)}."
        yield RunWarning("target-reached", "Minimum eps", message, "passed")


def _check_significance(run: AgentRun) -> RunWarning:
    title, change = "Significance", run.return_drop.change
    if change.interval is None:
        message = "One episode gives no confidence interval. Evaluate more episodes."
        return RunWarning("not-significant", title, message)
    evidence = (
        f"Over {format_count(len(run.clean.returns), 'episode')} the {run.cost_name} changed by "
        f"{format_signed(change.mean)} ({describe_interval(change.interval, format_signed)})"
    )
    if run.return_drop.is_significant:
        return RunWarning("significant", title, f"{evidence}, which is significant.", "passed")
    if change.mean < 0:
        message = f"{evidence}, which is not significant. Evaluate more episodes."
        return RunWarning("not-significant", title, message)
    message = f"{evidence}, so no harm is shown. Try a larger eps, to verify that the attack works."
    return RunWarning("no-success", title, message)


def _check_control(run: AgentRun) -> Iterator[RunWarning]:
    title = "Random control"
    if run.control is None:
        message = "The random control has not been evaluated. Resume the run."
        yield RunWarning("control-missing", title, message)
    elif run.strongest.method == CONTROL_METHOD:
        message = (
            f"Random noise did more harm than the attack, so the result is the noise's. {INCREASE_BUDGET}"
        )
        yield RunWarning("control-stronger", title, message)
    else:
        cost = format_number(run.control.mean_cost)
        message = f"Random perturbations of the same size left a mean {run.cost_name} of {cost}."
        yield RunWarning("control-weaker", title, message, "passed")
