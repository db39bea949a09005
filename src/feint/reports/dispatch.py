"""Select the report builder for a run's type."""

from typing import Any

from feint.classifiers.results import Run
from feint.core.errors import FeintError
from feint.reports.base import RunReportBuilder
from feint.reports.classifier.builder import ClassifierReportBuilder


def create_run_builder(run: object) -> RunReportBuilder[Any]:
    if isinstance(run, Run):
        return ClassifierReportBuilder(run)
    # Agent modules import Gymnasium, which a classifier's report does not need.
    from feint.agents.results import AgentRun
    from feint.reports.agent.builder import AgentReportBuilder

    if isinstance(run, AgentRun):
        return AgentReportBuilder(run)
    raise FeintError(f"a {type(run).__name__} is not a run; open one with feint.load_run(directory)")
