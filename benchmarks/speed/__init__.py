"""Benchmarks of feint's CPU time, wall time and memory."""
