"""Properties that the gradient-estimation, white-box, Boundary and transfer attacks all have."""

import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest

import feint
from feint import Threat
from feint.classifiers.methods import METHODS
from tests.classifiers.methods.helpers import FAST_TRANSFER, convert_to_torch, select_most_robust_input
from tests.classifiers.victims import LinearClassifier, get_reproducible_fields


class AttackCase(NamedTuple):
    method: str
    access: str
    norm: str
    budget: int = 3000

    def __str__(self):
        return f"{self.method.partition(':')[0]}-{self.access}-{self.norm}"

    def create_threat(self, eps):
        return Threat(access=self.access, norm=self.norm, eps=eps, k=2 if self.access == "top-k" else None)


BLACK_BOX_CASES = [
    AttackCase("zo-admm", "scores", "l2"),
    AttackCase("zo-admm", "scores", "linf"),
    AttackCase("zo-admm", "scores", "l1"),
    AttackCase("zo-admm", "label", "l2", 20_000),
    AttackCase("zo-admm", "label", "linf", 20_000),
    AttackCase("bo-admm", "scores", "l2", 300),
    AttackCase("bo-admm", "scores", "linf", 300),
    AttackCase("bo-zo-admm:handover=20", "scores", "l2"),
    AttackCase("nes", "scores", "linf"),
    AttackCase("nes", "top-k", "linf", 10_000),
    AttackCase("nes", "label", "linf", 20_000),
    AttackCase("zoo", "scores", "l2"),
    AttackCase("autozoom", "scores", "l2"),
    AttackCase("bandits", "scores", "l2"),
    AttackCase("bandits", "scores", "linf"),
    AttackCase("boundary", "label", "l2", 10_000),
]
L0_CASES = [AttackCase("zo-admm", "scores", "l0"), AttackCase("zo-admm", "label", "l0")]
WHITE_BOX_CASES = [
    AttackCase("apgd", "scores", "linf"),
    AttackCase("cw", "scores", "l2"),
    AttackCase("pgd", "scores", "l2"),
    AttackCase("pgd", "scores", "linf"),
]
SEPARATELY_TESTED_METHODS = {
    "auto",
    "square",
    "sparse-rs",
    "gfcs",
    "hopskipjump",
    "ttba",
    "adba",
    "sign-flip",
}
# Input shape, class count, input dtype and logit scale.
MODEL_CONFIGS = {
    "float image": ((3, 6, 6), 4, np.float32, 1),
    "8-bit non-square": ((5, 9, 3), 3, np.uint8, 1),
    "two-class vector": ((20,), 2, np.float64, 1),
    "large logits": ((1, 6, 6), 3, np.float32, 1e4),
    "small logits": ((1, 6, 6), 3, np.float32, 1e-3),
}


def test_cases_cover_every_registered_method():
    tested_methods = {case.method.partition(":")[0] for case in BLACK_BOX_CASES + WHITE_BOX_CASES}
    assert tested_methods | {"transfer"} == set(METHODS) - SEPARATELY_TESTED_METHODS


@pytest.mark.parametrize("config", MODEL_CONFIGS)
@pytest.mark.parametrize("case", BLACK_BOX_CASES + WHITE_BOX_CASES, ids=str)
def test_untargeted_attack_succeeds_near_exact_margin(case, config):
    shape, class_count, dtype, scale = MODEL_CONFIGS[config]
    model, is_white_box = LinearClassifier(shape, class_count), case in WHITE_BOX_CASES
    pool = model.inputs(20, dtype)
    x = select_most_robust_input(model, pool)
    eps = model.margin(x, case.norm) * (3 if case.norm == "l1" else 2)
    victim = convert_to_torch(model, scale) if is_white_box else lambda batch: scale * model(batch)
    options = {"method": case.method, "budget": case.budget, "starts": pool}
    (record,) = feint.evaluate(victim, x[None], None, case.create_threat(eps), **options).records
    assert (record.status, record.failure) == ("fooled", None)
    assert model.labels(record.adversarial[None]) != record.label
    assert record.white_box == is_white_box


@pytest.mark.parametrize(
    ("method", "budget", "max_ratio"),
    [("cw", 600, 1.01), ("zoo", 10_000, 1.1), ("autozoom", 5000, 1.1), ("boundary", 4000, 1.05)],
)
def test_minimum_l2_distance_approaches_exact_margin(method, budget, max_ratio):
    model = LinearClassifier((1, 8, 8), classes=2)
    pool = model.inputs(20)
    x = select_most_robust_input(model, pool)
    victim = convert_to_torch(model) if method == "cw" else model
    run = feint.evaluate(victim, x[None], None, Threat(norm="l2"), method=method, budget=budget, starts=pool)
    assert 1 - 1e-5 < run.records[0].distance / model.margin(x, "l2") < max_ratio


@pytest.mark.parametrize("case", BLACK_BOX_CASES + WHITE_BOX_CASES, ids=str)
def test_targeted_attack_reaches_least_likely_class(case):
    model = LinearClassifier((1, 6, 6))
    pool = model.inputs(40)
    logits = model.logits(pool[:1])[0]
    label, target = logits.argmax(), logits.argmin()
    dual_order = {"l2": 2, "linf": 1, "l1": np.inf}[case.norm]
    gradient_norm = np.linalg.norm(model.weights[:, label] - model.weights[:, target], dual_order)
    threat = case.create_threat(3 * np.ptp(logits) / gradient_norm)
    victim = convert_to_torch(model) if case in WHITE_BOX_CASES else model
    options = {"method": case.method, "budget": case.budget, "starts": pool, "targets": [target]}
    (record,) = feint.evaluate(victim, pool[:1], None, threat, **options).records
    assert (record.status, record.fooled_as, record.failure) == ("fooled", target, None)


@pytest.mark.parametrize("method", ["zoo", "autozoom", "bandits", "bo-admm"])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_coarse_grid_finds_low_frequency_perturbation(method, dtype):
    def compare_image_halves(batch):
        contrast = (batch[:, :, :25].mean(axis=(1, 2, 3)) - batch[:, :, 25:].mean(axis=(1, 2, 3))) / scale
        return np.stack([0.02 + contrast, -0.02 - contrast], axis=1)

    scale = 255 if dtype == np.uint8 else 1
    x = np.full((1, 40, 50, 3), scale / 2).astype(dtype)
    threat = Threat(norm="l2", eps=3 * 0.01 * 6000**0.5)
    run = feint.evaluate(compare_image_halves, x, None, threat, method=f"{method}:side=4", budget=600)
    assert run.success_rate == 1


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("case", [*BLACK_BOX_CASES, AttackCase(FAST_TRANSFER, "label", "l2")], ids=str)
def test_infeasible_attack_exhausts_budget_and_queries_inside_eps_ball(case, dtype):
    model = LinearClassifier((3, 6, 6))
    pool = model.inputs(20, dtype)
    x = select_most_robust_input(model, pool)
    threat, budget = case.create_threat(0.9 * model.margin(x, case.norm)), min(case.budget, 4000) // 4
    run = feint.evaluate(model, x[None], None, threat, method=case.method, budget=budget, starts=pool)
    (record,), eps = run.records, run.threat.eps  # an eps just below k/255 is resolved to k/255
    assert (record.status, record.queries, record.failure) == ("held", budget, None)
    scale = 255 if dtype == np.uint8 else 1
    perturbations = (model.rows.astype(float) - x).reshape(len(model.rows), -1) / scale
    distances = np.linalg.norm(perturbations, {"l2": 2, "linf": np.inf, "l1": 1}[case.norm], axis=1)
    assert np.count_nonzero((distances > eps / 2) & (distances <= eps)) >= 2


@pytest.mark.parametrize("case", BLACK_BOX_CASES + L0_CASES, ids=str)
def test_locally_constant_model_does_not_end_attack_early(case):
    def threshold_brightness(batch):
        return np.eye(2)[(batch.mean(axis=(1, 2, 3)) > 0.9).astype(int)]

    x, budget = np.zeros((1, 1, 6, 6), np.float32), case.budget // 8
    threat = case.create_threat(1 if case.norm == "l0" else 0.1)
    options = {"method": case.method, "budget": budget, "starts": x + 1}
    (record,) = feint.evaluate(threshold_brightness, x, None, threat, **options).records
    assert (record.status, record.queries, record.failure) == ("held", budget, None)


@pytest.mark.parametrize("case", BLACK_BOX_CASES + L0_CASES, ids=str)
def test_nan_outputs_raise_no_exception_and_never_count_as_robust(case):
    model, rng = LinearClassifier((1, 6, 6)), np.random.default_rng(0)
    pool = model.inputs(10)

    def predict_with_nans(batch):
        return np.where(rng.random((len(batch), 1)) < 0.2, np.nan, model(batch))

    options = {"method": case.method, "budget": case.budget // 10, "starts": pool}
    threat = case.create_threat(1 if case.norm == "l0" else 1e-3)
    (record,) = feint.evaluate(predict_with_nans, pool[:1], None, threat, **options).records
    assert record.status != "held" and record.failure is None


@pytest.mark.parametrize(
    ("method", "access", "norm", "k"),
    [
        ("zo-admm", "label", "l2", None),
        ("boundary", "label", "l2", None),
        ("nes", "label", "linf", None),
        ("nes", "label", "linf", 3),
        ("nes", "top-k", "linf", 1),
        ("nes", "top-k", "linf", 2),
        (FAST_TRANSFER, "label", "l2", None),
    ],
)
def test_queries_are_independent_of_hidden_scores(method, access, norm, k):
    def corrupt_hidden_scores(logits):
        ranks = np.argsort(np.argsort(-logits))
        visible_scores = logits if access == "top-k" else -ranks
        return np.where(ranks < (k or 1), visible_scores, -100 + np.sin(1000 * logits))

    def collect_queries(transform):
        model = LinearClassifier((1, 6, 6), classes=5)
        pool = model.inputs(40)
        target = next(label for label in model.labels(pool) if label != model.labels(pool)[0])
        threat = Threat(access=access, norm=norm, eps=1e-3, k=k)
        options = {"method": method, "budget": 300, "starts": pool, "targets": [target]}
        run = feint.evaluate(lambda batch: transform(model(batch)), pool[:1], None, threat, **options)
        assert (run.records[0].queries, run.records[0].failure) == (300, None)
        return model.rows

    np.testing.assert_array_equal(collect_queries(np.asarray), collect_queries(corrupt_hidden_scores))


@pytest.mark.parametrize("case", BLACK_BOX_CASES, ids=str)
def test_result_is_independent_of_other_inputs_and_batch_size(case):
    model = LinearClassifier((1, 6, 6))
    pool = model.inputs(10)
    threat = case.create_threat(0.02 if case.norm == "linf" or case.method == "bandits" else None)
    options = {"method": case.method, "budget": min(case.budget // 10, 500), "starts": pool}
    single = feint.evaluate(model, pool[1:2], None, threat, **options).records[0]
    batched = feint.evaluate(feint.Model(model, batch_size=7), pool[:2], None, threat, **options).records[1]
    assert get_reproducible_fields(single) == get_reproducible_fields(batched)


@pytest.mark.parametrize("case", {(c.method, c.access): c for c in BLACK_BOX_CASES}.values(), ids=str)
def test_peak_memory_is_bounded_at_224_px(case):
    def classify_brightness(batch):
        brightness = batch[:, ::8, ::8].mean(axis=(1, 2, 3))
        return np.stack([200 - brightness, brightness - 200], axis=1)

    x = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), dtype=np.uint8)
    budget = 270 if case.method == "zoo" or case.access == "label" else 60
    options = {"method": case.method, "budget": budget, "starts": np.full_like(x, 255)}
    tracemalloc.start()
    (record,) = feint.evaluate(classify_brightness, x, None, case.create_threat(0.02), **options).records
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (record.queries, record.failure) == (budget, None)
    assert peak_bytes < 100e6


@pytest.mark.parametrize(
    ("method", "threat"),
    [
        ("zoo", Threat(access="label", norm="l2")),
        ("bo-admm", Threat(access="top-k", k=2, norm="l2")),
        ("zo-admm", Threat(norm="linf")),
        ("zo-admm:kappa=2", Threat(access="label", norm="l2")),
        ("nes", Threat(norm="l1", eps=1)),
        ("boundary", Threat(access="label", norm="linf", eps=0.1)),
        ("bandits", Threat(norm="l2")),
        ("cw", Threat(norm="l2")),
    ],
)
def test_incompatible_threat_model_is_rejected_before_any_query(method, threat):
    model = LinearClassifier()
    with pytest.raises(feint.FeintError, match=f"{method.partition(':')[0]} .*Methods that fit"):
        feint.evaluate(model, model.inputs(1), None, threat, method=method)
    assert not model.batches
