"""A transfer-based attack: train a substitute model on the model's labels, then attack the substitute.

Papernot et al., "Practical Black-Box Attacks against Machine Learning", ASIA CCS 2017.
"""

from itertools import count, islice
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Method, NoStartingPointError, Search, SetupTask, Task
from feint.classifiers.methods.carlini_wagner import CarliniWagner
from feint.classifiers.methods.common.sampling import CoarseGrid, iterate_batch_sizes
from feint.classifiers.methods.pgd import Pgd
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array
from feint.core.errors import FeintError, import_extra

if TYPE_CHECKING:
    from feint.classifiers.methods.common.substitute import Substitute

SUBSTITUTE_GRID_SIDE = 32
"""The maximum height and width of the substitute's inputs."""
MAX_AUGMENTATION_ROUNDS = 4
"""The maximum number of times that the training set is labeled and the substitute is trained."""


class Transfer(Method):
    """Transfer (transfer-based): train a substitute on labels, attack it, and query the iterates."""

    name: ClassVar[str] = "transfer"
    needs: ClassVar[str] = "torch installed, and L2 or Linf with an eps"

    queries: int = Field(default=4000, ge=4)
    """Query budget for training the substitute, which all inputs share."""
    training_steps: int = Field(default=1000, ge=1)
    """Adam steps in the final round of training. Earlier rounds use a quarter as many."""
    augmentation: float = Field(default=0.1, gt=0)
    """Linf step by which each round moves the training points toward the substitute's decision boundary."""
    kappa: float = Field(default=20.0, ge=0)
    """Confidence of C&W on the substitute. With an eps, PGD is used instead."""
    replay_every: int = Field(default=5, ge=1)
    """Steps on the substitute per query of the model."""

    @property
    def setup_budget(self) -> int:
        return self.queries

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.norm == "l2" or (threat.norm == "linf" and threat.eps is not None)

    def prepare(self, setup: SetupTask, rng: np.random.Generator) -> Search["Substitute"]:
        """Train the substitute on the pool of starting points, with Jacobian-based data augmentation."""
        import_extra("torch", extra="torch", needed_for="the method transfer")
        from feint.classifiers.methods.common.substitute import Substitute

        grid = CoarseGrid(setup.space.unit_shape, SUBSTITUTE_GRID_SIDE)
        input_count = sum(1 for _ in islice(setup.iterate_inputs(), self.queries // 2))
        round_count = min(MAX_AUGMENTATION_ROUNDS, self.queries // input_count)
        offsets = np.zeros((input_count, *grid.shape), np.float32)
        labeled_rounds: list[tuple[Array, Array]] = []
        for round_number in range(1, round_count + 1):
            inputs, labels, is_valid = yield from _query_labels(setup, grid, offsets)
            if not is_valid.any():
                raise FeintError(
                    "the model returned NaN or infinity for every training input of the substitute"
                )
            labeled_rounds.append((inputs[is_valid], labels[is_valid]))
            is_final_round = round_number == round_count
            step_count = self.training_steps if is_final_round else -(-self.training_steps // 4)
            all_inputs, all_labels = map(np.concatenate, zip(*labeled_rounds, strict=True))
            substitute = Substitute(grid, all_inputs, all_labels, step_count, rng)
            if not is_final_round:
                _, gradients = substitute.compute_margins(*labeled_rounds[-1])
                offsets[is_valid] -= self.augmentation * np.sign(gradients)
        return substitute

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        substitute: Substitute = task.prepared
        if task.reference_class not in substitute.classes or len(substitute.classes) < 2:
            raise NoStartingPointError(
                f"the substitute's training set must contain class {task.reference_class} and one other "
                "class; add such inputs to starts"
            )
        sign, call_counter = 1 if task.target is None else -1, count()

        def compute_substitute_gradient(point: Array) -> Search[tuple[float, Array]]:
            if next(call_counter) % self.replay_every == 0:
                yield point[None]
            margin, gradient = substitute.compute_point_margin(point, task.reference_class)
            return sign * margin, sign * gradient

        attack = CarliniWagner(kappa=self.kappa) if task.threat.eps is None else Pgd()
        yield from attack.search_with_oracle(task, rng, compute_substitute_gradient)


def _query_labels(setup: SetupTask, grid: CoarseGrid, offsets: Array) -> Search[tuple[Array, Array, Array]]:
    """Query the first n pool inputs plus `offsets`, shape (n, C, h, w).

    Returns:
        The queried points downsampled to `grid`, their predicted classes, and which outputs were valid.
    """
    pairs, batches = zip(offsets, setup.iterate_inputs(), strict=False), []
    for size in iterate_batch_sizes(len(offsets), int(offsets[0].nbytes * grid.cell_area)):
        result = yield np.stack([point + grid.upsample(offset) for offset, point in islice(pairs, size)])
        batches.append((grid.average_pixels(result.sent), result.ranking[:, 0], result.valid))
    inputs, labels, is_valid = map(np.concatenate, zip(*batches, strict=True))
    return inputs, labels, is_valid
