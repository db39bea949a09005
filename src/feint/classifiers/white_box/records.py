"""The results of the white-box reference, and their layout in a run's store."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from feint.classifiers.records import LazyArray
from feint.core.arrays import Array
from feint.core.storage import Store

WhiteBoxStatus = Literal["fooled", "held", "invalid_gradient", "unconfirmed"]

STATE_KEY = "white-box"
"""The store key of the reference's settings and outcome. Its records have the keys `white-box/INDEX`."""
INCREASE_TIME = "resume the run with a larger white_box_seconds (--white-box-seconds)"
NOT_RUN = "it has not run yet; resume the run"


@dataclass(frozen=True, kw_only=True, eq=False)
class WhiteBoxRecord:
    """The result of APGD on one input. Only the status `"held"` counts as robust."""

    index: int
    """The input's index in the data set."""
    status: WhiteBoxStatus
    """`"invalid_gradient"`: the gradient was always zero, or not finite. `"unconfirmed"`: an example fooled
    the differentiated network, but not the model at batch size 1."""
    stage_count: int
    """The number of stages of the schedule that the input has completed."""
    expected_accuracy: float | None = None
    """For a stochastic model: the fraction of fresh repeats of `adversarial` that did not fool it."""
    distance: float | None = None
    """Norm of the perturbation from the input to `adversarial`, in the threat model's norm."""
    fooled_as: int | None = None
    adversarial: Array | None = field(default=LazyArray(), repr=False)  # type: ignore[assignment]
    """An example that fooled the model at batch size 1, or a stochastic model's best example. It has the
    input's shape and dtype."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in vars(self)}

    @property
    def accuracy(self) -> float:
        """The input's contribution to the robust accuracy, from 0 to 1."""
        if self.status == "invalid_gradient":
            return 0.0
        return float(self.status == "held") if self.expected_accuracy is None else self.expected_accuracy

    @property
    def has_majority_success(self) -> bool:
        """Whether `adversarial` fools the model more often than not."""
        return self.status == "fooled" or (self.status == "held" and self.accuracy < 1 / 2)

    @property
    def is_final(self) -> bool:
        """Whether further stages cannot change the result."""
        return self.status != "unconfirmed" and not self.accuracy


@dataclass(frozen=True)
class WhiteBoxReference:
    """The stored state of a run's white-box reference."""

    records: Mapping[int, WhiteBoxRecord] = field(default_factory=dict)
    """By input index: the inputs that held, and a sample of the fooled ones that tests the gradients."""
    failure: str | None = NOT_RUN
    """Why the reference did not run, or did not complete its first stage."""
    stage_count: int = 0
    """The number of stages in the whole schedule."""
    is_enabled: bool = True
    """False if the last call had `white_box=False`."""
    search_seconds: float = 0.0
    """The wall-clock time of the black-box search, over all calls."""


def get_white_box_key(index: int) -> str:
    return f"{STATE_KEY}/{index}"


def copy_examples(source: Store, target: Store) -> None:
    """Copy the records of fooled inputs to a run at a larger eps, unless it has fooled them itself."""
    for fields in source.list_entries(f"{STATE_KEY}/"):
        key = get_white_box_key(fields["index"])
        if fields["status"] == "fooled" and (target.get(key) or {}).get("status") != "fooled":
            target.put(key, fields | {"stage_count": 0}, source.get_arrays(key))


def put_white_box_record(store: Store, record: WhiteBoxRecord) -> None:
    fields = {name: getattr(record, name) for name in vars(record)}
    example = fields.pop("adversarial")
    store.put(get_white_box_key(record.index), fields, {} if example is None else {"adversarial": example})


def update_reference(store: Store, **fields: Any) -> None:
    """Store new values for `fields` of the `WhiteBoxReference`, other than its records."""
    store.put(STATE_KEY, (store.get(STATE_KEY) or {}) | fields)


def get_stored_choice(store: Store) -> bool | None:
    """Return the `white_box` argument of the run's last call, or None if it stored none."""
    return (store.get(STATE_KEY) or {}).get("is_enabled")


def read_reference(store: Store) -> WhiteBoxReference:
    """Return the reference in `store`. That of a run from an earlier release has not run."""
    with store.detect_corruption(STATE_KEY):
        records = {
            fields["index"]: WhiteBoxRecord(
                **fields,
                adversarial=store.get_array_or_reader(get_white_box_key(fields["index"]), "adversarial"),  # type: ignore[arg-type]
            )
            for fields in store.list_entries(f"{STATE_KEY}/")
        }
        return WhiteBoxReference(records, **store.get(STATE_KEY) or {})
