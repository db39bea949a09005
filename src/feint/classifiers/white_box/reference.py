"""Run the white-box reference after the black-box search: select its inputs, and limit its time."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import batched
from numbers import Real
from typing import TYPE_CHECKING, Any

from feint.classifiers.engine.config import RunConfig
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.records import Record
from feint.classifiers.white_box.records import (
    INCREASE_TIME,
    NOT_RUN,
    STATE_KEY,
    WhiteBoxRecord,
    get_white_box_key,
    put_white_box_record,
    read_reference,
    update_reference,
)
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.progress import show_progress
from feint.core.storage import Store

if TYPE_CHECKING:
    from feint.classifiers.white_box.attack import WhiteBoxAttack

logger = logging.getLogger("feint")

MIN_DEFAULT_SECONDS = 10.0
"""The default time limit if the search took less."""
MAX_CONTROL_COUNT = 16
"""The number of fooled inputs that are attacked too, to detect masked gradients."""
MAX_CAUSE_LENGTH = 200
"""Number of characters of a model's exception that the stored reason includes."""


def validate_options(white_box: Any, white_box_seconds: Any) -> None:
    """Raise `FeintError` if these arguments of `evaluate` are invalid."""
    if not isinstance(white_box, bool):
        raise FeintError(f"white_box is {white_box!r}; pass True or False")
    if white_box_seconds is None:
        return
    if not (isinstance(white_box_seconds, Real) and float(white_box_seconds) > 0):
        raise FeintError(f"white_box_seconds is {white_box_seconds!r}; pass a positive number of seconds")
    if not white_box:
        raise FeintError("white_box_seconds is set, but white_box is off; remove one of them")


@contextmanager
def time_search(store: Store, is_enabled: bool) -> Iterator[None]:
    """Store whether the reference follows the enclosed search, for a resume, and then the search's time."""
    update_reference(store, is_enabled=is_enabled, failure=NOT_RUN)
    start_time = time.monotonic()
    yield
    earlier_seconds = store[STATE_KEY].get("search_seconds", 0.0)
    update_reference(store, search_seconds=earlier_seconds + time.monotonic() - start_time)


def run_reference(
    store: Store,
    records: list[Record],
    get_raw_input: Callable[[int], Array],
    config: RunConfig,
    adapter: ModelAdapter,
    max_seconds: float | None,
) -> None:
    """Continue the reference in `store`. A failure is stored as its reason, and is not raised.

    Args:
        store: The run.
        records: The black-box records of all inputs.
        get_raw_input: Maps an index in the data set to that clean input.
        config: The run's settings.
        adapter: The open model.
        max_seconds: The time limit, which excludes importing torch and converting the model. None is the
            search's time, and at least `MIN_DEFAULT_SECONDS`.
    """
    reference, reason = read_reference(store), _find_unsupported_reason(config, adapter)
    is_stochastic = any(record.random for record in records)
    results = dict(reference.records)
    for index, stored in reference.records.items():
        if is_stochastic and stored.expected_accuracy is None:  # a later search detected randomness
            store.remove(get_white_box_key(index))
            del results[index]
    selected = [record for record in records if record.status == "held"] + _select_controls(records)
    if config.threat.eps == 0 and not reason:  # the ball contains only the clean input
        for record in selected:
            put_white_box_record(store, WhiteBoxRecord(index=record.index, status="held", stage_count=0))
        selected = []
    pending = [
        record
        for record in selected
        if not (result := results.get(record.index))
        or not (result.is_final or result.stage_count == reference.stage_count)
    ]
    if reason and (pending or not reference.stage_count):  # a finished reference stays valid without torch
        update_reference(store, failure=reason)
        return
    if not pending:
        update_reference(store, failure=None)
        return
    max_seconds = max_seconds or max(reference.search_seconds, MIN_DEFAULT_SECONDS)
    try:
        from feint.classifiers.white_box.attack import WhiteBoxAttack

        attack = WhiteBoxAttack(adapter, config, get_raw_input, pending[0].index, is_stochastic)
        update_reference(store, stage_count=len(attack.schedule))
        _run_stages(store, attack, pending, results, max_seconds)
    except Exception as error:  # the model's backward pass can raise anything, and the search's results stand
        logger.debug("The white-box reference failed.", exc_info=True)
        update_reference(store, failure=_describe_error(error))
        return
    missing_count = sum(record.status == "held" and record.index not in results for record in pending)
    timeout = f"its time limit of {max_seconds:.3g} s left {missing_count:,} of the inputs untested"
    update_reference(store, failure=f"{timeout}; {INCREASE_TIME}" if missing_count else None)


def _find_unsupported_reason(config: RunConfig, adapter: ModelAdapter) -> str | None:
    """Return why the reference cannot run, if that is known without importing torch."""
    if config.threat.eps is None:
        return "a minimum-norm run has no eps"
    if config.threat.norm == "l0":
        return "APGD does not support the L0 norm"
    if adapter.load_network is None:
        return adapter.no_gradient_reason
    if config.space.feature_steps.any():
        return "APGD does not support integer features that are not frozen"
    return None


def _select_controls(records: list[Record]) -> list[Record]:
    """Return the fooled inputs that took the most queries. With usable gradients, APGD fools them too."""
    fooled = [record for record in records if record.status == "fooled" and not record.inherited]
    return sorted(fooled, key=lambda record: -(record.queries_to_success or 0))[:MAX_CONTROL_COUNT]


def _run_stages(
    store: Store,
    attack: "WhiteBoxAttack",
    records: list[Record],
    results: dict[int, WhiteBoxRecord],
    max_seconds: float,
) -> None:
    """Run each stage on all inputs before the next, and write each batch to `store` and `results`.

    The deadline interrupts the first stage. A batch of a later stage starts only if it is expected to finish
    in time, and is never interrupted.
    """
    deadline = time.monotonic() + max_seconds
    with show_progress("White-box reference", len(attack.schedule)) as advance_progress:
        for stage_index, stage in enumerate(attack.schedule):
            stage_records = [record for record in records if _get_next_stage(results, record) == stage_index]
            for batch in batched(stage_records, stage.batch_size):
                expected_seconds = attack.estimate_seconds(stage_index, len(batch)) if stage_index else 0.0
                if time.monotonic() + expected_seconds >= deadline:
                    return
                for result in attack.run_stage(
                    stage_index, batch, results, math.inf if stage_index else deadline
                ):
                    put_white_box_record(store, result)
                    results[result.index] = result
            advance_progress(1)


def _get_next_stage(results: dict[int, WhiteBoxRecord], record: Record) -> int | None:
    if (result := results.get(record.index)) is None:
        return 0
    return None if result.is_final else result.stage_count


def _describe_error(error: Exception) -> str:
    if isinstance(error, FeintError):
        return str(error)
    cause = str(error).partition("\n")[0][:MAX_CAUSE_LENGTH]
    return f"differentiating the model raised {type(error).__name__} ({cause})"
