"""What all the connections of a server share, and how they call a policy or a hook."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plugrl_async.policies.agent import Mismatch
from plugrl_async.server.agent_service import AgentService
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.stats import ServerStats
from plugrl_async.server.user_code import Ending, Stopping, UserThread, asks_to_stop

_MAX_KINDS = 1024


@dataclass
class Service:
    options: ServerOptions
    name: str  # of the policy, for clients
    policy: Callable[..., Any] | None
    hook: Callable[..., None] | None
    agents: AgentService | None
    rng: np.random.Generator
    thread: UserThread  # one for a policy and its hook, so that they need no locks
    ending: Ending
    stats: ServerStats
    _served: dict[str, set[Hashable]] = field(default_factory=dict)

    async def call(
        self, role: str, kind: Hashable, function: Callable[..., Any], *args: Any
    ) -> Any:
        """Run the policy or the hook, for a client of this `kind` of observations and actions.

        An exception ends the server, unless it is on a new kind and others have worked.
        """
        served = self._served.setdefault(role, set())
        result, error = await self.thread.call(function, *args)
        if error is None:
            if len(served) < _MAX_KINDS:
                served.add(kind)
            return result
        if served and kind not in served and not asks_to_stop(error):
            raise Mismatch(
                f"The {role} raised {error!r:.500}. This client's observations or actions differ "
                "from those that it has served. Start the collector with the same env."
            )
        raise self.ending.because_of(error)

    def check_going(self) -> None:
        if self.ending.event.is_set():
            raise Stopping
