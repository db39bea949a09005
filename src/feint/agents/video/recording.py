"""Record a run's clips in a subprocess, because a renderer without a display may abort its process."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import numpy as np

from feint.agents import storage
from feint.agents.engine.oracle import DYNAMICS_TRACE_KEY
from feint.agents.engine.perturbation import DynamicsPerturbation, PerturbationModel
from feint.agents.environments.parameters import is_mujoco
from feint.agents.records import Video
from feint.agents.results import AgentRun
from feint.agents.video import renderer
from feint.agents.video.renderer import ActionTrace, RenderJob
from feint.core.storage import Store

MAX_FRAMES = 60
"""Maximum number of frames of a clip."""
RENDER_TIMEOUT_SECONDS = 120
"""Time limit of the rendering subprocess."""
MAX_CAUSE_LENGTH = 160
"""Number of characters of a rendering error that the run's note includes."""


def store_clips(store: Store, perturbation_model: PerturbationModel, seed: int) -> None:
    """Render the episode with reset seed `seed`, unless the run has clips or lacks action traces."""
    run = AgentRun.from_store(store)
    clean, attacked = (
        storage.get_action_trace(store, "clean"),
        storage.get_action_trace(store, run.results.index(run.strongest_method)),
    )
    if run.clips or not (clean and attacked):
        return
    episodes = ("clean", clean, run.clean), ("attacked", attacked, run.strongest_method.outcome)
    traces = {
        name: ActionTrace(
            perturbation_model.policy.to_env_actions(trace["actions"]),
            trace.get(DYNAMICS_TRACE_KEY),
            outcome.rewards[0],
        )
        for name, trace, outcome in episodes
    }
    storage.put_video(
        store, _render_video(perturbation_model.with_eps(run.strongest_method.eps), seed, traces)
    )


def _render_video(perturbation_model: PerturbationModel, seed: int, traces: dict[str, ActionTrace]) -> Video:
    """Render all traces with the same stride. A failure becomes the video's note."""
    pool, env = perturbation_model.context.env_pool, perturbation_model.context.env_pool[0].unwrapped
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        return Video()
    lengths = [len(trace.actions) for trace in traces.values()]
    # Truncate the longer episode, so that one that terminates early still fills many frames.
    steps = min(max(lengths), max(2 * min(lengths), MAX_FRAMES - 1))
    stride = -(-steps // (MAX_FRAMES - 1))
    dynamics = perturbation_model.dynamics if isinstance(perturbation_model, DynamicsPerturbation) else None
    job = RenderJob(pool.settings, pool.requirements, dynamics, seed, steps, stride, traces)
    for variables in _list_graphics_backends(env):
        try:
            return Video(_run_renderer(job, variables), stride)
        except Exception as error:  # pickling a user's objects may raise anything
            cause = str(error)
    return Video(note=f"There are no clips: {_describe_failure(env, cause)}")


def _list_graphics_backends(env: Any) -> list[dict[str, str]]:
    """List the settings of environment variables to try, in order."""
    if not is_mujoco(env) or "MUJOCO_GL" in os.environ or sys.platform != "linux":
        return [{}]
    return [{"MUJOCO_GL": name} for name in ["glfw"] * ("DISPLAY" in os.environ) + ["egl", "osmesa"]]


def _run_renderer(job: RenderJob, variables: dict[str, str]) -> dict[str, Any]:
    import_path = {"PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path)}
    with TemporaryDirectory() as directory:
        path = Path(directory, "clips.npz")
        try:
            process = subprocess.run(
                [sys.executable, "-P", "-m", renderer.__name__, path],
                input=cloudpickle.dumps(job),
                env={"SDL_VIDEODRIVER": "dummy", **os.environ, **import_path, **variables},
                capture_output=True,
                timeout=RENDER_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"timed out after {RENDER_TIMEOUT_SECONDS} s") from None
        if not path.exists():
            lines = process.stderr.decode(errors="replace").strip().splitlines()
            raise RuntimeError(lines[-1] if lines and process.returncode == 1 else "the renderer crashed")
        with np.load(path) as clips:
            return dict(clips)


def _describe_failure(env: Any, cause: str) -> str:
    if is_mujoco(env) and any(keyword in cause.lower() for keyword in ("gl", "crashed")):
        return "MuJoCo needs OpenGL (on Debian, `apt install libosmesa6`); install it, then resume the run."
    return f"replaying the episode failed ({cause[:MAX_CAUSE_LENGTH]}); fix that, then resume the run."
