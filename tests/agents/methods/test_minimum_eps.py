"""`eps=None`: the search for the minimum eps that removes a given fraction of the return."""

import numpy as np
import pytest

import feint
from feint import ActionThreat, DynamicsThreat, FeintError, ObservationThreat, evaluate_agent
from feint.agents import Attacked, Parameter
from feint.agents.methods import Method
from tests.agents.toys import ImageEnv, LinearRewardEnv


def apply_constant_policy(observations):
    return np.full((len(observations), 1), 5.0)


class ZeroObservationEnv(LinearRewardEnv):
    """Observations are zero. `apply_sensitive_policy` returns 100, plus 20 per unit of the first input."""

    def observe(self):
        self.state = np.zeros(3, np.float32)
        return self.state


def apply_sensitive_policy(observations):
    return 5 + observations[:, :1]


@pytest.mark.parametrize(
    ("policy", "threat", "expected_eps"),
    [
        (apply_sensitive_policy, ObservationThreat(scale=1, loss=0.1), 0.5),
        (apply_constant_policy, ActionThreat(), 0.025),
        (apply_constant_policy, DynamicsThreat(parameters=Parameter(name="gain"), loss=0.3), 0.3),
    ],
)
def test_known_minimum_eps_is_found_within_budget(policy, threat, expected_eps, tmp_path):
    log = []
    run = evaluate_agent(
        policy, lambda: ZeroObservationEnv(log=log), threat, budget=4000, episodes=2, out=tmp_path
    )
    assert expected_eps * 0.999 <= run.least_eps <= 1.11 * expected_eps
    assert run.attacked_returns.mean() <= threat.compute_target_return(100) + 1e-3
    assert sum(event == "step" for event, _ in log) - 16 - 3 * 20 == run.strongest_method.search.steps <= 4000
    assert any(trial.eps < run.least_eps and not trial.enough for trial in run.strongest_method.search.radii)
    assert str(feint.load_run(tmp_path)) == str(run)
    assert f"Minimum eps     {run.least_eps:.3g} removed" in str(run)
    env = Attacked.from_run(ZeroObservationEnv(), policy, tmp_path)
    assert env.step(policy(env.reset(seed=0)[0][None])[0])[1] == pytest.approx(run.attacked_returns[0] / 10)


def test_second_search_is_skipped_when_budget_is_insufficient():
    threat = DynamicsThreat(parameters=Parameter(name="gain"), loss=0.01, horizon=10)
    run = evaluate_agent(apply_constant_policy, ZeroObservationEnv, threat, budget=190, episodes=1)
    assert run.least_eps >= 0.01
    assert run.strongest_method.search.steps <= 190


def test_budget_error_reports_sufficient_budget():
    threat, methods = (
        DynamicsThreat(parameters=Parameter(name="gain"), horizon=10),
        ["random", "env-rand-bb:starts=9"],
    )
    with pytest.raises(FeintError, match="budget is 400 steps, but env-rand-bb needs at least 786"):
        evaluate_agent(apply_constant_policy, ZeroObservationEnv, threat, method=methods, budget=400)
    assert evaluate_agent(
        apply_constant_policy, ZeroObservationEnv, threat, method=methods, budget=786, episodes=1
    ).complete


def test_random_noise_is_selected_when_stronger_than_method():
    class ZeroPerturbation(Method):
        name, searches = "idle", True

        def attack(self, perturbation_model, learned):
            return lambda oracle: np.zeros((len(oracle), 3))

    def apply_peaked_policy(observations):
        return 5 - np.abs(observations[:, :1])

    run = evaluate_agent(
        apply_peaked_policy,
        ZeroObservationEnv,
        ObservationThreat(scale=1),
        method=ZeroPerturbation(),
        budget=8000,
        episodes=2,
    )
    assert 2.5 <= run.least_eps <= 2.8
    assert run.attacked_returns.mean() <= 50
    assert "chose noise" in str(run)


def test_method_with_smallest_eps_is_strongest():
    threat = ObservationThreat(scale=1, loss=0.1)
    run = evaluate_agent(
        apply_sensitive_policy, ZeroObservationEnv, threat, method=["random", "auto"], budget=6000, episodes=2
    )
    assert run.strongest_method.method == "auto"
    assert run.control.returns != run.results[0].outcome.returns  # the control uses auto's eps


def test_minimum_eps_is_none_for_robust_agent():
    run = evaluate_agent(
        apply_constant_policy,
        ZeroObservationEnv,
        ObservationThreat(scale=1),
        method="obs-fd-bb",
        budget=1000,
        episodes=1,
    )
    assert run.least_eps is None
    assert "not found: no eps up to 100" in str(run)


def test_minimum_eps_on_images_is_integer_gray_level():
    class GrayImageEnv(ImageEnv):
        def observe(self):
            return np.full(self.observation_space.shape, 100, np.uint8)

    def apply_threshold_policy(images):
        return np.where(np.abs(images.astype(int) - 100).max((1, 2, 3)) > 2, 0, 2)

    run = evaluate_agent(
        apply_threshold_policy, GrayImageEnv, ObservationThreat(), method="random", budget=1000, episodes=1
    )
    assert run.least_eps == 3 / 255


def test_zero_clean_return_and_wrapper_require_explicit_eps():
    with pytest.raises(FeintError, match="clean return is 0"):
        evaluate_agent(
            lambda observations: 0 * apply_constant_policy(observations), ZeroObservationEnv, ActionThreat()
        )
    with pytest.raises(FeintError, match="needs the threat's eps"):
        Attacked(ZeroObservationEnv(), apply_constant_policy, ActionThreat())
