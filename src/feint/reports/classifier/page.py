"""The parts of a classifier's HTML report: verdict, tiles, class tables and example gallery."""

import math
from collections import Counter
from heapq import nsmallest

import numpy as np

from feint.classifiers.metrics import ClassifierMetrics, Proportion
from feint.classifiers.records import Record
from feint.classifiers.results import Run
from feint.core.arrays import LEVELS, Array
from feint.core.formatting import (
    MISSING,
    describe_interval,
    format_count,
    format_distinct,
    format_percent,
    format_query_count,
)
from feint.reports.classifier.summary import (
    describe_proportion,
    describe_visible_output,
    format_distance,
    format_median_queries,
)
from feint.reports.html import Bar, CaptionedImage, Example, Gallery, Section, Table, Tile, encode_image

MAX_CLASSES = 12
"""Number of classes in the table of the least robust ones."""
MAX_CONFUSIONS = 10
"""Number of (true class, adversarial class) pairs in the confusion table."""
MAX_EXAMPLES = 12
"""Number of adversarial examples in the gallery."""
MAX_FEATURES = 6
"""Number of changed features that a tabular example lists."""
STATUS_LABELS = {
    "held": "Held: no example found",
    "fooled": "Fooled",
    "misclassified": "Misclassified when clean",
    "error": "Error",
}


def build_verdict(run: Run) -> str:
    """Return the result of a complete run in one sentence."""
    if not run.metrics.attacked_records:
        return "The model is wrong on every clean input, so there was nothing to attack."
    budget = f"{format_query_count(run.budget)} per input" + " at each eps" * run.warm_started
    access = "reads the model's gradients" if run.white_box else f"sees {describe_visible_output(run)}"
    if run.threat.eps is None:
        return f"With {budget}, an attacker who {access} {_describe_minimum_norm_effect(run)}."
    return f"With {budget}, an attacker who {access} and may {_describe_bound(run)} {_describe_effect(run)}."


def build_tiles(run: Run) -> list[Tile]:
    if not run.metrics.attacked_records:
        return [build_clean_tile(run)]
    success_tile = _build_proportion_tile("Attack success rate", run.metrics.success_rate)
    if run.threat.eps is None:
        return [_build_distance_tile(run), build_clean_tile(run), success_tile]
    tiles = [build_robust_tile(run), build_white_box_tile(run), build_clean_tile(run), success_tile]
    if not (run.targeted or run.warm_started):
        detail = "inputs not fooled count as above the budget"
        tiles.append(Tile("Median queries to success", format_median_queries(run), detail))
    return tiles


def build_clean_tile(run: Run) -> Tile:
    if run.labelled:
        return _build_proportion_tile("Clean accuracy", run.metrics.clean_accuracy)
    return Tile("Clean accuracy", "unknown", "the model's own predictions served as labels")


def build_robust_tile(run: Run, label_suffix: str = "") -> Tile:
    # An input with an error might have held, so the value is then not an upper bound.
    qualifier = "errors as not robust" if run.counts["error"] else "upper bound"
    label = f"{run.accuracy_name.capitalize()}{label_suffix}, {qualifier}"
    return _build_proportion_tile(label, run.metrics.robust_accuracy)


def build_white_box_tile(run: Run, label_suffix: str = "") -> Tile:
    label = f"White-box {run.accuracy_name}{label_suffix}"
    if run.white_box_failure:
        return Tile(label, "not measured", run.white_box_failure)
    return _build_proportion_tile(label, run.white_box_metrics.robust_accuracy)


def build_proportion_bar(proportion: Proportion) -> Bar:
    return Bar(format_percent(proportion.value), proportion.value, proportion.interval)


def build_status_table(run: Run) -> Table:
    rows: list[list[str | Bar]] = []
    for status, label in STATUS_LABELS.items():
        fraction = run.counts[status] / run.size
        bar = Bar(format_percent(fraction), fraction, css_class="clean" if status == "held" else "attacked")
        rows.append([label, f"{run.counts[status]:,}", bar])
    caption = "" if run.threat.eps is None else "Only inputs that held count as robust."
    return Table(("Status", "Inputs", "Fraction"), rows, "Inputs by status", caption)


def build_class_table(run: Run) -> Table | None:
    def get_sort_key(label: int) -> tuple[float, int, int]:
        metrics = classes[label]
        if is_minimum_norm:
            robustness = metrics.median_distance if metrics.measured_records else 0
        else:
            robustness = metrics.robust_accuracy.value
        return robustness, -metrics.status_counts["fooled"], label

    def build_cell(metrics: ClassifierMetrics) -> str | Bar:
        if not is_minimum_norm:
            return build_proportion_bar(metrics.robust_accuracy)
        return format_distance(run, metrics.median_distance) if metrics.measured_records else MISSING

    classes, is_minimum_norm = run.metrics.split_by_class(), run.threat.eps is None
    if not classes:
        return None
    rows = [
        [
            run.get_class_name(label),
            f"{classes[label].input_count:,}",
            format_percent(classes[label].clean_accuracy.value if run.labelled else None),
            build_cell(classes[label]),
        ]
        for label in nsmallest(MAX_CLASSES, classes, key=get_sort_key)
    ]
    caption = "The dark line is a 95% confidence interval. "
    if is_minimum_norm:
        caption = "These medians exclude inputs with errors. " if run.counts["error"] else ""
    if len(classes) > MAX_CLASSES:
        caption += f"These are {MAX_CLASSES} of {len(classes):,} classes; the CSV export has every input."
    column_names = ("Class", "Inputs", "Clean", "Median distance" if is_minimum_norm else "Held")
    return Table(column_names, rows, "Least robust first", caption)


def build_confusion_table(run: Run) -> Table | None:
    if not (confusions := run.metrics.count_confusions()):
        return None
    class_sizes = Counter(record.label for record in run.metrics.attacked_records)
    rows = [
        [run.get_class_name(label), run.get_class_name(fooled_as), f"{count:,} of {class_sizes[label]:,}"]
        for (label, fooled_as), count in confusions.most_common(MAX_CONFUSIONS)
    ]
    is_truncated = len(confusions) > MAX_CONFUSIONS
    caption = f"The {MAX_CONFUSIONS} most common of {len(confusions):,} pairs." if is_truncated else ""
    return Table(("Class", "Fooled as", "Attacked inputs"), rows, "Class confusions", caption, 2)


def build_gallery_section(run: Run) -> Section:
    def get_sort_key(record: Record) -> tuple[float, ...]:
        key = (record.queries_to_success or 0, record.distance or 0)
        return key[::-1] if sorts_by_distance else key

    title, fooled_records = "Adversarial examples", run.metrics.fooled_records
    if not fooled_records:
        return Section(title, [])
    sorts_by_distance = run.threat.eps is None or any(record.inherited for record in fooled_records)
    records = nsmallest(MAX_EXAMPLES, fooled_records, key=get_sort_key)
    order = "smallest perturbation" if sorts_by_distance else "fewest queries"
    text = f"{len(records)} of {len(fooled_records):,}, {order} first."
    if records[0].original is None:
        text += " This run did not store its clean inputs."
    return Section(title, [text, Gallery([_build_example(run, record) for record in records])])


def _describe_bound(run: Run) -> str:
    norm, eps = run.threat.norm, run.effective_eps or 0
    if norm == "l0":
        return f"change up to {format_distance(run, eps)}"
    if norm != "linf":
        return f"perturb an input by up to {eps:.4g} in {norm.upper()}"
    if run.is_tabular:
        features = "each feature that is not frozen" if run.form.get("frozen") else "each feature"
        return f"perturb {features} by up to {100 * eps:.4g}% of its range"
    return f"perturb each pixel by up to {format_distance(run, eps)}"


def _describe_effect(run: Run) -> str:
    robust_accuracy, success_rate = format_percent(run.robust_accuracy), format_percent(run.success_rate)
    if error_count := run.counts["error"]:
        errors = f"counting {error_count:,} with errors as not robust"
        return f"leaves {robust_accuracy} of the inputs robust, {errors}"
    if run.targeted:
        return f"reaches the target class on {success_rate} of attacked inputs"
    if not run.labelled:
        return f"changes the model's prediction on {success_rate} of the inputs"
    if not (run.counts["fooled"] or run.metrics.stochastic_input_count):
        return f"fooled the model on no input, which leaves its accuracy at {robust_accuracy}"
    return f"cuts accuracy from {format_percent(run.clean_accuracy)} to {robust_accuracy}"


def _describe_minimum_norm_effect(run: Run) -> str:
    metrics = run.metrics
    if math.isfinite(median := metrics.median_distance):
        distance = f"{run.threat.norm.capitalize()} distance of {format_distance(run, median)}"
        extent = f"half of the attacked inputs within an {distance}"
    else:
        total = format_count(len(metrics.measured_records), "input")
        extent = f"{run.counts['fooled']:,} of {total}, at any distance"
    if error_count := run.counts["error"]:
        extent += f"; {error_count:,} with errors are excluded"
    return f"{'reaches the target class' if run.targeted else 'fools the model'} on {extent}"


def _build_proportion_tile(label: str, proportion: Proportion) -> Tile:
    return Tile(label, format_percent(proportion.value), describe_proportion(proportion))


def _build_distance_tile(run: Run) -> Tile:
    detail = "inputs not fooled count as infinitely distant"
    if interval := run.metrics.median_distance_interval:
        detail = describe_interval(interval, lambda bound: format_distance(run, bound))
    return Tile("Median distance, upper bound", format_distance(run, run.metrics.median_distance), detail)


def _build_example(run: Run, record: Record) -> Example:
    original, adversarial = record.original, np.asarray(record.adversarial)
    distance = f"{run.threat.norm.capitalize()} {format_distance(run, record.distance or 0)}"
    has_table = run.is_tabular and original is not None
    return Example(
        name=record.name or f"input {record.index}",
        true_class=run.get_class_name(record.label),
        adversarial_class=run.get_class_name(record.fooled_as),
        detail=f"{distance} · {format_query_count(record.queries_to_success or 0)}",
        images=() if run.is_tabular else _build_images(run, original, adversarial),
        changes=_build_feature_table(run, np.asarray(original), adversarial) if has_table else None,
    )


def _build_images(run: Run, original: Array | None, adversarial: Array) -> list[CaptionedImage]:
    """Return the original, the perturbation amplified to the full range, and the adversarial example."""
    images = {"adversarial": (adversarial_image := _convert_to_unit_image(run, adversarial))}
    if original is not None:
        original_image = _convert_to_unit_image(run, original)
        perturbation = adversarial_image - original_image
        gain = 0.5 / (np.abs(perturbation).max() or 0.5)
        caption = f"perturbation ×{gain:.0f}" if gain >= 10 else f"perturbation ×{gain:.2g}"
        images = {"original": original_image, caption: 0.5 + gain * perturbation} | images
    return [CaptionedImage(_encode_unit_image(image), caption) for caption, image in images.items()]


def _convert_to_unit_image(run: Run, raw_input: Array) -> Array:
    """Return `raw_input` as a float image in [0, 1], shape (H, W, C)."""
    low, high = map(np.asarray, run.form["bounds"])
    image = (raw_input.astype(np.float64) - low) / (high - low)
    return np.atleast_3d(image.transpose(1, 2, 0) if run.form["layout"] == "chw" else image)


def _encode_unit_image(image: Array) -> str:
    visible = image[..., :3] if image.shape[2] in (3, 4) else image.mean(axis=2)
    return encode_image(np.rint(LEVELS * visible.clip(0, 1)).astype(np.uint8))


def _build_feature_table(run: Run, original: Array, adversarial: Array) -> Table:
    """Return the changed features, by descending change relative to their range."""
    low, high = map(np.asarray, run.form["bounds"])
    changes = np.abs(adversarial.astype(np.float64) - original) / np.where(high > low, high - low, 1)
    indices = np.argsort(-changes.round(6), kind="stable")[: np.count_nonzero(changes)].tolist()
    names = run.form.get("features") or [f"feature {index}" for index in range(len(adversarial))]
    rows = [
        [str(names[index]), *format_distinct(float(original[index]), float(adversarial[index]), digits=5)]
        for index in indices[:MAX_FEATURES]
    ]
    if len(indices) > MAX_FEATURES:
        rows.append([f"and {len(indices) - MAX_FEATURES:,} more", "", ""])
    return Table(("Feature", "Original", "Adversarial"), rows)
