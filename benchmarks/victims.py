"""The third-party classifiers that benchmarks attack, with their test images."""

import argparse
import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import feint
from feint.core.arrays import Array
from feint.core.onnx_runtime import open_onnx

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Create an argument parser with the `--assets` option that all benchmarks share."""
    argument_parser = argparse.ArgumentParser(description=description)
    argument_parser.add_argument(
        "--assets", type=Path, required=True, help="the directory that contains classifiers/"
    )
    return argument_parser


@dataclass(frozen=True)
class VictimInputs:
    """Correctly classified images of one victim, as uint8 or as float32 in [0, 1], channels last."""

    model: Path
    images: Array
    labels: Array
    starts: Array
    """Each image's starting point: the next correctly classified image of its target class."""

    @property
    def targets(self) -> Array:
        return (self.labels + 1) % 10

    def run_attack(
        self, threat: feint.Threat, *, targeted: bool = False, **options: Any
    ) -> list[feint.Record]:
        """Attack every image. A targeted attack that needs a starting point gets only that image's own."""
        model = feint.Model(self.model, random=False)  # as the reference implementations assume
        options["white_box"] = False
        if not targeted:
            return feint.evaluate(model, self.images, self.labels, threat, **options).records
        if threat.access == "scores" and threat.eps is not None:
            options |= {"targets": self.targets, "starts": feint.Data(self.starts, self.targets)}
            return feint.evaluate(model, self.images, self.labels, threat, **options).records
        records = {}
        for rows in _group_by_starting_point(self.starts, self.targets):
            options |= {
                "targets": self.targets[rows],
                "starts": feint.Data(self.starts[rows], self.targets[rows]),
            }
            run = feint.evaluate(model, self.images[rows], self.labels[rows], threat, **options)
            records |= dict(zip(rows, run.records, strict=True))
        return [records[row] for row in sorted(records)]


def _group_by_starting_point(starts: Array, targets: Array) -> list[list[int]]:
    """Partition the row indices so that each group has one starting point per target class."""
    starts_by_class: dict[int, list[bytes]] = {}
    groups: dict[int, list[int]] = {}
    for row, (start, target) in enumerate(zip(starts, targets.tolist(), strict=True)):
        class_starts = starts_by_class.setdefault(target, [])
        class_starts += [] if start.tobytes() in class_starts else [start.tobytes()]
        groups.setdefault(class_starts.index(start.tobytes()), []).append(row)
    return list(groups.values())


def load_victim_inputs(
    assets: Path, victim: str, input_count: int, *, is_quantized: bool = False, skip: int = 0
) -> VictimInputs:
    """Load correctly classified test images of a victim.

    Args:
        assets: The directory that contains `classifiers/`.
        victim: The model's file name without `.onnx`.
        n: Number of images.
        on_grid: Whether to return uint8 rather than float32 in [0, 1].
        skip: Number of correctly classified images to skip first.
    """
    model = assets / "classifiers" / f"{victim}.onnx"
    images, labels = _load_correct_images(model)
    images = images if is_quantized else images / np.float32(255)
    rows = np.arange(skip, skip + input_count)
    starts = [row + np.argmax(labels[row:] == (labels[row] + 1) % 10) for row in rows]
    return VictimInputs(model, images[rows], labels[rows], images[starts])


@cache
def _load_correct_images(model: Path) -> tuple[Array, Array]:
    dataset_name = model.name.split("-")[0]
    if dataset_name == "imagenet":
        with (model.parent / "imagenet-val" / "labels.csv").open() as file:
            rows = list(csv.DictReader(file))
        images = np.stack([Image.open(model.parent / "imagenet-val" / row["file"]) for row in rows])
        labels = np.array([int(row["label"]) for row in rows])
    else:
        arrays = np.load(model.parent / f"{dataset_name}-test.npz")
        images, labels = arrays["images"][:1000], arrays["labels"][:1000]
    session = open_onnx(model)
    batches = np.array_split(images.transpose(0, 3, 1, 2) / np.float32(255), 20)
    predicted = np.concatenate([session.run(None, {"input": batch})[0].argmax(axis=1) for batch in batches])
    return images[predicted == labels], labels[predicted == labels]
