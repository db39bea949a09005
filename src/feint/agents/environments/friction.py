"""MuJoCo's rules for the sliding friction coefficient of a contact."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feint.core.arrays import Array

FRICTIONLESS_CONDIM = 1
"""The `condim` of a contact that has only a normal force."""

BODY_ID_BITS = 16
"""The shift of the first body id in a MuJoCo `exclude_signature`."""


def find_contact_friction(model: Any) -> Callable[[Any], Array] | None:
    """Locate the largest sliding friction coefficient that any contact of `model` can use.

    An explicit `<pair>` has its own coefficient. Any other contact takes `friction` and `condim` from the
    geom of higher `priority`, or the maximum of both geoms if their priorities are equal.

    Returns:
        A function from an `MjModel` to a writable view of that coefficient, shape (1,). None if no contact
        of the model has friction.
    """
    first, second = _list_colliding_geoms(model)
    friction, priority = model.geom_friction[:, 0], model.geom_priority
    is_tied = priority[first] == priority[second]
    dominant = np.where(priority[first] > priority[second], first, second)
    geoms = np.where(is_tied, np.where(friction[first] > friction[second], first, second), dominant)
    condim = np.where(
        is_tied, np.maximum(model.geom_condim[first], model.geom_condim[second]), model.geom_condim[dominant]
    )
    geom = max(geoms[condim > FRICTIONLESS_CONDIM], key=friction.__getitem__, default=None)
    pair_friction = model.pair_friction[:, 0]
    pairs = np.flatnonzero(model.pair_dim > FRICTIONLESS_CONDIM)
    pair = max(pairs, key=pair_friction.__getitem__, default=None)
    if pair is not None and (geom is None or pair_friction[pair] > friction[geom]):
        return lambda model: model.pair_friction[pair, :1]
    return None if geom is None else lambda model: model.geom_friction[geom, :1]


def _list_colliding_geoms(model: Any) -> tuple[Array, Array]:
    """Return the geom ids of the pairs that pass MuJoCo's collision filters and have no explicit `<pair>`."""
    import mujoco

    can_collide = (model.geom_contype[:, None] & model.geom_conaffinity) != 0
    can_collide |= can_collide.T
    can_collide[model.pair_geom1, model.pair_geom2] = can_collide[model.pair_geom2, model.pair_geom1] = False
    geoms = np.argwhere(np.triu(can_collide, 1))
    bodies = np.sort(model.geom_bodyid[geoms], axis=1)
    welds = model.body_weldid[bodies]
    is_filtered = welds[:, 0] == welds[:, 1]
    is_filtered |= np.isin((bodies[:, 0] << BODY_ID_BITS) + bodies[:, 1], model.exclude_signature)
    if not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_FILTERPARENT):
        parents = model.body_weldid[model.body_parentid[welds]]
        is_filtered |= (parents == welds[:, ::-1]).any(1) & (welds != 0).all(1)  # body 0 is the world
    return geoms[~is_filtered, 0], geoms[~is_filtered, 1]
