"""A server's view of one connection: whose turn it is, and what each env owes.

`accept_*` checks a whole message before it changes anything.
"""

from typing import Any

import numpy as np

from plugrl_async.errors import ProtocolError
from plugrl_async.protocol.messages import Feedback, Infer

MAX_ENVS = 65_536  # env indices on one connection
_RECENT = 16


class Turns:
    def __init__(self) -> None:
        self.expects = "infer"
        self._slots: dict[int, int] = {}  # env index -> dense slot
        self._recent: dict[bytes, np.ndarray] = {}  # the slots of whole messages, which repeat
        self._owes = np.zeros(MAX_ENVS, bool)  # has an action, and has not fed it back
        self._cached = np.zeros(MAX_ENVS, bool)  # its last feedback may be reused
        self._form: dict[tuple[str, str], Any] | None = None

    def accept_infer(self, infer: Infer) -> np.ndarray:
        """Returns each row's slot."""
        slots = self._locate(infer.env_indices, infer.obs)
        self._refuse(infer, self._owes[slots], "asks again before feeding back its last action")
        self._refuse(infer, infer.reuse & ~self._cached[slots], "has no observation to reuse")
        real = slots[infer.mask]
        self._owes[real], self._cached[real] = True, False
        self.expects = "feedback"
        return slots

    def accept_feedback(self, feedback: Feedback) -> np.ndarray:
        slots = self._locate(feedback.env_indices, feedback.obs)
        self._refuse(feedback, ~self._owes[slots], "sends feedback but has no action")
        real = slots[feedback.mask]
        self._owes[real] = False
        self._cached[real] = ~(feedback.terminated | feedback.truncated)[feedback.mask]
        self.expects = "infer"
        return slots

    def _locate(self, indices: np.ndarray, obs: dict[str, Any]) -> np.ndarray:
        form = {
            (group, name): (array.shape[1:], array.dtype)
            for group in ("images", "states")
            for name, array in obs[group].items()
        }
        if self._form is not None and form != self._form:
            raise ProtocolError("The observation's keys, shapes or dtypes changed.")
        self._form = form
        known = self._slots
        if len(indices) <= MAX_ENVS:
            if (key := indices.tobytes()) in self._recent:
                return self._recent[key]
            slots = [known.setdefault(index, len(known)) for index in indices.tolist()]
            if len(self._recent) >= _RECENT:
                self._recent.clear()
            if len(known) <= MAX_ENVS:
                return self._recent.setdefault(key, np.array(slots, np.intp))
        raise ProtocolError(f"One connection may use at most {MAX_ENVS} env indices.")

    @staticmethod
    def _refuse(message: Infer | Feedback, wrong: np.ndarray, what: str) -> None:
        if 1 in (wrong := wrong & message.mask).tobytes():
            raise ProtocolError(f"Env {message.env_indices[wrong][0]} {what}.")
