"""Place actors on a Ray cluster, and `make_ray_vec` on top of that."""

import os
import secrets
import signal
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from plugrl_async._base import network
from plugrl_async._base.loading import require
from plugrl_async._base.system import run_loop, usable_cores
from plugrl_async.errors import ConfigError, EnvError, ServerError
from plugrl_async.remote.vector_env import RemoteVectorEnv


class RayCluster:
    """Joins a cluster, or starts a local one. Leaves as it found things."""

    def __init__(self, address: str | None) -> None:
        require("ray", "ray")
        address = address or os.environ.get("RAY_ADDRESS")
        if address is None:  # Ray's switch for a cluster that stays on loopback
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        self.ray: Any = ray
        self._ours = not ray.is_initialized()
        self._actors: list[Any] = []
        if self._ours:
            handler = signal.getsignal(signal.SIGTERM)
            local = {"include_dashboard": False, "num_cpus": usable_cores()}
            try:
                ray.init(address or "local", logging_level="error", **({} if address else local))  # type: ignore[arg-type]
            except (ConnectionError, ValueError) as error:
                raise ServerError(f"The Ray cluster {address} cannot be joined: {error}") from None
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray's own would exit without flushing

    def share(self, actors: int, num_workers: int | None) -> tuple[int, float]:
        """Workers per actor, and the CPUs to reserve for it.

        Half its share is reserved, so that a lost node's actors can move to the other nodes.
        """
        sizes = [node["Resources"].get("CPU", 0) for node in self.ray.nodes() if node["Alive"]]
        share = min(sum(sizes) / actors, max(sizes))
        cores = num_workers or max(1, int(share))
        cpus = min(cores, share) / 2
        return cores, int(cpus) if cpus > 1 else cpus

    def place(self, kind: type, cpus: float, *args: Any, restarts: int = 0) -> Any:
        options = {"num_cpus": cpus, "scheduling_strategy": "SPREAD", "max_restarts": restarts}
        self._actors.append(self.ray.remote(kind).options(**options).remote(*args))
        return self._actors[-1]

    def close(self) -> None:
        while self._actors and self.ray.is_initialized():
            self.ray.kill(self._actors.pop())
        if self._ours:
            self.ray.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _HostActor:
    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], token: str, options: dict[str, Any]
    ) -> None:
        import ray

        from plugrl_async.remote.host import EnvHost
        from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping

        host = EnvHost(AsyncVectorEnvWithSkipping(env_fns, **options), token)
        address = ray.util.get_node_ip_address()
        sock = network.listen(address, 0)
        self._url = network.url_for(address, sock.getsockname()[1])
        threading.Thread(target=run_loop, args=(host.serve(sock),), daemon=True).start()

    def url(self) -> str:
        return self._url


class _RayVectorEnv(RemoteVectorEnv):
    cluster: RayCluster

    def close(self, **kwargs: Any) -> Any:  # type: ignore[override]
        try:
            return super().close(**kwargs)
        finally:
            self.cluster.close()


def make_ray_vec(
    env_fns: Sequence[Callable[[], Any]],
    num_actors: int,
    *,
    address: str | None = None,
    engine_options: dict[str, Any] | None = None,
    **options: Any,
) -> RemoteVectorEnv:
    """Make one vector env over Ray actors, which each host a share of the envs.

    Ray only places and restarts the actors. Rows travel as they do from any env host.

    Args:
        env_fns: Functions that each make an env.
        num_actors: How many hosts to start.
        address: Of the Ray cluster. Default: RAY_ADDRESS, or a new local cluster.
        engine_options: For the engine in each actor.
        options: For `RemoteVectorEnv`, such as `skip`.

    Raises:
        ConfigError: An argument cannot work, or the `ray` extra is missing.
    """
    if not 1 <= num_actors <= len(env_fns):
        raise ConfigError(f"num_actors must be from 1 to {len(env_fns)}, not {num_actors}.")
    cluster, token = RayCluster(address), secrets.token_hex(16)
    try:
        on_error = options.get("on_error", "raise")
        engine = {"skip": options.get("skip", 0.0), "on_error": on_error, **(engine_options or {})}
        engine["_cores"], cpus = cluster.share(num_actors, engine.get("num_workers"))
        restarts = -1 if on_error == "restart" else 0
        actors = [
            cluster.place(
                _HostActor, cpus, [env_fns[i] for i in part], token, engine, restarts=restarts
            )
            for part in np.array_split(np.arange(len(env_fns)), num_actors)
        ]
        try:
            cluster.ray.get([actor.url.remote() for actor in actors])
        except cluster.ray.exceptions.RayError as error:
            raise EnvError(f"An actor could not build its envs: {error}") from None
        envs = _RayVectorEnv(
            [partial(_locate, cluster.ray, a) for a in actors], token=token, **options
        )
    except BaseException:
        cluster.close()
        raise
    envs.cluster = cluster
    return envs


def _locate(ray: Any, actor: Any) -> str:
    try:
        return ray.get(actor.url.remote(), timeout=2)
    except ray.exceptions.RayError as error:
        raise ConnectionError(f"its actor is away: {error}") from None
