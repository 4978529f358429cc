"""Notice a call that moves an env to another state, so that its last observation no longer holds.

Most calls only read, or change a setting such as a curriculum's level, and those must stay possible
between two steps. A call counts as a move if it changes an attribute that `reset` or `step`
assigns. A native simulator's state cannot be seen, so there the call's name decides.
"""

import re
from contextlib import suppress
from functools import cache
from typing import Any

from plugrl_async._base import pickling
from plugrl_async.envs.layers import layers_of
from plugrl_async.vector.workers.code_uses import uses_from

_MOVING = re.compile(
    r"(?i)_?((set|load|restore)_?(\w+_)?(state|snapshot)(_\w+)?|restore|reset_model)"
)


def is_named_as_a_move(name: str) -> bool:
    return bool(_MOVING.fullmatch(name))


def episode_state(env: Any) -> list[bytes]:
    """What of it can be pickled."""
    state = []
    for layer in layers_of(env):
        attributes = getattr(layer, "__dict__", {})
        for name in _assigned_in_episodes(type(layer)):  # type: ignore[arg-type]
            with suppress(Exception):
                state.append(pickling.by_value(attributes.get(name)))
    return state


@cache
def _assigned_in_episodes(kind: type) -> list[str]:
    assigned = {x for uses in uses_from(kind, ("reset", "step"), ("render",)) for x in uses.assigns}
    names = {x.attributes[0] for x in assigned if x.root == "self" and x.attributes}
    return sorted(name for name in names if "np_random" not in name and name != "env")
