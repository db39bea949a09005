"""Read and write an agent run's episodes, searches, results and video in its store."""

import zlib

import numpy as np
from gymnasium.spaces import Box

from feint.agents.engine.perturbation import Calibration, PerturbationModel
from feint.agents.records import AttackResult, EpisodeResults, SearchCost, Video
from feint.agents.threat_model import THREATS, ActionThreat, ObservationThreat, Threat
from feint.core.arrays import Array
from feint.core.storage import Store

KIND = "agent"
"""The stored run type."""
LEGACY_REPLACEMENT_UNITS = "the steps"
"""The `units` that mark replaced discrete actions in a stored run without the field `replaces_actions`."""
COMPRESSION_LEVEL = 3
"""The zlib level for video frames."""


def get_threat(store: Store) -> Threat:
    settings = store.identity["threat"]
    return THREATS[settings.pop("changes")](**settings)


def put_clean(store: Store, episodes: EpisodeResults, perturbation_model: PerturbationModel) -> None:
    """Store the clean episodes, with the calibration and the units that were derived from them."""
    calibration, threat = perturbation_model.calibration, perturbation_model.threat
    is_discrete = not isinstance(perturbation_model.policy.action_space, Box)
    fields = {
        "outcome": episodes.model_dump(),
        "longest": calibration.max_episode_length,
        "units": perturbation_model.units,
        "replaces_actions": isinstance(threat, ActionThreat) and is_discrete,
    }
    if isinstance(threat, ObservationThreat):
        store.put("scale", {}, {"scale": perturbation_model.scale})
    arrays = {"centre": calibration.observation_mean, "spread": calibration.observation_std}
    store.put("clean", fields, arrays)


def get_calibration(store: Store) -> Calibration | None:
    if (fields := store.get("clean")) is None:
        return None
    arrays = store.get_arrays("clean")
    return Calibration(arrays["centre"], arrays["spread"], fields["longest"])


def put_control(store: Store, eps: float, episodes: EpisodeResults) -> None:
    store.put(f"control/{eps}", episodes.model_dump())


def get_control(store: Store, eps: float) -> EpisodeResults | None:
    fields = store.get(f"control/{eps}")
    return None if fields is None else EpisodeResults(**fields)


def put_search(store: Store, index: int, learned_arrays: dict[str, Array], cost: SearchCost) -> None:
    store.put(f"search/{index}", cost.model_dump(), learned_arrays)


def get_search(store: Store, index: int) -> tuple[dict[str, Array], SearchCost] | None:
    fields = store.get(f"search/{index}")
    return None if fields is None else (store.get_arrays(f"search/{index}"), SearchCost(**fields))


def put_action_trace(store: Store, index: int | str, action_trace: dict[str, Array]) -> None:
    store.put(f"take/{index}", {}, action_trace)


def get_action_trace(store: Store, index: int | str) -> dict[str, Array]:
    """Return the first episode's action trace, which is empty in a run that stored none."""
    return store.get_arrays(f"take/{index}")


def put_video(store: Store, video: Video) -> None:
    shapes = {name: clip.shape for name, clip in video.clips.items()}
    compressed_clips = {
        name: np.frombuffer(zlib.compress(clip.data, COMPRESSION_LEVEL), np.uint8)
        for name, clip in video.clips.items()
    }
    fields = {"budget": store["plan"]["budget"], "shapes": shapes, "stride": video.stride, "note": video.note}
    store.put("clips", fields, compressed_clips)


def get_video(store: Store) -> Video:
    """Return the stored video, or an empty one if it was rendered for another budget."""
    fields, compressed_clips = store.get("clips"), store.get_arrays("clips")
    if fields is None or fields["budget"] != store["plan"]["budget"]:
        return Video()
    clips = {
        name: np.frombuffer(zlib.decompress(compressed_clips[name].data), np.uint8).reshape(shape)
        for name, shape in fields["shapes"].items()
    }
    return Video(clips, fields["stride"], fields["note"])


def put_result(store: Store, index: int, result: AttackResult) -> None:
    store.put(f"result/{index}", result.model_dump())


def get_result(store: Store, index: int) -> AttackResult | None:
    fields = store.get(f"result/{index}")
    return None if fields is None else AttackResult(**fields)
