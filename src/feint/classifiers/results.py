"""`Run`, the result of evaluating a classifier."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from feint.classifiers import storage
from feint.classifiers.data.config import Data
from feint.classifiers.input_space import count_levels, resolve_eps
from feint.classifiers.metrics import ClassifierMetrics, Proportion, WhiteBoxMetrics
from feint.classifiers.records import Record
from feint.classifiers.threat_model import Threat
from feint.classifiers.white_box.records import WhiteBoxReference, read_reference
from feint.core.arrays import LEVELS
from feint.core.errors import FeintError
from feint.core.results import ExampleExportMixin
from feint.core.storage import Store


@dataclass(frozen=True, repr=False, eq=False)
class Run(ExampleExportMixin):
    """A classifier's records, settings and metrics. Its rates are None until it is `complete`."""

    records: list[Record]
    """One per finished input, in input order."""
    threat: Threat
    budget: int
    seed: int
    methods: list[dict[str, Any]]
    """Each method's name and settings."""
    form: dict[str, Any]
    """The inputs' shape, dtype, layout and bounds."""
    size: int
    """Number of inputs in the run."""
    labelled: bool
    """False if the model's own predictions served as labels."""
    targeted: bool
    versions: dict[str, str]
    surrogates: int
    """Number of surrogate models that guided the search."""
    white_box: bool
    """Whether a method read the model's gradients."""
    setup_queries: int
    """Number of queries that all inputs share, outside their budgets."""
    class_names: dict[int, str]
    """The known class names, by class index."""
    retries: int
    """Number of requests to a served model that were retried."""
    max_queries: int | None
    """The limit on the whole run's queries."""
    capped: bool
    """Whether `max_queries` stopped the run, which leaves a random sample of finished inputs."""
    warm_started: bool
    """Whether a sweep copied successes from a smaller eps, so inputs have had more than `budget` queries."""
    model: str
    """A short name for the model."""
    notes: list[str]
    """What was assumed or detected while the model and the data were loaded."""
    identity: dict[str, Any]
    """Hashes of the model and the data, with the settings that a resumed run must keep."""
    call: dict[str, Any] | None
    """The model and the data with their settings, or None if they were Python objects."""
    white_box_reference: WhiteBoxReference = field(default_factory=WhiteBoxReference)
    """The results of APGD after the search. Its `records` have the adversarial examples, by input index."""
    input_paths: Sequence[str] = ()
    """The files and directories of the inputs, labels and starting points. No export overwrites them."""

    @classmethod
    def from_store(cls, store: Store) -> Self:
        identity, plan = store.identity, store.get("plan")
        if plan is None:
            raise FeintError("the run stopped before its first query; repeat the call or command")
        records = (storage.get_record(store, index) for index in plan["indices"])
        warm_start = store.get(storage.WARM_START_KEY)
        stored_notes = [entry["text"] for entry in store.list_entries("note/") if entry != warm_start]
        return cls(
            records=[record for record in records if record is not None],
            threat=Threat(**identity["threat"]),
            budget=plan["budget"],
            seed=identity["seed"],
            methods=identity["method"],
            form=identity["input form"],
            size=len(plan["indices"]),
            labelled=plan["labelled"],
            targeted=identity["choice of targets"] is not None,
            versions=plan["versions"],
            surrogates=len(identity["list of surrogates"]),
            white_box=plan["white_box"],
            setup_queries=storage.count_setup_queries(store),
            class_names=storage.get_class_names(store),
            retries=storage.get_retry_count(store),
            max_queries=plan.get("max_queries"),
            # Inherited records are the easiest inputs, so they would bias the sample.
            capped=plan.get("capped", False) and warm_start is None,
            warm_started=warm_start is not None,
            model=plan.get("model") or _get_model_file_name(plan),
            notes=[*plan.get("notes", []), *stored_notes],
            identity=identity,
            call=plan["call"],
            white_box_reference=read_reference(store),
            input_paths=plan.get("input_paths") or _get_call_paths(plan["call"] or {}),
        )

    @cached_property
    def metrics(self) -> ClassifierMetrics:
        return ClassifierMetrics(self.records, self.size, is_minimum_norm=self.threat.eps is None)

    @cached_property
    def white_box_metrics(self) -> WhiteBoxMetrics:
        return WhiteBoxMetrics(self.metrics, self.white_box_reference)

    @cached_property
    def finished(self) -> int:
        """Number of inputs that have had the whole budget, or needed less."""
        return sum(not record.can_use_budget(self.budget, self.threat) for record in self.records)

    @property
    def complete(self) -> bool:
        return self.finished == self.size

    @property
    def sample(self) -> Self | None:
        """If `max_queries` stopped the run: the finished inputs, a random sample, as a complete run."""
        is_unbiased = self.capped and 0 < self.finished == len(self.records)
        return replace(self, size=self.finished, capped=False) if is_unbiased else None

    @property
    def counts(self) -> Counter[str]:
        """Number of records with each status."""
        return self.metrics.status_counts.copy()

    @property
    def attacked(self) -> list[Record]:
        """All records but those of misclassified inputs."""
        return list(self.metrics.attacked_records)

    @property
    def batch_dependent_count(self) -> int:
        return self.metrics.batch_dependent_count

    @property
    def is_tabular(self) -> bool:
        """Whether the inputs are feature vectors, and not images."""
        return self.form["layout"] == "flat"

    @property
    def is_quantized(self) -> bool:
        return self.form["dtype"] == "uint8"

    @property
    def accuracy_name(self) -> str:
        """The name of `robust_accuracy` in this run."""
        return "targeted robust accuracy" if self.targeted else "robust accuracy"

    @property
    def clean_accuracy(self) -> float | None:
        return self._get_final_value(self.metrics.clean_accuracy)

    @property
    def robust_accuracy(self) -> float | None:
        """The fraction of inputs that held: without errors, an upper bound. None if there is no eps."""
        return None if self.threat.eps is None else self._get_final_value(self.metrics.robust_accuracy)

    @property
    def white_box_robust_accuracy(self) -> float | None:
        """The fraction of inputs that held against both the search and APGD.

        None if the white-box reference could not run; `white_box_failure` has the reason.
        """
        return (
            None if self.white_box_failure else self._get_final_value(self.white_box_metrics.robust_accuracy)
        )

    @property
    def white_box_failure(self) -> str | None:
        """Why `white_box_robust_accuracy` is None, or None if it has a value."""
        return self.white_box_metrics.failure if self.complete else "the search is unfinished"

    @property
    def success_rate(self) -> float | None:
        """The attack success rate: the fraction of attacked inputs that were fooled."""
        return self._get_final_value(self.metrics.success_rate)

    @property
    def effective_eps(self) -> float | None:
        """The usable radius: on 8-bit inputs, a Linf radius is an integer number of levels."""
        eps = self.threat.eps
        return count_levels(eps) / LEVELS if eps and self.is_quantized and self.threat.norm == "linf" else eps

    def resolve_eps(self, eps: float) -> float:
        """Validate `eps`, and return the radius that it denotes here: 0.0078 is 2/255 on 8-bit inputs."""
        eps = Threat(norm=self.threat.norm, eps=eps).eps or 0.0
        return eps if eps == self.threat.eps else resolve_eps(eps, self.threat.norm, self.is_quantized)

    def robust_accuracy_at(self, eps: float) -> float | None:
        """Return the fraction of inputs for which no adversarial example was found within `eps`."""
        eps = self.resolve_eps(eps)
        if self.threat.eps not in (None, eps):
            raise FeintError(
                f"this run stopped each search at its first success within eps {self.threat.eps:g}, "
                f"so it says nothing about eps {eps:g}; evaluate with eps=None"
            )
        return self._get_final_value(self.metrics.compute_robust_accuracy(eps))

    def get_class_name(self, class_index: int | None) -> str:
        return (
            "no class" if class_index is None else self.class_names.get(class_index, f"class {class_index}")
        )

    def _get_final_value(self, proportion: Proportion) -> float | None:
        return proportion.value if proportion.total and self.complete else None


def _get_call_paths(call: dict[str, Any]) -> list[str]:
    """Return the input paths of a run that stored only its call."""
    sources = (
        Data(call[key]["source"], call[key].get("labels")) for key in ("inputs", "starts") if key in call
    )
    return [str(path) for source in sources for path in source.file_paths]


def _get_model_file_name(plan: dict[str, Any]) -> str:
    """Return a model name for a run that stored none."""
    source = plan["call"] and plan["call"]["model"]["source"]
    return Path(source).name if isinstance(source, str) else "Classifier"
