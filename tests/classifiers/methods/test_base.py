"""A method's random stream depends only on its public name and its non-default settings."""

import feint
from feint.methods import Square
from tests.classifiers.victims import compute_fashion_logits, load_fashion_images


class SquareWithExtraSetting(Square):
    unused_setting: int = 3


def get_query_counts(method):
    images, labels = load_fashion_images(8)
    run = feint.evaluate(
        compute_fashion_logits, images, labels, feint.Threat(eps=0.1), budget=80, method=method
    )
    assert run.counts["fooled"]
    return [record.queries for record in run.records]


def test_results_are_independent_of_class_name_and_added_settings():
    assert get_query_counts(SquareWithExtraSetting()) == get_query_counts(Square())


def test_seed_key_contains_only_non_default_settings():
    assert Square(p=0.123).seed_key == "square,p=0.123"
    assert Square(p=Square().p).seed_key == "square"
