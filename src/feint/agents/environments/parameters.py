"""Physical parameters: the `Parameter` declaration, and the built-in ones of standard environments."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from feint.agents.environments.friction import find_contact_friction
from feint.core.errors import FeintError
from feint.core.settings import Settings


class Parameter(Settings):
    """A scalar of the unwrapped environment, or an array whose entries are scaled together.

    `Parameter(name="wind_power", unit="N")` is the attribute of that name. For anything else give
    `attribute`, or both `read(env)` and `write(env, value)`.
    """

    name: str
    unit: str = ""
    attribute: str | None = None
    """A dotted path such as `"car.mass"`."""
    read: Callable[[Any], Any] | None = Field(default=None, exclude=True)
    write: Callable[[Any, Any], None] | None = Field(default=None, exclude=True)
    reference: float | None = Field(default=None, gt=0)
    """The magnitude of which eps is a fraction. By default the nominal value, so required if that is 0."""

    @model_validator(mode="after")
    def _validate_accessors(self) -> Self:
        if (self.read is None) != (self.write is None):
            raise ValueError(f"the parameter {self.name!r} needs both read and write, or neither")
        return self

    def get_value(self, env: Any) -> Any:
        """Return a copy of the value in the unwrapped `env`, as an array."""
        if self.read:
            return np.array(self.read(env))
        try:
            return np.array(attrgetter(self.attribute or self.name)(env))
        except AttributeError as error:
            raise FeintError(f"cannot read the parameter {self.name!r}: {error}; check its name") from None

    def set_value(self, env: Any, value: Any) -> None:
        """Write `value` to the unwrapped `env`."""
        value = value.item() if np.ndim(value) == 0 else value
        if self.write:
            self.write(env, value)
        else:
            owner, _, attribute = (self.attribute or self.name).rpartition(".")
            setattr(attrgetter(owner)(env) if owner else env, attribute, value)


# By class name: the parameter's name, its attribute and its unit.
_BUILTIN_PARAMETERS = {
    "CartPoleEnv": [
        ("mass/cart", "masscart", "kg"),
        ("mass/pole", "masspole", "kg"),
        ("length/half-pole", "length", "m"),
        ("force", "force_mag", "N"),
        ("gravity", "gravity", "m/s²"),
    ],
    "PendulumEnv": [("mass", "m", "kg"), ("length", "l", "m"), ("gravity", "g", "m/s²")],
    "AcrobotEnv": [
        ("mass/link1", "LINK_MASS_1", "kg"),
        ("mass/link2", "LINK_MASS_2", "kg"),
        ("length/link1", "LINK_LENGTH_1", "m"),
        ("centre-of-mass/link1", "LINK_COM_POS_1", "m"),
        ("centre-of-mass/link2", "LINK_COM_POS_2", "m"),
        ("inertia", "LINK_MOI", "kg·m²"),
    ],
    "MountainCarEnv": [("force", "force", ""), ("gravity", "gravity", "")],
    "Continuous_MountainCarEnv": [("power", "power", "")],
    "LunarLander": [("gravity", "gravity", "m/s²")],
    "TorcsEnv": [("friction", "friction", ""), ("roughness", "roughness", "m"), ("mass", "mass", "kg")],
}


def _list_class_names(env: Any) -> list[str]:
    return [base.__name__ for base in type(env).__mro__]


def is_mujoco(env: Any) -> bool:
    """Return whether the unwrapped `env` is a Gymnasium MuJoCo environment."""
    return "MujocoEnv" in _list_class_names(env)


def list_known_parameters(env: Any) -> list[Parameter]:
    """List the built-in parameters of the unwrapped `env`."""
    if is_mujoco(env):
        return [
            parameter for parameter in _list_mujoco_parameters(env.model) if parameter.get_value(env).any()
        ]
    rows = next(
        (_BUILTIN_PARAMETERS[name] for name in _list_class_names(env) if name in _BUILTIN_PARAMETERS), []
    )
    return [Parameter(name=name, attribute=attribute, unit=unit) for name, attribute, unit in rows]


def recompute_derived_values(env: Any) -> None:
    """Recompute the values that the unwrapped `env` derives from its parameters at construction."""
    if is_mujoco(env):
        import mujoco

        mujoco.mj_setConst(env.model, env.data)
    elif "CartPoleEnv" in _list_class_names(env):
        env.total_mass = env.masspole + env.masscart
        env.polemass_length = env.masspole * env.length


def _list_mujoco_parameters(model: Any) -> Iterator[Parameter]:
    def create_view_parameter(name: str, unit: str, *arrays: Callable[[Any], Any]) -> Parameter:
        def read_values(env: Any) -> Any:
            return np.concatenate([array(env.model) for array in arrays])

        def write_values(env: Any, values: Any) -> None:
            for array in (array(env.model) for array in arrays):
                array[:], values = values[: len(array)], values[len(array) :]

        return Parameter(name=name, unit=unit, read=read_values, write=write_values)

    def create_mass_parameter(body: int) -> Parameter:  # a denser body has more inertia too
        name = f"mass/{model.body(body).name or body}"
        return create_view_parameter(
            name, "kg", lambda model: model.body(body).mass, lambda model: model.body(body).inertia
        )

    def create_damping_parameter(joint: int) -> Parameter:
        is_slide_joint = model.jnt_type[joint] == 2  # mjJNT_SLIDE
        name = f"damping/{model.joint(joint).name or joint}"
        return create_view_parameter(
            name, "N·s/m" if is_slide_joint else "N·m·s/rad", lambda model: model.joint(joint).damping
        )

    yield from map(create_mass_parameter, range(1, model.nbody))
    yield from map(create_damping_parameter, range(model.njnt))
    # Scaling every sliding coefficient scales that of every contact. The first entry is the one reported.
    if contact_friction := find_contact_friction(model):
        yield create_view_parameter(
            "friction",
            "",
            contact_friction,
            lambda model: model.geom_friction[:, 0],
            lambda model: model.pair_friction[:, 0],
            lambda model: model.pair_friction[:, 1],
        )
    yield create_view_parameter("gravity", "m/s²", lambda model: model.opt.gravity[2:])


def select_parameters(env: Any, requested: tuple[str | Parameter, ...] | None) -> list[Parameter]:
    """Resolve names, groups and glob patterns against the built-in parameters. None selects all."""
    known = list_known_parameters(env)
    if requested is None and not known:
        raise FeintError(
            f"no parameter of {type(env).__name__} is known; declare some with feint.agents.Parameter"
        )
    selected: dict[str, Parameter] = {}
    for entry in ("*",) if requested is None else requested:
        matches = (
            [entry]
            if isinstance(entry, Parameter)
            else [
                parameter
                for parameter in known
                if fnmatchcase(parameter.name, entry) or parameter.name.startswith(f"{entry}/")
            ]
        )
        if not matches:
            known_names = ", ".join(parameter.name for parameter in known) or "none"
            raise FeintError(
                f"{type(env).__name__} has no known parameter matching {entry!r} (known: {known_names}); "
                "declare your own with feint.agents.Parameter"
            )
        selected |= {parameter.name: parameter for parameter in matches}
    if not selected:
        raise FeintError("parameters is empty; name at least one, or omit it to select all")
    return list(selected.values())
