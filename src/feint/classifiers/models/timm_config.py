"""Derive the preprocessing of a timm module from its `pretrained_cfg`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.preprocessing import Preprocessing, parse_transform
from feint.classifiers.models.tensor_spec import is_normalized
from feint.core.errors import import_extra

MIN_IMPLAUSIBLE_UPSCALING = 2
"""Inputs that are this many times smaller than the configured size are taken to be the training size."""


@dataclass(frozen=True)
class TimmConfig:
    """timm attaches a `pretrained_cfg` even with `pretrained=False`, so its input size may not apply."""

    data_config: dict[str, Any]
    """The arguments of `timm.data.create_transform`."""
    is_pretrained: bool
    """Whether the module is known to have the weights that the configuration describes."""
    has_fixed_size: bool
    """Whether the architecture accepts only the configured input size."""

    def create_preprocessing(self, space: InputSpace | None = None) -> Preprocessing:
        """Return the evaluation transform, without resizing and cropping if `space` contradicts them."""
        from timm.data.transforms_factory import create_transform

        config, channel_count = self.data_config, self.data_config["input_size"][0]
        if space is not None and self._is_native_size(space):
            input_size = (channel_count, *space.unit_shape[1:])
            config = config | {"input_size": input_size, "crop_pct": 1.0, "crop_mode": "squash"}
        return parse_transform(create_transform(**config, is_training=False), channel_count)

    def describe_preprocessing(self, space: InputSpace) -> list[str]:
        """Return a note on the steps that are applied to inputs from `space`, if any."""
        if is_normalized(space):
            return []
        _, height, width = self.data_config["input_size"]
        resizing = (
            "not resized" if self._is_native_size(space) else f"resized and cropped to {height}×{width}"
        )
        note = (
            f"Following the timm module's pretrained_cfg, inputs were normalized with mean "
            f"{list(self.data_config['mean'])} and std {list(self.data_config['std'])}; they were {resizing}."
        )
        advice = " If it was trained with other preprocessing, set transform, or mean and std."
        return [note if self.is_pretrained else note + advice]

    def _is_native_size(self, space: InputSpace) -> bool:
        size = tuple(self.data_config["input_size"][1:])
        if self.is_pretrained or space.layout == "flat":
            return False
        if self.has_fixed_size:
            return space.unit_shape[1:] == size
        return max(space.unit_shape[1:]) * MIN_IMPLAUSIBLE_UPSCALING <= min(size)


def read_timm_config(module: Any, is_pretrained: bool) -> TimmConfig | None:
    """Return None unless `module` has a `pretrained_cfg` for grayscale or RGB images."""
    if not isinstance(getattr(module, "pretrained_cfg", None), Mapping):
        return None
    timm_data = import_extra("timm.data", extra="timm", needed_for="a module with a pretrained_cfg")
    data_config = timm_data.resolve_model_data_config(module)
    if (channel_count := data_config["input_size"][0]) not in (1, 3):
        return None
    has_fixed_size = bool(module.pretrained_cfg.get("fixed_input_size"))
    # A transformer that was built with `img_size` keeps the default size in its configuration.
    built_size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    if has_fixed_size and isinstance(built_size, tuple):
        data_config["input_size"] = (channel_count, *built_size)
    return TimmConfig(data_config, is_pretrained, has_fixed_size)
