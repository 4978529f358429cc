"""A server's view of one connection: what each env owes, and how much memory they all take.

After a `ProtocolError` the connection must end.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from plugrl_async.errors import ProtocolError
from plugrl_async.protocol.messages import MAX_ENVS, MAX_TEXT, TOO_MANY_ENVS, Feedback, Infer

HELD_MESSAGES = 4  # how many of the largest messages all of a connection's envs may come to
_RECENT = 16


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ProtocolError(f"{what} would take {size:,} bytes. Raise --max-message-mb.")


class _Rows:
    """The envs of a message. A set of envs is an int, with a byte for each slot.

    The server has just slept, and then Python's ints are several times faster than small arrays.
    """

    def __init__(self, slots: list[int]) -> None:
        self.slots = np.array(slots, np.intp)
        first, self._end = min(slots, default=0), max(slots, default=-1) + 1
        self._shift = 8 * first if slots == [*range(first, self._end)] else None

    def set_of(self, flags: np.ndarray) -> int:
        if self._shift is not None:
            return int.from_bytes(flags.tobytes(), "little") << self._shift
        by_slot = np.zeros(self._end, bool)
        by_slot[self.slots] = flags
        return int.from_bytes(by_slot.tobytes(), "little")

    def flags_of(self, envs: int) -> np.ndarray:
        """For a set of some of these envs."""
        return np.frombuffer(envs.to_bytes(self._end, "little"), bool)[self.slots]


class Turns:
    def __init__(self, limit: int = 1 << 28) -> None:
        """`limit` is the most bytes that a message may have, once its reused rows are filled in."""
        self._limit, self._row_bytes = limit, 0
        self._slots: dict[int, int] = {}  # env index -> dense slot
        self._recent: dict[bytes, _Rows] = {}  # of whole messages, which repeat
        self._owing = 0  # the envs that have an action, and have not fed it back
        self._reusable = 0  # those whose last feedback may be reused
        self.form: dict[tuple[str, str], Any] = {}  # the shapes of the first observation

    def accept_infer(self, infer: Infer) -> np.ndarray:
        """Returns each row's slot."""
        rows = self._locate(infer.env_indices, infer.obs)
        asking = rows.set_of(infer.mask)
        if wrong := asking & self._owing:
            raise _refusal(infer, rows, wrong, "asks again before feeding back its last action")
        if wrong := rows.set_of(infer.reuse) & ~self._reusable:
            raise _refusal(infer, rows, wrong, "has no observation to reuse")
        self._owing |= asking
        self._reusable &= ~asking
        return rows.slots

    def without_unasked(self, feedback: Feedback) -> Feedback:
        """Masks the rows of envs that have no action. It is the same object if there are none."""
        rows = self._rows_of(feedback.env_indices)
        if not (fed := rows.set_of(feedback.mask)) & ~self._owing:
            return feedback
        return replace(feedback, mask=rows.flags_of(fed & self._owing))

    def awaits_feedback(self) -> bool:
        return bool(self._owing)

    def accept_feedback(self, feedback: Feedback) -> np.ndarray:
        rows = self._locate(feedback.env_indices, feedback.obs)
        fed = rows.set_of(feedback.mask)
        if wrong := fed & ~self._owing:
            raise _refusal(feedback, rows, wrong, "sends feedback but has no action")
        self._owing ^= fed
        ended = rows.set_of(feedback.terminated) | rows.set_of(feedback.truncated)
        self._reusable |= fed & ~ended
        return rows.slots

    def _locate(self, indices: np.ndarray, obs: dict[str, Any]) -> _Rows:
        if len(obs["text"]):
            self._check_form(obs)
        elif len(indices) and not self.form:
            raise ProtocolError(f"Env {indices[0]} has no observation to reuse.")
        rows = self._rows_of(indices)
        check_size("This message's observations", len(indices) * self._row_bytes, self._limit)
        held = len(self._slots) * self._row_bytes
        check_size("The observations of this connection's envs", held, HELD_MESSAGES * self._limit)
        return rows

    def _check_form(self, obs: dict[str, Any]) -> None:
        """Keys may come and go, but for those of the first observation."""
        form, size = {}, 4 * MAX_TEXT if obs["text"].dtype.hasobject else obs["text"].itemsize
        for group in ("images", "states"):
            for name, array in obs[group].items():
                form[group, name], size = array.shape[1:], size + array.nbytes // len(array)
        form["text", ""] = ()
        if not self.form.items() <= form.items():
            raise ProtocolError("The observation lost a key, or a shape changed.")
        self.form, self._row_bytes = self.form or form, max(self._row_bytes, size)

    def _rows_of(self, indices: np.ndarray) -> _Rows:
        if (key := indices.tobytes()) in self._recent:
            return self._recent[key]
        known = self._slots
        slots = [known.setdefault(index, len(known)) for index in indices.tolist()]
        if len(known) > MAX_ENVS:
            raise ProtocolError(TOO_MANY_ENVS)
        if len(self._recent) >= _RECENT:
            self._recent.clear()
        return self._recent.setdefault(key, _Rows(slots))


def _refusal(message: Infer | Feedback, rows: _Rows, wrong: int, what: str) -> ProtocolError:
    return ProtocolError(f"Env {message.env_indices[rows.flags_of(wrong)][0]} {what}.")
