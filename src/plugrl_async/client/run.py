"""What a streaming run keeps from one connection to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from loguru import logger

from plugrl_async.client.episode_reports import EpisodeReports
from plugrl_async.client.info_encoding import ShownInfos
from plugrl_async.client.options import ClientOptions
from plugrl_async.client.receipts import Receipts
from plugrl_async.protocol.games import GamePolicy
from plugrl_async.protocol.observation import WireFormat
from plugrl_async.recording.stats import Stats
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.env import SkippingVectorEnv

LEARNER_SECONDS = 20.0
_DISCONNECTED = "their connection was lost"


@dataclass(frozen=True)
class RunSettings:
    """What a run's caller decides, beside the `ClientOptions` that users set.

    Attributes:
        text: What the rows say on the wire: one text for all envs, or one for each.
        replan_steps: How much of each chunk is run. Default: all.
        wanted: A mask of the envs that still need actions, which the caller may change.
        restarts_in_lockstep: The user accepts that a lockstep server is sent restart markers.
        learner_seconds: How long a stopping run waits to hear that its last steps are learned.
        game: If the rows are the agents of games, their policy.
        agents: The names of those of one game.
    """

    text: str | Sequence[str] = ""
    replan_steps: int | None = None
    wanted: np.ndarray | None = None
    restarts_in_lockstep: bool = True
    learner_seconds: float | None = LEARNER_SECONDS
    game: GamePolicy | None = None
    agents: Sequence[str] = ()

    @property
    def rows_per_env(self) -> int:
        return len(self.agents) or 1


class Run:
    """Invariant: an env is in one of three states.

    Idle, it holds an observation and needs an infer. Running and `owed`, it has an action of the
    present connection, and owes its feedback. Running and not owed, it has an action of an earlier
    connection: its result is recorded, but never fed back. Or it is an agent that waits for its
    first turn.
    """

    def __init__(
        self,
        envs: SkippingVectorEnv,
        reset_infos: Mapping[str, Any],
        options: ClientOptions,
        settings: RunSettings,
        stats: Stats,
    ) -> None:
        self.envs, self.options, self.settings, self.stats = envs, options, settings, stats
        self.wire = WireFormat(envs.source.table.tree, settings.text)
        self.receipts = Receipts(stats)
        self.infos = ShownInfos(envs.num_envs, reset_infos)
        self.reports = EpisodeReports(envs.num_envs, envs.metadata)
        self.owed = np.zeros(envs.num_envs, bool)
        self._warnings: set[str] = set()
        self._last_look = envs.source.table.none, stats.steps.copy()  # of `record_waiting`

    def take(self, among: np.ndarray, counts_lag: bool = False) -> tuple[Delivery, np.ndarray]:
        """Deliver what has finished. Also returns the mask of the envs that owe feedback for it."""
        delivery = self.envs.source.take(among, counts_lag)
        self.infos.note(delivery)
        self.reports.note(delivery)
        fed = delivery.mask & self.owed
        self.owed ^= fed
        if fed.tobytes() != delivery.mask.tobytes():
            self._lose((delivery.mask ^ fed) > delivery.reset_only)
        for i in delivery.extras:
            if delivery.restarted[i] and delivery.earlier_steps(i):
                self.receipts.lost(np.array([i]), "their env failed during the chunk")
        return delivery, fed

    def record_waiting(self) -> None:
        """Record the results that have been waiting since the last call.

        A result is taken when its group's turn comes. That can be long after its step, if the
        server is away or learning, or if another env is slow. An episode that it ends must be in
        the dataset all the same.
        """
        source, (finished_before, steps_before) = self.envs.source, self._last_look
        source.absorb()
        waiting = source.table.finished & finished_before & (self.stats.steps == steps_before)
        self._last_look = source.table.finished.copy(), self.stats.steps.copy()
        if waiting.any():
            source.record_early(waiting)
            self._lose(waiting > (self.owed | source.table.rows.reset_only))

    def _lose(self, steps: np.ndarray) -> None:
        """These envs have made steps that no feedback will tell of."""
        if steps.any():
            self.receipts.lost(np.flatnonzero(steps), _DISCONNECTED)

    def connection_ended(self, why: str) -> None:
        self.owed[:] = False
        self.receipts.connection_ended(why)

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            logger.warning(text)
