"""Policy loaders for each supported format, behind the `Policy` interface."""
