"""One connection's envs, as an agent knows them: their ids, and the actions that are out."""

import asyncio
from collections import deque
from typing import Any

import numpy as np

from plugrl_async.protocol.messages import Feedback, Infer
from plugrl_async.protocol.turns import HELD_MESSAGES, check_size
from plugrl_async.server import infos
from plugrl_async.server.agent import AgentSteps
from plugrl_async.server.agent_service import AgentService
from plugrl_async.server.batcher import Request
from plugrl_async.server.columns import Columns, Flat, rows_of, with_reused
from plugrl_async.server.user_code import Mismatch, Stopping


class AgentEnvs:
    def __init__(self, service: AgentService, connection: int, limit: int) -> None:
        """`limit` is the most bytes of a message."""
        self._service, self._connection, self._limit = service, connection, limit
        self._ids = np.zeros(0, np.int64)  # by slot; -1 until its env asks, and after a restart
        self._goes_on = np.zeros(0, bool)  # its next observation is of the same episode
        self._seen = Columns()  # the last feedback's observation
        self._told = Columns()  # and its infos, for a client that sends none with an infer
        self._asked = Columns()  # the observation and answer that await feedback
        self._unlearned: deque[int] = deque()  # the numbers of the feedbacks that are in the queue
        service.batcher.arrived(connection)

    def first_unlearned(self) -> int | None:
        try:
            return self._unlearned[0]
        except IndexError:  # a look beforehand would race with the learner's thread
            return None

    async def wait_for_learner(self) -> None:
        if self._unlearned:
            await self._service.learner.wait_for(bool)

    async def act(self, infer: Infer, slots: np.ndarray) -> list[np.ndarray]:
        """Actions of [horizon, rows, ...] for each leaf. Those of masked rows are zero."""
        service, mask = self._service, infer.mask
        obs = with_reused(self._seen, slots, infer.reuse, self._leaves(infer.obs))
        if masked := 0 in mask.tobytes():
            obs, slots = rows_of(obs, mask), slots[mask]
        if not len(slots):
            return service.actions.blank(len(mask))
        answer = await self._ask(slots, obs, infer.infos)
        if service.learns:
            service.learner.later(self._asked.put, slots, obs | answer)
        chunks = [answer["action", k].swapaxes(0, 1) for k in service.actions.parts]
        for k, chunk in enumerate(chunks if masked else ()):
            chunks[k] = np.zeros((len(chunk), len(mask), *chunk.shape[2:]), chunk.dtype)
            chunks[k][:, mask] = chunk
        return chunks

    def _leaves(self, obs: dict[str, Any]) -> Flat:
        """One simulation that blows up must not reach the weights that all collectors share."""
        leaves = self._service.structure.leaves(obs)
        for column in () if self._service.agent.allows_nan else leaves.values():
            if column.dtype.kind == "f" and 1 in np.isnan(column).tobytes():
                raise Mismatch("An observation holds NaN. Mend the env, or set allows_nan.")
        return leaves

    async def _ask(self, slots: np.ndarray, obs: Flat, sent_infos: Any) -> Flat:
        ids, most = self._ids_of(slots), self._service.batcher.max_rows
        first, told = ~self._goes_on.take(slots), {}
        if self._service.infos.keys and sent_infos is not None:
            told = self._read_infos(sent_infos, len(slots))
        elif self._service.infos.keys:
            self._check_infos_fit(len(slots))
            told = self._told.get(slots)
        if self._service.model is not None:
            self._service.model.check_infos(told)
        futures = []
        for start in range(0, len(slots), most):
            part = slice(start, start + most)
            futures.append(asyncio.get_running_loop().create_future())
            rows = ids[part], first[part], rows_of(obs, part), rows_of(told, part)
            self._service.ask(Request(self._connection, *rows, futures[-1]))
        answers: Any = [await future for future in futures]
        if answers[-1] is None:
            raise Stopping
        if len(answers) == 1:
            return answers[0]
        return {key: np.concatenate([answer[key] for answer in answers]) for key in answers[0]}

    def _ids_of(self, slots: np.ndarray) -> np.ndarray:
        if (more := max(slots.tolist()) + 1 - len(self._ids)) > 0:
            self._ids = np.append(self._ids, np.full(more, -1))
            self._goes_on = np.append(self._goes_on, np.zeros(more, bool))
        ids = self._ids.take(slots)
        if 1 in (new := ids < 0).tobytes():
            ids[new] = self._ids[slots[new]] = self._service.new_ids(int(new.sum()))
        return ids

    def _read_infos(self, sent: dict[Any, Any], rows: int) -> Flat:
        self._check_infos_fit(rows)
        return self._service.infos.read(sent, rows)

    def _check_infos_fit(self, rows: int) -> None:
        size = max(HELD_MESSAGES * rows, len(self._ids)) * self._service.infos.row_bytes
        check_size("The infos of this connection's envs", size, HELD_MESSAGES * self._limit)

    def fed_back(self, feedback: Feedback, slots: np.ndarray, number: int) -> None:
        service, rows = self._service, feedback.mask.nonzero()[0]
        if not len(rows):
            return
        slots, restarted = slots.take(rows), feedback.restarted.take(rows)
        after = self._leaves(feedback.obs)
        if len(rows) < len(feedback.mask):
            after = rows_of(after, rows)
        self._seen.put(slots, after)
        over = (feedback.terminated | feedback.truncated).take(rows) | restarted
        self._goes_on[slots], told = ~over, {}
        if service.infos.keys:
            told = self._read_infos(feedback.infos, len(rows))
            self._told.put(slots, told)
            self._told.put(slots[over], service.infos.filled({}, int(over.sum())))
        if 1 in restarted.tobytes():  # under a new id, no learner can splice the two episodes
            self._forget(slots[restarted])
            real = ~restarted
            rows, slots = rows[real], slots[real]
            after, told = rows_of(after, real), rows_of(told, real)
        if service.learns and len(rows):
            ids = self._ids.take(slots)
            self._unlearned.append(number)
            service.learner.later(self._pass_on, feedback, rows, slots, ids, after, told)

    def _pass_on(
        self,
        feedback: Feedback,
        rows: np.ndarray,
        slots: np.ndarray,
        ids: np.ndarray,
        after: Flat,
        told: Flat,
    ) -> None:
        service, asked = self._service, self._asked.get(slots)
        actions, structure = service.actions, service.structure
        chunks = [asked["action", k].swapaxes(0, 1) for k in actions.parts]
        single = actions.horizon == 1
        ran = np.full(len(rows), int(single)) if feedback.steps is None else feedback.steps[rows]
        steps = AgentSteps(
            env_ids=ids,
            observations=structure.nest(asked),
            actions=actions.nest([chunk[0] for chunk in chunks] if single else chunks),
            rewards=feedback.rewards.take(rows),
            next_observations=structure.nest(_copied(after)),
            terminated=feedback.terminated.take(rows),
            truncated=feedback.truncated.take(rows),
            infos=infos.nested(_copied(told)),
            extras=service.extras_in(asked),
            versions=asked["version"],
            steps=ran,
            connection=self._connection,
        )
        size = sum(column.nbytes for flat in (asked, after, told) for column in flat.values())
        service.learner.add(steps, size, self._unlearned.popleft)

    def _forget(self, slots: Any) -> None:
        ids, self._ids[slots] = self._ids[slots].copy(), -1
        if len(ids := ids[ids >= 0]):
            self._service.learner.tell(self._service.agent.envs_gone, ids)

    def close(self) -> None:
        self._service.batcher.left(self._connection)
        self._forget(...)
        self._service.learner.tell(self._service.agent.connection_gone, self._connection)


def _copied(flat: Flat) -> Flat:
    """Arrays that lie in a message cannot be written."""
    return {key: column.copy() for key, column in flat.items()}
