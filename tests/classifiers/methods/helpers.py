"""Models with known margins, and drivers that run an attack or a component without the engine."""

import numpy as np

import feint
from feint import Threat
from feint.classifiers.input_space import InputSpace
from feint.classifiers.methods.base import Task

FAST_TRANSFER = "transfer:training_steps=60,replay_every=1"
INPUT_FORMATS = {
    "8-bit": ((6, 11, 3), np.uint8),
    "chw": ((3, 9, 5), np.float32),
    "grayscale": ((7, 12), np.float64),
    "vector": ((13,), np.float32),
}


class HyperplaneClassifier:
    """A binary linear classifier that predicts class 0 for `x`, with class 1 at `distance` in `norm`."""

    def __init__(self, shape, dtype=np.float32, *, norm="l2", distance=0.1, seed=0):
        rng = np.random.default_rng(seed)
        levels = rng.integers(80, 176, (1, *shape))
        self.scale = 255 if dtype == np.uint8 else 1
        self.x = levels.astype(np.uint8) if dtype == np.uint8 else (levels / 255).astype(dtype)
        self.weights = rng.standard_normal(self.x.size)
        dual_order = {"l2": 2, "linf": 1, "l1": np.inf, "l0": np.inf}[norm]
        self.margin = distance * np.linalg.norm(self.weights, dual_order)
        self.batches = []

    def __call__(self, batch):
        self.batches.append(batch.copy())
        logits = self.compute_perturbations(batch) @ self.weights
        return np.stack([np.full(len(batch), self.margin), logits], axis=1)

    def compute_perturbations(self, batch):
        return (batch.astype(np.float64) - self.x).reshape(len(batch), -1) / self.scale

    @property
    def queried_inputs(self):
        return np.concatenate(self.batches)

    @property
    def most_adversarial_input(self):
        """The input with the highest logit of class 1."""
        return ((self.weights > 0) * self.scale).astype(self.x.dtype).reshape(self.x.shape)


def convert_to_torch(model, scale=1):
    """Return a `LinearClassifier` as a torch module, which takes images channels first."""
    import torch

    weights = model.weights.reshape(*model.shape, -1) * scale
    weights = weights.transpose(2, 0, 1, 3) if model.shape[-1] == 3 else weights
    weights = torch.tensor(weights.reshape(model.weights.shape).T)
    layer = torch.nn.Linear(*model.weights.shape, dtype=torch.float64)
    layer.load_state_dict({"weight": weights, "bias": -weights.sum(dim=1) / 2})
    return torch.nn.Sequential(torch.nn.Flatten(), layer)


def select_most_robust_input(model, inputs):
    return max(inputs, key=lambda x: model.margin(x, "l2"))


def run_decision_based_attack(model, method, norm, *, budget, eps=None, access="label", k=None, **options):
    """Attack a `HyperplaneClassifier` and return the record."""
    threat = Threat(access=access, norm=norm, eps=eps, k=k)
    starts = feint.Data(model.most_adversarial_input, [1])
    run = feint.evaluate(model, model.x, [0], threat, method=method, budget=budget, starts=starts, **options)
    assert run.records[0].failure is None
    return run.records[0]


def run_random_search_attack(model, norm, eps, *, budget, access="scores", k=None, **options):
    """Attack a `HyperplaneClassifier` with Sparse-RS (L0) or Square (other norms), and return the record."""
    threat = Threat(access=access, norm=norm, eps=eps, k=k)
    method = "sparse-rs" if norm == "l0" else "square"
    return feint.evaluate(model, model.x, [0], threat, method=method, budget=budget, **options).records[0]


def create_task(x, *, is_quantized=False):
    """Create a task for components that read only the input and its space."""
    dtype, upper_bound = (np.uint8, 255) if is_quantized else (np.float32, 1)
    space = InputSpace(x.shape, np.dtype(dtype), "chw", 0, upper_bound)
    return Task(x, 0, None, Threat(norm="l2"), space, clean=None, starts=None)


def run_generator(search, respond):
    """Send `respond(batch)` for each batch of `search`. Return its return value and the batches."""
    batches, result = [], None
    while True:
        try:
            batches.append(search.send(result))
        except StopIteration as stop:
            return stop.value, batches
        result = respond(batches[-1])
