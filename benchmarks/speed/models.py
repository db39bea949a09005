"""The victim models as plain functions, their inference time, and test images held out from tuning."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cache import get_or_measure
from benchmarks.speed.profiling import CACHE_NAMESPACE
from benchmarks.victims import IMAGENET_MEAN, IMAGENET_STD, load_victim_inputs
from feint.core.arrays import Array
from feint.core.onnx_runtime import open_onnx

MNIST = "mnist-cnn-natural"
CIFAR = "cifar10-cnn-adv"
RESNET_20 = "cifar10-resnet20-natural"
MOBILENET = "imagenet-mobilenetv3-small"
RESNET_18 = "microsoft/resnet-18"
IMAGENET_VICTIMS = (MOBILENET, RESNET_18)
TUNING_IMAGE_COUNT = 400
"""Number of correctly classified small images to skip. For ImageNet, tuning excluded the first 40."""
TIMING_ROUND_COUNT = 5
"""Number of times that each batch size is timed."""

LogitFunction = Callable[[Array], Array]
"""Maps float32 images in [0, 1], shape (N, C, H, W), to logits, shape (N, classes)."""


def get_model_path(assets: Path, victim: str) -> Path:
    return assets / "classifiers" / f"{victim}.onnx"


def load_held_out_images(assets: Path, victim: str, image_count: int) -> Array:
    """Return float32 images in [0, 1] that were not used for tuning, shape (image_count, C, H, W)."""
    if victim in IMAGENET_VICTIMS:
        images = load_victim_inputs(assets, MOBILENET, image_count).images
    else:
        images = load_victim_inputs(assets, victim, image_count, skip=TUNING_IMAGE_COUNT).images
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2))


@cache
def load_torch_module(assets: Path, victim: str) -> Any:
    """Load ResNet-18, which expects ImageNet normalization, or convert a small ONNX victim to PyTorch."""
    if victim != RESNET_18:
        from benchmarks.papers.onnx_to_torch import convert_onnx_to_torch

        return convert_onnx_to_torch(get_model_path(assets, victim))
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(RESNET_18).requires_grad_(False)


@cache
def load_logit_function(assets: Path, victim: str) -> LogitFunction:
    """Load a victim as a function that calls its runtime directly, without a feint adapter."""
    if victim != RESNET_18:
        session = open_onnx(get_model_path(assets, victim))
        return lambda batch: session.run(None, {"input": batch})[0]
    import torch

    module = load_torch_module(assets, victim)
    mean, std = (np.float32(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
    return lambda batch: module(torch.from_numpy((batch - mean) / std)).logits.numpy()


def get_inference_times(assets: Path, victim: str) -> dict[int, float]:
    """Return the model's CPU seconds per image by batch size, as the median of interleaved rounds."""

    def measure_batch_sizes() -> list[tuple[int, float]]:
        batch_sizes = [1, 2, 4, 16] if victim in IMAGENET_VICTIMS else [1, 16, 64, 256]
        compute_logits = load_logit_function(assets, victim)
        images = load_held_out_images(assets, victim, max(batch_sizes))

        def time_inference(batch_size: int) -> float:
            start_time = time.process_time()
            for offset in range(0, len(images), batch_size):
                compute_logits(images[offset : offset + batch_size])
            return (time.process_time() - start_time) / len(images)

        rounds = [[time_inference(size) for size in batch_sizes] for _ in range(TIMING_ROUND_COUNT)]
        return list(zip(batch_sizes, np.median(rounds, axis=0).tolist(), strict=True))

    return dict(get_or_measure(CACHE_NAMESPACE, f"inference {victim}", measure_batch_sizes))
