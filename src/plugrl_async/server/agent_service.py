"""Run one agent for all connections: start it, have it act on joined requests, and stop it."""

import asyncio
import itertools
import time
from itertools import accumulate
from typing import Any

import numpy as np

from plugrl_async.errors import ConfigError
from plugrl_async.policies.agent import Agent, AgentRequest, Serving
from plugrl_async.policies.model import ModelAgent
from plugrl_async.protocol.spaces import check_action_space
from plugrl_async.server import info_keys
from plugrl_async.server.admission import Admission
from plugrl_async.server.agent_run import AgentRun
from plugrl_async.server.batcher import Batcher, Request
from plugrl_async.server.learner import Learner
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.row_format import RowFormat
from plugrl_async.server.stats import ServerStats
from plugrl_async.server.structure import Structure
from plugrl_async.server.user_code import Ending, Outcome, Stopping, UserThread, outcome_of
from plugrl_async.transitions.columns import Flat, take
from plugrl_async.transitions.masks import action_masks_in
from plugrl_async.transitions.wanted_infos import are_info_keys

_ROWS_FOR_AN_INFO = 10_000  # after which a key that has not come is reported


def check_agent(agent: Any) -> None:
    if not isinstance(agent, Agent):
        raise ConfigError(f"An agent is an instance of a plugrl_async.Agent, not {agent!r:.200}.")
    name = type(agent).__name__
    if getattr(agent.act, "__func__", None) is Agent.act:
        raise ConfigError(f"{name} needs a method act(self, request).")
    if not are_info_keys(agent.info_keys):
        raise ConfigError(f'{name}.info_keys must be a list of names, such as ["action_mask"].')
    listed = isinstance(agent.batch_sizes, (list, tuple, range))
    for key, counts in {
        "max_batch": [agent.max_batch],
        "max_queue": [agent.max_queue],
        "batch_sizes": agent.batch_sizes if listed else [None],
    }.items():
        if not all(isinstance(n, (int, np.integer)) and n > 0 for n in counts):
            kind = "a list of whole numbers" if key == "batch_sizes" else "a whole number"
            raise ConfigError(f"{name}.{key} must be {kind} above 0, not {getattr(agent, key)!r}.")
    if not (0 <= (agent.max_wait or 0) < np.inf and (agent.checkpoint_seconds or np.inf) > 0):
        raise ConfigError(f"{name}.max_wait and checkpoint_seconds must be 0 or more seconds.")
    if agent.action_space is not None:
        check_action_space(agent.action_space)
    if agent.observation_space is not None:
        Structure(agent.observation_space)


class AgentService:
    def __init__(
        self,
        agent: Agent,
        options: ServerOptions,
        run: AgentRun,
        rng: np.random.Generator,
        thread: UserThread,
        ending: Ending,
        stats: ServerStats,
    ) -> None:
        self.agent, self._options = agent, options
        self._thread, self._ending, self._stats = thread, ending, stats
        self.model = agent if isinstance(agent, ModelAgent) else None
        self._sizes = sorted(agent.batch_sizes)
        self.batcher = Batcher(min([agent.max_batch, *self._sizes[-1:]]), agent.max_wait)
        self.learner = Learner(agent, ending, stats, self.batcher.wake)
        self.learns = options.learns and getattr(agent.learn, "__func__", None) is not Agent.learn
        self.admission = Admission(agent, options, rng, thread, ending)
        self._closed = False
        self._unused_id = 0
        self.episode_ids = itertools.count()
        (serving := Serving(options.evaluating, run.folder, run.log)).attach_to(agent)
        self._act_lock = serving.act_lock

    @property
    def started(self) -> bool:
        return self.admission.started

    def report_missing_infos(self, format: RowFormat, has_an_episode_ended: bool) -> None:
        if has_an_episode_ended or self._stats.rows >= _ROWS_FOR_AN_INFO:
            format.infos.wanted.report(self._stats.rows)

    def new_ids(self, count: int) -> np.ndarray:
        self._unused_id += count
        return np.arange(self._unused_id - count, self._unused_id)

    def ask(self, request: Request) -> None:
        if self._closed:
            request.answer.set_result(None)
        else:
            self.batcher.add(request)

    async def run(self) -> None:
        """Until the server ends. Requests are then left unanswered."""
        helpers = [asyncio.create_task(job()) for job in (self._wake_at_end, self._checkpoints)]
        try:
            if self.agent.observation_space is not None and self.agent.action_space is not None:
                await self.admission.admit(None, None, self.agent.action_space, None)
            while not self._ending.event.is_set():
                await self._take_turn()
        except Stopping:
            pass
        except Exception as error:
            self._ending.because_of(error)
        finally:
            self._closed = True
            for helper in helpers:
                helper.cancel()
            for request in self.batcher.waiting:
                request.answer.set_result(None)

    async def finish(self) -> None:
        """Once the connections have closed."""
        agent = self.agent
        await self.learner.wait_for(bool)
        for format in self.admission.formats.values():
            if format.has_had_rows:
                format.infos.wanted.report(self._stats.rows)
        saves = self.started and self._options.learns and self._ending.failure is None
        last_calls = [agent.checkpoint] if saves else []
        if self.started:
            last_calls.append(agent.stop)
        await self.learner.finish(*last_calls)

    async def _wake_at_end(self) -> None:
        await self._ending.event.wait()
        self.batcher.wake()

    async def _checkpoints(self) -> None:
        while self._options.learns and 0 < (seconds := self.agent.checkpoint_seconds or 0) < np.inf:
            await asyncio.sleep(seconds)
            if self.started:
                await self.learner.wait_for(self.agent.checkpoint)

    async def _take_turn(self) -> None:
        batcher, times = self.batcher, self._stats.times
        if not batcher.waiting:
            await batcher.news()
        elif self.learner.is_full():
            with times["queue full"]:
                await batcher.news()
        elif left := batcher.time_left():
            with times["joining"]:
                await batcher.news(left)
        else:
            await self._answer(batcher.take())

    async def _answer(self, batch: list[Request]) -> None:
        sizes, flat = [len(request.env_ids) for request in batch], None
        try:
            outcome, error = await self._call_act(self._join(batch, sizes), batch[0].format)
            if error is not None:
                raise self._ending.because_of(error)
            flat, seconds = outcome
            batch[0].format.has_had_rows = True
            self._stats.batched(sum(sizes))
            self.batcher.answered(batch, seconds)
        finally:
            for request, size, end in zip(batch, sizes, accumulate(sizes)):
                request.answer.set_result(flat and take(flat, slice(end - size, end)))

    async def _call_act(self, request: AgentRequest, format: RowFormat) -> Outcome:
        is_small = self.model is not None and self.model.is_small
        if is_small and not self._options.inference_seconds(len(request)):
            return outcome_of(self._act, request, format)  # a trip to a thread takes as long
        return await self._thread.call(self._act, request, format, meanwhile=self.learner.catch_up)

    def _join(self, batch: list[Request], sizes: list[int]) -> AgentRequest:
        rows, format = sum(sizes), batch[0].format
        padding = next((size for size in self._sizes if size >= rows), rows) - rows

        def joined(parts: list[np.ndarray], blank: int | None = None) -> np.ndarray:
            # Padding repeats a real row, because zeros might be no valid input for the model.
            if padding:
                parts = [*parts, parts[0][:1].repeat(padding, 0)]
            column = np.concatenate(parts)
            if padding and blank is not None:
                column[rows:] = blank
            return column

        def all_joined(flats: list[Flat]) -> Flat:
            return {key: joined([flat[key] for flat in flats]) for key in flats[0]}

        infos = {}
        if format.infos.keys:
            filled = [format.infos.filled(x.infos, size) for x, size in zip(batch, sizes)]
            infos = info_keys.nested(all_joined(filled))
        connections = [x.connection for x, size in zip(batch, sizes) for _ in range(size)]
        observations = format.structure.nest(all_joined([x.observations for x in batch]))
        is_game = format.policy is not None
        return AgentRequest(
            observations=observations,
            mask=np.arange(rows + padding) < rows,
            env_ids=joined([request.env_ids for request in batch], -1),
            first=joined([request.first for request in batch]),
            infos=infos,
            connections=np.array(connections + [-1] * padding),
            tasks=joined([request.tasks for request in batch]),
            policy=format.policy,
            agents=joined([request.agents for request in batch]) if is_game else None,
            action_masks=action_masks_in(observations, infos) if is_game else None,
        )

    def _act(self, request: AgentRequest, format: RowFormat) -> tuple[Flat, float]:
        """Every array of the answer has its rows first."""
        rows, times = len(request), self._stats.times
        with times["held"]:
            self._act_lock.acquire()
        try:
            began, version = time.perf_counter(), self.agent.version
            if not (isinstance(version, (int, np.integer)) and 0 <= version < 2**63):
                raise ConfigError(f"An agent's version counts its updates. It is {version!r}.")
            with times["act"]:
                actions, extras = format.split(self.agent.act(request))
                chunks = format.actions.read(actions, rows, True, request.action_masks)
                flat: Flat = {("action", k): x.swapaxes(0, 1).copy() for k, x in enumerate(chunks)}
                if self.learns:
                    flat |= format.read_extras(extras, rows)
                flat["version"] = np.array([version]).repeat(rows)
                self._options.simulate_inference(rows)
            return flat, time.perf_counter() - began
        finally:
            self._act_lock.release()
