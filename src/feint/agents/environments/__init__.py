"""Creating environments, preprocessing their observations, and perturbing their physical parameters."""
