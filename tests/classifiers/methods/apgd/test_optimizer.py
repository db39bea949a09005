"""APGD on linear models, whose minimal adversarial perturbations are known exactly."""

import time

import numpy as np
import pytest
import torch

from feint.classifiers.methods.apgd.config import APGDConfig
from feint.classifiers.methods.apgd.constraints import FeasibleSet
from feint.classifiers.methods.apgd.optimizer import run_apgd
from feint.classifiers.methods.apgd.steps import compute_checkpoints
from feint.core.errors import FeintError

FEATURE_COUNT = 24
ROW_COUNT = 12
STEP = 1 / 255
ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}
RADII = {"linf": 8 / 255, "l2": 0.15, "l1": 1.5}


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def compute_max_gain(weight, lower, upper, norm, eps):
    """Return the maximum of `weight @ delta` over the ball and the box `lower <= delta <= upper`."""
    magnitudes, limits = np.abs(weight), np.where(weight > 0, upper, -lower)
    if norm == "linf":
        return magnitudes @ np.minimum(limits, eps)
    if norm == "l1":
        order = np.argsort(-magnitudes)
        return magnitudes[order] @ np.diff(np.minimum(np.cumsum(limits[order]), eps), prepend=0)
    deltas = np.minimum(np.geomspace(1e-3, 10, 2000)[:, None] * magnitudes, limits)
    return (deltas[np.linalg.norm(deltas, axis=1) <= eps] @ magnitudes).max()


class LinearProblem:
    """A linear classifier and its inputs, with a bias per row that sets the row's exact margins.

    The last feature is frozen and selects the row's bias. Class 0 is the label. In even rows the last class
    can overtake it with `tolerance` to spare; in odd rows no class can, by `tolerance`.
    """

    def __init__(self, norm, class_count, tolerance=0.02):
        rng = np.random.default_rng(0)
        pixels = rng.integers(-40, 296, (ROW_COUNT, FEATURE_COUNT)).clip(0, 255)
        self.inputs = torch.tensor(np.column_stack([pixels, np.arange(ROW_COUNT)])) / 255
        self.lower, self.upper = torch.zeros_like(self.inputs), torch.ones_like(self.inputs)
        self.lower[:, -4:] = self.upper[:, -4:] = self.inputs[:, -4:]
        self.weight = torch.tensor(rng.standard_normal((class_count, FEATURE_COUNT + 1)), dtype=torch.float32)
        self.weight[-1] *= 3  # the reachable class has the lowest clean logit
        self.labels, self.is_vulnerable = (
            torch.zeros(ROW_COUNT, dtype=torch.long),
            torch.arange(ROW_COUNT) % 2 == 0,
        )
        self.norm, self.eps, self.batch_sizes = norm, RADII[norm], []
        gains = torch.tensor(
            [
                [
                    compute_max_gain(weight, lower, upper, norm, self.eps)
                    for weight in (self.weight - self.weight[0]).numpy()
                ]
                for lower, upper in zip(
                    (self.lower - self.inputs).numpy(), (self.upper - self.inputs).numpy(), strict=True
                )
            ],
            dtype=torch.float32,
        )
        margins = gains * (1 + tolerance)
        margins[self.is_vulnerable, -1] = gains[self.is_vulnerable, -1] * (1 - tolerance)
        self.bias = -margins - self.inputs @ self.weight.T

    def compute_logits(self, batch):
        self.batch_sizes.append(len(batch))
        return batch @ self.weight.T + self.bias[(batch[:, -1] * 255).round().long()]

    def attack(self, network=None, classes=None, *, seed=0, deadline=np.inf, is_confirmed=None, **options):
        return run_apgd(
            network or self.compute_logits,
            self.inputs,
            self.labels if classes is None else classes,
            APGDConfig(norm=self.norm, eps=self.eps, **{"restart_count": 1, **options}),
            generator=create_generator(seed),
            lower=self.lower,
            upper=self.upper,
            deadline=deadline,
            is_confirmed=is_confirmed,
        )

    def assert_exact(self, result):
        assert result.is_adversarial.tolist() == self.is_vulnerable.tolist()
        assert (self.compute_logits(result.examples).argmax(1) != 0).tolist() == self.is_vulnerable.tolist()
        assert ((self.lower <= result.examples) & (result.examples <= self.upper)).all()
        distances = torch.linalg.vector_norm(result.examples - self.inputs, ORDERS[self.norm], dim=1)
        assert distances.max() <= self.eps * (1 + 1e-5)
        assert not (result.is_timed_out | result.has_invalid_gradient | result.is_unconfirmed).any()


@pytest.mark.parametrize("class_count", [2, 3, 5])
@pytest.mark.parametrize("norm", ORDERS)
def test_exactly_the_vulnerable_inputs_are_fooled_on_the_grid(norm, class_count):
    # L1 steps move the selected elements equally, so they do not converge to the exact optimum.
    problem = LinearProblem(norm, class_count, tolerance=0.05 if norm == "l1" else 0.02)
    result = problem.attack(quantization_step=STEP)
    problem.assert_exact(result)
    assert torch.equal(result.examples, (result.examples * 255).to(torch.uint8) / 255)


@pytest.mark.parametrize("norm", ORDERS)
def test_targeted_attack_reaches_exactly_the_reachable_targets(norm):
    problem = LinearProblem(norm, 4)
    targets = torch.full((ROW_COUNT,), 3)
    result = problem.attack(classes=targets, targeted=True)
    problem.assert_exact(result)
    assert (problem.compute_logits(result.examples).argmax(1) == 3).tolist() == problem.is_vulnerable.tolist()


def test_targeted_dlr_finds_examples_that_cross_entropy_misses():
    problem = LinearProblem("linf", 5)
    assert problem.attack(target_count=0).is_adversarial.sum() < problem.is_vulnerable.sum()


@pytest.mark.parametrize(
    ("transform", "outputs_probabilities"),
    [
        (lambda logits: (10 * logits).softmax(1), True),
        (lambda logits: logits.softmax(1)[:, 1], True),
        (lambda logits: logits[:, 1:] - logits[:, :1], False),
        (lambda logits: logits * 1e4, False),
        (lambda logits: logits * 1e-25, False),
    ],
)
def test_result_does_not_depend_on_the_output_scale(transform, outputs_probabilities):
    problem = LinearProblem("l2", 2)
    problem.assert_exact(
        problem.attack(
            lambda batch: transform(problem.compute_logits(batch)),
            outputs_probabilities=outputs_probabilities,
            target_count=0,
        )
    )


@pytest.mark.parametrize(("norm", "eps", "expected_count"), [("l2", 5.1, 26), ("l1", 7.5, 7)])
def test_perturbation_below_half_a_step_survives_rounding(norm, eps, expected_count):
    bounds = torch.ones(1, 400)
    feasible_set = FeasibleSet.create(norm, eps * STEP, -bounds, bounds, STEP)
    steps = feasible_set.round_to_steps(bounds * eps * STEP / 400 ** (1 / ORDERS[norm]))
    assert steps.sum() == steps.count_nonzero() == expected_count


def test_example_that_exists_only_off_the_grid_is_not_reported():
    def attack(step):
        config = APGDConfig(norm="linf", eps=1.9 * STEP, quantization_step=step, iteration_count=5)
        inputs, labels = torch.zeros(1, 1), torch.tensor([0])
        return run_apgd(
            lambda batch: batch - 1.5 * STEP, inputs, labels, config, generator=create_generator()
        )

    assert attack(None).is_adversarial.item()
    assert not attack(STEP).is_adversarial.item()


def test_example_within_rounding_error_of_the_boundary_is_not_reported():
    problem = LinearProblem("linf", 2, tolerance=5e-6)
    assert not problem.attack(iteration_count=10).is_adversarial.any()


def test_averaging_over_draws_recovers_a_noisy_gradient():
    problem, noise_generator = LinearProblem("linf", 2, tolerance=0.15), create_generator()

    def compute_noisy_logits(batch):
        noise = 15 * torch.randn(batch.shape, generator=noise_generator)
        logits = problem.compute_logits(batch)
        return logits[:, 1] - logits[:, 0] + ((batch - batch.detach()) * noise).sum(1)

    options = {"iteration_count": 10, "target_count": 0}
    assert not problem.attack(compute_noisy_logits, **options).is_adversarial.any()
    problem.assert_exact(problem.attack(compute_noisy_logits, draw_count=100, **options))


def test_unsolved_input_gets_its_lowest_margin_point():
    problem = LinearProblem("linf", 2)
    examples = problem.attack(iteration_count=10).examples
    clean, attacked = (-problem.compute_logits(each).diff()[1::2] for each in (problem.inputs, examples))
    assert (attacked / clean).flatten().tolist() == pytest.approx([0.02 / 1.02] * 6, abs=1e-4)


def test_solved_inputs_leave_the_batch():
    problem = LinearProblem("linf", 2)
    problem.attack(iteration_count=20)
    assert set(problem.batch_sizes[4:]) == {ROW_COUNT // 2}


@pytest.mark.parametrize(("draw_count", "expected_dlr_count"), [(1, 59), (2, 101)])
def test_converged_dlr_run_stops_early_unless_the_network_is_stochastic(draw_count, expected_dlr_count):
    gradient_calls = []

    def compute_logit(batch):
        gradient_calls.append(batch.requires_grad)
        return batch - 1

    config = APGDConfig(norm="linf", eps=0.1, draw_count=draw_count)
    run_apgd(compute_logit, torch.zeros(1, 1), torch.tensor([0]), config, generator=create_generator())
    assert sum(gradient_calls) == draw_count * (101 + expected_dlr_count)


def test_rejected_candidates_are_not_reported_and_the_search_continues():
    problem, seen_indices = LinearProblem("linf", 2), set()

    def is_confirmed(indices, candidates):
        assert (problem.compute_logits(candidates).argmax(1) == 1).all()
        decisions = [index in seen_indices and index != 0 for index in indices.tolist()]
        seen_indices.update(indices.tolist())
        return torch.tensor(decisions)

    result = problem.attack(is_confirmed=is_confirmed, iteration_count=10)
    assert result.is_adversarial.nonzero().flatten().tolist() == [2, 4, 6, 8, 10]
    assert result.is_unconfirmed.nonzero().flatten().tolist() == [0]


def test_batch_is_halved_when_memory_runs_out():
    problem = LinearProblem("linf", 2)

    def compute_logits(batch):
        if batch.requires_grad and len(batch) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return problem.compute_logits(batch)

    problem.assert_exact(problem.attack(compute_logits, iteration_count=10))


def test_expired_deadline_is_reported_and_misclassified_inputs_still_count():
    problem = LinearProblem("l1", 2)
    result = problem.attack(classes=problem.is_vulnerable.long(), deadline=time.monotonic())
    assert torch.equal(result.is_adversarial, problem.is_vulnerable)
    assert torch.equal(result.is_timed_out, ~problem.is_vulnerable)
    assert torch.equal(result.examples, problem.inputs)


@pytest.mark.parametrize("transform", [torch.round, lambda batch: batch + (0 * batch).sqrt()])
def test_zero_or_nan_gradient_is_reported(transform):
    config = APGDConfig(norm="l2", eps=0.1, iteration_count=3)
    inputs, labels = torch.tensor([[0.9, 0.1]]), torch.tensor([0])
    result = run_apgd(transform, inputs, labels, config, generator=create_generator())
    assert result.has_invalid_gradient.item()
    assert result.examples.isfinite().all()


def test_seed_determines_the_examples():
    problem = LinearProblem("l2", 2)
    first, repeated, other = (problem.attack(seed=seed, iteration_count=5).examples for seed in (1, 1, 2))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


def test_checkpoints_follow_the_paper():
    assert sorted(compute_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization_step": 0.5}, "multiples of quantization_step=0.5"),
        ({"classes": torch.full((ROW_COUNT,), 2)}, "classes 0 to 1"),
        ({"classes": torch.zeros(3)}, r"classes \(3,\)"),
        ({"draw_count": 0}, "draw_count is 0"),
        ({"network": lambda batch: -batch.detach().sum(1)}, "no input gradient"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(FeintError, match=message):
        LinearProblem("linf", 2).attack(**options)
