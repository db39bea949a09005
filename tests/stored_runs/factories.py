"""The calls behind the stored runs. Run this module with a directory to store them in the current format."""

import sys
from pathlib import Path

import numpy as np

import feint
from feint.agents import Environment

WEIGHTS = np.sin(np.arange(48.0) ** 2).reshape(16, 3)
IMAGES = (np.arange(6 * 16) ** 2 % 97 + 80).astype(np.uint8).reshape(6, 4, 4)


# The names `model` and `policy` are part of the stored runs.
def model(batch):
    return np.einsum("nd,dk->nk", batch.reshape(len(batch), -1) / 255 - 0.5, WEIGHTS)


def policy(observations):
    tilt = observations[:, 2] + 0.3 * observations[:, 3]
    return np.stack([-tilt, tilt], axis=1)


def create_classifier_run(out, budget=20):
    labels = model(IMAGES).argmax(axis=1)
    return feint.evaluate(model, IMAGES, labels, feint.Threat(eps=8 / 255), budget=budget, out=out)


def create_agent_run(out, budget=300):
    env, threat = Environment("CartPole-v1", max_steps=30), feint.ObservationThreat(eps=0.2, scale=1)
    return feint.evaluate_agent(policy, env, threat, budget=budget, episodes=2, out=out)


def create_sweep(out, budget=20):
    return feint.sweep(model, IMAGES, None, feint.Threat(), eps=[2 / 255, 8 / 255], budget=budget, out=out)


RUN_FACTORIES = {"classifier": create_classifier_run, "agent": create_agent_run, "sweep": create_sweep}

if __name__ == "__main__":
    for name, create_run in RUN_FACTORIES.items():
        create_run(Path(sys.argv[1], name))
