"""Load NumPy arrays from tensors and from `.npy` and `.npz` files, memory-mapped where possible."""

import mmap
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from feint.core.arrays import Array
from feint.core.errors import FeintError

INPUT_KEYS = ("images", "inputs", "x", "data", "image", "imgs", "arr_0")
LABEL_KEYS = ("labels", "y", "label", "targets", "target", "arr_1")
SPLIT_KEY_FORMATS = ("{}", "{}_test", "test_{}", "{}_val", "val_{}")
"""Key formats of an `.npz` file's splits. The first split with both inputs and labels is loaded."""
MAX_IN_MEMORY_BYTES = 2 * 2**30
"""Size limit for data that must be decompressed or collected in memory."""


def as_array(values: Any) -> Array:
    """Convert to a NumPy array. A torch tensor may be on a GPU, require gradients or have half precision."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    return np.asarray(values)


class MemoryMappedRows:
    """The rows of an array in a file. The file is mapped only during a read, so memory use is constant."""

    def __init__(self, view: Array, base: np.memmap[Any, Any]) -> None:
        self._path = Path(str(base.filename))
        self._shape, self._dtype, self._strides = view.shape, view.dtype, view.strides
        self._offset = base.offset + view.ctypes.data - base.ctypes.data

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, index: Any) -> Array:
        with self._path.open("rb") as file:
            buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self._shape, self._dtype, buffer, self._offset, self._strides)[index].copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[:]


def wrap_memory_map(array: Array) -> Array | MemoryMappedRows:
    """Return a lazy reader, which pickles without the data, if `array` is file-backed; otherwise `array`."""
    base = array
    while isinstance(base.base, np.ndarray):
        base = base.base
    if isinstance(base, np.memmap) and base.mode != "c" and Path(base.filename or "").is_file():
        return MemoryMappedRows(array, base)
    return array


def read_array_file(path: Path) -> tuple[Array | MemoryMappedRows, Array | None]:
    """Return the inputs and the labels (or None) in a `.npy` or `.npz` file. Nothing is unpickled."""
    try:
        contents = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(contents, np.ndarray):
            return wrap_memory_map(np.atleast_1d(contents)), None
        with contents:
            if len(contents.files) == 1:
                return _extract_array(path, contents, contents.files[0]), None
            input_key, label_key = _select_keys(path, contents.files)
            return _extract_array(path, contents, input_key), _extract_array(path, contents, label_key)
    except FeintError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FeintError(
            f"cannot read {path} as NumPy arrays: it is truncated or has another format; copy it again, "
            "or save it with numpy.savez(file, images=..., labels=...), without Python objects"
        ) from error
    except OSError as error:
        raise FeintError(f"cannot read {path} ({error.strerror}); check the file") from error


def _select_keys(path: Path, keys: list[str]) -> tuple[str, str]:
    """Return the keys of the inputs and of the labels, from the same split."""
    by_lowercase = {key.lower(): key for key in keys}
    for key_format in SPLIT_KEY_FORMATS:
        input_keys, label_keys = (
            [by_lowercase[key] for key in map(key_format.format, candidates) if key in by_lowercase]
            for candidates in (INPUT_KEYS, LABEL_KEYS)
        )
        if input_keys and label_keys:
            return input_keys[0], label_keys[0]
    raise FeintError(f"{path} contains the arrays {keys}; name them 'images' and 'labels'")


def _extract_array(path: Path, archive: Any, key: str) -> Array:
    members = [member for member in archive.zip.infolist() if member.filename.removesuffix(".npy") == key]
    if any(member.file_size > max(MAX_IN_MEMORY_BYTES, path.stat().st_size) for member in members):
        raise FeintError(
            f"the array {key!r} in {path} decompresses to more than {MAX_IN_MEMORY_BYTES >> 30} GiB; "
            "save it as a .npy file, which is memory-mapped"
        )
    return np.atleast_1d(archive[key])
