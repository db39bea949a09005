"""The demo's agent: a small CartPole policy that `scripts/train_demo_agent.py` trained with PPO."""

from pathlib import Path

from feint.agents.evaluate import evaluate_agent
from feint.agents.results import AgentRun
from feint.agents.threat_model import ObservationThreat
from feint.core.storage import PathLike

POLICY = Path(__file__).with_name("cartpole.onnx")


def run_demo(out: PathLike | None) -> AgentRun:
    """Perturb each observation by at most 0.05 of its unit (meters, radians, or those per second)."""
    threat = ObservationThreat(eps=0.05, scale=1)
    return evaluate_agent(POLICY, "CartPole-v1", threat, budget=25_000, out=out)
