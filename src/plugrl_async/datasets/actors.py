"""Follow which agent acts in each env's open episode, and in which versions."""

import numpy as np

_NONE = -1


class Actors:
    def __init__(self, size: int) -> None:
        self._first, self._last = np.full((2, size), _NONE)
        self._names = np.full(size, None, object)  # of the agent that acted first
        self._has_seen_one = False

    def act(self, ids: np.ndarray, actor: tuple[str | None, int] | None) -> None:
        """`actor` is the agent's name and version, unless something else chose these actions."""
        if actor is None:
            return
        self._last[ids], self._has_seen_one = actor[1], True
        if len(new := ids[self._first.take(ids) == _NONE]):
            self._names[new], self._first[new] = actor

    def go_on(self, i: int, name: str | None, first: int | None, last: int | None) -> None:
        """With what `end` has returned in an earlier attempt."""
        if first is not None:
            self._names[i], self._first[i], self._last[i] = name, first, last
            self._has_seen_one = True

    def end(self, i: int, goes_on: bool) -> tuple[str | None, int | None, int | None]:
        """The name, and the first and last version. An episode that `goes_on` has an action out."""
        if not self._has_seen_one or (first := self._first.item(i)) == _NONE:
            return None, None, None
        self._first[i] = self._last[i] if goes_on else _NONE
        return self._names[i], first, self._last.item(i)
