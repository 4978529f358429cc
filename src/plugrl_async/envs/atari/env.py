"""An Atari game under one protocol, driving ALE directly.

It gives the frames, rewards and episode ends of the plain wrappers that the protocol names, which
apply in this order: no-ops, frame skip, an episode per life, FIRE, gray frames, clipping, stack.
"""

from functools import cache
from typing import Any

import gymnasium
import numpy as np
from ale_py import Action
from gymnasium import spaces
from gymnasium.utils import seeding

from plugrl_async.envs.atari import starts
from plugrl_async.envs.atari.emulator import load, make_emulator
from plugrl_async.envs.atari.frames import make_frames
from plugrl_async.envs.atari.protocols import Cartridge, Protocol
from plugrl_async.envs.snapshots import ale as emulator_states
from plugrl_async.envs.snapshots.generators import generator_in, generator_state
from plugrl_async.envs.snapshots.stack import release_of

_OF_THE_GAME = (
    *("game_score", "_newest", "_lives", "_played", "_game_over", "_switched_on", "_unreported"),
    *("_stores_first_start", "_np_random_seed"),
)
"""The attributes that a snapshot holds as they are."""
_action_sets: dict[Cartridge, list[Any]] = {}  # each game's own


@cache
def _stack_of(count: int, side: int) -> tuple[spaces.Box, list[np.ndarray]]:
    """Its space, and for each place of the newest frame in a ring, the order of all."""
    orders = [np.roll(np.arange(count), -k - 1) for k in range(count)]
    return spaces.Box(0, 255, (count, side, side), np.uint8), orders


class AtariEnv(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 15, "scores_games": True}

    def __init__(
        self, game: Cartridge, protocol: Protocol, render: bool = False, players: int = 1
    ) -> None:
        """`players` is the number of envs in the run that play this game."""
        self._game, self._protocol = game, protocol
        self._stores_first_start = players >= starts.WORTH_RESETS
        # PlugRL's servers expect a total for each life, which is a score only if it is unclipped.
        by_game = protocol.style != "plugrl" or protocol.clip_rewards
        self.metadata = {**self.metadata, "logs_games": by_game}
        self._sticky = protocol.sticky_actions or 0.0
        self.ale = make_emulator(self._sticky, protocol.max_frames)
        self.render_mode = "rgb_array" if render else None
        self._power_on: Any = None
        # ALE takes the seed of sticky actions only when it loads a ROM, so that load can wait.
        if not self._sticky or game not in _action_sets:
            self._load(None)
        own = _action_sets[game]
        self._actions = [*map(Action, range(18))] if protocol.full_action_space else own
        self._fires = protocol.fire_reset and Action.FIRE in self._actions
        self.observation_space, self._orders = _stack_of(protocol.frame_stack, protocol.screen_size)
        self.action_space = spaces.Discrete(len(self._actions))
        self._ring = np.zeros(self.observation_space.shape, np.uint8)
        self._newest = 0
        self._out: np.ndarray | None = None
        self._lives, self._played = 0, False
        self.game_score = 0.0  # so far, and unclipped
        self._game_over = self._switched_on = True
        self._unreported: float | None = None  # the score of a game that ended inside a reset

    def _load(self, seed: int | None) -> None:
        if seed is None:
            seed = int(np.random.SeedSequence().generate_state(1).view(np.int32)[0])
        self.ale.setInt("random_seed", seed)
        load(self.ale, self._game)
        self._power_on = self.ale.cloneState(include_rng=True)
        self._frames = make_frames(self.ale, self._game.rom, self._protocol)
        _action_sets[self._game] = self.ale.getMinimalActionSet()

    def get_action_meanings(self) -> list[str]:
        return [action.name for action in self._actions]

    def set_observation_buffer(self, buffer: np.ndarray) -> None:
        self._out = buffer

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start a new game, or with an episode per life, go on with the next life."""
        if seed is not None:
            ours, ales = np.random.SeedSequence(seed).generate_state(2)  # as ALE's own env does
            self._np_random, self._np_random_seed = seeding.np_random(int(ours))[0], seed
            if self._sticky:
                self._load(int(ales.view(np.int32)))
            else:
                self.ale.restoreState(self._power_on)
            self._game_over, self._switched_on, self._unreported = True, True, None
        elif self._power_on is None:
            self._load(None)
        self._begin_episode()
        for action in self._actions[1:3] if self._fires else ():
            if any(self._advance(action)[1:]):  # the wrappers show the picture from before
                frame = self._ring[self._newest].copy()
                self._note_unreported()
                self._begin_episode()
                self._ring[self._newest] = frame
        frame = self._ring[self._newest].copy()
        self._ring[:] = frame if self._protocol.stack_padding == "reset" else 0
        self._ring[self._newest] = frame
        return self._observe(), {"lives": self._lives}

    def _begin_episode(self) -> None:
        if self._protocol.episodic_life and not self._game_over:
            self._skip(Action.NOOP)
            self._note_unreported()
        if not self._protocol.episodic_life or self._game_over or self.ale.game_over():
            self._ring[self._newest] = self._frames.first(self._new_game())
        self._lives, self._game_over = self.ale.lives(), False

    def _note_unreported(self) -> None:
        if self._played and self.ale.game_over():
            self._unreported = self.game_score

    def _new_game(self) -> np.ndarray:
        """Returns its screen."""
        ale, protocol = self.ale, self._protocol
        noops = int(self.np_random.integers(1, protocol.noop_max + 1)) if protocol.noop_max else 0
        # Finding out whether stored starts are exact takes many resets' time. A large run does that
        # as it starts, and a small one, which may be over soon, only for its second games.
        afresh = self._switched_on and not self._stores_first_start
        afresh |= self.render_mode is not None and not noops  # a stored start has no screen to show
        stored = None if afresh else starts.find(self._game, protocol)
        self._switched_on, self._played, self.game_score = False, False, 0.0
        if stored is not None and stored.restore(ale, noops, self._sticky):
            return self._frames.screen() if noops else stored.screen
        ale.reset_game()
        for _ in range(noops):
            self.game_score += ale.act(Action.NOOP)
            if ale.game_over():
                ale.reset_game()
        return self._frames.screen()

    def _skip(self, action: Any) -> float:
        """Emulate one step, and put its picture in the newest place of the ring."""
        ale, frames, reward = self.ale, self._frames, 0.0
        blind_at_end = self._protocol.style == "gymnasium"  # it ignores a game's last screen
        for left in range(self._protocol.frame_skip - 1, -1, -1):
            reward += ale.act(action)
            over = ale.game_over()
            if left < 2 and not (over and blind_at_end):
                frames.grab(1 - left)
            if over:
                break
        self._ring[self._newest] = frames.pooled(with_older=over and blind_at_end and not left)
        self.game_score += reward
        return reward

    def _advance(self, action: Any) -> tuple[float, bool, bool]:
        ale = self.ale
        reward = self._skip(action)
        terminated, truncated = ale.game_over(with_truncation=False), ale.game_truncated()
        self._game_over = terminated or truncated
        lives, self._lives = self._lives, ale.lives()
        lost_life = self._protocol.episodic_life and 0 < self._lives < lives
        return reward, terminated or lost_life, truncated

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(self._actions):
            raise ValueError(f"The action {action} is outside {self.action_space}.")
        self._newest, self._played = (self._newest + 1) % len(self._orders), True
        reward, terminated, truncated = self._advance(self._actions[action])
        if reward and self._protocol.clip_rewards:
            reward = 1.0 if reward > 0 else -1.0
        info: dict[str, Any] = {"lives": self._lives}
        if self._game_over:
            info["game_score"] = self.game_score
        elif terminated and self._unreported is not None:
            info["game_score"], self._unreported = self._unreported, None
        return self._observe(), reward, terminated, truncated, info

    def info_at_step_limit(self) -> dict[str, Any]:
        """With an episode per life, the game goes on after the limit."""
        return {} if self._protocol.episodic_life else {"game_score": self.game_score}

    def snapshot_kind(self) -> str:
        if self._power_on is None:
            self._load(None)
        emulator_states.check_can_save(self.ale, self._game.rom)
        parts = self._game, self._protocol, type(self._frames).__name__, release_of("ale_py")
        return ", ".join(map(str, parts))

    def get_snapshot(self) -> Any:
        return (
            emulator_states.save(self.ale),
            self._frames.save(),
            self._ring.tobytes(),
            generator_state(self._np_random),
            [getattr(self, name) for name in _OF_THE_GAME],
        )

    def set_snapshot(self, snapshot: Any) -> None:
        emulator, frames, ring, generator, values = snapshot
        emulator_states.restore(self.ale, emulator)
        self._frames.restore(frames)
        self._ring.data.cast("B")[:] = ring
        self._np_random = generator_in(generator, self._np_random)
        vars(self).update(zip(_OF_THE_GAME, values, strict=True))

    def _observe(self) -> np.ndarray:
        out, self._out = self._out, None
        return self._ring.take(self._orders[self._newest], axis=0, out=out, mode="clip")

    def render(self) -> Any:
        return self.ale.getScreenRGB()
