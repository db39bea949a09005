"""Split batches that do not fit in a device's memory."""

import sys
from collections.abc import Callable

from feint.core.errors import FeintError

OUT_OF_MEMORY_MESSAGES = ("out of memory", "failed to allocate", "can't allocate memory", "alloc_failed")
"""ONNX Runtime, cuBLAS and torch's CPU allocator have no exception class for this error."""


class BatchSplitter:
    """Halves `max_batch_size` on each out-of-memory error, and keeps the size that succeeds."""

    def __init__(self, max_batch_size: int = sys.maxsize) -> None:
        self.max_batch_size = max_batch_size

    def map_slices[T](self, process_slice: Callable[[slice], T], row_count: int) -> list[T]:
        """Call `process_slice` on consecutive slices that cover `row_count` rows.

        Returns:
            One result per slice, in row order.

        Raises:
            FeintError: If a single row does not fit in memory.
        """
        results: list[T] = []
        start = 0
        while start < row_count:
            size = min(self.max_batch_size, row_count - start)
            try:
                results.append(process_slice(slice(start, start + size)))
                start += size
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise FeintError(
                        "the model runs out of memory on one input; free device memory, or use smaller inputs"
                    ) from error
                self.max_batch_size = min(self.max_batch_size, (size + 1) // 2)
        return results


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on any device."""
    message = str(error).lower()
    return "MemoryError" in type(error).__name__ or any(text in message for text in OUT_OF_MEMORY_MESSAGES)
