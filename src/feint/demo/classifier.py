"""The demo's classifier: a small network that `scripts/train_demo_classifier.py` trained on Fashion-MNIST."""

from pathlib import Path

from feint.classifiers.data.config import Data
from feint.classifiers.evaluate import evaluate
from feint.classifiers.results import Run
from feint.classifiers.threat_model import Threat

MODEL = Path(__file__).with_name("fashion-mnist.onnx")
IMAGES = Path(__file__).with_name("fashion-mnist.npz")
CLASSES = ("T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


def run_demo(out: Path) -> Run:
    """Run a score-based Linf attack with eps 8/255 and 150 queries per input. It never imports torch."""
    images = Data(IMAGES, class_names=CLASSES)
    return evaluate(
        MODEL, images, threat=Threat(norm="linf", eps=8 / 255), budget=150, out=out, white_box=False
    )
