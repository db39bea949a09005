"""`Model`: a classifier's source and its settings."""

import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from feint.classifiers.models.remote_config import Served
from feint.core.errors import FeintError

OutputScale = Literal["probability", "logit"]

PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib")
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".h5", ".keras")
_MODEL_FILE_SUFFIXES = (".onnx", ".ort", ".pt2", *PICKLE_SUFFIXES, *CHECKPOINT_SUFFIXES)
_ALLOWED_VALUES = {"channel_order": ("rgb", "bgr"), "output_scale": ("probability", "logit")}


@dataclass(frozen=True, eq=False)
class Model:
    """A classifier with optional settings. Pass it to `evaluate` as `model`."""

    source: Any
    """The path of an ONNX, `torch.export` or pickle file, a Hugging Face model name or directory, a URL or
    a `Served`, a torch module, a scikit-learn style estimator, or any callable on a batch."""
    _: KW_ONLY
    mean: float | Sequence[float] | None = None
    """With `std`: an ONNX or torch model receives `(x - mean) / std` for `x` in [0, 1], per channel."""
    std: float | Sequence[float] | None = None
    batch_size: int | None = None
    """The maximum number of rows per call: by default 64, and fewer for large images."""
    layout: Literal["chw", "hwc"] | None = None
    """The layout of an ONNX or `torch.export` model whose input shape is ambiguous."""
    output: str | None = None
    """The output that contains the scores (a name, key or tuple index), or an estimator's method name."""
    channel_order: Literal["rgb", "bgr"] | None = None
    """The model's channel order. `"bgr"` reverses the input channels before `mean` and `std` apply."""
    transform: Any = None
    """A torch module's preprocessing, from a PIL image to its input tensor. Eps refers to the image."""
    multi_label: bool | None = None
    """Whether each output is an independent label. By default the model or the labels must indicate it."""
    threshold: float | Sequence[float] | None = None
    """The probability above which a binary or multi-label output is positive: 0.5, or one per label."""
    attacked_label: int | str | None = None
    """The multi-label output, by index or name, whose decision must change. By default any output."""
    output_scale: OutputScale | None = None
    """The scale of a binary or multi-label head. By default it is inferred from the first batch."""
    abstain: int | str | None = None
    """The class, by index or name, with which the model rejects an input."""
    random: bool | None = None
    """Whether the model is stochastic. By default the attack on each input tests this."""
    max_queries: int | None = None
    """The query limit for the whole run, including resumes. The run stops there and can be resumed."""
    device: str | None = None
    """The inference device, such as `"cuda"`. By default a torch module stays on its current device."""
    trust_code: bool = False
    """Allows sources that can execute code: pickles, `torch.export` files, custom Hugging Face models."""

    def __post_init__(self) -> None:
        if isinstance(self.source, str) and self.source.lower().startswith(("http://", "https://")):
            object.__setattr__(self, "source", Served(self.source))
        for setting, allowed in _ALLOWED_VALUES.items():
            if (value := getattr(self, setting)) not in (None, *allowed):
                raise FeintError(f"{setting} is {value!r}; expected {' or '.join(map(repr, allowed))}")
        if self.threshold is not None:
            thresholds = np.asarray(self.threshold)
            if thresholds.dtype.kind != "f" or not ((thresholds > 0) & (thresholds < 1)).all():
                raise FeintError(
                    f"threshold is {self.threshold!r}; expected probabilities strictly between 0 and 1 "
                    "(0.5 is a logit of 0)"
                )
            object.__setattr__(self, "threshold", thresholds.tolist())
        if self.multi_label is False:
            self.reject_settings("a single-label model", "attacked_label")

    @property
    def path(self) -> Path | None:
        """The absolute path, if the source is a file or directory."""
        is_path = isinstance(self.source, str | os.PathLike) and self.hub_name is None
        return Path(self.source).expanduser().absolute() if is_path else None

    @property
    def hub_name(self) -> str | None:
        """The source, if it has the Hugging Face form `owner/model` and is not a path."""
        name = self.source
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
            return None
        return None if name.lower().endswith(_MODEL_FILE_SUFFIXES) or Path(name).exists() else name

    @property
    def has_normalization(self) -> bool:
        return self.mean is not None or self.std is not None

    def reject_settings(self, kind: str, *settings: str) -> None:
        """Raise `FeintError` if any of `settings` is set, because a model of this `kind` would ignore it."""
        for setting in settings:
            if getattr(self, setting) is not None:
                raise FeintError(f"{setting} does not apply to {kind}; remove it")
