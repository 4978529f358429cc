"""`RemoteVectorEnv`: the envs of one or several hosts as one vector env."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from plugrl_async._base import network
from plugrl_async.errors import ConfigError
from plugrl_async.remote import wire
from plugrl_async.remote.links import Links
from plugrl_async.remote.source import RemoteSource
from plugrl_async.vector import checks
from plugrl_async.vector.env import SkippingVectorEnv
from plugrl_async.vector.options import Skip


class RemoteVectorEnv(SkippingVectorEnv):
    """The envs of one or several hosts, as one vector env. They are numbered through the hosts.

    `close` only detaches. The envs' attributes cannot be read or set.

    Args:
        addresses: Each is "host:port", a ws:// or wss:// URL, or a function that finds the URL.
        skip: As for `AsyncVectorEnvWithSkipping`, like `max_lag`, `dummy`, `copy` and
            `record_episodes`.
        on_error: With "restart", a lost host's episodes are cut, and it may rejoin.
        token: The hosts' token. Default: PLUGRL_ENV_TOKEN.
        tls_ca: The certificate of your own authority, for wss://.
        connect_timeout: Seconds to wait for the hosts at the start.
        host_timeout: Seconds of silence after which a host counts as lost.
        rejoin_timeout: Seconds that a lost host has to come back.

    Raises:
        ConfigError: An argument cannot work, or the hosts' spaces or autoreset modes differ.
        ServerError: A host cannot be reached, or has refused the token.
        NotReady: Another client is driving a host.
    """

    source: RemoteSource

    def __init__(
        self,
        addresses: str | Sequence[str | Callable[[], str]],
        *,
        skip: Skip = 0.0,
        max_lag: int | None = None,
        dummy: Literal["last", "zeros"] = "last",
        copy: bool = True,
        on_error: Literal["raise", "restart"] = "raise",
        token: str | None = None,
        tls_ca: Path | str | None = None,
        connect_timeout: float = 60.0,
        host_timeout: float = 20.0,
        rejoin_timeout: float = 600.0,
        record_episodes: bool = True,
    ) -> None:
        checks.check_skipping(skip, max_lag, dummy)
        listed = [addresses] if isinstance(addresses, str) else list(addresses)
        if not listed or on_error not in ("raise", "restart"):
            raise ConfigError("Give at least one address, and on_error 'raise' or 'restart'.")
        if min(connect_timeout, host_timeout, rejoin_timeout) <= 0:
            raise ConfigError("Timeouts must be above 0.")
        locators = [a if callable(a) else partial(str, network.url_for(a, 8100)) for a in listed]
        links = Links(
            locators, network.read_secret(wire.TOKEN_VARIABLE, token), tls_ca, host_timeout
        )
        rejoin = rejoin_timeout if on_error == "restart" else None
        source = RemoteSource(links, len(listed), connect_timeout, rejoin)
        super().__init__(source, skip, max_lag, dummy, copy, record_episodes)

    def render_png(self, env_id: int, timeout: float | None = None) -> bytes:
        """Return one env's picture as a PNG. Its host must have been started with --render.

        Args:
            env_id: If that env is in a step, the picture is from after that step.
            timeout: The most seconds to wait, or `CallTimeout` is raised.
        """
        self.source.check_open("render")
        ids = checks.env_id_array([env_id], self.num_envs)
        host = next(host for host in self.source.hosts if host.own(ids).all())
        return self.source.ask(host, {"type": "render", "ids": ids - host.first}, timeout)["png"]

    def render(self) -> tuple[Any, ...]:
        """Return each env's picture as an array."""
        pictures = (self.render_png(i) for i in range(self.num_envs))
        return tuple(np.asarray(Image.open(io.BytesIO(png), formats=["PNG"])) for png in pictures)

    def shutdown(self, timeout: float | None = 10.0) -> None:
        """End the hosts, and close.

        Args:
            timeout: The most seconds to wait for each host.

        Raises:
            ConfigError: A host was started without --allow-shutdown.
        """
        self.source.check_open("shutdown")
        for host in self.source.hosts:
            self.source.ask(host, {"type": "shutdown"}, timeout)
        self.close()
