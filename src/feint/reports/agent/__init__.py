"""The summary, charts and page of an agent run."""
