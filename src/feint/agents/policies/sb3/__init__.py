"""Stable-Baselines3 agents: checkpoints, RL Zoo configs and policy networks."""
