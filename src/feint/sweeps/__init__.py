"""Sweeps: one evaluation at several eps values, with a stored run for each in one directory."""
