"""Warm-start a sweep's run from the run at the previous eps, and share the query count between runs."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from feint.classifiers import storage
from feint.classifiers.white_box.records import copy_examples
from feint.core.errors import FeintError
from feint.core.storage import Store, read_store, write_store

INHERITED_STATUSES: dict[str, dict[str, str]] = {
    "fooled": {"reason": storage.INHERITED_REASON},
    "misclassified": {},
}
"""The statuses that are also valid at a larger eps, with the fields that change in their records."""
CLEAN_EPISODE_KEYS = ("opening", "take/clean", "clean")
"""The store keys of an agent's run that do not depend on eps."""
WARM_START_NOTE = "Inputs fooled at a smaller eps of the sweep keep that result and its query count."
"""Stored under `storage.WARM_START_KEY`. Earlier releases print it."""


def warm_start_run(source_directory: Path, target_directory: Path, eps: float) -> None:
    """Create an unfinished run at `eps` from the run at a smaller eps, or add that run's new results."""
    with read_store(source_directory) as source:
        identity = source.identity | {"threat": source.identity["threat"] | {"eps": eps}}
        with write_store(target_directory, source.kind, identity) as target:
            if target.get("plan") is None:
                _copy_entry(source, target, "plan")
            if source.kind == storage.KIND:
                _copy_records(source, target)
            elif target.get("clean") is None:
                for key in CLEAN_EPISODE_KEYS:
                    _copy_entry(source, target, key)


def synchronize_query_count(run_directories: list[Path], target_directory: Path) -> None:
    """Set one run's query count to the sweep's, so that `max_queries` limits all runs together."""
    query_count = 0
    for directory in run_directories:
        with suppress(FeintError), read_store(directory) as store:
            query_count = max(query_count, (store.get("traffic") or {}).get("queries", 0))
    if query_count:
        with read_store(target_directory) as store:
            kind, identity = store.kind, store.identity
        with write_store(target_directory, kind, identity) as store:
            store.put("traffic", (store.get("traffic") or {}) | {"queries": query_count})


def _copy_records(source: Store, target: Store) -> None:
    """Copy adversarial examples, which lie inside every larger ball, and misclassified inputs."""
    storage.put_names(target, storage.get_returned_names(source))
    for fields in source.list_entries("record/"):
        key, changes = storage.get_record_key(fields["index"]), INHERITED_STATUSES.get(fields["status"])
        if changes is not None and target.get(key) != fields | changes:
            _copy_entry(source, target, key, **changes)
    copy_examples(source, target)
    target.put(storage.WARM_START_KEY, {"text": WARM_START_NOTE})


def _copy_entry(source: Store, target: Store, key: str, **changes: Any) -> None:
    if (fields := source.get(key)) is not None:
        target.put(key, fields | changes, source.get_arrays(key))
