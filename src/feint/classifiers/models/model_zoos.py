"""Load pretrained timm and torchvision models by name, with their own preprocessing."""

from dataclasses import replace
from typing import Any

from feint.classifiers.models.base import LoadedModel
from feint.classifiers.models.config import Model
from feint.core.errors import FeintError, import_extra

MAX_CAUSE_LENGTH = 300
"""The number of characters of a library's error message that is quoted."""


def load_zoo_model(model: Model) -> LoadedModel:
    """Load `timm/NAME` from the Hugging Face hub, or `torchvision/NAME[.WEIGHTS]`."""
    zoo_name, _, model_name = model.source.partition("/")
    model.reject_settings(f"{model.source}, which has its own preprocessing", "mean", "std", "transform")
    library = import_extra(zoo_name, extra="timm", needed_for=f"the model {model.source}")
    from feint.classifiers.models.pytorch import load_module

    try:
        network, transform, class_names = ZOO_LOADERS[zoo_name](library, model_name)
    except Exception as error:  # The registry, the download and the file formats share no base class.
        raise FeintError(
            f"cannot load {model.source} ({summarize_error(error)}); check the name and the connection"
        ) from error
    loaded_model = load_module(replace(model, source=network, transform=transform), is_pretrained=True)
    input_spec = replace(loaded_model.input_spec, class_names=class_names)
    return replace(loaded_model, name=model.source, input_spec=input_spec, output_scale="logit")


def summarize_error(error: Exception) -> str:
    """Return the message of `error` as one truncated line."""
    return " ".join(str(error).split())[:MAX_CAUSE_LENGTH]


def _load_timm_model(timm: Any, name: str) -> tuple[Any, None, list[str] | None]:
    network = timm.create_model(f"hf-hub:timm/{name}", pretrained=True)
    class_names = network.pretrained_cfg.get("label_names")
    if class_names is None and (subset := timm.data.infer_imagenet_subset(network)):
        info = timm.data.ImageNetInfo(subset)
        class_names = [info.index_to_description(i, detailed=False) for i in range(info.num_classes())]
    return network, None, class_names


def _load_torchvision_model(torchvision: Any, name: str) -> tuple[Any, Any, list[str]]:
    architecture, _, weights_name = name.partition(".")
    if architecture not in torchvision.models.list_models(torchvision.models):
        raise ValueError(f"{architecture} is not one of torchvision's image classifiers")
    weights = torchvision.models.get_model_weights(architecture)[weights_name.upper() or "DEFAULT"]
    network = torchvision.models.get_model(architecture, weights=weights, progress=False)
    return network, weights.transforms(), weights.meta["categories"]


ZOO_LOADERS = {"timm": _load_timm_model, "torchvision": _load_torchvision_model}
"""By name prefix. Each returns the network, its transform and its class names."""
