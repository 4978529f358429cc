"""The form of an agent's rows. There is one for ordinary envs, and one for each policy of a game.

Only rows of one format are joined into a batch.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from plugrl_async._base.spaces import Misfit, to_numpy
from plugrl_async.server.actions import Actions
from plugrl_async.server.info_keys import InfoColumns
from plugrl_async.server.structure import Structure
from plugrl_async.transitions.columns import Flat, leaves_in, nested_like

_EXTRAS = ("extras",)  # the start of their paths, in an answer


class RowFormat:
    def __init__(
        self, policy: str | None, structure: Structure, actions: Actions, infos: InfoColumns
    ) -> None:
        self.policy, self.structure, self.actions, self.infos = policy, structure, actions, infos
        self.has_had_rows = False
        self._extras: Any = None  # as `act` first gave them
        self._extra_shapes: dict[Any, Any] = {}

    def split(self, answer: Any) -> tuple[Any, Mapping[str, Any]]:
        """What `act` has returned, as its actions and its extras."""
        if not (type(answer) is tuple and len(answer) == 2 and isinstance(answer[1], Mapping)):
            return answer, {}
        space = self.actions.space
        last = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
        is_action = isinstance(last, spaces.Dict) and answer[1].keys() == last.spaces.keys()
        return (answer, {}) if is_action else answer

    def read_extras(self, extras: Mapping[str, Any], rows: int) -> Flat:
        flat = {path: np.array(to_numpy(value)) for path, value in leaves_in(extras, _EXTRAS)}
        for path, array in flat.items():
            if array.shape[:1] != (rows,):
                raise Misfit(
                    f"The extra {list(path[1:])} has shape {array.shape}, not {rows} rows."
                )
        shapes = {path[1:]: array.shape[1:] for path, array in flat.items()}
        if self._extras is None:
            self._extras, self._extra_shapes = nested_like(extras, _EXTRAS, flat), shapes
        if shapes != self._extra_shapes:
            raise Misfit(
                f"The extras have the rows {shapes}, but had {self._extra_shapes} at first."
            )
        return flat

    def extras_in(self, flat: Flat) -> dict[str, Any]:
        return nested_like(self._extras, _EXTRAS, flat)
