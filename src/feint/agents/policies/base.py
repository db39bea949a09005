"""The policy interface: flat observations and recurrent state in, validated actions and scores out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from gymnasium import Space, spaces

from feint.agents.environments.atari import is_frame_stack_shape
from feint.agents.environments.factory import Env, EnvRequirements
from feint.agents.policies.action_masks import MaskSource, find_mask_parts, find_mask_source
from feint.agents.policies.discrete_actions import DiscreteActions
from feint.agents.policies.outputs import OutputDecoder, PolicyOutput
from feint.agents.spaces import ObservationLayout
from feint.core.arrays import Array
from feint.core.errors import FeintError, import_extra

if TYPE_CHECKING:
    from feint.agents.policies.white_box import WhiteBoxPolicy

RecurrentState = tuple[Array, ...]
"""A recurrent policy's state, with one row per episode in each array. Empty for other policies.

If the environment masks actions, a boolean array of each episode's mask follows the state.
It thus accompanies each observation through probes and replay buffers, and no attack can change it.
"""

MAX_BATCH_BYTES = 1 << 20
"""Larger batches of observations are split before they are passed to a network."""
MIN_BATCH_LIMIT = 8
"""Batches up to this size are never split."""
PROBABILITY_SUM_TOLERANCE = 1e-5
"""Nonnegative scores whose sum is this close to 1 are probabilities."""
MIN_ACTION_RANGE = 1e-12
"""Lower bound on the width of an action coordinate, which attacks divide by."""


class Network(Protocol):
    """Maps a batch of observations and extra inputs (recurrent state, or a critic's actions) to arrays."""

    def __call__(self, observations: Any, *extra_inputs: Array) -> tuple[Array, ...]:
        """Return the output, then the next recurrent state if there is one."""

    def has_tanh_output(self, observations: Any, *extra_inputs: Array) -> bool:
        """Whether the last operation on these inputs is known to be tanh."""

    def as_torch(self) -> Callable[..., Any]:
        """The output as a differentiable function of tensors. Raises `FeintError` if there is none."""


@dataclass(frozen=True)
class LoadedPolicy:
    """A policy's networks and metadata, before it is bound to an environment."""

    name: str
    network: Network
    requirements: EnvRequirements = field(default_factory=EnvRequirements)
    initial_state: RecurrentState = ()
    """The state at the start of an episode, as a batch of one."""
    critic: Network | None = None
    value: Network | None = None
    observation_std: Any = None
    """The standard deviations by which the agent normalizes observations: an array, or one per key."""
    action_space: Space[Any] | None = None
    notes: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    """The packages that run it."""
    is_maskable: bool | None = None
    """Whether it was trained with action masks, if its format records that."""
    takes_mask: bool = False
    """Whether the network takes the action mask as its last input."""
    has_joint_scores: bool = False
    """Whether it scores each combination of several discrete dimensions, rather than each one's values."""
    action_masks: bool | None = None
    """As in `Agent`."""
    rescale_actions: bool | None = None
    """As in `Agent`."""

    @property
    def expects_mask(self) -> bool:
        """Whether the agent is known to use action masks."""
        return bool(self.action_masks or self.is_maskable or self.takes_mask)


class Policy:
    """A loaded policy bound to an environment's spaces. It is deterministic and stateless.

    Args:
        loaded: The networks.
        layout: The environment's observation layout.
        action_space: The environment's action space.
        example: One flat observation, shape (1, layout.size), on which the networks are validated.
    """

    def __init__(
        self, loaded: LoadedPolicy, layout: ObservationLayout, action_space: Space[Any], example: Array
    ) -> None:
        if not isinstance(
            action_space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        ):
            raise FeintError(
                f"actions of {action_space} are not supported; "
                "use a Box, Discrete, MultiDiscrete or MultiBinary space"
            )
        self.loaded, self.layout, self.action_space = loaded, layout, action_space
        self.example_observation = example
        self.is_discrete = not isinstance(action_space, spaces.Box)
        self._action_shape = (-1, *(action_space.shape or ()))
        self.action_size = _get_action_size(action_space)
        """The number of discrete actions, or of an action's coordinates."""
        self._max_batch_size = max(MIN_BATCH_LIMIT, MAX_BATCH_BYTES // example.nbytes)
        self._decoder = OutputDecoder(
            self.action_size,
            DiscreteActions(action_space) if self.is_discrete else None,
            len(loaded.initial_state),
            loaded.takes_mask,
            loaded.has_joint_scores,
        )
        self._validate_spaces()
        self.notes = list(loaded.notes)
        self.mask_parts = (
            find_mask_parts(
                layout, example, self._decoder.discrete.logit_count, expects_mask=loaded.expects_mask
            )
            if self.is_discrete
            else []
        )
        """The parts of the observation that are action masks."""
        self.mask_source: MaskSource | None = None
        self._detect_output_type(example)
        self._configure_rescaling(example)
        self._validate_value_networks(example[[0, 0]])

    @property
    def gives_scores(self) -> bool:
        """Whether the network returns a score per discrete action."""
        return self._decoder.has_scores

    def _validate_spaces(self) -> None:
        if not self.loaded.requirements.is_satisfied_by(self.layout):
            shapes = self.loaded.requirements.shapes
            missing_wrappers = (
                "AtariPreprocessing and FrameStackObservation, which an Atari id gets with the atari option"
                if is_frame_stack_shape(shapes)
                else "the wrappers that it was trained with, such as a time feature or a frame stack"
            )
            raise FeintError(
                f"the policy takes observations of shape {shapes}, but the environment gives "
                f"{self.layout.shapes}; check the environment, or add {missing_wrappers}"
            )
        training_space = self.loaded.action_space
        if training_space and (_get_action_size(training_space), training_space.shape) != (
            self.action_size,
            self.action_space.shape,
        ):
            raise FeintError(
                f"the policy acts in {training_space}, but the environment takes {self.action_space}; "
                "give the environment that it was trained in"
            )

    def _detect_output_type(self, example: Array) -> None:
        """Infer what the output means from a batch of two, which also exposes an unbatched function."""
        try:
            recurrent_state = self.select_inputs(self.create_initial_state(2), 2)
            output = np.asarray(
                self.loaded.network(self.layout.unflatten(example[[0, 0]]), *recurrent_state)[0]
            )
        except FeintError:
            raise
        except Exception as error:
            raise FeintError(
                f"the policy failed on a batch of 2 observations of shape {self.layout.shapes} "
                f"({type(error).__name__}: {error}); check that it takes batches, and that the environment "
                "has the wrappers that it was trained with (for Atari, the atari option)"
            ) from error
        sizes = (self.action_size, 2 * self.action_size)
        if self.is_discrete:
            score_count = (
                self.action_size if self.loaded.has_joint_scores else self._decoder.discrete.logit_count
            )
            sizes = (len(self._decoder.discrete.sizes), score_count)
        if output.shape[:1] != (2,) or output[0].size not in sizes or output.dtype.kind not in "biuf":
            expected = (
                f"an action or {sizes[1]} scores" if self.is_discrete else f"{self.action_size} numbers"
            )
            raise FeintError(
                f"the policy returned {output.dtype} of shape {output.shape} for 2 observations, but "
                f"{self.action_space} needs {expected} for each; check the policy and the environment"
            )
        self._decoder.has_log_std = not self.is_discrete and output[0].size > self.action_size
        if self._decoder.has_log_std:
            self.notes.append(
                f"The policy returns {2 * self.action_size} values for {self.action_size} action dimensions. "
                "They are read as means and then log standard deviations, and the means are executed."
            )
        self._decoder.has_scores = self.is_discrete and output[0].size != sizes[0]
        self._decoder.has_probabilities = bool(
            self.gives_scores
            and (output >= 0).all()
            and abs(output[0].sum() / sizes[0] - 1) < PROBABILITY_SUM_TOLERANCE
        )

    def _configure_rescaling(self, example: Array) -> None:
        """Map tanh outputs to the action space, as the library that trained the network would."""
        space, requested = self.action_space, self.loaded.rescale_actions
        if not (isinstance(space, spaces.Box) and space.is_bounded()):
            if requested:
                raise FeintError(f"rescale_actions needs a bounded Box, not {space}; omit it")
            return
        if requested is False or ((space.low == -1).all() and (space.high == 1).all()):
            return
        inputs = self.layout.unflatten(example[[0, 0]]), *self.select_inputs(self.create_initial_state(2), 2)
        if not (requested or self.loaded.network.has_tanh_output(*inputs)):
            return
        self._decoder.output_range = self.action_range
        if not requested:
            self.notes.append(
                "The network ends in tanh, so its actions are rescaled from [-1, 1] to the action space. "
                "If it was trained without that, turn the rescale_actions option off."
            )

    def bind_masks(self, env: Env, info: dict[str, Any]) -> None:
        """Find the action masks of `env`, whose reset returned `info`, and decide if the agent uses them."""
        loaded = self.loaded
        if loaded.action_masks is False:
            return
        if self.is_discrete:
            self.mask_source = find_mask_source(
                env,
                info,
                self.mask_parts,
                self._decoder.discrete.logit_count,
                expects_mask=loaded.expects_mask,
            )
        if self.mask_source is None:
            if loaded.expects_mask:
                raise FeintError(
                    "the agent uses action masks, but the environment has no action_masks() method and no "
                    "action_mask in its observation or info; add one, for instance with sb3-contrib's "
                    "ActionMasker, or turn the action_masks option off"
                )
            return
        # Standard environments such as Taxi put a mask in `info`, which most agents never read.
        is_implied = self.mask_source.kind != "info" if loaded.is_maskable is None else loaded.is_maskable
        self._decoder.applies_mask = self.gives_scores and bool(
            loaded.action_masks or loaded.takes_mask or is_implied
        )
        restricted = (
            "The agent and all attacks" if self._decoder.applies_mask or loaded.takes_mask else "Attacks"
        )
        self.notes.append(
            f"{restricted} choose only actions that {self.mask_source} allows; "
            "the action_masks option overrides that."
        )

    def read_mask(self, env: Env, observation: Any, info: dict[str, Any]) -> Array | None:
        """Return the legal actions in the current state of `env`, or None if it has no masks."""
        if self.mask_source is None:
            return None
        return self.mask_source.read_mask(env, observation, info)

    def append_masks(self, recurrent_state: RecurrentState, masks: Iterable[Any]) -> RecurrentState:
        """Add one result of `read_mask` per episode to the recurrent state."""
        return recurrent_state if self.mask_source is None else (*recurrent_state, np.stack(list(masks)))

    def select_inputs(self, recurrent_state: RecurrentState, batch_size: int) -> RecurrentState:
        """Return the arrays that the network takes after a batch of observations."""
        return self._decoder.select_inputs(recurrent_state, batch_size)

    def list_legal_actions(self, mask: Array) -> Array:
        """Return the indices of the joint actions that one result of `read_mask` allows."""
        return np.flatnonzero(self._decoder.discrete.join_masks(mask[None]))

    def _validate_value_networks(self, rows: Array) -> None:
        if self.is_discrete and self.loaded.critic is not None:
            raise FeintError(
                "a critic is for continuous actions; have the policy return its Q-values instead"
            )
        for name, network in (("critic", self.loaded.critic), ("value function", self.loaded.value)):
            if network is None:
                continue
            actions = [self(rows, self.create_initial_state(2)).actions] if name == "critic" else []
            try:
                values = np.asarray(network(self.layout.unflatten(rows), *actions)[0])
            except Exception as error:
                raise FeintError(
                    f"the {name} failed on 2 observations of shape {self.layout.shapes} "
                    f"({type(error).__name__}: {' '.join(str(error).split())}); give this agent's own {name}"
                ) from error
            if values.shape[:1] != (2,) or (values.size > 2 and not actions):
                raise FeintError(
                    f"the {name} returned shape {values.shape} for 2 rows; return one value for each"
                )

    @cached_property
    def white_box(self) -> "WhiteBoxPolicy":
        """Gradients by backpropagation. Raises `FeintError` if the network is not differentiable."""
        import_extra("torch", extra="torch", needed_for="a white-box method")
        from feint.agents.policies.white_box import WhiteBoxPolicy

        def get_value_network() -> Callable[..., Any]:
            assert self.loaded.value is not None
            return self.loaded.value.as_torch()

        white_box = WhiteBoxPolicy(
            self.layout, self._decoder, self.loaded.network.as_torch(), get_value_network
        )
        example, state = self.example_observation, self.create_initial_state(1)
        output = self(example, state)
        white_box.validate_output(example, state, output.scores if self.is_discrete else output.actions)
        return white_box

    def replace_networks(self, loaded: LoadedPolicy) -> None:
        """Use a reloaded version of the same policy, for queries and for gradients."""
        self.loaded = loaded
        vars(self).pop("white_box", None)  # the cached property holds the previous network

    @cached_property
    def action_range(self) -> tuple[Array, Array]:
        """The center and half-width of each continuous action coordinate. Infinite bounds count as ±1."""
        space = ObservationLayout(self.action_space)
        low, high = np.nan_to_num(space.low, neginf=-1), np.nan_to_num(space.high, posinf=1)
        return (low + high) / 2, np.maximum(high - low, MIN_ACTION_RANGE) / 2

    def create_initial_state(self, episode_count: int) -> RecurrentState:
        """Return the recurrent state at the start of `episode_count` episodes."""
        return select_rows(self.loaded.initial_state, np.zeros(episode_count, int))

    def __call__(self, observations: Array, recurrent_state: RecurrentState = ()) -> PolicyOutput:
        """Run the policy on flat `observations` of shape (batch, layout.size)."""
        inputs = self._decoder.select_inputs(recurrent_state, len(observations))
        output, next_state = self._run_network(self.loaded.network, observations, inputs)
        return self._decoder.decode_output(output, recurrent_state, next_state)

    def compute_q_values(self, observations: Array, actions: Array) -> Array:
        """Return the critic's Q-value for each row of `observations` and `actions`, shape (batch,)."""
        assert self.loaded.critic is not None
        return self._run_network(self.loaded.critic, observations, (actions,))[0][:, 0]

    def to_env_actions(self, actions: Array) -> Any:
        """Convert `PolicyOutput.actions` to a sequence of arguments for `env.step`."""
        if self.is_discrete:
            return self._decoder.discrete.decode_actions(actions)
        return actions.reshape(self._action_shape)

    def from_env_action(self, action: Any) -> Array:
        """Invert `to_env_actions` for one action, and return it as a batch of one."""
        batch = np.reshape(action, (1, -1))
        return self._decoder.discrete.encode_actions(batch) if self.is_discrete else batch

    def _run_network(
        self, network: Network, observations: Array, extra_inputs: RecurrentState
    ) -> tuple[Array, RecurrentState]:
        batch_size = len(observations)
        if batch_size > self._max_batch_size:
            chunks = [
                slice(start, start + self._max_batch_size)
                for start in range(0, batch_size, self._max_batch_size)
            ]
            chunk_results = [
                self._run_network(network, observations[chunk], select_rows(extra_inputs, chunk))
                for chunk in chunks
            ]
            output, *recurrent_state = map(
                np.concatenate, zip(*((first, *rest) for first, rest in chunk_results), strict=True)
            )
            return output, tuple(recurrent_state)
        results = network(self.layout.unflatten(observations), *extra_inputs)
        output = results[0]
        if 0 in np.isfinite(output).tobytes():  # several times faster than `all` on small arrays
            self._check_infinite_output(output)
        return output if output.ndim == 2 else output.reshape(batch_size, -1), results[1:]

    def _check_infinite_output(self, output: Array) -> None:
        """Accept scores of minus infinity, which mask actions, and reject any other non-finite output."""
        if not (self.gives_scores and np.isfinite(output.max(-1)).all()):
            raise FeintError(
                "the policy returned NaN or infinity, so no result can be reported; "
                "check its weights, its normalization and its input observations"
            )


def select_rows(arrays: tuple[Array, ...], rows: Any) -> tuple[Array, ...]:
    """Index the first axis of each array with `rows`."""
    return tuple(array[rows] for array in arrays)


def _get_action_size(space: Space[Any]) -> int:
    return int(np.prod(space.shape)) if isinstance(space, spaces.Box) else DiscreteActions(space).count
