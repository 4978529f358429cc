"""Step many Gymnasium envs without waiting for the slowest.

Names load on first use, so that `plugrl-async --help` imports neither NumPy nor Gymnasium.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plugrl_async.vector.base import Batch as Batch
    from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping as AsyncVectorEnvWithSkipping
    from plugrl_async.vector.engine import make_vec as make_vec

__version__ = "0.1.0"

_HOMES = {
    "AsyncVectorEnvWithSkipping": "vector.engine",
    "Batch": "vector.base",
    "make_vec": "vector.engine",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
