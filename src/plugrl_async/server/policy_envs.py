"""One connection's envs under a policy and a hook, or under the random policy.

Unlike a user's `Agent`, a policy gets each message alone, and in the wire's own form. So every
connection has a `PolicyAgent` of its own, and no batches are joined.
"""

import asyncio
import time
from collections.abc import Hashable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from plugrl_async.policies.agent import AgentRequest, AgentSteps, Mismatch
from plugrl_async.policies.functions import PolicyAgent, Transitions
from plugrl_async.protocol.messages import Feedback, Infer
from plugrl_async.protocol.turns import Turns
from plugrl_async.server.actions import Actions
from plugrl_async.server.client_envs import ClientEnvs, results_of
from plugrl_async.server.info_keys import InfoColumns, nested
from plugrl_async.server.service import Service
from plugrl_async.server.user_code import Stopping
from plugrl_async.transitions.columns import Flat, take
from plugrl_async.transitions.masks import ACTION_MASK, action_masks_in
from plugrl_async.transitions.steps import NO_ENVS

_MASKS = "states", ACTION_MASK  # where the wire has those of an observation


class PolicyEnvs(ClientEnvs):
    """It keeps the keys of the connection's first observation. Only the policy sees later ones.

    Args:
        stated_actions: The client's own words for its action space, if it has sent any.
        game_policy: If its rows are the agents of games, the name of their policy.
        under_agent: The same envs, if a hook stands beside an agent or a saved model. That then
            chooses the actions, and the hook only sees the transitions.
    """

    def __init__(
        self,
        service: Service,
        connection: int,
        turns: Turns,
        actions: Actions,
        stated_actions: list[str],
        game_policy: str | None,
        under_agent: ClientEnvs | None = None,
    ) -> None:
        super().__init__()
        self._service, self._connection, self._turns = service, connection, turns
        self._actions, self._stated_actions = actions, stated_actions
        self._under_agent = under_agent
        self._for_hook: list[Transitions] = []  # the hook itself must run on the user's thread
        self._game_policy, self._infos = game_policy, InfoColumns((), with_masks=True)
        code = service.policy, self._for_hook.append
        self._agent = PolicyAgent(*code, connection, actions.horizon, actions.space, game_policy)
        self._keeps_observations = service.policy is not None or service.hook is not None

    async def act(self, infer: Infer, slots: np.ndarray) -> list[np.ndarray]:
        service, mask = self._service, infer.mask
        real, flat = mask.tobytes().count(1), {}
        if infer.agents is not None:
            self._agents.put(slots, infer.agents)
        if self._game_policy is not None and _MASKS in self._turns.form:
            self._keeps_observations = True  # even a random action must be legal
        if self._keeps_observations:
            flat = self._with_reused(infer, slots, self._flatten(infer.obs))
        # The ledger gets its copy first, because the policy may change the arrays that it is given.
        if service.hook is not None and real:
            self._ledger.show(slots[mask], take(flat, mask))
        if self._under_agent is not None:
            chunks = await self._under_agent.act(infer, slots)
            self.version = self._under_agent.version
        else:
            chunks = await self._ask_policy(infer, slots, flat, real)
        if service.hook is not None and real:
            by_row = tuple(chunk.swapaxes(0, 1)[mask] for chunk in chunks)
            self._ledger.act(slots[mask], by_row, {"env_ids": infer.env_indices[mask]})
        return chunks

    async def _ask_policy(
        self, infer: Infer, slots: np.ndarray, flat: Flat, real: int
    ) -> list[np.ndarray]:
        service, rows = self._service, len(infer.mask)
        masks = None if self._game_policy is None else self._action_masks(infer, flat, real)
        if service.policy is None or (self._actions.space is not None and not real):
            chunks = self._actions.draw(rows, masks)
        else:
            obs = _nest(flat) if 1 in infer.reuse.tobytes() else deepcopy(infer.obs)
            request = AgentRequest(
                obs,
                infer.mask,
                infer.env_indices,
                first=np.zeros(rows, bool),  # which a policy is not told
                infos={},
                connections=np.full(rows, self._connection),
                policy=self._game_policy,
                agents=self._agents_at(slots),
                action_masks=masks,
            )
            kind = self._kind(), *obs["images"], *obs["states"]
            chunks = await service.call("policy", kind, self._run_policy, request)
        service.stats.batched(real)
        if service.options.inference_seconds(rows):
            await asyncio.to_thread(service.options.simulate_inference, rows)
        return chunks

    def _action_masks(self, infer: Infer, flat: Flat, real: int) -> np.ndarray | None:
        """For all the rows of an infer, whose infos are only those of the real ones."""
        if _MASKS in flat:
            return flat[_MASKS].copy()
        of_real = action_masks_in(None, nested(self._infos.read(infer.infos or {}, real)))
        if not isinstance(of_real, np.ndarray):
            return None
        masks = np.ones((len(infer.mask), *of_real.shape[1:]), of_real.dtype)
        masks[infer.mask] = of_real
        return masks

    def _agents_at(self, slots: np.ndarray) -> np.ndarray | None:
        return None if self._game_policy is None else self._agents.take(slots)

    def _run_policy(self, request: AgentRequest) -> list[np.ndarray]:
        with self._service.stats.times["act"]:
            answer = self._agent.act(request)
            return self._actions.read(answer, len(request), masks=request.action_masks)

    async def fed_back(self, feedback: Feedback, slots: np.ndarray, number: int) -> None:
        self.busy_seconds = 0.0
        if self._under_agent is not None:
            await self._under_agent.fed_back(feedback, slots, number)
        if not self._keeps_observations or 1 not in feedback.mask.tobytes():
            return
        results = results_of(feedback, slots)
        results.observations = take(self._flatten(feedback.obs), feedback.mask)
        self._fed_back.put(results.env_ids, len(results.env_ids), results.observations)
        if self._service.hook is None:
            return
        steps = self._ledger.settle(results)
        if len(steps.restarted_env_ids):
            self._agent.envs_gone(self._ledger.last_extras(steps.restarted_env_ids)["env_ids"])
        if steps:
            transitions = AgentSteps(
                env_ids=steps.extras["env_ids"],
                observations=_nest(steps.observations),
                actions=self._actions.nest([leaf.swapaxes(0, 1) for leaf in steps.actions]),
                rewards=steps.rewards,
                next_observations=_nest(steps.next_observations),
                terminated=steps.terminated,
                truncated=steps.truncated,
                infos={},
                extras={},
                steps=steps.steps,
                restarted_env_ids=NO_ENVS,
                versions=np.zeros(len(steps), int),
                connection=self._connection,
                agents=self._agents_at(steps.env_ids),
            )
            self._agent.learn(transitions)
        await self._call_hook()

    def first_unlearned(self) -> int | None:
        return None if self._under_agent is None else self._under_agent.first_unlearned()

    async def wait_for_learner(self) -> None:
        await self._empty_into_hook()
        if self._under_agent is not None:
            await self._under_agent.wait_for_learner()

    async def close(self) -> None:
        if self._under_agent is not None:
            await self._under_agent.close()
        if self._service.ending.failure is None:
            with suppress(Stopping, Mismatch):
                await self._empty_into_hook()

    async def _empty_into_hook(self) -> None:
        self._agent.connection_gone(self._connection)
        await self._call_hook()

    async def _call_hook(self) -> None:
        if self._for_hook:
            began, due = time.perf_counter(), self._for_hook.copy()
            self._for_hook.clear()
            await self._service.call("hook", self._kind(), self._run_hook, due)
            self.busy_seconds = time.perf_counter() - began

    def _run_hook(self, due: list[Transitions]) -> None:
        assert self._service.hook is not None
        with self._service.stats.times["hook"]:
            for transitions in due:
                self._service.hook(transitions)

    def _kind(self) -> Hashable:
        """Equal for clients that have the same observations and actions."""
        return *self._turns.form.items(), *self._stated_actions

    def _flatten(self, obs: dict[str, Any]) -> Flat:
        if not len(obs["text"]):
            return {}
        return {
            (group, name): obs[group] if group == "text" else obs[group][name]
            for group, name in self._turns.form
        }


def _nest(flat: Flat) -> dict[str, Any]:
    obs: dict[str, Any] = {"images": {}, "states": {}}
    for (group, name), array in flat.items():
        if group != "text":
            obs[group][name] = array
    return obs | {"text": flat["text", ""]}
