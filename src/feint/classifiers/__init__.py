"""Black-box robustness evaluation of classifiers. `evaluate.py` is the entry point."""
