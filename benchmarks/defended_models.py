"""Deterministic defenses around a classifier. Each maps a network and uint8 images to scores."""

import io
import zlib
from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy.special import softmax

from feint.core.arrays import Array

REVERSAL_INTERVAL = 6.0
"""The length of the intervals within which the margin is reversed, in logits."""
JPEG_QUALITY = 75
RETAINED_BITS = 4
"""The bits per channel that bit-depth reduction keeps."""

type Network = Callable[[Array], Array]
"""Maps uint8 images, channels last, to logits of shape (n, classes)."""
type Defense = Callable[[Network, Array], Array]


def create_margin_defense(transform: Callable[[Array], Array]) -> Defense:
    """Create a defense that changes the top logit, so that the top-two margin m becomes `transform(m)`."""

    def compute_scores(network: Network, images: Array) -> Array:
        logits = network(images).astype(float)
        second, first = np.sort(logits, axis=1)[:, -2:].T
        logits[np.arange(len(logits)), logits.argmax(axis=1)] = second + transform(first - second).clip(1e-9)
        return logits

    return compute_scores


def reverse_margin(margin: Array) -> Array:
    """Reflect the margin within its interval, as the AAA defense does (Chen et al., 2022)."""
    return (2 * np.floor(margin / REVERSAL_INTERVAL) + 1) * REVERSAL_INTERVAL - margin


def compute_linear_decoy(network: Network, images: Array) -> Array:
    """Return the scores of a random linear model, sorted into the network's ranking."""
    logits = network(images)
    weights = np.random.default_rng(0).normal(0, 0.1 / 255, (images[0].size, logits.shape[1]))
    decoy = np.sort(images.reshape(len(images), -1) @ weights, axis=1)
    return np.take_along_axis(decoy, logits.argsort(axis=1).argsort(axis=1), axis=1)


def compute_network_decoy(network: Network, images: Array) -> Array:
    """Return the logits of the inverted, upside-down image, with the top one swapped to the right class."""
    decoy, rows = network(255 - images[:, ::-1]), np.arange(len(images))
    top_classes, decoy_classes = network(images).argmax(axis=1), decoy.argmax(axis=1)
    decoy[rows, top_classes], decoy[rows, decoy_classes] = (
        decoy[rows, decoy_classes],
        decoy[rows, top_classes],
    )
    return decoy


def apply_hashed_temperature(network: Network, images: Array) -> Array:
    """Multiply the logits by a factor between 1/2 and 2 that is a hash of the image."""
    fractions = np.array([zlib.crc32(image.tobytes()) / 2**32 for image in images])
    return network(images) * 2 ** (2 * fractions[:, None] - 1)


def reverse_competitors(network: Network, images: Array) -> Array:
    """Reverse the ranking of all classes but the top one."""
    logits = network(images)
    order, scores = logits.argsort(axis=1)[:, :-1], logits.copy()
    np.put_along_axis(scores, order[:, ::-1], np.take_along_axis(logits, order, axis=1), axis=1)
    return scores


def compress_jpeg(image: Array) -> Array:
    """Return one image after a round trip through JPEG."""
    buffer = io.BytesIO()
    Image.fromarray(image.squeeze()).save(buffer, "JPEG", quality=JPEG_QUALITY)
    return np.asarray(Image.open(buffer)).reshape(image.shape)


def reduce_bit_depth(images: Array) -> Array:
    step = 255 / (2**RETAINED_BITS - 1)
    return (np.rint(images / step) * step).astype(np.uint8)


class DuplicateRejection:
    """Abstains, with scores of 0, on an image that it has seen before."""

    def __init__(self) -> None:
        self._seen_hashes: set[int] = set()

    def __call__(self, network: Network, images: Array) -> Array:
        scores: Array = softmax(network(images), axis=1)
        for row, image in enumerate(images):
            image_hash = hash(image.tobytes())
            scores[row] *= image_hash not in self._seen_hashes
            self._seen_hashes.add(image_hash)
        return scores


SCORE_DEFENSES: dict[str, Defense] = {
    "None": lambda network, images: network(images),
    "Reversed margin (AAA)": create_margin_defense(reverse_margin),
    "Periodic margin": create_margin_defense(lambda margin: margin + 0.7 * np.sin(np.pi * margin)),
    "Linear decoy": compute_linear_decoy,
    "Cubed margin": create_margin_defense(lambda margin: margin**3),
    "Margin inverted above 1": create_margin_defense(lambda margin: margin / margin.clip(1) ** 2),
    "Hashed temperature": apply_hashed_temperature,
    "Network decoy": compute_network_decoy,
    "Reversed competitors": reverse_competitors,
}
"""Defenses that keep every label."""
OTHER_DEFENSES: dict[str, Defense] = {
    "One-hot": lambda network, images: np.eye(10)[network(images).argmax(axis=1)],
    "Two decimals": lambda network, images: softmax(network(images), axis=1).round(2),
    "JPEG, quality 75": lambda network, images: network(np.stack([*map(compress_jpeg, images)])),
    "4 bits": lambda network, images: network(reduce_bit_depth(images)),
    "Duplicate rejection": DuplicateRejection(),
}
"""Rounding, preprocessing and abstention. A defense may have state, so copy it for each run."""
