"""Detect a preprocessing mismatch or a wrong class order from a classifier's clean predictions."""

from collections import Counter

from scipy.special import bdtr, bdtrc

from feint.classifiers.results import Run

type LabelPairs = list[tuple[int, int]]
"""(label, predicted class) pairs."""

MIN_INPUTS_FOR_TEST = 10
"""Minimum number of inputs for a test against chance accuracy."""
MIN_INPUTS_FOR_WARNING = 3
"""Minimum number of inputs for a warning that most predictions are wrong."""
MIN_INPUTS_FOR_CONSTANT_MODEL = 30
"""Minimum number of inputs for which a constant prediction counts as chance accuracy."""
WEAK_MODEL_SKILL = 0.2
"""Fraction of the gap between chance and perfect accuracy that a weak but working model closes."""
SIGNIFICANCE_LEVEL = 0.005
"""Maximum probability of diagnosing a mismatch for such a model."""
ADEQUATE_ACCURACY = 0.6
"""Accuracy above which a model counts as better than chance without a test."""
DOMINANT_CLASS_FRACTION = 0.7
"""Fraction of the labels or predictions at which one class dominates them."""
MIN_PERMUTATION_GAIN = 0.3
"""Minimum gain in accuracy from reordering the classes."""
PERMUTATION_PENALTY = 3
"""Divisor of the significance level per reordered class, because the order is fitted to the same inputs."""
MAX_OPPOSITE_SHIFTS = 0.15
"""Errors in the opposite direction that an offset of one tolerates, as a fraction of the shifted inputs."""

CHECK_PREPROCESSING = (
    "check the normalization (mean and std), the layout and the channel order (channel_order)"
)
CHECK_CLASS_ORDER = (
    "list the model's classes in its order (feint.Data(inputs, class_names=...), or --class-names)"
)


def diagnose_input_mismatch(run: Run) -> str | None:
    """Return the cause and the fix if clean accuracy is at chance or the classes are permuted."""
    pairs = _get_label_pairs(run)
    # Misclassified inputs finish first, so an unfinished run looks less accurate than it is.
    if not run.labelled or len(run.records) < run.size or len(pairs) < MIN_INPUTS_FOR_TEST:
        return None
    if not ((is_at_chance := _is_at_chance(pairs)) or _is_permuted(pairs)):
        return None
    return (
        f"the model classifies {_count_correct(pairs)} of {len(pairs)} clean inputs correctly"
        f"{', no more than chance' * is_at_chance}, so its robustness metrics would mislead. "
        f"{_describe_likely_cause(pairs, run.class_names)}. "
        "To use its own predictions as labels instead, give labels='predicted' (--labels predicted)"
    )


def diagnose_low_accuracy(run: Run) -> str | None:
    """Return a warning message if there is evidence of a mismatch, too weak for `diagnose_input_mismatch`."""
    pairs = _get_label_pairs(run)
    advice = "check its preprocessing (mean and std) and its class order."
    if len(pairs) >= MIN_INPUTS_FOR_WARNING and _count_correct(pairs) < len(pairs) / 2:
        # With a single label, every error would look like an offset.
        if len({label for label, _ in pairs}) > 1 and (offset_advice := _describe_offset(pairs)):
            return f"The model is wrong on most clean inputs. {offset_advice}."
        return f"The model is wrong on most clean inputs: {advice}"
    if len(pairs) < MIN_INPUTS_FOR_TEST:
        return None
    if not _is_above_chance(pairs):
        return f"The model's clean accuracy is not clearly above chance: {advice}"
    if len({predicted for _, predicted in pairs}) == 1 and not run.labelled:
        return f"The model predicts the same class for every input: {advice}"
    return None


def _get_label_pairs(run: Run) -> LabelPairs:
    return [
        (record.label, record.predicted)
        for record in run.records
        if record.label is not None and record.predicted is not None and record.predicted >= 0
    ]


def _count_correct(pairs: LabelPairs) -> int:
    return sum(label == predicted for label, predicted in pairs)


def _compute_chance_accuracy(pairs: LabelPairs) -> float:
    """Return the expected accuracy if the same predictions were assigned to the inputs at random."""
    label_counts = Counter(label for label, _ in pairs)
    return sum(label_counts[predicted] for _, predicted in pairs) / len(pairs) ** 2


def _is_above_chance(pairs: LabelPairs) -> bool:
    correct_count = _count_correct(pairs)
    p_value = bdtrc(correct_count - 1, len(pairs), _compute_chance_accuracy(pairs)) if correct_count else 1
    return correct_count > ADEQUATE_ACCURACY * len(pairs) or bool(p_value < SIGNIFICANCE_LEVEL)


def _is_at_chance(pairs: LabelPairs) -> bool:
    """Return whether accuracy is not significantly above chance, and significantly below a weak model's."""
    if _is_above_chance(pairs):
        return False
    labels, predictions = map(set, zip(*pairs, strict=True))
    if len(predictions) == 1 and len(labels) > 1 and len(pairs) >= MIN_INPUTS_FOR_CONSTANT_MODEL:
        return True
    chance = _compute_chance_accuracy(pairs)
    weak_accuracy = chance + WEAK_MODEL_SKILL * (1 - chance)
    return bool(bdtr(_count_correct(pairs), len(pairs), weak_accuracy) < SIGNIFICANCE_LEVEL)


def _find_permutation(pairs: LabelPairs) -> tuple[LabelPairs, int, int]:
    """Match labels to predictions one to one, greedily by frequency.

    Returns:
        The matches that change a class, and the numbers of inputs that they make correct and incorrect.
    """
    confusion = Counter(pairs)
    matches: dict[int, int] = {}
    for (label, predicted), count in confusion.most_common():
        if count > 1 and label not in matches and predicted not in matches.values():
            matches[label] = predicted
    moves = [(label, predicted) for label, predicted in matches.items() if label != predicted]
    return moves, sum(confusion[move] for move in moves), sum(confusion[label, label] for label, _ in moves)


def _is_permuted(pairs: LabelPairs) -> bool:
    """Return whether another class order is significantly more accurate.

    A permutation usually has fixed points, so accuracy can stay well above chance.
    """
    moves, gained, lost = _find_permutation(pairs)
    return (
        len(moves) > 1
        and gained - lost >= MIN_PERMUTATION_GAIN * len(pairs)
        and _count_correct(pairs) + gained - lost >= len(pairs) / 2
        and bool(bdtr(lost, gained + lost, 0.5) < SIGNIFICANCE_LEVEL / PERMUTATION_PENALTY ** len(moves))
    )


def _describe_offset(pairs: LabelPairs) -> str | None:
    """Return advice if most predictions differ from their labels by one, in the same direction."""
    counts = Counter(predicted - label for label, predicted in pairs)
    offset, count = counts.most_common(1)[0]
    if abs(offset) != 1 or count < len(pairs) / 2 or counts[-offset] > MAX_OPPOSITE_SHIFTS * count:
        return None
    if offset == -1:
        return "Its class is mostly one below the label: count classes from 0, in the model's class order"
    return (
        "Its class is mostly one above the label, as when output 0 is a background class: "
        "add 1 to the labels, or put the background class first in class_names"
    )


def _describe_likely_cause(pairs: LabelPairs, class_names: dict[int, str]) -> str:
    def format_class(index: int) -> str:
        return f"{index} ({class_names[index]})" if index in class_names else str(index)

    top_class, top_count = Counter(predicted for _, predicted in pairs).most_common(1)[0]
    top_label_count = max(Counter(label for label, _ in pairs).values())
    if top_label_count < DOMINANT_CLASS_FRACTION * len(pairs) <= top_count:
        return f"It predicts class {format_class(top_class)} for {top_count} of them: {CHECK_PREPROCESSING}"
    if offset_advice := _describe_offset(pairs):
        return offset_advice
    moves, gained, lost = _find_permutation(pairs)
    if gained - lost >= MIN_PERMUTATION_GAIN * len(pairs) and (
        gained >= ADEQUATE_ACCURACY * len(pairs) or _is_permuted(pairs)
    ):
        label, predicted = moves[0]
        return (
            f"The class order seems to differ, as inputs labeled {format_class(label)} are mostly predicted "
            f"as class {predicted}: {CHECK_CLASS_ORDER}"
        )
    return f"First {CHECK_PREPROCESSING}; then check the class order, and that the labels match these inputs"
