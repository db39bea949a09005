"""A disk cache of benchmark results, so that a long benchmark can be interrupted and resumed."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

CACHE_DIRECTORY = Path(__file__).parent / ".cache"


def get_or_measure(benchmark: str, key: str, measure: Callable[[], Any]) -> Any:
    """Return the result stored under `key`, calling `measure` if there is none.

    Args:
        benchmark: Name of the subdirectory of `.cache`.
        key: Name of the entry. Delete its file to measure again.
        measure: Computes a JSON-serializable result.
    """
    path = CACHE_DIRECTORY / benchmark / f"{quote(key, safe=' ,=')}.json"
    if not path.exists():
        result = json.dumps(measure())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(result)
    return json.loads(path.read_text())
