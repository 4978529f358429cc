"""Atari with PlugRL's preprocessing, driving ALE directly.

It gives the frames, rewards and episode ends of this stack of plain wrappers: 1 to 30 no-ops at
reset, frame skip 4 with the max of the last two, an episode per life, FIRE at reset, resize to
84x84, grayscale, stack 4.
"""

from functools import cache
from typing import Any

import gymnasium
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms
from gymnasium import spaces
from gymnasium.utils import seeding

from plugrl_async.envs.atari_frames import SIDE, make_frames, shrink

_STACK = 4
_MAX_NOOPS = 30
_ORDERS = [np.roll(np.arange(_STACK), -k - 1) for k in range(_STACK)]
_OBSERVATIONS = spaces.Box(0, 255, (_STACK, SIDE, SIDE), np.uint8)
_rom_path: Any = cache(roms.get_rom_path)
_action_sets: dict[str, list[Any]] = {}


class AtariEnv(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 15, "scores_games": True}

    def __init__(
        self, game: str, sticky: float = 0.0, max_frames: int = 108_000, render: bool = False
    ) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ALEInterface()
        self.ale.setFloat("repeat_action_probability", sticky)
        self.ale.setInt("max_num_frames_per_episode", max_frames)
        self.render_mode = "rgb_array" if render else None
        self._game, self._sticky = game, sticky
        self._power_on: Any = None
        # ALE takes the seed of sticky actions only when it loads a ROM, so that load can wait.
        if not sticky or game not in _action_sets:
            self._load(None)
        self._actions = _action_sets[game]
        self._fires = Action.FIRE in self._actions
        self.observation_space = _OBSERVATIONS
        self.action_space = spaces.Discrete(len(self._actions))
        self._ring = np.zeros((_STACK, SIDE, SIDE), np.uint8)
        self._newest = 0
        self._out: np.ndarray | None = None
        self._lives = 0
        self._score = 0.0
        self._game_over = True

    def _load(self, seed: int | None) -> None:
        if seed is None:
            seed = int(np.random.SeedSequence().generate_state(1).view(np.int32)[0])
        self.ale.setInt("random_seed", seed)
        self.ale.loadROM(_rom_path(self._game))
        self._power_on = self.ale.cloneState(include_rng=True)
        self._frames = make_frames(self.ale, self._game)
        _action_sets[self._game] = self.ale.getMinimalActionSet()

    def set_observation_buffer(self, buffer: np.ndarray) -> None:
        self._out = buffer

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Go on with the next life. A new game starts after the last one, or with a seed."""
        if seed is not None:
            ours, ales = np.random.SeedSequence(seed).generate_state(2)  # as ALE's own env does
            self._np_random, self._np_random_seed = seeding.np_random(int(ours))[0], seed
            if self._sticky:
                self._load(int(ales.view(np.int32)))
            else:
                self.ale.restoreState(self._power_on)
            self._game_over = True
        elif self._power_on is None:
            self._load(None)
        new_game = self._next_life()
        if self._fires:
            for action in self._actions[1:3]:
                if any(self._advance(action)[1:]):
                    self._next_life()
        pooled = self._fires or not new_game
        self._ring[:] = self._frames.pooled() if pooled else shrink(self.ale.getScreenRGB())
        return self._observe(), {"lives": self._lives}

    def _next_life(self) -> bool:
        ale = self.ale
        if not self._game_over:
            self._skip(self._actions[0])
        if new_game := self._game_over or ale.game_over():
            ale.reset_game()
            self._score = 0.0
            for _ in range(self.np_random.integers(1, _MAX_NOOPS + 1)):
                self._score += ale.act(self._actions[0])
                if ale.game_over():
                    ale.reset_game()
        self._lives, self._game_over = ale.lives(), False
        return new_game

    def _skip(self, action: Any) -> float:
        ale, reward = self.ale, 0.0
        for frame in range(4):
            reward += ale.act(action)
            if frame >= 2:
                self._frames.grab(frame - 2)
            if ale.game_over():
                break
        self._score += reward
        return reward

    def _advance(self, action: Any) -> tuple[float, bool, bool]:
        ale = self.ale
        reward = self._skip(action)
        terminated, truncated = ale.game_over(with_truncation=False), ale.game_truncated()
        self._game_over = terminated or truncated
        lives, self._lives = self._lives, ale.lives()
        return reward, terminated or 0 < self._lives < lives, truncated

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(self._actions):
            raise ValueError(f"The action {action} is outside {self.action_space}.")
        reward, terminated, truncated = self._advance(self._actions[action])
        self._newest = (self._newest + 1) % _STACK
        self._ring[self._newest] = self._frames.pooled()
        info: dict[str, Any] = {"lives": self._lives}
        if self._game_over:
            info["game_score"] = self._score
        return self._observe(), reward, terminated, truncated, info

    def _observe(self) -> np.ndarray:
        out, self._out = self._out, None
        return self._ring.take(_ORDERS[self._newest], axis=0, out=out, mode="clip")

    def render(self) -> Any:
        return self.ale.getScreenRGB()
