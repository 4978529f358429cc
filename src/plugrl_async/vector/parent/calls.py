"""Use an attribute of many envs, and gather their answers."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from plugrl_async.errors import EnvError
from plugrl_async.vector.drop_in.exceptions import env_error
from plugrl_async.vector.parent.workers import Workers
from plugrl_async.vector.shared.raised import Raised
from plugrl_async.vector.waiting import Quorum


class Call:
    """One call at a time. Late replies to an earlier one have another ticket."""

    def __init__(self, workers: Workers, env_key_of: Callable[[int], int]) -> None:
        self._workers, self._env_key_of, self._ticket = workers, env_key_of, 0
        self._replies: dict[int, Any] = {}
        self._name = ""

    def post(self, verb: str, name: str, args: Any, kwargs: Any, ids: Sequence[int]) -> Quorum:
        self._name, self._ticket = name, self._ticket + 1
        self._env_keys = [(i, self._env_key_of(i)) for i in ids]
        env_keys, pickled = dict.fromkeys(key for _, key in self._env_keys), self._workers.pickled
        if verb == "set":
            values, env_ids = dict(zip(ids, args, strict=True)), self._workers.env_ids
            own = {key: [values[i] for i in env_ids[key]] for key in env_keys}
            requests = {k: pickled((name, x, kwargs), "arguments") for k, x in own.items()}
        else:
            requests = dict.fromkeys(env_keys, pickled((name, args, kwargs), "arguments"))
        self._replies = dict.fromkeys(requests)
        for handle, mine in self._workers.by_owner(requests).items():
            handle.tell("call", self._ticket, verb, mine)
        return Quorum(leave=None, also=lambda: all(self._replies.values()))

    def reply(self, env_key: int, ticket: int, answer: Any) -> None:
        """The answer is a value for each row, which may be pickled, or what was `Raised`."""
        if isinstance(answer, Raised):
            answer = env_error(f"Env {env_key} failed on {self._name!r}", (env_key,), answer)
        if ticket == self._ticket and self._replies.get(env_key, True) is None:
            self._replies[env_key] = answer

    def cut(self, env_key: int) -> None:
        self.reply(env_key, self._ticket, Raised("It was restarted during the call. Call again."))

    def answers(self) -> list[Any]:
        replies, self._replies, values = self._replies, {}, {}
        for env_key, reply in sorted(replies.items()):
            if isinstance(reply, EnvError):
                raise reply
            try:
                values[env_key] = pickle.loads(reply) if type(reply) is bytes else reply
            except Exception as error:
                why = f"Its answer cannot be unpickled: {error!r}"
                raise EnvError(
                    f"Env {env_key} failed on {self._name!r}:\n{why}", (env_key,)
                ) from None
        return [values[env_key][i - env_key] for i, env_key in self._env_keys]
