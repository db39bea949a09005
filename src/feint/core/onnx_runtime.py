"""Open ONNX files with ONNX Runtime, and hash them."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from feint.core.errors import FeintError

CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"
_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(string)": "object"}
# A tensor kept in another file has the protobuf pair ("location", name). This matches up to the name.
_EXTERNAL_DATA_PATTERN = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x01-\x7f])")


def open_onnx(path: str | os.PathLike[str], device: str | None = None) -> Any:
    """Return an `InferenceSession`. `OMP_NUM_THREADS` sets its thread count.

    Args:
        path: The ONNX file.
        device: `"cpu"` (the default), `"cuda"` or `"cuda:N"`.
    """
    import onnxruntime

    if not Path(path).is_file():
        raise FeintError(f"there is no model file at {path}; check the path")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors reach the caller as exceptions
    thread_count = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(thread_count) if thread_count.isdigit() else 0
    # Idle threads would otherwise spin on the cores that the search needs between calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    gpu_providers = _select_gpu_providers(str(device or "cpu"), onnxruntime.get_available_providers())
    try:
        session = onnxruntime.InferenceSession(
            os.fspath(path), options, providers=[*gpu_providers, CPU_PROVIDER]
        )
    except Exception as error:  # its errors share no narrower base class
        raise FeintError(f"cannot read {path} as an ONNX model ({error}); export it to ONNX") from error
    if gpu_providers:
        if CUDA_PROVIDER not in session.get_providers():  # Its CPU fallback only warns.
            raise FeintError(f"ONNX Runtime could not start on {device}; check the CUDA and cuDNN libraries")
        session.disable_fallback()  # or running out of memory would move the model to the CPU
    return session


def _select_gpu_providers(device: str, available: list[str]) -> list[tuple[str, dict[str, Any]]]:
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", device)):
        raise FeintError(f"device is {device!r}; an ONNX model runs on 'cpu', 'cuda' or 'cuda:N'")
    if device == "cpu":
        return []
    if CUDA_PROVIDER not in available:
        raise FeintError("this ONNX Runtime has no CUDA; install onnxruntime-gpu in place of onnxruntime")
    # Batches vary in size, and the default search for the best convolution is repeated for each size.
    return [(CUDA_PROVIDER, {"device_id": int(match[1] or 0), "cudnn_conv_algo_search": "HEURISTIC"})]


def compute_onnx_digest(path: Path) -> str:
    """Return the SHA-256 of an ONNX file and of the external data files that it references."""
    graph, names = path.read_bytes(), set()
    for match in _EXTERNAL_DATA_PATTERN.finditer(graph):
        size = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(match[1]))
        names.add(os.fsdecode(graph[match.end() : match.end() + size]))
    digest = hashlib.sha256(graph)
    # Metadata may have the same key, with any text.
    for weights in filter(os.path.isfile, (path.parent / name for name in sorted(names))):
        with weights.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def get_input_dtype(node: Any) -> np.dtype[Any]:
    """Return the NumPy dtype of one of a session's inputs."""
    try:
        return np.dtype(_DTYPES.get(node.type) or node.type.removeprefix("tensor(").removesuffix(")"))
    except TypeError:
        raise FeintError(
            f"the model's input {node.name!r} is a {node.type}; export it with a float32 input"
        ) from None
