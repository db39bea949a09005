"""`Attacked`, a Gymnasium wrapper for adversarial training and for replaying a stored attack."""

from contextlib import ExitStack
from typing import Any, Self, SupportsFloat

import gymnasium as gym

from feint.agents import storage
from feint.agents.engine.context import open_context, to_environment
from feint.agents.engine.evaluation import fit_observation_statistics, get_evaluation_seeds, roll_out_clean
from feint.agents.engine.oracle import ATTACK_STREAM, Episode, PolicyOracle
from feint.agents.engine.perturbation import (
    ActionPerturbation,
    Calibration,
    ObservationPerturbation,
    PerturbationModel,
    resolve_eps,
)
from feint.agents.environments.vec_env import is_training_env, replace_training_envs
from feint.agents.methods import METHODS, parse_method_description, select_methods
from feint.agents.methods.method import IN_MEMORY, LearnedArrays, Method
from feint.agents.methods.minimum_eps import get_attacking_method
from feint.agents.methods.runner import run_search
from feint.agents.policies.loading import load_policy
from feint.agents.results import AgentRun
from feint.agents.threat_model import (
    DynamicsThreat,
    Threat,
    get_attack_surface,
)
from feint.core.errors import FeintError
from feint.core.random import create_rng
from feint.core.settings import validate_integer
from feint.core.storage import PathLike, read_store

CALIBRATION_EPISODES = 3
"""Number of clean episodes from which the wrapper estimates observation statistics."""


class Attacked(gym.Wrapper[Any, Any, Any, Any]):
    """An environment whose observations, actions or dynamics are perturbed by an attack.

    The environment's own wrappers behave as in training: statistics update and rewards stay scaled.

    Args:
        env: Any environment that `evaluate_agent` accepts.
        policy: The target agent. A module or Stable-Baselines3 object is not copied, so query-based
            attacks follow its training.
        threat: The threat model, which must have an `eps`.
        method: One method, or its name. Its search, if it has one, runs once in this constructor.
        budget: Maximum number of environment steps of that search.
        seed: Seeds the search and the attack's random draws.
    """

    def __init__(
        self,
        env: Any,
        policy: Any,
        threat: Threat,
        method: str | Method = "auto",
        *,
        budget: int = 20_000,
        seed: int = 0,
        _search_result: tuple[Calibration, LearnedArrays] | None = None,
        _is_replay: bool = False,
    ) -> None:
        get_attack_surface(threat)
        if threat.eps is None:
            raise FeintError(
                "a wrapper needs the threat's eps; give it, or replay a run with Attacked.from_run"
            )
        budget, seed = (
            validate_integer("budget", budget, minimum=0),
            validate_integer("seed", seed, minimum=0),
        )
        selected, *others = select_methods(method)
        if others:
            raise FeintError("a wrapper applies one method; stack wrappers for several")
        horizon = threat.horizon if isinstance(threat, DynamicsThreat) else None
        with open_context(policy, env, horizon=horizon, keep_first_env=True) as context:
            if not _is_replay:  # a stored run holds the eps that it used
                threat = resolve_eps(threat, context.policy.layout)
            access = selected.resolve_access(context.policy, threat)
            if _is_replay or not _search_result:
                fit_observation_statistics(context)
            calibration = (
                _search_result[0]
                if _search_result
                else roll_out_clean(context, get_evaluation_seeds(seed, CALIBRATION_EPISODES))[1]
            )
            self._perturbation_model = PerturbationModel(context, threat, access, calibration)
            selected.validate_limits(self._perturbation_model)
            learned = (
                _search_result[1]
                if _search_result
                else run_search(selected, self._perturbation_model, budget, seed)[0]
            )
            self._attack = get_attacking_method(selected, learned).attack(self._perturbation_model, learned)
            self._search_result = calibration, learned
            self._evaluation_mode = mode = context.env_pool.get_evaluation_mode()
            if not _is_replay:
                mode.restore()
            super().__init__(mode.env if _is_replay else mode.training_env)
        self._sb3_model = (
            context.agent.source if hasattr(context.agent.source, "get_vec_normalize_env") else None
        )
        self._requires_vec_normalize = self._sb3_model is not None and (
            context.policy.loaded.observation_std is not None
            or self._sb3_model.get_vec_normalize_env() is not None
        )
        self._policy, self._cleanup = context.policy, ExitStack()
        self._episode = Episode(0, create_rng(seed, ATTACK_STREAM))

    @classmethod
    def set_training_env(
        cls,
        model: Any,
        env: Any,
        threat: Threat,
        method: str | Method = "auto",
        *,
        budget: int = 20_000,
        seed: int = 0,
    ) -> None:
        """Make a Stable-Baselines3 model train under attack, keeping its `VecNormalize` and its `n_envs`.

        Args:
            model: The algorithm, such as `PPO`. It is also the agent that the attack targets.
            env: A Gymnasium id or a function that creates an environment; an instance if `n_envs` is 1.
            threat: The threat model, which must have an `eps`.
            method: One method, or its name. A search runs once, and all environments share its result.
            budget: The maximum number of environment steps of that search.
            seed: Seeds the search, and the attack's random numbers in each environment.
        """
        if not hasattr(model, "get_vec_normalize_env"):
            raise FeintError(f"model is a {type(model).__name__}; give a Stable-Baselines3 algorithm")
        if model.n_envs > 1 and isinstance(to_environment(env).source, gym.Env):
            raise FeintError(
                f"the model has n_envs={model.n_envs}, but env is one instance; "
                "give a Gymnasium id or a function that creates an environment"
            )
        first = cls(env, model, threat, method, budget=budget, seed=seed)
        others = [
            cls(env, model, threat, method, seed=seed + index, _search_result=first._search_result)
            for index in range(1, model.n_envs)
        ]
        replace_training_envs(model, [first, *others])

    @classmethod
    def from_run(cls, env: Any, policy: Any, directory: PathLike) -> Self:
        """Replay the strongest attack of the run in `directory`, with its stored search result.

        As in the run, observation statistics are frozen and rewards are raw.
        """
        with read_store(directory) as store:
            if store.kind != storage.KIND:
                raise FeintError(f"{directory} holds a {store.kind} run; give the directory of an agent run")
            run = AgentRun.from_store(store)
            index = run.results.index(run.strongest_method)
            calibration, search = storage.get_calibration(store), storage.get_search(store, index)
        assert calibration and search
        method = run.methods[index]
        if method["name"] not in METHODS or IN_MEMORY in method.values():
            raise FeintError(f"{method['name']} was given as a Python object; pass it to Attacked yourself")
        return cls(
            env,
            policy,
            run.threat.with_eps(run.strongest_method.eps),
            parse_method_description(method),
            _search_result=(calibration, search[0]),
            _is_replay=True,
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self._cleanup.close()
        self._sync_vec_normalize()
        self._episode = Episode(0, self._episode.rng if seed is None else create_rng(seed, ATTACK_STREAM))
        self._recurrent_state = self._policy.create_initial_state(1)
        observation, info = self._perturbation_model.reset_env(
            self.env, self._attack, self._episode, self._cleanup, seed, options
        )
        self._episode.action_mask = self._policy.read_mask(self.env, observation, info)
        return self._perturb_observation(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if isinstance(self._perturbation_model, ActionPerturbation):
            action = self._perturb_action(self._perturbation_model, action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._episode.steps += 1
        truncated = truncated or self._episode.steps == self._perturbation_model.context.time_limit
        if not (terminated or truncated):
            self._episode.action_mask = self._policy.read_mask(self.env, observation, info)
        return self._perturb_observation(observation), reward, terminated, truncated, info

    def close(self) -> None:
        self._cleanup.close()
        self._evaluation_mode.restore()
        super().close()

    def _sync_vec_normalize(self) -> None:
        """Load the model's current `VecNormalize` statistics, and refuse to train it without them."""
        if self._sb3_model is None:
            return
        normalizer = self._sb3_model.get_vec_normalize_env()
        if normalizer is not None and normalizer.training:
            self._policy.replace_networks(load_policy(self._perturbation_model.context.agent))
        elif normalizer is None and self._requires_vec_normalize and is_training_env(self._sb3_model, self):
            raise FeintError(
                "the model was trained under VecNormalize, but its new environment has none; instead of "
                "model.set_env(Attacked(...)), call Attacked.set_training_env(model, env, threat) "
                "while the model has its VecNormalize"
            )

    def _perturb_observation(self, observation: Any) -> Any:
        self._true_observation = self._policy.layout.flatten([observation])
        if not isinstance(self._perturbation_model, ObservationPerturbation):
            return observation
        perturbed = self._perturbation_model.perturb_observations(self._attack, self._create_oracle())
        if self._recurrent_state:
            self._recurrent_state = self._policy(
                perturbed, self._create_oracle().recurrent_state
            ).recurrent_state
        return self._policy.layout.unflatten_row(perturbed[0])

    def _perturb_action(self, model: ActionPerturbation, action: Any) -> Any:
        """Perturb the given action, which in training is not the policy's greedy one."""
        oracle, intended = self._create_oracle(), self._policy.from_env_action(action)
        oracle.agent_output = oracle.agent_output._replace(actions=intended)
        executed = model.perturb_actions(self._attack, oracle)
        self._recurrent_state = oracle.agent_output.recurrent_state
        self._episode.changed += int(model.find_changed_actions(executed, intended)[0])
        return self._policy.to_env_actions(executed)[0]

    def _create_oracle(self) -> PolicyOracle:
        recurrent_state = self._policy.append_masks(self._recurrent_state, [self._episode.action_mask])
        return self._perturbation_model.create_oracle(
            self._true_observation, recurrent_state, [self._episode]
        )
