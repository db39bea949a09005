"""Resume an agent run from the call that its directory stores."""

from feint.agents.environments.factory import Environment
from feint.agents.evaluate import evaluate_agent
from feint.agents.methods import parse_method_description
from feint.agents.policies.loading import Agent
from feint.agents.results import AgentRun
from feint.agents.storage import get_threat
from feint.core.errors import FeintError
from feint.core.parallel import Workers
from feint.core.storage import PathLike, read_store


def resume_agent_run(directory: PathLike, budget: int | None = None, workers: Workers = 1) -> AgentRun:
    """Finish a stored run.

    Args:
        directory: The run's output directory.
        budget: A larger budget extends the searches. By default the stored budget.
        workers: As in `evaluate_agent`.
    """
    with read_store(directory) as store:
        plan, identity, threat = store.get("plan"), store.identity, get_threat(store)
    if not plan or not (call := plan["call"]):
        raise FeintError(
            f"cannot resume {directory}: the call had Python objects or string arguments, which are not "
            "stored; repeat the call or command with the same out"
        )
    # A run directory is untrusted input, so it must not be able to execute code.
    if call["policy"]["trust_code"] or ":" in call["env"]["source"]:
        raise FeintError(
            f"cannot resume {directory}: the stored call imports or unpickles code, which resume never does "
            "for a run directory; repeat the call or command with the same out"
        )
    return evaluate_agent(
        Agent(**call["policy"]),
        Environment(**call["env"]),
        threat,
        budget=plan["budget"] if budget is None else budget,
        episodes=identity["number of episodes"],
        seed=identity["seed"],
        method=[parse_method_description(method) for method in identity["method"]],
        out=directory,
        workers=workers,
    )
