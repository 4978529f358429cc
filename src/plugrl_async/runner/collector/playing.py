"""A collector's games: the rows of each policy, and what the client and the dataset must know."""

import secrets
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plugrl_async.client.options import ClientOptions
from plugrl_async.client.run import Run, RunSettings
from plugrl_async.envs.games.family import PettingZoo
from plugrl_async.games.games import Games
from plugrl_async.games.policy_envs import AgentsOfPolicy
from plugrl_async.protocol.games import GamePolicy
from plugrl_async.recording.files import as_text
from plugrl_async.recording.game_stats import GameStats
from plugrl_async.recording.stats import Stats
from plugrl_async.vector.env import SkippingVectorEnv


@dataclass
class PlayedPolicy:
    envs: AgentsOfPolicy
    stats: Stats
    name: str | None  # for folders of its own. None if it is the game's only policy


class Playing:
    def __init__(
        self, engine: SkippingVectorEnv, family: PettingZoo, stats: GameStats, first_env: int
    ) -> None:
        """`first_env` is the number that the engine's game 0 has in the run."""
        self.games = games = Games(engine.source, family.policy_rule(), family.states)
        stats.follow(games)
        self.policies = []
        for name, rows in games.rows.items():
            envs = AgentsOfPolicy(rows, engine)
            shown = str(name) if len(games.rows) > 1 else None
            self.policies.append(PlayedPolicy(envs, stats.add_policy(envs), shown))
        self._first_env, self._token = first_env, secrets.token_hex(6)

    def about(self, policy: PlayedPolicy, row: int) -> dict[str, Any]:
        """What a dataset says of the episode that this row has just begun."""
        rows = policy.envs.source
        episode = self.games.episodes.of_games[game := rows.game_of.item(row)]
        return {
            "seed": episode.seed,
            "env_seed": episode.last_seed,
            "env_episode": episode.since_last_seed,
            "env_index": self._first_env + game,
            "game": f"{self._token}-{episode.number}",
            "player": as_text(str(rows.agent_of[row])),
            "policy": as_text(str(rows.policy.name)),
        }

    def runs(self, options: ClientOptions, settings: RunSettings, wanted: Any) -> list[Run]:
        """For games that have just been reset.

        Args:
            settings: Those for the games. Each policy gets its own form of them.
            wanted: From a number of rows for each game, to the mask of those that need actions.
        """
        rows = {as_text(str(name)): x for name, x in self.games.rows.items()}
        observation_spaces = {name: x.table.tree.space for name, x in rows.items()}
        action_spaces = {name: x.actions.space for name, x in rows.items()}
        runs = []
        for policy, (name, own) in zip(self.policies, rows.items()):
            own_settings = replace(
                settings,
                text=np.repeat(settings.text, own.per_game).tolist(),
                replan_steps=1,
                wanted=wanted and wanted(own.per_game),
                game=GamePolicy(name, observation_spaces, action_spaces),
                agents=[as_text(str(agent)) for agent in own.policy.agents],
            )
            runs.append(Run(policy.envs, own.take().infos(), options, own_settings, policy.stats))
        return runs
