"""Replay action traces and render them. As a program, reads a pickled `RenderJob` and writes an `.npz`."""

import math
import pickle
import sys
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from feint.agents.environments.dynamics import Dynamics
from feint.agents.environments.factory import Env, Environment, EnvPool, EnvRequirements
from feint.agents.environments.parameters import is_mujoco
from feint.core.arrays import Array

MAX_FRAME_SIZE = 240
"""Maximum side length of a frame, in pixels."""


class ActionTrace(NamedTuple):
    """The data that replays an episode without its policy."""

    actions: Any
    perturbation: Array | None
    """The perturbation of the dynamics, if any."""
    rewards: list[float]


class RenderJob(NamedTuple):
    """The input of the rendering subprocess."""

    settings: Environment
    requirements: EnvRequirements
    dynamics: Dynamics | None
    seed: int
    steps: int
    """Step at which the traces are truncated."""
    stride: int
    """Steps between frames."""
    traces: dict[str, ActionTrace]


def render_clips(job: RenderJob) -> dict[str, Array]:
    """Return a uint8 clip of shape (frames, height, width, 3) for each trace of `job`."""
    settings = job.settings
    if isinstance(settings.source, str):
        settings = settings.model_copy(update={"kwargs": settings.kwargs | {"render_mode": "rgb_array"}})
    with closing(EnvPool(settings, job.requirements)) as pool:
        env = pool[0]
        env.unwrapped.render_mode = "rgb_array"  # a user's function may not take the mode
        if is_mujoco(env.unwrapped):
            _configure_mujoco_renderer(env.unwrapped)
        return {name: _render_trace(env, job, trace) for name, trace in job.traces.items()}


def _configure_mujoco_renderer(env: Any) -> None:
    """Select the tracking camera, and disable shadows and reflections, which dominate CPU rendering."""
    renderer, model = env.mujoco_renderer, env.model
    if renderer.camera_id == -1:
        renderer.camera_id = next(
            (index for index in range(model.ncam) if model.camera(index).name == "track"), -1
        )
    scale = min(MAX_FRAME_SIZE / max(renderer.width, renderer.height), 1)
    renderer.width, renderer.height = round(scale * renderer.width), round(scale * renderer.height)
    model.vis.quality.offsamples = model.light_castshadow[:] = model.mat_reflectance[:] = 0


def _render_trace(env: Env, job: RenderJob, trace: ActionTrace) -> Array:
    with ExitStack() as cleanup:
        if job.dynamics and trace.perturbation is not None:
            cleanup.enter_context(job.dynamics.clip_and_apply_perturbation(env, trace.perturbation))
        env.reset(seed=job.seed)
        frames, episode_return, actions = [_render_frame(env)], 0.0, trace.actions[: job.steps]
        for step, action in enumerate(actions, 1):
            episode_return += float(env.step(action)[1])
            if step % job.stride == 0 or step == len(actions):
                frames.append(_render_frame(env))
    if not math.isclose(episode_return, sum(trace.rewards[: job.steps]), rel_tol=1e-3, abs_tol=1e-6):
        raise RuntimeError("the same seed and actions produced a different return")
    return np.stack(frames)


def _render_frame(env: Any) -> Array:
    image = Image.fromarray(env.unwrapped.render()).convert("RGB")
    image.thumbnail((MAX_FRAME_SIZE, MAX_FRAME_SIZE), Image.Resampling.BOX)
    return np.asarray(image)


if __name__ == "__main__":
    np.savez(sys.argv[1], **render_clips(pickle.load(sys.stdin.buffer)))  # type: ignore[arg-type]
