"""Enforce the query budget of each input (`budget`) and the query limit of a run (`max_queries`)."""

import math
from dataclasses import dataclass

from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.models.config import Model
from feint.core.errors import FeintError
from feint.core.settings import validate_integer
from feint.core.storage import Store

TRAFFIC_KEY = "traffic"
"""Store key of a run's query and retry counts."""


@dataclass(slots=True)
class QueryBudget:
    """The query budget of one input. Every query is charged here before it is sent."""

    limit: int
    spent: int = 0
    reserved: int = 0
    """Queries that have been subtracted from `limit` until `release_queries`."""

    @property
    def remaining(self) -> int:
        return self.limit - self.spent

    def charge_queries(self, query_count: int) -> int:
        """Enforce the budget: charge up to `query_count` queries, and return how many may be sent."""
        if query_count > (remaining := self.limit - self.spent):
            query_count = remaining
        self.spent += query_count
        return query_count

    def reserve_queries(self, query_count: int) -> None:
        """Withhold `query_count` of the remaining queries, or all of them if there are fewer."""
        query_count = min(max(query_count, 0), self.remaining)
        self.limit, self.reserved = self.limit - query_count, self.reserved + query_count

    def release_queries(self) -> None:
        """Make the reserved queries available again."""
        self.limit, self.reserved = self.limit + self.reserved, 0


class QueryLimiter:
    """Counts a run's queries across resumes, and enforces `max_queries`.

    A run is *metered* if its model is remote or has `max_queries`. Its count is stored before each batch.
    """

    def __init__(self, store: Store, model: Model, adapter: ModelAdapter) -> None:
        limit = model.max_queries
        self.limit = None if limit is None else validate_integer("max_queries", limit, minimum=1)
        self.is_metered = adapter.is_remote or limit is not None
        self._store, self._adapter = store, adapter
        traffic = store.get(TRAFFIC_KEY) or {}
        prefixes = ("record/", "setup/") if self.is_metered else ()  # only metered runs read the count
        recorded = sum(fields["queries"] for prefix in prefixes for fields in store.list_entries(prefix))
        self._sent_count: int = max(traffic.get("queries", 0), recorded)
        self._earlier_retry_count: int = traffic.get("retries", 0) - adapter.get_retry_count()

    @property
    def remaining(self) -> float:
        return math.inf if self.limit is None else max(self.limit - self._sent_count, 0)

    def charge_queries(self, query_count: int) -> None:
        """Count `query_count` queries, or raise `FeintError` if they would exceed `max_queries`."""
        if query_count > self.remaining:
            raise FeintError(
                f"the run has sent {self._sent_count:,} queries, and {query_count:,} more would exceed "
                f"max_queries={self.limit:,}; raise max_queries (--max-queries)"
            )
        self._sent_count += query_count
        self._store_traffic()

    def close(self) -> None:
        """Store the retries since the last batch."""
        self._store_traffic()

    def _store_traffic(self) -> None:
        if self.is_metered:
            retry_count = self._earlier_retry_count + self._adapter.get_retry_count()
            self._store.put(TRAFFIC_KEY, {"queries": self._sent_count, "retries": retry_count})
