"""`feint benchmark` with a settings file, and its directory as the argument of other commands."""

from pathlib import Path

import pytest

import feint
from feint.cli.main import main
from feint.demo.classifier import IMAGES, MODEL

ARGUMENTS = [
    *("benchmark", str(MODEL), str(IMAGES)),
    *("--method", "square", "--eps", "8/255", "--limit", "3", "--budget", "4", "--out", "table"),
]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("value", "expected_seeds"), [("2", [0, 1]), ("[2]", [2]), ("[4, 7]", [4, 7])])
def test_toml_list_is_a_list_of_seeds_and_a_number_is_a_count(value, expected_seeds):
    Path("a.toml").write_text(f"seeds = {value}", encoding="utf-8")
    assert main([*ARGUMENTS, "--config", "a.toml"]) == 0
    assert feint.load_run("table").seeds == expected_seeds


def test_commands_that_need_a_single_run_name_the_run_directories(capsys):
    assert main([*ARGUMENTS, "--seeds", "1"]) == 0
    capsys.readouterr()
    for arguments in (
        ["export", "table", "--adversarial", "examples"],
        ["compare", "table/square/seed-0", "table"],
    ):
        assert main(arguments) == 1
        message = capsys.readouterr().err
        assert "table is a benchmark" in message and "METHOD/seed-N" in message
