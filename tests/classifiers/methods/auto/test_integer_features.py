"""Attacks on tabular inputs with integer features, compared with distances from exhaustive enumeration."""

from itertools import product

import numpy as np
import pytest

import feint

RANGES, WEIGHTS = np.array([5.0, 8, 12, 3]), np.array([1.0, -0.8, 0.6, 0.3])
ROWS = np.array([[1, 6, 3, 1.0], [4, 2, 9, 2.5], [2, 5, 2, 0.4], [3, 1, 7, 1.7]])


def compute_margin(rows):
    return (rows / RANGES - 0.5) @ WEIGHTS


def compute_logits(rows):
    assert (rows[:, :3] % 1 == 0).all()
    return np.stack([-compute_margin(rows), compute_margin(rows)], axis=1)


def compute_exact_l2_distance(row):
    """Enumerate the integer features, and solve for the continuous one that reaches the boundary."""
    points = np.array([(*integers, row[3]) for integers in product(range(6), range(9), range(13))])
    points[:, 3] -= (
        np.where(compute_margin(points) * compute_margin(row) > 0, compute_margin(points), 0)
        / WEIGHTS[3]
        * RANGES[3]
    )
    feasible = points[(points[:, 3] >= 0) & (points[:, 3] <= RANGES[3])]
    return np.linalg.norm((feasible - row) / RANGES, axis=1).min()


def run_attack(threat, **options):
    data = feint.Data(ROWS, bounds=(0, RANGES), integer=[0, 1, 2])
    return feint.evaluate(compute_logits, data, None, threat, **options)


@pytest.mark.parametrize("access", ["scores", "label"])
def test_auto_reaches_exact_l2_distance(access):
    run = run_attack(feint.Threat(access=access, norm="l2"), budget=200)
    assert [record.distance for record in run.records] == pytest.approx(
        list(map(compute_exact_l2_distance, ROWS)), rel=0.05
    )


def test_first_example_is_found_early_beyond_initial_radius():
    run = run_attack(feint.Threat(norm="l2"), budget=60)
    assert run.counts == {"fooled": len(ROWS)}


def test_square_respects_integer_features_in_l2():
    assert run_attack(feint.Threat(norm="l2", eps=0.6), budget=60, method="square").success_rate == 1


def test_auto_stops_when_ball_is_exhausted():
    data = feint.Data(ROWS[:1], bounds=(0, RANGES), integer=[0, 1, 2], frozen=[3])
    (record,) = feint.evaluate(compute_logits, data, None, feint.Threat(eps=0.1), budget=5000).records
    assert record.status == "held" and record.queries < 6 * 9 * 13
