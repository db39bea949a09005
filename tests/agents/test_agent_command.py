"""The `feint agent` command."""

import json

import numpy as np
import pytest

from feint.cli.main import main
from tests.agents.toys import CARTPOLE


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("scale.npy", [1, 1, 0, 2])
    common_arguments = [
        "agent",
        str(CARTPOLE),
        "CartPole-v1",
        "--max-steps",
        "20",
        "--budget",
        "200",
        "--episodes",
        "2",
    ]
    return lambda options: main([*common_arguments, *options.split()])


@pytest.mark.parametrize(
    ("options", "threat"),
    [
        ("--eps 1/20 --scale scale.npy", {"changes": "observations", "eps": 0.05, "scale": [1, 1, 0, 2]}),
        ("--eps 0.1 --scale 1 --access actions --queries-per-step 0", {"scale": 1, "queries_per_step": 0}),
        ("--loss 10% --method obs-fd-bb --budget 400", {"eps": None, "loss": 0.1}),
        ("--eps 10% --threat actions --env-arg sutton_barto_reward=true", {"changes": "actions", "eps": 0.1}),
        (
            "--eps 10% --method env-rand-bb --parameters mass,force, --goal (_,_,0.2,_) --horizon 5",
            {"changes": "dynamics", "parameters": ["mass", "force"], "goal": [None, None, 0.2, None]},
        ),
    ],
)
def test_options_are_stored_and_run_resumes(run_command, capsys, options, threat):
    assert run_command(f"{options} --json --out run") == 0
    metrics = json.loads(capsys.readouterr().out)
    assert threat.items() <= metrics["threat"].items()
    assert (metrics["clean"]["mean_return"] == 0) == ("sutton" in options)
    assert main(["resume", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == metrics


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--eps 0.1 --goal 1", "--goal does not apply to observations; give --threat dynamics"),
        ("--eps 0.1 --threat dynamics --goal _", "goal sets no coordinate"),
        ("--eps 0.1 --threat dynamics --scale 1", "distance to a goal"),
        ("--eps 0.1 --scale _", "missing value"),
        ("--eps 0.1 --loss 20%", "give eps or loss, not both"),
        ("--threat dynamics --goal 1", "not for a goal"),
        ("--eps 0.1 --scale gone.npy", "cannot read --scale"),
        ("--eps 0.1 --env-arg color=red", "color"),
        ("--eps 0.1 --env-arg color", "name=value"),
        ("--eps 0.1 --atari", "not an Atari game"),
        ("--eps 5 --threat dynamics", "less than 1"),
    ],
)
def test_invalid_options_print_one_line_error(run_command, capsys, options, message):
    assert run_command(options) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
