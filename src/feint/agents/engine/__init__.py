"""The rollout engine: the only code that steps environments, counts queries and applies perturbations."""
