"""Markdown and JUnit reports, the choice of format, and the protection of a run's input files."""

import json
from dataclasses import replace
from html import escape
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import feint
from feint.cli.main import main
from feint.reports.markdown import escape_markdown
from tests.reports.factories import CLASSIFIER, MARKUP, create_agent_run, create_classifier_run

SMALL_RUN = [*CLASSIFIER, "--eps", "8/255", "--limit", "4", "--budget", "4", "--no-white-box"]
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run():
    return create_classifier_run([0.3, 0.01], names=["a|b", MARKUP], budget=9, white_box=False)


@pytest.mark.parametrize(
    "text", [MARKUP, "![x](http://a.b)", "# a", "- a", "1. a", "---", "a|b\\|", "`a` *b* _c_ ~~d~~ &amp;"]
)
def test_markdown_renders_text_literally(text):
    expected_html = escape(text, quote=False)
    assert PARSER.render(escape_markdown(text)) == f"<p>{expected_html}</p>\n"
    assert f"<th>{expected_html}</th>" in PARSER.render(f"| {escape_markdown(text)} |\n|---|")


def test_markdown_has_the_gate_the_tables_and_every_warning(run):
    run = replace(run, model="m\n\n# <b>", notes=[MARKUP])
    html = PARSER.render(run.report("a.MD", feint.gate(run, 0.5)).read_text(encoding="utf-8"))
    assert "<strong>Inconclusive:</strong>" in html and "<td>a|b</td>" in html and "<td>50.0%</td>" in html
    assert html.count("<h1>") == 1 and "<img" not in html and "<b>" not in html
    assert all(escape(note, quote=False) in html for note in run.summary().notes)


@pytest.mark.parametrize(
    ("settings", "expected_tag", "expected_counts"),
    [
        ({"fail_under": 0.5, "fixed_budget": True}, "system-out", "000"),
        ({"fail_under": 0.6}, "failure", "100"),
        ({"fail_under": 0.5}, "error", "010"),
        (None, "skipped", "001"),
    ],
)
def test_junit_has_a_test_case_per_check(run, settings, expected_tag, expected_counts):
    run = replace(run, model=MARKUP + '"\0\udc80', notes=["]]>\x1b"])
    suite = ElementTree.parse(run.report("a.xml", settings and feint.gate(run, **settings))).find("testsuite")
    (case,) = suite
    assert (case[0].tag, case.get("classname")) == (expected_tag, MARKUP + '"\ufffd\ufffd')
    assert "".join(map(suite.get, ("failures", "errors", "skipped"))) == expected_counts
    assert "]]>\ufffd" in case.findtext("system-out")


def test_every_result_type_has_both_formats(run):
    agent_run = create_agent_run(feint.ActionThreat(eps=0.1), method="random", episodes=2, steps=5)
    sweep = feint.Sweep([0.1], {0.1: run}, "classifier")
    for result, title in ((agent_run, "Agent"), (sweep, "Classifier"), (feint.compare(run, run), "Comp")):
        gate_result = feint.gate(result, 0)
        assert result.report("a.md", gate_result).read_text(encoding="utf-8").startswith(f"# {title}")
        assert ElementTree.parse(result.report("a.xml", gate_result)).find(".//error") is not None


def test_unknown_or_contradictory_extension_is_rejected(run):
    for write, path in (
        (run.report, "a.pdf"),
        (run.report, "a"),
        (run.to_csv, "a.md"),
        (run.to_json, "a.xml"),
    ):
        with pytest.raises(feint.FeintError, match="extension"):
            write(path)
    for option, path in (("--report", "a.pdf"), ("--out", "a.md")):
        assert main([*SMALL_RUN, option, path]) == 1
    assert not list(Path().iterdir())


def test_commands_write_reports_with_the_gate_and_exit_with_its_status(capsys):
    reports = ["--report", "a.md", "--report", "a.xml"]
    assert main([*SMALL_RUN, "--out", "run", "--fail-under", "1%", "--json", *reports]) == 4
    assert json.loads(capsys.readouterr().out)["gate"]["suggested_budget"] == 200
    assert "**Inconclusive:**" in Path("a.md").read_text(encoding="utf-8")
    assert ElementTree.parse("a.xml").find(".//error").get("type") == "inconclusive"
    assert main(["report", "run", "--fail-under", "1%", "--fixed-budget", "--out", "a.json"]) == 0
    assert json.loads(Path("a.json").read_bytes())["gate"]["outcome"] == "passed"
    assert main(["report", "run", "--fail-under-white-box", "1%", "--out", "a.md"]) == 4
    compare = ["compare", "run", "run", "--no-replay", "--out", "a.xml", "--fail-under"]
    assert [main([*compare, *rest]) for rest in (["-2%"], ["-2%", "--fixed-budget"], ["2%"])] == [4, 0, 3]


@pytest.mark.parametrize("path", ["examples", "examples.npz"])
def test_export_never_overwrites_the_input_files(path, capsys):
    settings = ["--eps", "0.3", "--budget", "30", "--no-white-box"]
    assert main([*CLASSIFIER, *settings, "--limit", "6", "--out", "first"]) == 0
    assert main(["export", "first", "--adversarial", path]) == 0
    files = [Path(path)] if path.endswith(".npz") else list(Path(path).iterdir())
    contents = [file.read_bytes() for file in files]

    def classify(batch):  # a Python object, so the run stores no call
        means = batch.reshape(len(batch), -1).mean(axis=1, keepdims=True)
        return -abs(means - range(0, 250, 25))

    data = feint.Data(path, labels="predicted")
    feint.evaluate(classify, data, threat=feint.Threat(eps=0.3), budget=30, out="second", white_box=False)
    assert main(["export", "second", "--adversarial", path]) == 1
    assert "one of this run's input files" in capsys.readouterr().err
    assert [file.read_bytes() for file in files] == contents
