"""The interface between an attack and the engine: subclass `Method` to implement a custom attack.

An attack is a generator. It receives a `Task`, yields batches of candidates, and is sent a `QueryResult`
for each batch. The engine alone calls the model, enforces the query budget, hides the outputs that the
threat model forbids, and keeps the best adversarial example.

Points are float32 arrays of shape (C, H, W) in [0, 1], whatever format the model takes, and distances are
in the same units. A feature vector has C = H = 1.
"""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from feint.classifiers.input_space import InputSpace, clip_and_quantize
from feint.classifiers.threat_model import Threat
from feint.core.arrays import LEVELS, Array
from feint.core.errors import FeintError
from feint.core.settings import Settings
from feint.optim.norms import compute_norm, project_onto_ball

NO_CLASS = -1
"""The entry of a ranking at a position for which the model returned no class."""
FIRST_UNLISTED_CLASS = 10**9
"""The first index assigned to classes that occur in model outputs but not in the list of class names."""


class QueryResult:
    """The model's outputs for a batch of n candidates, restricted to what the threat model exposes.

    The *reference class* is the target class, or the true class in an untargeted attack. Scores are logits
    or log-probabilities. Under label access, reading `scores`, `margin` or `cross_entropy` raises an error.
    Treat all arrays as read-only.

    Attributes:
        sent: The points that the model received, after clipping and quantization. Shape (n, C, H, W).
        gradient: For white-box methods only, the gradient of `Method.gradient_loss` at `sent`, and zero
            in invalid rows. Shape (n, C, H, W).
    """

    __slots__ = ("_outputs", "gradient", "sent")

    gradient: Array

    def __init__(self, sent: Array, outputs: Array) -> None:
        self.sent = sent
        self._outputs = outputs

    @property
    def fooled(self) -> Array:
        """Whether the top class meets the attack goal, regardless of the distance. Shape (n,)."""
        return self._outputs["fooled"]

    @property
    def valid(self) -> Array:
        """False where the model returned NaN or infinity; such rows repeat the clean output. Shape (n,)."""
        return self._outputs["state"] > 0

    @property
    def ranking(self) -> Array:
        """The indices of the k visible classes, in descending order of score. Shape (n, k)."""
        return self._outputs["ranking"].astype(np.intp)

    @property
    def scores(self) -> Array:
        """The scores of the classes in `ranking`. Shape (n, k)."""
        return self._outputs["scores"]

    @property
    def margin(self) -> Array:
        """The margin loss: negative if adversarial, infinite if the reference class is hidden. Shape (n,)."""
        return self._outputs["margin"]

    @property
    def cross_entropy(self) -> Array:
        """The negative log-probability of the reference class. Shape (n,).

        Under top-k access it is the negated score of that class, and infinite where the class is hidden.
        """
        return self._outputs["cross_entropy"]

    def get_class_scores(self, classes: Array) -> Array:
        """Return the scores of the class indices `classes`, NaN where hidden. Shape (n, len(classes))."""
        matches = self._outputs["ranking"][:, :, None] == classes
        return np.where(matches.any(axis=1), (self.scores[:, :, None] * matches).sum(axis=1), np.nan)


type Search[T] = Generator[Array, QueryResult, T]
"""Yields batches of candidates, shape (n, C, H, W), is sent a `QueryResult` for each, and returns a `T`."""

type ScoreWeighting = Callable[[Array], Array]
"""Maps logits or log-probabilities, shape (n, class_count), to weights of the same shape."""

type Surrogate = Callable[[Array, ScoreWeighting], Array]
"""A differentiable model with the same classes as the attacked one. Calling it costs no queries.

Maps points, shape (n, C, H, W), and a `ScoreWeighting` to the gradient of each point's weighted score sum.
"""

type SurrogateUse = Literal["unused", "optional", "needed"]


@dataclass(frozen=True)
class SetupTask:
    """The argument of `Method.prepare`.

    Setup queries have no reference class, so only `sent`, `ranking`, `scores` and `valid` of their results
    are meaningful.
    """

    threat: Threat
    space: InputSpace
    iterate_inputs: Callable[[], Iterator[Array]]
    """Iterates over the pool of starting points, in an order that depends only on their content."""


@dataclass(frozen=True)
class Task:
    """One input to attack, with its goal and constraints: all that a method knows before its first query."""

    x: Array
    """The clean input, shape (C, H, W)."""
    label: int
    """The true class."""
    target: int | None
    """The target class, or None in an untargeted attack."""
    threat: Threat
    """The threat model: access level, norm and eps. Without an eps, the goal is the minimum norm."""
    space: InputSpace
    """The bounds and quantization of the model's inputs."""
    clean: QueryResult
    """The model's output for `x`. This query has already been counted."""
    starts: Callable[..., Iterator[Array]]
    """Iterates over unverified starting points: other inputs that may be adversarial, most likely first.
    After this call, an attack that never crosses the decision boundary ends as an error, unless the call
    had `needed=False`."""
    surrogates: Sequence[Surrogate] = ()
    """The surrogate models that the user supplied."""
    prepared: Any = None
    """The return value of `Method.prepare`."""
    score_rounding_step: float = 0.0
    """The step to which the clean scores appear to be rounded: 1 for one-hot outputs, 0 for exact ones."""
    score_noise_std: float = 0.0
    """The standard deviation of a score difference between repeats. Detecting noise restarts the attack."""
    is_stochastic: Callable[[], bool] = lambda: False
    """Whether repeated queries have so far returned different outputs. Label access reveals this late."""
    set_misleading_scores: Callable[[bool], None] = lambda is_misleading: None
    """Reports whether the scores mislead the search. The last value becomes `Record.misleading_scores`."""

    @property
    def reference_class(self) -> int:
        """The class whose score the attack optimizes: the target class if there is one, else `label`."""
        return self.label if self.target is None else self.target

    @property
    def quantization_step(self) -> float:
        """The smallest representable perturbation: 1/255 for 8-bit inputs, 0 for continuous ones."""
        return 1 / LEVELS if self.space.is_quantized else 0.0

    @cached_property
    def perturbation_bounds(self) -> tuple[Array, Array]:
        """The elementwise lower and upper bounds of a perturbation that keeps `x` in [0, 1]."""
        return -self.x, 1 - self.x

    def clip_perturbation(self, perturbation: Array) -> Array:
        """Return `perturbation` clipped to `perturbation_bounds`."""
        return _clip_elementwise(perturbation, *self.perturbation_bounds)

    def distance(self, point: Array) -> float:
        """Return the distance from `x` to `point`, shape (C, H, W), in the threat model's norm."""
        return compute_norm(point - self.x, self.threat.norm)

    def clip_and_quantize(self, points: Array) -> Array:
        """Return what the engine would send for one candidate or a batch. It may lie outside the eps-ball."""
        return self.space.clip_and_quantize(points, self.x)

    def project(self, point: Array, radius: float) -> Array:
        """Project a point onto the valid inputs within `radius` of `x`.

        Args:
            point: One candidate, shape (C, H, W).
            radius: Radius of the ball, in the threat model's norm.

        Returns:
            A clipped and quantized point inside the ball, shape (C, H, W).
        """
        norm = self.threat.norm
        if norm == "linf":
            return self.clip_and_quantize(_clip_elementwise(point, *self.get_linf_box(radius)))
        perturbation = clip_and_quantize(point, is_quantized=False) - self.x
        if norm == "l0":
            return self.clip_and_quantize(self.x + project_onto_ball(perturbation, norm, radius))
        return self.clip_and_quantize(self.x + self.space.project_perturbation(perturbation, norm, radius))

    def get_linf_box(self, radius: float) -> tuple[Array, Array]:
        """Return the elementwise lowest and highest valid points within the Linf `radius` of `x`."""
        return self._eps_box if radius == self.threat.eps else self._compute_linf_box(radius)

    @cached_property
    def _eps_box(self) -> tuple[Array, Array]:
        low, high = self._compute_linf_box(self.threat.eps or 0.0)
        low.flags.writeable = high.flags.writeable = False
        return low, high

    def _compute_linf_box(self, radius: float) -> tuple[Array, Array]:
        half_width = self.space.get_linf_radius(radius)
        return self.clip_and_quantize(self.x - half_width), self.clip_and_quantize(self.x + half_width)


class NoStartingPointError(Exception):
    """Raised by an attack that requires an adversarial starting point and finds none."""


class Method(Settings):
    """The base class of attacks on classifiers: immutable settings and a search for one input.

    A subclass sets `name` and `needs`, declares its settings as annotated fields with defaults, and
    implements `fits` and `search`. `feint methods` prints the first line of its docstring.

    Example:
        class RandomCorners(Method):
            name = "random-corners"
            needs = "Linf and an eps"

            def fits(self, threat, targeted):
                return threat.norm == "linf" and threat.eps is not None

            def search(self, task, rng):
                low, high = task.get_linf_box(task.threat.eps)
                while True:
                    yield np.where(rng.random(task.x.shape) < 0.5, low, high)[None]
    """

    name: ClassVar[str]
    """The public name, used in `method=`, in reports and to seed the random stream."""
    needs: ClassVar[str]
    """A description of the threat models that `fits` accepts, for error messages and `feint methods`."""
    yields_quantized: ClassVar[bool] = False
    """Whether every batch is a new array of points from `Task.clip_and_quantize`, `get_linf_box` or
    `project`. The engine then skips clipping and quantization, and validates only the successes."""
    gradient_loss: ClassVar[Literal["margin", "cross_entropy"] | None] = None
    """For white-box methods, the loss whose gradient `QueryResult.gradient` holds."""
    surrogates: ClassVar[SurrogateUse] = "unused"
    """Whether the method ignores, accepts or requires `Task.surrogates`."""

    @property
    def seed_key(self) -> str:
        """The key of the method's random stream: its public name and its non-default settings.

        Renaming the class or adding a setting therefore changes no result.
        """
        settings = sorted(self.model_dump(exclude_defaults=True).items())
        return ",".join([self.name, *(f"{name}={value}" for name, value in settings)])

    @property
    def setup_budget(self) -> int:
        """The maximum number of queries for `prepare`, which runs only if this is positive."""
        return 0

    def prepare(self, setup: SetupTask, rng: np.random.Generator) -> Search[Any]:
        """Query the model once for all inputs, before any is attacked.

        Args:
            setup: The threat model, the input space and the pool of starting points.
            rng: The only permitted source of randomness.

        Returns:
            Any value. Each `search` receives it as `task.prepared`.
        """
        yield from ()

    @abstractmethod
    def fits(self, threat: Threat, targeted: bool) -> bool:
        """Return whether the method supports `threat` and this kind of goal. Called before any query."""

    @abstractmethod
    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        """Attack one input by yielding candidates until the engine stops the generator.

        The engine stops it at the query budget or, under a fixed eps, at the first success. The budget is
        not passed in, so a longer run begins with the queries of a shorter one. A repeated candidate is
        served from the cache at no cost. An exception ends the input with the status `error`.

        Args:
            task: The input, the goal and the constraints.
            rng: The only permitted source of randomness, so that runs are reproducible and resumable.

        Yields:
            Batches of candidates, shape (n, C, H, W). Each `yield` evaluates to the batch's `QueryResult`.
        """


def create_goal_weighting(
    reference_class: int, targeted: bool, competing_class: int | None = None
) -> ScoreWeighting:
    """Create the weighting whose surrogate gradient points toward the attack goal.

    Args:
        reference_class: The target class, whose log-probability is increased, or the true class, whose
            score is decreased.
        targeted: Whether `reference_class` is a target.
        competing_class: In an untargeted attack, the class to increase. By default, all other classes are
            weighted by their softmax.
    """

    def compute_weights(scores: Array) -> Array:
        class_count = scores.shape[1]
        if reference_class >= class_count:  # a label-only model does not reveal its class count earlier
            raise FeintError(
                f"a surrogate has {class_count} classes, so class index {reference_class} is out of range; "
                "pass surrogates with the model's classes, in the same order"
            )
        other_scores = np.where(np.arange(class_count) == reference_class, -np.inf, scores)
        weights = np.exp(other_scores - other_scores.max(axis=1, keepdims=True))
        if competing_class is not None and competing_class < class_count and not targeted:
            weights = np.zeros_like(scores) + (np.arange(class_count) == competing_class)
        weights /= weights.sum(axis=1, keepdims=True)
        weights[:, reference_class] = -1
        return -weights if targeted else weights

    return compute_weights


def create_random_weighting(rng: np.random.Generator) -> ScoreWeighting:
    """Create uniform random weights for output diversified sampling (Tashiro, Song and Ermon, 2020)."""
    return lambda scores: rng.uniform(-1, 1, scores.shape)


def _clip_elementwise(values: Array, low: Array, high: Array) -> Array:
    """Equivalent to `np.clip`, but faster when the bounds are arrays."""
    clipped = np.maximum(values, low)
    return np.minimum(clipped, high, out=clipped)
