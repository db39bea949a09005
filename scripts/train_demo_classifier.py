"""Train the classifier that `feint demo` attacks, and save the test images that are bundled with it.

Requires the `torch` extra and the four gzipped IDX files of Fashion-MNIST (Debian: `dataset-fashion-mnist`).
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "src" / "feint" / "demo"
BUNDLED_IMAGE_COUNT = 300
EPOCH_COUNT = 5
BATCH_SIZE = 128
MAX_LEARNING_RATE = 1e-2
"""Peak of the one-cycle schedule."""


def read_split(data_directory: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the images, shape (N, 28, 28), and labels, shape (N,), of the split `"train"` or `"t10k"`."""
    image_bytes = gzip.decompress((data_directory / f"{split}-images-idx3-ubyte.gz").read_bytes())
    label_bytes = gzip.decompress((data_directory / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    return (
        np.frombuffer(image_bytes, np.uint8, offset=16).reshape(-1, 28, 28),
        np.frombuffer(label_bytes, np.uint8, offset=8).astype(np.int64),
    )


def convert_to_tensor(images: NDArray[np.uint8]) -> torch.Tensor:
    """Return the images as float32 in [0, 1], shape (N, 1, 28, 28)."""
    return torch.tensor(images)[:, None] / 255


def train_classifier(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    """Train a small convolutional network, and return it in evaluation mode."""
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    optimizer = torch.optim.AdamW(network.parameters())
    step_count = EPOCH_COUNT * (len(images) // BATCH_SIZE + 1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, MAX_LEARNING_RATE, step_count)
    for _ in range(EPOCH_COUNT):
        for batch_indices in torch.randperm(len(images)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch_indices]), labels[batch_indices]).backward()
            optimizer.step()
            scheduler.step()
    return network.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains the Fashion-MNIST files")
    data_directory = parser.parse_args().data

    torch.manual_seed(0)
    train_images, train_labels = read_split(data_directory, "train")
    network = train_classifier(convert_to_tensor(train_images), torch.tensor(train_labels))
    test_images, test_labels = read_split(data_directory, "t10k")
    with torch.no_grad():
        predictions = network(convert_to_tensor(test_images)).argmax(dim=1).numpy()
    print(f"Test accuracy: {np.mean(predictions == test_labels):.1%}")

    torch.onnx.export(
        network,
        (convert_to_tensor(test_images[:1]),),
        OUTPUT_DIRECTORY / "fashion-mnist.onnx",
        input_names=["images"],
        output_names=["logits"],
        dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
        dynamo=False,
    )
    np.savez_compressed(
        OUTPUT_DIRECTORY / "fashion-mnist.npz",
        images=test_images[:BUNDLED_IMAGE_COUNT],
        labels=test_labels[:BUNDLED_IMAGE_COUNT],
    )


if __name__ == "__main__":
    main()
