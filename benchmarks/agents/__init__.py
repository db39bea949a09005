"""Benchmarks of the attacks on agents. Run each as `python -m benchmarks.agents.NAME --assets DIR`."""
