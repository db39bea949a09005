"""Small runs with known results, and functions that inspect their reports."""

import re
from html import unescape

import numpy as np

import feint
from feint.agents import Environment
from feint.demo.agent import POLICY
from feint.demo.classifier import IMAGES, MODEL
from feint.reports import create_builder

MARKUP = "=<img src=x onerror=alert(1)>$\\frac$&"
CLASSIFIER = ["classifier", str(MODEL), str(IMAGES)]
AGENT = ["agent", str(POLICY), "CartPole-v1", "--max-steps", "40", "--episodes", "3", "--budget", "300"]


def classify_by_brightness(batch):
    """Predict class 1 above 0.5, so a uniform image's distance from 0.5 is its exact Linf margin."""
    level = batch.reshape(len(batch), -1).mean(axis=1) - 0.5
    return np.stack([-level, level], axis=1)


def fail_near_bright_inputs(batch):
    """Return NaN for perturbed inputs of class 1."""
    scores = classify_by_brightness(batch)
    is_perturbed = np.ptp(batch.reshape(len(batch), -1), axis=1) > 0
    return np.where((is_perturbed & (scores[:, 1] > 0))[:, None], np.nan, scores)


def create_uniform_images(margins):
    """Return images and labels. `classify_by_brightness` misclassifies one with a negative margin."""
    labels = np.arange(len(margins)) % 2
    levels = 0.5 + np.asarray(margins) * (2 * labels - 1)
    return np.broadcast_to(levels[:, None, None, None], (len(labels), 1, 4, 4)).astype(np.float32), labels


def create_classifier_run(margins, eps=0.1, model=classify_by_brightness, names=None, budget=60, **settings):
    data = feint.Data(*create_uniform_images(margins), class_names=names)
    return feint.evaluate(model, data, threat=feint.Threat(eps=eps), budget=budget, **settings)


def create_agent_run(threat, steps=40, episodes=3, budget=300, **settings):
    env = Environment("CartPole-v1", max_steps=steps)
    return feint.evaluate_agent(POLICY, env, threat, episodes=episodes, budget=budget, **settings)


def build_page(result):
    return create_builder(result).build_page()


def extract_text(html):
    """Return the visible text, and assert that the page contains no NaN, infinity or None."""
    body = re.sub(r"<style>.*?</style>|base64,[^\"]*", "", html, flags=re.S)
    assert not re.search(r"\b(nan|inf)\b|\bNone\b", body)
    return " ".join(unescape(re.sub(r"<[^>]+>", " ", body)).split())
