"""Replay: send the adversarial examples of a run to another model."""
