"""Serve an agent or a policy to any number of PlugRL clients."""

import asyncio
import itertools
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from plugrl_async._base import network
from plugrl_async._base.flags import read_keywords
from plugrl_async._base.loading import load_callable
from plugrl_async._base.serving import Access, run_server, serving
from plugrl_async._base.system import allow_descriptors, free_descriptors
from plugrl_async.errors import ConfigError, ServerError
from plugrl_async.policies.agent import Agent
from plugrl_async.policies.functions import PolicyRequest, Transitions, load_agent, load_code
from plugrl_async.policies.loading import load_model
from plugrl_async.policies.model import ModelAgent
from plugrl_async.server.agent_run import AgentRun
from plugrl_async.server.agent_service import AgentService, check_agent
from plugrl_async.server.connection import Connection
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.service import Service
from plugrl_async.server.stats import ServerMetrics, ServerStats
from plugrl_async.server.user_code import Ending, UserThread


class PolicyServer:
    def __init__(
        self,
        options: ServerOptions,
        policy: Callable[[PolicyRequest], Any] | None = None,
        hook: Callable[[Transitions], None] | None = None,
        agent: Agent | None = None,
        cores: int | None = None,
        run_dir: Path | None = None,
    ) -> None:
        """`cores` is what this server and its envs may use of the machine. Default: all.

        `run_dir` is that of the command which has embedded this server.
        """
        options.check_server()
        self._options, self._access = options, _access(options)
        self._rng = np.random.default_rng(options.seed)
        if options.agent:
            agent = load_agent(options.agent, read_keywords(options.agent_kwargs, "--agent-kwargs"))
        elif policy is None and (path := options.model_file()):
            agent = load_model(path, options, self._rng, cores)
        elif policy is None and options.policy:
            keywords = read_keywords(options.policy_kwargs, "--policy-kwargs")
            policy = load_code(options.policy, keywords)
        if agent is not None or options.agent:
            check_agent(agent)
        has_users_agent = agent is not None and not isinstance(agent, ModelAgent)
        for name in ("evaluating", "exp_name", "tensorboard"):
            if getattr(options, name) and not has_users_agent:
                raise ConfigError(f"--{name.replace('_', '-')} is for an --agent.")
        self._policy, self._agent, self._run_dir = policy, agent, run_dir
        self._hook = hook or (load_callable(options.hook) if options.hook else None)
        unnamed = "random" if policy is None else "custom"
        self.name = (
            options.agent or options.policy or (unnamed if agent is None else type(agent).__name__)
        )
        self._ending = Ending(
            "The policy or hook" if agent is None or options.policy else "The agent"
        )
        self.stats: ServerStats

    def stop(self, signal_number: int | None = None) -> None:
        """Ctrl-C ends the training. Any other signal is a scheduler's, which may start it again."""
        if not self._ending.event.is_set():
            self._ending.is_preempted = signal_number not in (None, signal.SIGINT)
        self._ending.event.set()

    async def serve(self, sock: socket.socket, logs: bool = False) -> None:
        """Until `stop`. If the user's code raised, this then raises."""
        options, agent, ending = self._options, self._agent, self._ending
        self.stats = stats = ServerStats(lambda: None if agent is None else agent.version)
        with ExitStack() as stack:
            if options.metrics_port is not None:
                page = ServerMetrics(options.metrics_host, options.metrics_port, stats)
                logger.info(f"Metrics: {stack.enter_context(closing(page)).url}")
            shared = self._rng, stack.enter_context(closing(UserThread("act"))), ending, stats
            run = stack.enter_context(closing(AgentRun(options, self.name, stats, self._run_dir)))
            agents = None if agent is None else AgentService(agent, options, run, *shared)
            service = Service(options, self.name, self._policy, self._hook, agents, *shared)
            counting = asyncio.create_task(stats.keep_current(logs, run.each_second))
            try:
                await self._serve_clients(service, sock)
                if agents is not None:
                    await agents.finish()
            finally:
                counting.cancel()
                await asyncio.wait([counting])
        if ending.failure is not None:
            raise ServerError(ending.message()) from ending.failure

    async def _serve_clients(self, service: Service, sock: socket.socket) -> None:
        ending, numbers = self._ending, itertools.count()
        connections: dict[Connection, Any] = {}  # with the task of each

        async def handle(client: Any) -> None:
            if ending.event.is_set():
                return await self._say_goodbye(client)
            connections[connection := Connection(service, client, next(numbers))] = (
                asyncio.current_task()
            )
            try:
                await connection.run()
            finally:
                del connections[connection]

        async with serving(handle, sock, self._access):
            acting = service.agents and asyncio.create_task(service.agents.run())
            await ending.event.wait()
            await asyncio.gather(*(x.end(task) for x, task in list(connections.items())))
            if acting:
                await acting

    async def _say_goodbye(self, client: Any) -> None:
        await client.close(*self._ending.close_frame())

    async def turn_away(self, sock: socket.socket, until: asyncio.Event) -> None:
        """After `serve`: tell whoever connects that the run is over."""
        async with serving(self._say_goodbye, sock, self._access):
            await until.wait()

    def run(
        self, stop: threading.Event | None = None, listening: Callable[[str], Any] = bool
    ) -> dict[str, Any]:
        """Listen where the options say, until a signal or `stop`."""
        options = self._options
        with network.listen(options.host, options.port) as sock:
            url = network.url_of(sock, self._access.tls is not None)
            if (short := 2 * options.max_connections + 64 - free_descriptors()) > 0:
                allow_descriptors(int(short))
            logger.info(
                f"Serving {'a random policy' if self.name == 'random' else self.name} on {url}. "
                f"Messages may have up to {options.max_message_mb:g} MiB."
            )
            listening(url)
            run_server(self.serve(sock, logs=True), self.stop, stop)
        return self.stats.summary()


def _access(options: ServerOptions) -> Access:
    if options.require_key and options.no_key:
        raise ConfigError("--require-key and --no-key contradict each other. Give one of them.")
    host, variable = network.host_to_bind(options.host), network.API_KEY_VARIABLE
    needs_key = options.require_key or not (options.no_key or network.is_loopback(host))
    key = network.read_secret(variable) if needs_key else None
    if options.require_key and not key:
        raise ConfigError(f"--require-key needs the key in {variable}.")
    if needs_key and not key:
        raise ConfigError(
            f"Anyone who can reach {host} could use the policy and feed its learner. Set "
            f"{variable} here and on the collectors, or pass --no-key."
        )
    tls = network.server_tls(options.tls_cert, options.tls_key)
    limits = options.max_connections, options.max_message_mb, options.ping_timeout
    return Access(key and f"Api-Key {key}", *limits, tls)


def serve_agent(
    agent: Agent,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    stop: threading.Event | None = None,
    listening: Callable[[str], Any] = bool,
    **options: Any,
) -> dict[str, Any]:
    """Serve an agent until a signal, `stop` or `StopServing`.

    Args:
        agent: It acts for all collectors, and learns from them.
        host: The address to listen on. Beyond loopback, the key in PLUGRL_API_KEY is required.
        port: 0 picks a free one.
        stop: Ends the run once it is set.
        listening: Called with the server's URL once collectors can connect.
        options: Those of `plugrl-async serve-policy`, such as `require_key` or `action_horizon`.

    Returns:
        The server's last figures.

    Raises:
        ConfigError: An argument or an attribute of the agent cannot work.
        ServerError: The agent has raised.
    """
    check_agent(agent)
    known = {f.name for f in fields(ServerOptions) if not f.name.startswith(("policy", "agent"))}
    if unknown := sorted(options.keys() - known):
        raise ConfigError(f"serve_agent has no option {unknown[0]!r}. It has {sorted(known)}.")
    server = PolicyServer(ServerOptions(host=host, port=port, **options), agent=agent)
    return server.run(stop, listening)
