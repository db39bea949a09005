"""A report page as plain data, and its HTML renderer, which escapes all text."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from feint.core.arrays import Array
from feint.core.formatting import Interval
from feint.core.results import RunWarning
from feint.reports.plotting import SVG_SIZE, Chart, render_svg_content

if TYPE_CHECKING:
    from jinja2 import Environment

MAX_IMAGE_SIDE = 224
"""Default limit on the longer side of an embedded image, in pixels."""
LAST_FRAME_MILLISECONDS = 1200
"""How long an animation pauses before it loops."""


@dataclass(frozen=True)
class Tile:
    """A headline metric."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Bar:
    """A table cell that shows a fraction as a bar, with its confidence interval if it has one."""

    text: str
    fraction: float
    interval: Interval | None = None
    css_class: Literal["clean", "attacked"] = "clean"


@dataclass(frozen=True)
class Table:
    column_names: Sequence[str]
    rows: Sequence[Sequence[str | Bar]]
    title: str = ""
    caption: str = ""
    text_column_count: int = 1
    """Number of leading columns that hold text, and not numbers."""


@dataclass(frozen=True)
class CaptionedImage:
    uri: str
    caption: str


@dataclass(frozen=True)
class Example:
    """One adversarial example, as images or as a table of changed features."""

    name: str
    true_class: str
    adversarial_class: str
    detail: str
    images: Sequence[CaptionedImage] = ()
    changes: Table | None = None


@dataclass(frozen=True)
class Gallery:
    examples: Sequence[Example]


@dataclass(frozen=True)
class Animation:
    """Clips that play side by side, with still frames of each for printing."""

    uri: str
    stills: Sequence[CaptionedImage]


@dataclass(frozen=True)
class WarningList:
    warnings: Sequence[RunWarning]


@dataclass(frozen=True)
class KeyValueList:
    rows: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Command:
    text: str
    caption: str = ""


type Block = Chart | Table | Gallery | Animation | WarningList | KeyValueList | Command | str


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block | None]
    """None is a block without content. A section with no other blocks is omitted."""


@dataclass(frozen=True)
class Page:
    report_type: str
    title: str
    verdict: str
    tiles: Sequence[Tile]
    """The first is the main result."""
    threat_rows: Sequence[tuple[str, str]]
    sections: Sequence[Section]

    @property
    def blocks(self) -> list[Block | None]:
        return [block for section in self.sections for block in section.blocks]

    @property
    def charts(self) -> list[Chart]:
        return [block for block in self.blocks if isinstance(block, Chart)]

    @property
    def header_warnings(self) -> list[RunWarning]:
        """The warnings that the header repeats. An error is in the verdict."""
        lists = (block.warnings for block in self.blocks if isinstance(block, WarningList))
        return [warning for warnings in lists for warning in warnings if warning.severity == "warning"]


def render_page(page: Page, template_name: str) -> str:
    return _create_template_environment().get_template(template_name).render(page=page)


def encode_image(pixels: Array, max_side: int = MAX_IMAGE_SIDE) -> str:
    """Return a PNG data URI of uint8 `pixels`, (H, W) or (H, W, 3), lossless unless above `max_side`."""
    image = Image.fromarray(pixels)
    if (zoom := max_side // max(image.size)) > 1:  # a browser would blur the pixels when it upscales
        image = image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)
    image.thumbnail((max_side, max_side))
    return _encode_data_uri(image, "png")


def encode_animation(frames: Sequence[Array], frame_milliseconds: int) -> str:
    """Return a data URI of a looping WebP animation of uint8 `frames`, each (H, W, 3)."""
    first, *rest = (Image.fromarray(np.ascontiguousarray(frame)) for frame in frames)
    durations = [frame_milliseconds] * len(rest) + [LAST_FRAME_MILLISECONDS]
    return _encode_data_uri(
        first, "webp", save_all=True, append_images=rest, duration=durations, quality=80, method=0
    )


def _encode_data_uri(image: Image.Image, image_format: str, **settings: Any) -> str:
    image.save(buffer := io.BytesIO(), image_format, **settings)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


@cache
def _create_template_environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("feint.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["svg_size"] = SVG_SIZE
    environment.filters["svg_content"] = render_svg_content
    environment.filters["type_name"] = lambda block: type(block).__name__
    return environment
