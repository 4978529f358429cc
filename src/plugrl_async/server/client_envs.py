"""What a server keeps of one connection's envs, whoever chooses their actions."""

from abc import ABC, abstractmethod

import numpy as np

from plugrl_async.protocol.messages import Feedback, Infer
from plugrl_async.transitions.columns import Columns, Flat
from plugrl_async.transitions.ledger import Ledger
from plugrl_async.transitions.steps import Results


def results_of(feedback: Feedback, slots: np.ndarray, unsaid_steps: int = 0) -> Results:
    """The rewards and flags of a feedback's real rows, by slot.

    `unsaid_steps` stands for the steps behind a row, if the client does not tell them.
    """
    steps = (
        np.array([unsaid_steps]).repeat(len(slots))
        if feedback.steps is None
        else feedback.steps.copy()
    )
    no_resets = np.zeros(len(slots), bool)  # on the wire, a reset is no result
    flags = feedback.terminated, feedback.truncated, no_resets, feedback.restarted
    columns = slots, feedback.rewards.copy(), steps, *flags
    if 0 not in feedback.mask.tobytes():
        return Results(*columns)
    return Results(*[column[feedback.mask] for column in columns])


class Names:
    """A text for each slot, which a client tells once. Until then it is empty."""

    def __init__(self) -> None:
        self._names = np.zeros(0, object)

    def put(self, slots: np.ndarray, names: np.ndarray) -> None:
        self._make_room(slots)
        self._names[slots] = names

    def take(self, slots: np.ndarray) -> np.ndarray:
        try:
            return self._names.take(slots)
        except IndexError:
            self._make_room(slots)
            return self._names.take(slots)

    def _make_room(self, slots: np.ndarray) -> None:
        if (more := max(slots.tolist(), default=-1) + 1 - len(self._names)) > 0:
            self._names = np.append(self._names, np.full(more, "", object))


class ClientEnvs(ABC):
    """Envs are known by their slots, which `protocol/turns.py` gives out densely from 0."""

    busy_seconds = 0.0  # that the client has waited for the user's code since its last action
    version: int | None = None  # of the agent, as it chose what `act` has just returned

    def __init__(self) -> None:
        self._ledger = Ledger()
        self._fed_back = Columns("observations")  # the last ones, which an infer may reuse
        self._agents = Names()  # in a game

    @abstractmethod
    async def act(self, infer: Infer, slots: np.ndarray) -> list[np.ndarray]:
        """Actions of [horizon, rows, ...] for each leaf, masked rows included."""

    @abstractmethod
    async def fed_back(self, feedback: Feedback, slots: np.ndarray, number: int) -> None:
        """`number` counts the connection's feedbacks from 0."""

    def first_unlearned(self) -> int | None:
        """The number of the oldest feedback that waits for the learner, if one does."""
        return None

    @abstractmethod
    async def wait_for_learner(self) -> None:
        """The client has sent its last feedback. Returns once the user's code has had it."""

    @abstractmethod
    async def close(self) -> None: ...

    def _with_reused(self, infer: Infer, slots: np.ndarray, sent: Flat) -> Flat:
        """All the rows of an infer: those that were `sent`, and among them those to reuse."""
        if 1 not in infer.reuse.tobytes():
            return sent
        flat = self._fed_back.take(slots) or {}
        for key, array in sent.items():
            column = flat.get(key, np.zeros((len(slots), *array.shape[1:]), array.dtype))
            flat[key] = column.astype(np.promote_types(column.dtype, array.dtype), copy=False)
            flat[key][~infer.reuse] = array
        return flat
