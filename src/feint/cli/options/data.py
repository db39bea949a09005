"""Options that configure data loading."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from feint.cli.options.common import create_option, parse_name_list, parse_number, parse_number_list
from feint.core.errors import FeintError

if TYPE_CHECKING:
    from feint.classifiers.data.config import Data

DATA_HELP = (
    "An image directory, with a subdirectory per class or a label file; a .npz or .npy file; "
    "or a CSV, .xlsx or Parquet table."
)
_create_option = partial(create_option, "Data")


@dataclass(frozen=True)
class DataOptions:
    limit: Annotated[int | None, _create_option("Evaluate a fixed random subset of this size.")] = None
    class_names: Annotated[
        str | None, _create_option("The model's classes in order: cat,dog or a text or JSON file.")
    ] = None
    labels: Annotated[
        str | None,
        _create_option(
            "A column, a label file (FILE or FILE:COLUMN), or predicted: the model's predictions."
        ),
    ] = None
    bounds: Annotated[
        str | None,
        _create_option(
            "Range of float inputs, or of a table's features: age=18:90,income=0:2e5.",
            show_default="0,1; for a table, the range in the data",
        ),
    ] = None
    frozen: Annotated[str | None, _create_option("Features that cannot be perturbed: age,sex.")] = None
    integer: Annotated[
        str | None, _create_option("Features that must remain integers.", show_default="the integer columns")
    ] = None
    size: Annotated[
        str | None, _create_option("Resize images to 224, or HEIGHTxWIDTH.", show_default="the model's")
    ] = None
    channels: Annotated[
        int | None, _create_option("Decode images as grayscale (1) or RGB (3).", show_default="the model's")
    ] = None
    layout: Annotated[
        Literal["chw", "hwc"] | None, _create_option("Array layout, if the shape is ambiguous.")
    ] = None

    def create_data(self, source: Path) -> "Data":
        from feint.classifiers.data.config import Data

        return Data(
            source,
            self.labels,
            bounds=_parse_bounds(self.bounds),
            layout=self.layout,
            class_names=_parse_class_names(self.class_names),
            limit=self.limit,
            size=_parse_size(self.size),
            channels=self.channels,
            frozen=None if self.frozen is None else parse_name_list(self.frozen),
            integer=None if self.integer is None else parse_name_list(self.integer),
        )


def read_targets(text: str | None) -> str | list[str] | None:
    """Resolve `--targets`: None, `"next"`, or the lines of the file that it names."""
    from feint.classifiers.data.csv_reader import read_lines

    if text is None or text == "next":
        return text
    if not (path := Path(text).expanduser()).is_file():
        raise FeintError(f"--targets is {text}, but there is no such file; see --help")
    if not (lines := read_lines(path)):
        raise FeintError(f"--targets is {text}, which is empty; write one class per line")
    return lines


def _parse_bounds(text: str | None) -> Any:
    if text is None or "=" not in text:
        return parse_number_list(text and text.replace(":", ","))
    bounds = {}
    for entry in parse_name_list(text):
        if not (match := re.fullmatch(r"(.+)=(.+):(.+)", entry)):
            raise FeintError(f"--bounds contains {entry!r}; write each feature as name=low:high")
        bounds[match[1].strip()] = parse_number(match[2]), parse_number(match[3])
    return bounds


def _parse_size(text: str | None) -> Any:
    if text is not None and not re.fullmatch(r"\d+(\s*[xX×,]\s*\d+)?", text):
        raise FeintError(f"--size is {text!r}; write it as 224, or as the height and width: 224x320")
    return text and [int(side) for side in re.findall(r"\d+", text)]


def _parse_class_names(text: str | None) -> list[str] | Path | None:
    if text is None:
        return None
    return parse_name_list(text) if "," in text else Path(text)
