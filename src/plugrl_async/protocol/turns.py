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


class Turns:
    def __init__(self, limit: int = 1 << 28) -> None:
        """`limit` is the most bytes that a message may have, once its reused rows are filled in."""
        self._limit, self._row_bytes = limit, 0
        self._slots: dict[int, int] = {}  # env index -> dense slot
        self._recent: dict[bytes, np.ndarray] = {}  # the slots of whole messages, which repeat
        self._owes = np.zeros(MAX_ENVS, bool)  # has an action, and has not fed it back
        self._cached = np.zeros(MAX_ENVS, bool)  # its last feedback may be reused
        self.form: dict[tuple[str, str], Any] = {}  # the shapes of the first observation

    def accept_infer(self, infer: Infer) -> np.ndarray:
        """Returns each row's slot."""
        slots = self._locate(infer.env_indices, infer.obs)
        self._refuse(
            infer, self._owes[slots] & infer.mask, "asks again before feeding back its last action"
        )
        self._refuse(infer, infer.reuse & ~self._cached[slots], "has no observation to reuse")
        real = slots[infer.mask]
        self._owes[real], self._cached[real] = True, False
        return slots

    def without_unasked(self, feedback: Feedback) -> Feedback:
        """Masks the rows of envs that have no action. It is the same object if there are none."""
        owes = self._owes[self._locate(feedback.env_indices, feedback.obs)]
        unasked = 1 in (feedback.mask > owes).tobytes()
        return replace(feedback, mask=feedback.mask & owes) if unasked else feedback

    def awaits_feedback(self) -> bool:
        return bool(self._owes.any())

    def accept_feedback(self, feedback: Feedback) -> np.ndarray:
        slots = self._locate(feedback.env_indices, feedback.obs)
        self._refuse(
            feedback, feedback.mask > self._owes[slots], "sends feedback but has no action"
        )
        real = slots[feedback.mask]
        self._owes[real] = False
        self._cached[real] = ~(feedback.terminated | feedback.truncated)[feedback.mask]
        return slots

    def _locate(self, indices: np.ndarray, obs: dict[str, Any]) -> np.ndarray:
        if len(obs["text"]):
            self._check_form(obs)
        elif len(indices) and not self.form:
            raise ProtocolError(f"Env {indices[0]} has no observation to reuse.")
        slots = self._slots_of(indices)
        check_size("This message's observations", len(slots) * self._row_bytes, self._limit)
        held = len(self._slots) * self._row_bytes
        check_size("The observations of this connection's envs", held, HELD_MESSAGES * self._limit)
        return slots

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

    def _slots_of(self, indices: np.ndarray) -> np.ndarray:
        if (key := indices.tobytes()) in self._recent:
            return self._recent[key]
        known = self._slots
        slots = [known.setdefault(index, len(known)) for index in indices.tolist()]
        if len(known) > MAX_ENVS:
            raise ProtocolError(TOO_MANY_ENVS)
        if len(self._recent) >= _RECENT:
            self._recent.clear()
        return self._recent.setdefault(key, np.array(slots, np.intp))

    @staticmethod
    def _refuse(message: Infer | Feedback, wrong: np.ndarray, what: str) -> None:
        if 1 in wrong.tobytes():
            raise ProtocolError(f"Env {message.env_indices[wrong][0]} {what}.")
