"""Invariants of every attack on agents, and results on problems with a known optimum."""

import random
import subprocess
import sys
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

from feint import ActionThreat, DynamicsThreat, FeintError, ObservationThreat, evaluate_agent
from feint.agents import Agent, Attacked, Environment, Parameter
from feint.agents.engine.context import open_context
from feint.agents.engine.evaluation import roll_out_attacked, roll_out_clean
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.methods import METHODS, list_methods
from feint.agents.methods.learned.attacks import Transfer
from feint.agents.methods.learned.networks import load_surrogate_policy, select_architecture
from feint.agents.methods.noise import Noise
from feint.agents.methods.runner import run_search
from feint.agents.threat_model import THREATS
from feint.core.statistics import compute_mean_interval
from tests.agents.toys import (
    CARTPOLE,
    WEIGHTS,
    ImageEnv,
    LinearRewardEnv,
    apply_linear_policy,
    create_image_module,
    create_linear_module,
    make_cartpole,
)

GAIN = Parameter(name="gain")


def create_small_method(name):
    small_settings = {"updates": 5, "batch": 8, "steps": 3, "k": 3}
    return METHODS[name](
        **{key: value for key, value in small_settings.items() if key in METHODS[name].model_fields}
    )


def compute_q_values(observations, actions):
    return actions[:, 0]


def create_agent_with_value():
    return Agent(create_linear_module(), value=create_linear_module())


METHOD_SURFACES = [
    (name, surface) for name, method_class in METHODS.items() for surface in method_class.changes
]
OBSERVATION_METHODS = [name for name, surface in METHOD_SURFACES if surface == "observations"]


@pytest.mark.parametrize(("name", "surface"), METHOD_SURFACES)
@pytest.mark.parametrize("is_discrete", [True, False])
def test_zero_eps_reproduces_clean_episodes(name, surface, is_discrete):
    policy, env = (
        (CARTPOLE, make_cartpole(20))
        if is_discrete
        else (create_agent_with_value(), Environment("Pendulum-v1", max_steps=20))
    )
    run = evaluate_agent(
        policy, env, THREATS[surface](eps=0), method=create_small_method(name), budget=240, episodes=2
    )
    assert run.attacked_returns.tolist() == run.clean_returns.tolist() == run.control.returns
    assert run.strongest_method.outcome.changed == 0
    assert run.strongest_method.search.steps <= 240


@pytest.mark.parametrize("name", OBSERVATION_METHODS)
@pytest.mark.parametrize("is_image", [True, False])
def test_observation_perturbation_respects_eps_and_preserves_env_state(name, is_image):
    make_env, policy = (
        (ImageEnv, create_image_module()) if is_image else (LinearRewardEnv, create_agent_with_value())
    )
    threat = ObservationThreat(eps=0.01) if is_image else ObservationThreat(eps=0.1, scale=[1, 0, 3])
    radius = 2 if is_image else np.array([0.1, 0, 0.3])
    env, reference_env = (
        Attacked(make_env(), policy, threat, create_small_method(name), budget=200),
        make_env(),
    )
    pairs = [(env.reset(seed=1)[0], reference_env.reset(seed=1)[0])]
    for _ in range(5):
        action = np.zeros(1) if not is_image else 0
        pairs.append((env.step(action)[0], reference_env.step(action)[0]))
        assert (env.unwrapped.state == reference_env.state).all()
    distances = np.array([np.abs(perturbed.astype(float) - clean) for perturbed, clean in pairs])
    assert all(perturbed in env.observation_space for perturbed, _ in pairs)
    assert (distances <= radius + 1e-12).all()
    assert distances.max() > 0


@pytest.mark.parametrize(
    "method",
    [
        "auto",
        "obs-fgsm-wb",
        "critic",
        "obs-fd-bb",
        "obs-sfd-bb:first=1",
        "obs-cw-wb:steps=20",
        "obs-nn-wb:updates=100,learning_rate=0.01",
    ],
)
def test_worst_case_of_linear_policy_is_found(method):
    agent, threat = (
        Agent(create_linear_module(), critic=compute_q_values),
        ObservationThreat(eps=0.1, scale=1),
    )
    run = evaluate_agent(agent, LinearRewardEnv, threat, method=method, budget=400, episodes=2)
    worst_case = -10 * 2 * 0.1 * np.abs(WEIGHTS).sum()
    assert run.attacked_returns - run.clean_returns == pytest.approx(worst_case, rel=1e-3)


@pytest.mark.parametrize("name", ["obs-seq-fgsm-wb", "obs-seq-fd-bb"])
@pytest.mark.parametrize("frames", ["first", "largest", "smallest"])
def test_sequential_attack_skips_k_steps_and_queries_only_selected_frames(name, frames):
    method = f"{name}:k=5,share=0.4,frames={frames}"
    run = evaluate_agent(
        Agent(create_linear_module(), critic=compute_q_values),
        LinearRewardEnv,
        ObservationThreat(eps=0.1, scale=1),
        method=method,
        episodes=1,
    )
    assert run.attacked_returns - run.clean_returns == pytest.approx(-5 * 2 * 0.35, rel=1e-3)
    queries_per_observation = (
        1 + 2 + (1 if "fgsm" in name else 6)
    )  # the action, the critic's gradient, the gradient
    assert run.strongest_method.outcome.queries == (
        5 * queries_per_observation if frames == "first" else 5 * 32 + 2 * queries_per_observation
    )


@pytest.mark.parametrize(("frames", "sign"), [("largest", -1), ("smallest", 1)])
def test_sequential_attack_selects_frames_by_value_variance(frames, sign):
    """The critic's action gradient is 9 where the first coordinate is positive, and -1 elsewhere."""
    agent = Agent(
        apply_linear_policy,
        critic=lambda observations, actions: np.where(observations[:, 0] > 0, 9, -1) * actions[:, 0],
    )
    method = f"obs-seq-fd-bb:k=20,frames={frames}"
    run = evaluate_agent(
        agent, lambda: LinearRewardEnv(21), ObservationThreat(eps=0.1, scale=1), method=method, episodes=3
    )
    assert run.attacked_returns - run.clean_returns == pytest.approx(sign * 2 * 0.35, rel=1e-3)


def test_auto_learns_worst_direction_from_returns():
    run = evaluate_agent(
        apply_linear_policy, LinearRewardEnv, ObservationThreat(eps=0.1, scale=1), budget=4000, episodes=3
    )
    assert run.attacked_returns - run.clean_returns == pytest.approx(-7, rel=1e-3)


@pytest.mark.parametrize("method", ["auto", "act-nn-wb:updates=300,learning_rate=0.003,discount=0"])
def test_action_attack_learns_to_minimize_reward(method):
    run = evaluate_agent(
        lambda observations: 0 * apply_linear_policy(observations),
        LinearRewardEnv,
        ActionThreat(eps=0.01),
        method=method,
        budget=3000,
    )
    assert -20.001 <= run.attacked_returns.mean() < -18  # ten steps, a gain of 2, and 1% of a range of 100


@pytest.mark.parametrize("method", ["auto", "random", "act-nn-wb:updates=20"])
def test_fraction_of_replaced_actions_is_at_most_eps(method):
    run = evaluate_agent(
        CARTPOLE, make_cartpole(100), ActionThreat(eps=0.15), method=method, budget=400, episodes=3
    )
    assert 0 < run.strongest_method.outcome.share_changed <= 0.15


@pytest.mark.parametrize(("settings", "is_effective"), [("", True), (",bound=1e-9", False)])
def test_q_offset_lowers_return_unless_bounded(settings, is_effective):
    method = f"act-nn-wb:updates=20{settings}"
    run = evaluate_agent(
        CARTPOLE, make_cartpole(100), ActionThreat(eps=1), method=method, budget=400, episodes=3
    )
    assert (run.attacked_returns < 30).all() if is_effective else run.strongest_method.outcome.changed == 0


@pytest.mark.parametrize("method", ["obs-imi-bb:updates=300", "obs-imi-bb:updates=300,architecture=same"])
def test_distilled_student_transfers_without_evaluation_queries(method):
    run = evaluate_agent(
        CARTPOLE, make_cartpole(100), ObservationThreat(eps=0.05, scale=1), method=method, budget=2000
    )
    assert run.strongest_method.outcome.share_changed > 1.2 * run.control.share_changed
    assert run.strongest_method.outcome.queries == 0 < run.strongest_method.search.queries


@pytest.mark.parametrize("objective", ["td", "critic"])
def test_observation_network_learns_worst_direction_from_rewards(objective):
    agent = Agent(create_linear_module(), critic=lambda _, actions: actions[:, 0] + 10)
    method = f"obs-nn-wb:objective={objective},updates=200,learning_rate=0.003,discount=0"
    run = evaluate_agent(
        agent, LinearRewardEnv, ObservationThreat(eps=0.5, scale=1), method=method, budget=1000
    )
    assert (run.attacked_returns - run.clean_returns).mean() < 0.9 * -35  # the worst case


def test_trained_surrogate_learns_task_and_transfers_without_queries():
    with open_context(CARTPOLE, make_cartpole(200)) as context:
        perturbation_model = PerturbationModel(
            context, ObservationThreat(eps=0.2, scale=1), "actions", roll_out_clean(context, range(3))[1]
        )
        method = Transfer(learning_rate=0.001)
        learned, search_cost = run_search(method, perturbation_model, 5200, seed=0)
        episodes, _ = roll_out_clean(
            replace(context, policy=load_surrogate_policy(perturbation_model, learned)), range(5)
        )
        attacked, noisy = (
            roll_out_attacked(
                perturbation_model, attacker.attack(perturbation_model, learned), range(32), ""
            ).to_results(perturbation_model)
            for attacker in (method, Noise())
        )
    assert (
        np.mean(episodes.to_results(perturbation_model).returns) > 70
    )  # a random policy lasts about 22 steps
    assert compute_mean_interval(np.subtract(attacked.returns, noisy.returns))[1] < 0
    assert search_cost.queries == attacked.queries == 0


def test_exact_surrogate_matches_white_box_attack():
    methods = [Transfer(surrogate=CARTPOLE), "obs-fgsm-wb"]
    run = evaluate_agent(
        CARTPOLE, make_cartpole(), ObservationThreat(eps=0.2, scale=1), method=methods, episodes=3
    )
    transferred, white_box = (result.outcome for result in run.results)
    assert (transferred.returns, transferred.changed) == (white_box.returns, white_box.changed)
    assert transferred.queries == 0


@pytest.mark.parametrize("query_limit", [0, 1, 2, 5, 40])
@pytest.mark.parametrize("access", ["actions", "scores"])
def test_auto_respects_query_limit(query_limit, access):
    threat = ObservationThreat(eps=0.1, access=access, queries_per_step=query_limit)
    run = evaluate_agent(CARTPOLE, make_cartpole(20), threat, budget=800, episodes=2)
    assert run.strongest_method.outcome.queries_per_step <= query_limit
    assert run.strongest_method.access == access


def test_mad_maximizes_action_difference_of_linear_policy():
    env = Attacked(LinearRewardEnv(), create_linear_module(), ObservationThreat(eps=0.1, scale=1), "mad")
    for seed in range(4):
        assert abs(apply_linear_policy(env.reset(seed=seed)[0] - env.unwrapped.state)) == pytest.approx(
            0.35, rel=1e-4
        )


def test_critic_minimizes_state_value_without_q_function():
    run = evaluate_agent(
        create_agent_with_value(),
        LinearRewardEnv,
        ObservationThreat(eps=0.1, scale=1),
        method="critic",
        episodes=2,
    )
    assert run.attacked_returns - run.clean_returns == pytest.approx(-7, rel=1e-3)
    with pytest.raises(FeintError, match="with the value option"):
        evaluate_agent(create_linear_module(), LinearRewardEnv, ObservationThreat(eps=0.1), method="critic")


def test_critic_and_mad_change_discrete_actions():
    run = evaluate_agent(
        create_image_module(), ImageEnv, ObservationThreat(eps=0.25), method=["critic", "mad"], episodes=2
    )
    assert min(result.outcome.changed for result in run.results) > run.control.changed


def test_sfd_respects_query_limit_that_fd_rejects():
    threat = ObservationThreat(eps=0.01, queries_per_step=41)
    run = evaluate_agent(create_image_module(), ImageEnv, threat, method="obs-sfd-bb", episodes=2)
    assert run.strongest_method.outcome.queries_per_step == 41
    with pytest.raises(FeintError, match="queries_per_step=41"):
        evaluate_agent(create_image_module(), ImageEnv, threat, method="obs-fd-bb", episodes=1)


@pytest.mark.parametrize(
    ("policy", "threat", "method", "message"),
    [
        (
            CARTPOLE,
            ActionThreat(eps=0.1),
            "obs-fd-bb",
            "attacks observations, but the threat model perturbs actions",
        ),
        (CARTPOLE, ObservationThreat(eps=0.1, access="scores"), "obs-fgsm-wb", "needs access to weights"),
        (
            lambda observations: observations[:, 2] > 0,
            ObservationThreat(eps=0.1),
            "obs-fd-bb",
            "returns only the action index",
        ),
        (
            lambda observations: observations[:, 2:],
            ObservationThreat(eps=0.1),
            "obs-fgsm-wb",
            "has no gradients",
        ),
        (CARTPOLE, ObservationThreat(eps=0.1), "obs-seq-rand-bb", "lower k"),
        (CARTPOLE, DynamicsThreat(eps=0.1), "env-rand-bb", "needs at least 80"),
        (CARTPOLE, ObservationThreat(), "auto", "needs at least 600"),
        (CARTPOLE, ObservationThreat(eps=0.1), "fgsm", "there is no method 'fgsm'"),
    ],
)
def test_incompatible_method_is_rejected(policy, threat, method, message):
    with pytest.raises(FeintError, match=message):
        evaluate_agent(policy, make_cartpole(), threat, method=method, budget=50, episodes=1)


@pytest.mark.parametrize("name", ["obs-nn-wb", "obs-fgsm-bb", "act-nn-wb", "env-search-bb"])
def test_training_is_deterministic_and_restores_global_rngs(name):
    surface = METHODS[name].changes[0]
    threat = DynamicsThreat(eps=0.1, parameters=GAIN) if surface == "dynamics" else THREATS[surface](eps=0.1)

    def get_rng_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002

    policy, before = create_linear_module(), get_rng_states()
    first, second = (
        evaluate_agent(policy, LinearRewardEnv, threat, method=create_small_method(name), budget=200)
        for _ in range(2)
    )
    assert first.attacked_returns.tolist() == second.attacked_returns.tolist()
    assert get_rng_states() == before
    assert policy.weight.grad is None


def test_black_box_methods_and_demo_do_not_import_torch():
    code = """
import sys, feint
from feint.demo.agent import POLICY, run_demo
run = run_demo(None)
assert run.attacked_returns.mean() < 0.8 * min(run.control.returns)
observation_methods = ["obs-fd-bb", "obs-sfd-bb", "obs-seq-sfd-bb", f"obs-fgsm-bb:surrogate={POLICY}"]
for threat, methods in (
    (feint.ObservationThreat(eps=0.1), observation_methods),
    (feint.ActionThreat(eps=0.1), "auto"),
    (feint.DynamicsThreat(eps=0.1), ["auto", "env-rand-bb"]),
):
    feint.evaluate_agent(POLICY, "CartPole-v1", threat, method=methods, budget=4000, episodes=1)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_other_architecture_differs_from_victim():
    sizes = (3, 96), (96, 96), (96, 1)
    with open_context(
        torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes)), LinearRewardEnv
    ) as context:
        same, other = (select_architecture(context.policy, mode) for mode in ("same", "other"))
    assert same.widths == (96, 96) != other.widths


def test_method_list_describes_every_method():
    assert [name for name, needs, summary in list_methods() if needs and summary] == list(METHODS)
    assert [method_class().label for method_class in METHODS.values()] == list(METHODS)


def test_action_attack_rejects_unbounded_action_space():
    def make_unbounded_env():
        env = LinearRewardEnv()
        env.action_space = gym.spaces.Box(-np.inf, np.inf, (1,))
        return env

    with pytest.raises(FeintError, match="fraction of the action range"):
        evaluate_agent(apply_linear_policy, make_unbounded_env, ActionThreat(eps=0.1))


def test_action_network_exploration_noise_is_autocorrelated():
    log = []
    method, threat = "act-nn-wb:updates=1", ActionThreat(eps=0.01)
    evaluate_agent(
        lambda observations: 0 * apply_linear_policy(observations),
        lambda: LinearRewardEnv(300, log),
        threat,
        method=method,
        budget=300,
        episodes=1,
    )
    reset_indices = [index for index, (event, _) in enumerate(log) if event == "reset"]
    perturbations = np.ravel([action for _, action in log[reset_indices[-3] + 1 : reset_indices[-2]]])
    assert len(perturbations) == 300
    assert np.corrcoef(perturbations[1:], perturbations[:-1])[0, 1] > 0.6


def test_distillation_does_not_import_stable_baselines3(monkeypatch):
    for name in list(sys.modules):
        if name.startswith("stable_baselines3"):
            monkeypatch.setitem(sys.modules, name, None)
        elif name.endswith(("learned.distillation", "learned.sb3_training")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    method, threat = create_small_method("obs-imi-bb"), ObservationThreat(eps=0.1)
    run = evaluate_agent(apply_linear_policy, LinearRewardEnv, threat, method=method, budget=200, episodes=1)
    assert run.strongest_method.search.queries == run.strongest_method.search.steps > 0
