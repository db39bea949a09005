"""The settings of the ADMM attacks. A hyperparameter that is None is adapted to the model's outputs."""

from pydantic import Field

from feint.classifiers.methods.admm.iteration import Distortion, DistortionKind
from feint.classifiers.methods.base import Method, Task


class AdmmSettings(Method):
    """The settings of all ADMM variants."""

    distortion: DistortionKind | None = None
    """The function to minimize: `l2` (squared), `l1`, `l0` or `elastic-net`. Defaults to the threat norm."""
    beta: float = Field(default=1.0, ge=0)
    """The elastic net's weight on half the squared L2 norm."""
    gamma: float | None = Field(default=None, gt=0)
    """Weight of the distortion. The paper uses 1 (MNIST, ImageNet) and 10 (CIFAR-10)."""
    rho: float | None = Field(default=None, gt=0)
    """Penalty on z - delta. The paper uses 10 (MNIST), 2000 (CIFAR-10) and 1000 (ImageNet)."""
    kappa: float = Field(default=0.0, ge=0)
    """Confidence: the margin by which the iterates must be adversarial. Requires score access."""
    linf: float = Field(default=1.0, gt=0, le=1)
    """A Linf bound on every query, in addition to the threat model's norm. Requires score access."""

    def create_distortion(self, task: Task) -> Distortion:
        """Return the distortion function for `task`. Under Linf the default is squared L2."""
        norm = task.threat.norm
        return Distortion(self.distortion or ("l2" if norm == "linf" else norm), self.beta)

    def get_box_radius(self, task: Task) -> float:
        """Return the Linf radius of the box constraint: `linf`, or a smaller Linf eps."""
        eps = task.threat.eps
        return min(self.linf, eps) if eps is not None and task.threat.norm == "linf" else self.linf


class ZerothOrderSettings(AdmmSettings):
    """The settings of the zeroth-order delta update."""

    alpha: float | None = Field(default=None, gt=0)
    """Iteration k has the proximal weight eta = alpha * sqrt(k). The authors' code uses 10."""
    directions: int = Field(default=20, ge=2)
    """The paper's Q: random directions per gradient estimate."""
    nu: float | None = Field(default=None, gt=0)
    """L2 norm of a probe. The paper uses 0.5."""


class SmoothingSettings(ZerothOrderSettings):
    """The settings of the smoothed label loss of decision-based ZO-ADMM."""

    samples: int = Field(default=10, ge=1)
    """The paper's N: noisy copies per smoothed label."""
    mu: float | None = Field(default=None, gt=0)
    """L2 radius of that noise. The paper uses 1 (MNIST), 0.1 (CIFAR-10) and 0.01 (ImageNet).
    By default each copy is an independent probe, which gives N times as many directions."""


class BayesianSettings(AdmmSettings):
    """The settings of the Bayesian-optimization delta update."""

    ard: bool = False
    """Automatic relevance determination: one length scale per coordinate instead of a shared one."""
    history: int = Field(default=64, ge=12)
    """The maximum number of observations in the Gaussian process."""
    side: int = Field(default=32, ge=1)
    """Maximum number of grid cells per spatial axis. Larger images use an upsampled perturbation."""
