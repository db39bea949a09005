"""Settings of all tests. They run in parallel, so each gets one thread."""

import os
import sys

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def disable_white_box_by_default(monkeypatch):
    """A test that needs the white-box reference passes `white_box=True` or `--white-box`."""
    from feint.classifiers.evaluate import evaluate

    monkeypatch.setitem(evaluate.__kwdefaults__, "white_box", False)


@pytest.fixture(autouse=True)
def seed_torch():
    """Randomly initialized networks are then the same in every run and on every worker."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
