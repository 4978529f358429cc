"""Use an attribute of many envs, and gather their answers."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from plugrl_async.errors import EnvError
from plugrl_async.vector.catching import env_error
from plugrl_async.vector.parent.workers import Workers
from plugrl_async.vector.shared.raised import Raised
from plugrl_async.vector.waiting import Quorum


class Call:
    """One call at a time. Late replies to an earlier one have another ticket."""

    def __init__(self, workers: Workers, unit_of: Callable[[int], int]) -> None:
        self._workers, self._unit_of, self._ticket = workers, unit_of, 0
        self._replies: dict[int, Any] = {}
        self._name = ""

    def post(self, verb: str, name: str, args: Any, kwargs: Any, ids: Sequence[int]) -> Quorum:
        self._name, self._ticket = name, self._ticket + 1
        self._units = [(i, self._unit_of(i)) for i in ids]
        values, jobs = dict(zip(ids, args, strict=True)) if verb == "set" else {}, {}
        for unit in dict.fromkeys(unit for _, unit in self._units):
            own = [values[i] for i in self._workers.env_ids[unit]] if values else args
            jobs[unit] = self._ticket, self._workers.pickled((verb, name, own, kwargs), "arguments")
        self._replies = dict.fromkeys(jobs)
        self._workers.post_jobs("call", jobs)
        return Quorum(leave=None, also=lambda: all(self._replies.values()))

    def reply(self, unit: int, ticket: int, answer: Any) -> None:
        """The answer is a pickle with a value for each row, or what was `Raised`."""
        if isinstance(answer, Raised):
            answer = env_error(f"Env {unit} failed on {self._name!r}", (unit,), answer)
        if ticket == self._ticket and self._replies.get(unit, True) is None:
            self._replies[unit] = answer

    def cut(self, unit: int) -> None:
        self.reply(unit, self._ticket, Raised("It was restarted during the call. Call again."))

    def answers(self) -> list[Any]:
        replies, self._replies, values = self._replies, {}, {}
        for unit, reply in sorted(replies.items()):
            if isinstance(reply, EnvError):
                raise reply
            try:
                values[unit] = pickle.loads(reply)
            except Exception as error:
                why = f"Its answer cannot be unpickled: {error!r}"
                raise EnvError(f"Env {unit} failed on {self._name!r}:\n{why}", (unit,)) from None
        return [values[unit][i - unit] for i, unit in self._units]
