"""Run the attacks of Foolbox, ART and AutoAttack on a model that counts queries and CPU time."""

import math
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from feint.core.arrays import Array

SQUARE_SCHEDULE_LENGTH = 10_000
"""Number of iterations in the Square Attack's size schedule, as in its paper."""
MAX_ITERATIONS = 10**6
"""Iteration limit of the decision-based attacks, so high that the stop condition always ends them."""
MATCHED_FEATURE_COUNT = 100
"""Approximate number of features that are compared to match a queried row to its clean image."""


class StopAttack(Exception):
    """Interrupts a library's attack, whose own limit is in iterations rather than queries or seconds."""


class Improvement(NamedTuple):
    """An adversarial example with a smaller perturbation than all earlier ones for its image."""

    queries: int
    """Cumulative query count, including this example."""
    cpu_seconds: float
    """Cumulative CPU time of the attack and the model."""
    distance: float


class InstrumentedModel:
    """A model wrapper that records the progress of one attack. As in feint, every adversarial query counts.

    Args:
        compute_logits: The victim model.
        images: The clean images, float32 in [0, 1], with the batch axis first.
        classes: The true labels, or the target classes if `targeted`, shape (N,).
        should_stop: The stop condition, checked before each batch. If it holds, the call raises `StopAttack`.
        targeted: Whether the attack is targeted.
        norm_order: The p of the Lp distance.

    Attributes:
        queries: Number of rows evaluated so far.
        cpu_seconds: CPU time of the attack and the model, excluding this wrapper's bookkeeping.
        finds: Each image's improvements, in order.
        min_distances: Each image's smallest adversarial distance, or infinity, shape (N,).
    """

    def __init__(
        self,
        compute_logits: Callable[[Array], Array],
        images: Array,
        classes: Array,
        should_stop: Callable[["InstrumentedModel"], bool],
        *,
        targeted: bool = False,
        norm_order: float = 2,
    ) -> None:
        self._compute_logits, self._should_stop, self._norm_order = compute_logits, should_stop, norm_order
        self.images, self.classes, self.targeted = images, classes, targeted
        self.class_count = compute_logits(images[:1]).shape[1]
        self.queries, self.cpu_seconds = 0, 0.0
        self.improvements: list[list[Improvement]] = [[] for _ in images]
        self.min_distances = np.full(len(images), math.inf)
        self._last_return_time = time.process_time()

    def __call__(self, batch: Array) -> Array:
        self.cpu_seconds += time.process_time() - self._last_return_time
        if self._should_stop(self):
            raise StopAttack
        batch = (batch if np.isfinite(batch.sum()) else np.nan_to_num(batch)).clip(0, 1).astype(np.float32)
        start_time = time.process_time()
        logits = self._compute_logits(batch)
        self.cpu_seconds += time.process_time() - start_time
        self._record_improvements(batch, logits)
        self.queries += len(batch)
        self._last_return_time = time.process_time()
        return logits

    @property
    def one_hot(self) -> Array:
        """`classes` in one-hot encoding, shape (N, class_count)."""
        return np.float32(self.classes[:, None] == np.arange(self.class_count))

    def _record_improvements(self, batch: Array, logits: Array) -> None:
        image_indices = self._match_images(batch)
        rows = np.flatnonzero((logits.argmax(axis=1) == self.classes[image_indices]) == self.targeted)
        perturbations = (batch[rows] - self.images[image_indices[rows]]).reshape(len(rows), batch[0].size)
        distances = np.linalg.norm(perturbations, self._norm_order, axis=1)
        for row, index, distance in zip(rows.tolist(), image_indices[rows], distances.tolist(), strict=True):
            if distance < self.min_distances[index]:
                self.min_distances[index] = distance
                self.improvements[index].append(
                    Improvement(self.queries + row + 1, self.cpu_seconds, distance)
                )

    def _match_images(self, batch: Array) -> Array:
        """Return the index of each row's clean image.

        Only Square removes images from its batch. Its perturbations are small, so the nearest image matches.
        """
        image_count = len(self.images)
        if image_count in (1, len(batch)):
            return np.arange(len(batch)) % image_count
        stride = max(batch[0].size // MATCHED_FEATURE_COUNT, 1)
        rows, images = (array.reshape(len(array), -1)[:, ::stride] for array in (batch, self.images))
        return np.abs(rows[:, None] - images).max(axis=2).argmin(axis=1)


def run_foolbox_attack(
    model: InstrumentedModel, starting_points: Array, attack: str, backend: str = "numpy"
) -> None:
    """Run a decision-based attack of Foolbox.

    Args:
        model: The victim and the images to attack.
        starting_points: One adversarial example per image, in the shape of `model.images`.
        attack: `"HopSkipJump"` or `"Boundary"`.
        backend: The tensor library that Foolbox computes with, `"numpy"` or `"torch"`.
    """
    library = import_module("foolbox")
    to_tensor = import_module("torch").tensor if backend == "torch" else np.array
    criterion_class = library.TargetedMisclassification if model.targeted else library.Misclassification
    getattr(library.attacks, f"{attack}Attack")(steps=MAX_ITERATIONS).run(
        library.NumPyModel(model, bounds=(0, 1)),
        to_tensor(model.images),
        criterion_class(to_tensor(model.classes)),
        starting_points=to_tensor(starting_points),
    )


def create_art_classifier(model: InstrumentedModel) -> Any:
    """Wrap `model` in ART's black-box estimator."""
    estimator_class = import_module("art.estimators.classification").BlackBoxClassifierNeuralNetwork
    shape = model.images.shape[1:]
    classifier = estimator_class(
        model, shape, model.class_count, channels_first=shape[0] <= 3, clip_values=(0, 1)
    )
    classifier.predict = lambda batch, **_: model(batch)  # ART's own `predict` is slow: one row per call
    return classifier


def run_art_attack(model: InstrumentedModel, starting_points: Array, attack: str) -> None:
    """Run a decision-based attack of ART, which processes one image at a time.

    Args:
        model: The victim and the images to attack.
        starting_points: One adversarial example per image, in the shape of `model.images`.
        attack: `"HopSkipJump"` or `"BoundaryAttack"`.
    """
    attack_class = getattr(import_module("art.attacks.evasion"), attack)
    instance = attack_class(
        create_art_classifier(model), targeted=model.targeted, max_iter=MAX_ITERATIONS, verbose=False
    )
    instance.generate(model.images, model.one_hot_classes, x_adv_init=starting_points)


def run_art_square(model: InstrumentedModel, starting_points: Array, eps: float, p_init: float) -> None:
    """Run ART's Square Attack.

    Args:
        model: The victim and the images to attack.
        starting_points: Unused. All attacks in this module share their first two parameters.
        eps: Linf radius, as a fraction of the input range.
        p_init: Fraction of the pixels that the first square covers.
    """
    attack = import_module("art.attacks.evasion").SquareAttack(
        create_art_classifier(model), max_iter=SQUARE_SCHEDULE_LENGTH, eps=eps, p_init=p_init, verbose=False
    )
    attack.generate(model.images, model.one_hot_classes)


def run_autoattack_square(
    model: InstrumentedModel, starting_points: Array, eps: float, p_init: float
) -> None:
    """Run AutoAttack's Square Attack, with the parameters of `run_art_square`."""
    torch = import_module("torch")
    attack = import_module("pyautoattack.square").SquareAttack(
        lambda batch: torch.from_numpy(model(batch.numpy())),
        n_queries=SQUARE_SCHEDULE_LENGTH,
        eps=eps,
        p_init=p_init,
    )
    images, labels = torch.tensor(model.images), torch.tensor(model.classes)
    attack.init_hyperparam(images)
    attack.attack_single_run(images, labels)
