"""The ZO-ADMM, BO-ADMM and BO-ZO-ADMM attack classes (Zhao et al., ICCV 2019)."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.admm.bayesian import BayesianSearch
from feint.classifiers.methods.admm.decision_based import run_decision_based_admm
from feint.classifiers.methods.admm.score_based import run_score_based_admm
from feint.classifiers.methods.admm.settings import BayesianSettings, SmoothingSettings, ZerothOrderSettings
from feint.classifiers.methods.base import Search, Task
from feint.classifiers.threat_model import Threat


class ZoAdmm(SmoothingSettings):
    """ZO-ADMM (score-based or decision-based): ADMM on loss and distortion, with zeroth-order gradients."""

    name: ClassVar[str] = "zo-admm"
    needs: ClassVar[str] = "any access and norm (scores under Linf: an eps; kappa and linf: scores)"

    def fits(self, threat: Threat, targeted: bool) -> bool:
        if threat.access == "scores":
            return _is_score_based_compatible(threat)
        return self.kappa == 0 and self.linf == 1

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        if task.threat.access != "scores":
            return run_decision_based_admm(self, task, rng)
        return _clip_queries(run_score_based_admm(self, task, rng, np.zeros_like(task.x)), task, self.linf)


class BoAdmm(BayesianSettings):
    """BO-ADMM (score-based): ADMM with Bayesian optimization. Few queries, large perturbations."""

    name: ClassVar[str] = "bo-admm"
    needs: ClassVar[str] = "scores, and L2 or Linf with an eps"

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return _is_score_based_compatible(threat) and threat.norm in ("l2", "linf")

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        return _clip_queries(BayesianSearch(self, task, rng).run_admm(), task, self.linf)


class BoZoAdmm(BayesianSettings, ZerothOrderSettings):
    """BO-ZO-ADMM (score-based): BO-ADMM until the first success, then ZO-ADMM to reduce the distortion."""

    name: ClassVar[str] = "bo-zo-admm"
    needs: ClassVar[str] = "scores (under Linf: an eps)"

    handover: int = Field(default=100, ge=10)
    """The number of queries after which ZO-ADMM starts even without a success."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return _is_score_based_compatible(threat)

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        return _clip_queries(self._run_both_phases(task, rng), task, self.linf)

    def _run_both_phases(self, task: Task, rng: np.random.Generator) -> Search[None]:
        # An explicit gamma or rho applies only to ZO-ADMM, because the two phases have different scales.
        bayesian_search = BayesianSearch(self.model_copy(update={"gamma": None, "rho": None}), task, rng)
        yield from bayesian_search.run_admm(self.handover)
        yield from run_score_based_admm(self, task, rng, bayesian_search.best_perturbation)


def _is_score_based_compatible(threat: Threat) -> bool:
    """No distortion function measures Linf, so that norm can be a constraint but cannot be minimized."""
    return threat.access == "scores" and (threat.norm != "linf" or threat.eps is not None)


def _clip_queries(search: Search[None], task: Task, radius: float) -> Search[None]:
    """Clip all queries to the Linf `radius`. This includes probes: the engine keeps any adversarial one."""
    if radius >= 1:
        yield from search
        return
    box, points = task.get_linf_box(radius), next(search)
    while True:
        points = search.send((yield np.clip(points, *box)))
