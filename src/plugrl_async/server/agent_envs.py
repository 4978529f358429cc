"""One connection's envs, as an agent knows them: their ids, and the actions that are out."""

import asyncio
from collections import deque
from typing import Any

import numpy as np

from plugrl_async.policies.agent import AgentSteps, Mismatch
from plugrl_async.protocol.messages import Feedback, Infer
from plugrl_async.protocol.turns import HELD_MESSAGES, check_size
from plugrl_async.server import info_keys
from plugrl_async.server.agent_episodes import AgentEpisodes
from plugrl_async.server.agent_service import AgentService
from plugrl_async.server.batcher import Request
from plugrl_async.server.client_envs import ClientEnvs, Names, results_of
from plugrl_async.server.row_format import RowFormat
from plugrl_async.server.user_code import Stopping
from plugrl_async.transitions.columns import Columns, Flat, concatenate, take
from plugrl_async.transitions.steps import NO_ENVS, Results


class AgentEnvs(ClientEnvs):
    def __init__(
        self, service: AgentService, format: RowFormat, connection: int, limit: int
    ) -> None:
        """`limit` is the most bytes of a message."""
        super().__init__()
        self._service, self._connection, self._limit = service, connection, limit
        self._format = format
        self._loop = asyncio.get_running_loop()  # asking for it takes a system call
        self._ids = np.zeros(0, np.int64)  # by slot; -1 until its env asks, and after a restart
        self._goes_on = np.zeros(0, bool)  # its next observation is of the same episode
        self._tasks = Names()
        self._records = AgentEpisodes(service.episode_ids)
        # The last feedback's infos, for a client that sends none with an infer.
        self._last_infos = Columns("infos")
        self._unlearned: deque[int] = deque()  # the numbers of the feedbacks that are in the queue
        service.batcher.arrived(connection)

    def first_unlearned(self) -> int | None:
        try:
            return self._unlearned[0]
        except IndexError:  # we cannot ask first, as the learner's thread may empty it meanwhile
            return None

    async def wait_for_learner(self) -> None:
        if self._unlearned:
            await self._service.learner.wait_for(bool)

    async def act(self, infer: Infer, slots: np.ndarray) -> list[np.ndarray]:
        """Actions of [horizon, rows, ...] for each leaf. Those of masked rows are zero."""
        service, mask = self._service, infer.mask
        obs = self._with_reused(infer, slots, self._leaves(infer.obs))
        if masked := 0 in mask.tobytes():
            obs, slots = take(obs, mask), slots[mask]
        if not len(slots):
            return self._format.actions.blank(len(mask))
        self._make_room(slots)
        if infer.tasks is not None:
            self._tasks.put(slots, infer.tasks[mask])
        if infer.agents is not None:
            self._agents.put(slots, infer.agents[mask])
        answer = await self._ask(slots, obs, infer.infos)
        self.version = answer["version"].item(0)
        if service.learns:
            service.learner.later(self._note_action, slots, self._ids.take(slots), obs, answer)
        chunks = [answer["action", k].swapaxes(0, 1) for k in self._format.actions.parts]
        for k, chunk in enumerate(chunks if masked else ()):
            chunks[k] = np.zeros((len(chunk), len(mask), *chunk.shape[2:]), chunk.dtype)
            chunks[k][:, mask] = chunk
        return chunks

    def _note_action(self, slots: np.ndarray, ids: np.ndarray, obs: Flat, answer: Flat) -> None:
        extras = answer | {"env_ids": ids}
        actions = tuple(extras.pop(("action", k)) for k in self._format.actions.parts)
        self._ledger.show(slots, obs)
        self._ledger.act(slots, actions, extras)

    def _leaves(self, obs: dict[str, Any]) -> Flat:
        """One simulation that blows up must not reach the weights that all collectors share."""
        leaves = self._format.structure.leaves(obs)
        for column in () if self._service.agent.allows_nan else leaves.values():
            if column.dtype.kind == "f" and 1 in np.isnan(column).tobytes():
                raise Mismatch("An observation holds NaN. Mend the env, or set allows_nan.")
        return leaves

    async def _ask(self, slots: np.ndarray, obs: Flat, sent_infos: Any) -> Flat:
        ids, most = self._ids_of(slots), self._service.batcher.max_rows
        first, told = ~self._goes_on.take(slots), {}
        tasks = self._tasks.take(slots)
        agents = tasks if self._format.policy is None else self._agents.take(slots)
        if self._format.infos.keys and sent_infos is not None:
            told = self._read_infos(sent_infos, len(slots))
        elif self._format.infos.keys:
            self._check_infos_fit(len(slots))
            told = self._last_infos.take(slots) or {}
        if self._service.model is not None:
            self._service.model.check_infos(told)
        rows = ids, first, tasks, agents, obs, told
        if len(slots) <= most:
            answer = await self._request(rows)
        else:
            parts = [slice(start, start + most) for start in range(0, len(slots), most)]
            futures = [self._request(take(rows, part)) for part in parts]
            answers = [await future for future in futures]
            answer = answers[-1] and concatenate(answers)
        if answer is None:
            raise Stopping
        return answer

    def _request(self, rows: Any) -> asyncio.Future[Flat | None]:
        """`rows` has the fields of a `Request`, from its ids to its infos."""
        answer: asyncio.Future[Flat | None] = self._loop.create_future()
        self._service.ask(Request(answer, self._connection, self._format, *rows))
        return answer

    def _make_room(self, slots: np.ndarray) -> None:
        if (more := max(slots.tolist()) + 1 - len(self._ids)) > 0:
            self._ids = np.append(self._ids, np.full(more, -1))
            self._goes_on = np.append(self._goes_on, np.zeros(more, bool))

    def _ids_of(self, slots: np.ndarray) -> np.ndarray:
        ids = self._ids.take(slots)
        if 1 in (new := ids < 0).tobytes():
            ids[new] = self._ids[slots[new]] = self._service.new_ids(int(new.sum()))
            self._records.begin(slots[new])
        return ids

    def _read_infos(self, sent: dict[Any, Any], rows: int) -> Flat:
        self._check_infos_fit(rows)
        return self._format.infos.read(sent, rows)

    def _check_infos_fit(self, rows: int) -> None:
        size = max(HELD_MESSAGES * rows, len(self._ids)) * self._format.infos.row_bytes
        check_size("The infos of this connection's envs", size, HELD_MESSAGES * self._limit)

    async def fed_back(self, feedback: Feedback, slots: np.ndarray, number: int) -> None:
        service = self._service
        results = results_of(feedback, slots, unsaid_steps=int(self._format.actions.horizon == 1))
        feedback_slots, slots, rows = slots, results.env_ids, len(results.env_ids)
        if not rows:
            return
        after = self._leaves(feedback.obs)
        results.observations = after if rows == len(feedback.mask) else take(after, feedback.mask)
        self._fed_back.put(slots, rows, results.observations)
        over = results.terminated | results.truncated | results.restarted
        self._goes_on[slots] = ~over
        if self._format.infos.keys:
            told: Any = self._read_infos(feedback.infos, rows)
            results.infos, ended = told, int(over.sum())
            self._last_infos.put(slots, rows, told)
            self._last_infos.put(slots[over], ended, self._format.infos.filled({}, ended))
            if self._format.infos.wanted.missing:
                has_ended = bool(ended and feedback.scores(feedback_slots))
                service.report_missing_infos(self._format, has_ended)
        restarts = results.restarted.tobytes()
        if 1 in restarts:  # under a new id, no learner can splice the two episodes
            self._forget(slots[results.restarted])
        if service.learns and 0 in restarts:
            scores = feedback.scores(feedback_slots) if 1 in over.tobytes() else {}
            self._unlearned.append(number)
            service.learner.expect(restarts.count(0))
            service.learner.later(self._pass_on, results, scores)

    def _pass_on(self, results: Results, scores: dict[int, tuple[float, int]]) -> None:
        service, steps = self._service, self._ledger.settle(results)
        chunks = [leaf.swapaxes(0, 1) for leaf in steps.actions]
        actions = [chunk[0] for chunk in chunks] if self._format.actions.horizon == 1 else chunks
        transitions = AgentSteps(
            env_ids=steps.extras["env_ids"],
            observations=self._format.structure.nest(steps.observations),
            actions=self._format.actions.nest(actions),
            rewards=steps.rewards,
            next_observations=self._format.structure.nest(_copied(steps.next_observations)),
            terminated=steps.terminated,
            truncated=steps.truncated,
            infos=info_keys.nested(_copied(steps.infos)),
            extras=self._format.extras_in(steps.extras),
            steps=steps.steps,
            restarted_env_ids=NO_ENVS,  # an agent hears of them in `envs_gone`
            versions=steps.extras["version"],
            connection=self._connection,
            horizon=self._format.actions.horizon,
            tasks=self._tasks.take(steps.env_ids),
            policy=self._format.policy,
            agents=None if self._format.policy is None else self._agents.take(steps.env_ids),
        )
        if scores:
            transitions.episodes = self._records.of(transitions, steps.env_ids, scores)
        held = steps.observations, steps.next_observations, steps.infos, steps.extras
        size = sum(column.nbytes for flat in held for column in flat.values())
        size += sum(chunk.nbytes for chunk in chunks)
        service.learner.add(transitions, size, self._unlearned.popleft)

    def _forget(self, slots: Any) -> None:
        ids, self._ids[slots] = self._ids[slots].copy(), -1
        if len(ids := ids[ids >= 0]):
            self._service.learner.tell(self._service.agent.envs_gone, ids)

    async def close(self) -> None:
        self._service.batcher.left(self._connection)
        self._forget(...)
        self._service.learner.tell(self._service.agent.connection_gone, self._connection)


def _copied(flat: Flat) -> Flat:
    """Arrays that lie in a message cannot be written."""
    return {key: column.copy() for key, column in flat.items()}
