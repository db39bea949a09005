"""Find out how easily a classifier or an RL agent is fooled by someone who can only query it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feint import methods as methods
    from feint.agents.evaluate import evaluate_agent as evaluate_agent
    from feint.agents.results import AgentRun as AgentRun
    from feint.agents.threat_model import ActionThreat as ActionThreat
    from feint.agents.threat_model import DynamicsThreat as DynamicsThreat
    from feint.agents.threat_model import ObservationThreat as ObservationThreat
    from feint.benchmarks.results import Benchmark as Benchmark
    from feint.benchmarks.runner import benchmark as benchmark
    from feint.classifiers.data.config import Data as Data
    from feint.classifiers.evaluate import evaluate as evaluate
    from feint.classifiers.models.config import Model as Model
    from feint.classifiers.models.remote_config import Served as Served
    from feint.classifiers.records import Record as Record
    from feint.classifiers.replay.results import Replay as Replay
    from feint.classifiers.results import Run as Run
    from feint.classifiers.threat_model import Threat as Threat
    from feint.core.errors import FeintError as FeintError
    from feint.reports.comparison import Comparison as Comparison
    from feint.reports.comparison import compare as compare
    from feint.reports.gate import gate as gate
    from feint.runs import load_run as load_run
    from feint.runs import replay as replay
    from feint.sweeps.results import Sweep as Sweep
    from feint.sweeps.runner import sweep as sweep
    from feint.sweeps.runner import sweep_agent as sweep_agent

# Names load on first use, so that the command line starts quickly.
_MODULE_BY_NAME = {
    "ActionThreat": "feint.agents.threat_model",
    "AgentRun": "feint.agents.results",
    "Benchmark": "feint.benchmarks.results",
    "Comparison": "feint.reports.comparison",
    "Data": "feint.classifiers.data.config",
    "DynamicsThreat": "feint.agents.threat_model",
    "FeintError": "feint.core.errors",
    "Model": "feint.classifiers.models.config",
    "ObservationThreat": "feint.agents.threat_model",
    "Record": "feint.classifiers.records",
    "Replay": "feint.classifiers.replay.results",
    "Run": "feint.classifiers.results",
    "Served": "feint.classifiers.models.remote_config",
    "Sweep": "feint.sweeps.results",
    "Threat": "feint.classifiers.threat_model",
    "benchmark": "feint.benchmarks.runner",
    "compare": "feint.reports.comparison",
    "evaluate": "feint.classifiers.evaluate",
    "evaluate_agent": "feint.agents.evaluate",
    "gate": "feint.reports.gate",
    "load_run": "feint.runs",
    "replay": "feint.runs",
    "sweep": "feint.sweeps.runner",
    "sweep_agent": "feint.sweeps.runner",
}
__all__ = [*_MODULE_BY_NAME, "methods"]


def __getattr__(name: str) -> Any:
    if name == "methods":
        return import_module("feint.methods")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'feint' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
