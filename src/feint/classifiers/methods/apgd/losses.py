"""The losses that APGD maximizes. Logits have shape (N, K); classes and results have shape (N,)."""

import torch
from torch import Tensor

_DLR_CLASS_COUNT = 4
"""The number of logits that the denominator of the targeted DLR loss needs."""


def convert_to_logits(outputs: Tensor, *, are_probabilities: bool) -> Tensor:
    """Convert model outputs to logits. A single column is the score of class 1 of two."""
    outputs = outputs.reshape(len(outputs), -1)
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if outputs.shape[1] == 1:
        outputs = torch.cat([1 - outputs if are_probabilities else torch.zeros_like(outputs), outputs], dim=1)
    return outputs.clamp(min=torch.finfo(torch.float32).tiny).log() if are_probabilities else outputs


def exclude_class(logits: Tensor, classes: Tensor) -> Tensor:
    """Return `logits` with the logit of each row's class set to minus infinity."""
    return logits.scatter(1, classes[:, None], -torch.inf)


def merge_class(logits: Tensor, source_class: int, classes: Tensor) -> Tensor:
    """Return `logits` in which each row's class has the maximum of its logit and that of `source_class`.

    The logit of `source_class` becomes minus infinity.
    """
    merged = _gather_logit(logits, classes).maximum(logits[:, source_class])
    remaining = exclude_class(logits, torch.full_like(classes, source_class))
    return remaining.scatter(1, classes[:, None], merged[:, None])


def compute_margin(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the logit of each row's class minus the largest other logit."""
    return _gather_logit(logits, classes) - exclude_class(logits, classes).amax(1)


def compute_log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    """Return log(p / (1 - p)) for the softmax probability p of each row's class.

    The cross-entropy is softplus(-log_odds). It has the same maximizers and gradient direction as
    -log_odds, but its gradient underflows where p rounds to 1.
    """
    return _gather_logit(logits, classes) - exclude_class(logits, classes).logsumexp(1)


def compute_dlr(logits: Tensor, targets: Tensor, labels: Tensor | None) -> Tensor:
    """Return the targeted difference of logits ratio (Croce and Hein 2020, equation 7).

    Args:
        logits: The logits. Rows with fewer than four finite ones, or whose four largest are equal, have
            no denominator and give the plain difference.
        targets: The class to raise.
        labels: The class to overtake, or None for the largest logit other than the target's.
    """
    if labels is None:
        difference = compute_margin(logits, targets)
    else:
        difference = _gather_logit(logits, targets) - _gather_logit(logits, labels)
    if logits.shape[1] < _DLR_CLASS_COUNT:
        return difference
    largest = logits.topk(_DLR_CLASS_COUNT, dim=1).values
    spread = largest[:, 0] - (largest[:, 2] + largest[:, 3]) / 2
    return difference / torch.where(spread.isfinite() & (spread > 0), spread, 1.0)


def _gather_logit(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None]).squeeze(1)
