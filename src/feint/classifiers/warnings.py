"""Every warning about a classifier run: convergence, labels, errors and output defenses."""

import math
from collections import Counter
from collections.abc import Iterator

from feint.classifiers.diagnostics import diagnose_input_mismatch, diagnose_low_accuracy
from feint.classifiers.limitations import MIN_TREND_BUDGET, UNVALIDATED_SCORES, relies_on_unvalidated_scores
from feint.classifiers.methods.base import FIRST_UNLISTED_CLASS
from feint.classifiers.records import CONFIRMATION_REPEATS, CONFIRMATION_THRESHOLD
from feint.classifiers.results import Run
from feint.classifiers.white_box.records import INCREASE_TIME
from feint.core.formatting import format_count, format_percent, format_query_count
from feint.core.results import INCREASE_BUDGET, RunWarning

INPUT_MISMATCH_CODE = "input-mismatch"

MIN_LATE_SUCCESS_FRACTION = 0.02
"""Fraction of the attacked inputs fooled in the second half of the budget that shows no convergence."""
MIN_LATE_DISTANCE_DECREASE = 0.05
"""Relative decrease of the median distance in the second half of the budget that shows no convergence."""
MAX_TIED_FRACTION = 0.1
"""Fraction of the attacked inputs with tied scores above which the note on them is a warning."""
MAX_MISLEADING_FRACTION = 0.2
"""The same fraction for misleading scores. An undefended model has them on a few inputs."""
MIN_CLASS_SIZE = 5
"""Minimum number of inputs for a warning that a class is never predicted correctly."""


def collect_warnings(run: Run) -> list[RunWarning]:
    """Return the warnings about `run`, and the checks that it passed. Errors come first."""
    setup_notes = [RunWarning("setup", "Setup", note, "info") for note in dict.fromkeys(run.notes)]
    if mismatch := diagnose_input_mismatch(run):
        error = RunWarning(INPUT_MISMATCH_CODE, "Input mismatch", f"No metrics: {mismatch}.", "error")
        return [error, *setup_notes, *_check_errors(run), *_check_outputs(run)]
    if run.complete:
        checks = [*_check_scope(run), *_check_budget(run), *_check_white_box(run), *_check_labels(run)]
        return [*checks, *setup_notes, *_check_errors(run), *_check_outputs(run), _describe_bound(run)]
    if sample := run.sample:
        return [_describe_unfinished(run), *collect_warnings(sample)]
    return [_describe_unfinished(run), *setup_notes, *_check_errors(run), *_check_outputs(run)]


def _describe_unfinished(run: Run) -> RunWarning:
    message = f"The run is unfinished, with {run.finished:,} of {format_count(run.size, 'input')} done."
    action = "resume with" if run.call else "repeat the call or command with the same out and"
    advice = f"{action} a larger max_queries (--max-queries)"
    if run.sample:
        message += f" It reached its limit of {run.max_queries:,} queries, so the metrics are for the"
        message += f" finished inputs, a random sample. To continue, {advice}."
    else:
        message += " Easy inputs finish first, so there are no metrics yet: resume the run."
        message += f" If it reached its query limit, {advice}." if run.max_queries else ""
    return RunWarning("unfinished", "Unfinished", message, "error")


def _describe_bound(run: Run) -> RunWarning:
    definition = "held means not broken by these attacks in this budget"
    if run.threat.eps is None:
        message = "Distances are upper bounds: a stronger attack or a larger budget may find smaller ones."
    elif run.counts["error"]:
        message = (
            f"Errors count as not robust, so the true value may be higher. It may be lower: {definition}."
        )
    else:
        message = f"{run.accuracy_name.capitalize()} is an upper bound: {definition}."
    return RunWarning("bound", "Interpretation", message, "info")


def _check_scope(run: Run) -> Iterator[RunWarning]:
    if run.targeted:
        message = (
            "Only the target class counts as a success, and any wrong class is easier to reach. "
            "For accuracy under attack, evaluate without targets."
        )
        yield RunWarning("targeted", "Targeted attack", message)
    if run.white_box:
        yield RunWarning("white-box", "White-box attack", "The attack read the model's gradients.", "info")
    if run.warm_started:
        message = (
            "The run is part of a sweep. Inputs fooled at a smaller eps keep that result and its query "
            "count, and the others have also had the budgets of the smaller eps values."
        )
        yield RunWarning("warm-start", "Sweep", message, "info")


def _check_budget(run: Run) -> Iterator[RunWarning]:
    if not run.metrics.attacked_records:
        return
    check = _check_distance_convergence(run) if run.threat.eps is None else _check_success_convergence(run)
    is_short = any(record.can_use_budget(MIN_TREND_BUDGET, run.threat) for record in run.records)
    if check.severity != "passed" or not is_short:
        yield check
    if is_short and check.code != "not-converged":
        message = f"Under {MIN_TREND_BUDGET} queries per input cannot show convergence. {INCREASE_BUDGET}"
        yield RunWarning("not-converged", "Budget", message)


def _check_success_convergence(run: Run) -> RunWarning:
    if not run.counts["held"]:
        message = "No input held, so more queries cannot lower the result."
        return RunWarning("converged", "Budget", message, "passed")
    if not (run.counts["fooled"] or run.metrics.intermittent_success_count):
        message = "No input was fooled. Try a larger eps, to verify that the attack works on this model."
        return RunWarning("no-success", "Budget", message)
    late_count = run.metrics.count_successes_after(run.budget / 2)
    late_fraction = late_count / run.metrics.success_rate.total
    evidence = f"the second half of the budget fooled {format_count(late_count, 'input')}"
    if late_fraction < MIN_LATE_SUCCESS_FRACTION:
        return RunWarning("converged", "Budget", f"The attack success rate converged: {evidence}.", "passed")
    evidence += f", {format_percent(late_fraction)} of those attacked"
    message = f"The attack success rate was still rising: {evidence}. {INCREASE_BUDGET}"
    return RunWarning("not-converged", "Budget", message)


def _check_distance_convergence(run: Run) -> RunWarning:
    halfway, final = run.metrics.compute_distance_curve([run.budget // 2, run.budget])
    if not math.isfinite(halfway):
        time = "halfway through" if math.isfinite(final) else "at the end of"
        message = f"At least half of the inputs were still not fooled {time} the budget. {INCREASE_BUDGET}"
        return RunWarning("not-converged", "Budget", message)
    decrease = 1 - final / halfway if halfway else 0
    evidence = f"the median fell by {decrease:.0%} in the second half of the budget"
    if decrease < MIN_LATE_DISTANCE_DECREASE:
        return RunWarning("converged", "Budget", f"Distances converged: {evidence}.", "passed")
    message = f"Distances were still decreasing: {evidence}. {INCREASE_BUDGET}"
    return RunWarning("not-converged", "Budget", message)


def _check_white_box(run: Run) -> Iterator[RunWarning]:
    metrics, title = run.white_box_metrics, "White-box reference"
    if run.threat.eps is None:
        return
    missed_count, control_count = metrics.missed_control_count, len(metrics.control_results)
    if metrics.has_masked_gradients:
        message = (
            f"Gradients are masked: APGD failed on {missed_count} of {format_count(control_count, 'input')} "
            "that the query attack fooled. A white-box figure overstates this model's robustness."
        )
        yield RunWarning("masked-gradients", "Masked gradients", message)
    elif control_count:
        message = f"APGD also fooled {control_count - missed_count} of {control_count} tested fooled inputs."
        yield RunWarning("masked-gradients", "Masked gradients", message, "passed")
    if metrics.failure:
        message = f"There is no white-box {run.accuracy_name}: {metrics.failure}."
        if fooled_count := metrics.count_status("fooled"):
            message += f" APGD has fooled {fooled_count:,} of the inputs that held."
        yield RunWarning("white-box-unavailable", title, message, "warning" if fooled_count else "info")
        return
    if count := metrics.count_status("invalid_gradient"):
        message = (
            f"The gradient was zero or not finite on {format_count(count, 'input')} that held, which the "
            "white-box figure counts as not robust."
        )
        yield RunWarning("white-box-invalid-gradients", title, message)
    if count := metrics.count_status("unconfirmed"):
        message = (
            f"On {format_count(count, 'input')}, APGD's example did not reproduce on the model at batch "
            "size 1. The white-box figure counts such an input as not robust."
        )
        yield RunWarning("white-box-unconfirmed", title, message)
    if metrics.completed_stage_count < metrics.reference.stage_count:
        message = (
            f"The white-box reference completed {metrics.completed_stage_count} of its "
            f"{metrics.reference.stage_count} stages within its time limit, and the rest may lower its "
            f"figure: {INCREASE_TIME}."
        )
        yield RunWarning("white-box-shortened", title, message)


def _check_labels(run: Run) -> Iterator[RunWarning]:
    if not run.labelled:
        message = "No labels were given, so the model's own predictions served as labels."
        yield RunWarning("predicted-labels", "Labels", message, "info")
    if diagnosis := diagnose_low_accuracy(run):
        yield RunWarning("low-clean-accuracy", "Clean predictions", diagnosis)
    if diagnosis := _diagnose_class_names(run):
        yield RunWarning("class-name-mismatch", "Class names", diagnosis)


def _diagnose_class_names(run: Run) -> str | None:
    """Return advice if a class is never predicted correctly, as when the model names it differently."""
    correct_labels = {record.label for record in run.metrics.attacked_records}
    missed_records = [
        record for record in run.records if record.label is not None and record.label not in correct_labels
    ]
    synonyms = Counter(
        (run.get_class_name(record.label), run.get_class_name(record.predicted))
        for record in missed_records
        if (record.predicted or 0) >= FIRST_UNLISTED_CLASS
    )
    if synonyms:
        label, predicted = synonyms.most_common(1)[0][0]
        return (
            f"The model gets no input of the class {label!r} right, and predicts {predicted!r}, which no "
            "label matches. If they are one class, the accuracies are too low: name it as the model does."
        )
    missed_counts = Counter(record.label for record in missed_records)
    for index, name in run.class_names.items():
        if missed_counts[index] >= MIN_CLASS_SIZE:
            return f"The model gets no input of the class {name!r} right: check that it uses that class name."
    return None


def _check_errors(run: Run) -> Iterator[RunWarning]:
    metrics = run.metrics
    if reasons := Counter(record.reason for record in run.records if record.status == "error"):
        effect = "are excluded from the median" if run.threat.eps is None else "never count as robust"
        message = (
            f"{format_count(reasons.total(), 'input')} ended in an error. Errors {effect}, and resuming "
            f"retries them. The most common: {reasons.most_common(1)[0][0].rstrip('.')}."
        )
        yield RunWarning("errors", "Errors", message)
    else:
        yield RunWarning("errors", "Errors", "No input ended in an error.", "passed")
    if failures := [record.failure for record in metrics.fooled_records if record.failure]:
        message = (
            f"A method failed on {format_count(len(failures), 'fooled input')}. The first: {failures[0]}."
        )
        yield RunWarning("method-failures", "Method failures", message, "info")
    if count := metrics.invalid_output_count:
        message = f"Ignored {format_count(count, 'model output')} with NaN or infinity."
        yield RunWarning("invalid-outputs", "Invalid outputs", message, "info")
    if count := metrics.abstention_count:
        message = (
            f"The model abstained on {format_query_count(count)}. An abstention does not count as fooled, "
            "nor on a clean input as correct."
        )
        yield RunWarning("abstentions", "Abstentions", message, "info")
    if run.retries:
        yield RunWarning("retries", "Retries", f"Retried {format_count(run.retries, 'request')}.", "info")


def _check_outputs(run: Run) -> Iterator[RunWarning]:
    metrics = run.metrics
    if metrics.stochastic_input_count:
        message = (
            "The model is stochastic: a repeated query returned another output. "
            f"Fooled means fooled in at least {CONFIRMATION_THRESHOLD} of {CONFIRMATION_REPEATS} repeats. "
        )
        message += (
            "Distances do not count points that fool it less often: give an eps for its expected accuracy."
            if run.threat.eps is None
            else "Accuracies are expectations, from fresh repeats of each input and its best example."
        )
        if run.threat.eps is not None and (count := metrics.intermittent_success_count):
            message += f" The model is wrong in some repeats for {format_count(count, 'held input')}."
        yield RunWarning("stochastic", "Stochastic model", message)
    else:
        yield RunWarning("stochastic", "Stochastic model", "No stochastic output was detected.", "passed")
    if count := metrics.refused_repeat_count:
        message = (
            f"The model classified no repeat of the example for {format_count(count, 'fooled input')}. "
            "An abstention or an invalid output does not refute a success, so these count as fooled."
        )
        yield RunWarning("refused-repeats", "Refused repeats", message, "info")
    if count := metrics.discarded_success_count:
        message = (
            f"On {format_count(count, 'held input')} a success was discarded, as it did not reproduce at "
            "batch size 1. If the model is stochastic, evaluate it with random=True (--random)."
        )
        yield RunWarning("discarded-successes", "Discarded successes", message)
    if count := metrics.batch_dependent_count:
        message = (
            f"The model is batch-dependent: on {format_count(count, 'input')} an output changed with the "
            "other rows of its batch, as under dynamic quantization, TF32 or half precision. Every reported "
            "example fooled it at batch size 1."
        )
        yield RunWarning("batch-dependent", "Batch dependence", message)
    if count := metrics.misleading_score_count:
        message = (
            f"Scores were misleading on {format_count(count, 'input')}: they did not lead to the decision "
            "boundary, as under a defense that distorts them. auto searched by labels there, which needs "
            "more queries. Such a defense slows an attack and removes no adversarial example."
        )
        is_frequent = count > MAX_MISLEADING_FRACTION * len(metrics.attacked_records)
        yield RunWarning(
            "misleading-scores", "Misleading scores", message, "warning" if is_frequent else "info"
        )
    held_records = (record for record in run.records if record.status == "held" and not record.flat)
    if count := sum(relies_on_unvalidated_scores(run, record) for record in held_records):
        message = f"On {format_count(count, 'input')} that held, {UNVALIDATED_SCORES}."
        yield RunWarning("unvalidated-scores", "Unvalidated scores", message)
    if count := metrics.tied_input_count:
        uses_auto = any(method["name"] == "auto" for method in run.methods)
        advice = "auto adapted its search there" if uses_auto else "That can overstate robustness: use auto"
        message = f"Scores were tied on {format_count(count, 'input')}, as from rounding or a tree ensemble."
        is_frequent = count > MAX_TIED_FRACTION * len(metrics.attacked_records)
        yield RunWarning(
            "tied-scores", "Tied scores", f"{message} {advice}.", "warning" if is_frequent else "info"
        )
    elif run.threat.access != "label":
        yield RunWarning("tied-scores", "Tied scores", "No frequent ties were detected.", "passed")
