"""One policy's agents as a vector env, for the client and the statistics."""

import numpy as np

from plugrl_async.games.agent_rows import AgentRows, RowQuorum
from plugrl_async.vector.env import SkippingVectorEnv
from plugrl_async.vector.waiting import Quorum


class AgentsOfPolicy(SkippingVectorEnv):
    """It skips as the engine of its games does. Those are reset through that engine."""

    source: AgentRows

    def __init__(self, rows: AgentRows, engine: SkippingVectorEnv) -> None:
        super().__init__(rows, 0.0, engine.max_lag, "last", True, False)
        self._engine, self._skip = engine, engine.skip

    def quorum(
        self, among: np.ndarray | None, leave: int, at_least: int, max_lag: int | None
    ) -> Quorum:
        """`leave` counts games, and `at_least` rows."""
        of_games = self._engine.quorum(self.source.games_of(among), leave, 0, max_lag)
        return RowQuorum(among, leave, at_least, of_games=of_games, counts_lag=self.counts_lag)
