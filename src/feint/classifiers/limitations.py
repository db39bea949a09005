"""Why a classifier's robust accuracy may be too high: a short, still improving or blinded search."""

import math
from collections.abc import Iterator, Sequence

from feint.classifiers.methods import METHODS
from feint.classifiers.records import RADIUS_TOLERANCE, Record
from feint.classifiers.results import Run
from feint.classifiers.threat_model import Threat
from feint.classifiers.white_box.records import INCREASE_TIME
from feint.core.formatting import format_count
from feint.core.limitations import (
    BUDGET_GROWTH_FACTOR,
    EXTRAPOLATED_DOUBLINGS,
    LimitationKind,
    SearchLimitation,
    suggest_budget,
)

MIN_TREND_BUDGET = 200
"""Queries per input below which a success curve does not predict its continuation."""
MAX_ABSTENTION_FRACTION = 0.25
"""Fraction of an input's queries with an abstention above which its search counts as blinded."""
MAX_INCIDENTAL_ABSTENTIONS = 4
"""This many abstentions blind no search. They can be exact ties between classes in its first queries."""
MASS_ABSTENTION = "the model abstained on many queries, which blinds the search"
TIED_SCORES = "scores were tied, which blinds this method: evaluate with auto"
EARLY_STOP = f"the method stopped within {MIN_TREND_BUDGET} queries: evaluate with auto"
STOCHASTIC_LABELS = (
    "the model's labels are stochastic, which weakens the search, and no white-box result confirms it: "
    "give the model as a torch module, or gate it without its noise"
)
UNVALIDATED_SCORES = (
    "the method did not validate the scores, which a defense can distort or randomize: evaluate with auto"
)


def list_limitations(run: Run, eps: float) -> list[SearchLimitation]:
    """Return the limitations of a complete `run` at the radius `eps`.

    Each `possible_drop` is a fraction of all inputs, and no input counts towards two of them.
    """
    mask = run.metrics.get_robust_mask(eps)
    records = [record for record, is_robust in zip(run.records, mask, strict=True) if is_robust]
    limitations = list(_check_labels(run))
    has_noisy_labels = _has_noisy_labels(run)

    def is_weakened_by_noise(run: Run, record: Record) -> bool:
        return has_noisy_labels and not _has_held_against_apgd(run, record)

    kind: LimitationKind
    for kind, is_affected, description in (
        ("validity", _is_blinded_by_abstentions, MASS_ABSTENTION),
        ("validity", _is_blinded_by_ties, TIED_SCORES),
        ("validity", _has_stopped_early, EARLY_STOP),
        ("validity", relies_on_unvalidated_scores, UNVALIDATED_SCORES),
        ("budget", is_weakened_by_noise, STOCHASTIC_LABELS),
    ):
        if count := sum(flags := [is_affected(run, record) for record in records]):
            message = f"On {format_count(count, 'input')} that held, {description}."
            limitations.append(SearchLimitation(kind, message, count / run.size))
            records = [record for record, flag in zip(records, flags, strict=True) if not flag]
    open_records = [record for record in records if record.can_use_budget(run.budget + 1, run.threat)]
    return [*limitations, *_check_budget(run, eps, open_records)]


def list_white_box_limitations(run: Run, eps: float) -> list[SearchLimitation]:
    """Return the limitations of the white-box robust accuracy of a complete `run` with the radius `eps`."""
    metrics = run.white_box_metrics
    if metrics.failure:
        return [SearchLimitation("validity", f"The white-box reference has no result: {metrics.failure}.")]
    messages = []
    if metrics.robust_accuracy.count and metrics.has_masked_gradients:
        messages.append("Gradients are masked, so APGD is no worst case: gate the black-box figure.")
    if metrics.completed_stage_count < metrics.reference.stage_count:
        messages.append(f"APGD reached its time limit: {INCREASE_TIME}.")
    # Until APGD has fooled an input, only the search can expose masked gradients.
    has_success = any(record.has_majority_success for record in metrics.reference.records.values())
    search_limitations = _check_labels(run) if has_success else list_limitations(run, eps)
    return [*(SearchLimitation("validity", message) for message in messages), *search_limitations]


def relies_on_unvalidated_scores(run: Run, record: Record) -> bool:
    """Return whether only score-based black-box methods failed on `record`, and APGD did not.

    Such a method cannot distinguish a robust input from scores that lead away from the decision boundary.
    """
    if run.threat.access == "label" or record.white_box or _has_decision_based_method(run):
        return False
    return not _has_held_against_apgd(run, record)


def _has_held_against_apgd(run: Run, record: Record) -> bool:
    result = run.white_box_reference.records.get(record.index)
    return run.white_box_reference.is_enabled and result is not None and result.status == "held"


def _has_noisy_labels(run: Run) -> bool:
    """Return whether repeats of one point got different classes. Noise in scores alone does not count."""
    return any(0 < (record.expected_accuracy or 0) < 1 for record in run.records)


def _check_labels(run: Run) -> Iterator[SearchLimitation]:
    """Yield a limitation if the model's predictions served as labels."""
    if not run.labelled:
        message = "Predictions served as labels, so even a constant model would hold: give labels."
        yield SearchLimitation("validity", message)


def _check_budget(run: Run, eps: float, open_records: Sequence[Record]) -> Iterator[SearchLimitation]:
    """Yield the limitations of `open_records`, the robust inputs whose search the budget ended."""
    if not open_records:
        return
    budget = suggest_budget(run.budget, MIN_TREND_BUDGET)
    if run.budget == 1:
        yield SearchLimitation("validity", "Only the clean inputs were queried.", suggested_budget=budget)
    elif run.budget < MIN_TREND_BUDGET:
        message = f"A trend takes {MIN_TREND_BUDGET} queries per input, and the budget is {run.budget}."
        yield SearchLimitation("budget", message, suggested_budget=budget)
    elif count := min(_extrapolate_success_count(run, eps, open_records), len(open_records)):
        message = (
            f"At the search's recent rate, {BUDGET_GROWTH_FACTOR} times the budget "
            f"would fool {format_count(count, 'more input')}."
        )
        yield SearchLimitation("trend", message, count / run.size, budget)


def _extrapolate_success_count(run: Run, eps: float, open_records: Sequence[Record]) -> int:
    """Predict the further successes in `EXTRAPOLATED_DOUBLINGS` doublings of the budget.

    The result is the larger of two predictions. The successes per doubling continue at the rate of the last
    doubling, or at the mean rate of the last two if that is higher. Or each input's distance keeps
    shrinking by the factor of the last doubling, which shows progress before the first success.
    """
    metrics, budget = run.metrics, run.budget
    queries = metrics.get_queries_to_success(eps)
    queries = queries[[not record.inherited for record in metrics.attacked_records]]
    last_count, last_two_count = (
        int(((queries > start) & (queries < math.inf)).sum()) for start in (budget / 2, budget / 4)
    )
    rate = max(last_count, last_two_count / 2)
    approaching_count = sum(
        _extrapolate_distance(record) <= eps * RADIUS_TOLERANCE for record in open_records
    )
    return max(math.ceil(EXTRAPOLATED_DOUBLINGS * rate), approaching_count)


def _extrapolate_distance(record: Record) -> float:
    """Return the predicted distance. The last doubling counts from the first adversarial point's query."""
    if not record.trace:
        return math.inf
    first_count, final = record.trace[0][0], record.trace[-1][1]
    if first_count > record.budget // 2:  # the initial line search is no trend
        return final
    halfway = record.get_distance_after((first_count + record.budget) // 2)
    return float(final * (final / halfway) ** EXTRAPOLATED_DOUBLINGS) if halfway else final


def _is_blinded_by_abstentions(run: Run, record: Record) -> bool:
    return record.abstentions > max(MAX_ABSTENTION_FRACTION * record.queries, MAX_INCIDENTAL_ABSTENTIONS)


def _is_blinded_by_ties(run: Run, record: Record) -> bool:
    return record.flat and not _has_decision_based_method(run)


def _has_decision_based_method(run: Run) -> bool:
    """Return whether a black-box method of `run` works from labels alone, as `auto` can."""
    label_threat = Threat(access="label", norm=run.threat.norm, eps=run.threat.eps)
    method_classes = filter(None, (METHODS.get(method["name"]) for method in run.methods))
    return any(
        not method_class.gradient_loss and method_class().fits(label_threat, run.targeted)
        for method_class in method_classes
    )


def _has_stopped_early(run: Run, record: Record) -> bool:
    """Return whether a named black-box method stopped early. `auto` does only if it has no candidate left."""
    is_short = not record.random and record.queries < min(record.budget, MIN_TREND_BUDGET)
    return is_short and not record.white_box and all(method["name"] != "auto" for method in run.methods)
