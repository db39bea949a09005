"""The evaluation context: a loaded policy, its environment pool and the optional worker pool."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from feint.agents.environments.factory import Environment, EnvPool, EnvRequirements
from feint.agents.environments.vec_env import unwrap_vector_env
from feint.agents.policies.base import Policy
from feint.agents.policies.loading import Agent, as_agent, load_policy
from feint.agents.spaces import ObservationLayout
from feint.core import parallel
from feint.core.errors import FeintError

DEFAULT_MAX_STEPS = 30_000
"""Step at which episodes are truncated if the environment has no time limit."""


@dataclass(frozen=True)
class EvaluationContext:
    """Everything that a rollout needs.

    Attributes:
        agent: The settings that the policy was loaded from.
        policy: The policy, bound to the environment's spaces.
        env_pool: The environment instances of this process.
        time_limit: Maximum episode length in steps, or None if it is unknown.
        workers: Worker processes that each hold their own context, or None.
    """

    agent: Agent
    policy: Policy
    env_pool: EnvPool
    time_limit: int | None
    workers: "parallel.WorkerPool[EvaluationContext] | None" = None

    @property
    def worker_count(self) -> int:
        """Number of jobs that can run concurrently."""
        return self.workers.size if self.workers else 1

    @property
    def max_steps(self) -> int:
        """Step at which every episode is truncated."""
        return self.time_limit or DEFAULT_MAX_STEPS

    @property
    def packages(self) -> list[str]:
        """Names of the optional packages that the results depend on."""
        module_path = type(self.env_pool[0].unwrapped).__module__.split(".")
        simulators = {"mujoco": "mujoco", "ale_py": "ale-py"}
        return [
            *self.policy.loaded.packages,
            *(simulators[name] for name in simulators if name in module_path),
        ]


def to_environment(env: Any) -> Environment:
    """Wrap an id, a factory or an instance in `Environment` settings."""
    return env if isinstance(env, Environment) else Environment(env)


def resolve_sources(policy: Any, env: Any) -> tuple[Agent, Environment]:
    """Return the settings of both. A vector environment passes its `VecNormalize` to the agent."""
    agent = as_agent(policy)
    settings, normalizer = unwrap_vector_env(to_environment(env))
    if normalizer is not None and agent.normalization is None:
        agent = agent.model_copy(update={"normalization": normalizer})
    return agent, settings


@contextmanager
def open_context(
    policy: Any, env: Any, *, horizon: int | None = None, keep_first_env: bool = False
) -> Iterator[EvaluationContext]:
    """Load a policy and validate it against its environment.

    Args:
        policy: Any policy that `evaluate_agent` accepts.
        env: Any environment that `evaluate_agent` accepts.
        horizon: An additional limit on the episode length, in steps.
        keep_first_env: Leave the first environment open if the block exits without an exception.
    """
    agent, settings = resolve_sources(policy, env)
    loaded = load_policy(agent, _read_observation_keys(settings) if agent.onnx_files else None)
    env_pool = EnvPool(settings, loaded.requirements)
    try:
        first_env = env_pool[0]
        layout = ObservationLayout(first_env.observation_space)
        observation, info = first_env.reset(seed=0)
        bound_policy = Policy(loaded, layout, first_env.action_space, layout.flatten([observation]))
        bound_policy.bind_masks(first_env, info)
        limits = (horizon, settings.max_steps, first_env.spec and first_env.spec.max_episode_steps)
        time_limit = min((limit for limit in limits if limit), default=None)
        yield EvaluationContext(agent, bound_policy, env_pool, time_limit)
    except BaseException:
        keep_first_env = False
        raise
    finally:
        env_pool.close(keep_count=int(keep_first_env))


def _read_observation_keys(settings: Environment) -> list[str] | None:
    """Return the keys of a Dict observation space. Errors and warnings are left to the actual pool."""
    env_pool = EnvPool(settings, EnvRequirements())
    with suppress(FeintError), warnings.catch_warnings(action="ignore"), closing(env_pool):
        layout = ObservationLayout(env_pool[0].observation_space)
        return list(layout.shapes) if layout.is_dict else None
    return None
