"""Test classifiers: linear models with known margins, and the demo's Fashion-MNIST network."""

from collections import Counter
from functools import cache

import numpy as np
from scipy.special import log_softmax, softmax

from feint.core.onnx_runtime import open_onnx
from feint.demo.classifier import IMAGES, MODEL


class LinearClassifier:
    """A linear classifier whose boundaries pass near mid-gray. It records every batch."""

    def __init__(self, shape=(3, 8, 8), classes=4, seed=0):
        self.shape, self.rng = shape, np.random.default_rng(seed)
        self.weights = self.rng.standard_normal((int(np.prod(shape)), classes))
        self.batches = []

    def logits(self, batch):
        scaled = batch / 255 if batch.dtype == np.uint8 else batch.astype(np.float64)
        return np.einsum("nd,dk->nk", scaled.reshape(len(batch), -1) - 0.5, self.weights)

    def __call__(self, batch):
        self.batches.append(batch.copy())
        return self.logits(batch)

    def inputs(self, count, dtype=np.float32):
        values = self.rng.uniform(0.35, 0.65, (count, *self.shape))
        return np.rint(values * 255).astype(np.uint8) if dtype == np.uint8 else values.astype(dtype)

    def labels(self, inputs):
        return self.logits(inputs).argmax(axis=1)

    def margin(self, x, norm, rival=None):
        """Return the exact distance from `x` to the nearest class or to `rival`, ignoring the bounds."""
        logits = self.logits(x[None])[0]
        top, others = logits.argmax(), np.argsort(logits)[:-1] if rival is None else [rival]
        gradients = self.weights[:, others] - self.weights[:, [top]]
        dual_norms = np.linalg.norm(gradients, {"l2": 2, "linf": 1, "l1": np.inf}[norm], axis=0)
        return float(np.min((logits[top] - logits[others]) / dual_norms))

    @property
    def rows(self):
        return np.concatenate(self.batches)

    def count_rows_per_input(self, inputs):
        """Return the number of recorded rows whose nearest input is each of `inputs`."""
        rows, inputs = (array.reshape(len(array), -1).astype(float) for array in (self.rows, inputs))
        counts = Counter(int(np.square(inputs - row).sum(axis=1).argmin()) for row in rows)
        return [counts[n] for n in range(len(inputs))]


@cache
def _open_session():
    return open_onnx(MODEL)


def compute_fashion_logits(batch):
    scaled = batch / 255 if batch.dtype == np.uint8 else batch
    return _open_session().run(None, {"images": scaled.reshape(-1, 1, 28, 28).astype(np.float32)})[0]


def load_fashion_images(count):
    """Return the first `count` images that the demo's network classifies correctly, and their labels."""
    with np.load(IMAGES) as data:
        images, labels = data["images"], data["labels"]
    is_correct = compute_fashion_logits(images).argmax(axis=1) == labels
    return images[is_correct][:count], labels[is_correct][:count]


SCALES = {
    "logits": lambda logits: logits,
    "probabilities": lambda logits: softmax(logits, axis=1).astype(np.float32),
    "log-probabilities": lambda logits: log_softmax(logits, axis=1).astype(np.float32),
}


def get_reproducible_fields(record):
    """Return the fields of `record` that a repeated run must reproduce."""
    adversarial = None if record.adversarial is None else record.adversarial.tobytes()
    return record.status, record.queries, record.distance, record.trace, adversarial


def get_run_fields(run):
    return [get_reproducible_fields(record) for record in run.records]
