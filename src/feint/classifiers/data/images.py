"""Decode and resize images to uint8 arrays of one size, lazily, so that they need not fit in memory."""

import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol
from warnings import catch_warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from feint.classifiers.data.base import HEIC_SUFFIXES, IMAGE_SUFFIXES, InputSpec, LoadedData
from feint.classifiers.data.config import Data
from feint.classifiers.input_space import infer_input_space
from feint.core.arrays import Array
from feint.core.errors import FeintError, import_extra
from feint.core.settings import validate_integer

MAX_PIXEL_COUNT = 80_000_000
"""Limit against decompression bombs, checked before a file is decoded."""
MAX_DEFAULT_SIDE = 224
"""Maximum side length, in pixels, for images of mixed sizes if the model declares no size."""
MAX_UNRESIZED_PIXEL_COUNT = 512 * 512
"""Images of one size up to this limit are passed unresized to a model that resizes its inputs."""
BIT_DEPTH_SAMPLE_COUNT = 8
"""Maximum number of 16-bit images that are decoded to check their value range."""
MIN_16_BIT_PEAK = 2**12
"""16-bit images whose maximum is below this value are assumed to come from a sensor of at most 12 bits."""
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
"""EXIF orientations that swap height and width."""

Size = tuple[int, int]
"""Height and width in pixels."""
ImageSource = str | Path | Image.Image


class ImageSources(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> ImageSource: ...


class ImageHeader(NamedTuple):
    size: Size
    is_grayscale: bool
    has_high_bit_depth: bool
    has_alpha: bool


class ImageSequence:
    """uint8 images with their EXIF orientation applied: shape (H, W) if grayscale, else RGB (H, W, 3)."""

    def __init__(self, sources: ImageSources, size: Size, is_grayscale: bool, input_spec: InputSpec) -> None:
        self._sources, self._size, self._input_spec = sources, size, input_spec
        self._mode = "L" if is_grayscale else "RGB"

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: int) -> Array:
        with _open_image(self._sources[index]) as original:
            image = _convert_to_8_bit(ImageOps.exif_transpose(original)).convert(self._mode)
        if image.size != (output_size := self._size[::-1]):
            box = None if self._input_spec.stretches_images else _compute_center_crop(image.size, output_size)
            image = image.resize(output_size, self._input_spec.resample, box)
        return np.asarray(image)


def load_images(sources: ImageSources, data: Data, input_spec: InputSpec) -> LoadedData:
    """Return a lazy image sequence. Size and channels come from `data`, `input_spec` or the image headers."""
    if data.layout == "chw":
        raise FeintError("layout is 'chw', but image files have their own layout; omit layout")
    if data.channels not in (None, 1, 3):
        raise FeintError(f"channels is {data.channels!r}; pass 1 for grayscale or 3 for RGB")
    headers = _read_headers(sources)
    channels = data.channels or input_spec.channels
    is_grayscale = channels == 1 if channels else all(header.is_grayscale for header in headers)
    size, reason = _select_size(Counter(header.size for header in headers), data, input_spec)

    resizing = "stretched" if input_spec.stretches_images else "resized and center-cropped"
    conversion_counts = {
        f"{resizing} to {size[0]}×{size[1]} ({reason}); eps refers to these pixels": sum(
            header.size != size for header in headers
        ),
        "converted to grayscale": sum(is_grayscale and not header.is_grayscale for header in headers),
        "scaled to 8 bits per channel": sum(header.has_high_bit_depth for header in headers),
        "read without transparency": sum(header.has_alpha for header in headers),
    }
    notes = [
        f"{count:,} of {len(sources):,} images {'was' if count == 1 else 'were'} {conversion}."
        for conversion, count in conversion_counts.items()
        if count
    ]
    shape, layout = (size, data.layout) if is_grayscale else ((*size, 3), data.layout or "hwc")
    space = infer_input_space(shape, np.dtype(np.uint8), layout, data.bounds)
    return LoadedData(ImageSequence(sources, size, is_grayscale, input_spec), space=space, notes=notes)


def _read_headers(sources: ImageSources) -> list[ImageHeader]:
    """Return the headers of the readable images, and validate the value range of the 16-bit ones."""
    headers, high_bit_depth_indices = [], []
    for index in range(len(sources)):
        if str(source := sources[index]).lower().endswith(HEIC_SUFFIXES):
            import_extra("pillow_heif", extra="heic", needed_for=f"the image {source}")
        with suppress(FeintError):  # raised when the image is decoded, since a limit may exclude it
            headers.append(header := _read_header(source))
            if header.has_high_bit_depth:
                high_bit_depth_indices.append(index)
    stride = len(high_bit_depth_indices) // BIT_DEPTH_SAMPLE_COUNT + 1
    _validate_16_bit_range([sources[index] for index in high_bit_depth_indices[::stride]])
    return headers or [_read_header(sources[0])]


def _read_header(source: ImageSource) -> ImageHeader:
    with _open_image(source) as image:
        # The base class's getexif decodes no pixels. A TIFF file reports its size after orientation.
        is_transposed = (
            image.format != "TIFF"
            and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
        )
        has_wide_mode = image.mode.startswith(("I", "F"))
        return ImageHeader(
            size=image.size if is_transposed else image.size[::-1],
            is_grayscale=has_wide_mode or image.mode in ("1", "L", "LA"),
            has_high_bit_depth=has_wide_mode or _has_16_bit_channels(image),
            has_alpha=image.has_transparency_data,
        )


def _has_16_bit_channels(image: Image.Image) -> bool:
    """Pillow reports an 8-bit mode for 16-bit color files, so read the depth from the decoder's settings."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    decoder_arguments = [tile.args for tile in getattr(image, "tile", ())]
    if image.format == "PPM":
        return any(arguments[-1] == 0xFFFF for arguments in decoder_arguments)
    return image.format == "PNG" and any(";16" in raw_mode for raw_mode in decoder_arguments)


def _validate_16_bit_range(sources: list[ImageSource]) -> None:
    """Reject 8-bit to 12-bit sensor data in 16-bit files, which do not record their white level."""
    peak = 0
    for source in sources:
        with suppress(FeintError), _open_image(source) as image:
            if image.mode.startswith("I"):
                peak = max(peak, int(np.asarray(image).max()))
            elif image.mode != "F":  # Pillow keeps each channel's high byte, which it rounds up for PPM
                high_byte = int(np.asarray(image.convert("RGB")).max()) - (image.format == "PPM")
                peak = max(peak, max(high_byte, 0) << 8 | 0xFF)
    if 0 < peak < MIN_16_BIT_PEAK:
        raise FeintError(
            f"{sources[0]} is among 16-bit images whose values reach only {peak} of 65535, so they would be "
            "nearly black; convert them to 8 bits, scaled like the model's training data"
        )


def _select_size(size_counts: Counter[Size], data: Data, input_spec: InputSpec) -> tuple[Size, str]:
    """Return the output size and the reason for it."""
    if data.size is not None:
        sides = [validate_integer("size", side, minimum=1) for side in np.atleast_1d(data.size).tolist()]
        if len(sides) not in (1, 2):
            raise FeintError(f"size is {data.size}; pass one integer, or the height and the width")
        return (sides[0], sides[-1]), "as requested"
    (height, width), count = size_counts.most_common(1)[0]
    is_resized_by_model = (
        input_spec.resizes_inputs and len(size_counts) == 1 and height * width <= MAX_UNRESIZED_PIXEL_COUNT
    )
    if input_spec.size and not is_resized_by_model:
        return input_spec.size, "the model's input size"
    hint = "set the model's input size with size, or --size"
    if count > size_counts.total() / 2:
        return (height, width), f"the most common size; {hint}"
    side = min(statistics.median_low(map(min, size_counts.elements())), MAX_DEFAULT_SIDE)
    return (side, side), f"a default; {hint}"


def _compute_center_crop(
    input_size: tuple[int, int], output_size: tuple[int, int]
) -> tuple[float, float, float, float]:
    """Return the source region that remains after resizing to integer sides and then center-cropping.

    Models' own preprocessing uses this order.

    Args:
        input_size: Width and height of the source, in pixels.
        output_size: Width and height of the result, in pixels.

    Returns:
        Left, top, right and bottom, in source pixels.
    """
    intervals = []
    for axis, (input_side, output_side) in enumerate(zip(input_size, output_size, strict=True)):
        resized_side = max(output_side, input_side * output_size[1 - axis] // input_size[1 - axis])
        offset = (resized_side - output_side) // 2
        intervals.append([edge * input_side / resized_side for edge in (offset, offset + output_side)])
    (left, right), (top, bottom) = intervals
    return left, top, right, bottom


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit and float images to 8 bits. Pillow's own conversion would clip them."""
    if not image.mode.startswith(("I", "F")):
        return image.convert("RGBA") if image.mode == "P" else image
    pixels, white_level = np.asarray(image), 1 if image.mode == "F" else 65535
    if not (pixels.min() >= 0 and pixels.max() <= white_level):
        raise ValueError(
            f"its values range from {pixels.min():g} to {pixels.max():g}, outside 0 to {white_level}"
        )
    return Image.fromarray(np.rint(pixels * (255 / white_level)).astype(np.uint8))


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open an image, and convert decoding errors inside the block to a `FeintError` that names it."""
    try:
        if isinstance(source, Image.Image):
            yield source
            return
        # Pillow warns about large images, and whenever it opens a file with malformed EXIF data.
        with catch_warnings(action="ignore"), Image.open(source, formats=_list_allowed_formats()) as image:
            if image.width * image.height > MAX_PIXEL_COUNT:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise FeintError(f"{source} has more than {MAX_PIXEL_COUNT:,} pixels; resize or remove it") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        cause = "unsupported image format" if isinstance(error, UnidentifiedImageError) else error
        raise FeintError(f"cannot read the image {source} ({cause}); repair or remove it") from error


@cache
def _list_allowed_formats() -> list[str]:
    """Return the only Pillow decoders that a file may reach, whatever its extension."""
    with suppress(ModuleNotFoundError):
        import_module("pillow_heif").register_heif_opener()
    formats = Image.registered_extensions()
    return list(dict.fromkeys(formats[suffix] for suffix in IMAGE_SUFFIXES if suffix in formats))
