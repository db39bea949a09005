"""Read the data in a pickle without importing or executing anything that it names."""

import io
import pickle
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space, spaces

from feint.core.arrays import Array
from feint.core.errors import FeintError


class PickleStub:
    """Replaces any object that a pickle would construct, and records its arguments, items and state."""

    qualified_name: ClassVar[str]
    arguments: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "PickleStub":
        self = super().__new__(cls)
        self.arguments, self.items = arguments, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def __call__(self, *_: Any, **__: Any) -> "PickleStub":
        return self

    def extend(self, _: Any) -> None:
        """Discard the items of list subclasses, which no loader needs."""

    @property
    def name(self) -> str:
        return self.qualified_name.rpartition(".")[2]


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[PickleStub]:
        return type(PickleStub.__name__, (PickleStub,), {"qualified_name": f"{module}.{name}"})

    def persistent_load(self, persistent_id: Any) -> Any:
        return persistent_id


def unpickle_safely(data: bytes | io.BytesIO, description: str) -> Any:
    """Unpickle `data`: builtin values are kept, classes become `PickleStub` subclasses, objects instances.

    Args:
        data: The pickle, or a stream that is positioned at one.
        description: Names the pickle in error messages.
    """
    try:
        return _StubUnpickler(io.BytesIO(data) if isinstance(data, bytes) else data).load()
    except Exception as error:  # damaged pickles raise errors of almost any type
        raise FeintError(
            f"cannot read {description} ({error}); check that the file is not truncated"
        ) from error


def decode_array(value: Any) -> Array:
    """Rebuild a pickled NumPy array or scalar of numbers."""
    if not isinstance(value, PickleStub):
        return np.asarray(value, dtype=np.float64)
    if value.name == "scalar":
        (dtype, data), shape, order = value.arguments, (), "C"
    elif value.name == "_frombuffer":
        data, dtype, shape, order = value.arguments[:4]
    else:
        _, shape, dtype, is_fortran, data = value.state
        order = "F" if is_fortran else "C"
    return np.frombuffer(data, _decode_dtype(dtype)).reshape(shape, order=order).copy()  # type: ignore[call-overload]


def _decode_dtype(value: PickleStub) -> np.dtype[Any]:
    return np.dtype(value.arguments[0]).newbyteorder(value.state[1])


def decode_mapping(value: Any) -> dict[Any, Any]:
    """Return a dict unchanged, or the items of a pickled OrderedDict."""
    return value.items if isinstance(value, PickleStub) else value


def decode_space(value: PickleStub) -> Space[Any]:
    """Rebuild a pickled space of `gym` or Gymnasium."""
    state = value.state
    match value.name:
        case "Box":
            low, high = decode_array(state["low"]), decode_array(state["high"])
            return spaces.Box(low, high, dtype=_decode_dtype(state["dtype"]).type)
        case "Discrete":
            return spaces.Discrete(
                int(decode_array(state["n"])), start=int(decode_array(state.get("start", 0)))
            )
        case "MultiDiscrete":
            return spaces.MultiDiscrete(decode_array(state["nvec"]))
        case "MultiBinary":
            return spaces.MultiBinary(state["n"])
        case "Dict":  # pairs keep their order, on which the network's input depends
            return spaces.Dict(
                [(key, decode_space(part)) for key, part in decode_mapping(state["spaces"]).items()]
            )
    raise FeintError(
        f"the agent's space {value.qualified_name} is not supported; use a Box, a Discrete or a Dict"
    )
