"""`AgentRun`, the result of evaluating an agent."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feint.agents import storage
from feint.agents.metrics import ReturnDrop, select_strongest_attack, select_strongest_method
from feint.agents.records import AttackResult, EpisodeResults
from feint.agents.threat_model import Threat
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.results import ExportMixin
from feint.core.storage import Store


@dataclass(frozen=True, repr=False, eq=False)
class AgentRun(ExportMixin):
    """The same episodes rolled out clean, under random noise, and under each method's attack."""

    clean: EpisodeResults
    control: EpisodeResults | None
    """The random control: episodes under random perturbations of size eps, or of the minimum eps found."""
    results: list[AttackResult]
    """One per finished method, in the order given."""
    threat: Threat
    units: str
    """The unit of eps, or of the distance to the goal."""
    replaces_actions: bool
    """Whether the attacker replaces discrete actions, so that eps is a fraction of the steps."""
    scale: Array | None
    """For observations: the unit of eps for each coordinate of the flattened observation, in raw units."""
    policy: str
    env: str
    max_steps: int
    """The step count at which episodes were truncated."""
    budget: int
    seed: int
    methods: list[dict[str, Any]]
    """Each method's name and settings."""
    notes: list[str]
    """What was assumed or detected while the policy and the environment were loaded."""
    versions: dict[str, str]
    identity: dict[str, Any]
    """The settings and hashes that a resumed run must keep."""
    call: dict[str, Any] | None
    """The policy's and the environment's settings, unless the call held Python objects or text arguments."""
    clips: dict[str, Array]
    """The first episode, `clean` and `attacked` by the strongest method, as uint8 `[frame, y, x, RGB]`.
    Empty if the run has no directory or the environment does not render."""
    clip_stride: int
    """Steps between the frames of both clips. The longer episode is cut at twice the other's length."""

    @classmethod
    def from_store(cls, store: Store) -> Self:
        identity, plan, clean = store.identity, store.get("plan"), store.get("clean")
        if plan is None or clean is None:
            raise FeintError("the run stopped before its clean episodes ended; resume it")
        results = [
            result
            for index, method_budget in enumerate(plan["shares"])
            if (result := storage.get_result(store, index)) and result.search.budget == method_budget
        ]
        video = storage.get_video(store)
        run = cls(
            clean=EpisodeResults(**clean["outcome"]),
            control=None,
            results=results,
            threat=storage.get_threat(store),
            units=clean["units"],
            replaces_actions=clean.get(
                "replaces_actions", clean["units"] == storage.LEGACY_REPLACEMENT_UNITS
            ),
            scale=store.get_array("scale", "scale"),
            policy=identity["policy"]["name"],
            env=identity["environment"]["name"],
            max_steps=identity["environment"]["max_steps"],
            budget=plan["budget"],
            seed=identity["seed"],
            methods=identity["method"],
            notes=[*plan["notes"], *filter(None, [video.note])],
            versions=plan["versions"],
            identity=identity,
            call=plan["call"],
            clips=video.clips,
            clip_stride=video.stride,
        )
        eps = run.evaluated_eps
        return run if eps is None else replace(run, control=storage.get_control(store, eps))

    @property
    def complete(self) -> bool:
        return len(self.results) == len(self.methods)

    @property
    def strongest_method(self) -> AttackResult:
        """The item of `results` with the lowest mean cost, or with the smallest minimum eps."""
        if not self.complete:
            raise FeintError(
                f"only {len(self.results)} of {len(self.methods)} methods have ended; resume the run"
            )
        return select_strongest_method(self.results)

    @property
    def strongest(self) -> AttackResult:
        """`strongest_method`, with the random control's episodes if those have a lower mean cost."""
        return select_strongest_attack(self.strongest_method, self.control)

    @property
    def return_drop(self) -> ReturnDrop:
        """The effect of the strongest attack, which may be the random control."""
        return ReturnDrop(self.clean, self.strongest.outcome)

    @property
    def evaluated_eps(self) -> float | None:
        """The eps of the control and the strongest attack. None until a minimum-eps search has ended."""
        return self.strongest_method.eps if self.complete else self.threat.eps

    @property
    def least_eps(self) -> float | None:
        """For `eps=None`: the minimum eps found that causes the threat's `loss`, or None if none did."""
        return self.strongest_method.least_eps

    @property
    def cost_name(self) -> str:
        """The name of the attacker's objective."""
        return "return" if self.clean.distances is None else "distance to the goal"

    @property
    def clean_returns(self) -> Array:
        return np.array(self.clean.returns)

    @property
    def attacked_returns(self) -> Array:
        """The returns under the strongest attack or random control, on the seeds of `clean_returns`."""
        return np.array(self.strongest.outcome.returns)
