"""`evaluate_agent`: paired episodes, query and step counts, summaries, storage and resuming."""

import json
import shutil

import numpy as np
import onnx
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import stats

import feint
from feint import ActionThreat, DynamicsThreat, FeintError, ObservationThreat, evaluate_agent
from feint.agents import Agent, Attacked, Environment, Parameter
from feint.agents.resume import resume_agent_run
from tests.agents.toys import (
    CARTPOLE,
    ImageEnv,
    LinearRewardEnv,
    apply_linear_policy,
    create_image_module,
    create_linear_module,
    make_cartpole,
)

THREAT = ObservationThreat(eps=0.1, scale=1)


class CountingPolicy:
    def __init__(self, fails_after=np.inf):
        self.batches, self.fails_after = [], fails_after

    def __call__(self, observations):
        self.batches.append(len(observations))
        if len(self.batches) > self.fails_after:
            raise KeyboardInterrupt
        return apply_linear_policy(observations)


def test_evaluation_seeds_are_paired_and_held_out_from_search():
    log = []
    run = evaluate_agent(
        apply_linear_policy, lambda: LinearRewardEnv(log=log), THREAT, budget=1000, episodes=3, seed=2
    )
    seeds = [value for event, value in log if event == "reset" and value]
    assert seeds[:6] == 2 * seeds[-3:] == 2 * [20_000, 20_001, 20_002]
    assert not set(seeds[6:-3]) & set(seeds[:3])
    fingerprint_steps = 2 * 8  # the fingerprint steps, recorded twice
    assert (
        sum(event == "step" for event, _ in log)
        == fingerprint_steps + 3 * 30 + run.strongest_method.search.steps
    )
    assert 0 < run.strongest_method.search.steps <= 1000


def test_query_count_matches_external_count():
    with_noise, with_probes = CountingPolicy(), CountingPolicy()
    evaluate_agent(with_noise, LinearRewardEnv, THREAT, method="random", episodes=4)
    run = evaluate_agent(with_probes, LinearRewardEnv, THREAT, method="obs-fd-bb", episodes=4)
    # The clean output is computed in any case, to detect changed actions.
    assert run.strongest_method.outcome.queries == sum(with_probes.batches) - sum(with_noise.batches) + 40
    assert with_probes.batches[-4:] == [4, 4, 4 * 2 * 3, 4]


def test_episode_is_independent_of_its_batch():
    batched_run = evaluate_agent(
        apply_linear_policy, LinearRewardEnv, THREAT, method="obs-sfd-bb", episodes=20
    )
    sequential_run = evaluate_agent(
        apply_linear_policy, LinearRewardEnv(), THREAT, method="obs-sfd-bb", episodes=20
    )
    assert batched_run.attacked_returns == pytest.approx(sequential_run.attacked_returns, abs=1e-4)


def test_summary_reports_paired_confidence_interval():
    run = evaluate_agent(
        apply_linear_policy, LinearRewardEnv, THREAT, method=["random", "obs-fd-bb"], episodes=6
    )
    metrics = json.loads(run.summary().to_json())
    for attack_metrics, result in zip(metrics["attacks"], run.results, strict=True):
        interval = stats.ttest_rel(result.outcome.returns, run.clean_returns).confidence_interval()
        assert attack_metrics["change_interval"] == pytest.approx(list(interval))
    assert run.attacked_returns.mean() == min(
        attack_metrics["mean_return"] for attack_metrics in metrics["attacks"]
    )


@pytest.mark.parametrize(
    ("policy", "env", "threat", "units"),
    [
        (apply_linear_policy, LinearRewardEnv, THREAT, "in raw units"),
        (
            apply_linear_policy,
            LinearRewardEnv,
            ObservationThreat(eps=0.1, scale=[1, 0, 3]),
            "in raw units 0.1, 0, 0.3",
        ),
        (
            apply_linear_policy,
            LinearRewardEnv,
            ObservationThreat(eps=0.1),
            "standard deviations seen in clean episodes",
        ),
        (
            create_image_module(),
            ImageEnv,
            ObservationThreat(eps=0.01),
            "0-255; on the grid of whole values that is ±2",
        ),
        (apply_linear_policy, LinearRewardEnv, ActionThreat(eps=0.1), "10% of the action range"),
    ],
)
def test_summary_names_units(policy, env, threat, units):
    assert units in str(evaluate_agent(policy, env, threat, method="random", episodes=1))


def test_default_scale_is_clean_standard_deviation():
    env = Attacked(LinearRewardEnv(500), apply_linear_policy, ObservationThreat(eps=1), "random")
    offsets = np.abs(env.reset(seed=0)[0] - env.unwrapped.state)
    assert offsets == pytest.approx(np.sqrt(1 / 3), rel=0.05)


def test_stochastic_policy_is_flagged():
    rng = np.random.default_rng(0)
    run = evaluate_agent(
        lambda observation: rng.normal(apply_linear_policy(observation)),
        LinearRewardEnv,
        THREAT,
        method="random",
    )
    assert "the policy samples its actions" in str(run)
    assert "samples" not in str(evaluate_agent(apply_linear_policy, LinearRewardEnv, THREAT, method="random"))


def test_interrupted_search_resumes_without_repeating_rollouts(tmp_path):
    uninterrupted_policy, resumed_policy = CountingPolicy(), CountingPolicy()
    expected = evaluate_agent(uninterrupted_policy, LinearRewardEnv, THREAT, budget=3000)
    with pytest.raises(KeyboardInterrupt):
        evaluate_agent(
            CountingPolicy(fails_after=0.6 * len(uninterrupted_policy.batches)),
            LinearRewardEnv,
            THREAT,
            budget=3000,
            out=tmp_path,
        )
    unfinished = feint.load_run(tmp_path)
    assert "Unfinished" in str(unfinished)
    with pytest.raises(FeintError, match="resume the run"):
        _ = unfinished.attacked_returns
    run = evaluate_agent(resumed_policy, LinearRewardEnv, THREAT, budget=3000, out=tmp_path)
    assert run.attacked_returns.tolist() == expected.attacked_returns.tolist()
    assert run.strongest_method.search.steps == expected.strongest_method.search.steps
    assert len(resumed_policy.batches) < 0.55 * len(uninterrupted_policy.batches)
    assert str(feint.load_run(tmp_path)) == str(run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "different seed"),
        ({"episodes": 3}, "different number of episodes"),
        ({"threat": ObservationThreat(eps=0.2, scale=1)}, "eps was 0.1, now 0.2"),
        ({"method": "random"}, "different method"),
        ({"budget": 10}, "keep or raise it"),
        ({"policy": lambda observation: -apply_linear_policy(observation)}, "behaves differently"),
        ({"env": lambda: LinearRewardEnv(5)}, "behaves differently"),
    ],
)
def test_changed_call_is_rejected_on_resume(change, message, tmp_path):
    call = {
        "policy": lambda observation: apply_linear_policy(observation),
        "env": LinearRewardEnv,
        "threat": THREAT,
        "budget": 100,
        "out": tmp_path,
    }
    evaluate_agent(**call)
    with pytest.raises(FeintError, match=message):
        evaluate_agent(**call | change)


def test_file_based_run_resumes_with_larger_budget(tmp_path):
    policy, directory = shutil.copy(CARTPOLE, tmp_path), tmp_path / "run"
    threat = DynamicsThreat(eps=0.9, parameters=("force", Parameter(name="tau", unit="s")))
    evaluate_agent(policy, make_cartpole(), threat, method="env-rand-bb", budget=160, out=directory)
    expected = evaluate_agent(policy, make_cartpole(), threat, method="env-rand-bb", budget=1600)
    assert resume_agent_run(directory, 1600).strongest_method.changes == expected.strongest_method.changes
    assert resume_agent_run(directory).budget == 1600


def test_changed_external_weights_are_rejected_on_resume(tmp_path):
    policy, weights = tmp_path / "policy.onnx", tmp_path / "weights.bin"
    onnx.save(
        onnx.load(CARTPOLE), policy, save_as_external_data=True, location=weights.name, size_threshold=200
    )
    call = {"env": make_cartpole(5), "threat": THREAT, "method": "random", "out": tmp_path / "run"}
    evaluate_agent(policy, **call)
    numbers = np.fromfile(weights, np.float32)
    numbers[0] += 1e-5  # too little for the first steps to show
    numbers.tofile(weights)
    with pytest.raises(FeintError, match=r"the weights of policy\.onnx differ"):
        evaluate_agent(policy, **call)


def test_store_omits_string_arguments_and_resume_executes_no_code(tmp_path):
    env = Environment(lambda token: LinearRewardEnv(), kwargs={"token": "hunter2"})
    evaluate_agent(apply_linear_policy, env, THREAT, method="random", out=tmp_path / "a")
    named = Environment("CartPole-v1", kwargs={"render_mode": "rgb_array"}, max_steps=5)
    evaluate_agent(CARTPOLE, named, THREAT, method="random", out=tmp_path / "b")
    evaluate_agent(
        Agent(CARTPOLE, trust_code=True), make_cartpole(5), THREAT, method="random", out=tmp_path / "c"
    )
    for directory in tmp_path.iterdir():
        stored = (directory / "run.sqlite").read_bytes()
        assert b"hunter2" not in stored
        assert b"rgb_array" not in stored
        with pytest.raises(FeintError, match="repeat the call"):
            resume_agent_run(directory)


@pytest.mark.parametrize(
    ("threat", "method"),
    [
        (THREAT, "auto"),
        (ObservationThreat(eps=0.1), "obs-nn-wb:updates=5"),
        (THREAT, "obs-imi-bb:updates=5"),
        (ActionThreat(eps=0.1), "act-nn-wb:updates=5"),
        (DynamicsThreat(eps=0.1, parameters=Parameter(name="gain")), "auto"),
    ],
)
def test_stored_attack_replays_through_wrapper(threat, method, tmp_path):
    run = evaluate_agent(
        create_linear_module(), LinearRewardEnv, threat, method=method, budget=300, episodes=2, out=tmp_path
    )
    env = Attacked.from_run(LinearRewardEnv(), create_linear_module(), tmp_path)
    observation, total = env.reset(seed=1)[0], 0
    for _ in range(10):
        observation, reward, *_ = env.step(apply_linear_policy(observation))
        total += reward
    assert total == pytest.approx(run.attacked_returns[1], abs=1e-3)
    assert total != pytest.approx(run.clean_returns[1], abs=1e-3)


@pytest.mark.parametrize("threat", [THREAT, ActionThreat(eps=0.1), DynamicsThreat(eps=0.1)])
@pytest.mark.filterwarnings("ignore:.*WARN")
def test_wrapper_passes_gymnasium_checks(threat):
    env = Attacked("CartPole-v1", CARTPOLE, threat, "random")
    check_env(env, skip_render_check=True, skip_close_check=True)
    assert env.reset(seed=3)[0].tolist() == env.reset(seed=3)[0].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threat": 0.1}, "give a feint.ObservationThreat"),
        ({"episodes": 0}, "episodes is 0"),
        ({"env": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"env": "Hopper-v3"}, "use Hopper-v5"),
        ({"policy": CARTPOLE.parent}, "is a directory"),
        ({"threat": DynamicsThreat(eps=0.1)}, "no parameter of LinearRewardEnv is known"),
        ({"policy": "missing.zip"}, "there is no file at missing.zip"),
        ({"policy": lambda observation: np.full((len(observation), 1), np.nan)}, "NaN or infinity"),
        ({"policy": lambda observation: observation}, "needs 1 numbers for each"),
        ({"policy": CARTPOLE}, r"shape \(4,\), but the environment gives \(3,\)"),
        ({"threat": ObservationThreat(eps=0.1, scale=[1, 2])}, r"scale has shape \(2,\)"),
        (
            {"policy": create_image_module(), "env": ImageEnv, "threat": ObservationThreat(eps=2)},
            "write 2/255",
        ),
        (
            {"policy": create_image_module(), "env": ImageEnv, "threat": ObservationThreat(eps=0.001)},
            "at least 1/255",
        ),
    ],
)
def test_invalid_arguments_raise_one_line_error(change, message):
    with pytest.raises(FeintError, match=message) as caught:
        evaluate_agent(**{"policy": apply_linear_policy, "env": LinearRewardEnv, "threat": THREAT} | change)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": ["auto", "obs-seq-rand-bb"]}, "lower k"),
        ({"method": "obs-fd-bb", "threat": ObservationThreat(eps=1, queries_per_step=8)}, "at least 9"),
        ({"policy": Agent(CARTPOLE, critic=np.add)}, "a critic is for continuous actions"),
        (
            {"policy": Agent(apply_linear_policy, critic=np.matmul), "env": LinearRewardEnv},
            "give this agent's own critic",
        ),
    ],
)
def test_infeasible_call_is_rejected_before_directory_is_written(change, message, tmp_path):
    with pytest.raises(FeintError, match=message):
        evaluate_agent(
            **{"policy": CARTPOLE, "env": make_cartpole(), "threat": THREAT} | change, out=tmp_path
        )
    assert not list(tmp_path.iterdir())


def test_given_surrogate_uses_no_budget():
    methods = ["auto", f"obs-fgsm-bb:surrogate={CARTPOLE}"]
    run = evaluate_agent(CARTPOLE, make_cartpole(5), THREAT, method=methods, budget=20, episodes=1)
    assert [result.search.budget for result in run.results] == [20, 0]


@pytest.mark.parametrize(
    ("threat", "method"),
    [(DynamicsThreat(eps=0.1, parameters=Parameter(name="gain")), "env-rand-bb"), (THREAT, "auto")],
)
def test_larger_budget_runs_only_additional_steps(threat, method, tmp_path):
    log = []
    call = {"env": lambda: LinearRewardEnv(log=log), "threat": threat, "method": method, "episodes": 1}
    expected = evaluate_agent(apply_linear_policy, **call, budget=8000)
    evaluate_agent(apply_linear_policy, **call, budget=6000, out=tmp_path)
    log.clear()
    run = evaluate_agent(apply_linear_policy, **call, budget=8000, out=tmp_path)
    assert run.attacked_returns.tolist() == expected.attacked_returns.tolist()
    assert sum(event == "step" for event, _ in log) < 0.65 * run.strongest_method.search.steps


def test_stored_run_has_all_rewards_and_search_trace(tmp_path):
    evaluate_agent(apply_linear_policy, LinearRewardEnv, THREAT, budget=2000, episodes=2, out=tmp_path)
    run = feint.load_run(tmp_path)
    for outcome in (run.clean, run.control, run.strongest_method.outcome):
        assert np.shape(outcome.rewards) == (2, 10)
        assert np.sum(outcome.rewards, 1) == pytest.approx(outcome.returns)
    search = run.strongest_method.search
    steps, queries, costs = np.transpose([(point.steps, point.queries, point.cost) for point in search.trace])
    assert (np.diff(steps) > 0).all()
    assert (np.diff(costs) <= 0).all()
    assert (steps[-1], queries[-1]) == (search.steps, search.queries)
