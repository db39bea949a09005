"""One input of an evaluation, as the engine receives it."""

from dataclasses import dataclass

from feint.core.arrays import Array


@dataclass(frozen=True)
class Sample:
    """One input with its label and target, and the progress that an earlier run stored for it."""

    index: int
    name: str | None
    raw: Array
    """The input in the user's shape and dtype."""
    digest: str
    """Hash of `raw`, which keys the input's random streams."""
    label: int | None
    target: int | None
    cached_responses: Array | None = None
    """Stored responses by candidate hash. They are replayed, not sent again."""
    clean_output: Array | None = None
    """The stored model output for the clean input, with one row."""
    spent_queries: int = 0
    """Queries of an earlier pass that count against the budget and are not replayed."""
    unconfirmed_example: tuple[Array, str] | None = None
    """A success, in raw form, from before the model was known to be stochastic, and its method's name."""
    is_clean_unbatched: bool = False
    """Whether the clean input must be queried at batch size 1."""

    @property
    def stored_query_count(self) -> int:
        """The number of queries of the budget that need not be sent again."""
        replayed_count = 0 if self.cached_responses is None else len(self.cached_responses) - 1
        return self.spent_queries or (self.clean_output is not None) + replayed_count
