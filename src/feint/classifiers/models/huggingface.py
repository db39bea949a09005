"""Load Hugging Face image classifiers, including their preprocessing, so that eps refers to raw pixels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import transformers

from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.base import LoadedModel, ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.models.model_zoos import summarize_error
from feint.classifiers.models.preprocessing import parse_image_processor
from feint.classifiers.models.pytorch import open_with_preprocessing
from feint.core.errors import FeintError

MULTI_LABEL_PROBLEM_TYPE = "multi_label_classification"


def load_huggingface_model(model: Model) -> LoadedModel:
    """Load a model from a hub name, a directory or a `transformers` pipeline."""
    model.reject_settings(
        "a Hugging Face model, which has its own preprocessing", "mean", "std", "layout", "output"
    )
    if isinstance(model.source, transformers.Pipeline):
        network, processor = model.source.model, model.source.image_processor
        name = network.name_or_path or type(network).__name__
    else:
        network, processor = _load_pretrained(model)
        name = model.path.name if model.path else model.source
    channel_count = 1 if getattr(network.config, "num_channels", 3) == 1 else 3
    preprocessing = parse_image_processor(processor, channel_count)

    @contextmanager
    def open_adapter(space: InputSpace) -> Iterator[ModelAdapter]:
        with open_with_preprocessing(
            lambda batch: network(pixel_values=batch), network, preprocessing, model, space
        ) as adapter:
            yield replace(adapter, packages=("torch", "transformers"))

    return LoadedModel(
        name,
        open_adapter,
        replace(preprocessing.input_spec, class_names=_get_class_names(network.config)),
        multi_label=network.config.problem_type == MULTI_LABEL_PROBLEM_TYPE,
        output_scale="logit",
    )


def _load_pretrained(model: Model) -> tuple[Any, Any]:
    """Return the network and its image processor."""
    source = str(model.path or model.source)
    trust_code = bool(model.trust_code)  # With None, transformers would prompt the user.
    if model.path and not (model.path / "config.json").is_file():
        raise FeintError(
            f"{source} is a directory without a config.json; pass a model file or a Hugging Face directory"
        )
    try:
        with _suppress_warnings():
            network, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
                source, trust_remote_code=trust_code, output_loading_info=True
            )
            processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=trust_code)
    except Exception as error:  # The hub, the file formats and transformers share no base class.
        cause = summarize_error(error)
        advice = "install the missing package" if isinstance(error, ImportError) else "check the name or path"
        if "trust_remote_code" in str(error):
            cause = "it contains custom code"
            advice = "if you trust its source, pass feint.Model(name, trust_code=True), or --trust-code"
        raise FeintError(
            f"cannot load {source} as a Hugging Face image classifier ({cause}); {advice}"
        ) from error
    if missing_keys := [
        key for key in loading_info["missing_keys"] if not key.endswith("num_batches_tracked")
    ]:
        raise FeintError(
            f"{source} has no weights for {min(missing_keys)}, which would be randomly initialized; "
            "pass a model that was trained for classification"
        )
    return network, processor


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    logging: Any = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _get_class_names(config: Any) -> list[str] | None:
    """Return None for the placeholder names of a model that was saved without class names."""
    placeholders = [f"LABEL_{index}" for index in range(config.num_labels)]
    names = [str(config.id2label.get(index, default)) for index, default in enumerate(placeholders)]
    if names == placeholders:
        return None
    is_binary = len(names) == 1 and config.problem_type != MULTI_LABEL_PROBLEM_TYPE
    return [f"not {names[0]}", names[0]] if is_binary else names
