"""Bisection for the minimum eps at which a method removes a given fraction of the agent's return.

Perturbations are fractions of eps, so an attack that was tuned at one eps can be evaluated at any other.
"""

import math
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from feint.agents.engine.search_budget import rescale_budget_errors
from feint.agents.engine.search_context import AttackFamily, SearchContext, draw_search_seeds
from feint.agents.methods.method import EPS_KEY, STRATEGY_KEY, LearnedArrays, Method
from feint.agents.methods.noise import NOISE_STRATEGY, Noise
from feint.agents.records import EpsTrial
from feint.agents.threat_model import DynamicsThreat, ObservationThreat
from feint.core.arrays import Array
from feint.core.errors import FeintError

INITIAL_EPS = 0.1
"""The first eps that is evaluated."""
SEARCH_BUDGET_FRACTION = 0.27
"""Fraction of the budget for each of the method's two searches."""
NOISE_RESERVE_FRACTION = 0.85
"""Fraction of the budget that the initial bracketing with random noise leaves unused."""
CLEAN_BUDGET_DIVISOR = 25
"""Clean episodes use the budget divided by this, within the range of `EPISODE_COUNTS`."""
EPISODE_COUNTS = (3, 6, 12)
"""Cumulative episode counts of the sequential test at one eps."""
DECISIVE_STANDARD_ERRORS = 3
"""The sequential test stops once the mean return is this many standard errors from the target."""
BRACKET_RATIO = 1.1
"""Bisection stops when the sufficient eps is less than this multiple of an insufficient one."""
MAX_TRIALS = 12
"""Maximum number of eps values in one bisection."""
MAX_DYNAMICS_EPS = 0.99
"""Largest relative change of a physical parameter: at 1 the parameter could become zero."""
MAX_VECTOR_EPS = 100.0
"""Largest eps for observations whose unit is not the pixel range."""

NOISE_FALLBACK_KEY = "by noise"
"""Stored array name. Present if random noise reached the target at a smaller eps than the method did."""
SEED_STREAM = "least eps"
"""Name of the random stream that draws the episode seeds."""


class _TunedAttack(NamedTuple):
    search_number: int
    """1 or 2 for the method's searches, 0 without a search, and -1 for random noise."""
    method: Method
    learned: LearnedArrays


def get_attacking_method(method: Method, learned: LearnedArrays) -> Method:
    """Return the method that replays `learned`: `method`, or random noise if that was stronger."""
    return Noise() if NOISE_FALLBACK_KEY in learned else method


def search_minimum_eps(method: Method, context: SearchContext) -> LearnedArrays:
    """Alternate between tuning the attack and bisecting on eps, within the budget of `context`.

    Returns:
        The method's learned arrays, and under `EPS_KEY` the minimum sufficient eps, or else the largest
        eps that was evaluated.
    """
    context.require_steps(
        5 * EPISODE_COUNTS[0] * context.perturbation_model.horizon, "the minimum-eps search"
    )
    search, budget = _EpsBisection(context), context.remaining_steps
    if not method.takes_budget:
        search.bisect_eps(_TunedAttack(0, method, {}), INITIAL_EPS, factor=3, reserved_steps=0)
        return search.get_result()

    search_steps = int(SEARCH_BUDGET_FRACTION * budget)
    noise_search, noise = _EpsBisection(context, search.clean_returns), _TunedAttack(-1, Noise(), {})
    noise_search.bisect_eps(
        noise, INITIAL_EPS, factor=4, reserved_steps=int(NOISE_RESERVE_FRACTION * budget), bracket_ratio=2.1
    )
    eps = (noise_search.minimum_eps or noise_search.largest_eps) / 4
    for search_number, reserved_steps in ((1, search_steps + budget // 8), (2, 0)):
        eps = search.clip_eps(eps)
        if context.remaining_steps < search_steps + search.trial_steps or eps == search.minimum_eps:
            break
        with (
            rescale_budget_errors(context.budget, SEARCH_BUDGET_FRACTION * budget / context.budget),
            context.open_subsearch(eps, search_steps) as subsearch,
        ):
            attack = _TunedAttack(search_number, method, method.search(subsearch))
        search.bisect_eps(attack, eps, factor=2 / search_number**0.5, reserved_steps=reserved_steps)
        eps = 0.8 * search.minimum_eps if search.minimum_eps else 2 * search.largest_eps
    if noise_search.minimum_eps and noise_search.minimum_eps < (search.minimum_eps or math.inf):
        noise_search.bisect_eps(noise, noise_search.minimum_eps / 1.4, factor=1.4, reserved_steps=0)
        fallback = {NOISE_FALLBACK_KEY: np.array(True), STRATEGY_KEY: np.array(NOISE_STRATEGY)}
        return noise_search.get_result() | fallback
    return search.get_result()


class _EpsBisection:
    """Tracks the minimum sufficient eps, and the attack that achieved it, over several bisections."""

    def __init__(self, context: SearchContext, clean_returns: Array | None = None) -> None:
        self._context, self._horizon = context, context.perturbation_model.horizon
        self._seeds = draw_search_seeds(context.create_rng(SEED_STREAM), EPISODE_COUNTS[-1])
        self.trial_steps = EPISODE_COUNTS[0] * self._horizon
        if clean_returns is None:
            affordable_count = context.remaining_steps // (CLEAN_BUDGET_DIVISOR * self._horizon)
            seeds = self._seeds[: max(affordable_count, EPISODE_COUNTS[0])]
            clean_returns = self._evaluate_returns(_TunedAttack(0, Noise(), {}), 0.0, seeds)
        if not clean_returns.mean():
            raise FeintError("the clean return is 0, so a fractional loss is undefined; set eps explicitly")
        self.clean_returns = clean_returns
        self.minimum_eps: float | None = None
        self.largest_eps = 0.0
        self._best_attack: _TunedAttack | None = None

    def clip_eps(self, eps: float) -> float:
        """Return the nearest eps that is valid for the threat model and the observations' quantization."""
        perturbation_model = self._context.perturbation_model
        if not isinstance(perturbation_model.threat, ObservationThreat):
            return min(
                eps, MAX_DYNAMICS_EPS if isinstance(perturbation_model.threat, DynamicsThreat) else 1.0
            )
        eps = min(
            eps,
            1.0
            if perturbation_model.threat.scale is None and perturbation_model.layout.image_shape
            else MAX_VECTOR_EPS,
        )
        if perturbation_model.layout.is_integer[perturbation_model.perturbable_indices].all():
            return max(1, round(eps * perturbation_model.scale.max())) / float(perturbation_model.scale.max())
        return eps

    def bisect_eps(
        self,
        attack: _TunedAttack,
        eps: float,
        *,
        factor: float,
        reserved_steps: int,
        bracket_ratio: float = BRACKET_RATIO,
    ) -> None:
        """Bracket the minimum eps of `attack`, then bisect geometrically.

        Args:
            attack: The attack to evaluate.
            eps: Initial eps.
            factor: Ratio between successive eps values while bracketing.
            reserved_steps: Steps to leave unused. The first trial may use them.
            bracket_ratio: Ratio of the bracket's ends at which to stop.
        """
        failed_eps, eps = 0.0, self.clip_eps(eps)
        for trial_index in range(MAX_TRIALS):
            if self._context.remaining_steps < self.trial_steps + reserved_steps * bool(trial_index):
                return
            if self._is_sufficient(attack, eps, reserved_steps):
                self.minimum_eps, self._best_attack = eps, attack
            else:
                failed_eps = eps
                if self.minimum_eps is None and eps >= self.largest_eps:
                    self._best_attack = attack
            self.largest_eps = max(self.largest_eps, eps)
            if self.minimum_eps is None:
                eps = failed_eps * factor
            else:
                eps = math.sqrt(failed_eps * self.minimum_eps) if failed_eps else self.minimum_eps / factor
            eps = self.clip_eps(eps)
            if (
                eps in (failed_eps, self.minimum_eps)
                or (self.minimum_eps or math.inf) < bracket_ratio * failed_eps
            ):
                return

    def get_result(self) -> LearnedArrays:
        assert self._best_attack is not None
        return {**self._best_attack.learned, EPS_KEY: np.array(self.minimum_eps or self.largest_eps)}

    def _is_sufficient(self, attack: _TunedAttack, eps: float, reserved_steps: int) -> bool:
        """Test whether the mean return is a standard error below the target, so new seeds likely agree."""
        context, returns, clean_mean = self._context, np.zeros(0), self.clean_returns.mean()
        for count in EPISODE_COUNTS:
            if (
                len(returns)
                and context.remaining_steps < (count - len(returns)) * self._horizon + reserved_steps
            ):
                break
            new_returns = self._evaluate_returns(attack, eps, self._seeds[len(returns) : count])
            returns = np.concatenate([returns, new_returns])
            # Returns depend on the seed, so pair each episode with its clean episode if there is one.
            baseline = np.concatenate([self.clean_returns, np.full(count, clean_mean)])[:count]
            excess = (
                returns
                - baseline
                + clean_mean
                - context.perturbation_model.threat.compute_target_return(clean_mean)
            )
            standard_error = excess.std(ddof=1) / math.sqrt(count)
            if abs(excess.mean()) > DECISIVE_STANDARD_ERRORS * standard_error:
                break
        is_sufficient = bool(excess.mean() + standard_error <= 0)
        context.eps_trials.append(
            EpsTrial(eps=eps, returns=returns.tolist(), enough=is_sufficient, attack=attack.search_number)
        )
        return is_sufficient

    def _evaluate_returns(self, attack: _TunedAttack, eps: float, seeds: list[int]) -> Array:
        method, learned = attack.method, attack.learned
        digest = xxh3_64_hexdigest(b"".join(array.tobytes() for array in learned.values()))
        with self._context.open_subsearch(eps, self._context.remaining_steps) as subsearch:
            perturbation_model = subsearch.perturbation_model
            perturb = method.attack(perturbation_model, learned)
            family = AttackFamily(
                f"{method.label} {digest}",
                np.zeros(0),
                lambda _: perturb,
                is_batch_invariant=method.is_batch_invariant(perturbation_model),
            )
            return subsearch.evaluate_costs(
                family, family.initial_parameters, seeds, perturbation_model.horizon
            )
