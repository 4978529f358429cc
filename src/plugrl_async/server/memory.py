"""Remember one connection's envs, to reuse observations and to pair transitions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from plugrl_async.protocol.messages import Feedback, Infer

Flat = dict[Any, np.ndarray]


@dataclass(frozen=True)
class Transitions:
    """Real, completed transitions, at most one per env, in each env's order.

    One that does not end its episode arrives one feedback late: if the env or the connection is
    lost next, it is that transition which gets `truncated`.
    """

    connection: int
    env_ids: np.ndarray
    obs: dict[str, Any]
    actions: np.ndarray  # [horizon, rows, ...]
    steps: np.ndarray  # how many of the chunk's actions ran; 0 if the client did not say
    rewards: np.ndarray
    next_obs: dict[str, Any]
    terminated: np.ndarray
    truncated: np.ndarray


class _Store:
    """Columns by slot, grown on demand."""

    def __init__(self) -> None:
        self._columns: Flat = {}

    def put(self, slots: np.ndarray, values: Flat, chosen: Any = slice(None)) -> None:
        size = int(slots.max(initial=-1)) + 1
        for key, array in values.items():
            column = self._columns.get(key, array[:0])
            dtype = np.promote_types(column.dtype, array.dtype)  # text may get longer
            if len(column) < size or dtype != column.dtype or key not in self._columns:
                grown = np.zeros((max(size, 2 * len(column)), *array.shape[1:]), dtype)
                grown[: len(column)] = column
                column = self._columns[key] = grown
            column[slots[chosen]] = array[chosen]

    def get(self, slots: np.ndarray) -> Flat:
        return {key: column[slots] for key, column in self._columns.items()}


def _flatten(obs: dict[str, Any], tag: str) -> Flat:
    arrays = {(tag, g, name): v for g in ("images", "states") for name, v in obs[g].items()}
    return {**arrays, (tag, "text", ""): obs["text"]}


def _nest(flat: Flat, tag: str) -> dict[str, Any]:
    obs = {
        group: {key[2]: array for key, array in flat.items() if key[:2] == (tag, group)}
        for group in ("images", "states")
    }
    return {**obs, "text": flat[tag, "text", ""]}


class EnvMemory:
    def __init__(self, connection: int, pairing: bool) -> None:
        self._connection = connection
        self._pairing = pairing
        self._seen = _Store()  # the last feedback's observation
        self._asked = _Store()  # the observation and action that await feedback
        self._held = _Store()  # the last transition, until its episode is known to go on
        self._holding: set[int] = set()

    def observation(self, infer: Infer, slots: np.ndarray) -> dict[str, Any]:
        """All the rows of an infer, reused ones included."""
        sent = _flatten(infer.obs, "obs")
        self._seen.put(slots, {key: array[:0] for key, array in sent.items()}, slice(0))
        flat = self._seen.get(slots)
        for key, array in sent.items():
            flat[key][~infer.reuse] = array
        if self._pairing:  # now, because the policy may change what it is given
            self._asked.put(slots, {**flat, "env_ids": infer.env_indices}, infer.mask)
        return _nest(flat, "obs")

    def acted(self, infer: Infer, slots: np.ndarray, actions: np.ndarray) -> None:
        if self._pairing:
            self._asked.put(slots, {"actions": actions.swapaxes(0, 1)}, infer.mask)

    def fed_back(self, feedback: Feedback, slots: np.ndarray) -> list[Transitions]:
        mask = feedback.mask
        self._seen.put(slots, _flatten(feedback.obs, "obs"), slice(None) if mask.all() else mask)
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
        self._held.put(slots[real], self._asked.get(slots[real]))
        self._held.put(slots, {**_flatten(feedback.obs, "next"), **outcome}, real)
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
                actions=flat["actions"].swapaxes(0, 1),
                steps=flat["steps"],
                rewards=flat["rewards"],
                next_obs=_nest(flat, "next"),
                terminated=flat["terminated"],
                truncated=flat["truncated"] | cut,
            )
        ]
