"""Numerical building blocks that classifier and agent attacks share: norms, optimizers and estimators."""
