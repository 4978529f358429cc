"""Get the states of a source's envs, and check that a state fits before it is set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plugrl_async.errors import ConfigError, WrongCount
from plugrl_async.vector.shared.env_state import EnvState, Kind, Refusal
from plugrl_async.vector.source import Source


class Snapshots:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._kinds: dict[int, Kind] = {}  # by env, of those whose kind never changes

    def save(self, ids: list[int]) -> list[EnvState]:
        states = self._source.call("save", "get_state", (), {}, ids)
        for env_id, state in zip(ids, states):
            if type(state) is Refusal:
                raise ConfigError(f"Env {env_id} cannot be saved: {state.why}")
        return states

    def pair(self, ids: np.ndarray, states: Any) -> dict[int, EnvState]:
        """By env, the state that it is to get. Raises unless each fits."""
        if isinstance(states, EnvState):
            states = [states] * len(ids)
        if not (isinstance(states, Sequence) and all(type(x) is EnvState for x in states)):
            raise ConfigError(f"set_state() takes what get_state() returned, not {states!r:.80}.")
        if len(states) != len(ids):
            raise WrongCount(f"Got {len(states)} states for {len(ids)} envs.")
        by_env = dict(zip(ids.tolist(), states))
        kinds: dict[int, Any] = self._kinds
        if unknown := [i for i in by_env if i not in kinds]:
            found = dict(zip(unknown, self._source.call("kind", "set_state", (), {}, unknown)))
            kinds = kinds | found
            self._kinds |= {i: x for i, x in found.items() if type(x) is Kind and x.is_known}
        for env_id, state in by_env.items():
            check_fit(state, env_id, kinds[env_id])
        return by_env


def check_fit(state: EnvState, env_id: int, kind: Kind | Refusal) -> None:
    if why := misfit(state, kind):
        raise ConfigError(f"Env {env_id} cannot take this state: {why}")


def misfit(state: EnvState, kind: Kind | Refusal) -> str | None:
    """Why the state does not fit an env of this kind."""
    if isinstance(kind, Refusal):
        return kind.why
    if state.kind == kind.text:
        return None
    saved, live = state.kind.split(", "), kind.text.split(", ")
    only_saved = ", ".join(part for part in saved if part not in live) or state.kind
    only_live = ", ".join(part for part in live if part not in saved) or kind.text
    return (
        f"it was saved with {only_saved}, but the env has {only_live}. A state needs an env that "
        "is made in the same way, with the same versions."
    )
