"""Match class names regardless of case, separators and comma-separated synonyms."""

import re
import unicodedata
from collections.abc import Sequence


def fold_case(name: str) -> str:
    """Return `name` case-folded and NFKC-normalized. macOS stores file names with decomposed accents."""
    return unicodedata.normalize("NFKC", name).casefold()


def normalize_name(name: str) -> str:
    """Return `name` case-folded, with single spaces as separators: `Tabby_Cat ` gives `tabby cat`."""
    return re.sub(r"[\s_-]+", " ", fold_case(name)).strip()


class NameIndex:
    """Looks up class indices by name. A name such as `tabby, tabby cat` also matches each synonym."""

    def __init__(self, names: Sequence[str]) -> None:
        self._tables: tuple[dict[str, list[int]], ...] = {}, {}, {}
        for index, name in enumerate(names):
            for table, keys in zip(self._tables, _create_lookup_keys(name), strict=True):
                for key in keys:
                    table.setdefault(key, []).append(index)

    def find_indices(self, name: str) -> list[int]:
        """Return the sorted indices of the best matches: exact, else normalized, else by one synonym."""
        by_exact_name, by_normalized_name, by_synonym = self._tables
        exact, normalized, synonyms = _create_lookup_keys(name)
        for table, keys in (
            (by_exact_name, exact),
            (by_normalized_name, normalized),
            (by_synonym, normalized),
            (by_normalized_name, synonyms),
        ):
            if indices := sorted({index for key in keys for index in table.get(key, ())}):
                return indices
        return []


def _create_lookup_keys(name: str) -> tuple[set[str], set[str], set[str]]:
    """Return the exact name, the normalized name and the normalized synonyms."""
    return {name.strip()}, {normalize_name(name)}, {normalize_name(part) for part in name.split(",")} - {""}
