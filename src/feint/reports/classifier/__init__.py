"""The summary, charts and page of a classifier run."""
