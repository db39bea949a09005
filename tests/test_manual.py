"""The manual's Python examples run, its commands parse, and its links resolve."""

import os
import re
import shlex
import shutil
import threading
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
import typer
from PIL import Image
from sklearn.tree import DecisionTreeClassifier
from stable_baselines3 import PPO

import feint
from feint.cli.main import app
from feint.demo.classifier import MODEL
from tests.classifiers.models.remote.mock_server import MockServer, create_response
from tests.classifiers.victims import compute_fashion_logits, load_fashion_images

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
SKIPPED_LINE_PATTERN = r".*(Torcs-v0|tcp://|workers=4|actor.onnx).*"
"""Lines that need TORCS, a cluster or other files. The tests of those make the same calls."""


def find_code_blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def parametrize_by_page(languages):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if find_code_blocks(p, languages)], ids=lambda p: p.name
    )


def limit_budget(evaluate, max_budget):
    return lambda *args, budget=max_budget, **kwargs: evaluate(
        *args, budget=min(budget, max_budget), **kwargs
    )


@pytest.fixture
def example_namespace(tmp_path, monkeypatch):
    """The files and variables that the examples assume, and small budgets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PETS_TOKEN", "not-a-secret")
    for name, max_budget in (("evaluate", 12), ("sweep", 12), ("benchmark", 12), ("evaluate_agent", 7500)):
        monkeypatch.setattr(feint, name, limit_budget(getattr(feint, name), max_budget))
    images, labels = load_fashion_images(3)
    shutil.copy(MODEL, "model.onnx")
    Path("images/cat").mkdir(parents=True)
    Image.fromarray(images[0].squeeze()).save("images/cat/1.png")
    frame = pd.DataFrame({"age": [30, 40, 50], "children": [0, 1, 3], "income": [2e4, 5e4, 9e4]})
    run = partial(feint.evaluate, compute_fashion_logits, images, labels, threat := feint.Threat(eps=8 / 255))
    run(out="runs/hardened")
    return {
        "feint": feint,
        "os": os,
        "model": compute_fashion_logits,
        "images": images,
        "labels": labels,
        "threat": threat,
        "plain": run(),
        "public_network": torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10)),
        "frame": frame.assign(repaid=[0, 1, 1]),
        "pipeline": DecisionTreeClassifier().fit(frame, [0, 1, 1]),
        "PPO": partial(PPO, n_steps=64, n_epochs=1),
    }


@pytest.fixture
def endpoint():
    scores = [{"label": "cat", "score": 0.9}, {"label": "dog", "score": 0.1}]
    with MockServer(lambda request: create_response(scores), {}) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server.url
        server.shutdown()


@parametrize_by_page("python")
def test_python_examples_run(page, example_namespace, endpoint):
    for block in find_code_blocks(page, "python"):
        block = re.sub(SKIPPED_LINE_PATTERN, "", block)
        block = re.sub(r"https://[\w.]+", endpoint, block)
        block = re.sub(r"\.learn\([\d_]+\)", ".learn(64)", block).replace("rate=5", "rate=500")
        exec(compile(block, str(page), "exec"), example_namespace)
        if isinstance(run := example_namespace.get("run"), feint.Run):
            assert run.complete and not run.counts["error"]


@parametrize_by_page("sh|bash")
def test_commands_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("feint.toml").write_text("".join(find_code_blocks(page, "toml")), encoding="utf-8")
    group = typer.main.get_command(app)
    root_context = group.context_class(group)
    for line in "".join(find_code_blocks(page, "sh|bash|yaml")).replace("\\\n", " ").splitlines():
        line = line.strip().removeprefix("- ").removeprefix("run: ")
        if "feint " not in line:  # other lines of a workflow are not shell syntax
            continue
        for words in (shlex.split(part, comments=True) for part in line.split("&&")):
            if words[:1] == ["feint"]:
                context = group.commands[words[1]].make_context(words[1], words[2:], root_context)
                assert context.params is not None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
