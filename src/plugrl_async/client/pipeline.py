"""Stream an engine to a server: connect, start a conversation, and connect again if it is lost."""

import asyncio
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Any

from gymnasium.vector import AutoresetMode
from loguru import logger

from plugrl_async._base import network
from plugrl_async.client.conversation import Conversation, check_horizon
from plugrl_async.client.link import Disconnected, Link, ServerStopped
from plugrl_async.client.plan import Plan, check_fit, check_game, make_plan
from plugrl_async.client.run import Run
from plugrl_async.client.stopping import GRACE, Stopper
from plugrl_async.errors import ConfigError, ServerError
from plugrl_async.protocol import codec, messages
from plugrl_async.protocol.spaces import check_action_space
from plugrl_async.vector.waiting import Quorum

_POLL = 0.25  # seconds. Each exchange also looks for a stop


class Reason(StrEnum):
    """Why a run has ended, as its summary says."""

    FINISHED = "finished"
    SERVER_STOPPED = "server stopped"


class Pipeline:
    """Drives the envs of a run on a server's actions.

    Args:
        run: Its envs have just been reset.
        url: The server's.
        should_stop: Is asked often.
        on_metadata: Gets the metadata of each server that answers, and may raise to refuse it.
    """

    def __init__(
        self,
        run: Run,
        url: str,
        should_stop: Callable[[], bool],
        on_metadata: Callable[[messages.ServerMetadata], None] = lambda metadata: None,
    ) -> None:
        if run.envs.autoreset_mode is not AutoresetMode.SAME_STEP:
            raise ConfigError("Streaming needs envs with autoreset_mode='SameStep'.")
        run.options.check_client(run.envs.num_envs // run.settings.rows_per_env)
        check_action_space(run.envs.single_action_space)
        run.envs.source.refuse_wild_rewards(if_restarting=True)
        run.envs.source.tell_unscaled_returns()
        self._run, self._url, self._on_metadata = run, url, on_metadata
        self._stopper = Stopper(should_stop)
        self._link: Link | None = None
        self._conversation: Conversation | None = None  # of the latest connection

    async def run(self) -> str:
        """Stream until told to stop, or until the server stops. Returns the `Reason`'s value."""
        source = self._run.envs.source
        with source.watched() as failed:
            connecting = asyncio.create_task(self._keep_connected())
            watching = asyncio.create_task(self._watch())
            try:
                endings: list[asyncio.Future[Any]] = [connecting, watching, failed]
                ended, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
                source.absorb()  # which raises if an env has failed
                if watching in ended:
                    watching.result()
                reason = connecting.result()
                await source.ready_async(Quorum(), GRACE)
                self._run.take(source.table.all)
                return reason.value
            finally:
                connecting.cancel()
                watching.cancel()
                await asyncio.wait([connecting, watching])
                self._run.connection_ended("the run ended first")

    async def _watch(self) -> None:
        """Do what cannot wait for the server. It ends only if something raises."""
        while True:
            if not self._stopper.check() and self._link is not None:
                self._link.warn_if_late()
            self._run.record_waiting()
            await asyncio.sleep(_POLL)

    async def _keep_connected(self) -> Reason:
        run, delays = self._run, network.backoff()
        limit: float | None = run.options.connect_timeout  # only for the first connection
        async with self._stopper.limiting():
            while (ending := await self._connect(delays, limit)) is not None:
                limit = None
                run.connection_ended(str(ending) or "the server stopped")
                if isinstance(ending, Disconnected):
                    logger.warning(f"Lost the server: {ending}. Reconnecting.")
                    run.stats.reconnects += 1
                    run.stats.event("reconnect", str(ending))
                elif run.options.reconnect_on_server_stop:
                    logger.info("The server's run has ended. Waiting for another.")
                else:
                    return Reason.SERVER_STOPPED
                if self._was_answered():
                    delays = network.backoff()
                await self._stopper.wait_for(asyncio.sleep(next(delays)), 0)
        return Reason.FINISHED

    def _was_answered(self) -> bool:
        return self._conversation is not None and self._conversation.answered

    async def _connect(self, delays: Iterator[float], limit: float | None) -> Exception | None:
        """One connection, from start to end. Returns what ended it, or None if the run stopped."""
        run, stopper, self._conversation = self._run, self._stopper, None
        spaces = run.envs.single_observation_space, run.envs.single_action_space
        opening = Link.open(self._url, run.options, *spaces, run.settings.game, delays, limit)
        link = self._link = await stopper.wait_for(opening, 0)
        doubt, lockstep = None, False
        try:
            greeting = await stopper.wait_for(link.receive(lambda: "the server's metadata."), 0)
            plan, doubt = self._plan_for(messages.read_metadata(codec.decode(greeting)))
            if lockstep := plan.lockstep:
                link.never_give_up()  # reconnecting would end its run
            self._conversation = Conversation(run, plan, link, stopper)
            # As a task of its own, each wake-up resumes it without passing through its callers.
            await asyncio.create_task(self._conversation.run())
            return None
        except (Disconnected, ServerStopped) as ending:
            if doubt and not self._was_answered():
                raise ServerError(f"The server closed before its first action. {doubt}") from None
            unserved = isinstance(ending, ServerStopped) and run.stats.first_step is None
            if lockstep and unserved and not run.options.reconnect_on_server_stop:
                raise ServerError(
                    "The server stopped before its first action. It may have too few env slots "
                    "free: the envs of all clients must add up to its num_envs."
                ) from None
            return ending
        finally:
            await link.close()

    def _plan_for(self, metadata: messages.ServerMetadata) -> tuple[Plan, str | None]:
        """Also returns why the server may not suit these envs, if there is such a doubt."""
        run, envs = self._run, self._run.envs
        check_horizon(run.settings, metadata.action_horizon)
        self._on_metadata(metadata)
        check_game(metadata, run.options, run.settings.game)
        if doubt := check_fit(metadata, envs.num_envs, envs.source.actions):
            run.warn_once(doubt)
        plan = make_plan(metadata, run.options, run.settings, envs.num_envs, envs.skip)
        shown = network.without_secrets(self._url)
        shown += f" for the policy {run.settings.game.name}" if run.settings.game else ""
        logger.info(f"Connected to {shown} ({metadata.description}): {plan.describe()}.")
        run.reports.tell(plan.step_info)
        run.infos.want(plan.info_keys)
        return plan, doubt
