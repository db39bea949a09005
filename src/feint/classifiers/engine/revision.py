"""Revise stored records when later inputs reveal more about the model."""

from dataclasses import replace
from typing import Any

from feint.classifiers.engine.config import CONTROL_CLASS_COUNT, ModelEvidence, RunConfig
from feint.classifiers.engine.outages import CONSTANT_OUTPUT
from feint.classifiers.engine.query_log import BATCH_KEY_PREFIX, list_logged_batches
from feint.classifiers.evaluation_set import EvaluationSet
from feint.classifiers.methods.base import NO_CLASS
from feint.classifiers.records import (
    CLEAN_ABSTENTION,
    INTERMITTENT_CLEAN_ABSTENTION,
    UNCHECKED_ABSTENTION,
    UNCONFIRMED_SUCCESS,
    Record,
)
from feint.classifiers.sample import Sample
from feint.classifiers.storage import get_record, get_record_key, put_record
from feint.core.storage import Store

UNIDENTIFIED_MODEL = "the input held against a model that the stored queries cannot identify"
UNMEASURED_SUCCESS = "a success was discarded before the model was known to be stochastic"


def load_evidence(store: Store, evaluation_set: EvaluationSet, config: RunConfig) -> ModelEvidence:
    """Return what the user's settings and the stored records show about the model."""
    records = store.list_entries("record/")
    is_stochastic = any(fields.get("random") for fields in records)
    evidence = ModelEvidence(
        is_stochastic=is_stochastic if config.is_stochastic is None else config.is_stochastic,
        is_batch_dependent=any(fields.get("batch_dependent") for fields in records),
    )
    index_by_class = {fields["predicted"]: fields["index"] for fields in records}
    for predicted_class in [key for key in index_by_class if key not in (None, NO_CLASS)][
        :CONTROL_CLASS_COUNT
    ]:
        evidence.add_control_input(
            predicted_class, evaluation_set.dataset.get_raw_input(index_by_class[predicted_class])
        )
    return evidence


def revise_for_outage(store: Store, indices: list[int], evidence: ModelEvidence) -> None:
    """Turn the misclassified and held records whose last output may be an outage's into errors."""
    if not evidence.outage_classes:
        return
    for index in indices:
        record = get_record(store, index, arrays=False)
        if record is None or record.status not in ("misclassified", "held"):
            continue
        last_class = store.get_array(get_record_key(index), "last_class")
        if (record.predicted if last_class is None else int(last_class[0])) in evidence.outage_classes:
            put_record(
                store, replace(record, status="error", reason=CONSTANT_OUTPUT, predicted=None), None, None
            )


def remove_outage_names(store: Store, evidence: ModelEvidence) -> None:
    """Delete the stored class names that an outage returned and no record uses: they are error messages."""
    if evidence.outage_classes and (names := store.get("names")):
        records = store.list_entries("record/")
        used_classes = {fields[key] for fields in records for key in ("predicted", "fooled_as")}
        unused_classes = evidence.outage_classes - used_classes
        store.put("names", {key: name for key, name in names.items() if int(key) not in unused_classes})


def revise_all_for_stochastic_model(store: Store) -> None:
    """Apply `revise_for_stochastic_model` to every stored record."""
    for fields in store.list_entries("record/"):
        record = get_record(store, fields["index"], arrays=False)
        assert record is not None
        revise_for_stochastic_model(store, record)


def revise_for_stochastic_model(store: Store, record: Record) -> None:
    """Rewrite a stored `record` whose status assumed a deterministic model.

    An unconfirmed success becomes an error until a later pass confirms it, so that a run that is interrupted
    or reaches `max_queries` before then does not report it.
    """
    key = get_record_key(record.index)
    if record.reason == INTERMITTENT_CLEAN_ABSTENTION:  # the clean response is the first draw
        put_record(
            store,
            replace(record, status="misclassified", reason=CLEAN_ABSTENTION, predicted=NO_CLASS),
            None,
            None,
        )
    elif record.status == "fooled" and not record.random:
        revised = replace(
            record,
            status="error",
            reason=UNCONFIRMED_SUCCESS,
            distance=None,
            adversarial=None,
            original=None,
            fooled_as=None,
            trace=(),
        )
        example = store.get_array(key, "adversarial")
        put_record(store, revised, store.get_array(key, "clean_output"), None, unconfirmed=example)
    elif record.status == "held" and record.discarded_successes and not record.random:
        revised = replace(record, status="error", reason=UNMEASURED_SUCCESS)
        put_record(store, revised, *(store.get_array(key, name) for name in ("clean_output", "journal")))


def reopen_held_records(store: Store) -> None:
    """Turn each held record into an error without stored responses, so that its input is attacked again."""
    for fields in store.list_entries("record/"):
        if fields["status"] == "held" and (record := get_record(store, fields["index"], arrays=False)):
            clean_output = store.get_array(get_record_key(record.index), "clean_output")
            put_record(store, replace(record, status="error", reason=UNIDENTIFIED_MODEL), clean_output, None)


def discard_unconfirmed_outputs(store: Store) -> bool:
    """Delete the results of an unfinished run that holds only clean outputs, and return whether it did.

    No later output has confirmed their shape, so the model's first output may have been malformed.
    """
    records, batches = store.list_entries("record/"), list_logged_batches(store)
    has_candidates = any(fields["queries"] > 1 for fields in records) or any(
        batch["inputs"] for batch in batches
    )
    if has_candidates or len(records) >= len(store["plan"]["indices"]):
        return False
    for fields in records:
        store.remove(get_record_key(fields["index"]))
    for batch in batches:
        store.remove(f"{BATCH_KEY_PREFIX}{batch['number']}")
    return True


def find_resolvable_records(store: Store, evidence: ModelEvidence, budget: int) -> set[int]:
    """Return the indices of the records that `evidence` allows another pass to resolve within `budget`."""
    has_control = bool(evidence.control_inputs)
    return {
        fields["index"]
        for fields in store.list_entries("record/")
        if fields["reason"] == UNCONFIRMED_SUCCESS
        or (fields["reason"] == UNCHECKED_ABSTENTION and has_control and fields["queries"] < budget)
        or _needs_unbatched_clean_query(fields, evidence, budget)
        or _needs_clean_repeats(fields, evidence, budget)
    }


def _needs_clean_repeats(fields: dict[str, Any], evidence: ModelEvidence, budget: int) -> bool:
    """Return whether a stored misclassification rests on one draw of a stochastic model."""
    return (
        evidence.is_stochastic
        and fields.get("status") == "misclassified"
        and not fields.get("random")
        and fields["label"] is not None
        and fields["queries"] < budget
    )


def _needs_unbatched_clean_query(fields: dict[str, Any], evidence: ModelEvidence, budget: int) -> bool:
    """Return whether a stored misclassification may be an effect of the batch of its only query."""
    is_misclassified = fields.get("status") == "misclassified"
    return evidence.is_batch_dependent and is_misclassified and fields["queries"] == 1 < budget


def restore_progress(store: Store, sample: Sample, evidence: ModelEvidence, budget: int) -> Sample:
    """Return `sample` with the spent queries and the unconfirmed example of an earlier pass, if any."""
    key = get_record_key(sample.index)
    fields = store.get(key) or {}
    if _needs_unbatched_clean_query(fields, evidence, budget):
        return replace(
            sample, spent_queries=1, clean_output=None, cached_responses=None, is_clean_unbatched=True
        )
    if _needs_clean_repeats(fields, evidence, budget):
        return replace(
            sample, spent_queries=fields["queries"], clean_output=store.get_array(key, "clean_output")
        )
    if fields.get("reason") == UNCHECKED_ABSTENTION and fields["queries"] < budget:
        return replace(sample, spent_queries=fields["queries"])
    if (example := store.get_array(key, "unconfirmed")) is None or not evidence.is_stochastic:
        return sample
    return replace(
        sample,
        clean_output=store.get_array(key, "clean_output"),
        spent_queries=fields["queries"],
        unconfirmed_example=(example, fields["method"]),
    )
