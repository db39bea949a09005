"""Read and write a classifier run's records, setup queries and class names in its store."""

from collections.abc import Callable

from feint.classifiers.records import Record
from feint.core.arrays import Array
from feint.core.storage import Store

KIND = "classifier"
"""The stored run type."""
INHERITED_REASON = "fooled at a smaller eps"
"""The stored encoding of `Record.inherited`, as the record's `reason`."""
WARM_START_KEY = "note/sweep"
"""The store key whose presence encodes `Run.warm_started`."""


def get_record_key(index: int) -> str:
    return f"record/{index}"


def put_record(
    store: Store,
    record: Record,
    clean_output: Array | None,
    cached_responses: Array | None,
    **extra_arrays: Array | None,
) -> None:
    """Store `record` with the arrays that resuming needs, such as the query log, `cached_responses`."""
    fields = dict(vars(record))
    del fields["inherited"]
    if not record.batch_dependent:  # releases without this field can then read the record
        del fields["batch_dependent"]
    arrays = {
        "adversarial": fields.pop("adversarial"),
        "original": fields.pop("original"),
        "best_example": fields.pop("best_example"),
        "clean_output": clean_output,
        "journal": cached_responses,
        **extra_arrays,
    }
    present_arrays = {name: array for name, array in arrays.items() if array is not None}
    store.put(get_record_key(record.index), fields, present_arrays)


def get_record(store: Store, index: int, arrays: bool = True) -> Record | None:
    """Return the record of input `index`, if it is stored. Its arrays are None unless `arrays` is true."""
    key = get_record_key(index)
    if (fields := store.get(key)) is None:
        return None
    for name in ("adversarial", "original", "best_example"):
        fields[name] = store.get_array_or_reader(key, name) if arrays else None
    with store.detect_corruption(key):
        fields["trace"] = tuple(map(tuple, fields["trace"]))
        return Record(**fields, inherited=fields["reason"] == INHERITED_REASON)


def get_or_query_setup(store: Store, key: str, query_model: Callable[[], Array]) -> Array:
    """Return the model's output for one batch of setup queries, which is sent and counted only once."""
    if (output := store.get_array(f"setup/{key}", "output")) is None:
        output = query_model()
        store.put(f"setup/{key}", {"queries": len(output)}, {"output": output})
    return output


def count_setup_queries(store: Store) -> int:
    return sum(fields["queries"] for fields in store.list_entries("setup/"))


def get_returned_names(store: Store) -> dict[int, str]:
    """Return the class names that the model has returned, by class index."""
    return {int(index): name for index, name in (store.get("names") or {}).items()}


def put_names(store: Store, names: dict[int, str]) -> int:
    """Add `names` to the stored class names that the model has returned, and return `len(names)`."""
    store.put("names", {str(index): name for index, name in (get_returned_names(store) | names).items()})
    return len(names)


def get_class_names(store: Store) -> dict[int, str]:
    """Return the class names that the data or the model provided, by class index."""
    return get_returned_names(store) | dict(enumerate(store["plan"].get("class_names") or ()))


def get_retry_count(store: Store) -> int:
    return (store.get("traffic") or {}).get("retries", 0)
