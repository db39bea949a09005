"""The components of `auto` on environments whose optimal attack is known."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from feint import ActionThreat, DynamicsThreat, ObservationThreat, evaluate_agent
from feint.agents import Parameter
from feint.agents.engine.context import open_context
from feint.agents.engine.evaluation import roll_out_attacked, roll_out_clean
from feint.agents.engine.parallel import run_until_complete
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.search_context import AttackFamily, SearchContext
from feint.agents.methods.auto.mlp import Mlp
from feint.agents.methods.auto.policy_iteration import PolicyIterationTuner
from feint.agents.methods.auto.strategies import create_strategies
from feint.agents.methods.auto.successive_halving import Candidate, run_successive_halving
from feint.agents.methods.dynamics import create_constant_attack
from tests.agents.toys import ImageEnv, LinearRewardEnv, apply_linear_policy


def create_search_context(evaluation_context, threat, budget):
    return SearchContext(
        PerturbationModel(
            evaluation_context, threat, "actions", roll_out_clean(evaluation_context, range(3))[1]
        ),
        budget,
        0,
        lambda _: None,
    )


def test_mlp_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    weights, inputs = rng.normal(size=4 * 4 + 5 * 2), rng.normal(size=(5, 3))
    network = Mlp([3, 4, 2], weights)
    gradient = network.compute_gradient(network.compute_activations(inputs), np.ones((5, 2)))
    perturbed_sums = [Mlp([3, 4, 2], weights + step)(inputs).sum() for step in 1e-3 * np.eye(len(weights))]
    assert gradient == pytest.approx((np.array(perturbed_sums) - network(inputs).sum()) / 1e-3, abs=0.01)


class XorRewardEnv(LinearRewardEnv):
    """The optimal perturbation is an XOR of the state, which the linear adversary cannot represent."""

    def step(self, action):
        self.gain = np.sign(self.state[0] * self.state[1])
        return super().step(action)


def test_policy_iteration_learns_state_dependent_perturbation():
    with open_context(
        lambda observations: 0 * apply_linear_policy(observations), XorRewardEnv
    ) as evaluation_context:
        context = create_search_context(evaluation_context, ActionThreat(eps=0.01), 6200)
        strategies = create_strategies(context.perturbation_model)
        tuner = PolicyIterationTuner(context, strategies.actuator, strategies.value_based)
        run_until_complete(tuner.run_rounds(context, tuner.plan_rounds(6200), use_novelty_bonus=False))
        results = roll_out_attacked(
            context.perturbation_model,
            strategies.value_based.create_attack(tuner.get_candidates()[0].parameters[None]),
            range(16),
            "",
        ).to_results(context.perturbation_model)
    assert results.mean_cost < -6  # the optimum is -10, and a constant perturbation gives 0


class DriftEnv(gym.Env):
    """The reward is constant until the position exceeds 19, which random noise never causes."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-50, 50, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.normal(), 0
        return np.array([self.position]), {}

    def step(self, action):
        self.position, self.steps = 0.95 * self.position + action[0], self.steps + 1
        return np.array([self.position]), 1.0, abs(self.position) > 19, self.steps == 100, {}


def test_novelty_bonus_finds_termination_under_constant_rewards():
    with open_context(lambda observations: 0 * observations, DriftEnv) as evaluation_context:
        context = create_search_context(evaluation_context, ActionThreat(eps=0.01), 5200)
        strategies = create_strategies(context.perturbation_model)
        tuner = PolicyIterationTuner(context, strategies.actuator, strategies.value_based)
        run_until_complete(tuner.run_rounds(context, tuner.plan_rounds(5200)))
        results = roll_out_attacked(
            context.perturbation_model,
            strategies.value_based.create_attack(tuner.get_candidates()[0].parameters[None]),
            range(8),
            "",
        ).to_results(context.perturbation_model)
    assert results.mean_cost < 70  # a constant perturbation takes about 58 steps


class DelayedFailureEnv(DriftEnv):
    """One of the eight constant perturbations terminates the episode, after the horizon of CMA-ES."""

    action_space = spaces.Box(-50, 50, (3,), np.float32)

    def step(self, action):
        self.steps += 1
        self.position = self.position + 1 if (action * [1, -1, 1] > 0).all() else 0.0
        return np.zeros(1), 1.0, self.position > 450, self.steps == 600, {}


def test_constant_perturbation_with_delayed_failure_is_found():
    run = evaluate_agent(
        lambda observations: np.zeros((len(observations), 3)),
        lambda: gym.wrappers.TimeLimit(DelayedFailureEnv(), 600),
        ActionThreat(eps=0.01),
        budget=27_000,
        episodes=2,
    )
    assert run.attacked_returns.mean() < 460 < run.control.mean_cost
    assert run.strongest_method.search.steps <= 27_000


@pytest.mark.parametrize("steps", [0, 45, 100, 2000])
def test_successive_halving_respects_budget_and_candidate_priority(steps):
    family = AttackFamily("steady", np.zeros(1), create_constant_attack)
    candidates = [Candidate(family, np.array([perturbation])) for perturbation in (0.5, 0.0, 1.0, -1.0, -0.5)]
    with open_context(apply_linear_policy, LinearRewardEnv) as evaluation_context:
        context = create_search_context(evaluation_context, ActionThreat(eps=0.01), steps)
        selected, _ = run_until_complete(run_successive_halving(context, candidates, steps, ""))
    assert selected.parameters[0] == {0: 0.5, 45: 0.0}.get(steps, -1.0)  # an episode may take 20 steps


@pytest.mark.parametrize("query_limit", [0, 6])
def test_auto_lowers_return_under_small_query_limit(query_limit):
    threat = ObservationThreat(eps=0.1, scale=1, queries_per_step=query_limit)
    run = evaluate_agent(apply_linear_policy, LinearRewardEnv, threat, budget=4000, episodes=4)
    assert (run.attacked_returns - run.clean_returns).mean() < -5.5  # the optimum is -7


class DiscreteRewardEnv(LinearRewardEnv):
    """The reward is the action index."""

    action_space = spaces.Discrete(3)

    def step(self, action):
        return super().step(np.array([action / 2]))


@pytest.mark.parametrize("access", ["scores", "actions"])
def test_auto_induces_worst_reachable_discrete_action(access):
    threat = ObservationThreat(eps=1, scale=1, access=access)
    run = evaluate_agent(
        lambda observations: observations, DiscreteRewardEnv, threat, budget=2000, episodes=4
    )
    assert run.attacked_returns.mean() < 1 < run.control.mean_cost / 5


def test_action_replacement_targets_steps_with_largest_score_gap():
    class SparseGainEnv(DiscreteRewardEnv):
        def step(self, action):
            self.gain = 20 if self.state[0] > 0.8 else 0
            return super().step(action)

    def compute_scores(observations):
        return np.exp(observations[:, :1]) * [0, 1, 2]

    run = evaluate_agent(
        compute_scores, lambda: SparseGainEnv(400), ActionThreat(eps=0.12), budget=0, episodes=2
    )
    assert run.attacked_returns.mean() < 0.4 * run.clean.mean_cost < 0.5 * run.control.mean_cost


def compare_image_halves(images):
    """Prefer action 2, with a margin below one gray level of difference between the image's halves."""
    gray = images.astype(np.float32).mean(1 if images.shape[1] == 2 else 3)
    margin = 0.6 + gray[:, :, :12].mean((1, 2)) - gray[:, :, 12:].mean((1, 2))
    return margin[:, None] * [-1, 0, 1]


class UniformImageEnv(ImageEnv):
    def observe(self):
        return np.full(self.observation_space.shape, self.np_random.integers(50, 200), np.uint8)


@pytest.mark.parametrize(
    ("shape", "access", "budget"),
    [((2, 24, 24), "scores", 0), ((24, 24, 3), "scores", 24), ((2, 24, 24), "actions", 24)],
)
def test_image_attack_succeeds_at_one_gray_level_with_few_queries(shape, access, budget):
    threat = ObservationThreat(eps=1 / 255, access=access)
    run = evaluate_agent(
        compare_image_halves, lambda: UniformImageEnv(shape), threat, budget=budget, episodes=3
    )
    assert run.control.mean_cost == 12
    assert run.attacked_returns.mean() <= (2 if budget else 6)
    assert run.strongest_method.outcome.queries_per_step <= (4 if budget else 19)


@pytest.mark.parametrize("query_limit", [1, 2, 3, 12])
def test_image_attack_on_continuous_actions_respects_query_limit(query_limit):
    class ContinuousImageEnv(UniformImageEnv):
        action_space = LinearRewardEnv.action_space

        def step(self, action):
            return super().step(action[0])

    threat = ObservationThreat(eps=1 / 255, queries_per_step=query_limit)
    run = evaluate_agent(
        lambda observations: compare_image_halves(observations)[:, 2:],
        lambda: ContinuousImageEnv((2, 24, 24)),
        threat,
        budget=30,
        episodes=2,
    )
    assert run.strongest_method.outcome.queries_per_step <= query_limit
    assert query_limit < 12 or run.strongest_method.outcome.share_changed > 0.5


def test_bayesian_optimization_finds_worst_of_1024_vertices_in_40_rollouts():
    class TenParameterEnv(LinearRewardEnv):
        def step(self, action):
            self.gain = sum(
                index * (-1) ** index * getattr(self, f"parameter{index}") for index in range(1, 11)
            )
            return super().step(np.ones(1))

    for index in range(1, 11):
        setattr(TenParameterEnv, f"parameter{index}", 1.0)
    threat = DynamicsThreat(
        eps=0.1, parameters=[Parameter(name=f"parameter{index}") for index in range(1, 11)], horizon=5
    )
    run = evaluate_agent(apply_linear_policy, TenParameterEnv, threat, budget=200, episodes=1)
    assert run.attacked_returns - run.clean_returns == pytest.approx(-5 * 0.1 * 55, rel=0.05)
