"""Read `--env.randomize`: which fields of a model are scaled, and by how much."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from plugrl_async._base.flags import read_keywords
from plugrl_async.errors import ConfigError

Ranges = dict[str, tuple[float, float]]

OF_THE_WORLD = ("gravity", "density", "viscosity")  # in `model.opt`
# MuJoCo's compiler derives nothing from these that `mj_setConst` cannot derive again. That is not
# so for sizes and positions: collision bounds and inertias would still be those of the old shape.
SAFE_FIELDS = (
    *("body_mass", "body_inertia", "dof_armature", "dof_damping", "dof_frictionloss"),
    *("jnt_stiffness", "geom_friction", "actuator_gear"),
    *("tendon_stiffness", "tendon_damping", "tendon_frictionloss", *OF_THE_WORLD),
)
_NEVER_ZERO = ("body_mass", "body_inertia")


def read_ranges(given: Mapping[str, Any] | Iterable[str]) -> Ranges:
    """From words such as body_mass=0.8:1.2, or a mapping to such texts or to pairs.

    The fields come out sorted, so that their order does not change which values a seed gives.
    """
    ranges = read_keywords(given, "--env.randomize", "body_mass=0.8:1.2")
    return {field: _read_range(field, ranges[field]) for field in sorted(ranges)}


def _read_range(field: str, given: Any) -> tuple[float, float]:
    if field not in SAFE_FIELDS:
        raise ConfigError(
            f"--env.randomize cannot safely change {field!r} in a compiled model. It can scale "
            f"{', '.join(SAFE_FIELDS)}. For another shape, give a model with --env.xml-file."
        )
    try:
        low, high = map(float, given.split(":") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        raise ConfigError(
            f"--env.randomize needs the least and the greatest factor, as in {field}=0.8:1.2, not "
            f"{given!r}."
        ) from None
    if not 0 <= low <= high < math.inf or (not low and field in _NEVER_ZERO):
        least = "above 0" if field in _NEVER_ZERO else "0 or more"
        raise ConfigError(
            f"The factors of {field} must be {least}, with the smaller first, not {low:g}:{high:g}."
        )
    return low, high
