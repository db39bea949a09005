"""Options that configure a classifier, and the import of `module:attribute` models."""

import inspect
import re
import sys
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from feint.cli.options.common import create_option, drop_unset_options, parse_number_list
from feint.core.errors import FeintError

if TYPE_CHECKING:
    from feint.classifiers.models.config import Model

MODEL_HELP = "An ONNX, .pt2 or .joblib file, a Hugging Face name or directory, a URL, or module:attribute."
_create_option = partial(create_option, "Model")
MaxQueriesOption = Annotated[
    int | None, _create_option("Maximum total queries of the run, including resumes.")
]


@dataclass(frozen=True)
class ModelOptions:
    mean: Annotated[str | None, _create_option("Normalize as (x - mean) / std: 0.485,0.456,0.406.")] = None
    std: Annotated[str | None, _create_option("The std for --mean, for x in [0, 1].")] = None
    batch_size: Annotated[int | None, _create_option("Maximum inputs per model call.")] = None
    model_layout: Annotated[
        Literal["chw", "hwc"] | None, _create_option("Input layout, if the model does not declare it.")
    ] = None
    output: Annotated[str | None, _create_option("The output or method that returns the scores.")] = None
    channel_order: Annotated[
        Literal["rgb", "bgr"] | None, _create_option("Input channel order.", show_default="rgb")
    ] = None
    transform: Annotated[str | None, _create_option("A torch module's transform, as module:attribute.")] = (
        None
    )
    multi_label: Annotated[
        bool | None,
        _create_option("Whether each output is an independent label.", "--multi-label/--single-label"),
    ] = None
    threshold: Annotated[
        str | None, _create_option("Decision threshold of a binary or multi-label head.", show_default="0.5")
    ] = None
    attacked_label: Annotated[
        str | None, _create_option("The multi-label output that must change.", show_default="any")
    ] = None
    output_scale: Annotated[
        Literal["probability", "logit"] | None, _create_option("What a binary or multi-label head returns.")
    ] = None
    abstain: Annotated[
        str | None, _create_option("The class, by name or index, that denotes abstention.")
    ] = None
    random: Annotated[
        bool | None,
        _create_option(
            "Whether the model is stochastic.", "--random/--deterministic", show_default="detected"
        ),
    ] = None
    max_queries: MaxQueriesOption = None
    device: Annotated[str | None, _create_option("Inference device, such as cuda.", show_default="cpu")] = (
        None
    )
    trust_code: Annotated[
        bool, _create_option("Load pickles, .pt2 files and a Hugging Face model's own code.", "--trust-code")
    ] = False

    def create_model(self, source: Any) -> "Model":
        """Return a `Model` for `source`. These options override the settings of an imported `Model`."""
        from feint.classifiers.models.config import Model

        source = _import_object(source) if isinstance(source, str) else source
        settings = drop_unset_options(
            mean=parse_number_list(self.mean),
            std=parse_number_list(self.std),
            batch_size=self.batch_size,
            layout=self.model_layout,
            output=self.output,
            channel_order=self.channel_order,
            transform=None if self.transform is None else _import_object(self.transform),
            multi_label=self.multi_label,
            threshold=parse_number_list(self.threshold),
            attacked_label=self.attacked_label,
            output_scale=self.output_scale,
            abstain=self.abstain,
            random=self.random,
            max_queries=self.max_queries,
            device=self.device,
            trust_code=self.trust_code or None,
        )
        return replace(source, **settings) if isinstance(source, Model) else Model(source, **settings)


def name_model_directory(model: str) -> str:
    """Return the stem of a default run directory for the MODEL argument. A URL may hold a secret."""
    return "served" if "://" in model else re.sub(r"[^\w.-]+", "-", Path(model).stem)


def _import_object(text: str) -> Any:
    """Import `module:attribute`, `file.py:attribute` or `module:function()`. Return other text unchanged.

    Only the command line imports by name. The library does not, so a stored run cannot trigger an import.
    """
    match = re.fullmatch(r"(.+\.py|[\w.]+):([\w.]+)(\(\))?", text)
    if not match or Path(text).exists():
        return text
    module, attribute, call_suffix = match.groups()
    directory, module = (
        (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
    )
    sys.path.insert(0, str(directory.expanduser().absolute()))
    try:
        imported = attrgetter(attribute)(import_module(module))
    except (ImportError, AttributeError, TypeError) as error:
        raise FeintError(
            f"cannot import {text} ({error}); check the name and the working directory"
        ) from error
    if isinstance(imported, type) and not call_suffix:
        raise FeintError(f"{text} is a class; name an instance, or call it as '{text}()'")
    return imported() if call_suffix or _is_factory(imported) else imported


def _is_factory(value: Any) -> bool:
    """Return whether `value` is a function without required parameters, unlike a model or a transform."""
    if not inspect.isfunction(value):
        return False
    parameters = inspect.signature(value).parameters.values()
    return all(
        parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD
        for parameter in parameters
    )
