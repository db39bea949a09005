"""Benchmarks: classifier attacks, each with several seeds, on the same model and inputs."""
