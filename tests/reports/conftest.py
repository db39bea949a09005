import pytest


@pytest.fixture
def no_clips(monkeypatch):
    """Disable video rendering, whose subprocess takes longer than the run."""
    monkeypatch.setattr("gymnasium.envs.classic_control.CartPoleEnv.metadata", {"render_modes": []})
