"""`collect`: stream any envs to a server from Python."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

from plugrl_async._base import network
from plugrl_async._base.system import run_loop
from plugrl_async.client.options import ClientOptions
from plugrl_async.client.pipeline import Pipeline
from plugrl_async.client.run import Run, RunSettings
from plugrl_async.errors import ConfigError
from plugrl_async.recording.stats import Stats
from plugrl_async.recording.summary import summarize
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.env import SkippingVectorEnv


def collect(
    envs: Sequence[Callable[[], Any]] | SkippingVectorEnv,
    server: str,
    *,
    seed: int | None = None,
    text: str = "",
    replan_steps: int | None = None,
    num_steps: int | None = None,
    num_episodes: int | None = None,
    duration: float | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Step envs on a PlugRL server's actions until a limit, `stop` or the server ends the run.

    Args:
        envs: Env factories, or an engine with `autoreset_mode="SameStep"`, which is left open.
        server: A host and port, or a ws:// or wss:// URL.
        seed: For the first reset. Env `i` gets `seed + i`.
        text: What every row says on the wire, such as a task's instruction.
        replan_steps: How much of each action chunk is run. Default: all of it.
        num_steps: Stop after this many env steps. Steps in flight still finish.
        num_episodes: Stop after this many episodes.
        duration: Stop after this many seconds.
        stop: Stop once this is set.
        options: The client's, such as `pipeline`, and with factories the engine's, such as `skip`.

    Returns:
        The summary that the command line prints with `--json`.

    Raises:
        ConfigError: An argument cannot work, or the envs do not suit the server.
        ServerError: The server cannot be reached at the start, or has refused this client.
        ProtocolError: The server has sent something malformed.
        EnvError: An env has failed, and restarts are off.
    """
    url = network.url_for(server, None)
    client = ClientOptions(
        **{f.name: options.pop(f.name) for f in fields(ClientOptions) if f.name in options}
    )
    if replan_steps is not None and replan_steps < 1:
        raise ConfigError(f"replan_steps must be 1 or more, not {replan_steps}.")
    stats = Stats()
    with ExitStack() as stack:
        if not isinstance(envs, SkippingVectorEnv):
            engine = AsyncVectorEnvWithSkipping(envs, autoreset_mode="SameStep", **options)
            envs = stack.enter_context(engine)
        elif options:
            raise ConfigError(f"The engine exists already, so {sorted(options)} cannot apply.")
        stats.attach(envs)
        stack.callback(envs.source.taps.remove, stats)
        infos = envs.reset(seed=seed)[1]

        def should_stop() -> bool:
            return bool(stop and stop.is_set()) or stats.reached(num_steps, num_episodes, duration)

        run = Run(envs, infos, client, RunSettings(text, replan_steps), stats)
        reason = run_loop(Pipeline(run, url, should_stop).run())
    return {**summarize([stats.snapshot()]), "reason": reason}
