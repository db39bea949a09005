"""Settings from a TOML file."""

import json
from pathlib import Path

import pytest
import typer

from feint.cli.main import app, main
from feint.demo.classifier import IMAGES, MODEL

SETTINGS = f"""
model = '{MODEL}'
data = '{IMAGES}'
eps = "8/255"
limit = 3
budget = 4
method = ["square", "nes"]
white_box = false
fail-under = 0.01
json = true
"""


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("a.toml", "\ufeff"), ("a.toml", "budget = 9\n[classifier]"), ("pyproject.toml", "[tool.feint]")],
)
def test_settings_apply_and_the_command_line_overrides_them(name, prefix, capsys):
    Path(name).write_text(prefix + SETTINGS, encoding="utf-8")
    assert main(["classifier", "--config", name]) == 4
    summary = json.loads(capsys.readouterr().out)
    assert (summary["n"], summary["budget"], summary["threat"]["eps"]) == (3, 4, 8 / 255)
    assert main(["classifier", "--budget", "5", "--config", name, "--fixed-budget"]) == 0
    assert json.loads(capsys.readouterr().out)["budget"] == 5


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("fail_undr = 0.6", "did you mean 'fail-under'"),
        ("limit = 3\n[agent]\nepisode = 3", "no option of `feint agent`"),
        ("[agent]\nepisodes = 3", "no settings for this command"),
        ("fail-under = 0.6\nfail_under = 0.1", "twice"),
        ("white-box = true\nno-white-box = true", "twice"),
        ("[clasifier]\nlimit = 3", "did you mean [classifier]"),
        ("eps = 8/255", "need quotes"),
        ("trust-code = 'false'", "true or false"),
        ("budget = true", "a string, a number"),
        ("token = 'hunter22'", "token-env"),
        ("token = hunter22", "not valid TOML"),
        ("header = ['Authorization: Bearer hunter22']", "token-env"),
    ],
)
def test_invalid_settings_are_named_without_their_values(text, expected_message, capsys):
    Path("a.toml").write_text(text, encoding="utf-8")
    assert main(["classifier", str(MODEL), str(IMAGES), "--config", "a.toml"]) == 1
    message = capsys.readouterr().err
    assert expected_message in message and "a.toml" in message and "hunter22" not in message


@pytest.mark.parametrize(
    ("setting", "expected_value"),
    [("no-replay = true", False), ("no_replay = false", True), ("replay = false", False)],
)
def test_negated_flag_sets_the_opposite_value(setting, expected_value):
    Path("a.toml").write_text(setting, encoding="utf-8")
    group = typer.main.get_command(app)
    arguments = ["first", "second", "--config", "a.toml"]
    context = group.commands["compare"].make_context("compare", arguments, group.context_class(group))
    assert context.params["replay"] is expected_value
