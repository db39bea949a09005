"""Compare feint's white-box reference with AutoAttack's APGD-CE and APGD-T in robust accuracy and CPU time.

Needs the `bench` extra. Both attacks run on one thread, on the same torch network and the same
first test images. ONNX Runtime judges every example. AutoAttack's examples are continuous, so feint runs
on continuous inputs too unless `--quantize` restricts it to the 8-bit grid.
"""

import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from pyautoattack import AutoAttack
from pyautoattack.examples import resnet
from torch import Tensor

import feint
from benchmarks.victims import create_argument_parser
from feint.agents.policies.sb3.checkpoint import read_legacy_state_dict
from feint.classifiers.methods.apgd.config import APGDConfig
from feint.core.onnx_runtime import open_onnx
from feint.core.onnx_to_torch import TorchNetwork

RESNET18 = "cifar10-resnet18"
"""The victim that the pyautoattack wheel includes. It is too slow for the default selection."""
RADII = {
    "mnist-cnn-adv": {"linf": 76 / 255, "l2": 2.0, "l1": 10.0},
    "cifar10-cnn-adv": {"linf": 4 / 255, "l2": 0.5, "l1": 8.0},
    "cifar10-lenet-natural": {"linf": 1 / 255, "l2": 0.15, "l1": 2.0},
    "cifar10-resnet20-natural": {"linf": 1 / 255, "l2": 0.1, "l1": 1.0},
    RESNET18: {"linf": 2 / 255, "l2": 0.2, "l1": 3.0},
}
NORM_ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}
RADIUS_TOLERANCE = 1e-4
"""Relative excess of an example's distance over eps that is attributed to float32 rounding."""


def export_resnet18(path: Path) -> Path:
    """Export pyautoattack's example network to the ONNX file `path`."""
    module, weights_path = resnet.ResNet18().eval(), Path(resnet.__file__).with_name("model_test.pt")
    module.load_state_dict(read_legacy_state_dict(weights_path.read_bytes(), weights_path.name))
    example, axes = (torch.zeros(1, 3, 32, 32),), {"input": {0: "batch"}}
    torch.onnx.export(module, example, path, input_names=["input"], dynamic_axes=axes, dynamo=False)
    return path


def run_autoattack(network: TorchNetwork, images: Tensor, labels: Tensor, config: APGDConfig) -> Tensor:
    """Return the examples of the two APGD attacks in AutoAttack's standard version."""
    attack = AutoAttack(network, norm=config.norm.capitalize(), eps=config.eps, seed=0, version="standard")
    attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    return attack.run_standard_evaluation(images, labels, batch_size=config.batch_size)[0]


def run_feint(network: TorchNetwork, images: Tensor, labels: Tensor, config: APGDConfig) -> Tensor:
    """Return the examples of the whole white-box reference, after a search that has only the clean query."""
    is_quantized = config.quantization_step is not None
    inputs = (images * 255).round().byte() if is_quantized else images
    run = feint.evaluate(
        feint.Model(network, batch_size=config.batch_size),
        inputs.numpy(),
        labels.numpy(),
        feint.Threat(norm=config.norm, eps=config.eps),
        budget=1,
        white_box_seconds=math.inf,
    )
    if run.white_box_failure:
        raise RuntimeError(run.white_box_failure)
    examples = images.clone()
    for index, result in run.white_box_reference.records.items():
        if result.adversarial is not None:
            examples[index] = torch.tensor(result.adversarial) / (255 if is_quantized else 1)
    return examples


def measure_attack(
    attack: Callable[..., Tensor], path: Path, images: Tensor, labels: Tensor, config: APGDConfig
) -> str:
    """Return the table cells for robust accuracy and CPU time. An infeasible example does not count."""
    network = TorchNetwork(path).eval()
    torch.autograd.grad(network(warm_up := images.clone().requires_grad_()).sum(), warm_up)
    start = time.process_time()
    examples = attack(network, images, labels, config).detach()
    cpu_seconds = time.process_time() - start
    distances = torch.linalg.vector_norm((examples - images).flatten(1), NORM_ORDERS[config.norm], dim=1)
    is_feasible = distances <= config.eps * (1 + RADIUS_TOLERANCE)
    examples = torch.where(is_feasible[:, None, None, None], examples.clamp(0, 1), images)
    predictions = open_onnx(path).run(None, {"input": examples.numpy()})[0].argmax(axis=1)
    return f"{np.mean(predictions == labels.numpy()):.1%} | {cpu_seconds:.1f}"


def main() -> None:
    options = create_argument_parser(__doc__)
    options.add_argument("--victims", nargs="+", choices=RADII, default=list(RADII)[:3])
    options.add_argument("--norms", nargs="+", choices=NORM_ORDERS, default=list(NORM_ORDERS))
    options.add_argument("--input-count", type=int, default=100)
    options.add_argument("--quantize", action="store_true", help="restrict feint to the 8-bit grid")
    arguments = options.parse_args()
    torch.set_num_threads(1)
    feint.evaluate(
        torch.nn.Flatten(), np.eye(2, dtype=np.float32), None, feint.Threat(eps=0.1), budget=1
    )  # imports
    directory, step = arguments.assets / "classifiers", 1 / 255 if arguments.quantize else None
    print("| Victim | Norm | eps | feint | CPU s | AutoAttack | CPU s |\n" + "|---" * 7 + "|")
    for victim in arguments.victims:
        test_set = np.load(directory / f"{victim.split('-')[0]}-test.npz")
        images = (
            torch.tensor(test_set["images"][: arguments.input_count]).permute(0, 3, 1, 2).contiguous() / 255
        )
        labels = torch.tensor(test_set["labels"][: arguments.input_count])
        with tempfile.TemporaryDirectory() as export_directory:
            path = directory / f"{victim}.onnx"
            if victim == RESNET18:
                path = export_resnet18(Path(export_directory) / path.name)
            for norm in arguments.norms:
                config = APGDConfig(norm=norm, eps=RADII[victim][norm], quantization_step=step)
                cells = [
                    measure_attack(each, path, images, labels, config) for each in (run_feint, run_autoattack)
                ]
                print(f"| {victim} | {norm} | {config.eps:.3g} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
