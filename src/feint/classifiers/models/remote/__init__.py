"""Remote classifiers behind an HTTP endpoint."""
