"""Differentiable resizing, cropping and normalization that reproduce an image processor or transform."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from feint.classifiers.data.base import InputSpec
from feint.classifiers.input_space import InputSpace
from feint.core.arrays import LEVELS
from feint.core.errors import FeintError

Size = tuple[int, int]
INTERPOLATION_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
MAX_LEVEL_DIFFERENCE = 2.5
"""In 8-bit levels. Pillow and torchvision, either of which a processor may use, differ by about this much."""
CONVNEXT_MIN_STRETCH_SIZE = 384
"""The input size in pixels from which ConvNeXt's processor stretches images instead of cropping them."""


def parse_image_processor(processor: Any, channel_count: int) -> "Preprocessing":
    """Parse the steps of a Hugging Face image processor."""
    if hasattr(processor, "val_transforms"):  # A wrapper around a timm transform.
        return parse_transform(processor.val_transforms, channel_count)
    settings = processor.to_dict()

    def get_setting(enable_flag: str, name: str, default: Any) -> Any:
        value = settings.get(name) if settings.get(enable_flag) else None
        return default if value is None else value

    size, crop = get_setting("do_resize", "size", {}), get_setting("do_center_crop", "crop_size", {})
    preprocessing = Preprocessing(
        reference=lambda images: processor(images, return_tensors="pt")["pixel_values"],
        channel_count=channel_count,
        exact_size=(size["height"], size["width"]) if size.get("height") else None,
        shorter_side=size.get("shortest_edge"),
        crop=(crop["height"], crop["width"]) if crop.get("height") else None,
        resample=Image.Resampling(get_setting("do_resize", "resample", Image.Resampling.BILINEAR)),
        rescale_factor=get_setting("do_rescale", "rescale_factor", 1),
        mean=get_setting("do_normalize", "image_mean", 0),
        std=get_setting("do_normalize", "image_std", 1),
    )
    if (side := preprocessing.shorter_side) and (fraction := settings.get("crop_pct")):
        if side >= CONVNEXT_MIN_STRETCH_SIZE:
            preprocessing.exact_size, preprocessing.shorter_side = (side, side), None
        else:
            preprocessing.shorter_side, preprocessing.crop = int(side / fraction), (side, side)
    return preprocessing


def parse_transform(transform: Any, channel_count: int | None = None) -> "Preprocessing":
    """Parse the steps of a torchvision transform or weights preset. Other callables are opaque."""
    preprocessing = Preprocessing(
        reference=partial(_apply_transform, transform), channel_count=channel_count, round_offset=round
    )
    for step in _flatten_transform(transform):
        class_name = type(step).__name__
        is_preset = class_name == "ImageClassification"
        if is_preset or class_name == "Resize":
            sides = np.ravel(step.resize_size if is_preset else step.size).tolist()
            preprocessing.exact_size = (sides[0], sides[1]) if len(sides) == 2 else None
            preprocessing.shorter_side = sides[0] if len(sides) == 1 else None
            mode = str(getattr(step.interpolation, "value", step.interpolation)).upper()
            preprocessing.resample = Image.Resampling.__members__.get(mode, preprocessing.resample)
        if is_preset or class_name == "CenterCrop":
            sides = np.ravel(step.crop_size if is_preset else step.size).tolist()
            preprocessing.crop = (sides[0], sides[-1])
        if is_preset or class_name == "Normalize":
            preprocessing.mean, preprocessing.std = step.mean, step.std
            preprocessing.channel_count = preprocessing.channel_count or (3 if len(step.mean) == 3 else None)
    return preprocessing


def _flatten_transform(transform: Any) -> Iterator[Any]:
    is_sequential = isinstance(transform, torch.nn.Sequential)
    children = list(transform) if is_sequential else getattr(transform, "transforms", None)
    if type(transform).__name__ in ("Compose", "Sequential") and children is not None:
        for child in children:
            yield from _flatten_transform(child)
    else:
        yield transform


def _apply_transform(transform: Any, images: Sequence[Image.Image]) -> torch.Tensor:
    try:
        return torch.stack([transform(image) for image in images])
    except (TypeError, AttributeError) as error:
        raise FeintError(
            f"transform must convert a PIL image to a tensor ({error}); add a ToTensor() step"
        ) from error


@dataclass(kw_only=True)
class Preprocessing:
    """Resizes, crops at the center, rescales and normalizes."""

    reference: Callable[[list[Image.Image]], torch.Tensor]
    """The model's own implementation, from images to an NCHW batch."""
    channel_count: int | None
    """None keeps the inputs' channel count."""
    exact_size: Size | None = None
    shorter_side: int | None = None
    resample: Image.Resampling = Image.Resampling.BILINEAR
    crop: Size | None = None
    round_offset: Callable[[float], int] = int
    """Rounds the crop's offset: transformers truncates it, and torchvision rounds half to even."""
    rescale_factor: float = 1 / LEVELS
    mean: Any = 0
    std: Any = 1

    @property
    def input_spec(self) -> InputSpec:
        """Image files are loaded at the size that the resizing leaves unchanged."""
        size = self.exact_size or ((self.shorter_side,) * 2 if self.shorter_side else self.crop)
        stretches = self.exact_size is not None
        return InputSpec(
            size=size,
            channels=self.channel_count,
            resizes_inputs=True,
            stretches_images=stretches,
            resample=self.resample,
        )

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "resize": self.exact_size or self.shorter_side,
            "resample": int(self.resample),
            "crop": self.crop,
            "rescale": self.rescale_factor,
            "mean": np.ravel(self.mean).tolist(),
            "std": np.ravel(self.std).tolist(),
        }

    def _get_scale_and_shift(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the per-channel scale and shift from 8-bit values to the network's input."""
        std = np.ravel(self.std)
        scale, shift = (
            torch.tensor(values / std, dtype=torch.float32, device=device)[:, None, None]
            for values in (self.rescale_factor, np.ravel(self.mean))
        )
        return scale, shift

    def create_function(self, space: InputSpace) -> tuple[Callable[[torch.Tensor], torch.Tensor], bool]:
        """Return a function from NCHW in [0, 1] to the network's input, and whether it is differentiable.

        If the steps do not reproduce `reference` on a random test image, `reference` is called instead.
        """
        levels = np.random.default_rng(0).integers(0, LEVELS + 1, (1, *space.unit_shape))
        test_image = torch.tensor(levels / LEVELS, dtype=torch.float32)
        actual, expected = (
            self._apply_differentiable_steps(test_image, is_quantized=True),
            self._apply_reference(test_image),
        )
        scale, _ = self._get_scale_and_shift(actual.device)
        if actual.shape != expected.shape or ((actual - expected) / scale).abs().max() > MAX_LEVEL_DIFFERENCE:
            return self._apply_reference, False
        return lambda batch: self._apply_differentiable_steps(batch, space.is_quantized), True

    def _apply_reference(self, batch: torch.Tensor) -> torch.Tensor:
        pixels = (batch * LEVELS).round().byte().expand(-1, self.channel_count or -1, -1, -1).cpu()
        images = [Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()) for image in pixels]
        return self.reference(images)

    def _apply_differentiable_steps(self, batch: torch.Tensor, is_quantized: bool) -> torch.Tensor:
        levels = batch * LEVELS
        height, width = self._get_resized_size(*batch.shape[2:])
        # As in Pillow: resize horizontally and then vertically, and round to 8-bit levels after each pass.
        for size in ((batch.shape[2], width), (height, width)):
            if size != levels.shape[2:]:
                levels = interpolate(
                    levels, size, mode=INTERPOLATION_MODES.get(self.resample, "bicubic"), antialias=True
                )
                levels = levels.clamp(0, LEVELS)
                levels = levels + ((levels + 0.5).floor() - levels).detach() if is_quantized else levels
        if self.crop:
            top, left = (
                self.round_offset(excess / 2) for excess in (height - self.crop[0], width - self.crop[1])
            )
            levels = levels[..., max(top, 0) : top + self.crop[0], max(left, 0) : left + self.crop[1]]
        scale, shift = self._get_scale_and_shift(levels.device)
        normalized = levels * scale - shift
        return normalized.expand(-1, self.channel_count or -1, -1, -1)

    def _get_resized_size(self, height: int, width: int) -> Size:
        if not (side := self.shorter_side):
            return self.exact_size or (height, width)
        return int(side * height / min(height, width)), int(side * width / min(height, width))
