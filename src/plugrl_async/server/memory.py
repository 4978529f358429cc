"""Remember one connection's envs for a policy and a hook: to reuse, and to pair transitions."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugrl_async.protocol.messages import Feedback, Infer
from plugrl_async.protocol.turns import Turns
from plugrl_async.server.actions import Actions
from plugrl_async.server.columns import Columns, Flat, rows_of, with_reused


@dataclass(frozen=True)
class Transitions:
    """Real, completed transitions, at most one per env, in each env's order.

    One that does not end its episode arrives one feedback late: if the env or the connection is
    lost next, it is that transition which gets `truncated`.
    """

    connection: int
    env_ids: np.ndarray
    obs: dict[str, Any]
    actions: Any  # [horizon, rows, ...]
    steps: np.ndarray  # how many of the chunk's actions ran; 0 if the client did not say
    rewards: np.ndarray
    next_obs: dict[str, Any]
    terminated: np.ndarray
    truncated: np.ndarray


def _nest(flat: Flat, tag: str) -> dict[str, Any]:
    obs = {
        group: {key[2]: array for key, array in flat.items() if key[:2] == (tag, group)}
        for group in ("images", "states")
    }
    return {**obs, "text": flat[tag, "text", ""]}


class EnvMemory:
    """It keeps the keys of the connection's first observation. Only the policy sees later ones."""

    def __init__(self, connection: int, pairing: bool, turns: Turns, actions: Actions) -> None:
        self._actions = actions
        self._connection, self._pairing, self._turns = connection, pairing, turns
        self._seen = Columns()  # the last feedback's observation
        self._asked = Columns()  # the observation and action that await feedback
        self._held = Columns()  # the last transition, until its episode is known to go on
        self._holding: set[int] = set()

    def _flatten(self, obs: dict[str, Any], tag: str) -> Flat:
        return {
            (tag, group, name): obs[group] if group == "text" else obs[group][name]
            for group, name in (self._turns.form if len(obs["text"]) else ())
        }

    def observation(self, infer: Infer, slots: np.ndarray) -> dict[str, Any]:
        """All the rows of an infer, reused ones included, in arrays that the policy may change."""
        flat = with_reused(self._seen, slots, infer.reuse, self._flatten(infer.obs, "obs"))
        if self._pairing:
            asked = {**flat, "env_ids": infer.env_indices}
            self._asked.put(slots[infer.mask], rows_of(asked, infer.mask))
        if 1 in infer.reuse.tobytes():
            return _nest(flat, "obs")
        return deepcopy(infer.obs)

    def acted(self, infer: Infer, slots: np.ndarray, actions: Sequence[np.ndarray]) -> None:
        if self._pairing:
            parts = {
                ("action", k): leaf.swapaxes(0, 1)[infer.mask] for k, leaf in enumerate(actions)
            }
            self._asked.put(slots[infer.mask], parts)

    def fed_back(self, feedback: Feedback, slots: np.ndarray) -> list[Transitions]:
        mask = feedback.mask
        self._seen.put(slots[mask], rows_of(self._flatten(feedback.obs, "obs"), mask))
        if not self._pairing or not mask.any():
            return []
        earlier = mask & np.isin(slots, list(self._holding))
        complete = self._release(slots[earlier], feedback.restarted[earlier])
        real = mask & ~feedback.restarted
        outcome = {
            "rewards": feedback.rewards,
            "terminated": feedback.terminated,
            "truncated": feedback.truncated,
            "steps": np.zeros(len(slots), np.int32) if feedback.steps is None else feedback.steps,
        }
        outcome = rows_of(self._flatten(feedback.obs, "next") | outcome, real)
        self._held.put(slots[real], self._asked.get(slots[real]) | outcome)
        self._holding.update(slots[real].tolist())
        return complete + self._release(slots[real & (feedback.terminated | feedback.truncated)])

    def disconnected(self) -> list[Transitions]:
        return self._release(np.array(sorted(self._holding), np.intp), True)

    def _release(self, slots: np.ndarray, cut: Any = False) -> list[Transitions]:
        if not len(slots):
            return []
        self._holding.difference_update(slots.tolist())
        flat = self._held.get(slots)
        return [
            Transitions(
                connection=self._connection,
                env_ids=flat["env_ids"],
                obs=_nest(flat, "obs"),
                actions=self._actions.nest(
                    [flat["action", k].swapaxes(0, 1) for k in self._actions.parts]
                ),
                steps=flat["steps"],
                rewards=flat["rewards"],
                next_obs=_nest(flat, "next"),
                terminated=flat["terminated"],
                truncated=flat["truncated"] | cut,
            )
        ]
