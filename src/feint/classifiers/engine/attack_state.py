"""The state of one input under attack, from its clean query to its final status."""

from dataclasses import replace

from feint.classifiers.engine.access_filter import CLASSIFIED
from feint.classifiers.engine.best_example import BestExampleTracker
from feint.classifiers.engine.budget import QueryBudget
from feint.classifiers.engine.clean_prediction import CleanPrediction, query_clean_input
from feint.classifiers.engine.config import ModelEvidence, RunConfig
from feint.classifiers.engine.expected_accuracy import CleanRepeats, is_confirmed, select_responses_of_class
from feint.classifiers.engine.outages import CONSTANT_OUTPUT, OutageDetector
from feint.classifiers.engine.query_cache import QueryCache, Querying
from feint.classifiers.engine.search_loop import CONFIRMATION_OVER_BUDGET, SearchLoop
from feint.classifiers.methods.base import FIRST_UNLISTED_CLASS, NO_CLASS
from feint.classifiers.records import (
    CLEAN_ABSTENTION,
    INTERMITTENT_CLEAN_ABSTENTION,
    UNCHECKED_ABSTENTION,
    Record,
    Status,
)
from feint.classifiers.sample import Sample
from feint.classifiers.scores import get_top_classes

OUTAGE = "the model abstained on a clean input that it had classified before, which indicates an outage"
SIGNED_LABELS = (
    "the model returned only the labels 1 and -1; if both are classes, return 1 and 0, "
    "and if -1 is an abstention, pass abstain=-1"
)


class AttackState:
    """One input's attack. Exhaust the generator `queries`, then call `create_record`.

    `queries` yields points for the model. It is sent unfiltered outputs until `clean` is set, then responses.
    """

    def __init__(self, sample: Sample, config: RunConfig, evidence: ModelEvidence) -> None:
        self.sample, self._config, self._evidence = sample, config, evidence
        self._x = config.space.to_unit(sample.raw[None])[0]
        self._x.flags.writeable = False
        self.cache = QueryCache(QueryBudget(config.budget), sample.cached_responses, sample.raw)
        self.tracker = BestExampleTracker(sample.raw, self._x, config.threat, config.space)
        self._outages = OutageDetector(self.cache, config, evidence)
        self._clean_repeats = CleanRepeats(self._x, self.cache)
        self.clean: CleanPrediction | None = None
        self.search: SearchLoop | None = None
        self.sent_count = 0
        """The number of queries that were sent to the model, not replayed."""
        self._failure: str | None = None
        self._outage_error: str | None = None
        self.queries = self._run_attack()

    @property
    def has_outage(self) -> bool:
        """Whether this input's abstentions may be failures of the endpoint, not decisions of the model."""
        outages = self._outages
        return outages.has_outage or (outages.is_intermittent and not self._evidence.is_stochastic)

    def _run_attack(self) -> Querying[None]:
        sample, config = self.sample, self._config
        self.clean = clean = yield from query_clean_input(self._x, sample, config, self.cache)
        if clean is None:
            self._failure = "the model returned NaN or infinity for the clean input"
            return
        if sample.target is not None and sample.target == clean.label:
            self._failure = "the target is the input's own class"
        if clean.predicted_class == NO_CLASS:
            yield from self._check_clean_abstention(clean)
        elif clean.predicted_class != clean.label and clean.predicted_class >= FIRST_UNLISTED_CLASS:
            yield from self._outages.check_constant_output(clean.response, clean.response)
        if self._evidence.is_stochastic and not (self._outage_error or self._outages.has_outage):
            self.clean = clean = yield from self._resample_clean_prediction(clean)
        if not self._failure and clean.predicted_class == clean.label and self.tracker.radius > 0:
            self.search = SearchLoop(
                self._x,
                sample,
                clean,
                config,
                self.cache,
                self.tracker,
                self._outages,
                self._evidence,
                self._clean_repeats,
            )
            yield from self.search.run_search()
            self._failure = self.search.failure
        if self._outages.has_constant_output:  # no response can be trusted, not even the clean one
            self._outage_error = CONSTANT_OUTPUT
        # An interrupted minimum-norm search overestimates the distance.
        if self._outage_error or (self.has_outage and config.threat.eps is None):
            self.tracker.discard_successes()

    def _resample_clean_prediction(self, clean: CleanPrediction) -> Querying[CleanPrediction]:
        """Replace an incorrect first draw of a stochastic model, unless the repeats confirm the error."""
        if clean.label is None:
            return clean
        responses = yield from self._clean_repeats.query_repeats(clean.label)
        if clean.predicted_class == clean.label or is_confirmed(1 - (self._clean_repeats.accuracy or 0)):
            return clean
        response = select_responses_of_class(responses, clean.label)[:1]
        self.cache.set_clean_response(self._x, response)
        return replace(clean, response=response, predicted_class=clean.label)

    def _check_clean_abstention(self, clean: CleanPrediction) -> Querying[None]:
        """Distinguish an abstention on the clean input from an outage, with another input as the control."""
        control_input = next(iter(self._evidence.control_inputs.values()), None)
        if control_input is None:
            if get_top_classes(clean.output)[0] != self._config.abstain_class:  # that class is deliberate
                self._outage_error = UNCHECKED_ABSTENTION
            return
        yield from self._outages.query_control(control_input)
        if self._outages.has_outage:
            self._outage_error = OUTAGE
        elif not self._evidence.is_stochastic:
            responses = yield from self.cache.repeat_query(self._x, 1)
            if CLASSIFIED in responses["state"]:
                self._outage_error = INTERMITTENT_CLEAN_ABSTENTION
        self.cache.abstention_count = 1

    def create_record(self) -> Record:
        """Return the result of the finished attack."""
        sample, clean, cache, tracker = self.sample, self.clean, self.cache, self.tracker
        # The onset of an outage resembles noise or batch dependence, so the verifier's findings are void.
        best, verifier = (
            tracker.best,
            self.search.verifier if self.search and not self._outage_error else None,
        )
        status, reason = self._determine_status()
        has_clean_repeats = self._clean_repeats.responses is not None and not self._outage_error
        best_point = self.search.estimator.best_point if self.search and status != "error" else None
        return Record(
            index=sample.index,
            name=sample.name,
            label=clean.label if clean else sample.label,
            target=sample.target,
            predicted=clean.predicted_class if clean and not self._outage_error else None,
            status=status,
            reason=reason,
            queries=cache.budget.spent,
            budget=cache.budget.limit,
            distance=tracker.min_distance if best else None,
            adversarial=tracker.convert_to_raw(best.point).copy() if best else None,
            original=sample.raw if best or best_point is not None else None,
            fooled_as=best.predicted_class if best else None,
            method=best.method.name if best else None,
            white_box=self._config.is_white_box,
            invalid_answers=cache.invalid_count,
            failure=self._failure or tracker.failure,
            trace=tracker.get_trace(),
            abstentions=cache.abstention_count,
            random=has_clean_repeats,
            clean_accuracy=self._clean_repeats.accuracy if has_clean_repeats else None,
            expected_accuracy=None if best_point is None else self._compute_expected_accuracy(),
            best_example=None if best_point is None else tracker.convert_to_raw(best_point).copy(),
            is_repeat_refused=best is not None and tracker.is_repeat_refused,
            discarded_successes=tracker.rejection_count,
            flat=self._config.threat.access != "label" and cache.has_frequent_ties(),
            batch_dependent=verifier is not None and verifier.is_batch_dependent,
            misleading_scores=self.search is not None and self.search.has_misleading_scores,
        )

    def _compute_expected_accuracy(self) -> float:
        """Return the probability that the model is robust on this input, as `Record` defines it."""
        repeats = self._clean_repeats
        assert self.search is not None and self.search.estimator.success_rate is not None
        # A clean error that is no success of the attack must not count as robust either.
        is_targeted = self._config.is_targeted and repeats.accuracy is not None
        clean_factor = (repeats.accuracy or 0.0) if is_targeted else repeats.classified_fraction
        return clean_factor * (1 - self.search.estimator.success_rate)

    def _determine_status(self) -> tuple[Status, str]:
        """Return the status and its reason. An input is held only if its search had no error."""
        clean = self.clean
        if self._outage_error:
            return "error", self._outage_error
        if clean and clean.predicted_class == NO_CLASS:
            return "misclassified", CLEAN_ABSTENTION
        if clean and clean.predicted_class != clean.label:
            return "misclassified", "the model misclassifies the clean input"
        if self.tracker.best:
            return "fooled", "found an adversarial example"
        if error := self._find_search_error():
            return "error", error
        if not self.cache.budget.remaining:
            return "held", "the query budget was exhausted"
        return "held", "the attack ran out of new candidates"

    def _find_search_error(self) -> str | None:
        """Return why an unsuccessful search is no evidence of robustness, if it is not."""
        cache, tracker, search = self.cache, self.tracker, self.search
        is_minimum_norm = self._config.threat.eps is None
        if self.has_outage:
            return OUTAGE
        if self._may_have_signed_labels():
            return SIGNED_LABELS
        if failure := self._failure or tracker.failure:
            return failure
        if cache.invalid_count:
            return f"{cache.invalid_count} of {cache.budget.spent} outputs contained NaN or infinity"
        if is_minimum_norm and search and search.verifier.is_stochastic:
            return CONFIRMATION_OVER_BUDGET
        if search and search.verifier.is_stochastic and search.estimator.has_unmeasured_success:
            return CONFIRMATION_OVER_BUDGET
        if is_minimum_norm and tracker.rejection_count:
            return "the budget was exhausted before a success was reproduced at batch size 1"
        if search and search.needs_starting_point and not tracker.trace:
            return "the budget was exhausted before a starting point was found"
        return None

    def _may_have_signed_labels(self) -> bool:
        """Return whether the only outputs were the labels 1 and -1, which may be two classes."""
        clean = self.clean
        if clean is None or clean.output.ndim != 1 or self._config.abstain_class is not None:
            return False
        return clean.predicted_class == 1 and self.cache.abstention_count > 0 and not self.tracker.trace
