"""Step many Gymnasium envs without waiting for the slowest.

Names load on first use, so that `plugrl-async --help` imports neither NumPy nor Gymnasium.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plugrl_async.checking.report import EnvReport as EnvReport
    from plugrl_async.checking.trials import check_env as check_env
    from plugrl_async.client.collect import collect as collect
    from plugrl_async.datasets.opening import open_dataset as open_dataset
    from plugrl_async.policies.agent import Agent as Agent
    from plugrl_async.policies.agent import AgentRequest as AgentRequest
    from plugrl_async.policies.agent import AgentSteps as AgentSteps
    from plugrl_async.policies.agent import StopServing as StopServing
    from plugrl_async.policies.functions import PolicyRequest as PolicyRequest
    from plugrl_async.policies.functions import Transitions as Transitions
    from plugrl_async.remote.cluster import make_ray_vec as make_ray_vec
    from plugrl_async.remote.host import serve_envs as serve_envs
    from plugrl_async.remote.vector_env import RemoteVectorEnv as RemoteVectorEnv
    from plugrl_async.runner.base import Runner as Runner
    from plugrl_async.server.server import serve_agent as serve_agent
    from plugrl_async.transitions.records import EpisodeRecord as EpisodeRecord
    from plugrl_async.vector.batch import Batch as Batch
    from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping as AsyncVectorEnvWithSkipping
    from plugrl_async.vector.make_vec import make_vec as make_vec

__version__ = "0.1.0"

_HOMES = {
    "AsyncVectorEnvWithSkipping": "vector.engine",
    "Batch": "vector.batch",
    "make_vec": "vector.make_vec",
    "check_env": "checking.trials",
    "EnvReport": "checking.report",
    "open_dataset": "datasets.opening",
    "Runner": "runner.base",
    "collect": "client.collect",
    "RemoteVectorEnv": "remote.vector_env",
    "serve_envs": "remote.host",
    "make_ray_vec": "remote.cluster",
    "EpisodeRecord": "transitions.records",
    "Agent": "policies.agent",
    "AgentRequest": "policies.agent",
    "AgentSteps": "policies.agent",
    "serve_agent": "server.server",
    "StopServing": "policies.agent",
    "PolicyRequest": "policies.functions",
    "Transitions": "policies.functions",
}
_MODULES = ("envs", "errors", "multiagent", "rollout", "sb3", "wrappers")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
